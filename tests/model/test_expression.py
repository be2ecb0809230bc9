import pytest

from jaxsim.model.parsing import parse


@pytest.mark.parametrize(
    "text",
    [
        "kf*A - kr*B",
        "k*(1 - X^2/(K^2 + X^2))",
        "a - (b - c) - 2.5",
        "a/(b*c)/(d/e)",
        "-a^2 + (-a)^2 + (-2)^(-b)",
        "(a^b)^c + a^(b^c)",
        "(a < b)*(c >= 1e-09*time)",
        "piecewise(exp(-a), time > 5, max(a, b + 1))",
    ],
)
def test_a_formula_is_shown_as_it_is_typed(text):
    assert repr(parse(text, (), "a test")) == text


def test_only_the_repr_of_a_long_formula_is_cut_short():
    for symbol in (" + ", "*"):
        text = symbol.join(f"k{index}" for index in range(500))
        formula = parse(text, (), "a test")
        assert str(formula) == text
        assert repr(formula) == text[:197] + "..."
