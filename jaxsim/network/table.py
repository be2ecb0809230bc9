"""Lays out a large network as a table, and decides when to.

Compiling every reaction is fastest for a small network, but takes minutes for a large one. In a
table, a law is a product: a constant, times amounts, times a shared factor. Under mass action the
amounts are counts. Any other law is itself an amount, which `forms` evaluates with those like it.

Reactions that have all but one of their amounts in common form a bundle, whose propensity is `hub *
sum(rate * member)`. Bundles are summed, a few at a time, into branches, and the step sees each
branch as one reaction. It also sees as one reaction all the laws of a form that reads the time.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxsim.model import expression as ex
from jaxsim.model.caching import cached_per_model
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.expression import ONE, ZERO, Expression
from jaxsim.network.effects import plan_effects
from jaxsim.network.forms import FormPlanner, Rows
from jaxsim.network.planning import Lifted, Plan, Planner
from jaxsim.network.program import (
    LEAST_OF_FORM,
    SUM_OF_FORM,
    CompiledReaction,
    Table,
    Tree,
    branch_name,
)
from jaxsim.network.propensities import IsFixed, law_factors, law_inputs

Term = tuple[str, int]  # an amount, less a whole number

# Up to this many reactions of an unusual kind cost less as code than as a wider table.
_FEW = 8
_USUAL_WIDTH = 4
_FACTORS = 8  # the most that are shared

_BRANCHES = 48
_LARGEST_FAN = 8

ALGORITHMS = ("auto", "unrolled", "table", "leap")

# The choice reads the model alone, so that a path does not depend on the size of the ensemble.
_FEWEST_FOR_A_TABLE = 64
# In reactions under mass action, about what each of these costs to compile when it is unrolled.
# A burst, or a law that reads the time, costs as much as a delay.
_COST_OF_A_LAW, _COST_OF_A_DELAY = 2, 5
_FEWEST_IDLE = 8  # Fewer cost less to carry than to put back.


class TableReaction(NamedTuple):
    """A reaction that a table can hold. Its propensity is `rate` times `terms` times `factor`.

    `factor` is all else that moves in a run, such as a rate that an event sets.
    """

    channel: int
    rate: Expression
    terms: tuple[Term, ...]
    factor: Expression


def _as_an_amount(channel: int) -> TableReaction:
    return TableReaction(channel, ONE, ((f"law {channel}", 0),), ONE)


def find_table_reactions(definition: Definition, is_fixed: IsFixed) -> list[TableReaction]:
    """The reactions that are leaves of a table's tree."""
    species, channels = frozenset(definition.species), definition.channels
    wide = _unusually_wide(definition)
    products = [
        _product(index, channel, species, definition.discrete_mass_action, is_fixed)
        for index, channel in enumerate(channels)
        if index not in wide and "function" not in channel.law.operators
    ]
    # Each shared factor is unrolled, with the species that it reads.
    sharing = collections.Counter(
        each.factor for each in products if len(each.factor.names & species) <= _USUAL_WIDTH
    )
    shared = {ONE} | {factor for factor, uses in sharing.most_common(_FACTORS) if uses > _FEW}
    longest = max([_USUAL_WIDTH, *sorted(len(each.terms) for each in products)[:-_FEW]])
    found = []
    for each in products:
        if each.factor in shared and len(each.terms) <= longest:
            found.append(each)
        elif "time" not in channels[each.channel].law.operators:
            found.append(_as_an_amount(each.channel))
    return found


def _timed_reactions(definition: Definition) -> list[int]:
    """The reactions whose formulas read the time in ways of their own."""
    taken = _unusually_wide(definition) | {each.channel for each in _products_of(definition)}
    return [
        index
        for index, each in enumerate(definition.channels)
        if index not in taken and "function" not in each.law.operators
    ]


def _unusually_wide(definition: Definition) -> set[int]:
    """A few plain reactions that change so many species that they would slow every step."""
    channels = definition.channels
    widest = max([_USUAL_WIDTH, *sorted(len(each.change) for each in channels)[:-_FEW]])
    return {
        index
        for index, each in enumerate(channels)
        if len(each.change) > widest and not each.at_initiation and each.cancels is None
    }


def _product(
    index: int, channel: Channel, species: Collection[str], discrete: bool, is_fixed: IsFixed
) -> TableReaction:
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
    return TableReaction(
        index,
        ex.multiply(*fixed) / ex.multiply(*filter(is_fixed, below)),
        tuple(terms),
        ex.multiply(*others) / divisor,
    )


def _term(factor: Expression, species: Collection[str]) -> Term | None:
    count, less = factor, 0.0
    if factor.operator == "add" and len(factor.operands) == 2:
        count, number = sorted(factor.operands, key=lambda each: each.operator == "number")
        less = -number.value if number.operator == "number" else -1.0
    if count.operator == "name" and count.value in species and less >= 0 and less % 1 == 0:
        return count.value, int(less)
    return None


class _Bundle(NamedTuple):
    hub: tuple[Term, ...]
    members: Sequence[tuple[str, TableReaction]]


class _Layout(NamedTuple):
    bundles: list[_Bundle]
    fans: tuple[int, ...]  # from a branch down to the reactions of a bundle
    factors: list[Expression]  # by branch


def _lay_out(products: Sequence[TableReaction]) -> _Layout:
    if not products:  # A tree has at least one branch.
        return _Layout([_Bundle((), ())], (1,), [ONE])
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
    # Given the levels, a wider fan costs less code than more branches.
    fans = (min(math.ceil((3 * ratio) ** (1 / max(levels, 1))), _LARGEST_FAN),) * levels
    span, bundles, factors = math.prod(fans), [], []
    for factor, own in by_factor.items():
        bundles += own + [_Bundle((), ())] * (-len(own) % span)
        factors += [factor] * math.ceil(len(own) / span)
    return _Layout(bundles, (*fans, size), factors)


def _by_hub(
    products: Sequence[TableReaction],
) -> dict[tuple[Expression, tuple[Term, ...]], list[tuple[str, TableReaction]]]:
    """The count that the fewest reactions multiply is the member, so that hubs are shared."""
    uses = collections.Counter(term for each in products if each.terms[1:] for term in each.terms)
    groups = collections.defaultdict(list)
    for product in products:
        ranked = sorted(product.terms, key=lambda term: (term[1], uses[term], term[0]))
        member = ranked[0][0] if ranked else ""
        groups[product.factor, tuple(ranked[1:])].append((member, product))
    return groups


def _indexes(rows: Rows, layout: _Layout, others: Sequence[list[int]]) -> list[np.ndarray]:
    """The fields of a `Table` that say where each reaction is.

    `others` has the reactions of each law that comes before the branches.
    """
    bundles, channels = layout.bundles, rows.planner.definition.channels
    size, span = layout.fans[-1], math.prod(layout.fans[:-1])
    hubs = (max(len(bundle.hub) for bundle in bundles), len(bundles))

    def full(shape: int | tuple[int, int], value: int) -> np.ndarray:
        return np.full(shape, value, np.int32)

    one, zero = rows.amounts[""], rows.constant(Lifted(ZERO, "a reaction"))
    hub, less = full(hubs, one), full(hubs, 0)
    member, rate, channel = (full(len(bundles) * size, value) for value in (one, zero, -1))
    leaf_of, law = full(len(channels), -1), full(len(channels), 0)
    for index, members in enumerate(others):
        law[members] = index
    for index, bundle in enumerate(bundles):
        for position, (species, taken) in enumerate(bundle.hub):
            hub[position, index], less[position, index] = rows.amounts[species], taken
        for leaf, (name, product) in enumerate(bundle.members, index * size):
            source = f"reaction {channels[product.channel].label!r}"
            member[leaf], rate[leaf] = (
                rows.amounts[name],
                rows.constant(Lifted(product.rate, source)),
            )
            channel[leaf], leaf_of[product.channel] = product.channel, leaf
            law[product.channel] = len(others) + index // span
    unrolled = np.array([*(each[0] for each in others), *[-1] * len(layout.factors)], np.int32)
    return [hub, less, member, rate, channel, leaf_of, law, unrolled]


@cached_per_model
def _products_of(definition: Definition) -> list[TableReaction]:
    return find_table_reactions(definition, Planner(definition).is_fixed)


def choose_algorithm(definition: Definition, asked: str) -> str:
    """The algorithm that was asked for or, for "auto", the faster of the two exact forms."""
    if asked != "auto":
        return asked
    return "table" if _cost_unrolled(definition) >= _FEWEST_FOR_A_TABLE else "unrolled"


@cached_per_model
def _cost_unrolled(definition: Definition) -> int:
    """The cost of compiling what a table would hold, in reactions under mass action."""
    laws = sum(
        _COST_OF_A_LAW if each == _as_an_amount(each.channel) else 1
        for each in _products_of(definition)
    )
    delays = sum(bool(each.at_initiation) for each in definition.channels)
    return laws + _COST_OF_A_DELAY * (delays + len(_timed_reactions(definition)))


@cached_per_model
def plan_for(definition: Definition, dtype: str, algorithm: str) -> Plan:
    """The plan of a network for one algorithm. Its precision may be higher than `dtype`."""
    if algorithm == "table" and definition.channels:
        return _plan_table(definition, dtype)
    plan = Planner(definition, leaps=algorithm == "leap").plan(dtype)
    if algorithm == "leap" and _leaps_in_a_table(definition):
        return _with_leaps(_plan_table(definition, plan.program.dtype), plan)
    return plan


def _leaps_in_a_table(definition: Definition) -> bool:
    """A leap reads delays, bursts and functions from unrolled code."""
    unrolled = any(x.at_initiation or "function" in x.law.operators for x in definition.channels)
    return not unrolled and choose_algorithm(definition, "auto") == "table"


def _with_leaps(table: Plan, written_out: Plan) -> Plan:
    """A table for the exact steps, with the formulas and constants that a leap evaluates."""
    program, tree = written_out.program, table.program.tree
    assert tree is not None
    formulas = [law.propensity for law in program.laws]
    formulas += [x.condition for x in program.events if "entry" not in x.condition.operators]
    read = frozenset().union(*(each.names for each in formulas))
    constants = {name: each for name, each in written_out.constants.items() if name in read}
    tree = dataclasses.replace(tree, written_out=program, leap_constants=tuple(constants))
    return dataclasses.replace(
        table,
        program=dataclasses.replace(table.program, tree=tree, leaps=True),
        rates=(*table.rates, *constants.values()),
    )


def _plan_table(definition: Definition, dtype: str) -> Plan:
    """The other laws are planned as usual, with one more for each branch of the table."""
    products, channels = _products_of(definition), definition.channels
    layout, wide = _lay_out(products), _unusually_wide(definition)
    others = [i for i, x in enumerate(channels) if i in wide or "function" in x.law.operators]
    planner = FormPlanner(definition)
    rows = Rows(planner)
    amounts = [each.channel for each in products if each == _as_an_amount(each.channel)]
    parts, laws = rows.add_laws({each: planner.propensity(channels[each])[0] for each in amounts})
    timed = rows.tabulate(
        {each: planner.propensity(channels[each])[0] for each in _timed_reactions(definition)}
    )
    for members in timed.members:
        law_inputs(channels[members[0]], definition)  # It refuses a form that cannot be bounded.
    effects = plan_effects(rows, wide)
    dtype = "float64" if planner.needs_double or timed.forms else dtype
    exact = [dtype == "float32" and x in planner.needs_last_digit for x in definition.species]
    table = Table._make(
        [
            *_indexes(rows, layout, [*([each] for each in others), *timed.members]),
            parts.indexes,
            laws.indexes,
            timed.indexes,
            tuple(np.array(each, np.int32) for each in timed.members),
            np.array([*exact, False]),
            effects.effects,
        ]
    )

    unrolled = [channels[each] if each in wide else _law_alone(channels[each]) for each in others]
    branches = [branch_name(index) for index in range(len(layout.factors))]
    firsts = table.channel[:: math.prod(layout.fans)]

    def with_branches(surplus: float) -> Definition:
        added = [
            Channel(channels[first].label, {}, {}, law, False, None, {}, None)
            for first, name, factor in zip(firsts, branches, layout.factors, strict=True)
            for law in [ex.number(surplus) * ex.name(name) * factor]
        ]
        return dataclasses.replace(definition, channels=(*unrolled, *added))

    used = touched(with_branches(1))
    named = {row: name for row, name in enumerate(definition.species) if name in used}
    tree = Tree(
        definition.species,
        tuple(named),
        len(branches),
        layout.fans,
        parts.forms,
        laws.forms,
        timed.forms,
        effects.delays,
        effects.bursts,
        cancels=any(each.cancels is not None for each in channels),
        needs_last_digit=any(exact),
    )
    plan = Planner(with_branches(tree.surplus(dtype)), [*named.values()], branches).plan(dtype)
    if plan.program.dtype != dtype:
        return _plan_table(definition, plan.program.dtype)
    completions, planned = tuple(planner.completions), plan.program.laws
    together = (
        *planned[: len(others)],
        *map(_timed_law, range(len(timed.forms))),
        *planned[len(others) :],
    )
    return dataclasses.replace(
        plan,
        program=dataclasses.replace(
            plan.program, laws=together, tree=tree, completions=completions, heaps=bool(completions)
        ),
        delays=tuple(planner.delays),
        table=table,
        rates=tuple(rows.constants),
    )


def _timed_law(form: int) -> CompiledReaction:
    """The laws of one timed form as one reaction, which is thinned like any other."""
    total, least = (Expression(each, value=form) for each in (SUM_OF_FORM, LEAST_OF_FORM))
    return CompiledReaction(total, (), least, timed=True, cancels=None)


def _law_alone(channel: Channel) -> Channel:
    """A reaction without its effects, which the table has."""
    return Channel(
        channel.label, channel.reactants, {}, channel.law, channel.mass_action, None, {}, None
    )


def touched(definition: Definition) -> set[str]:
    """The names that reactions and events read or change."""
    names: set[str] = set()
    for channel in definition.channels:
        names.update(law_inputs(channel, definition)[1], channel.reactants)
        names.update(channel.change, channel.completion)
        names.update(*(formula.names for formula in channel.at_initiation))
    for trigger in definition.triggers:
        names.update(dict(trigger.assignments), *(each.names for each in trigger.formulas))
    return names


@cached_per_model
def without_idle_species(definition: Definition) -> Definition:
    """The network less the species that nothing reads or changes, which a run need not carry."""
    # A function is given every species, whichever it uses.
    if any("function" in each.law.operators for each in definition.channels):
        return definition
    used = touched(definition)
    busy = tuple(name for name in definition.species if name in used) or definition.species[:1]
    if len(definition.species) - len(busy) < _FEWEST_IDLE:
        return definition
    return dataclasses.replace(definition, species=busy)
