"""What `fit_population` refuses, before it compiles anything."""

import jax
import pandas as pd
import pytest

import jaxsim as js

MODEL = js.Network(
    {"A": 1}, [js.Reaction("A ->", rate="k")], {"k": 1, "F": 2, "W": 1}, rules={"C": "A * F * W"}
)
TABLE = pd.DataFrame({"ID": [1, 2], "TIME": 1, "C": [0.5, 0.6], "W": 1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"random": []}, "at least one parameter"),
        ({"random": ["K"]}, "unknown parameter or species 'K'"),
        ({"random": ["k", "k"]}, "'k'"),
        ({"random": ["C"]}, "is a rule"),
        ({"random": [("k", "F")]}, "blocks go in correlated"),
        ({"random": {"k": "gamma"}}, "unknown distribution 'gamma'"),
        ({"random": {"F": "logit"}}, "between 0 and 1"),
        ({"random": ["W"], "covariates": ["W"]}, "both random and a covariate"),
        ({"correlated": [("k", "F")]}, "unknown random effect 'F'"),
        ({"free": {"k": (-2, -1)}}, "distribution lies between 0 and inf"),
        ({"free": {"F": (0, 9)}, "random": {"F": "logit"}}, "distribution lies between 0 and 1"),
        ({"correlated": [("k",)]}, "at least two"),
        ({"rows": {"ID": 1}}, "needs several subjects"),
    ],
)
def test_refusals(changes, message):
    options = {"free": {"k": (0.1, 10)}, "random": ["k"], "outputs": ["C"]} | changes
    with pytest.raises(js.ModelError, match=message):
        js.fit_population(MODEL, TABLE, key=jax.random.key(0), **options)


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 2}', '{"kind": "population fit"'])
def test_another_file_is_not_loaded(tmp_path, text):
    (path := tmp_path / "fit.json").write_text(text)
    with pytest.raises(js.ModelError, match="is not a whole population fit"):
        js.PopulationFit.load(path)
