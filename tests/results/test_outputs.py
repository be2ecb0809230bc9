import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxsim as js

KEY = jax.random.key(0)
MODEL = js.Network(
    {"X": "50 * V"},
    [js.Reaction("-> X", rate="k")],
    {"V": 2.0, "k": 3.0},
    rules={"level": "X / V + time"},
    compartments={"X": "V"},
)


def test_names_of_every_kind_are_read_alike():
    run = js.simulate(MODEL, [0, 1, 2], key=KEY, params={"V": [2, 4]})
    assert run["X"].dtype == np.int32 and run["X"][:, 0].tolist() == [100, 200]
    assert run["V"].tolist() == [[2] * 3, [4] * 3] and run["k"].shape == (2, 3)
    np.testing.assert_allclose(run.concentration("X"), run["X"] / run["V"])
    np.testing.assert_allclose(run["level"], run["X"] / run["V"] + np.array([[0, 1, 2]]))
    with pytest.raises(js.ModelError, match="did you mean 'level'"):
        run["levle"]


def test_the_spread_of_large_counts_keeps_its_digits():
    run = js.simulate(MODEL, [1], key=KEY, replicates=999, initial={"X": 2**30})
    np.testing.assert_allclose(run.std("X"), np.asarray(run["X"], float).std(axis=0), rtol=1e-5)


def test_progress_rises_to_one():
    seen = []
    js.simulate(MODEL, [3e4], key=KEY, replicates=999, progress=seen.append)
    assert seen == sorted(seen) and seen[-1] == 1


def test_a_model_survives_pickling():
    runs = [js.simulate(m, [1], key=KEY)["X"] for m in (MODEL, pickle.loads(pickle.dumps(MODEL)))]
    assert runs[0] == runs[1]


BARE = """
import os, sys, jax
settings = lambda: (os.environ.get("XLA_FLAGS"), jax.config.jax_enable_x64)
before = settings()
import jaxsim as js
assert js.simulate(js.load("sir"), [1], key=jax.random.key(0), precision="double").status == 0
assert settings() == before
assert not {"libsbml", "antimony", "xarray", "pandas", "matplotlib"} & set(sys.modules)
"""


def test_a_plain_model_changes_no_setting_and_needs_no_heavy_package():
    subprocess.run([sys.executable, "-c", BARE], check=True)
