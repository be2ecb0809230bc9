"""Doses: boluses and infusions, once or repeated."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from jaxsim.model.definition import require_known
from jaxsim.model.errors import ModelError
from jaxsim.model.expression import Expression
from jaxsim.model.parsing import parse
from jaxsim.model.values import as_numbers

FIELDS = ("time", "amount", "duration", "every", "count")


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


def requirements(dose: Mapping[str, Any], t0: Any, xp: Any = np) -> dict[str, tuple[Any, str]]:
    """For each field, whether it is valid and what it has to be."""
    time, amount, duration, every, count = (dose[field] for field in FIELDS)
    return {
        "time": (time >= t0, "t0 or later"),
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
            raise ModelError(f"the {field} of dose {index} is {found:g}; it must be {wanted}")
