"""Observed counts against an exact probability mass function.

How many replicates are at or below a count is exactly binomial, whatever the law. So these
p-values hold at any level and any sample size, which those of a chi-square test do not.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxsim.validation.checks import Check, Reference

_RANGE = 3  # as for Z


def bin_edges(reference: Reference) -> np.ndarray:
    assert reference.law is not None
    return reference.law_start + np.arange(reference.law.shape[1] + 1)


def check_distribution(reference: Reference, histograms: np.ndarray) -> Check:
    """`histograms[time]` has a bin between each two `bin_edges`, and one beyond either end."""
    assert reference.law is not None
    law = np.pad(reference.law, ((0, 0), (1, 0)))
    too_low, too_high = distribution_p_values(histograms.clip(0).astype(np.int64), law)
    too_low = np.where((histograms < 0).any(1), 0, too_low)
    shares = histograms[:, 1:-1] / histograms.sum(1, keepdims=True)
    counts = bin_edges(reference)[:-1]
    return from_tails(
        reference.quantity,
        reference.times,
        too_low,
        too_high,
        lambda i: (shares[i], law[i, 1:], counts),
    )


def from_tails(
    quantity: str,
    times: np.ndarray,
    too_low: np.ndarray,
    too_high: np.ndarray,
    shown: Callable[[int], tuple[np.ndarray, np.ndarray, np.ndarray]],
) -> Check:
    """The score, D, is the normal deviate with the p-value, and is positive if counts are too high.

    `shown` gives a check's `found`, `expected` and `counts` at one time.
    """
    from scipy.stats import norm

    p_values = np.minimum(2 * np.minimum(too_low, too_high), 1)
    scores = np.where(too_low < too_high, -1, 1) * norm.isf(p_values / 2)
    check = Check("D", quantity, times, scores, p_values, np.abs(scores) >= _RANGE, *shown(0))
    found, expected, counts = shown(check.worst)
    return replace(check, found=found, expected=expected, counts=counts)


def distribution_p_values(histograms: np.ndarray, law: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For too many replicates at or below some count, and for too many above some count.

    A histogram has one more bin than the law, for all that lies beyond it. Whatever probability
    the law lacks may be anywhere, as when a master equation is cut off.
    """
    from scipy.stats import binom

    replicates = histograms.sum(-1, keepdims=True)
    below = histograms.cumsum(-1)[..., :-1]
    missing = np.maximum(1 - law.sum(-1, keepdims=True), 0)
    # Each tail is summed from its own end, so that a small one keeps its digits.
    chance_below = law.cumsum(-1)
    chance_above = np.zeros_like(law)
    chance_above[..., :-1] = law[..., :0:-1].cumsum(-1)[..., ::-1]

    def smallest(seen: np.ndarray, chance: np.ndarray) -> np.ndarray:
        tails = binom.sf(seen - 1, replicates, np.minimum(chance + missing, 1))
        return np.minimum(law.shape[-1] * tails.min(-1), 1)  # Bonferroni, over the counts

    return smallest(below, chance_below), smallest(replicates - below, chance_above)
