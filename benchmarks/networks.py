"""Events a second on large networks, beside rebop's sparse algorithm, and whether the means agree.

python benchmarks/networks.py FOLDER

FOLDER holds multistate.xml, multisite2.xml and egfr_net.xml, as BioNetGen exports them.
"""

import collections
import math
from pathlib import Path

import jax
import numpy as np
from processes import Benchmark, best_of, timed

import jaxsim as js
from jaxsim.model.values import compute, resolve

# End time, jaxsim's replicates, rebop's replicates.
WORKLOADS = {
    "multistate": (100, 1024, 200),
    "multisite2": (2, 512, 60),
    "egfr_net": (0.01, 2048, 60),
}
POINTS = 11


def load(folder, name):
    return js.load(Path(folder) / f"{name}.xml", discrete_mass_action=True)


def spread(finals):
    return {
        "mean": np.mean(finals, 0).tolist(),
        "variance": np.var(finals, 0, ddof=1).tolist(),
        "replicates": len(finals),
    }


def ours(folder, name, algorithm):
    until, replicates, _ = WORKLOADS[name]
    loading, model = timed(load, folder, name)

    def simulate(until):
        times, key = np.linspace(0, until, POINTS), jax.random.key(0)
        run = js.simulate(model, times, key=key, replicates=replicates, algorithm=algorithm)
        return jax.block_until_ready(run)

    compiling, _ = timed(simulate, until * 1e-9)
    seconds, run = best_of(simulate, until)
    events = np.asarray(run.events).mean()
    finals = np.transpose([run[species][:, -1] for species in run.species])
    found = {"rate": replicates * events / seconds, "events": events}
    return found | {"loading": loading, "compiling": compiling} | spread(finals)


def rebop_sparse(folder, name, events):
    """rebop does not count its events. The process is the same, so jaxsim's mean is used."""
    import rebop

    (until, _, replicates), definition = WORKLOADS[name], load(folder, name)._definition
    values = resolve(definition.start, {}, 0.0).by_name
    system, ones = rebop.Gillespie(), dict(values) | dict.fromkeys(definition.species, 1.0)
    for channel in definition.channels:
        reactants = collections.Counter({key: int(n) for key, n in channel.reactants.items()})
        products = reactants.copy()
        products.update({key: int(gain) for key, gain in channel.change.items()})
        rate = float(compute(channel.law, ones, 0.0))
        system.add_reaction(rate, list(reactants.elements()), list(products.elements()))
    initial = {species: int(values[species]) for species in definition.species}
    generator = np.random.default_rng(0)

    def simulate(until):
        return system.run(initial, until, POINTS - 1, rng=generator, sparse=True)

    # Building its result is slow with hundreds of species, and is not held against it.
    overhead = np.median([timed(simulate, until * 1e-9)[0] for _ in range(9)])
    seconds, runs = zip(*(timed(simulate, until) for _ in range(replicates)), strict=True)
    finals = [[run.variables[species].values[-1] for species in initial] for run in runs]
    best = min(part.mean() for part in np.array_split(np.array(seconds), 3))
    return {"rate": events / (best - overhead)} | spread(finals)


def agreement(first, second):
    """Z for each species' final mean. Rare ones are left out, since theirs is far from normal."""
    variance = np.array(first["variance"])
    usable = variance * second["replicates"] >= 10
    error = np.sqrt(variance[usable] * (1 / first["replicates"] + 1 / second["replicates"]))
    scores = np.subtract(first["mean"], second["mean"])[usable] / error
    chance = min(len(scores) * math.erfc(np.abs(scores).max() / math.sqrt(2)), 1)
    return f"largest |Z| of {len(scores)} means {np.abs(scores).max():.2f} (p = {chance:.2f})"


if __name__ == "__main__":
    benchmark = Benchmark(__file__, __doc__, [ours, rebop_sparse], path="the folder of networks")
    print("Millions of events a second, warm, best of 3")
    for name in WORKLOADS:
        found = benchmark.measure(ours, benchmark.path, name, "auto")
        print(
            f"\n{name}: {found['events']:,.0f} events a replicate; loads in "
            f"{found['loading']:.1f} s and compiles in {found['compiling']:.1f} s"
        )
        print(f"  jaxsim{found['rate'] / 1e6:>18.2f}")
        for algorithm in ("unrolled", "table") if name != "egfr_net" else ():
            forced = benchmark.measure(ours, benchmark.path, name, algorithm)
            print(
                f"  jaxsim, {algorithm:<8}{forced['rate'] / 1e6:>8.2f}  "
                f"compiles in {forced['compiling']:.1f} s"
            )
        if benchmark.has("rebop"):
            peer = benchmark.measure(rebop_sparse, benchmark.path, name, found["events"])
            print(
                f"  rebop, sparse{peer['rate'] / 1e6:>11.3f}  jaxsim is "
                f"{found['rate'] / peer['rate']:.1f} times as fast; {agreement(found, peer)}"
            )
