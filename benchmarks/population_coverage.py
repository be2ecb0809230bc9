"""How often a population fit's 95% intervals cover the truth, in trials of the lifespan model.

python benchmarks/population_coverage.py [TRIALS]
"""

import sys

import jax
import numpy as np
import pandas as pd

import jaxsim as js

SUBJECTS, DAYS = 24, [3, 6, 9, 12, 15, 18, 22, 27]
TRUTH = {"lifespan": 12, "smax": 1.5}
TRUTH |= {"omega.lifespan": 0.2, "omega.smax": 0.3, "sd.cells": 0.05}
FREE = {"lifespan": (1, 50), "smax": (0.1, 20)}
RANDOM = ["lifespan", "smax"]


def main():
    model, generator, covered = js.load("lifespan"), np.random.default_rng(0), []
    doses = pd.DataFrame({"ID": range(SUBJECTS), "TIME": 0, "AMT": 60, "II": 7, "ADDL": 1})
    samples = doses[["ID"]].merge(pd.DataFrame({"TIME": DAYS}), "cross")
    design = pd.concat([doses, samples], ignore_index=True)
    options = {"dosed": "drug", "outputs": ["cells"]}
    for trial in range(int(sys.argv[1]) if sys.argv[1:] else 100):
        own = {x: TRUTH[x] * generator.lognormal(0, TRUTH[f"omega.{x}"], SUBJECTS) for x in RANDOM}
        table = js.predict(model, design, params=own, **options)
        table["cells"] *= generator.lognormal(0, TRUTH["sd.cells"], len(table))
        table["cells"] = table["cells"].mask(table["AMT"] > 0)
        key = jax.random.key(trial)
        found = js.fit_population(
            model, table, free=FREE, random=RANDOM, error="lognormal", key=key, **options
        )
        ends = {name: found.interval(name) for name in TRUTH}
        inside = {name: low < TRUTH[name] < high for name, (low, high) in ends.items()}
        covered.append(inside | {"converged": found.converged})
    print(f"Of {len(covered)} trials:\n{pd.DataFrame(covered).mean().round(3).to_string()}")


if __name__ == "__main__":
    main()
