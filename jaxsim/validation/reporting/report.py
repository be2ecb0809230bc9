"""The verdict on a suite, and the forms in which it is read."""

import collections
import datetime
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from jaxsim.backend.devices import default_device
from jaxsim.formats.atomic import check_destination, replacing
from jaxsim.formats.netcdf import VERSIONS
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.validation.reporting import figures, pages, records
from jaxsim.validation.reporting.outcome import FALSE_ALARM_RATE, Outcome, count_outside

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

REPORT_SUFFIXES = (".html", ".json")
_FEW_REPLICATES = 1000


def describe_setting(key: jax.Array | None = None, **more: Any) -> dict[str, Any]:
    """What is needed to repeat a validation."""
    device = default_device()
    if key is not None:
        more["key"] = jax.random.key_data(key).tolist()
    return {
        **more,
        "device": device.platform,
        "device_kind": device.device_kind,
        **VERSIONS,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `validate` or `compare`. Print it for a line on each case and the verdict."""

    _outcomes: tuple[Outcome, ...]
    _tests: int
    _setting: Mapping[str, Any]
    _ratios: bool = False

    @property
    def passed(self) -> bool:
        """The verdict on the whole suite."""
        return not self.failures

    @property
    def failures(self) -> tuple[str, ...]:
        """The names of the cases that were rejected, were refused or did not finish."""
        return tuple(outcome.name for outcome in self._outcomes if not outcome.passed)

    @property
    def outside(self) -> dict[str, int]:
        """For "Z", "Y" and "D", how many points are outside the ranges that the cases set."""
        return count_outside(check for outcome in self._outcomes for check in outcome.checks)

    @property
    def false_alarm_rate(self) -> float:
        """A bound on the chance that a correct simulator fails the suite."""
        return FALSE_ALARM_RATE if self._tests else 0.0

    def summary(self) -> str:
        """The totals and the verdict, without the lines on each case."""
        first, replicates = self._outcomes[0], self._setting.get("replicates", 0)
        statuses = collections.Counter(outcome.status for outcome in self._outcomes)
        passed = f"{statuses.pop('passed', 0)} of {len(self._outcomes)} cases passed"
        passed += "".join(f"; {count} {status}" for status, count in sorted(statuses.items()))
        lines = [f"{passed}.{f' Each ensemble has {replicates:,} replicates.' * bool(replicates)}"]
        if len(self._outcomes) == 1:
            lines = [*first.ratios() * self._ratios, *filter(None, [first.note.strip()]), *lines]
        if self.outside:
            counts = ", ".join(f"{name} {count:,}" for name, count in self.outside.items())
            lines += [
                f"Points out of range: {counts}. Some are expected by chance.",
                f"A case fails if any of the suite's {self._tests:,} tests has "
                f"p < {first.level:.1e}.",
            ]
        if self.outside and replicates < _FEW_REPLICATES:
            lines.append("So few replicates can reveal only gross errors.")
        rate = f" (false-alarm rate at most {FALSE_ALARM_RATE:.1%} for the whole suite)"
        lines.append(f"Verdict: {'PASS' if self.passed else 'FAIL'}{rate * bool(self._tests)}")
        return "\n".join(lines)

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each case, quantity, statistic and time."""
        return records.as_table(self._outcomes)

    def plot(self, case: str | None = None) -> "Figure":
        """Draw one case's evidence: by default the first failure, or else the first case."""
        import matplotlib.pyplot as plt

        outcomes = {outcome.name: outcome for outcome in self._outcomes}
        case = (*self.failures, *outcomes)[0] if case is None else case
        if case not in outcomes:
            raise UnknownNameError(describe_unknown("case", case, outcomes))
        if not outcomes[case].checks:
            raise ModelError(f"{case!r} has nothing to plot; {outcomes[case].finding()}")
        return figures.draw(outcomes[case], plt.figure)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained `.html` page, or `.json`. It appears whole or not at all."""
        if check_destination(path, REPORT_SUFFIXES) == ".html":
            text = pages.page(self._outcomes, self.summary(), self._setting)
        else:
            record = records.as_record(self._outcomes, self.false_alarm_rate, self._setting)
            text = json.dumps(record, allow_nan=False)
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")

    def __bool__(self) -> bool:
        # Otherwise `assert validate(...)` could never fail.
        return self.passed

    def __repr__(self) -> str:
        width = max(len(outcome.name) for outcome in self._outcomes)
        return "\n".join([*(outcome.line(width) for outcome in self._outcomes), "", self.summary()])
