"""A drug, given repeatedly, that stimulates the production of cells with a fixed lifespan.

Cells are lost at the rate at which they were made one lifespan earlier. Before the first dose
there is no drug, and they are at their baseline. Time is in days, and the numbers are illustrative.
"""

from jaxsim import DDE, Dose


def concentration(state, p):
    return state["drug"] / p["volume"]


def production(state, p):
    level = concentration(state, p)
    return p["baseline"] / p["lifespan"] * (1 + p["smax"] * level / (p["sc50"] + level))


def rhs(t, y, past, p):
    return {
        "drug": -p["elimination"] * y["drug"],
        "cells": production(y, p) - production(past(p["lifespan"]), p),
    }


def observe(t, y, past, p):
    return {"concentration": concentration(y, p)}


until = 70
doses = [Dose(0, "drug", "dose", every="interval", count="dose_count")]
model = DDE(
    rhs,
    name="lifespan",
    history={"drug": 0.0, "cells": "baseline"},
    observe=observe,
    params={
        "elimination": 0.7,
        "volume": 5.0,
        "baseline": 250.0,
        "lifespan": 10.0,
        "smax": 2.0,
        "sc50": 4.0,
        "dose": 100.0,
        "interval": 7.0,
        "dose_count": 6,
    },
)
