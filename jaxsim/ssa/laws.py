"""A reaction's law as the factors of its stochastic propensity, and its stoichiometry."""

import math
from collections.abc import Callable, Mapping

from jaxsim.model import expression as ex
from jaxsim.model.algebra import factors
from jaxsim.model.definition import Channel
from jaxsim.model.errors import ModelError
from jaxsim.model.expression import Expression, apply

IsFixed = Callable[[Expression], bool]

LARGEST_ORDER = 64
_LARGEST_COEFFICIENT = 2**24


def law_factors(
    channel: Channel, discrete_mass_action: bool, is_fixed: IsFixed
) -> tuple[list[Expression], list[Expression], list[Expression]]:
    """The factors above the line, those below it, and the terms of falling factorials."""
    above, below = factors(channel.law)
    falling = []
    for species, order in channel.reactants.items():
        if channel.mass_action:
            if order % 1 or not 0 < order <= LARGEST_ORDER:
                raise ModelError(
                    f"reaction {channel.label!r}: with rate=, a reactant's coefficient must be a "
                    f"whole number up to {LARGEST_ORDER}"
                )
            below.append(ex.number(math.factorial(int(order))))
        elif discrete_mass_action and 1 < order == above.count(ex.name(species)):
            above = [factor for factor in above if factor != ex.name(species)]
        else:
            if discrete_mass_action and order > 1:
                above = [_falling_power(each, species, int(order), is_fixed) for each in above]
            continue
        falling += [ex.name(species) - ex.number(taken) for taken in range(int(order))]
    return above, below, falling


def _falling_power(factor: Expression, species: str, order: int, is_fixed: IsFixed) -> Expression:
    """`S^n` as a falling factorial, if the parameter `n` turns out to be the order."""
    if factor.operator != "power" or not is_fixed(factor.operands[1]):
        return factor
    (base, exponent), count = factor.operands, ex.name(species)
    if [part for part in factors(base)[0] if not is_fixed(part)] != [count]:
        return factor
    terms = [ex.substitute(base, {species: count - ex.number(i)}) for i in range(order)]
    matches = apply("eq", exponent, ex.number(order))
    return apply("piecewise", ex.multiply(*terms), matches, factor)


def whole_gains(gains: Mapping[str, float], source: str) -> dict[str, int]:
    for species, gain in gains.items():
        if not abs(gain) <= _LARGEST_COEFFICIENT or abs(gain - round(gain)) > 1e-9 * abs(gain):
            raise ModelError(
                f"{source} changes {species!r} by {gain:g}; a stochastic run needs "
                f"a whole stoichiometry of at most {_LARGEST_COEFFICIENT:,}"
            )
    return {species: round(gain) for species, gain in gains.items()}
