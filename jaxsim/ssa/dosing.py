"""Boluses in a stochastic run, as events that go ahead of the model's own.

The names that they add cannot be a model's, and are not among its parameters.
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import clock
from jaxsim.model import expression as ex
from jaxsim.model.definition import Definition, Trigger
from jaxsim.model.dose import Dose, check_dose, read_doses, requirements
from jaxsim.model.errors import ModelError
from jaxsim.model.expression import ONE, TIME, ZERO, Expression, apply
from jaxsim.model.values import Values, compute, is_traced

_ROUNDING = 2.0**-50
_BEGUN = "doses have begun"
# These pass every check, and stand in for traced numbers while the others are checked.
_VALID = {"time": 0.0, "amount": 0.0, "duration": 0.0, "every": 1e300, "count": 1.0}

_dosed: weakref.WeakKeyDictionary[Definition, dict[tuple[str, ...], Definition]]
_dosed = weakref.WeakKeyDictionary()


class Bolus(NamedTuple):
    species: str
    numbers: Mapping[str, Any]  # each alone, or one for each replicate
    valid: Any  # the checks that could not be made, because a number is traced


def read_boluses(
    doses: Sequence[Dose] | None, definition: Definition, values: Values, t0: Any
) -> tuple[Bolus, ...]:
    def number(given: Any, where: str) -> Any:
        if not isinstance(given, Expression):
            return given
        for name in sorted(given.names):
            if name in definition.variables or np.ndim(definition.start[name]):
                raise ModelError(f"{where} reads {name!r}, which an event sets or is an array")
        return compute(given, values.by_name, t0)

    boluses = []
    for index, (species, fields) in enumerate(
        read_doses(doses, definition.species, definition.parameters)
    ):
        dose = {key: number(given, f"the {key} of dose {index}") for key, given in fields.items()}
        boluses.append(Bolus(species, dose, _check(index, dose, t0)))
    return tuple(boluses)


def _check(index: int, dose: Mapping[str, Any], t0: Any) -> Any:
    known = {key: np.asarray(_VALID[key]) if is_traced(dose[key]) else dose[key] for key in dose}
    check_dose(index, known, -np.inf if is_traced(dose["time"], t0) else t0)
    for field, (valid, wanted) in _requirements(known, 0 if is_traced(t0) else t0, np).items():
        if not np.all(valid):
            found = np.broadcast_to(known[field], np.shape(valid))[~valid].flat[0]
            raise ModelError(f"the {field} of dose {index} is {found:.15g}; {wanted}")
    if not is_traced(dose, t0):
        return True
    checks = [*requirements(dose, t0, jnp).values(), *_requirements(dose, t0, jnp).values()]
    return functools.reduce(operator.and_, (valid for valid, _ in checks))


def _requirements(dose: Mapping[str, Any], t0: Any, xp: Any) -> dict[str, tuple[Any, str]]:
    """What a stochastic run asks of a dose, beyond what `solve` does."""
    size, single = abs(dose["amount"]), dose["amount"].dtype == np.float32
    is_whole = abs(size - size.round()) <= (2.0**-22 if single else 1e-12) * size
    # Past 2^20 that allowance for rounding would pass half a molecule.
    is_whole &= (size < 2.0**20) | (size == size.round()) & (size < 2.0**24) | (not single)
    tie = clock.AFTER_EVERYTHING * (xp.where(dose["time"] < np.inf, abs(dose["time"]), 0) + abs(t0))
    return {
        "duration": (
            dose["duration"] == 0,
            "a stochastic run cannot take an infusion. Use solve, or repeat a bolus with every=",
        ),
        "amount": (is_whole, "a stochastic run needs a whole number of molecules"),
        "every": (
            (dose["every"] > tie + 1e-24) | (dose["count"] <= 1),
            "the clock cannot tell such close doses apart",
        ),
    }


def _name(index: int, field: str) -> str:
    return f"{field} of dose {index}"


def dosed_values(values: Values, boluses: Sequence[Bolus]) -> Values:
    added: dict[str, Any] = {_BEGUN: np.zeros(())} if boluses else {}
    for index, (_, dose, _) in enumerate(boluses):
        own = {
            **dose,
            "amount": dose["amount"].round(),
            "next": dose["time"],
            "given": np.zeros(()),
        }
        added |= {_name(index, field): value for field, value in own.items()}
    batched = values.batched | {name for name, value in added.items() if value.ndim}
    return dataclasses.replace(values, by_name={**values.by_name, **added}, batched=batched)


def dosed_definition(definition: Definition, boluses: Sequence[Bolus]) -> Definition:
    """It depends on the dosed species alone, so new numbers find the same compiled code."""
    if not boluses:
        return definition
    known, targets = _dosed.setdefault(definition, {}), tuple(each.species for each in boluses)
    if targets not in known:
        known[targets] = _with_events(definition, targets)
    return known[targets]


def _with_events(definition: Definition, targets: Sequence[str]) -> Definition:
    doses, variables = [], list(definition.variables)
    begun, opening = ONE, []
    if any(
        not each.fires_at_start and each.condition.names.intersection(targets)
        for each in definition.triggers
    ):
        # A dose at t0 can turn such a trigger true, so an unnamed event lets it look first.
        begun, opening = ex.name(_BEGUN), [Trigger("", ONE, ((_BEGUN, ONE),), True, True, True)]
        variables.append(_BEGUN)
    after_doses = {species: ex.name(species) for species in targets}
    for index, species in enumerate(targets):
        first, amount, every, count, upcoming, given = (
            ex.name(_name(index, field))
            for field in ("time", "amount", "every", "count", "next", "given")
        )
        # Due a rounding early, so that 0.1 + 0.2 ties with whatever happens at 0.3.
        early = apply("min", *(upcoming * ex.number(1 + sign * _ROUNDING) for sign in (-1, 1)))
        arrived = Expression("reached", (early,), -clock.TIE)
        left = apply("and", begun, apply("lt", given, count))
        # The plain comparison is what stops the clock there.
        condition = apply("and", left, apply("or", arrived, apply("geq", TIME, upcoming)))
        assignments = (
            (species, ex.name(species) + amount),
            (upcoming.value, first + (given + ONE) * every),
            (given.value, given + ONE),
        )
        doses.append(Trigger(f"dose {index}", condition, assignments, True, True, False))
        variables += [upcoming.value, given.value]
        after_doses[species] += apply("piecewise", amount, apply("and", left, arrived), ZERO)
    # Events trigger in the same round as the doses, so they read the counts that those will leave.
    events = [
        dataclasses.replace(
            trigger,
            condition=apply(
                "and",
                begun if trigger.fires_at_start else ONE,
                ex.substitute(trigger.condition, after_doses),
            ),
            assignments=tuple(
                (target, ex.substitute(value, after_doses)) for target, value in trigger.assignments
            ),
        )
        for trigger in definition.triggers
    ]
    triggers = (*doses, *events, *opening)
    return dataclasses.replace(definition, variables=tuple(variables), triggers=triggers)


def doses_given(definition: Definition, variables: Sequence[Any], count: int) -> list[Any]:
    """How often each of the `count` doses has been given, from a state's variables."""
    return [variables[definition.variables.index(_name(index, "given"))] for index in range(count)]
