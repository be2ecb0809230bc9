"""How unlikely a sample's mean and variance are, given only the true mean and SD.

Normal tails are far too light for a population that is nearly extinct, and so are Student's:
a sample that happens to miss the rare survivors looks precise. These exponential bounds hold
whatever the skewness. Arguments are the averages of `scores.Moments`, in double precision.
"""

import numpy as np

# A sample cannot show what it missed, so too small a variance is judged against an assumption:
# that the variance comes from squared deviations within this many times their typical size.
# The ratio that matters is under 4 for normal, Poisson and geometric tails.
_TAIL_MARGIN = 20
_UNSEEN_JUMPS = 2


def mean_p_values(offset: np.ndarray, second: np.ndarray, replicates: int) -> np.ndarray:
    """For a sample mean `offset` SDs from the truth, by Delyon's inequality.

    For any `d` of mean 0 and variance 1, `E exp(k d - k^2 (d^2 + 2) / 6) <= 1`. The sample's
    variance discounts a lucky outlier, and the true variance discounts the lack of one.
    """
    return _two_sided(replicates * offset**2 / (2 * (second + 2) / 3))


def variance_p_values(
    second: np.ndarray,
    fourth: np.ndarray,
    replicates: int,
    *,
    lowest: np.ndarray,
    highest: np.ndarray,
    reach: np.ndarray,
) -> np.ndarray:
    """For squared deviations whose true average lies between `lowest` and `highest`."""
    nearest = np.clip(second, lowest, highest)
    excess = second - nearest
    spread = np.maximum(fourth - second**2, 0) + excess**2
    # How far one replicate can pull the other way: a square is at least 0, and at most `reach`.
    pull = np.where(excess > 0, nearest, reach)
    return _two_sided(replicates * _empirical_bernstein(np.abs(excess) / pull, spread / pull**2))


def tail_reach(
    second: np.ndarray, fourth: np.ndarray, mean: np.ndarray, sd: np.ndarray, jump: float | None
) -> np.ndarray:
    """The largest squared deviation, in variances, that the sample may have missed.

    `jump` is the most that one reaction changes a count, or None for any other quantity.
    """
    seen = np.fmax(fourth / second, 1)
    if jump is None:
        # A sample that hardly varies may be the common outcome of a rare jump of any size.
        return _TAIL_MARGIN * np.maximum(seen, 1 / second)
    # A count cannot be negative, so an SD above the mean can only come from a long tail.
    implied = np.where(mean > 0, (sd / mean) ** 2, 0)
    return np.maximum(_TAIL_MARGIN * np.maximum(seen, implied), (_UNSEEN_JUMPS * jump / sd) ** 2)


def _empirical_bernstein(average: np.ndarray, square: np.ndarray) -> np.ndarray:
    """Evidence per replicate that terms `w >= -1` have a mean above 0.

    If they do not, `E exp(k w + (k + log(1 - k)) w^2) <= 1` for `0 <= k < 1` (Fan's inequality).
    This is the exponent at the best `k`, from the averages of `w` and `w^2`.
    """
    return np.where(average == 0, 0, average - square * np.log1p(average / square))


def _two_sided(evidence: np.ndarray) -> np.ndarray:
    return np.minimum(2 * np.exp(-evidence), 1)
