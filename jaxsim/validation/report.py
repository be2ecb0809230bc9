"""The outcome of each case, and the verdict on a suite."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxsim.validation.checks import Check

FALSE_ALARM_RATE = 0.001
_FEW_REPLICATES = 1000


@dataclass(frozen=True)
class Outcome:
    """One case. It fails on an `error`, or on any p-value below `level`."""

    name: str
    level: float
    checks: tuple[Check, ...] = ()
    error: str | None = None

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all((c.p_values >= self.level).all() for c in self.checks)

    def line(self, width: int) -> str:
        start = f"{self.name:<{width}}  {'pass' if self.passed else 'FAIL'}  "
        if not self.checks:
            return start + " ".join(str(self.error).split())
        if not any(check.random for check in self.checks):
            check = max(self.checks, key=lambda check: np.abs(check.scores).max())
            point = np.abs(check.scores).argmax()
            return (
                f"{start}worst error: {abs(check.scores[point]):.2g} times the tolerance, "
                f"for {check.quantity} at t = {check.times[point]:g}"
            )
        counts = ", ".join(f"{name} {count:>2}" for name, count in _outside(self.checks).items())
        check = min(self.checks, key=lambda check: check.p_values.min())
        point = np.lexsort((-np.abs(check.scores), check.p_values))[0]
        return (
            f"{start}out of range: {counts}  worst: {check.statistic} = {check.scores[point]:+.2f} "
            f"for {check.quantity} at t = {check.times[point]:g}, p = {check.p_values[point]:.1g}"
        )


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `validate`. Print it for a line on each case and the verdict."""

    _outcomes: tuple[Outcome, ...]
    _replicates: int
    _tests: int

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
        return _outside(check for outcome in self._outcomes for check in outcome.checks)

    @property
    def false_alarm_rate(self) -> float:
        """A bound on the chance that a correct simulator fails the suite."""
        return FALSE_ALARM_RATE

    def summary(self) -> str:
        """The totals and the verdict, without the lines on each case."""
        cases = len(self._outcomes)
        each = f", with {self._replicates:,} replicates in each ensemble" if self.outside else ""
        lines = [f"{cases - len(self.failures)} of {cases} cases passed{each}."]
        if self.outside:
            counts = ", ".join(f"{name} {count:,}" for name, count in self.outside.items())
            lines += [
                f"Points out of range: {counts}. Some are expected by chance.",
                f"A case fails if any of the suite's {self._tests:,} tests has "
                f"p < {self._outcomes[0].level:.1e}.",
            ]
        if self.outside and self._replicates < _FEW_REPLICATES:
            lines.append("So few replicates can reveal only gross errors.")
        lines.append(
            f"Verdict: {'PASS' if self.passed else 'FAIL'} "
            f"(false-alarm rate at most {FALSE_ALARM_RATE:.1%} for the whole suite)"
        )
        return "\n".join(lines)

    def __bool__(self) -> bool:
        # Otherwise `assert validate(...)` could never fail.
        return self.passed

    def __repr__(self) -> str:
        width = max(len(outcome.name) for outcome in self._outcomes)
        return "\n".join([*(outcome.line(width) for outcome in self._outcomes), "", self.summary()])


def _outside(checks: Iterable[Check]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for check in (check for check in checks if check.random):
        totals[check.statistic] = totals.get(check.statistic, 0) + int(check.outside.sum())
    return totals
