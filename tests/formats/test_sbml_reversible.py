import numpy as np
import pytest

from jaxsim.formats.sbml.reversible import split_law
from jaxsim.model.evaluation import evaluate
from jaxsim.model.parsing import parse
from jaxsim.model.reaction import sides

SPLIT = [
    ("A -> B", "kf*A - kr*B", "kf*A", "kr*B"),
    ("A -> B", "-kr*B + kf*A", "kf*A", "kr*B"),
    ("A -> B", "kf*A + -1*kr*B", "kf*A", "kr*B"),
    ("A -> B", "V*(kf*A - kr*B)", "V*kf*A", "V*kr*B"),
    ("A -> B", "-V*(kr*B - kf*A)", "V*kf*A", "V*kr*B"),
    ("A -> B", "k*(A - B/K)", "k*A", "k*B/K"),
    ("A -> B", "k*A*(1 - B/(A*K))", "k*A", "k*B/K"),
    ("A -> B", "(1 - f)*(kf*A - kr*B)", "(1 - f)*kf*A", "(1 - f)*kr*B"),
    ("A -> B", "(kf*A - kr*B)/(1 + A/K + B/K)", "kf*A/(1 + A/K + B/K)", "kr*B/(1 + A/K + B/K)"),
    ("A -> B", "kf*A^n - kr*B^n", "kf*A^n", "kr*B^n"),
    ("A -> B", "k*(A - B) + V*(A - B/K)", "(k + V)*A", "(k + V/K)*B"),
    ("A -> B", "kf*(total - B) - kr*B", "kf*(total - B)", "kr*B"),
    ("A -> B", "-kr*B", "0", "kr*B"),
    ("A -> B", "piecewise(0, time < 5, kf*A - kr*B)", "kf*A", "kr*B"),
    ("A -> B", "piecewise(0, time < 5, 1)*(kf*A - kr*B)", "kf*A", "kr*B"),
    ("E + A -> E + B", "E*(kf*A - kr*B)", "E*kf*A", "E*kr*B"),
    ("2 P -> D", "kf*P*(P - 1)/2 - kr*D", "kf*P*(P - 1)/2", "kr*D"),
    ("2 P -> D", "kf*P*P - kf*P - kr*D", "kf*P*(P - 1)", "kr*D"),
    ("D -> 2 P", "kf*D - kr*P*(P - 1)/2", "kf*D", "kr*P*(P - 1)/2"),
    ("D -> 2 P", "kf*D - kr*P^2 + kr*P", "kf*D", "kr*P*(P - 1)"),
    ("-> D", "kf*(100 - 2*D)*(99 - 2*D)/2 - kr*D", "kf*(100 - 2*D)*(99 - 2*D)/2", "kr*D"),
    ("-> X", "k + V*X^2/(K + X^2) - d*X", "k + V*X^2/(K + X^2)", "d*X"),
    ("A ->", "kf*A - kr", "kf*A", "kr"),
    ("2 P ->", "kf*P*(P - 1) - kr", "kf*P*(P - 1)", "kr"),
    ("X -> 2 X", "kf*X - kr*X*(X - 1)", "kf*X", "kr*X*(X - 1)"),
    ("2 X -> X", "V*(kf*X*(X - 1) - kr*X)", "V*kf*X*(X - 1)", "V*kr*X"),
    ("2 X -> 3 X", "3*X*(X - 1) - X*(X - 1)*(X - 2)", "3*X*(X - 1)", "X*(X - 1)*(X - 2)"),
]
WHOLE = [
    ("A -> B", "k*A"),
    ("A -> B", "k*(1 - f)*A"),
    ("A -> B", "k*A*exp(-B)"),
    ("A -> B", "k*A*(sites - B)"),
    ("A -> B", "k*A - 5"),
    ("A ->", "k*(1 - f)"),
    ("A ->", "k*A*(1 - f)"),
    ("2 P -> D", "k*P*(P - 1)/2"),
    ("2 P ->", "k*P*(P - 1)"),
    ("2 P ->", "k*(P^2 - P)"),
    ("3 P ->", "k*P*(P - 1)*(P - 2)"),
    ("2 X -> X", "k*X*(X - 1)"),
    ("2 X -> 3 X", "k*X*(X - 1)/2"),
    ("2 X -> 3 X", "k*(X^2 - X)/2"),
    ("-> D", "k*(100 - 2*D)*(99 - 2*D)/2"),
    ("-> D", "k*(100 - 2*D)*(100 - 2*D - 1)/2"),
]


def formula(text):
    return parse(text, (), "a test")


@pytest.mark.parametrize(("equation", "law", "forward", "reverse"), SPLIT)
def test_a_net_law_is_split_into_its_fluxes(equation, law, forward, reverse):
    generator = np.random.default_rng(0)
    values = {name: generator.uniform(3, 9, 5) for name in sorted(formula(law).names)}
    found = [evaluate(half, values, 7.0) for half in split_law(formula(law), *sides(equation))]
    np.testing.assert_allclose(found[0], evaluate(formula(forward), values, 7.0))
    np.testing.assert_allclose(found[1], evaluate(formula(reverse), values, 7.0))
    np.testing.assert_allclose(found[0] - found[1], evaluate(formula(law), values, 7.0))


@pytest.mark.parametrize(("equation", "law"), WHOLE)
def test_a_minus_sign_that_is_no_reverse_flux_stays(equation, law):
    assert split_law(formula(law), *sides(equation)) is None
