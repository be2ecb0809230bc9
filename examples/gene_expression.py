"""A gene that switches on and off, and a drug that stops its transcription at t = 60.

Run it with `python examples/gene_expression.py`, or hand it to `jaxsim run`.
"""

from pathlib import Path

import jax
import numpy as np

import jaxsim as js

model = js.Network(
    name="gene expression",
    species={"Off": 1, "On": 0, "mRNA": 0},
    params={"activation": 0.1, "inactivation": 0.3, "transcription": 10.0, "decay": 0.2},
    reactions=[
        js.Reaction("Off -> On", rate="activation"),
        js.Reaction("On -> Off", rate="inactivation"),
        js.Reaction("On -> On + mRNA", rate="transcription"),
        js.Reaction("mRNA ->", rate="decay"),
    ],
    events=[js.Event("time >= 60", {"transcription": 0})],
)

if __name__ == "__main__":
    run = js.simulate(model, np.arange(101), replicates=10_000, key=jax.random.key(0))
    mean, sd = run.mean("mRNA")[60], run.std("mRNA")[60]
    print(f"Before the drug: {mean:.1f} mRNA on average, with a Fano factor of {sd**2 / mean:.1f}")
    Path("output").mkdir(exist_ok=True)
    run.save("output/gene_expression.nc")
    run.plot("mRNA").savefig("output/gene_expression.png")
