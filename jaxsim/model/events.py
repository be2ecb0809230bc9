"""Changes made from outside the reactions: events, which have a trigger, and doses, which have a
time.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any

import numpy as np

from jaxsim.model.errors import Argument, Message, ModelError, require_known
from jaxsim.model.expression import Expression
from jaxsim.model.parsing import Formula, parse
from jaxsim.model.values import as_numbers

FIELDS = ("time", "amount", "duration", "every", "count")


@dataclass(frozen=True)
class Event:
    """Assign to species or parameters each time that `trigger` turns true.

    Events that trigger together go by priority, and then in the order listed. Every trigger is
    tested again after each.

    Args:
        trigger: A formula such as `"time >= 25"` or `"X > 5"`.
        assign: The new value of each species or parameter, as a number or a formula, which may
            have random draws.
        name: Used in messages; the trigger by default.
        fires_at_start: Whether a trigger that is already true at `t0` fires there.
        persistent: Whether it still fires if its trigger turns false before its turn.
        values_from_trigger: Whether its formulas read the state as it was when it triggered,
            or as it is at its turn.
        delay: The time from the trigger to the assignments: a formula, read at the trigger.
        priority: A formula. Of events that are due together, the highest goes first, and those
            with none go last.
        stop: Whether it ends the replicate or the solve, after its assignments.

    Examples:
        >>> refill = js.Network({"X": 0}, events=[js.Event("time >= 25", {"X": 50})])
        >>> js.simulate(refill, [24, 25], key=jax.random.key(0))["X"].tolist()
        [[0, 50]]
    """

    trigger: Formula
    assign: Mapping[str, Formula]
    _: KW_ONLY
    name: str | None = None
    fires_at_start: bool = False
    persistent: bool = True
    values_from_trigger: bool = True
    delay: Formula | None = None
    priority: Formula | None = None
    stop: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.assign, Mapping):
            raise ModelError(
                f"assign must map names to values, as in {{'X': 50}}, not {self.assign!r}"
            )


@dataclass(frozen=True)
class Dose:
    """An amount added to a species. Each number may be a parameter's name or a formula of them.

    Args:
        time: When it is first given, at `t0` or later.
        species: What it is added to.
        amount: The whole of one dose.
        duration: How long one dose takes to go in, at a constant rate. Zero is a bolus.
        every: The time from the start of one dose to the start of the next.
        count: How many doses; by default one or, with `every`, as many as the run has time for.

    Examples:
        >>> daily = js.Dose(0, "drug", 100, every=24, count=2)
        >>> js.solve(js.Network({"drug": 0}), [0, 24, 48], doses=[daily])["drug"].tolist()
        [100.0, 200.0, 200.0]
    """

    time: Any
    species: str
    amount: Any
    _: KW_ONLY
    duration: Any = 0
    every: Any = None
    count: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.species, str):
            raise ModelError(f"a Dose takes a time, a species' name and an amount, not {self}")


def read_doses(
    doses: Sequence[Dose] | Dose | None, species: Collection[str], parameters: Collection[str]
) -> list[tuple[str, dict[str, Any]]]:
    """Each dose's species, and its `FIELDS` as numbers, traced scalars or formulas."""
    listed = [doses] if isinstance(doses, Dose) else doses or []
    if not isinstance(listed, Sequence) or not all(isinstance(dose, Dose) for dose in listed):
        raise ModelError("doses must be a list of Dose objects")
    read = []
    for index, dose in enumerate(listed):
        require_known([dose.species], species, "species", f"dose {index}")
        given = vars(dose) | {"every": 0 if dose.every is None else dose.every}
        if dose.count is None:
            given["count"] = 1 if dose.every is None else math.inf
        fields = {
            field: _number(given[field], parameters, f"the {field} of dose {index}")
            for field in FIELDS
        }
        read.append((dose.species, fields))
    return read


def _number(value: Any, parameters: Collection[str], where: str) -> Any:
    if isinstance(value, str | Expression):
        formula = parse(value, parameters, where)
        require_known(sorted(formula.names), parameters, "parameter", where)
        if not formula.operators.isdisjoint({"time", "delay"}):
            raise ModelError(f"{where} reads the time; it must be fixed for a run")
        return formula
    value = as_numbers(value, where)
    if value.ndim:
        raise ModelError(f"{where} must be one number; to vary it, give a parameter's name")
    return value


def requirements(
    dose: Mapping[str, Any], t0: Any, xp: ModuleType = np
) -> dict[str, tuple[Any, str]]:
    """For each field, whether it is valid and what it has to be."""
    time, amount, duration, every, count = (dose[field] for field in FIELDS)
    return {
        "time": (time >= t0, Message(Argument("t0"), " or later")),
        "amount": (xp.isfinite(amount), "finite"),
        "duration": ((duration >= 0) & xp.isfinite(duration), "zero or more"),
        "count": ((count >= 0) & (count == xp.round(count)), "a whole number"),
        "every": (xp.isfinite(every) & ((every > 0) | (count <= 1)), "above zero, to repeat"),
    }


def check_dose(index: int, dose: Mapping[str, Any], t0: Any) -> None:
    """Refuse a dose whose numbers, each alone or one for each member, are not valid."""
    for field, (valid, wanted) in requirements(dose, t0).items():
        if not np.all(valid):
            found = np.broadcast_to(dose[field], np.shape(valid))[~valid].flat[0]
            raise ModelError(f"the {field} of dose {index} is {found:g}; it must be ", wanted)
