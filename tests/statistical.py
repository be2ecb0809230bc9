"""Assertions with a tolerance in standard errors. Each alone errs about once in 16,000."""

import numpy as np
from scipy import stats

LIMIT = 4


def assert_mean(samples, mean, slack=0.0):
    samples = np.asarray(samples, float)
    error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    assert np.all(np.abs(samples.mean(axis=0) - mean) <= LIMIT * error + slack), (
        f"{samples.mean(axis=0)} +- {error} is not {mean}"
    )


def assert_moments(samples, mean, variance):
    samples = np.asarray(samples, float)
    assert_mean(samples, mean)
    assert_mean((samples - mean) ** 2, variance)


def assert_poisson(samples, mean):
    samples = np.asarray(samples, float)
    assert abs(samples.mean() - mean) <= LIMIT * np.sqrt(mean / len(samples))
    if len(samples) >= 1000:
        assert_distribution(samples, stats.poisson(mean).cdf)


def assert_distribution(samples, cdf):
    """The Dvoretzky-Kiefer-Wolfowitz bound on counts, which holds at any sample size."""
    samples = np.sort(np.asarray(samples))
    points = np.union1d(samples, samples - 1)
    gap = np.abs(np.searchsorted(samples, points, side="right") / len(samples) - cdf(points)).max()
    assert gap <= np.sqrt(np.log(1 / stats.norm.sf(LIMIT)) / (2 * len(samples)))
