"""The choice of a channel, measured over its uniforms instead of sampled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsim.ssa.selection import select, uniforms_from


def channel_of(propensities, coarse, fine):
    """From the integers that a draw gives: 12 coarse bits and 23 fine ones."""
    words = (coarse >> 3).astype(jnp.uint32), ((fine << 9) | (coarse & 7)).astype(jnp.uint32)
    total = sum(propensities[1:], propensities[0])
    return select(list(propensities), total, uniforms_from([words], len(propensities)))


@jax.jit
def draws_below(propensities, channel):
    """For each coarse value, how many fine values choose an earlier channel, by bisection."""
    coarse = jnp.arange(2**12, dtype=jnp.uint32)
    count = jnp.zeros_like(coarse)
    for bit in reversed(range(24)):
        trial = count + np.uint32(1 << bit)
        below = (trial <= 2**23) & (channel_of(propensities, coarse, trial - 1) < channel)
        count = jnp.where(below, trial, count)
    return count


def probabilities(propensities):
    propensities = jnp.asarray(propensities, jnp.float32)
    edges = [
        np.asarray(draws_below(propensities, c), float).sum() for c in range(len(propensities) + 1)
    ]
    return np.diff(edges) / edges[-1]


@pytest.mark.parametrize("place", range(5))
def test_a_rare_channel_has_its_share_wherever_it_stands(place):
    generator = np.random.default_rng(place)
    for common in [np.ones(4), *10 ** generator.uniform(-2, 4, (20, 4))]:
        propensities = np.insert(common, place, 1e-8 * common.sum())
        expected = propensities / propensities.sum()
        np.testing.assert_allclose(probabilities(propensities), expected, rtol=1e-2)
        np.testing.assert_allclose(probabilities(propensities), expected, atol=3e-7)


def test_an_empty_channel_has_no_share():
    assert not probabilities([0, 0.3, 0, 7, 0])[::2].any()
