"""Subjects, each with its own times, doses and values, packed so that like ones solve together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim.fitting.observations import Observations
from jaxsim.model.dose import FIELDS, Dose, read_doses
from jaxsim.model.errors import ModelError, describe_unknown
from jaxsim.model.expression import Expression
from jaxsim.model.values import as_numbers


@dataclass(frozen=True)
class Regimen:
    """The structure of a list of doses: for each, its species and the fields that are formulas."""

    doses: tuple[tuple[str, tuple[Expression | None, ...]], ...]
    from_table: int  # how many of them, at the end

    def build(self, numbers: Any, lag: Any) -> list[Dose]:
        """`lag` has an entry for each dose."""
        built = []
        for index, (species, formulas) in enumerate(self.doses):
            own = {
                field: numbers[index, column] if formula is None else formula
                for column, (field, formula) in enumerate(zip(FIELDS, formulas, strict=True))
            }
            if index >= len(self.doses) - self.from_table:
                own["time"] = own["time"] + lag[index]
            built.append(Dose(species=species, **own))
        return built


class Group(NamedTuple):
    """Arrays with a row for each subject. Short rows of times repeat their last.

    A dose that follows a trough is `late`: it is given a moment after its time. So are the
    measurements that follow it at that time.
    """

    times: Any
    doses: Any
    fixed: dict[str, Any]
    late_times: Any
    late_doses: Any


class Packed(NamedTuple):
    regimens: tuple[Regimen, ...]
    groups: tuple[Group, ...]
    subjects: tuple[str, ...]  # in the order of the groups' rows
    place: np.ndarray  # of each measurement, among all the groups' times laid end to end


def for_subject(given: Any, subject: str, subjects: Sequence[str], what: str) -> Any:
    """An argument that is either the same for all, or a mapping by subject."""
    if not isinstance(given, Mapping):
        return given
    by_text = {f"{key:g}" if isinstance(key, float) else str(key): v for key, v in given.items()}
    if subject not in by_text:
        for stray in by_text.keys() - set(subjects):
            raise ModelError(f"{what}: {describe_unknown('subject', stray, subjects)}")
        raise ModelError(f"{what} has nothing for subject {subject!r}")
    return by_text[subject]


def pack(
    data: Observations,
    fixed: Mapping[str, Any],
    doses: Any,
    dosed: str | None,
    species: Sequence[str],
    parameters: Sequence[str],
) -> Packed:
    subjects = list(dict.fromkeys(data.subject.tolist()))
    if bool(data.doses) != (dosed is not None):
        raise ModelError(
            "the table has doses; say which species they go to with dosed="
            if data.doses
            else "dosed= is given, but the table has no doses; name their column in columns="
        )
    tabled = {subject: [d for d in data.doses if d.subject == subject] for subject in subjects}
    most = max(map(len, tabled.values()))
    members: dict[Regimen, list[tuple[str, Group]]] = {}
    places = {}
    for subject in subjects:
        rows = data.subject == subject
        troughs = data.time[rows & data.trough]
        late = np.isin(data.time[rows], troughs) & ~data.trough[rows]
        moments, places[subject] = np.unique([data.time[rows], late], axis=1, return_inverse=True)
        times = moments[0]
        listed = [Dose(d.time, dosed or "", d.amount, duration=d.duration) for d in tabled[subject]]
        listed += [Dose(times[-1], dosed or "", 0, count=0) for _ in range(most - len(listed))]
        own = for_subject(doses, subject, subjects, "doses")
        read = read_doses(own, species, parameters) + read_doses(listed, species, parameters)
        fields = [[dose[field] for field in FIELDS] for _, dose in read]
        formulas = [tuple(v if isinstance(v, Expression) else None for v in row) for row in fields]
        numbers = [[0.0 if isinstance(v, Expression) else v for v in row] for row in fields]
        values = {
            name: as_numbers(for_subject(value, subject, subjects, repr(name)), repr(name))
            for name, value in fixed.items()
        }
        regimen = Regimen(tuple(zip((name for name, _ in read), formulas, strict=True)), most)
        table = np.reshape(numbers, (-1, len(FIELDS)))
        late_doses = np.isclose(table[:, :1], troughs, 1e-12, 0).any(1)
        member = Group(times, table, values, moments[1] > 0, late_doses)
        members.setdefault(regimen, []).append((subject, member))

    groups, place, first = [], np.zeros(len(data.time), np.int32), 0
    for alike in members.values():
        width, padded = max(len(member.times) for _, member in alike), []
        for subject, member in alike:
            place[data.subject == subject] = first + places[subject].ravel()
            times, late = (
                np.pad(x, (0, width - len(x)), "edge") for x in (member.times, member.late_times)
            )
            padded.append(member._replace(times=times, late_times=late))
            first += width
        groups.append(jax.tree.map(lambda *parts: np.stack(parts), *padded))
    order = tuple(subject for alike in members.values() for subject, _ in alike)
    return Packed(tuple(members), tuple(groups), order, place)
