"""Reactions, and the equations that they are written in."""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jaxsim.model.errors import ModelError
from jaxsim.model.parsing import Formula

Side = Mapping[str, float]
Equation = str | tuple[Side, Side]

# An exponent needs its sign, or `2E1` could be either a number or two of a species.
_TERM = re.compile(
    r"\s*(?:(\d+\.?\d*(?:e[-+]\d+)?|\.\d+)\s*\*?\s*)?([^\W\d]\w*)\s*(?:\+(?!\s*$)|$)"
)


@dataclass(frozen=True)
class Reaction:
    """One reaction channel.

    Args:
        equation: Such as `"2 A + B -> C"`; either side may be empty. A pair of mappings from
            species to coefficient, reactants first, is also accepted.
        rate: The mass-action constant, a number or a formula with no species in it.
            `2 A ->` fires at `rate * A * (A - 1) / 2`.
        propensity: The whole law instead: a number, a formula, or a JAX function `(t, x, p)` of
            the time and of mappings from names to counts and to parameters.
        name: Used in messages and to refer to the reaction; the equation by default.
    """

    equation: Equation
    _: KW_ONLY
    rate: Formula | None = None
    propensity: Formula | Callable[..., Any] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        sides(self.equation)
        if (self.rate is None) == (self.propensity is None):
            raise ModelError(f"reaction {label(self)!r} needs either rate= or propensity=")
        if callable(self.rate):
            raise ModelError(
                f"the rate of {label(self)!r} is a function; pass it as propensity=, the whole law"
            )


def label(reaction: Reaction) -> str:
    return reaction.name or equation_text(reaction.equation)


def equation_text(equation: Equation) -> str:
    if isinstance(equation, str):
        return equation.strip()
    written = [
        " + ".join(name if count == 1 else f"{count:g} {name}" for name, count in side.items())
        for side in equation
    ]
    return " -> ".join(written).strip()


def sides(equation: Equation) -> tuple[dict[str, float], dict[str, float]]:
    """The reactants and the products, each with its coefficient."""
    if isinstance(equation, tuple):
        return dict(equation[0]), dict(equation[1])
    if not isinstance(equation, str) or equation.count("->") != 1 or "<" in equation:
        raise ModelError(
            f"the equation {equation!r} needs exactly one '->'; "
            "write a reversible reaction as two reactions"
        )
    left, right = equation.split("->")
    return _side(left, equation), _side(right, equation)


def _side(text: str, equation: str) -> dict[str, float]:
    coefficients: dict[str, float] = {}
    position = len(text) if text.strip() in ("", "0", "∅") else 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            raise ModelError(
                f"cannot read {text[position:].strip()!r} in the equation {equation!r}"
            )
        coefficients[term[2]] = coefficients.get(term[2], 0) + float(term[1] or 1)
        position = term.end()
    return {name: count for name, count in coefficients.items() if count}
