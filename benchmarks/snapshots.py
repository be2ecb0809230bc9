"""Genes of 2,000 cells each, fitted by fit_snapshots, and how often their intervals hold the truth.

python benchmarks/snapshots.py [GENES]    by default 1,000, with means from about 0.1 to 500
"""

import time

import jax
import numpy as np
import pandas as pd
from processes import Benchmark, timed
from scipy import optimize, special, stats

import jaxsim as js

CELLS, PROFILED, BY_PEER = 2000, 200, 30
R = js.Reaction
SWITCH = [R("Off -> On", rate="on"), R("On -> Off", rate="off"), R("On -> On + M", rate="r")]
MODELS = {
    "telegraph": js.Network(
        {"Off": 1, "On": 0, "M": 0}, [*SWITCH, R("M ->", rate=1)], {"on": 1, "off": 1, "r": 10}
    ),
    "bursty": js.Network(
        {"M": 0}, [R("-> M", rate="a", burst="geometric(b)"), R("M ->", rate=1)], {"a": 1, "b": 1}
    ),
}
FREE = {
    "telegraph": {"on": (0.01, 100), "off": (0.01, 100), "r": (0.1, 10_000)},
    "bursty": {"a": (0.01, 100), "b": (0.01, 1000)},
}
TRUE = {
    "telegraph": {"on": (0.2, 3), "off": (0.3, 5), "r": (3, 600)},
    "bursty": {"a": (0.3, 8), "b": (0.4, 70)},
}


def simulated(kind, genes):
    """Drawn from the closed forms, which the fit does not use."""
    rng = np.random.default_rng(0)
    truth = {name: np.exp(rng.uniform(*np.log(ends), genes)) for name, ends in TRUE[kind].items()}
    if kind == "telegraph":
        means = truth["r"] * rng.beta(truth["on"], truth["off"], (CELLS, genes))
    else:
        means = rng.gamma(truth["a"], truth["b"], (CELLS, genes))
    names = [f"g{index}" for index in range(genes)]
    return pd.DataFrame(truth, names), pd.DataFrame(rng.poisson(means), columns=names)


def jaxsim_fit(kind, genes):
    truth, counts = simulated(kind, genes)

    def fit(table):
        return js.fit_snapshots(MODELS[kind], table, free=FREE[kind], key=jax.random.key(0))

    fit(counts.iloc[:, :2])
    began = time.process_time()
    seconds, fits = timed(fit, counts)
    cpu, profiled = time.process_time() - began, list(fits)[: min(PROFILED, genes // 5)]
    held = {name: [] for name in truth}
    for gene in profiled:
        for name in truth:
            low, high = fits[gene].interval(name)
            held[name].append(low <= truth.loc[gene, name] <= high)
    return {
        "seconds": seconds,
        "cpu": cpu,
        "converged": sum(each.converged for each in fits.values()),
        "profiled": len(profiled),
        "coverage": {name: np.mean(each) for name, each in held.items()},
        "logliks": list(fits.table["fit.loglik"][:BY_PEER]),
    }


def scipy_fit(kind, genes):
    """L-BFGS-B on the closed form, from one start. Poisson-Beta is by 50-point quadrature."""

    def loss(logs, counts, weights):
        values = np.exp(logs)
        if kind == "bursty":
            return -weights @ stats.nbinom.logpmf(counts, values[0], 1 / (1 + values[1]))
        nodes, shares = special.roots_jacobi(50, values[1] - 1, values[0] - 1)
        chances = stats.poisson.pmf(counts[:, None], values[2] * (1 + nodes) / 2) @ shares
        return -weights @ np.log(chances / shares.sum() + 1e-300)

    def fit(column):
        start = np.log([1, 1, 2 * column.mean()] if kind == "telegraph" else [1, column.mean()])
        bounds, data = np.log(list(FREE[kind].values())), np.unique(column, return_counts=True)
        return -optimize.minimize(loss, start, data, "L-BFGS-B", bounds=bounds).fun

    columns = simulated(kind, genes)[1].to_numpy().T[:BY_PEER]
    seconds, logliks = timed(lambda: list(map(fit, columns)))
    return {"seconds": seconds / len(columns) * genes, "logliks": logliks}


def main():
    benchmark = Benchmark(__file__, __doc__, [jaxsim_fit, scipy_fit], numbers=[1000])
    for genes in benchmark.numbers:
        for kind in MODELS:
            ours, theirs = (benchmark.measure(f, kind, genes) for f in (jaxsim_fit, scipy_fit))
            gains = np.subtract(ours["logliks"], theirs["logliks"])
            coverage = ", ".join(f"{name} {share:.1%}" for name, share in ours["coverage"].items())
            print(
                f"{kind}: {genes} genes in {ours['seconds']:.1f} s ({ours['cpu']:.1f} s of CPU), "
                f"of which {ours['converged']} converged\n"
                f"  95% intervals of {ours['profiled']} genes hold the truth: {coverage}\n"
                f"  SciPy on the closed form, from 1 start: {theirs['seconds']:.1f} s, scaled from "
                f"{len(gains)} genes; our log-likelihood is {gains.min():+.3f} to "
                f"{gains.max():+.3f} beside its"
            )


if __name__ == "__main__":
    main()
