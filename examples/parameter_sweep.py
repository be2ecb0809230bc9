"""How often one case starts an epidemic, with a different infection rate in each replicate."""

import jax
import numpy as np

import jaxsim as js

sir = js.load("sir")
reproduction_numbers = np.array([0.8, 1.5, 2.0, 3.0, 5.0])
repeats = 1000
rates = reproduction_numbers * sir.params["recovery"] / 9999

run = js.simulate(
    sir,
    [0, 5000],
    replicates=repeats * len(rates),
    key=jax.random.key(0),
    params={"infection": np.repeat(rates, repeats)},
    initial={"S": 9999, "I": 1},
)
epidemics = (run["R"][:, -1] > 500).reshape(len(rates), repeats).mean(axis=1)

print("  R0  simulated  branching theory")
for number, share in zip(reproduction_numbers, epidemics, strict=True):
    print(f"{number:4.1f}  {share:9.3f}  {max(0, 1 - 1 / number):16.3f}")
