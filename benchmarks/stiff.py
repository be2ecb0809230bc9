"""Stiff networks in jaxsim, at its default method, and in libRoadRunner, at equal accuracy.

python benchmarks/stiff.py FOLDER

FOLDER holds BioModels 5, 19 and 61, as BIOMD0000000005.xml and so on. The error of a run is the
largest over its outputs and species, each as a share of that species' largest value.
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
from processes import Benchmark, best_of, timed

import jaxsim as js

MEMBERS = 128
TOLERANCES = 10.0 ** np.arange(-3, -9.1, -0.5)
jax.config.update("jax_enable_x64", True)


def enzyme_cycle(folder, size=20):
    """An SBML file of 41 species, in which binding is ten thousand times as fast as turnover."""
    import antimony

    lines = ["E = 50"]
    for i in range(size):
        lines += [
            f"E + S{i} => C{i}; {100 + 10 * i} * E * S{i}",
            f"C{i} => E + S{i}; 1e4 * C{i}",
            f"C{i} => E + S{(i + 1) % size}; C{i}",
            f"S{i} = 100; C{i} = 0",
        ]
    antimony.loadAntimonyString("\n".join(lines))
    path = Path(folder) / "enzyme_cycle.xml"
    path.write_text(antimony.getSBMLString())
    return path


def compare(path, until):
    import roadrunner

    times, peer = np.linspace(0, until, 101), roadrunner.RoadRunner(path)
    names, model = peer.model.getFloatingSpeciesIds(), js.load(path)

    def theirs(rtol, atol=1e-12):
        peer.integrator.relative_tolerance, peer.integrator.absolute_tolerance = rtol, atol
        peer.integrator.maximum_num_steps = 10**6
        peer.reset()
        return np.array(peer.simulate(0, until, len(times), names))

    def ours(rtol, initial=None):
        return jax.block_until_ready(js.solve(model, times, rtol=rtol, initial=initial))

    def error(found):
        return (np.abs(found - exact).max(0) / (np.abs(exact).max(0) + 1e-30)).max()

    first_call, solution = timed(ours, None)
    exact, start = theirs(1e-12, 1e-16), float(solution[names[0]][0])
    batch, rows = {names[0]: np.full(MEMBERS, start)}, []
    ours(1e-3, batch)
    for rtol in (1e-6, 1e-8):
        seconds, found = best_of(theirs, rtol, repeats=10)
        own = next(
            each
            for each in TOLERANCES
            if error(np.stack(list(map(ours(each).__getitem__, names)), 1)) <= error(found)
        )
        one, many = best_of(ours, own, repeats=10)[0], best_of(ours, own, batch, repeats=1)[0]
        rows.append(
            [rtol, error(found), seconds * 1e3, own, one / seconds, many / MEMBERS / seconds]
        )
    return {"first_call": first_call, "rows": rows}


def main():
    benchmark = Benchmark(__file__, __doc__, [compare], "the folder of models")
    if not benchmark.has("roadrunner"):
        return
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(benchmark.path) / f"BIOMD{number:010}.xml" for number in (5, 19, 61)]
        for path, until in [*((path, 100) for path in paths), (enzyme_cycle(folder), 1000)]:
            found = benchmark.measure(compare, str(path), until)
            print(f"{path.stem}: first call {found['first_call']:.1f} s")
            for row in found["rows"]:
                print(
                    "  libRoadRunner at rtol {:.0e}: error {:.0e}, {:.1f} ms. "
                    "jaxsim at {:.0e} takes {:.2f} times as long, and {:.2f} in a batch".format(
                        *row
                    )
                )


if __name__ == "__main__":
    main()
