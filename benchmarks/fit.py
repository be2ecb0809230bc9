"""The JAK-STAT fit by jaxsim, and by SciPy's least squares over jitcdde from the same starts.

python benchmarks/fit.py FILE    FILE is the table that examples/jakstat.py takes
"""

import runpy
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from processes import Benchmark, best_of, timed

import jaxsim as js
from jaxsim.dde.solving import system_for
from jaxsim.fitting.bounds import read_bounds, starting_points
from jaxsim.fitting.objective import prepare_objective
from jaxsim.subjects.options import TableOptions

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "jakstat.py"))
FREE, OUTPUTS, STARTS, RTOL = EXAMPLE["FREE"], EXAMPLE["OUTPUTS"], 16, 1e-7


def set_up(path):
    table = pd.read_csv(path)
    receptor = EXAMPLE["receptor_of"](table)
    return table[table["name"].isin(OUTPUTS)], receptor, EXAMPLE["make_model"](*receptor)


def summary(losses):
    return {"best": min(losses), "reached": sum(loss < min(losses) + 0.01 for loss in losses)}


def jaxsim_fit(path):
    table, _, model = set_up(path)

    def fit():
        return js.fit(model, table, free=FREE, key=jax.random.key(0), starts=STARTS, rtol=RTOL)

    cold = timed(fit)[0]
    warm, found = best_of(fit)
    return {"cold": cold, "warm": warm, **summary(list(found.starts["fit.loss"]))}


def jitcdde_fit(path):
    import symengine
    from jitcdde import jitcdde, t, y
    from scipy.optimize import least_squares

    warnings.simplefilter("ignore")
    table, (knots, heights), model = set_up(path)
    with jax.enable_x64(True):
        objective = prepare_objective(model, table, TableOptions())[0]
        declared = system_for(objective.design.model).declared
        bounds = read_bounds(FREE, declared)
        points = starting_points(bounds, declared, jax.random.key(0), STARTS)
    k1, k2, k3, tau = parameters = symengine.symbols("k1 k2 k3 tau")
    bends = np.diff(np.diff(heights) / np.diff(knots), prepend=0)
    receptor = heights[0] + sum(
        b * symengine.Max(t - k, 0) for b, k in zip(bends, knots, strict=False)
    )
    activation, pairing = k1 * y(0) * receptor, k2 * y(1) ** 2
    rates = [2 * k3 * y(2, t - tau) - activation, activation - pairing, pairing / 2 - k3 * y(2)]
    solver = jitcdde(rates, control_pars=parameters, max_delay=FREE["tau"][1], verbose=False)
    solver.compile_C(simplify=False)
    times, place = np.unique(table["time"], return_inverse=True)
    active, value, sigma = (
        (table["name"] == "tpSTAT").to_numpy(),
        *table[["value", "sigma"]].to_numpy().T,
    )

    def residuals(point):
        *kinetics, s1, s2 = bounds.values(point)
        solver.purge_past()
        solver.constant_past([1.0, 0.0, 0.0])
        solver.set_integration_parameters(rtol=RTOL, atol=RTOL / 1000)
        solver.set_parameters(*kinetics)
        solver.adjust_diff()
        x1, x2, x3 = np.array([solver.integrate(time) for time in times])[place].T
        return (np.where(active, s1 * (x2 + 2 * x3), s2 * (x1 + x2 + 2 * x3)) - value) / sigma

    # A difference must be well above the solver's error. The stopping rule is about jaxsim's.
    options = {"bounds": (0, 1), "diff_step": 1e-4, "ftol": 1e-7}
    warm, found = timed(lambda: [least_squares(residuals, point, **options) for point in points])
    return {"warm": warm, **summary([2 * each.cost for each in found])}


def main():
    benchmark = Benchmark(__file__, __doc__, [jaxsim_fit, jitcdde_fit], path="the measurements")

    def show(title, found, note):
        print(
            f"{title:<20}{found['warm']:6.2f} s warm, {note}; chi-square {found['best']:.3f} "
            f"from {found['reached']} of {STARTS} starts"
        )

    ours, both = (benchmark.measure(jaxsim_fit, benchmark.path, cores=cores) for cores in (1, 2))
    show("jaxsim, one core", ours, f"{ours['cold']:.1f} s cold")
    show("jaxsim, two cores", both, f"{both['cold']:.1f} s cold")
    if benchmark.has("jitcdde"):
        theirs = benchmark.measure(jitcdde_fit, benchmark.path)
        show(
            "SciPy and jitcdde",
            theirs,
            f"{theirs['warm'] / ours['warm']:.1f} times jaxsim on one core",
        )


if __name__ == "__main__":
    main()
