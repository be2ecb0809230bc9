"""Observed counts against an exact probability mass function.

How many replicates are at or below a count is exactly binomial, whatever the law. So these
p-values hold at any level and any sample size, which those of a chi-square test do not.
"""

import numpy as np

from jaxsim.validation.checks import Check

_RANGE = 3  # as for Z


def check_distribution(
    quantity: str, times: np.ndarray, histograms: np.ndarray, law: np.ndarray
) -> Check:
    """Judge `histograms[time, count]` by `law[time, count]`, with one p-value for each time.

    The score, D, is the normal deviate with that p-value, and is positive if counts are too high.
    """
    from scipy.stats import norm

    too_low, too_high = distribution_p_values(histograms.clip(0).astype(np.int64), law)
    failed = (histograms < 0).any(1)
    p_values = np.where(failed, 0, np.minimum(2 * np.minimum(too_low, too_high), 1))
    scores = np.where(too_low < too_high, -1, 1) * norm.isf(p_values / 2)
    return Check("D", quantity, times, scores, p_values, np.abs(scores) >= _RANGE)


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
