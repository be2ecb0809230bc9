"""A model in concentrations, restated in molecules."""

import numpy as np
import pytest

import jaxsim as js


def test_the_mean_field_is_the_original_s_times_the_size():
    reactions = [
        js.Reaction("-> A", rate="k", delay=0.5),
        js.Reaction("2 A -> B", rate=3),
        js.Reaction("B -> C", propensity="level * B / (0.2 + B)"),
        js.Reaction("C ->", propensity=lambda t, x, p: p["k"] * x["C"] ** 2),
    ]
    model = js.Network(
        {"A": 0.25, "B": "2 * A", "C": 0},
        reactions,
        {"k": 0.8, "total": "A + B"},
        rules={"level": "total / (1 + C)"},
        events=[js.Event("C > 0.3", {"A": 1.5})],
    )
    original, scaled = (js.solve(each, np.arange(5.0)) for each in (model, model.with_size(200)))
    for name, factor in {"A": 200, "B": 200, "C": 200, "level": 1}.items():
        np.testing.assert_allclose(scaled[name], factor * original[name], rtol=1e-4)


def test_counts_are_rounded_and_a_large_rounding_warns():
    with pytest.warns(UserWarning, match="rounded by over a tenth: B = 0.4$"):
        assert dict(js.Network({"A": 0.333, "B": 0.004}).with_size(100).species) == {
            "A": 33,
            "B": 0,
        }


@pytest.mark.parametrize("size", [0, -1, np.inf, "10"])
def test_a_size_is_a_positive_number(size):
    with pytest.raises(js.ModelError, match="size must be a number above zero"):
        js.Network({"A": 1}).with_size(size)


def test_a_model_that_counts_molecules_takes_no_size():
    with pytest.raises(js.ModelError, match="'translate' has a burst"):
        js.load("bursting_gene").with_size(10)
