"""Reads a table of measurements, long or wide, for `fit`."""

import functools
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsim.model.errors import Argument, ModelError
from jaxsim.readers import cells, nonmem
from jaxsim.readers.columns import (
    Series,
    assign_roles,
    filter_rows,
    long_series,
    read_outputs,
    sd_columns,
    time_titles,
    wide_series,
)
from jaxsim.readers.nonmem import TableDose
from jaxsim.readers.sheets import Landmark, Sheet, read_sheet


@dataclass(frozen=True, eq=False)
class Observations:
    """Arrays with an entry for each measurement, in the table's order.

    Attributes:
        output: The model's name for what was measured.
        sigma: Positive, or NaN where the table gives none.
        subject: As text; empty if the table has no subjects.
        where: For messages, such as "row 12", counted as a spreadsheet counts.
        rank: Its place among the doses at its own time: it includes those of no higher rank.
        notes: A sentence for each kind of row that was left out, with how many were.
    """

    time: np.ndarray
    output: np.ndarray
    value: np.ndarray
    sigma: np.ndarray
    subject: np.ndarray
    where: np.ndarray
    rank: np.ndarray
    doses: tuple[TableDose, ...] = ()
    notes: tuple[str, ...] = ()


def read_observations(
    data: Any,
    known: Sequence[str],
    *,
    columns: Mapping[str, str] | None,
    outputs: Sequence[str] | Mapping[str, str] | None,
    rows: Mapping[str, Any] | None,
) -> Observations:
    """`known` lists the model's outputs."""
    for argument, given in (("columns", columns), ("rows", rows)):
        if not isinstance(given, Mapping | None):
            raise ModelError(f"{argument} must be a mapping, not {given!r}")
    columns, rows, asked = columns or {}, rows or {}, read_outputs(outputs)
    sheet = read_sheet(data, Landmark(functools.partial(time_titles, columns, known), 2))
    roles = assign_roles(sheet, columns, known, asked)
    filtered = [sheet.find(title, "rows") for title in rows]
    kept, dosing = filter_rows(sheet, rows, roles, known)
    dosed, flagged = nonmem.classify_rows(sheet, roles, kept, dosing)
    measuring = kept & ~flagged
    if "value" in roles and not {"evid", "mdv"} & roles.keys():
        # Such files fill a dose's value with zero, for want of a missing one.
        measuring &= sheet.numbers(roles["value"], measuring & dosed) != 0
    if "name" in roles:
        series = long_series(sheet, roles, asked, known, measuring)
    else:
        series = wide_series(sheet, roles, asked, known, filtered, "sigma" in columns)
    if not series:
        raise ModelError(f"the table has no column for any of the outputs {', '.join(known)}")

    # These have a row for each of the table's, and a column for each series.
    output = np.stack([each.output for each in series], 1)
    filled = np.stack([sheet.filled(each.title) for each in series], 1) & measuring[:, None]
    used = filled & (output != "")
    value, sigma = np.stack([_read(sheet, each, used[:, i]) for i, each in enumerate(series)], 2)
    measured = used.any(1)
    if not measured.any():
        raise ModelError(f"column {series[0].title!r} has no measurement in the rows that are used")
    nonmem.check_measurements(sheet, roles, measured)
    time = sheet.numbers(roles["time"], measured | dosed)
    sheet.refuse((measured | dosed) & np.isnan(time), roles["time"], "is no time")
    labels = _subjects(sheet, roles.get("subject"), measured | dosed)
    subject = nonmem.individuals(labels, time, measured, dosed)
    given_doses = dosed & np.isin(subject, subject[measured])

    read = {*roles.values(), *(title for each in series for title in (each.title, each.sigma))}
    unread = [title for title in sheet.columns if title not in read]
    row = np.nonzero(used)[0]
    entries = np.concatenate([row, np.flatnonzero(given_doses)])
    kinds = np.concatenate([output[used], np.full(given_doses.sum(), "")])
    keys = list(zip(subject[entries], time[entries], kinds, strict=True))
    _refuse_hidden_groups(sheet, unread, known, entries, keys)
    doses = nonmem.read_doses(sheet, roles, given_doses, subject, time)
    doses, rank, trough = nonmem.in_row_order(doses, subject[row], time[row], row)
    counts = {
        "Rows left out by the row filter": (~kept & ~dosed).sum(),
        "Doses kept although outside the row filter": (~kept & given_doses).sum(),
        "Rows left out because EVID or MDV marks no measurement": (kept & flagged & ~dosed).sum(),
        "Rows left out for being of other outputs": (filled & ~used).sum(),
        "Missing values left out": (~filled & (measuring & ~dosed)[:, None]).sum(),
        "Zeros left out for being in the row of a dose": (kept & ~flagged & ~measuring).sum(),
        "Doses left out because their subject has no measurement": (dosed & ~given_doses).sum(),
        "Rows read as both a dose and a measurement": (measured & dosed).sum(),
        "Measurements listed before a dose at the same time, fitted as troughs": trough.sum(),
        "IDs that return with their own doses, read as new subjects": len(
            {*subject[subject != labels]}
        ),
        "Measurements that repeat a time, taken as replicates": len(row)
        - len({*zip(keys, rank, strict=False)}),
    }
    notes = [*sheet.notes, *(f"{what}: {count}." for what, count in counts.items() if count)]
    if ignored := [title for title in unread if title not in filtered]:
        notes.append(f"Columns not used: {', '.join(map(repr, ignored))}.")
    return Observations(
        time[row],
        output[used],
        value[used],
        sigma[used],
        subject[row],
        np.array([f"row {sheet.row_numbers[index]}" for index in row]),
        rank,
        doses,
        tuple(notes),
    )


def _read(sheet: Sheet, series: Series, used: np.ndarray) -> np.ndarray:
    value, sigma = sheet.numbers(series.title, used), sheet.numbers(series.sigma, used)
    sheet.refuse(sigma <= 0, series.sigma or "", "is no SD, which must be above zero")
    return np.stack([value, sigma])


def _subjects(sheet: Sheet, title: str | None, used: np.ndarray) -> np.ndarray:
    if title is None:
        return np.full(len(used), "")
    labels = sheet.labels(title)
    sheet.refuse(used & np.isin(labels, ["", "."]), title, "names no subject")
    first: dict[str, str] = {}
    for name in dict.fromkeys(labels[used].tolist()):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:")
        if (other := first.setdefault(plain, name)) != name:
            sheet.refuse(used & (labels == name), title, f"may be a misspelling of {other!r}")
    return labels


def _refuse_hidden_groups(
    sheet: Sheet, unread: Collection[str], known: Sequence[str], rows: np.ndarray, keys: list[Any]
) -> None:
    """Times that repeat may be replicates, unless a column of a few values tells them apart."""
    sds = sd_columns(sheet.columns)
    of_measurements = {*sds, *(title for titles in sds.values() for title in titles)}
    for title in unread:
        if title in of_measurements or cells.alike(cells.without_unit(title), known):
            continue
        labels, first = sheet.labels(title), dict[Any, int]()
        # A value for nearly every row is a measurement or a serial number; gaps make it a remark.
        if 2 * len({*labels[rows]}) > len({*rows}) or not sheet.filled(title)[rows].all():
            continue
        for row, key in zip(rows, keys, strict=True):
            if labels[earlier := first.setdefault(key, row)] != labels[row]:
                raise ModelError(
                    f"rows {sheet.row_numbers[earlier]} and {sheet.row_numbers[row]} are both at "
                    f"time {key[1]:g} but differ in column {title!r}; keep one group with ",
                    Argument("rows", "VALUE", key=title),
                    ", fit all with ",
                    Argument("columns", repr(title), key="subject"),
                    ", or title the column 'replicate' to pool them",
                )
