"""The counts of a leap, against the distributions that they stand for."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxsim.leap import firings

WORDS = (np.arange(2**20, dtype=np.uint32) << 12) + 2**11


def distance(counts, law):
    shares = np.bincount(counts - counts.min()) / len(counts)
    return np.abs(shares - law.pmf(counts.min() + np.arange(len(shares)))).sum() / 2


@pytest.mark.parametrize("mean", [0, 1e-4, 1, 5.99, 6, 20, 1e3, 1e5])
def test_poisson_counts(mean):
    counts = np.asarray(jax.jit(firings.poisson)(WORDS, np.full(len(WORDS), mean, np.float32)))
    assert distance(counts, stats.poisson(mean)) < 5e-4
    assert [counts.mean(), counts.var()] == pytest.approx([mean, mean], rel=2e-3, abs=2e-6)


@pytest.mark.parametrize(
    ("n", "p"), [(0, 0.3), (5, 1), (5, 0), (3, 0.4), (11, 0.5), (12, 0.5), (30, 0.8), (10**5, 1e-4)]
)
def test_binomial_counts(n, p):
    given = np.full(len(WORDS), n, np.int32), np.full(len(WORDS), p, np.float32)
    counts = np.asarray(jax.jit(firings.binomial)(WORDS, *given))
    assert distance(counts, stats.binom(n, p)) < 3e-3 and 0 <= counts.min() <= counts.max() <= n
    assert counts.mean() == pytest.approx(n * p, rel=1e-3)
