import shlex

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app
from jaxsim.cli.options import read_series

RUN = "run dimerization --until 2 --points 3 --replicates 4 --seed 7"
GRID = {"binding": [0.001, 0.004], "P": [20, 60, 100]}
SWEEP = f"{RUN} --sweep binding=0.001,0.004 --sweep P=20:100:3"


def jaxsim(command, status=0):
    outcome = CliRunner().invoke(app, shlex.split(command))
    assert outcome.exit_code == status, outcome.output
    return outcome


def expected(**options):
    model, key = js.load("dimerization"), jax.random.key(7)
    return js.sweep(model, [0, 1, 2], GRID, key=key, replicates=4, **options)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_grid_gives_what_the_library_gives(tmp_path):
    lines = jaxsim(f"{SWEEP} --out sweep.nc --plot sweep.png").stdout.splitlines()
    data = expected()
    xr.testing.assert_equal(xr.load_dataset("sweep.nc"), data)
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "6 sets of 4 replicates" in lines[0]
    row = next(line.split() for line in lines if line.startswith("4 "))
    last = data["P"].values[1, 1, :, -1]
    np.testing.assert_allclose(
        np.array(row[1:5], float), [0.004, 60, last.mean(), last.std()], 1e-5
    )


def test_a_table_is_saved_as_csv_with_its_labels_escaped(tmp_path):
    rows = [f"={k}x;{k};{start}".replace(".", ",") for k in (1e-3, 4e-3) for start in GRID["P"]]
    (tmp_path / "sets.csv").write_text("\n".join(["Plate 1", "@who;Binding;P", *rows]))
    jaxsim(f"{RUN} --sweep-table sets.csv --out paths.csv")
    table = pd.read_csv("paths.csv")
    assert list(table) == ["set", "binding", "initial_P", "_@who", "replicate", "time", "P", "P2"]
    assert table.iloc[-1, :6].tolist() == [5, 0.004, 100, "'=0,004x", 3, 2]
    np.testing.assert_array_equal(table["P2"], expected()["P2"].values.ravel())

    jaxsim(f"{RUN} --sweep-table sets.csv --save moments --species P2 --out moments.csv")
    moments = pd.read_csv("moments.csv")
    assert list(moments)[4:] == ["time", "P2.mean", "P2.std", "P2.min", "P2.max"]
    np.testing.assert_allclose(moments["P2.std"], table.groupby(["set", "time"])["P2"].std(ddof=0))


@pytest.mark.slow
def test_a_failure_names_the_set_and_a_command_that_replays_it():
    error = jaxsim(f"{RUN} --sweep binding=0.001,-1 --sweep P=20:100:3", 1).stderr
    assert "in set 3 (binding=-1, P=20), replicate 12 failed" in error
    assert "jaxsim.trace" not in error
    assert "replicate 12 failed" in jaxsim(error.split("  jaxsim ")[1], 1).stderr


@pytest.mark.slow
def test_a_delay_that_the_model_lacks_can_be_swept():
    command = "run birth_death --delay 'X ->=tau' --sweep tau=0,100 --until 5 --replicates 4"
    jaxsim(f"{command} --out sweep.nc")
    pending = xr.load_dataset("sweep.nc")["pending.X_to"].isel(time=-1)
    assert (pending.sel(tau=0) == 0).all()
    assert (pending.sel(tau=100) > 0).all()


def test_series_are_the_decimals_that_a_user_would_write():
    assert read_series("0.1:1:10").tolist() == [step / 10 for step in range(1, 11)]
    assert read_series("0.001:10:5:log").tolist() == [0.001, 0.01, 0.1, 1, 10]
    assert read_series("0:10:2", extra=1).tolist() == [0, 5, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sweep binding", "k=1,2,5"),
        ("--sweep binding=1:2", "k=1,2,5"),
        ("--sweep binding=1:2:0.1", "k=1,2,5"),
        ("--sweep binding=0:1:3:log", "k=1,2,5"),
        ("--sweep binding=1,nan", "finite"),
        ("--sweep bindng=1,2", "did you mean 'binding'"),
        ("--sweep P=1,2 --sweep P=3", "twice"),
        ("--sweep P=1,2 --set P=3", "both swept and set"),
        ("--sweep P=0:1:3", "set 1 (P=0.5)"),
        ("--sweep P=1,2 --sweep-table sets.csv", "give one"),
        ("--sweep P=1,2 --replicates 5:10", "not a range"),
        ("--sweep P=1,2 --show binding --plot a.png", "binding"),
        ("--sweep-table absent.csv", "cannot read absent.csv"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(tmp_path, arguments, message):
    assert message in jaxsim(f"{RUN} --out run.csv {arguments}", 2).stderr
    assert not list(tmp_path.iterdir())
