"""Two ensembles against each other. If they have one law, every p-value here is valid."""

import numpy as np

from jaxsim.validation.checks import Check, Reference
from jaxsim.validation.distributions import from_tails

_THRESHOLDS = 100
_ROUNDING = 1e-6


def check_two(
    quantity: str, times: np.ndarray, first: np.ndarray, second: np.ndarray
) -> list[Check]:
    """Each is `(replicates, times)`. Scores are positive where `first` is the larger."""
    first, second = _without_rounding(first, second)
    centre = np.concatenate([first, second]).mean(0)
    # Shuffled, since a table may have been sorted by its values.
    shuffler = np.random.default_rng(0)
    ours, theirs = (shuffler.permuted(each, axis=0) - centre for each in (first, second))
    means, sds = (first.mean(0), second.mean(0)), (first.std(0, ddof=1), second.std(0, ddof=1))
    checks = []
    for name, power, (_, limit), values in (
        ("Z", 1, Reference.z_range, means),
        ("Y", 2, Reference.y_range, sds),
    ):
        scores, p_values = _difference(ours**power, theirs**power)
        outside = np.abs(scores) >= limit
        checks.append(Check(name, quantity, times, scores, p_values, outside, *values))
    return [*checks, _distributions(quantity, times, first, second)]


def _without_rounding(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join neighbouring fractions that only one side has each, such as 0.1 in two precisions."""
    values = np.union1d(first, second)
    sides = np.isin(values, first).astype(int) - np.isin(values, second)
    whole, close = values == values.round(), np.diff(values) <= _ROUNDING * np.abs(values[1:])
    joined = close & (sides[1:] * sides[:-1] < 0) & ~(whole[1:] & whole[:-1])
    lowered = np.append(values[0], np.where(joined, values[:-1], values[1:]))
    return lowered[values.searchsorted(first)], lowered[values.searchsorted(second)]


def _difference(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Welch's score, and a p-value from pairs, whose differences have random signs (Hoeffding)."""
    pairs = min(len(first), len(second))
    gaps = first[:pairs] - second[:pairs]
    error = np.sqrt(sum(each.var(0, ddof=1) / len(each) for each in (first, second)))
    constant = np.ptp(np.concatenate([first, second]), axis=0) == 0
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = np.where(constant, 0, (first.mean(0) - second.mean(0)) / error)
        evidence = np.nan_to_num(gaps.sum(0) ** 2 / (2 * (gaps**2).sum(0)))
    return scores, np.minimum(2 * np.exp(-evidence), 1)


def _distributions(
    quantity: str, times: np.ndarray, first: np.ndarray, second: np.ndarray
) -> Check:
    """Of all the values at or below a threshold, those in `first` are exactly hypergeometric."""
    from scipy.stats import hypergeom

    total, tails, shown = len(first) + len(second), np.ones((2, len(times))), []
    # Closer towards the ends, where a few values can be telling.
    ranks = ((total - 1) * np.sin(np.linspace(0, np.pi / 2, _THRESHOLDS)) ** 2).round().astype(int)
    for index, (ours, theirs) in enumerate(zip(np.sort(first.T), np.sort(second.T), strict=True)):
        thresholds = np.unique(np.sort(np.append(ours, theirs))[ranks])
        below, others = (each.searchsorted(thresholds, "right") for each in (ours, theirs))
        for side, (seen, size) in enumerate([(below, len(ours)), (others, len(theirs))]):
            chances = hypergeom.sf(seen - 1, total, size, below + others)
            tails[side, index] = min(len(thresholds) * chances.min(), 1)
        shares = np.diff(below, prepend=0) / len(ours), np.diff(others, prepend=0) / len(theirs)
        shown.append((*shares, thresholds))
    return from_tails(quantity, times, tails[0], tails[1], shown.__getitem__)
