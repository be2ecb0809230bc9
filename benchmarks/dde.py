"""Mackey-Glass solves by jaxsim and by jitcdde, in double precision, at a range of tolerances.

python benchmarks/dde.py              pinned to one core; draws output/dde.png
python benchmarks/dde.py --no-peers   jaxsim alone, on the device that JAX finds
"""

import warnings
from pathlib import Path

import jax
import numpy as np
from processes import Benchmark, best_of, timed

import jaxsim as js

END, DELAYS = 500.0, np.linspace(10, 16, 1000)
PARAMS = {"tau": 14.0, "beta": 0.2, "gamma": 0.1}
TOLERANCES = 10.0 ** np.arange(-4, -8.1, -0.5)
jax.config.update("jax_enable_x64", True)


def rhs(t, y, past, p):
    z = past(p["tau"])["y"]
    return {"y": p["beta"] * z / (1 + z**10) - p["gamma"] * y["y"]}


MODEL = js.DDE(rhs, history={"y": 0.5}, params=PARAMS)


def final(params, rtol):
    return js.solve(MODEL, [END], params=params, rtol=rtol)["y"][..., 0]


def curve(one, many):
    """For each tolerance, the root mean square error over the delays, and two timings."""
    exact, points = np.asarray(final({"tau": DELAYS}, 1e-13)), []
    for rtol in TOLERANCES:
        seconds, found = best_of(many, rtol, repeats=2)
        error = np.sqrt(np.mean((found - exact) ** 2))
        points.append({"error": error, "many": seconds, "one": best_of(one, rtol, repeats=200)[0]})
    return points


def jaxsim_curve():
    def solve(params, rtol):
        return np.asarray(js.solve(MODEL, [END], params=params, rtol=rtol)["y"])[..., 0]

    first_call = timed(solve, {}, 1e-6)[0]
    points = curve(lambda rtol: solve({}, rtol), lambda rtol: solve({"tau": DELAYS}, rtol))
    return {"points": points, "first_call": first_call}


def gradient_cost():
    """By all three parameters, with both under `jit`, so that no overhead hides the cost."""
    costs = []
    for params, repeats in ((PARAMS, 200), (PARAMS | {"tau": DELAYS}, 3)):

        def total(params):
            return final(params, 1e-7).sum()

        seconds = [
            best_of(lambda f=f, p=params: jax.block_until_ready(f(p)), repeats=repeats)[0]
            for f in (jax.jit(total), jax.jit(jax.grad(total)))
        ]
        costs.append(seconds[1] / seconds[0])
    return costs


def jitcdde_curve():
    import symengine
    from jitcdde import jitcdde, t, y

    warnings.simplefilter("ignore")
    tau = symengine.Symbol("tau")
    z = y(0, t - tau)
    equation = PARAMS["beta"] * z / (1 + z**10) - PARAMS["gamma"] * y(0)
    solver = jitcdde([equation], control_pars=[tau], max_delay=DELAYS.max(), verbose=False)
    solver.compile_C()

    def solve(delay, rtol):
        solver.purge_past()
        solver.constant_past([0.5])
        solver.set_integration_parameters(rtol=rtol, atol=rtol / 1000)
        solver.set_parameters(delay)
        solver.adjust_diff()
        return solver.integrate(END)[0]

    def many(rtol):
        return np.array([solve(delay, rtol) for delay in DELAYS])

    return {"points": curve(lambda rtol: solve(PARAMS["tau"], rtol), many)}


def draw(curves):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    titles = {"one": "One solve", "many": f"{len(DELAYS):,} solves with different delays"}
    for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name, points in curves.items():
            axes.loglog([p[column] for p in points], [p["error"] for p in points], "o-", label=name)
        axes.set(title=title, xlabel="seconds", ylabel=f"error at t = {END:g}")
        axes.legend()
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/dde.png", dpi=120)


def main():
    benchmark = Benchmark(__file__, __doc__, [jaxsim_curve, gradient_cost, jitcdde_curve])
    ours = benchmark.measure(jaxsim_curve)
    curves = {"jaxsim": ours["points"]}
    if benchmark.has("jitcdde"):
        curves["jitcdde"] = benchmark.measure(jitcdde_curve)["points"]
    for name, points in curves.items():
        print(f"{name}: rtol, error, ms for one solve, ms for {len(DELAYS):,}")
        for rtol, point in zip(TOLERANCES, points, strict=True):
            line = f"  {rtol:.0e}{point['error']:10.1e}"
            line += f"{point['one'] * 1e3:8.2f}{point['many'] * 1e3:9.0f}"
            better = [own for own in ours["points"] if own["error"] <= point["error"]]
            if name != "jaxsim" and better:
                one, many = (point[column] / better[0][column] for column in ("one", "many"))
                line += f"   at no more error, jaxsim is {one:.1f} and {many:.1f} times as fast"
            print(line)
    one, many = benchmark.measure(gradient_cost)
    print(f"A reverse-mode gradient costs {one:.1f} solves, and {many:.1f} in the batch.")
    print(f"First call: {ours['first_call']:.1f} s.")
    draw(curves)


if __name__ == "__main__":
    main()
