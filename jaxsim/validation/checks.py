"""Checks, which a report combines, and the checks of a quantity against its true moments."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxsim.validation import tails
from jaxsim.validation.scores import Moments, y_of, z_of

CONSERVATION = "conservation"  # its score is how many replicates break a law
_ROUNDING_IN_RUN = 1e-6  # relative, for real values computed in single precision
_SURE = 8  # standard errors
_MASS_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class Check:
    """One statistic of one quantity, at several times.

    Attributes:
        statistic: Such as "Z". The report totals `outside` under this name.
        p_values: Each is at most p with a chance of at most p in a correct run. A comparison
            that involves no chance gives 0 or 1.
        outside: Which scores are outside the range that the case itself sets.
        random: Whether chance has a part. If not, a score is an error over its tolerance.
        found: The mean, SD or value at each time, and `expected` its reference. For "D" they
            are the chances of `counts`, at the `worst` time alone.
    """

    statistic: str
    quantity: str
    times: np.ndarray
    scores: np.ndarray
    p_values: np.ndarray
    outside: np.ndarray
    found: np.ndarray
    expected: np.ndarray
    counts: np.ndarray | None = None
    random: bool = True

    @property
    def worst(self) -> int:
        return int(np.lexsort((-np.abs(self.scores), self.p_values))[0])

    @property
    def percent(self) -> np.ndarray:
        """What was found, as a percentage of what was expected; NaN where that has no meaning."""
        if self.counts is not None:
            return np.full(len(self.times), np.nan)
        return 100 * self.found / np.where(self.expected == 0, np.nan, self.expected)


@dataclass(frozen=True, eq=False)
class Reference:
    """The true mean and SD of a quantity, each known to within its error.

    `law[time, count - law_start]`, where it is known, is the whole distribution.
    """

    quantity: str
    times: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    mean_error: np.ndarray | float = 0.0
    sd_error: np.ndarray | float = 0.0
    concentration: bool = False
    z_range: tuple[float, float] = (-3, 3)
    y_range: tuple[float, float] = (-5, 5)
    law: np.ndarray | None = None
    law_start: int = 0

    @classmethod
    def from_law(cls, quantity: str, times: np.ndarray, law: np.ndarray) -> "Reference":
        """It must reach far enough for its moments to be the true ones."""
        law, counts = np.maximum(law, 0), np.arange(law.shape[1])
        if not np.allclose(law.sum(1), 1, rtol=0, atol=_MASS_TOLERANCE):
            raise ValueError(f"the probabilities of {quantity!r} do not sum to 1")
        shares = law / law.sum(1, keepdims=True)
        mean = shares @ counts
        variance = (shares * (counts - mean[:, None]) ** 2).sum(1)
        return cls(quantity, times, mean, np.sqrt(variance), law=law)

    @property
    def tests(self) -> int:
        """How many p-values can be small by chance."""
        return (2 if self.law is None else 3) * int(np.count_nonzero(self.sd))

    def at(self, rows: np.ndarray) -> "Reference":
        """At some of its times."""
        arrays = {name: each for name, each in vars(self).items() if getattr(each, "ndim", 0)}
        return replace(self, **{name: each[rows] for name, each in arrays.items()})


def check_moments(
    found: Moments, replicates: int, reference: Reference, jump: float | None, rounded: bool = False
) -> list[Check]:
    """The Z and Y checks. `jump` is the most that a reaction changes a count, or else None.

    `rounded` is whether the values may have been rounded although they have a `jump`.
    """
    rounded = rounded or jump is None
    found = Moments(*(np.asarray(part, np.float64) for part in found))
    mean, sd = reference.mean, reference.sd
    error = reference.mean_error + (_ROUNDING_IN_RUN * np.abs(mean) if rounded else 0)
    failed = np.isnan(found.first)
    matches = ~failed & (found.farthest <= (error if rounded else 0))
    with np.errstate(all="ignore"):
        offset = np.maximum(np.abs(found.first) - error / sd, 0)
        mean_p = tails.mean_p_values(offset, found.second, replicates)
        # Squares are about the stated mean, so they gain as much of its error as the sample shows.
        shown = np.abs(found.first) + _SURE * np.sqrt(np.maximum(found.second, 1) / replicates)
        variance_p = tails.variance_p_values(
            found.second,
            found.fourth,
            replicates,
            lowest=np.maximum(1 - reference.sd_error / sd, 0) ** 2,
            highest=(1 + reference.sd_error / sd) ** 2 + np.minimum(error / sd, shown) ** 2,
            reach=tails.tail_reach(found.second, found.fourth, mean, sd, jump),
        )

    def check(
        name: str, scores: np.ndarray, p: np.ndarray, limits: tuple[float, float], *values: Any
    ) -> Check:
        scores = np.where(failed | (sd == 0), np.where(matches & (sd == 0), 0, np.inf), scores)
        p = np.where(sd == 0, matches, np.nan_to_num(p, nan=0))
        inside = np.where(sd == 0, matches, (limits[0] < scores) & (scores < limits[1]))
        return Check(name, reference.quantity, reference.times, scores, p, ~inside, *values)

    unit = np.where(sd == 0, 1, sd)
    variance = np.maximum(found.second - found.first**2, 0) * replicates / max(replicates - 1, 1)
    means, sds = (mean + unit * found.first, mean), (unit * np.sqrt(variance), sd)
    return [
        check("Z", z_of(found, replicates), mean_p, reference.z_range, *means),
        check("Y", y_of(found, replicates), variance_p, reference.y_range, *sds),
    ]
