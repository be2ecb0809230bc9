"""Splitting a net rate law into its forward and reverse fluxes.

Not every minus sign is a reverse flux: `k*P*(P - 1)/2` has none. A negative term counts only if
it behaves like one, which is judged by its value when a species is absent, and by whether
it can outweigh the rest. Whatever is decided, forward minus reverse is the law.
"""

import math
from collections.abc import Collection, Iterator, Mapping

from jaxsim.formats.sbml.cancelling import cancel
from jaxsim.formats.sbml.probing import only_damps
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import ZERO, Expression, add, apply, multiply, number, rewrite, walk
from jaxsim.model.reaction import Side

Halves = tuple[Expression, Expression]


def split_law(
    law: Expression, reactants: Side, products: Side, parameters: Mapping[str, float]
) -> Halves | None:
    """The forward and reverse fluxes, or None if the law has no reverse flux that shows."""
    if not any(_signed(node)[0] < 0 for node in walk(law) if node.operator in ("negate", "number")):
        return None
    # A parameter left at zero is there to be overridden.
    fixed = {each: parameters[each] for each in law.names if parameters.get(each)}
    halves = _Splitter(reactants, products, fixed).sum(law, 1)
    return halves and (cancel(halves[0]), cancel(halves[1]))


def plain_reverse(
    law: Expression,
    reactants: Side,
    products: Side,
    parameters: Mapping[str, float],
    species: Collection[str],
) -> Halves | None:
    """The two fluxes of a reaction marked irreversible, if its law is plainly kf*A - kr*B.

    That needs a reverse constant of its own, other than zero. `k*(N - X)` and `r*X*(1 - X/K)` are
    limits on a forward flux, which their authors may well have meant to keep whole.
    """
    halves = split_law(law, reactants, products, parameters)
    if halves is None or not _vanishes(halves[1], products):
        return None
    forward, reverse = (half.names.difference(species) for half in halves)
    switched_off = any(
        parameters.get(each) == 0 and _vanishes(halves[1], [each]) for each in reverse
    )
    distinct = reverse - forward and (reactants or forward - reverse)
    crossed = _vanishes(halves[0], products) or _vanishes(halves[1], reactants)
    return halves if distinct and not (crossed or switched_off) else None


class _Splitter:
    """Each method splits `sign * formula`."""

    def __init__(self, reactants: Side, products: Side, fixed: Mapping[str, float]) -> None:
        self.fixed = fixed
        self.consumed = {each for each, count in reactants.items() if count > products.get(each, 0)}
        self.made = {each for each, count in products.items() if count > reactants.get(each, 0)}
        self.products = set(products)
        self.paired = {each for each, count in reactants.items() if count > 1 and each in products}

    def sum(self, formula: Expression, sign: int) -> Halves | None:
        forward, reverse, others = [], [], []
        terms = list(_terms(formula, sign))
        if self._is_falling_factorial(formula):
            return None
        gains = add(*(term for term_sign, term in terms if term_sign > 0))
        undamped = gains
        for term_sign, term in terms:
            if term_sign > 0 or not self._is_reverse(term, gains):
                others.append((term_sign, term))
            # In `k - k*X/(K + X) - d*X` the second term is a brake, whatever the parameters.
            elif only_damps(undamped, term, {}):
                others.append((term_sign, term))
                undamped -= term
            else:
                reverse.append(term)
        has_own_reverse = bool(reverse)
        for term_sign, term in others:
            halves = self.product(term, term_sign)
            # In `kf*(total - B) - kr*B` the bracket is what is left of the reactant.
            if halves and (not has_own_reverse or _vanishes(halves[0], self.consumed)):
                forward.append(halves[0])
                reverse.append(halves[1])
            elif has_own_reverse and self._belongs_to_reverse(term):
                reverse.append(-term if term_sign > 0 else term)
            else:
                forward.append(term if term_sign > 0 else -term)
        fluxes = add(*forward), add(*reverse)
        return fluxes if reverse and not only_damps(*fluxes, self.fixed) else None

    def product(self, formula: Expression, sign: int) -> Halves | None:
        operands = formula.operands
        if formula.operator == "add":
            return self.sum(formula, sign)
        if formula.operator == "piecewise":
            return self._piecewise(operands, sign)
        if formula.operator == "divide":
            halves = self.product(operands[0], sign)
            return halves and (halves[0] / operands[1], halves[1] / operands[1])
        if formula.operator != "multiply":
            return None
        found = [
            (index, halves)
            for index, factor in enumerate(operands)
            if (halves := self.product(factor, sign))
        ]
        if len(found) != 1:
            return None
        index, halves = found[0]
        forward, reverse = (
            multiply(*operands[:index], half, *operands[index + 1 :]) for half in halves
        )
        # In `k*A*(sites - B)` both halves need the reactant, so the bracket is a capacity.
        if _vanishes(reverse, self.consumed) and not _vanishes(halves[1], self.consumed):
            return None
        return forward, reverse

    def _piecewise(self, operands: tuple[Expression, ...], sign: int) -> Halves | None:
        forward, reverse = list(operands), list(operands)
        for index in range(0, len(operands), 2):
            whole = operands[index] if sign > 0 else -operands[index]
            forward[index], reverse[index] = self.sum(operands[index], sign) or (whole, ZERO)
        if all(value == ZERO for value in reverse[::2]):
            return None
        return apply("piecewise", *forward), apply("piecewise", *reverse)

    def _is_reverse(self, term: Expression, gains: Expression) -> bool:
        if self.made:
            return _vanishes(term, self.made)
        if term.names & self.consumed:
            return _vanishes(term, self.consumed & self.products)
        return bool(gains.names & self.consumed)

    def _belongs_to_reverse(self, term: Expression) -> bool:
        """As the last term does in `kf*A - kr*B^2 + kr*B`."""
        needs_no_reactant = bool(self.consumed) and not term.names & self.consumed
        return needs_no_reactant and _vanishes(term, self.made)

    def _is_falling_factorial(self, formula: Expression) -> bool:
        """`X^2 - X` counts pairs, even where X is also a product."""
        return formula.operator == "add" and any(
            _vanishes(formula, [species], at=1)
            and not _vanishes(formula.operands[0], [species], at=1)
            for species in self.paired
        )


def _terms(formula: Expression, sign: int) -> Iterator[tuple[int, Expression]]:
    own_sign, formula = _signed(formula)
    if formula.operator == "add":
        for operand in formula.operands:
            yield from _terms(operand, sign * own_sign)
    else:
        yield sign * own_sign, formula


def _signed(formula: Expression) -> tuple[int, Expression]:
    """Take the minus signs out of a product or quotient."""
    if formula.operator == "number" and formula.value < 0:
        return -1, number(-formula.value)
    if formula.operator not in ("negate", "multiply", "divide"):
        return 1, formula
    signs, parts = zip(*map(_signed, formula.operands), strict=True)
    if formula.operator == "negate":
        return -signs[0], parts[0]
    unsigned = multiply(*parts) if formula.operator == "multiply" else parts[0] / parts[1]
    return math.prod(signs), unsigned


def _vanishes(formula: Expression, species: Collection[str], at: float = 0) -> bool:
    """Whether setting any one of `species` to `at` makes the formula zero."""
    # Unrelated values, so that nothing cancels by accident.
    values = {each: math.log(7.3 + index) for index, each in enumerate(sorted(formula.names))}

    def is_zero(changed: dict[str, float]) -> bool:
        return bool(evaluate(rewrite(formula, _without_switches), values | changed, math.e) == 0)

    present = [each for each in species if each in values]
    return any(is_zero({each: at}) for each in present) and not is_zero({})


def _without_switches(node: Expression) -> Expression | None:
    """Add up the branches of a piecewise, so that one that is switched off hides nothing.

    A species that is absent is taken to have been absent in the past as well.
    """
    if node.operator == "delay":
        return rewrite(node.operands[0], _without_switches)
    if node.operator != "piecewise":
        return None
    return add(*(rewrite(branch, _without_switches) for branch in node.operands[::2]))
