"""Population fits against Monolix's and NONMEM's, and the coverage of their intervals."""

import re
import tarfile

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxsim as js

pytestmark = pytest.mark.slow
KEY, WIDE = jax.random.key(0), (1e-3, 1e4)
LAWS = {
    "CL": [js.Reaction("A ->", rate="CL / V")],
    "VM": [js.Reaction("A ->", propensity="VM * A / (KM * V + A)")],
    "KA": [js.Reaction("gut -> A", rate="KA")],
    "Q": [js.Reaction("A -> B", rate="Q / V"), js.Reaction("B -> A", rate="Q / V2")],
}


def fitted(start, table, **options):
    """The model is that which the names of the starting values imply."""
    species = ["gut"] * ("KA" in start) + ["A"] + ["B"] * ("Q" in start)
    reactions = [each for name in start for each in LAWS.get(name, ())]
    model = js.Network(dict.fromkeys(species, 0), reactions, start, rules={"conc": "A / V"})
    dosed = js.Route(species[0], lag="lag") if "lag" in start else species[0]
    options = {"free": dict.fromkeys(start, WIDE), "outputs": ["conc"], "dosed": dosed} | options
    found = js.fit_population(model, table, key=KEY, **{"random": list(start)} | options)
    assert found.converged
    return found


def theophylline_loglik(path, estimates):
    """From the closed form and plain draws of the population. Its own error is about 0.03."""
    normal, total = np.random.default_rng(0).normal(size=(200_000, 3)), 0
    ka, volume, clearance = (estimates[:3] * np.exp(estimates[3:6] * normal)).T[..., None]
    for _, rows in pd.read_csv(path, sep="\t", na_values=".").groupby("ID"):
        time, measured = rows.dropna(subset="CONC")[["TIME", "CONC"]].to_numpy().T
        curves = np.exp(-clearance / volume * time) - np.exp(-ka * time)
        curves *= rows["AMT"].max() * ka / (ka * volume - clearance)
        sd = estimates[6] + estimates[7] * curves
        densities = np.exp(-(((measured - curves) / sd) ** 2) / 2) / (sd * np.sqrt(2 * np.pi))
        total += np.log(densities.prod(1).mean())
    return total


@pytest.mark.parametrize(
    ("file", "start", "outputs", "deviance", "expected"),
    [
        (
            "theophylline.txt",
            {"KA": 1, "V": 1, "CL": 0.1},
            ["conc"],
            339.48,
            [1.5326, 0.4555, 0.04017, 0.671, 0.126, 0.271, 0.433, 0.0543],
        ),
        (
            "warfarin.csv",
            {"lag": 1, "KA": 1, "V": 10, "CL": 1},
            {1: "conc"},
            657.36,
            [0.764, 1.456, 7.960, 0.1325, 0.605, 1.082, 0.223, 0.286, 0.247, 0.0503],
        ),
    ],
    ids=["theophylline", "warfarin"],
)
def test_monolix(shared_data, file, start, outputs, deviance, expected):
    found = fitted(start, shared_data / "measurements" / file, outputs=outputs, error="combined1")
    # Monolix's figure for theophylline is by linearisation.
    assert -2 * (found.loglik if "lag" in start else found.loglik_linearised) < deviance + 1
    estimates = np.r_[*(list(x.values()) for x in (found.params, found.omega, found.error_sizes))]
    if "lag" not in start:
        exact = theophylline_loglik(shared_data / "measurements" / file, estimates)
        assert abs(found.loglik - exact) < 4 * np.hypot(found.loglik_stderr, 0.03)
    assert (np.abs(estimates - expected) < list(found.stderr.values())).all()


def test_starts_on_the_wrong_side_of_a_swap_and_of_a_sampling_time():
    generator, time = np.random.default_rng(0), np.array([0.5, 1, 1.5, 2, 4, 8, 12, 24])
    spreads = generator.lognormal(0, [0.4, 0.3, 0.15], (40, 3))
    ka, clearance, volume = (spreads * [1.5, 2, 20]).T[..., None]
    since = np.maximum(time - 0.8, 0)
    curves = np.exp(-clearance / volume * since) - np.exp(-ka * since)
    values = generator.normal(100 * ka / (ka * volume - clearance) * curves, 0.1)
    rows = {"ID": np.repeat(range(40), 8), "TIME": np.tile(time, 40), "DV": values.ravel()}
    table = pd.concat([pd.DataFrame({"ID": range(40), "TIME": 0, "AMT": 100}), pd.DataFrame(rows)])
    found = fitted({"KA": 0.1, "CL": 1, "V": 1, "lag": 3}, table, random=["KA", "CL", "V"])
    for name, truth in zip(found.params, [1.5, 2, 20, 0.8], strict=True):
        assert abs(found.params[name] - truth) < 4 * found.stderr[name]
    assert "another maximum" in str(found)


# Runs 001, 015 and 026 have the models of 004, 012 and 023, with fewer or more doses.
@pytest.mark.parametrize("run", ["004", "009", "012", "023", "032"])
def test_nonmem(shared_data, run):
    with tarfile.open(shared_data / "populations.tar.xz") as archive:

        def member(name):
            return archive.extractfile(f"populations/{name}")

        control = member(f"runODE{run}.ctl").read().decode()
        table = pd.read_csv(member(re.search(r"\$DATA\s+(\S+)", control)[1]))
        results = pd.read_csv(member(f"runODE{run}.ext"), sep=r"\s+", skiprows=1, index_col=0)
    names = re.findall(r"(\w+)\s*=EXP\(THETA", control)
    logs = np.array(re.findall(r"\$THETA\s+([\d.]+)", control), float)
    table = table.query("SD == 1") if "SD.EQ.0" in control else table
    table = table.drop(columns=["SS", "II", "SD"], errors="ignore")
    found = fitted(dict(zip(names, np.exp(logs), strict=True)), table, error="proportional")
    expected, errors = results.loc[[-1000000000, -1000000001]].to_numpy()[:, : len(names)]
    assert (np.abs(np.log(list(found.params.values())) - expected) < errors).all()


def test_intervals_cover_the_truth_of_a_delayed_model():
    """benchmarks/population_coverage.py does this for many more trials."""
    model, generator, scores = js.load("lifespan"), np.random.default_rng(0), []
    doses = pd.DataFrame({"ID": range(24), "TIME": 0, "AMT": 60, "II": 7, "ADDL": 1})
    days = pd.DataFrame({"TIME": [3, 6, 9, 12, 15, 18, 22, 27]})
    design = pd.concat([doses, doses[["ID"]].merge(days, "cross")], ignore_index=True)
    truth = {
        "lifespan": 12,
        "smax": 1.5,
        "omega.lifespan": 0.2,
        "omega.smax": 0.3,
        "sd.cells": 0.05,
    }
    options, random = {"dosed": "drug", "outputs": ["cells"]}, ["lifespan", "smax"]
    for _ in range(6):
        own = {x: truth[x] * generator.lognormal(0, truth[f"omega.{x}"], 24) for x in random}
        table = js.predict(model, design, params=own, **options)
        table["cells"] *= np.where(
            table["AMT"] > 0, np.nan, generator.lognormal(0, 0.05, len(table))
        )
        free = {"lifespan": (1, 50), "smax": (0.1, 20)}
        found = js.fit_population(
            model, table, free=free, random=random, error="lognormal", key=KEY, **options
        )
        ends = {name: np.log(found.interval(name, 0.6827)) for name in truth}
        scores += [(np.log(truth[x]) - y.mean()) / (np.ptp(y) / 2) for x, y in ends.items()]
    # Errors that were half or twice what they should be would fail this.
    assert 1e-3 < stats.chi2.cdf(np.square(scores).sum(), len(scores)) < 1 - 1e-3
