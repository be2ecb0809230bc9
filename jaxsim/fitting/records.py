"""The columns of NONMEM and Monolix that make a row a dose, a measurement or neither."""

from collections.abc import Mapping

import numpy as np

from jaxsim.fitting.observations import TableDose
from jaxsim.formats.sheets import Sheet

_MOST_ADDITIONAL = 1000


def _codes(sheet: Sheet, roles: Mapping[str, str], role: str, wanted: np.ndarray) -> np.ndarray:
    """In these columns, a missing cell means zero."""
    return np.nan_to_num(sheet.numbers(roles.get(role), wanted))


def classify(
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
    return amount > 0, (event > 0) | (flag == 1)


def check_measurements(sheet: Sheet, roles: Mapping[str, str], used: np.ndarray) -> None:
    sheet.refuse(
        _codes(sheet, roles, "censored", used) != 0,
        roles.get("censored", ""),
        "marks a censored value, which cannot be fitted; leave such rows out with rows=",
    )
    if "name" not in roles:
        fix = "say what each holds with columns={'name': TITLE} and outputs="
        _require_one(sheet, roles.get("compartment"), used, f"measurements; {fix}")


def _require_one(sheet: Sheet, title: str | None, among: np.ndarray, what: str) -> None:
    if title is not None and (among := among & sheet.filled(title)).any():
        labels = sheet.labels(title)
        sheet.refuse(
            among & (labels != labels[among][0]), title, f"differs from the earlier {what}"
        )


def read_doses(
    sheet: Sheet, roles: Mapping[str, str], given: np.ndarray, subject: np.ndarray, time: np.ndarray
) -> tuple[TableDose, ...]:
    numbers = {
        role: _codes(sheet, roles, role, given)
        for role in ("amount", "duration", "rate", "addl", "ii", "ss")
    }
    amount, duration, rate, more, interval, steady = numbers.values()
    implied = np.divide(amount, rate, out=duration.copy(), where=rate > 0)
    for role, wrong, cause in (
        ("ss", steady != 0, "asks for a steady state, which is not supported; list the doses"),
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
            str(subject[i]), float(time[i] + n * interval[i]), float(amount[i]), float(duration[i])
        )
        for i in np.flatnonzero(given)
        for n in range(int(more[i]) + 1)
    )
