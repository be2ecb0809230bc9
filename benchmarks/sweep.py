"""Events a second in a sweep whose replicates differ a hundredfold, against an even one.

python benchmarks/sweep.py              on one core and on two
python benchmarks/sweep.py --no-peers   on the device that JAX finds
"""

import sys

import jax
import numpy as np
import pandas
from processes import Benchmark, available_cores, timed

import jaxsim as js

SETS, TARGET = 32, 0.6
TIMES = np.linspace(0, 10, 21)


def rates():
    # The speed scales time, so a replicate's events are in proportion to it.
    model = js.Network(
        {"X": 100},
        [js.Reaction("-> X", rate="100 * speed"), js.Reaction("X ->", rate="speed")],
        params={"speed": 1.0},
    )
    replicates = 256 if jax.default_backend() == "cpu" else 32_768
    spread = np.geomspace(1, 100, SETS)
    two_kinds = np.repeat([1.0, 100.0], [SETS - SETS // 8, SETS // 8])
    cases = {
        "even": np.full(SETS, spread.mean()),
        "rising": spread,
        "falling": spread[::-1],
        "shuffled": np.random.default_rng(0).permutation(spread),
        "an eighth long, last": two_kinds,
    }

    def run(speeds, replicates):
        table = pandas.DataFrame({"speed": speeds})
        return js.sweep(model, TIMES, table, replicates=replicates, key=jax.random.key(0))

    sweeps = {name: (speeds, replicates) for name, speeds in cases.items()}
    mixed = np.random.default_rng(0).permutation(np.repeat(spread, replicates))
    sweeps["every replicate shuffled"] = (mixed, 1)
    found = {}
    run(*sweeps["even"])
    # In turn, so that a drift in the machine's speed touches every case alike.
    for name in [*sweeps] * 3:
        seconds, data = timed(run, *sweeps[name])
        events = data["events"].values
        latest = (events.sum(dtype=np.int64) / seconds, events.max() / events.min())
        found[name] = max(found.get(name, latest), latest)
    return found


def main():
    benchmark, met = Benchmark(__file__, __doc__, [rates]), True
    for cores in [1] if benchmark.alone else [1, 2][: len(available_cores())]:
        print("Millions of events a second, warm, best of 3", end="")
        print("" if benchmark.alone else f", on {cores} core{'s' * (cores > 1)}")
        found = benchmark.measure(rates, cores=cores)
        for name, (rate, span) in found.items():
            share = rate / found["even"][0]
            met &= share >= TARGET
            print(f"  {name:<26}{rate / 1e6:>8.1f}  {share:>4.0%} of even; events span {span:.0f}x")
    sys.exit(0 if met else f"A sweep kept less than {TARGET:.0%} of the even case's speed.")


if __name__ == "__main__":
    main()
