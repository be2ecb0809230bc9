"""Fit a delay model of JAK-STAT signalling.

python examples/jakstat.py [FILE]

FILE is a comma-separated table with the columns time, name, value and sigma, such as the
measurements of Swameye et al. (2003). Its pEpoR rows are the input, and its tpSTAT and tSTAT rows
are fitted. Without a file, data are simulated.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxsim as js

OUTPUTS = ["tpSTAT", "tSTAT"]
FREE = {
    "k1": (0.01, 20),
    "k2": (0.01, 20),
    "k3": (0.01, 2),
    "tau": (0.5, 20),
    "s1": (0.1, 10),
    "s2": (0.1, 10),
}


def receptor_of(table):
    rows = table[table["name"] == "pEpoR"].sort_values("time")
    return rows["time"].to_numpy(float), rows["value"].to_numpy(float)


def make_model(times, activity):
    def rhs(t, y, past, p):
        activation = p["k1"] * y["x1"] * jnp.interp(t, times, activity)
        pairing = p["k2"] * y["x2"] ** 2
        return {
            "x1": 2 * p["k3"] * past(p["tau"])["x3"] - activation,
            "x2": activation - pairing,
            "x3": pairing / 2 - p["k3"] * y["x3"],
        }

    def observe(t, y, past, p):
        active = y["x2"] + 2 * y["x3"]
        return {"tpSTAT": p["s1"] * active, "tSTAT": p["s2"] * (y["x1"] + active)}

    history = {"x1": 1, "x2": 0, "x3": 0}
    return js.DDE(
        rhs, history=history, params=dict.fromkeys(FREE, 1), observe=observe, name="JAK-STAT"
    )


def simulated():
    times = np.array([*range(0, 20, 2), 20, 25, 30, 40, 50, 60], float)
    activity = times / 8 * np.exp(1 - times / 8)
    truth = {"k1": 2, "k2": 0.8, "k3": 0.2, "tau": 4, "s1": 1.2, "s2": 1}
    print("Simulated from", truth)
    sol, noise = (
        js.solve(make_model(times, activity), times, params=truth),
        np.random.default_rng(0),
    )
    curves = {name: noise.normal(sol[name], 0.03) for name in OUTPUTS} | {"pEpoR": activity}
    return pd.DataFrame({"time": times, **curves}).melt("time", var_name="name").assign(sigma=0.03)


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1]) if sys.argv[1:] else simulated()
    fit = js.fit(
        make_model(*receptor_of(table)), table, free=FREE, outputs=OUTPUTS, key=jax.random.key(0)
    )
    print(fit)
    print("95% interval for tau: {:.2f} to {:.2f}".format(*fit.interval("tau")))
    fit.plot(profiles=True).savefig("jakstat.png")
