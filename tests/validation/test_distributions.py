"""The check on whole distributions, on exact samples of known laws."""

import numpy as np
import pytest
from scipy import stats

from jaxsim.validation.checks import Reference, check_distribution, distribution_p_values

COUNTS = np.arange(60)
LEVEL = 1e-7
POISSON = stats.poisson.pmf(COUNTS, 8)
LAWS = {
    "Poisson": POISSON,
    "geometric": stats.geom.pmf(COUNTS + 1, 0.5),
    "coin": np.array([0.5, 0.5]),
    "rare": np.array([1 - 1e-5, 1e-5]),
}


def check(samples, law):
    samples = np.asarray(samples)
    histogram = np.bincount(samples.clip(0, len(law)), minlength=len(law) + 1)
    histogram = np.where(samples.min() < 0, -1, histogram)
    reference = Reference("X", *np.zeros((3, 1)), law=law[None])
    return check_distribution(reference, np.append(0, histogram)[None])


@pytest.mark.parametrize("name", LAWS)
@pytest.mark.parametrize("replicates", [3, 100, 100_000])
def test_false_alarms_are_no_commoner_than_stated(name, replicates):
    law, trials = LAWS[name], 2000
    histograms = np.random.default_rng(0).multinomial(replicates, [*law, 0], trials)
    for p_values in distribution_p_values(histograms, law):
        for level in (1e-1, 1e-2, 1e-3, LEVEL):
            assert np.count_nonzero(p_values < level) <= stats.binom.isf(1e-4, trials, level)


@pytest.mark.parametrize("chance", [0.5, 1e-3])
def test_the_exact_false_alarm_rate_holds_far_into_the_tail(chance):
    ones = np.arange(1001)
    histograms = np.stack([1000 - ones, ones, 0 * ones], axis=1)
    for p_values in distribution_p_values(histograms, np.array([1 - chance, chance])):
        for level in (1e-3, 1e-7, 1e-12):
            assert stats.binom.pmf(ones, 1000, chance)[p_values <= level].sum() <= level


def test_the_right_mean_and_variance_with_the_wrong_shape_is_rejected():
    generator = np.random.default_rng(0)
    assert check(generator.poisson(8, 100_000), POISSON).p_values[0] > 1e-3
    symmetric = generator.binomial(32, 0.5, 100_000) - 8
    assert check(symmetric.clip(0), POISSON).p_values[0] < LEVEL


@pytest.mark.parametrize(("mean", "sign"), [(7.8, -1), (8.2, 1)])
def test_the_score_has_the_sign_of_the_error(mean, sign):
    found = check(np.random.default_rng(0).poisson(mean, 20_000), POISSON)
    assert sign * found.scores[0] > 5 and found.outside[0]


@pytest.mark.parametrize("stray", [-1, 0, 2, 10**9])
def test_one_impossible_count_is_rejected(stray):
    certain = np.array([0.0, 1.0, 0.0])
    assert check([1] * 99, certain).p_values[0] == 1
    assert check([1] * 99 + [stray], certain).p_values[0] == 0


def test_probability_that_was_cut_off_raises_no_alarm_but_gives_no_moments():
    assert check(np.random.default_rng(0).poisson(8, 100_000), POISSON[:15]).p_values[0] > 1e-3
    with pytest.raises(ValueError, match="sum to 1"):
        Reference.from_law("X", np.zeros(1), POISSON[None, :15])
