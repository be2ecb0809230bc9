"""Measurements and doses, as a table's reader hands them over."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TableDose:
    subject: str
    time: float
    amount: float
    duration: float


@dataclass(frozen=True, eq=False)
class Observations:
    """Arrays with an entry for each measurement, in the table's order.

    Attributes:
        output: The model's name for what was measured.
        sigma: Positive, or NaN where the table gives none.
        subject: As text; empty if the table has no subjects.
        where: For messages, such as "row 12", counted as a spreadsheet counts.
        notes: A sentence for each kind of row that was left out, with how many were.
    """

    time: np.ndarray
    output: np.ndarray
    value: np.ndarray
    sigma: np.ndarray
    subject: np.ndarray
    where: np.ndarray
    doses: tuple[TableDose, ...] = ()
    notes: tuple[str, ...] = ()
