"""Cancelling factors above and below the line, so that `A*(B/A)` has a value at A = 0.

Factors are struck out where they stand. Gathering them above and below one line would turn
`(A/K)^4` into powers that single precision cannot hold.
"""

from collections import Counter
from collections.abc import Callable

from jaxsim.model.evaluation import whole_exponent
from jaxsim.model.expression import ONE, Expression, add, apply, multiply

Factor = tuple[Expression, Expression]  # A base and its exponent.
_ABOVE, _BELOW = 1, -1
_PLAIN = {"multiply", "divide", "name", "number"}
_LARGEST_REPEATED_BASE = 9


def cancel(formula: Expression) -> Expression:
    if formula.operator == "add":
        return add(*map(cancel, formula.operands))
    if formula.operator == "piecewise":
        return _each_term(formula, cancel)
    above, below = _count(formula)
    formula = _strike(formula, above & below, above & below)
    # In `A*(B/A + C/A)` the factor has to move into the bracket first.
    for bracket, exponent in above:
        if exponent == ONE and _terms(bracket):
            formula = _move_into(bracket, formula)
    return formula


def _move_into(bracket: Expression, formula: Expression) -> Expression:
    above, _ = _count(formula)
    moved = above & _divisors(bracket)
    if not moved or above[bracket, ONE] != 1:
        return formula
    factors = [base if n == ONE else apply("power", base, n) for base, n in moved.elements()]
    rest = _strike(formula, moved + Counter([(bracket, ONE)]), Counter())
    return rest * _each_term(bracket, lambda term: cancel(multiply(*factors, term)))


def _terms(formula: Expression) -> tuple[Expression, ...]:
    if formula.operator == "piecewise":
        return formula.operands[::2]
    return formula.operands if formula.operator == "add" else ()


def _each_term(formula: Expression, change: Callable[[Expression], Expression]) -> Expression:
    if formula.operator == "add":
        return add(*map(change, formula.operands))
    parts = [part if index % 2 else change(part) for index, part in enumerate(formula.operands)]
    return apply("piecewise", *parts)


def _divisors(formula: Expression) -> Counter[Factor]:
    """What the formula, or any term in its brackets, is divided by."""
    above, below = _count(formula)
    for base, exponent in above:
        for term in _terms(base) if exponent == ONE else ():
            below |= _divisors(term)
    return below


def _count(formula: Expression) -> tuple[Counter[Factor], Counter[Factor]]:
    found: dict[int, Counter[Factor]] = {_ABOVE: Counter(), _BELOW: Counter()}

    def keep(factor: Factor, side: int) -> bool:
        found[side][factor] += 1
        return True

    _filter(formula, keep)
    return found[_ABOVE], found[_BELOW]


def _strike(formula: Expression, above: Counter[Factor], below: Counter[Factor]) -> Expression:
    left = {_ABOVE: above.copy(), _BELOW: below.copy()}

    def keep(factor: Factor, side: int) -> bool:
        left[side][factor] -= 1
        return left[side][factor] < 0

    return _filter(formula, keep)


def _filter(
    formula: Expression,
    keep: Callable[[Factor, int], bool],
    side: int = _ABOVE,
    exponent: Expression = ONE,
) -> Expression:
    """The formula with 1 in place of each factor that `keep` rejects."""

    def inside(part: Expression, side: int = side, exponent: Expression = exponent) -> Expression:
        return _filter(part, keep, side, exponent)

    operator, operands = formula.operator, formula.operands
    if operator == "multiply":
        return multiply(*map(inside, operands))
    if operator == "divide":
        return inside(operands[0]) / inside(operands[1], -side)
    if operator == "negate":
        return -inside(operands[0])
    if (whole := whole_exponent(formula)) and operands[0].size <= _LARGEST_REPEATED_BASE:
        copies = [inside(operands[0], side if whole > 0 else -side) for _ in range(abs(whole))]
        if set(copies) == {operands[0]}:
            return formula
        return multiply(*copies) if whole > 0 else ONE / multiply(*copies)
    if operator == "power" and operands[0].operators <= _PLAIN:
        base = inside(operands[0], exponent=operands[1])
        return ONE if base == ONE else apply("power", base, operands[1])
    return formula if operator == "number" or keep((formula, exponent), side) else ONE
