"""A network and a lattice that have every kind of quantity, for tests of what a run keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import jaxsim as js
from jaxsim import lattice as lt

KEY, TIMES, SIZE = jax.random.key(11), np.array([0, 0.7, 2, 3]), 24


def network(loss=0.4):
    return js.Network(
        {"A": 30, "B": 0, "status": 2**31 - 1},
        [
            js.Reaction("-> A", rate="k"),
            js.Reaction("A -> B", rate=0.5, delay=1, name="ripen"),
            js.Reaction("B ->", propensity=lambda t, x, p: loss * x["B"]),
            js.Reaction("status ->", propensity=1),
        ],
        {"k": 9.0, "cell": 2.0, "nucleus": 0.3, "table": [1.0, 2.0]},
        rules={"level": "A / 7 - k * time", "both": "A + B"},
        events=[js.Event("B > 6", {"cell": 3.0})],
        compartments={"A": "cell", "B": "nucleus"},
    )


def tissue(hop=0.5):
    rules = [
        lt.Move("a", prob=lambda cell, p: hop),
        lt.Die("a", prob=0.1),
        lt.Die("a", prob=0.05),
        lt.Divide("b", rate="k / 30", name="split"),
    ]

    def record(t, state, counts, p):
        return {"seen": state["seen"] + jnp.array([0.1, -1.3]) * counts["a"]}

    return lt.Model(
        lt.Grid((5, 4), obstacles=[(2, 2)]),
        {"a": 6, "b": [(0, 0)]},
        params={"k": 9.0},
        state={"seen": np.zeros(2)},
        phases=[lt.Phase(rules), lt.Hook(record)],
    )


NETWORK, TISSUE = network(), tissue()


def run(model, replicates=range(SIZE), **options):
    """Values that differ by replicate are those of the replicates' numbers."""
    numbers = np.array(replicates)
    first = "a" if isinstance(model, lt.Model) else "A"
    given = {"params": {"k": 5 + numbers % 97 / 3}, "initial": {first: 3 + numbers % 5}}
    arguments = {"times": TIMES, "key": KEY, "replicates": replicates, **given, **options}
    return js.simulate(model, **arguments)


def assert_same(first, second):
    assert type(first) is type(second)
    xr.testing.assert_identical(first.to_xarray(), second.to_xarray())
