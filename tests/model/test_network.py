import math

import pytest

import jaxsim as js
from jaxsim.model.evaluation import evaluate
from jaxsim.model.parsing import parse
from jaxsim.model.reaction import sides


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-2^2", -4),
        ("2^-1 + 1e-3", 0.501),
        ("log(x) + log10(100) + log(2, 8)", math.log(3) + 5),
        ("x - 1 - 1", 1),
        ("12 / x / 2", 2),
        ("piecewise(1, x < 2, 2, x < 4, 3)", 2),
        ("1 < x < 2", 0),
        ("max(1, x, 2) + min(x, 2) + abs(-1) + factorial(x)", 12),
        ("root(3, -8) + sqrt(9) + ceil(0.2) + floor(-0.2)", 1),
        ("x > 2 && !(x > 4)", 1),
        ("cos(pi)", -1),
    ],
)
def test_formulas(text, value):
    assert evaluate(parse(text, {"x"}, "test"), {"x": 3.0}, 0) == pytest.approx(value)


def test_equations():
    assert sides("2A + B + A -> 3 * C") == ({"A": 3, "B": 1}, {"C": 3})
    assert sides("2E1 ->") == ({"E1": 2}, {})


@pytest.mark.parametrize(
    "equation", ["A", "A <-> B", "A -> B -> C", "A + -> B", "A B -> C", "-A ->"]
)
def test_a_malformed_equation_is_refused(equation):
    with pytest.raises(js.ModelError, match="equation"):
        js.Reaction(equation, rate=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reactions": [js.Reaction("Prot ->", rate=1)]}, "did you mean 'Protein'"),
        ({"reactions": [js.Reaction("Protein ->", rate="decai")]}, "did you mean 'decay'"),
        ({"reactions": [js.Reaction("Protein ->", rate="2**decay")]}, r"\^"),
        ({"reactions": [js.Reaction("Protein ->", rate="hill(2)")]}, "unknown function 'hill'"),
        ({"reactions": [js.Reaction("Protein ->", rate="__import__('os')")]}, "cannot read"),
        ({"reactions": [js.Reaction("Protein ->", rate="(" * 500 + "1" + ")" * 500)]}, "levels"),
        ({"reactions": [js.Reaction("Protein ->", rate=1, name="a")] * 2}, "twice"),
        ({"params": {"Protein": 1}}, "twice"),
        ({"params": {"a b": 1}}, "not a valid name"),
        ({"rules": {"a": "b", "b": "a"}}, "circular"),
        ({"rules": {"a": 1}, "events": [js.Event("time > 1", {"a": 2})]}, "rule"),
    ],
)
def test_a_faulty_network_is_refused(arguments, message):
    with pytest.raises(js.ModelError, match=message):
        js.Network(**{"species": {"Protein": 1}, "params": {"decay": 1}} | arguments)


def test_a_network_cannot_be_edited_behind_its_back():
    with pytest.raises(TypeError):
        js.Network({"X": 1}, params={"k": 1}).params["k"] = 2
