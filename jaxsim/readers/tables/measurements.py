"""Reads a table of measurements, long or wide, for `fit`, and one of doses for `predict`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxsim.model.errors import Argument, ModelError
from jaxsim.readers.tables import cells, nonmem, units
from jaxsim.readers.tables.columns import assign_roles, has_amount, is_nonmem, time_titles, titled
from jaxsim.readers.tables.groups import (
    refuse_hidden_groups,
    refuse_hidden_subjects,
    refuse_mixed_units,
)
from jaxsim.readers.tables.nonmem import Covariates, Records
from jaxsim.readers.tables.rows import filter_rows
from jaxsim.readers.tables.series import Series, long_series, read_outputs, wide_series
from jaxsim.readers.tables.sheets import HeaderRule, Sheet, read_sheet
from jaxsim.readers.tables.times import from_first_record, read_times


@dataclass(frozen=True, eq=False)
class Observations:
    """Arrays with an entry for each measurement, in the table's order.

    Attributes:
        output: The model's name for what was measured.
        sigma: Positive, or NaN where the table gives none.
        subject: As text; empty if the table has no subjects.
        where: For messages, such as "row 12", counted as a spreadsheet counts.
        column: The title of the column that it is in.
        censored: 1 where the true value is below `value`, -1 where it is above, and otherwise 0.
        limit: The other end of the interval that a censored value lies in, or NaN.
        record: Its index in `records`.
        notes: A sentence for each kind of row that was left out, with how many were.
        replicates: The title of a column that numbers replicates, if there is one.
    """

    time: np.ndarray
    output: np.ndarray
    value: np.ndarray
    sigma: np.ndarray
    subject: np.ndarray
    where: np.ndarray
    column: np.ndarray
    censored: np.ndarray
    limit: np.ndarray
    record: np.ndarray
    records: Records
    notes: tuple[str, ...] = ()
    replicates: str | None = None


def read_observations(
    data: object,
    known: Sequence[str],
    *,
    columns: Mapping[str, str] | None,
    outputs: Sequence[str] | Mapping[str, str] | None,
    rows: Mapping[str, object] | None,
    covariates: Covariates | None = None,
) -> Observations:
    """The measurements in a DataFrame or a file, of the model's outputs in `known`."""
    nonmem.require_mapping(columns=columns, rows=rows)
    columns, rows, asked = columns or {}, rows or {}, read_outputs(outputs)
    sheet, covariates = _open(data, columns, known, 2), covariates or Covariates()
    bound = list(nonmem.find_covariates(sheet, covariates).values())
    roles = assign_roles(sheet, columns, known, asked, bound)

    # Which rows count, and what they measure.
    filtered = [sheet.find(title, "rows") for title in rows]
    kept, dosing = filter_rows(sheet, rows, roles, known)
    kinds = nonmem.classify_rows(sheet, roles, kept, dosing)
    dosed, flagged = kinds.dosed, kinds.unmeasured
    measuring = kept & ~flagged
    # `outputs={"DV": ...}` reads that column as a wide table's, but it is still NONMEM's.
    named = titled("value", sheet.columns) if len(asked) == 1 and titled("value", asked) else []
    values = roles.get("value") or next(iter(named), None)
    if values and not {"evid", "mdv"} & roles.keys():
        # Such files fill a dose's value with zero, for want of a missing one.
        measuring &= sheet.numbers(values, measuring & dosed) != 0
    if "name" in roles:
        series = long_series(sheet, roles, asked, known, measuring)
    else:
        series = wide_series(sheet, roles, asked, known, [*filtered, *bound], "sigma" in columns)
    if not series:
        raise ModelError(f"the table has no column for any of the outputs {', '.join(known)}")
    output, filled, used, value, sigma, censored, limit = _read_values(
        sheet, roles, series, measuring
    )
    measured = np.asarray(used.any(1))

    # The records that the model needs, in order. A subject's first record need not be one.
    needed = measured | dosed | kinds.resets
    for title in bound:
        needed |= dosing & sheet.filled(title) & sheet.filled(roles["time"])
    roles, time, unit, labels, subject, remarks = _timeline(
        sheet, roles, columns, kinds, needed, dosing, measured
    )
    if remarks and roles["time"] in filtered:
        raise ModelError(
            Argument("rows"),
            f": column {roles['time']!r} is read as times of day or dates; choose by another",
        )
    needed &= np.isin(subject, subject[measured])
    given_doses = dosed & needed
    records = nonmem.read_records(
        sheet, roles, kinds, needed, measured, subject, time, unit, covariates
    )

    # A column that was not read may show that rows differ, and must not be pooled.
    read = {*roles.values(), *bound, *(x for each in series for x in (each.title, each.sigma))}
    unread = [title for title in sheet.columns if title not in read]
    row = np.nonzero(used)[0]
    entries = np.concatenate([row, np.flatnonzero(given_doses)])
    names = np.concatenate([output[used], np.full(given_doses.sum(), "")])
    occasion = np.cumsum(records.resets)[records.index_of(entries)]
    keys = list(zip(subject[entries], time[entries], names, occasion, strict=True))
    first_output = output[np.arange(len(output)), used.argmax(1)]
    refuse_mixed_units(records, unread, np.where(measured, first_output, "")[records.row])
    refuse_hidden_groups(sheet, unread, known, entries, keys)
    if "subject" not in columns:
        replicates = [roles["replicate"]] if "replicate" in roles else []
        others = [x for x in unread if not cells.alike(cells.without_unit(x), known)]
        refuse_hidden_subjects(records, [*others, *replicates])

    # Nothing is left out or guessed without a note.
    record = records.index_of(row)
    troughs, returning = _troughs(records)[record], {*subject[needed & (subject != labels)]}
    distinct = {*zip(keys, np.cumsum(records.dosed | records.changes)[record], strict=False)}
    counts = {
        "Rows left out by the row filter": (~kept & ~dosed).sum(),
        "Doses among those": (~dosing & has_amount(sheet, roles)).sum(),
        "Doses kept although outside the row filter": (~kept & given_doses).sum(),
        "Rows left out because EVID or MDV marks no measurement": (kept & flagged & ~dosed).sum(),
        "Rows left out for being of other outputs": (filled & ~used).sum(),
        "Missing values left out": (~filled & (measuring & ~dosed)[:, None]).sum(),
        "Zeros left out for being in the row of a dose": (kept & ~flagged & ~measuring).sum(),
        "Doses left out because their subject has no measurement": (dosed & ~given_doses).sum(),
        "Rows read as both a dose and a measurement": (measured & dosed).sum(),
        "Measurements listed before a dose at the same time, fitted as troughs": troughs.sum(),
        "IDs that return with their own doses, read as new subjects": len(returning),
        "Measurements that repeat a time, taken as replicates": len(row) - len(distinct),
        "Censored measurements": (censored[used] != 0).sum(),
    }
    notes = [
        *sheet.notes,
        *remarks,
        *(f"{what}: {count}." for what, count in counts.items() if count),
    ]
    if ignored := [title for title in unread if title not in filtered]:
        notes.append(f"Columns not used: {', '.join(map(repr, ignored))}.")
    return Observations(
        time[row],
        output[used],
        value[used],
        sigma[used],
        subject[row],
        np.array([f"row {sheet.row_numbers[index]}" for index in row]),
        np.array([each.title for each in series])[np.nonzero(used)[1]],
        censored[used],
        limit[row],
        record,
        records,
        tuple(notes),
        replicates=roles.get("replicate"),
    )


def read_dosing_table(
    data: object, columns: Mapping[str, str] | None, covariates: Covariates
) -> Records:
    """The records of a table for `predict`: every row needs a prediction, and no value is read."""
    nonmem.require_mapping(columns=columns)
    unread = dict.fromkeys(("name", "value", "sigma", "censored", "mdv", "replicate"))
    columns = columns or {}
    sheet = _open(data, columns, (), 1)
    bound = nonmem.find_covariates(sheet, covariates)
    roles = assign_roles(sheet, {**unread, **columns}, (), (), bound.values())
    every = np.ones(len(sheet.row_numbers), bool)
    kinds = nonmem.classify_rows(sheet, roles, every, every)
    roles, time, unit, _, subject, remarks = _timeline(
        sheet, roles, columns, kinds, every, every, ~kinds.dosed
    )
    sheet = dataclasses.replace(sheet, notes=[*sheet.notes, *remarks])
    records = nonmem.read_records(
        sheet, roles, kinds, every, every, subject, time, unit, covariates
    )
    others = [title for title in sheet.columns if title not in {*roles.values(), *bound.values()}]
    refuse_mixed_units(records, others, np.full(len(records.row), ""))
    if "subject" not in columns:
        refuse_hidden_subjects(records, others)
    return records


def _open(data: object, columns: Mapping[str, str], known: Sequence[str], fewest: int) -> Sheet:
    find = functools.partial(time_titles, columns, known)
    pads = functools.partial(is_nonmem, columns)
    return read_sheet(data, HeaderRule(find, fewest, pads=pads))


class _Timeline(NamedTuple):
    """When each row is, and whose."""

    roles: dict[str, str]  # with a date only if it counts
    time: np.ndarray
    unit: str
    labels: np.ndarray  # as the table has them
    subject: np.ndarray  # with an ID that returns told apart
    notes: list[str]


def _timeline(
    sheet: Sheet,
    roles: Mapping[str, str],
    columns: Mapping[str, str],
    kinds: nonmem.RowKinds,
    needed: np.ndarray,
    listed: np.ndarray,
    measured: np.ndarray,
) -> _Timeline:
    """Of the rows that are `needed`. Any that is `listed` may be its subject's first record."""
    title, named = roles["time"], "date" in columns
    sheet.refuse(needed & ~sheet.filled(title), title, "is no time")
    labels = nonmem.subject_labels(sheet, roles.get("subject"), needed)
    times = read_times(sheet, roles, needed, labels, kinds.resets, named)
    if times.scale is not None:
        others = listed & sheet.filled(title) & np.isin(labels, labels[needed]) & ~needed
        if others.any():
            needed = needed | others
            times = read_times(sheet, roles, needed, labels, kinds.resets, named)
    subject = nonmem.individuals(labels, times.values, needed, measured, kinds.dosed)
    time = from_first_record(sheet, title, times, needed, subject, kinds.resets)
    used = {role: each for role, each in roles.items() if role != "date"}
    if times.date:
        used["date"] = times.date
    note = f"Dates and clock times count from each subject's first record, in {times.unit}."
    return _Timeline(used, time, times.unit, labels, subject, [note] if times.scale else [])


def _troughs(records: Records) -> np.ndarray:
    """The records that are followed by a dose at the same time."""
    moves = (np.diff(records.subject) != 0) | ~np.isclose(
        records.time[1:], records.time[:-1], 1e-12, 0
    )
    instant = np.cumsum(np.append(False, moves))
    last = np.full(instant[-1] + 1, -1)
    np.maximum.at(last, instant[records.dosed], np.flatnonzero(records.dosed))
    return np.arange(len(instant)) < last[instant]


class _SeriesValues(NamedTuple):
    """Arrays with a row for each of the table's and, but for `limit`, a column for each series."""

    output: np.ndarray
    filled: np.ndarray  # whether there is a measurement
    used: np.ndarray  # whether it is also of an output that is asked for
    value: np.ndarray
    sigma: np.ndarray
    censored: np.ndarray
    limit: np.ndarray


def _read_values(
    sheet: Sheet, roles: Mapping[str, str], series: Sequence[Series], measuring: np.ndarray
) -> _SeriesValues:
    output = np.stack([each.output for each in series], 1)
    filled = np.stack([sheet.filled(each.title) for each in series], 1) & measuring[:, None]
    flags = nonmem.codes(sheet, roles, "censored", measuring)
    loq = sheet.numbers(roles.get("loq"), flags == 1)
    if len(series) == 1:
        filled |= ~np.isnan(loq)[:, None]
    used = filled & (output != "")
    _check_censoring(sheet, roles, flags, used.sum(1))
    value, sigma, censored = np.stack(
        [_read_series(sheet, roles, each, used[:, i], flags, loq) for i, each in enumerate(series)],
        2,
    )
    measured = used.any(1)
    if not measured.any():
        raise ModelError(f"column {series[0].title!r} has no measurement in the rows that are used")
    nonmem.check_measurements(sheet, roles, measured)
    limit = sheet.numbers(roles.get("limit"), measured & (flags != 0))
    for each, own in zip(series, used.T, strict=True):
        if not np.isnan(limit[own]).all():
            limit[own] *= units.factor_to(roles["limit"], each.title)
    wrong = (flags * (np.where(used, value, 0).sum(1) - limit) <= 0) & measured
    sheet.refuse(wrong, roles.get("limit", ""), "is on the wrong side of the censored value")
    return _SeriesValues(output, filled, used, value, sigma, censored, limit)


def _check_censoring(
    sheet: Sheet, roles: Mapping[str, str], flags: np.ndarray, measurements: np.ndarray
) -> None:
    title = roles.get("censored", "")
    sheet.refuse(~np.isin(flags, (0, 1, -1)) & (measurements > 0), title, "is none of 0, 1 and -1")
    cause = "does not say which of the row's measurements is censored; give each its own row"
    sheet.refuse((flags != 0) & (measurements > 1), title, cause)


def _read_series(
    sheet: Sheet,
    roles: Mapping[str, str],
    series: Series,
    used: np.ndarray,
    flags: np.ndarray,
    loq: np.ndarray,
) -> np.ndarray:
    """The values, their SDs, and how they are censored. `<0.1` is censored at 0.1."""
    title, column = series.title, sheet.columns[series.title]
    below = used & np.array([isinstance(cell, str) and cell[:1] == "<" for cell in column])
    if below.any():
        bare = [str(x)[1:].strip() if mark else x for x, mark in zip(column, below, strict=True)]
        sheet.refuse(below & np.array([not cells.readings(x) for x in bare]), title, "has no limit")
        sheet = dataclasses.replace(sheet, columns=sheet.columns | {title: bare})
    if not np.isnan(loq[used]).all():
        loq = loq * units.factor_to(roles["loq"], title)
    value = np.where(np.isnan(loq), sheet.numbers(title, used & np.isnan(loq)), loq)
    sigma, censored = sheet.numbers(series.sigma, used), np.where(below, 1, flags)
    sigma = sigma * units.factor_to(series.sigma, title)
    sheet.refuse(sigma <= 0, series.sigma or "", "is no SD, which must be above zero")
    cause = "is no limit of quantification; put the limit here, or in a column LLOQ"
    sheet.refuse(used & (censored == 1) & (value == 0), title, cause)
    return np.stack([value, sigma, censored])
