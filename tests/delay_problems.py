"""Delay equations with known solutions, shared so that each compiles once."""

import jax.numpy as jnp

import jaxsim as js

LINEAR = js.DDE(
    lambda t, y, past, p: {"y": -p["a"] * past(p["tau"])["y"]},
    history={"y": "before"},
    initial={"y": "start"},
    params={"a": 1.0, "tau": 1.0, "before": 1.0, "start": 1.0},
)
TWO_LAGS = js.DDE(
    lambda t, y, past, p: {"y": -past(p["lags"])["y"].sum()},
    history={"y": 0.0},
    initial={"y": 1.0},
    params={"lags": [1 / 3, 1 / 5]},
)
ABSORPTION = js.DDE(
    lambda t, y, past, p: {"u": -1.5 * y["u"], "v": 1.5 * past(p["tau"])["u"] - y["v"] / 30},
    history={"u": 0.0, "v": 0.0},
    initial={"u": 10.0},
    params={"tau": 10.0, "when": 12.0, "amount": 20.0},
)
VANISHING = js.DDE(
    lambda t, y, past, p: {"y": 1 - past(t - jnp.exp(1 - 1 / t))["y"]},
    history=lambda t, p: {"y": jnp.log(t)},
)


def _mackey_glass(t, y, past, p):
    z = past(p["tau"])["y"]
    return {"y": 0.2 * z / (1 + z**10) - 0.1 * y["y"]}


MACKEY_GLASS = js.DDE(_mackey_glass, history={"y": 0.5}, params={"tau": 14.0})


def _stiff(t, y, past, p):
    a = -2 - jnp.exp(3 * jnp.pi)
    return {"y": a * y["y"] + past(1.5 * jnp.pi)["y"] - a * jnp.sin(t)}


STIFF = js.DDE(_stiff, history=lambda t, p: {"y": jnp.exp(-2 * t) + jnp.sin(t)})
