"""How often a few cases start an epidemic, over a grid of infection rates and first cases."""

import jax
import numpy as np

import jaxsim as js

sir = js.load("sir")
susceptible, recovery = 9999, sir.params["recovery"]
rates = np.array([0.8, 1.5, 2.0, 3.0, 5.0]) * recovery / susceptible

data = js.sweep(
    sir,
    [0, 5000],
    {"infection": rates, "I": [1, 3]},
    replicates=1000,
    key=jax.random.key(0),
    initial={"S": susceptible},
)
reproduction_number = data["infection"] * susceptible / recovery
table = (data["R"].sel(time=5000, drop=True) > 500).mean("replicate").to_dataset(name="simulated")
table["branching theory"] = (1 - reproduction_number ** -data["initial_I"]).clip(min=0)
table = table.assign_coords(R0=reproduction_number).swap_dims(infection="R0")

print(table.reset_coords(drop=True).to_dataframe().round(3))
