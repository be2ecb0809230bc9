"""Finds the reactions that a table can hold: a constant, times counts, times a shared factor."""

import collections
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxsim.model import expression as ex
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.expression import ONE, Expression
from jaxsim.ssa.laws import IsFixed, law_factors, whole_gains

Term = tuple[str, int]  # a species' count, less a whole number

# Up to this many reactions of an unusual kind cost less as code than as a wider table.
_FEW = 8
_USUAL_WIDTH = 4


class Product(NamedTuple):
    """`factor` is all else that moves in a run, such as a rate that an event sets."""

    channel: int
    rate: Expression
    terms: tuple[Term, ...]
    factor: Expression
    change: Mapping[str, int]

    @property
    def width(self) -> int:
        return max(len(self.terms), len(self.change))


def find_products(definition: Definition, is_fixed: IsFixed) -> list[Product]:
    species = frozenset(definition.species)
    found = [
        _product(index, channel, species, definition.discrete_mass_action, is_fixed)
        for index, channel in enumerate(definition.channels)
        if channel.delay is None and channel.cancels is None
        if "function" not in channel.law.operators
    ]
    sharing = collections.Counter(each.factor for each in found)
    found = [each for each in found if each.factor == ONE or sharing[each.factor] > _FEW]
    widest = max([_USUAL_WIDTH, *sorted(each.width for each in found)[:-_FEW]])
    return [each for each in found if each.width <= widest]


def _product(
    index: int, channel: Channel, species: Collection[str], discrete: bool, is_fixed: IsFixed
) -> Product:
    above, below, falling = law_factors(channel, discrete, is_fixed)
    moving = [factor for factor in (*above, *falling) if not is_fixed(factor)]
    candidates = [_term(factor, species) for factor in moving]
    terms, others = [], []
    for factor, term in zip(moving, candidates, strict=True):
        # `S - 2` cannot make the product negative if `S` and `S - 1` are factors too.
        if term and all((term[0], less) in candidates for less in range(term[1])):
            terms.append(term)
        else:
            others.append(factor)
    fixed = list(filter(is_fixed, above))
    divisor = ex.multiply(*(factor for factor in below if not is_fixed(factor)))
    if others or divisor != ONE:
        # A minus sign belongs to the factor, which may be negative itself.
        others += [each for each in fixed if each.operator == "number" and each.value < 0]
        fixed = [each for each in fixed if each not in others]
    return Product(
        index,
        ex.multiply(*fixed) / ex.multiply(*filter(is_fixed, below)),
        tuple(terms),
        ex.multiply(*others) / divisor,
        whole_gains(channel.change, f"reaction {channel.label!r}"),
    )


def _term(factor: Expression, species: Collection[str]) -> Term | None:
    count, less = factor, 0.0
    if factor.operator == "add" and len(factor.operands) == 2:
        count, number = sorted(factor.operands, key=lambda each: each.operator == "number")
        less = -number.value if number.operator == "number" else -1.0
    if count.operator == "name" and count.value in species and less >= 0 and less % 1 == 0:
        return count.value, int(less)
    return None
