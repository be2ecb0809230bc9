"""The speed and the error of tau-leaping, beside the exact method and GillesPy2's C++ leaper.

python benchmarks/leaping.py              pinned to one core, against the peers that are installed
python benchmarks/leaping.py --no-peers   jaxsim alone, on the device that JAX finds

The true moments come from the linear noise approximation, which is exact for the gene, and off by
about one part in the counts otherwise. The epidemic is first run exactly, to 15,000 cases.
"""

import jax
import numpy as np
from peers import gillespy2_model
from processes import Benchmark, best_of, timed
from scipy.integrate import solve_ivp

import jaxsim as js
from jaxsim.model.reaction import sides

REPLICATES = 16_384
# Initial counts, reactions, the end time, and the time up to which the reference is simulated.
MODELS = {
    "gene": (
        {"M": 100, "P": 10**6},
        {"-> M": 100, "M ->": 1, "M -> M + P": 1000, "P ->": 0.1},
        (50, 0),
    ),
    "epidemic": (
        {"S": 10**7 - 100, "I": 100, "R": 0},
        {"S + I -> 2 I": 3e-8, "I -> R": 0.1},
        (150, 25),
    ),
    "dimerization": (
        {"A": 10**6, "B": 0, "C": 0},
        {"A ->": 1, "2 A -> B": 2e-4, "B -> 2 A": 0.5, "B -> C": 0.04},
        (30, 0),
    ),
}


def set_up(name):
    species, rates, (until, _) = MODELS[name]
    reactions = [js.Reaction(each, rate=f"k{index}") for index, each in enumerate(rates)]
    params = {f"k{index}": rate for index, rate in enumerate(rates.values())}
    return js.Network(species, reactions, params, name=name), np.linspace(0, until, 6)


def moments(paths):
    """From `(replicates, times, species)`, for all times but the start."""
    return {"mean": paths.mean(0)[1:].tolist(), "sd": paths.std(0, ddof=1)[1:].tolist()}


def reference(name):
    (model, times), switch = set_up(name), MODELS[name][2][1]
    names = list(model.species)
    early = js.simulate(
        model, [switch], key=jax.random.key(0), replicates=4 * REPLICATES if switch else 2
    )
    start = {each: np.asarray(early[each][:, 0]) for each in names}
    flow = js.solve(model, times[1:], initial=start, t0=switch)
    paths = np.stack([np.asarray(flow[each], float) for each in names], -1)

    orders, made = (
        np.array(
            [[sides(each.equation)[side].get(x, 0) for x in names] for each in model.reactions]
        )
        for side in (0, 1)
    )
    rates = np.array(list(model.params.values())) / orders.max(1).clip(1)

    def slope(_, y):
        x, covariance, change = (
            y[: len(names)],
            y[len(names) :].reshape(len(names), -1),
            made - orders,
        )
        flux = rates * (x**orders).prod(1)
        drift = change.T @ (flux[:, None] * orders / np.maximum(x, 1e-9)) @ covariance
        return np.append(flux @ change, drift + drift.T + change.T @ (flux[:, None] * change))

    first = np.append([each.mean() + 1e-9 for each in start.values()], np.zeros(len(names) ** 2))
    later = solve_ivp(slope, (switch, times[-1]), first, "LSODA", times[1:], rtol=1e-8).y
    noise = later[len(names) :: len(names) + 1].T
    return {"mean": paths.mean(0).tolist(), "sd": np.sqrt(paths.var(0) + noise).tolist()}


def jaxsim_run(name, algorithm, replicates):
    model, times = set_up(name) if name in MODELS else (js.load(name), np.linspace(0, 200, 6))

    def simulate(times):
        run = js.simulate(
            model, times, key=jax.random.key(0), replicates=replicates, algorithm=algorithm
        )
        return np.stack([np.asarray(run[each], float) for each in model.species], -1)

    first_call, _ = timed(simulate, 0 * times)
    seconds, paths = best_of(simulate, times, repeats=1 + (algorithm == "leap"))
    return {"seconds": seconds / replicates, "first_call": first_call, **moments(paths)}


def gillespy2_run(name):
    import gillespy2

    model, times = set_up(name)
    solver = gillespy2.TauLeapingCSolver(model=gillespy2_model(model, times))
    seconds, results = timed(solver.run, number_of_trajectories=400, seed=1, tau_tol=0.03)
    paths = np.array([[each[x] for x in model.species] for each in results]).swapaxes(1, 2)
    return {"seconds": seconds / len(paths), **moments(paths)}


def errors(found, truth):
    mean, sd = (np.abs(np.divide(found[x], truth[x]) - 1).max() for x in ("mean", "sd"))
    return f"{found['seconds'] * 1e3:.3g} ms a replicate; means off by {mean:.2%}, SDs by {sd:.1%}"


def main():
    benchmark = Benchmark(__file__, __doc__, [reference, jaxsim_run, gillespy2_run])
    for name in MODELS:
        truth = benchmark.measure(reference, name, cores=2)
        ours = benchmark.measure(jaxsim_run, name, "leap", REPLICATES)
        exact = benchmark.measure(jaxsim_run, name, "auto", 64)
        print(f"{name}: {errors(ours, truth)}; first call {ours['first_call']:.1f} s")
        print(f"  {exact['seconds'] / ours['seconds']:.0f} times as fast as the exact run")
        if benchmark.has("gillespy2"):
            theirs = benchmark.measure(gillespy2_run, name)
            ratio = theirs["seconds"] / ours["seconds"]
            print(f"  {ratio:.1f} times as fast as GillesPy2: {errors(theirs, truth)}")
    for name in "telegraph", "hes1":
        ours, exact = (benchmark.measure(jaxsim_run, name, x, 8192) for x in ("leap", "auto"))
        print(f"{name}, with small counts: {ours['seconds'] / exact['seconds']:.1f} times the time")


if __name__ == "__main__":
    main()
