"""A report's numbers, for programs: as a table, and as JSON."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.validation.checks import Check
from jaxsim.validation.reporting.outcome import Outcome

if TYPE_CHECKING:
    import pandas

FORMAT, FORMAT_VERSION = "jaxsim-validation", 1
_COLUMNS = ("time", "score", "p_value", "found", "expected", "percent")


def _columns(check: Check) -> dict[str, np.ndarray]:
    values = (check.found, check.expected) if check.counts is None else (check.percent,) * 2
    arrays = (check.times, check.scores, check.p_values, *values, check.percent)
    return {name: np.asarray(each, float) for name, each in zip(_COLUMNS, arrays, strict=True)}


def as_table(outcomes: Sequence[Outcome]) -> "pandas.DataFrame":
    import pandas

    parts = [
        pandas.DataFrame(
            {"case": outcome.name, "quantity": check.quantity, "statistic": check.statistic}
            | _columns(check)
            | {"rejected": check.p_values < outcome.level}
        )
        for outcome in outcomes
        for check in outcome.checks
    ]
    titles = ["case", "quantity", "statistic", *_COLUMNS, "rejected"]
    return pandas.concat(parts, ignore_index=True) if parts else pandas.DataFrame(columns=titles)


def as_record(
    outcomes: Sequence[Outcome], false_alarm_rate: float, setting: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "passed": all(outcome.passed for outcome in outcomes),
        "false_alarm_rate": false_alarm_rate,
        "level": outcomes[0].level,
        "setting": dict(setting),
        "cases": [
            {
                "name": outcome.name,
                "status": outcome.status,
                "finding": outcome.finding(),
                "note": outcome.note.strip(),
                "checks": [_check(outcome, check) for check in outcome.checks],
            }
            for outcome in outcomes
        ],
    }


def _check(outcome: Outcome, check: Check) -> dict[str, Any]:
    numbers = {
        name: [value if math.isfinite(value) else None for value in values.tolist()]
        for name, values in _columns(check).items()
    }
    passed = not outcome.rejects(check)
    return {"quantity": check.quantity, "statistic": check.statistic, "passed": passed, **numbers}
