"""A table of observations as the times at which a particle filter stops, series by series."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxsim.inference.observing import FAMILIES, Observed
from jaxsim.model.errors import Argument, ModelError
from jaxsim.model.values import as_numbers
from jaxsim.readers.tables.measurements import Observations, read_observations


class Stops(NamedTuple):
    """Arrays by series and stop. A short series repeats its last time, with nothing to see."""

    t0: np.ndarray
    time: np.ndarray
    seen: np.ndarray  # by column too; NaN where there is no value
    marks: np.ndarray  # by tally too: whether it counts anew from here


class Table(NamedTuple):
    """The stops, and what messages and plots need to know of those with a value."""

    stops: Stops
    subjects: tuple[str, ...]
    where: np.ndarray  # by series and stop, such as "row 12"; empty if there is no value
    notes: tuple[str, ...]

    def place(self, series: int, stop: int) -> str:
        """A stop in words. One with no value is on the way to the next that has."""
        stop += int(np.argmax(self.where[series, stop:] != ""))
        subject = f"series {self.subjects[series]}, " if len(self.subjects) > 1 else ""
        return f"{self.where[series, stop]} ({subject}time {self.stops.time[series, stop]:g})"


def read_table(
    observed: Observed,
    data: object,
    t0: float,
    columns: Mapping[str, str] | None,
    rows: Mapping[str, object] | None,
) -> Table:
    """Read the observed columns of a DataFrame or a file."""
    names, start = [column.name for column in observed.columns], as_numbers(t0, "t0")
    if not isinstance(start, np.ndarray) or start.ndim or not np.isfinite(start):
        raise ModelError(Argument("t0"), f" must be one finite number, not {t0}")
    found = read_observations(data, names, columns=columns, outputs=names, rows=rows)
    _check(observed, found, float(start))
    if found.replicates is not None and "subject" not in (columns or {}):
        raise ModelError(
            f"column {found.replicates!r} may number independent series, or repeated measurements "
            "of one. For the first, pass ",
            Argument("columns", repr(found.replicates), key="subject"),
            "; for the second, name the subjects' column, or leave that column out",
        )
    subjects = tuple(dict.fromkeys(found.subject.tolist()))
    by_series = [_stops_of(observed, found, subject, float(start)) for subject in subjects]
    shape = (len(subjects), max(map(len, by_series)))
    time, seen = np.zeros(shape), np.full((*shape, len(names)), np.nan)
    marks, where = np.zeros((*shape, len(observed.tallies)), bool), np.full(shape, "", object)
    for series, own in enumerate(by_series):
        for index, ((moment, _), stop) in enumerate(sorted(own.items())):
            time[series, index:] = moment
            marks[series, index, stop.marked] = True
            for entry in stop.entries:
                seen[series, index, names.index(found.output[entry])] = found.value[entry]
                where[series, index] = str(found.where[entry])
    notes = found.notes
    if not np.isnan(found.sigma).all():
        notes += ("The table's SDs are not used: each column's spread is that of its formula.",)
    return Table(Stops(start, time, seen, marks), subjects, where, notes)


def _check(observed: Observed, found: Observations, t0: float) -> None:
    def refuse(wrong: np.ndarray, *cause: str) -> None:
        if wrong.any():
            first = wrong.argmax()
            value = f"{found.output[first]} = {found.value[first]:g}"
            raise ModelError(f"{found.where[first]}: {value} ", *cause)

    if found.records.dosed.any() or found.records.resets.any():
        raise ModelError(
            "the table has doses or resets, which a particle filter does not read; write them as "
            "events of the model, and leave their rows out"
        )
    refuse(found.censored != 0, "is censored, which a particle filter cannot weigh")
    refuse(found.time < t0, f"is before the start at {t0:g}; pass an earlier ", Argument("t0"))
    for name, family, _ in observed.columns:
        own, value = found.output == name, found.value
        if FAMILIES[family].of_counts:
            refuse(own & ((value < 0) | (value % 1 != 0)), f"is no count, as {family} needs")
        elif family == "lognormal":
            refuse(own & (value <= 0), "is not above zero, as lognormal needs")


class _Stop(NamedTuple):
    entries: list[int]  # of the observations
    marked: list[int]  # tallies


def _stops_of(
    observed: Observed, found: Observations, subject: str, t0: float
) -> dict[tuple[float, int], _Stop]:
    """One series' stops, by time and turn. Replicate values at one time are weighed in turn."""
    stops: dict[tuple[float, int], _Stop] = {}

    def stop(time: float, turn: int) -> _Stop:
        return stops.setdefault((time, turn), _Stop([], []))

    for index, column in enumerate(observed.columns):
        by_time: dict[float, list[int]] = {}
        own = (found.subject == subject) & (found.output == column.name)
        for entry in np.flatnonzero(own).tolist():
            by_time.setdefault(float(found.time[entry]), []).append(entry)
        previous, last_turn = t0, 0
        for time, entries in sorted(by_time.items()):
            for turn, entry in enumerate(entries):
                stop(time, turn).entries.append(entry)
            for number, tally in enumerate(observed.tallies):
                if tally.column != index:
                    continue
                spare = 0 if tally.window is None else time - tally.window - previous
                if abs(spare) <= 1e-9 * (time - previous) and tally.window is not None:
                    spare = 0
                if spare < 0:
                    raise ModelError(
                        f"{found.where[entries[0]]}: counting {column.name} over {tally.window:g} "
                        f"reaches back past time {previous:g}, its last value or the start"
                    )
                if spare:
                    stop(previous + spare, 0).marked.append(number)
                elif (previous, last_turn) in stops and previous < time:
                    stop(previous, last_turn).marked.append(number)
            previous, last_turn = time, len(entries) - 1
    return stops
