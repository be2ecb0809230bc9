"""Lays product laws out as the leaves of a tree.

Reactions that have all but one of their counts in common form a bundle, whose propensity is
`hub * sum(rate * member)`. Bundles are summed, a few at a time, into branches. The step sees each
branch as one reaction.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxsim.model.definition import Definition
from jaxsim.model.expression import ZERO, Expression
from jaxsim.ssa.products import Product, Term
from jaxsim.ssa.program import Table

_BRANCHES = 48
_LARGEST_FAN = 8


class Layout(NamedTuple):
    table: Table
    fans: tuple[int, ...]  # from a branch down to the reactions of a bundle
    factors: tuple[Expression, ...]  # by branch
    rates: dict[Expression, int]  # each distinct one, and the first channel that has it
    others: tuple[int, ...]  # the channels that are not in the table


class _Bundle(NamedTuple):
    hub: tuple[Term, ...]
    members: Sequence[tuple[str, Product]]


def lay_out(definition: Definition, products: Sequence[Product]) -> Layout:
    groups = _by_hub(products)
    padded = {
        size: sum(-len(each) % size + len(each) for each in groups.values()) for size in (4, 8)
    }
    size = 8 if padded[8] <= 1.25 * padded[4] else 4
    by_factor: dict[Expression, list[_Bundle]] = collections.defaultdict(list)
    for (factor, hub), members in groups.items():
        starts = range(0, len(members), size)
        by_factor[factor] += [_Bundle(hub, members[start : start + size]) for start in starts]
    ratio = padded[size] / size / _BRANCHES
    levels = max(math.ceil(math.log(ratio, _LARGEST_FAN)), 0)
    fans = (math.ceil(ratio ** (1 / max(levels, 1))),) * levels
    span, bundles, factors = math.prod(fans), [], []
    for factor, own in by_factor.items():
        bundles += own + [_Bundle((), ())] * (-len(own) % span)
        factors += [factor] * math.ceil(len(own) / span)
    rates = {ZERO: products[0].channel}
    for product in products:
        rates.setdefault(product.rate, product.channel)
    others = sorted(set(range(len(definition.channels))) - {each.channel for each in products})
    table = _tabulate(definition, bundles, size, span, list(rates), others)
    return Layout(table, (*fans, size), tuple(factors), rates, tuple(others))


def _by_hub(
    products: Sequence[Product],
) -> dict[tuple[Expression, tuple[Term, ...]], list[tuple[str, Product]]]:
    """The count that the fewest reactions multiply is the member, so that hubs are shared."""
    uses = collections.Counter(term for each in products if each.terms[1:] for term in each.terms)
    groups = collections.defaultdict(list)
    for product in products:
        ranked = sorted(product.terms, key=lambda term: (term[1], uses[term], term[0]))
        member = ranked[0][0] if ranked else ""
        groups[product.factor, tuple(ranked[1:])].append((member, product))
    return groups


def _tabulate(
    definition: Definition,
    bundles: Sequence[_Bundle],
    size: int,
    span: int,
    rates: Sequence[Expression],
    others: Sequence[int],
) -> Table:
    rows = {name: row for row, name in enumerate([*definition.species, ""])}
    numbered = {rate: index for index, rate in enumerate(rates)}
    leaves, channels = len(bundles) * size, len(definition.channels)
    hubs = (max(len(bundle.hub) for bundle in bundles), len(bundles))
    changes = (max(len(each.change) for bundle in bundles for _, each in bundle.members), leaves)

    def full(shape: int | tuple[int, int], value: int) -> np.ndarray:
        return np.full(shape, value, np.int32)

    table = Table(
        hub=full(hubs, rows[""]),
        less=full(hubs, 0),
        member=full(leaves, rows[""]),
        rate=full(leaves, numbered[ZERO]),
        changed=full((max(changes[0], 1), leaves), rows[""]),
        gain=full((max(changes[0], 1), leaves), 0),
        channel=full(leaves, -1),
        leaf=full(channels, -1),
        law=full(channels, 0),
    )
    table.law[list(others)] = range(len(others))
    for index, (hub, members) in enumerate(bundles):
        for position, (species, less) in enumerate(hub):
            table.hub[position, index], table.less[position, index] = rows[species], less
        for leaf, (member, product) in enumerate(members, index * size):
            table.member[leaf], table.rate[leaf] = rows[member], numbered[product.rate]
            for position, (species, gain) in enumerate(product.change.items()):
                table.changed[position, leaf], table.gain[position, leaf] = rows[species], gain
            table.channel[leaf], table.leaf[product.channel] = product.channel, leaf
            table.law[product.channel] = len(others) + index // span
    return table
