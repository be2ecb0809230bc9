import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32

from jaxsim.ensemble import keys


def test_threefry_matches_jax():
    key = jax.random.bits(jax.random.key(0), (2,), jnp.uint32)
    counters = jax.random.bits(jax.random.key(1), (2, 500), jnp.uint32)
    np.testing.assert_array_equal(
        jnp.stack(keys.threefry(tuple(key), tuple(counters))), threefry_2x32(key, counters)
    )


def test_a_replicates_key_is_fold_in():
    key = jax.random.key(7)
    words = keys.replicate_key(jax.random.key_data(key), jnp.int32(12345))
    np.testing.assert_array_equal(words, jax.random.key_data(jax.random.fold_in(key, 12345)))


def test_uniforms_never_reach_their_ends():
    ends = jnp.array([0, 2**32 - 1], jnp.uint32)
    with jax.enable_x64(True):
        for low, high in (keys.single_uniform(ends), keys.double_uniform((ends, ends))):
            assert 0 < low < 1e-7 and low == 1 - high
