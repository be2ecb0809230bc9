"""`jaxsim fit`."""

import json
import shlex
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app

MODEL = """import jaxsim as js
model = js.Network(
    {"X": 0, "Y": 0}, [js.Reaction("X -> Y", rate="k")], params={"k": 1, "lag": 0}
)
doses = [js.Dose(0, "X", 1000)]
"""
FIT = (
    "fit decay.py trial.csv --free k=0.01:5 --starts 2 --column time=age --output 1=X "
    "--rows id=a --rows id=b --rows age=0:4 --dosed X,lag=lag --set lag=0.5"
)
TIMES, AMOUNTS, RATE, SD = np.arange(1.0, 5), {"a": 10, "b": 20}, 0.3, 0.05


def jaxsim(command):
    return CliRunner().invoke(app, shlex.split(command))


def level(amount, time):
    return amount * np.exp(-RATE * (time - 0.5))


@pytest.fixture(autouse=True)
def folder_with_a_trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("decay.py").write_text(MODEL)
    lines = ["id,age,amt,dv,dvid,sd", "c,1,.,999,1,1"]
    for subject, amount in AMOUNTS.items():
        lines += [f"{subject},0,{amount},.,.,.", f"{subject},9,.,999,1,1"]
        lines += [f"{subject},{time},.,{level(amount, time)},1,{SD}" for time in TIMES]
    Path("trial.csv").write_text("\n".join(lines))


def test_a_fit_is_printed_saved_and_plotted():
    outcome = jaxsim(f"{FIT} --profile --out fit.json --plot fit.png")
    assert outcome.exit_code == 0, outcome.output
    saved = json.loads(Path("fit.json").read_text(), parse_constant=pytest.fail)
    slopes = [(TIMES - 0.5) * level(amount, TIMES) for amount in AMOUNTS.values()]
    stderr, found = SD / np.linalg.norm(slopes), saved["parameters"]["k"]
    assert found["estimate"] == pytest.approx(RATE, abs=stderr / 20)
    assert found["stderr"] == pytest.approx(stderr, 1e-3)
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * stderr, 0.02)
    assert (saved["format_version"], saved["points"], saved["converged"]) == (2, 8, True)
    assert saved["correlation"]["k"]["k"] == pytest.approx(1) and len(saved["minima"]) == 1
    assert f"{found['low']:.5g} to {found['high']:.5g}" in outcome.stdout
    assert "100%" in outcome.stderr and Path("fit.png").read_bytes().startswith(b"\x89PNG")


def test_the_library_saves_what_the_command_does():
    assert jaxsim(f"{FIT} --seed 3 --out command.json").exit_code == 0
    fit = js.fit(
        js.load("decay.py"),
        "trial.csv",
        free={"k": (0.01, 5)},
        key=jax.random.key(3),
        starts=2,
        columns={"time": "age"},
        outputs={"1": "X"},
        rows={"id": ["a", "b"], "age": (0, 4)},
        dosed=js.Route("X", lag="lag"),
        params={"lag": 0.5},
    )
    fit.save("library.json")
    saved = json.loads(Path("library.json").read_text())
    assert saved == json.loads(Path("command.json").read_text())
    assert (saved["data"], saved["seed"], saved["bounds"]) == ("trial.csv", 3, {"k": [0.01, 5]})
    fit.save("library.csv", profiles=True)
    row = pd.read_csv("library.csv").iloc[0]
    assert (row["low"], row["high"]) == pytest.approx(fit.interval("k"))
    with pytest.raises(js.ModelError, match="must end in .csv or .json"):
        fit.save("library.nc")


@pytest.mark.slow
def test_the_covariate_rule_decides_the_estimate():
    """The weight is 1 at the dose and 2 at the samples, where 10 exp(-0.6 t) is left."""
    Path("weight.py").write_text(
        MODEL.replace('rate="k"', 'rate="k * WT"').replace('"lag": 0', '"WT": 1')
    )
    rows = f"0,10,.,.,1\n1,.,{10 * np.exp(-0.6)},0.01,2\n1,.,{10 * np.exp(-0.6)},0.01,2"
    Path("weight.csv").write_text(f"time,amt,X,sigma,WT\n{rows}")
    command = "fit weight.py weight.csv --free k=0.01:5 --starts 1 --dosed X --covariate WT"
    refused = jaxsim(command)
    assert refused.exit_code == 2 and "--covariate-rule" in refused.stderr
    for rule, rate in ("nonmem", 0.3), ("monolix", 0.6):
        outcome = jaxsim(f"{command} --covariate-rule {rule} --out fit.csv")
        assert outcome.exit_code == 0, outcome.output
        assert pd.read_csv("fit.csv")["estimate"][0] == pytest.approx(rate, 1e-3)


def test_a_fit_that_does_not_converge_is_saved_and_exits_1():
    outcome = jaxsim(f"{FIT} --iterations 1 --error X=additive --out fit.csv")
    assert outcome.exit_code == 1 and "did not converge" in outcome.stderr
    assert "--iterations" in outcome.stdout
    saved = pd.read_csv("fit.csv")
    assert saved["name"].tolist() == ["k", "sd.X"] and not saved["converged"].any()


@pytest.mark.slow
def test_it_exits_1_and_saves_nothing_if_every_start_fails():
    outcome = jaxsim(f"{FIT} --max-steps 1 --out fit.csv")
    assert outcome.exit_code == 1 and "every start failed" in outcome.stderr
    assert "--max-steps" in outcome.stderr and not Path("fit.csv").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("k=0.01:5", "k=5", "--free needs NAME=LOW:HIGH"),
        ("k=0.01:5", "k=5:1", "'k' are reversed"),
        ("k=0.01:5", "kk=1:5", "--free: unknown"),
        ("k=0.01:5", "k=1:5 --free k=1:2", "--free is given twice"),
        ("--column time=age", "", "--column time=TITLE"),
        ("time=age", "time=ages", "--column: unknown column 'ages'"),
        ("--output 1=X", "", "--output chooses"),
        ("1=X", "1=XX", "--output: unknown output 'XX'"),
        ("id=b", "id=z", "--rows: column 'id'"),
        ("id=b", "id=1:2", "--rows takes one range"),
        ("--dosed X,lag=lag", "", "with --dosed"),
        ("X,lag=lag", "X,lag=lagg", "unknown parameter 'lagg'"),
        ("--starts 2", "--start 2", "an earlier --start"),
        ("--starts 2", "--error normal", "--error: unknown kind"),
        ("--starts 2", "--error combined2", "unknown kind 'combined2'; did you mean 'combined'"),
        ("--starts 2", "--error additive --error X=known", "--error needs"),
        ("--starts 2", "--out fit.nc", ".csv or .json"),
        ("--starts 2", "--out trial.csv", "overwrite the data"),
        ("trial.csv", "absent.csv", "cannot read absent.csv"),
    ],
)
def test_bad_input_exits_2_and_names_the_flag(old, new, message):
    outcome = jaxsim(FIT.replace(old, new))
    assert outcome.exit_code == 2 and message in outcome.stderr, outcome.output


BIRTHS = """import jaxsim as js
model = js.Network({"X": 0}, [js.Reaction("-> X", rate="k"), js.Reaction("X ->", rate="g")],
                   {"k": 1, "g": 1})
"""


def test_snapshots_of_genes_give_their_means():
    Path("births.py").write_text(BIRTHS)
    cells = pd.DataFrame(np.random.default_rng(0).poisson([3, 9], (200, 2)), columns=["a", "b"])
    cells.to_csv("cells.csv", index=False)
    command = "fit births.py cells.csv --snapshots --free k=0.1:100 --capture 0.5"
    assert jaxsim(f"{command} --out genes.csv").exit_code == 0
    assert pd.read_csv("genes.csv")["k"].tolist() == pytest.approx(2 * cells.mean(), rel=1e-3)
    assert "log-likelihood" in jaxsim(f"{command} --gene b --out b.json").stdout
    refused = jaxsim(f"{command} --error additive")
    assert refused.exit_code == 2 and "--error does not apply with --snapshots" in refused.stderr


@pytest.mark.slow
def test_a_series_is_fitted_by_filtering():
    """Each count is Poisson with the mean k rho, independently, so k is their mean / rho."""
    Path("births.py").write_text(BIRTHS.replace('rate="k"', 'rate="k", name="birth"'))
    Path("seen.csv").write_text("time,n\n1,4\n2,7\n3,5\n4,3\n5,6\n6,5\n")
    observe = "--observe 'n=binomial(firings(birth), rho)' --set rho=0.5"
    outcome = jaxsim(f"fit births.py seen.csv --free k=1:50 {observe} --out fit.json")
    assert outcome.exit_code == 0, outcome.output
    saved = json.loads(Path("fit.json").read_text())
    assert saved["parameters"]["k"]["estimate"] == pytest.approx(10, abs=0.5 * (10 / 3) ** 0.5)
    assert 0 < saved["loglik_stderr"] < 1
