"""How often the 95% intervals of `fit_stochastic` hold the truth, on simulated counts of a gene.

python benchmarks/filter_coverage.py [DATA_SETS]
"""

import sys

import jax
import numpy as np
import pandas

import jaxsim as js

TRUTH, TIMES = {"k": 6.0, "mu": 0.4}, np.arange(1.0, 16)
OPTIONS = {"observe": {"M": "poisson(M + 0.1)"}, "free": {"k": (0.5, 50), "mu": (0.02, 5)}}


def main(count):
    model = js.Network(
        {"M": 0}, [js.Reaction("-> M", rate="k"), js.Reaction("M ->", rate="mu")], TRUTH
    )
    paths = js.simulate(model, TIMES, replicates=3 * count, key=jax.random.key(0))["M"]
    seen = np.random.default_rng(0).poisson(np.asarray(paths) + 0.1).reshape(count, -1)
    layout, rows = {"id": np.repeat(range(3), len(TIMES)), "time": np.tile(TIMES, 3)}, []
    for number, counts in enumerate(seen):
        table, key = pandas.DataFrame({**layout, "M": counts}), jax.random.key(number + 1)
        fit = js.fit_stochastic(model, table, key=key, starts=2, particles=100, **OPTIONS)
        name = list(TRUTH)[number % 2]
        (low, high), value, estimate = fit.interval(name), TRUTH[name], fit.params[name]
        distance = abs(np.log(estimate / value)) * estimate / fit.stderr[name]
        rows.append((fit.converged, low < value < high, distance < 1.96))
        shares = np.mean(rows, 0)
        print(
            f"{number + 1} data sets: {shares[0]:.0%} converged; the truth is in {shares[1]:.0%} "
            f"of profile intervals, and within 1.96 standard errors in {shares[2]:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
