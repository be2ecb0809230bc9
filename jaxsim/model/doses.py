"""Doses and routes as users write them, and the reading of the `doses` argument."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.model.errors import Argument, Message, ModelError, require_known
from jaxsim.model.expression import Expression
from jaxsim.model.parsing import Formula, parse
from jaxsim.model.values import as_numbers, compute, is_traced

FIELDS = ("time", "amount", "duration", "every", "count")
# A dose that never comes, which fills the place of one that only other members have.
ABSENT = dict(zip(FIELDS, (math.inf, 0.0, 0.0, 0.0, 1.0), strict=True))
_PLAIN = frozenset([int, float, np.float64, np.int64])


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
        steady: Whether the same doses have always been given before `time`, so that the model is
            at their steady state. Without `every`, it is an infusion that has always been running.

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
    steady: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.species, str):
            raise ModelError(f"a Dose takes a time, a species' name and an amount, not {self}")


@dataclass(frozen=True)
class Route:
    """Where a table's doses go, and how. Each option is a number, or a formula of parameters.

    Args:
        species: What the doses are added to.
        lag: The time by which each is delayed.
        fraction: The share of each that arrives: its bioavailability.
        duration: That of an infusion whose `RATE` is -2; or of every dose, if the table has no
            column of rates or durations.
        rate: That of an infusion whose `RATE` is -1; or of every dose, likewise.

    Examples:
        >>> import pandas
        >>> table = pandas.DataFrame({"time": [0, 1, 3], "amt": [100, 0, 0]})
        >>> route = js.Route("drug", lag=2, fraction=0.5)
        >>> js.predict(js.Network({"drug": 0}), table, dosed=route)["drug"].tolist()
        [0.0, 0.0, 50.0]
    """

    species: str
    _: KW_ONLY
    lag: Formula = 0
    fraction: Formula = 1
    duration: Formula | None = None
    rate: Formula | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.species, str):
            raise ModelError(f"a Route takes a species' name, not {self.species!r}")


Doses = Sequence[Dose] | Sequence[Sequence[Dose]]


class ParsedDose(NamedTuple):
    """A dose, whose `FIELDS` are numbers or formulas.

    Where each member has its own list, one of these stands for a like dose of each. Its numbers
    then have an axis of members, as does `place`, which is -1 for a member that has no such dose.
    """

    species: str
    fields: dict[str, Any]
    steady: bool
    place: Any  # in its list

    def numbers(self, values: Mapping[str, Any], t0: Any) -> dict[str, Any]:
        """Its fields, with the formulas evaluated."""
        found = dict(self.fields)
        for field, given in self.fields.items():
            if isinstance(given, Expression):
                found[field] = value = compute(given, values, t0)
                if np.ndim(self.place):
                    xp: Any = jnp if is_traced(value) else np
                    found[field] = xp.where(self.place >= 0, value, ABSENT[field])
        return found

    def recorded(self, values: Mapping[str, Any], t0: Any) -> dict[str, Any]:
        """As a result keeps it."""
        return self.numbers(values, t0) | ({"steady": np.ones(())} if self.steady else {})


def count_lists(doses: Any) -> int | None:
    """The number of members, if each has its own list of doses."""
    nested = isinstance(doses, list | tuple) and doses and isinstance(doses[0], list | tuple)
    return len(doses) if nested else None


def every_dose(doses: Any) -> Sequence[Dose]:
    if count_lists(doses):
        return [dose for own in doses for dose in _as_list(own)]
    return _as_list(doses)


def _as_list(doses: Any) -> Sequence[Dose]:
    listed = [doses] if isinstance(doses, Dose) else doses or []
    if not isinstance(listed, Sequence) or not all(isinstance(dose, Dose) for dose in listed):
        raise ModelError("doses must be a list of Dose objects, or such a list for each member")
    return listed


def read_doses(
    doses: Any, species: Collection[str], parameters: Collection[str]
) -> list[ParsedDose]:
    if count_lists(doses):
        return _read_by_member(doses, species, parameters)
    read = []
    for index, dose in enumerate(_as_list(doses)):
        require_known([dose.species], species, "species", f"dose {index}")
        fields = _read_fields(dose, parameters, f"dose {index}")
        read.append(ParsedDose(dose.species, fields, bool(dose.steady), index))
    return read


def _given(dose: Dose) -> tuple[Any, ...]:
    every, unlimited = (0, 1) if dose.every is None else (dose.every, math.inf)
    count = unlimited if dose.count is None else dose.count
    return dose.time, dose.amount, dose.duration, every, count


def _read_fields(dose: Dose, parameters: Collection[str], where: str) -> dict[str, Any]:
    return {
        field: read_number(value, parameters, f"the {field} of {where}")
        for field, value in zip(FIELDS, _given(dose), strict=True)
    }


def _read_by_member(
    lists: Sequence[Any], species: Collection[str], parameters: Collection[str]
) -> list[ParsedDose]:
    """The n-th doses of one kind are put together, so that the count is that of a longest list."""
    groups: dict[Any, list[tuple[Any, ...]]] = {}
    no_formulas = (None,) * len(FIELDS)
    for member, own in enumerate(lists):
        seen: dict[Any, int] = {}
        for index, dose in enumerate(_as_list(own)):
            values: Any = _given(dose)
            formulas: Any = no_formulas
            if not _PLAIN.issuperset(map(type, values)):
                read = _read_fields(dose, parameters, f"dose {index} of member {member}").values()
                formulas = tuple(x if isinstance(x, Expression) else None for x in read)
                values = [0.0 if isinstance(x, Expression) else x for x in read]
            kind = dose.species, formulas, bool(dose.steady), dose.every is None
            seen[kind] = count = seen.get(kind, 0) + 1
            groups.setdefault((kind, count), []).append((member, index, *values))

    def column(members: Any, values: Any, absent: float) -> Any:
        filled = np.full(len(lists), absent)
        if not _PLAIN.issuperset(map(type, values)) and is_traced(values):
            return jnp.asarray(filled).at[members].set(jnp.array(values, float))
        filled[members] = values
        return filled

    found = []
    for ((name, formulas, steady, _), _), rows in groups.items():
        require_known([name], species, "species", f"dose {rows[0][1]} of member {rows[0][0]}")
        owners, places, *columns = zip(*rows, strict=True)
        members = np.array(owners)
        fields = {
            field: formula or column(members, values, ABSENT[field])
            for field, formula, values in zip(FIELDS, formulas, columns, strict=True)
        }
        found.append(ParsedDose(name, fields, steady, column(members, places, -1)))
    return found


def read_number(value: Any, parameters: Collection[str], where: str) -> Any:
    """One number, or a formula that is fixed for a run."""
    if isinstance(value, str | Expression):
        formula = parse(value, parameters, where)
        require_known(sorted(formula.names), parameters, "parameter", where)
        if not formula.operators.isdisjoint({"time", "delay"}):
            raise ModelError(f"{where} reads the time; it must be fixed for a run")
        return formula
    value = as_numbers(value, where)
    if value.ndim:
        raise ModelError(
            f"{where} must be one number; to vary it, give a parameter's name, or a list of "
            "doses for each member"
        )
    return value


Requirements = dict[str, tuple[Any, str]]  # for each field: whether it is valid, and what would be


def requirements(dose: Mapping[str, Any], steady: Any, t0: Any, xp: ModuleType) -> Requirements:
    time, amount, duration, every, count = (dose[field] for field in FIELDS)
    repeats = xp.where(steady, (every > 0) | (duration > 0) & (count == 1), count <= 1)
    return {
        "time": (
            time >= t0 - xp.where(steady, 2 * duration, 0),
            Message(Argument("t0"), " or later"),
        ),
        "amount": (xp.isfinite(amount), "finite"),
        "duration": ((duration >= 0) & xp.isfinite(duration), "zero or more"),
        "count": ((count >= 0) & (count == xp.round(count)), "a whole number"),
        "every": (xp.isfinite(every) & ((every > 0) | repeats), "above zero, to repeat"),
    }


def first_fault(
    checks: Requirements, numbers: Mapping[str, Any], place: Any
) -> tuple[str, float, int, int, str] | None:
    """The field, its value, the dose's place, the member, and what the value has to be."""
    for field, (valid, wanted) in checks.items():
        if not np.all(valid):
            valid, value, place = np.broadcast_arrays(np.atleast_1d(valid), numbers[field], place)
            index = tuple(np.argwhere(~valid)[0])
            return field, value[index], int(place[index]), index[0], wanted
    return None
