import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsim import ModelError
from jaxsim.validation import y_scores, z_scores

both_scores = pytest.mark.parametrize("scores", [z_scores, y_scores])
both_places = pytest.mark.parametrize("place", [np.asarray, jnp.asarray])


def plain(samples, mean, sd):
    scaled, n = (np.asarray(samples, float) - mean) / sd, len(samples)
    return np.sqrt(n) * scaled.mean(0), np.sqrt(n / 2) * ((scaled**2).mean(0) - 1)


@both_places
@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32, np.float64])
def test_small_example(place, dtype):
    samples = place(np.array([[1], [2], [3], [6]], dtype))
    np.testing.assert_allclose(z_scores(samples, [2], 2), [1], rtol=1e-6)
    np.testing.assert_allclose(y_scores(samples, 2, [2]), [np.sqrt(2) / 8], rtol=1e-6)


@both_places
def test_a_million_large_counts_keep_their_digits(place):
    mean, sd = np.array([2e9 + 0.3, 2**24 + 1.3, 0.3]), np.sqrt(0.21)
    samples = mean.astype(int) + (np.random.default_rng(0).random((1_000_000, 3)) < 0.3)
    z, y = plain(samples, mean, sd)
    np.testing.assert_allclose(z_scores(place(samples), mean, sd), z, atol=2e-3)
    np.testing.assert_allclose(y_scores(place(samples), mean, sd), y, atol=2e-3)


@pytest.mark.parametrize(("mean", "sd"), [(1e6 + 0.03, 1.0), (1e-21, 1e-23)])
def test_real_values_at_any_scale(mean, sd):
    samples = jnp.asarray(np.random.default_rng(1).normal(mean, sd, 10_000), jnp.float32)
    found = z_scores(samples, mean, sd), y_scores(samples, mean, sd)
    np.testing.assert_allclose(found, plain(samples, mean, sd), atol=2e-3)


@both_scores
@both_places
def test_a_certain_value_must_match_in_every_replicate(scores, place):
    samples = place(np.array([[5, 4, 5, 2**24 + 1], [5, 6, 5, 2**24 + 1]]))
    found = scores(samples, [5, 5, 5.001, 2**24], 0)
    np.testing.assert_array_equal(np.abs(found), [0, np.inf, np.inf, np.inf])
    assert scores(place(np.full(3, 0.1)), 0.1, 0) == 0


@both_scores
@both_places
@pytest.mark.parametrize("failure", [-1, np.nan])
def test_one_failed_replicate_cannot_pass(scores, place, failure):
    samples = np.tile(np.array([[0], [2]], type(failure)), (500, 3))
    samples[7, 1:] = failure
    np.testing.assert_array_equal(scores(place(samples), 1, [1, 1, 0]), [0, np.inf, np.inf])


@both_scores
def test_under_jit_and_vmap(scores):
    samples = jnp.asarray(np.random.default_rng(2).poisson(9.5, (2, 700, 3)))
    mean, sd = jnp.full(3, 9.5), jnp.full(3, 3.1)
    mapped = jax.jit(jax.vmap(scores, (0, None, None)))(samples, mean, sd)
    np.testing.assert_allclose(mapped[1], scores(samples[1], mean, sd), atol=1e-4)


@pytest.mark.parametrize(
    ("samples", "mean", "sd", "cause"),
    [
        (np.ones((4, 3)), np.ones(4), 1, "replicates on axis 0"),
        (np.ones((0, 3)), 1, 1, "replicates on axis 0"),
        (np.ones(4), 1, -1, "sd must not be negative"),
        (np.ones(4), np.nan, 1, "mean must be finite"),
        (["a"], 1, 1, "array of numbers"),
    ],
)
def test_bad_arguments(samples, mean, sd, cause):
    with pytest.raises(ModelError, match=cause):
        z_scores(samples, mean, sd)
