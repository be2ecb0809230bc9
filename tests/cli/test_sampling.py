import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app

RUN = "run dimerization --until 2 --points 3 --seed 7"


def jaxsim(command, status=0):
    outcome = CliRunner().invoke(app, command.split())
    assert outcome.exit_code == status, outcome.output
    return outcome


def table(outcome):
    return [line for line in outcome.stdout.splitlines()[1:] if not line.startswith("Wrote")]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("saving", ["", "--save moments --histogram P=101"])
def test_a_job_array_merges_into_one_run(saving):
    whole = jaxsim(f"{RUN} {saving} --replicates 30 --out whole.nc")
    for name, numbers in {"a": "0:10", "b": "10:20", "c": "20:30"}.items():
        jaxsim(f"{RUN} {saving} --replicates {numbers} --out {name}.nc")
    assert table(jaxsim("merge c.nc a.nc b.nc --out merged.nc")) == table(whole)
    xr.testing.assert_identical(xr.load_dataset("merged.nc"), xr.load_dataset("whole.nc"))

    jaxsim(f"{RUN} {saving} --replicates 10:20 --seed 8 --out other.nc")
    for files in ("a.nc c.nc", "a.nc a.nc", "a.nc other.nc", "a.nc absent.nc"):
        jaxsim(f"merge {files} --out bad.nc", 2)
    assert not os.path.exists("bad.nc")


@pytest.mark.slow
def test_moments_and_histograms_are_those_of_the_paths():
    paths = jaxsim(f"{RUN} --replicates 30 --out paths.nc")
    options = "--save moments --species P2 --histogram P2=0:20:4 --histogram-time 2"
    moments = jaxsim(f"{RUN} --replicates 30 {options} --out moments.nc --plot moments.png")
    assert [line.split() for line in table(moments)] == [line.split() for line in table(paths)[::2]]
    last = np.asarray(js.load_result("paths.nc")["P2"])[:, -1]
    histogram = js.load_result("moments.nc").histogram("P2")
    np.testing.assert_array_equal(histogram.counts, [np.histogram(last, [0, 5, 10, 15, 20])[0]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--replicates 10:10", "--replicates"),
        ("--replicates -1:10", "--replicates"),
        ("--replicates 0:9999999999", "--replicates"),
        ("--save grids", "lattice"),
        ("--species Q", "--species"),
        ("--species P2 --show P --plot run.png", "--species"),
        ("--histogram P=10", "--save moments"),
        ("--save moments --histogram P=10 --out run.csv", "FILE.nc"),
        ("--save moments --histogram P=ten", "X=50"),
        ("--save moments --histogram P=0", "--histogram"),
        ("--save moments --histogram P=10 --histogram-time 0.5", "not an output time"),
        ("--histogram-time 1", "needs --histogram"),
        ("--distributed localhost:1234,2/2", "I from 0"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(tmp_path, arguments, message):
    assert message in jaxsim(f"{RUN} --out run.nc {arguments}", 2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_two_processes_share_a_run_and_the_first_writes_it():
    jaxsim(f"{RUN} --replicates 300 --out alone.nc")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = f"-m jaxsim {RUN} --replicates 300 --out shared.nc --distributed {address}"
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    processes = [
        subprocess.Popen(
            [sys.executable, *f"{command},{index}/2".split()],
            env=environment | {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert ["Wrote" in text for text in printed] == [True, False]
    xr.testing.assert_equal(xr.load_dataset("shared.nc"), xr.load_dataset("alone.nc"))
