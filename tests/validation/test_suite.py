from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxsim as js
from jaxsim.validation import validate
from jaxsim.validation.builtin import builtin_cases
from jaxsim.validation.case import MomentCase, Options
from jaxsim.validation.suite import run_cases

KEY = jax.random.key(0)


def undelayed_cases():
    """The delay oracles have tests of their own."""
    return [
        case
        for case in builtin_cases()
        if isinstance(case, MomentCase) and not case.model._definition.delayed
    ]


def failures_with(name, change):
    """The failures when one model is changed and its reference is not."""
    cases = [
        replace(case, model=change(case.model)) if case.name == name else case
        for case in undelayed_cases()
    ]
    report = run_cases(cases, Options(KEY, 10_000, "single", None))
    assert "worst" in next(line for line in str(report).splitlines() if line.startswith(name))
    assert not report and "Verdict: FAIL" in str(report)
    return report.failures


@pytest.mark.slow
def test_the_builtin_suite_passes():
    report = validate(key=KEY)
    assert report.passed and report.failures == ()
    assert report.outside.keys() == {"Z", "Y", "D"}
    assert "25 of 25 cases passed" in str(report) and "at most 0.1%" in str(report)


@pytest.mark.parametrize(
    ("name", "rate"),
    [("birth-death", "birth"), ("immigration-death", "death"), ("batch-immigration", "arrival")],
)
def test_a_rate_off_by_one_percent_is_rejected(name, rate):
    def change(model):
        return replace(model, params={**model.params, rate: 1.01 * model.params[rate]})

    assert failures_with(name, change) == (name,)


def test_a_squared_count_in_dimerization_is_rejected():
    squared = js.Reaction("2 P -> D", propensity="binding * P * P / 2")

    def change(model):
        return replace(model, reactions=[squared, model.reactions[1]])

    assert failures_with("dimerization", change) == ("dimerization",)


def test_the_right_mean_with_the_wrong_variance_is_rejected():
    def change(model):
        reactions = [js.Reaction("-> 3 X", rate="arrival * 4 / 3"), model.reactions[1]]
        return replace(model, reactions=reactions)

    assert failures_with("batch-immigration", change) == ("batch-immigration",)


def test_progress_rises_across_the_cases():
    seen = []
    run_cases(undelayed_cases(), Options(KEY, 10_000, "single", seen.append))
    assert (np.diff(seen) >= 0).all() and seen[0] <= 0.25 and seen[-1] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"key": 0}, "key"),
        ({"replicates": 0}, "replicates"),
        ({"precision": "half"}, "precision"),
        ({"sbml_version": "l3v1"}, "needs a folder"),
    ],
)
def test_a_bad_argument_is_an_error_and_not_a_failed_suite(arguments, cause):
    with pytest.raises(js.ModelError, match=cause):
        validate(**{"key": KEY, **arguments})


@pytest.mark.slow
def test_all_of_dsmts(shared_data):
    report = validate(shared_data / "dsmts", key=KEY, replicates=10_000)
    assert report.passed, str(report)
    assert "117 of 117 cases passed" in str(report)
