"""Rate rules and delay() in a network's definition."""

import functools
import pickle

import jax
import numpy as np
import pytest

import jaxsim as js
from jaxsim.model.values import resolve


def test_a_rate_rule_has_its_rules_written_out_and_makes_a_variable():
    model = js.Network(
        {"X": 1},
        [js.Reaction("X -> X", rate=1)],
        {"k": 1, "c": 2},
        rules={"r": "c*X"},
        rate_rules={"X": "delay(r, k)", "k": 3},
    )
    definition = pickle.loads(pickle.dumps(model))._definition
    assert str(definition.rate_rules) == "{'X': delay(c*X, k), 'k': 3}"
    assert definition.variables == ("k",)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("both a rate rule and reaction", {"reactions": [js.Reaction("-> X", rate=1, delay=1)]}),
        ("unknown name 'Y'", {"rate_rules": {"Y": 1}}),
        ("'r' is a rule", {"rate_rules": {"r": 1}, "rules": {"r": "X"}}),
        ("'delay' takes exactly two", {"rate_rules": {"X": "delay(X)"}}),
        ("uses delay", {"reactions": [js.Reaction("->", rate=1, delay="delay(1, 1)")]}),
    ],
)
def test_refused(message, arguments):
    with pytest.raises(js.ModelError, match=message):
        js.Network({"X": 1}, **{"rate_rules": {"X": 1}} | arguments)


def test_start_formulas_hold_before_the_start_unless_overridden():
    model = js.Network(
        {"X": "10*time", "Y": "delay(X + r, lag)", "Z": "delay(delay(X, time), 1)"},
        params={"lag": 2},
        rules={"r": "time^2"},
    )

    def start(**overrides):
        overrides = {name: np.asarray(value, float) for name, value in overrides.items()}
        return resolve(model._definition.start, overrides, 5.0).by_name

    assert (start()["Y"], start()["Z"], start(X=1)["Y"]) == (39, 0, 10)
    np.testing.assert_array_equal(start(lag=[0, 6, -1])["Y"], [75, -9, np.nan])


DETERMINISTIC = {
    "rate rule for 'X'.*solve": {"rate_rules": {"X": 1}},
    r"delay\(\) in reaction '-> X'.*solve.*Reaction\(delay=\)": {
        "reactions": [js.Reaction("-> X", propensity="delay(X, 1)")]
    },
    r"delay\(\) in the formula for 'r'": {"rules": {"r": "delay(X, 1)"}},
    r"delay\(\) in event": {"events": [js.Event("time > 1", {"X": "delay(X, 1)"})]},
}


@pytest.mark.parametrize("message", DETERMINISTIC)
def test_stochastic_runs_point_to_solve(message):
    model = js.Network({"X": 1}, **DETERMINISTIC[message])
    runs = [functools.partial(f, times=[1], key=jax.random.key(0)) for f in (js.simulate, js.trace)]
    for run in (*runs, js.Stepper):
        with pytest.raises(js.ModelError, match=message):
            run(model)
