"""Chooses between unrolling every reaction and keeping the product laws in a table."""

import dataclasses
import weakref

from jaxsim.model import expression as ex
from jaxsim.model.definition import Channel, Definition
from jaxsim.ssa.functions import law_inputs
from jaxsim.ssa.layout import lay_out
from jaxsim.ssa.plan import Lifted, Plan, Planner
from jaxsim.ssa.products import Product, find_products
from jaxsim.ssa.program import Tree, branch_name

ALGORITHMS = ("auto", "unrolled", "table")

# The choice reads the model alone, so that a path does not depend on the size of the ensemble.
_FEWEST_FOR_A_TABLE = 64

_products: weakref.WeakKeyDictionary[Definition, list[Product]] = weakref.WeakKeyDictionary()
_plans: weakref.WeakKeyDictionary[Definition, dict[tuple[str, str], Plan]]
_plans = weakref.WeakKeyDictionary()


def _products_of(definition: Definition) -> list[Product]:
    if definition not in _products:
        _products[definition] = find_products(definition, Planner(definition).is_fixed)
    return _products[definition]


def choose_algorithm(definition: Definition, asked: str) -> str:
    if asked != "auto":
        return asked
    return "table" if len(_products_of(definition)) >= _FEWEST_FOR_A_TABLE else "unrolled"


def plan_for(definition: Definition, dtype: str, algorithm: str) -> Plan:
    known = _plans.setdefault(definition, {})
    if (dtype, algorithm) not in known:
        tabled = algorithm == "table" and _products_of(definition)
        plan = _plan_table(definition, dtype) if tabled else Planner(definition).plan(dtype)
        known[dtype, algorithm] = plan
    return known[dtype, algorithm]


def _plan_table(definition: Definition, dtype: str) -> Plan:
    """The other reactions are planned as usual, with one more for each branch of the table."""
    layout = lay_out(definition, _products_of(definition))
    channels = [definition.channels[index] for index in layout.others]
    branches = [branch_name(index) for index in range(len(layout.factors))]
    laws = layout.table.law.tolist()
    labels = [
        definition.channels[laws.index(len(channels) + i)].label for i in range(len(branches))
    ]

    def with_branches(surplus: float) -> Definition:
        added = [
            Channel(
                label, {}, {}, ex.number(surplus) * ex.name(name) * factor, False, None, {}, None
            )
            for label, name, factor in zip(labels, branches, layout.factors, strict=True)
        ]
        return dataclasses.replace(definition, channels=(*channels, *added))

    used = touched(with_branches(1))
    named = {row: name for row, name in enumerate(definition.species) if name in used}
    tree = Tree(definition.species, tuple(named), len(branches), layout.fans)
    plan = Planner(with_branches(tree.surplus(dtype)), [*named.values()], branches).plan(dtype)
    if plan.program.dtype != dtype:
        return _plan_table(definition, plan.program.dtype)
    rates = tuple(
        Lifted(rate, f"reaction {definition.channels[channel].label!r}")
        for rate, channel in layout.rates.items()
    )
    program = dataclasses.replace(plan.program, tree=tree)
    return dataclasses.replace(plan, program=program, table=layout.table, rates=rates)


def touched(definition: Definition) -> set[str]:
    """The names that reactions and events read or change."""
    names: set[str] = set()
    for channel in definition.channels:
        names.update(law_inputs(channel, definition)[1], channel.reactants)
        names.update(channel.change, channel.completion)
    for trigger in definition.triggers:
        names.update(dict(trigger.assignments), *(each.names for each in trigger.formulas))
    return names
