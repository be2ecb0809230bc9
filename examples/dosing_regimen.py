"""The same weekly amount of a drug in more, smaller doses, and what a longer lifespan would do."""

import jax
import numpy as np

import jaxsim as js
from jaxsim.models.lifespan import doses, model, until

times = np.linspace(0, until, 701)
per_week = np.array([1, 2, 7])
regimens = {"dose": 100 / per_week, "interval": 7 / per_week, "dose_count": 6 * per_week}

solution = js.solve(model, times, params=regimens, doses=doses)
solution.plot().savefig("dosing_regimen.png")
for count, cells in zip(per_week, solution["cells"], strict=True):
    print(f"{count} a week: the cells peak at {cells.max():.0f}")


def cells_on_day_30(lifespan):
    return js.solve(model, [30], params={"lifespan": lifespan}, doses=doses)["cells"][0]


print(f"A day more of life changes day 30's count by {jax.grad(cells_on_day_30)(10.0):+.1f}")
