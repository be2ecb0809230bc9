"""The columns of NONMEM and Monolix that make a row a dose, a measurement or neither."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxsim.model.errors import Argument, Message
from jaxsim.readers.sheets import Sheet

_MOST_ADDITIONAL = 1000


@dataclass(frozen=True)
class TableDose:
    subject: str
    time: float
    amount: float
    duration: float
    # Its place in the table; past the end for one of ADDL's, which follows all at its time.
    row: int = field(default=0, compare=False)
    rank: int = field(default=0, compare=False)  # among the records at its time


def _codes(sheet: Sheet, roles: Mapping[str, str], role: str, wanted: np.ndarray) -> np.ndarray:
    """In these columns, a missing cell means zero."""
    return np.nan_to_num(sheet.numbers(roles.get(role), wanted))


def classify_rows(
    sheet: Sheet, roles: Mapping[str, str], measuring: np.ndarray, dosing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that give a dose, and those that EVID or MDV says hold no measurement."""
    amount = _codes(sheet, roles, "amount", dosing)
    event = sheet.numbers(roles.get("evid"), dosing)
    flag = _codes(sheet, roles, "mdv", measuring)
    sheet.refuse(amount < 0, roles.get("amount", ""), "is a negative dose")
    sheet.refuse(~np.isin(flag, (0, 1)), roles.get("mdv", ""), "is neither 0 nor 1")
    title = roles.get("evid", "")
    sheet.refuse(
        ~np.isin(np.nan_to_num(event), (0, 1, 2)),
        title,
        "is not supported; only 0 (a measurement), 1 (a dose) and 2 (neither) are",
    )
    sheet.refuse(np.isin(event, (0, 2)) & (amount > 0), title, "is no dose, yet has an amount")
    stated = sheet.filled(roles["amount"]) if "amount" in roles else np.zeros_like(dosing)
    sheet.refuse((event == 1) & ~stated, title, "marks a dose, but the row has no amount")
    infused = (event != 0) & (_codes(sheet, roles, "rate", dosing & (event != 0)) != 0)
    steady = _codes(sheet, roles, "ss", dosing & ((amount > 0) | (event == 1) | infused)) != 0
    cause = "asks for a steady state, which is not supported; list the doses"
    sheet.refuse(steady, roles.get("ss", ""), cause)
    sheet.refuse(
        infused & (event == 1) & (amount == 0), roles.get("rate", ""), "has no amount to infuse"
    )
    return amount > 0, (event > 0) | (flag == 1)


def check_measurements(sheet: Sheet, roles: Mapping[str, str], used: np.ndarray) -> None:
    sheet.refuse(
        _codes(sheet, roles, "censored", used) != 0,
        roles.get("censored", ""),
        Message(
            "marks a censored value, which cannot be fitted; leave such rows out with ",
            Argument("rows="),
        ),
    )
    if "name" not in roles:
        fix = Message(
            "say what each holds with ",
            Argument("columns", "TITLE", key="name"),
            " and ",
            Argument("outputs="),
        )
        _require_one(sheet, roles.get("compartment"), used, Message("measurements; ", fix))


def _require_one(sheet: Sheet, title: str | None, among: np.ndarray, what: str) -> None:
    if title is not None and (among := among & sheet.filled(title)).any():
        labels = sheet.labels(title)
        sheet.refuse(
            among & (labels != labels[among][0]), title, Message("differs from the earlier ", what)
        )


def individuals(
    subject: np.ndarray, time: np.ndarray, measured: np.ndarray, dosed: np.ndarray
) -> np.ndarray:
    """NONMEM takes an ID that returns after another for a new individual, here "1 (2)".

    Other tables merely interleave their subjects. So each stretch of the ID's rows must have doses
    and measurements of its own, and must start the time again.
    """
    rows, stretches = np.flatnonzero(measured | dosed), defaultdict(list)
    for stretch in np.split(rows, 1 + np.flatnonzero(subject[rows][1:] != subject[rows][:-1])):
        stretches[subject[stretch[0]]].append(stretch)
    names = subject.astype(object)
    for name, own in stretches.items():
        restarts = all(time[b].min() < time[a].max() for a, b in itertools.pairwise(own))
        ordered = all((np.diff(time[each]) >= 0).all() for each in own)
        if restarts and ordered and all(measured[each].any() and dosed[each].any() for each in own):
            for number, stretch in enumerate(own[1:], 2):
                names[stretch] = f"{name} ({number})"
    return names.astype(str)


def in_row_order(
    doses: Sequence[TableDose], subject: np.ndarray, time: np.ndarray, row: np.ndarray
) -> tuple[tuple[TableDose, ...], np.ndarray, np.ndarray]:
    """Rank the doses and measurements that share a time, as they are listed.

    The rank rises at each dose that follows a measurement. A dose goes ahead of a measurement of
    its own rank, such as one in its own row.

    Returns:
        The doses with their ranks, each measurement's rank, and which measurements are troughs.
    """
    ranked, ranks, troughs = list(doses), np.zeros(len(row), int), np.zeros(len(row), bool)
    for index, dose in sorted(enumerate(doses), key=lambda pair: pair[1].row):
        tied = (subject == dose.subject) & np.isclose(time, dose.time, 1e-12, 0)
        if (before := tied & (row < dose.row)).any():
            rank = int(ranks[before].max()) + 1
            ranked[index], ranks[tied & ~before] = replace(dose, rank=rank), rank
            troughs |= before
    return tuple(ranked), ranks, troughs


def read_doses(
    sheet: Sheet, roles: Mapping[str, str], given: np.ndarray, subject: np.ndarray, time: np.ndarray
) -> tuple[TableDose, ...]:
    numbers = {
        role: _codes(sheet, roles, role, given)
        for role in ("amount", "duration", "rate", "addl", "ii")
    }
    amount, duration, rate, more, interval = numbers.values()
    implied = np.divide(amount, rate, out=duration.copy(), where=rate > 0)
    for role, wrong, cause in (
        ("rate", rate < 0, "asks for a modelled infusion, which a table cannot give"),
        ("duration", duration < 0, "is a negative duration"),
        (
            "duration",
            (duration > 0) & ~np.isclose(implied, duration, 1e-2, 0),
            "is not the amount over the rate",
        ),
        (
            "addl",
            ~np.isin(more, range(_MOST_ADDITIONAL + 1)),
            f"is not a whole number from 0 to {_MOST_ADDITIONAL}",
        ),
        ("addl", (more > 0) & (interval <= 0), "needs an interval above zero in a column II"),
    ):
        sheet.refuse(wrong, roles.get(role, ""), cause)
    for role in ("compartment", "adm"):
        _require_one(sheet, roles.get(role), given, "doses, and a table's doses go to one species")
    duration = np.where(duration > 0, duration, implied)
    return tuple(
        TableDose(
            str(subject[i]),
            float(time[i] + n * interval[i]),
            float(amount[i]),
            float(duration[i]),
            len(given) if n else int(i),
        )
        for i in np.flatnonzero(given)
        for n in range(int(more[i]) + 1)
    )
