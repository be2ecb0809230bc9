"""Derivatives of stochastic means: their variance, the cost of a gradient, and honest errors.

python benchmarks/slopes.py [variance] [cost] [coverage]
"""

import sys
import time
from collections.abc import Callable

import jax
import numpy as np

import jaxsim as js

KEY = jax.random.key(0)
GENE = js.Network(
    {"M": 0, "P": 0},
    [
        js.Reaction("-> M", rate="k1"),
        js.Reaction("M -> M + P", rate="k2"),
        js.Reaction("M ->", rate="g1"),
        js.Reaction("P ->", rate="g2"),
    ],
    {"k1": 2.0, "k2": 10.0, "g1": 0.25, "g2": 1.0},
)
EXACT = {"k1": 39.97, "k2": 7.994, "g1": -318.07, "g2": -79.92}  # of the mean of P at t = 30


def seconds(call: Callable[[], object]) -> float:
    """The least CPU time of three warm calls."""
    spent = []
    for _ in range(4):
        start = time.process_time()
        jax.block_until_ready(call())
        spent.append(time.process_time() - start)
    return min(spent[1:])


def variance() -> None:
    """The variance of one replicate's estimate."""
    for replicates in (1000, 30_000):
        found = js.sensitivity(GENE, [30], "P", list(EXACT), key=KEY, replicates=replicates)
        for name, exact in EXACT.items():
            slope, stderr = found.sel(parameter=name).to_array().values.ravel()
            print(
                f"{replicates:6} replicates, {name}: {slope:8.3f} +- {stderr:.3f} "
                f"(exact {exact}), variance {replicates * stderr**2:.2g}"
            )


def cost() -> None:
    """The gradient by the 50 rates of a chain, beside a plain run."""
    reactions = [js.Reaction("-> S0", rate="k0"), js.Reaction("S24 ->", rate="k1")]
    for i in range(24):
        reactions.append(js.Reaction(f"S{i} -> S{i + 1}", rate=f"k{2 * i + 2}"))
        reactions.append(js.Reaction(f"S{i + 1} -> S{i}", rate=f"k{2 * i + 3}"))
    rates = {f"k{i}": 1.0 for i in range(50)}
    chain = js.Network({f"S{i}": 10 for i in range(25)}, reactions, rates)
    times, options = np.linspace(1, 10, 10), {"key": KEY, "replicates": 1000}

    def run(params: dict[str, float]) -> jax.Array:
        return js.simulate(chain, times, params=params, **options)["S12"]

    def loss(params: dict[str, float]) -> jax.Array:
        return (js.expectation(chain, times, "S12", params=params, **options) ** 2).sum()

    plain, gradient = seconds(lambda: run(rates)), jax.grad(loss)
    for title, call in (("grad", gradient), ("jit of grad", jax.jit(gradient))):
        spent = seconds(lambda call=call: call(rates))
        print(f"{title}: {spent:.3f} s, which is {spent / plain:.1f} runs of {plain:.3f} s")


def coverage(trials: int = 60) -> None:
    """Errors in units of the reported one, for delayed births, at outputs around the delay."""
    reactions = [js.Reaction("-> X", rate=20, delay="tau"), js.Reaction("X ->", rate="g")]
    model = js.Network({"X": 0}, reactions, {"tau": 2, "g": 1})
    times = np.array([2.05, 2.5, 3, 4, 6])
    left = np.exp(2 - times)
    exact = 20 * np.array([-left, (times - 1) * left - 1])
    for replicates in (100, 3000):
        errors = []
        for key in jax.random.split(KEY, trials):
            found = js.sensitivity(model, times, "X", ["tau", "g"], key=key, replicates=replicates)
            errors.append(((found["derivative"] - exact) / found["stderr"]).values)
        print(
            f"{replicates:5} replicates: {np.mean(np.abs(errors) < 1.96):.1%} within 1.96; "
            f"mean errors {np.mean(errors, 0).round(1).tolist()}"
        )


if __name__ == "__main__":
    for study in (variance, cost, coverage):
        if study.__name__ in sys.argv[1:] or not sys.argv[1:]:
            study()
