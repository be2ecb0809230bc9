"""Measurements and doses, as a table's reader hands them over."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class TableDose:
    subject: str
    time: float
    amount: float
    duration: float
    # Its place in the table; past the end for one of ADDL's, which follows all at its time.
    row: int = field(default=0, compare=False)


@dataclass(frozen=True, eq=False)
class Observations:
    """Arrays with an entry for each measurement, in the table's order.

    Attributes:
        output: The model's name for what was measured.
        sigma: Positive, or NaN where the table gives none.
        subject: As text; empty if the table has no subjects.
        where: For messages, such as "row 12", counted as a spreadsheet counts.
        trough: Whether it was taken just before a dose at the same time.
        notes: A sentence for each kind of row that was left out, with how many were.
    """

    time: np.ndarray
    output: np.ndarray
    value: np.ndarray
    sigma: np.ndarray
    subject: np.ndarray
    where: np.ndarray
    trough: np.ndarray
    doses: tuple[TableDose, ...] = ()
    notes: tuple[str, ...] = ()
