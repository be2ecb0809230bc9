"""Rate rules, restated for what a network holds: amounts, not concentrations."""

from typing import Any

from jaxsim.formats.sbml.checks import has_math
from jaxsim.formats.sbml.quantities import Quantities
from jaxsim.model.errors import ModelError
from jaxsim.model.expression import Expression, name, number


def read_rates(quantities: Quantities) -> dict[str, Expression]:
    rates = {}
    for target, formula in quantities.rates.items():
        where = f"the rate rule for {target!r}"
        if not quantities.has_value(target):
            raise ModelError(f"{target!r} has a rate rule, but no initial value")
        rates[target] = quantities.stored(target, formula, where)
        compartment = quantities.compartment_dividing(target)
        if compartment in quantities.rates:
            # The product rule: the amount is the concentration times the size.
            growth = quantities.in_amounts(quantities.rates[compartment], where)
            rates[target] += name(target) * growth / name(compartment)
    return rates


def keep_concentrations(model: Any, quantities: Quantities) -> dict[str, str]:
    """Give a rate rule to a new parameter where its species' compartment follows a moving rule.

    Such a size may have no derivative. So the concentration is what is integrated, and the amount
    becomes a rule. Returns the parameter that stands in for each species.
    """
    assigned = {
        assignment.getVariable()
        for event in model.getListOfEvents()
        for assignment in filter(has_math, event.getListOfEventAssignments())
    }
    stand_ins = {}
    for target in list(quantities.rates):
        compartment = quantities.compartment_dividing(target)
        if compartment not in quantities.rules:
            continue
        names, operators = _sources(quantities, compartment)
        moving = quantities.rates.keys() | quantities.species.keys()
        if names.isdisjoint(moving) and operators.isdisjoint({"time", "delay"}):
            continue
        for identifier in sorted(names & assigned):
            raise ModelError(
                f"not supported: a rate rule for the concentration of {target!r}, in a compartment "
                f"whose rule moves between events and reads {identifier!r}, which an event sets"
            )
        stand_ins[target] = level = quantities.new_name(f"{target}_concentration")
        quantities.initial[level] = _first_concentration(quantities, target, compartment)
        quantities.rates[level] = quantities.rates.pop(target)
        quantities.rules[target] = name(level)
    return stand_ins


def _first_concentration(quantities: Quantities, target: str, compartment: str) -> Expression:
    species = quantities.species[target]
    if target in quantities.initial:
        return quantities.initial.pop(target)
    if not quantities.has_amount(target):
        return quantities.assume_empty(target)
    if species.isSetInitialAmount():
        return number(species.getInitialAmount()) / name(compartment)
    return number(species.getInitialConcentration())


def _sources(quantities: Quantities, identifier: str) -> tuple[set[str], set[str]]:
    """The names and the operators in a rule, and in all the rules and laws that it reads."""
    formulas = quantities.rules | quantities.laws
    waiting, names, operators = [formulas[identifier]], set[str](), set[str]()
    while waiting:
        formula = waiting.pop()
        read = {*formula.names, *filter(None, map(quantities.compartment_dividing, formula.names))}
        waiting += [formulas[each] for each in read - names if each in formulas]
        names |= read
        operators |= formula.operators
    return names, operators
