"""Delays on the command line, and `jaxsim trace`."""

import shlex
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app

GENE = "gene.ant --until 4 --points 5 --seed 3"


def jaxsim(command):
    return CliRunner().invoke(app, shlex.split(command))


@pytest.fixture(autouse=True)
def folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gene.ant").write_text(
        "make: G => G + M; k * G\nlose: M => ; M\nG = 1; M = 0; k = 5; lag = 0.5"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "hold"),
    [
        ("--delay make=0.5 --hold make", True),
        ("--delay make=lag --no-hold make", False),
        ("--delay make=tau --set tau=0.5 --no-hold make", False),
    ],
)
def test_a_delay_gives_what_the_library_gives(options, hold):
    outcome = jaxsim(f"run {GENE} --replicates 20 {options} --out run.csv")
    assert outcome.exit_code == 0, outcome.output
    model = js.load("gene.ant").with_delay("make", 0.5, hold=hold)
    expected = js.simulate(model, np.arange(5), key=jax.random.key(3), replicates=20)
    table = pd.read_csv("run.csv")
    np.testing.assert_array_equal(table["M"], expected["M"].ravel())
    np.testing.assert_array_equal(table["pending.make"], expected.pending("make").ravel())
    row = next(line.split() for line in outcome.stdout.splitlines() if "pending.make" in line)
    assert float(row[1]) == pytest.approx(expected.pending("make")[:, -1].mean())


@pytest.mark.slow
def test_show_chooses_the_panels():
    options = "--delay make=1 --hold make --show pending.make --plot run.svg"
    assert jaxsim(f"run {GENE} --replicates 20 {options}").exit_code == 0
    drawing = Path("run.svg").read_text()
    assert "<!-- pending.make -->" in drawing and "<!-- M -->" not in drawing


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --delay make=1", "Pass --hold make if it is away for the delay, or --no-hold make"),
        ("trace --delay make=1", "Pass --hold make"),
        ("run --delay lose=1 --hold lose", "--hold lose has nothing to hold"),
        ("run --delay make=1 --hold make --no-hold make", "give one"),
        ("run --delay make=1 --hold mak", "did you mean 'make'"),
        ("run --hold make", "need --delay make=VALUE"),
        ("run --delay loose=1", "did you mean 'lose'"),
        ("run --delay lose", "REACTION=VALUE"),
        ("run --delay lose=", "REACTION=VALUE"),
        ("run --delay lose=1 --delay lose=2", "twice"),
        ("run --delay lose=-1", "negative"),
        ("run --delay lose=nan", "NaN"),
        ("run --delay lose=tau", "pass --set tau=VALUE"),
        ("run --delay lose=lag --set lag=-1", "negative"),
        ("solve --delay lose=M", "no mean field"),
        ("run --capacity 0", "--capacity"),
        ("run --show M", "needs --plot"),
        ("run --delay lose=1 --show lose --plot run.png", "did you mean 'pending.lose'"),
        ("trace --replicate -1", "--replicate"),
        ("trace --out steps.nc", ".csv"),
    ],
)
def test_bad_input_exits_2_and_names_flags(arguments, message):
    outcome = jaxsim(f"{arguments} gene.ant")
    assert outcome.exit_code == 2
    assert message in outcome.stderr
    assert "hold=" not in outcome.stderr and "params=" not in outcome.stderr


@pytest.mark.slow
def test_a_failure_gives_a_command_that_replays_it():
    Path("gene.ant").rename("the max_events gene.ant")
    outcome = jaxsim(
        "run 'the max_events gene.ant' --start -1 --until 3 --points 5 --seed 3 --replicates 20 "
        "--delay make=lag --no-hold make --set k=6 --set M=2 --capacity 8 --discrete-mass-action"
    )
    assert outcome.exit_code == 1
    message, _, command = outcome.stderr.splitlines()[-3:]
    assert "--capacity 8 allows" in message and "jaxsim.trace" not in message
    assert not message.startswith("error: replicate 0 ")
    replayed = jaxsim(command.strip().removeprefix("jaxsim "))
    assert (replayed.exit_code, replayed.stderr.strip()) == (1, message)
    assert "failure" in replayed.stdout.splitlines()[-1]


@pytest.mark.slow
def test_a_saved_trace_is_the_path_of_the_run_and_has_no_formulas():
    Path("birth.py").write_text(
        "import jaxsim as js\nmodel = js.Network({'X': 0}, [js.Reaction('-> X', rate=10)])"
    )
    shared = "birth.py --until 4 --points 1 --seed 3 --delay '-> X=0.5'"
    assert jaxsim(f"run {shared} --replicates 3 --out run.csv").exit_code == 0
    assert jaxsim(f"trace {shared} --replicate 2 --out steps.csv").exit_code == 0
    run, steps = pd.read_csv("run.csv").iloc[-1], pd.read_csv("steps.csv")
    assert (steps["kind"] == "completion").sum() == steps["X"].iloc[-1] == run["X"] > 20
    assert set(steps["reaction"].dropna()) == {"'-> X"}
    assert len(jaxsim(f"trace {shared} --replicate 2 --last 4").stdout.splitlines()) == 1 + 4


@pytest.mark.slow
def test_draws_bursts_and_a_stop_go_on_from_a_saved_state():
    cell = "run gene.ant --delay 'make=gamma(2, lag)' --no-hold make --burst 'make=poisson(2)' "
    cell += "--set 'k=uniform(4, 6)' --stop 'M > 15' --points 1"
    for options in (
        "--until 6 --replicates 5:25 --out whole.nc",
        "--until 2 --replicates 5:25 --save-state --out first.nc",
        "--until 6 --continue first.nc --out second.nc",
    ):
        outcome = jaxsim(f"{cell} {options}")
        assert outcome.exit_code == 0, outcome.output
    whole, second = js.load_result("whole.nc"), js.load_result("second.nc")
    np.testing.assert_array_equal(second["M"], whole["M"])
    assert np.ptp(second.params["k"]) > 1
    assert f"{np.isfinite(whole.stopped_at).sum()} of 20 replicates stopped" in outcome.stdout
    assert "has no state" in jaxsim(f"{cell} --continue whole.nc").stderr


def test_a_size_multiplies_the_amounts():
    assert jaxsim("solve gene.ant --size 100 --until 30 --out sized.csv").exit_code == 0
    assert pd.read_csv("sized.csv")["M"].iloc[-1] == pytest.approx(500)
