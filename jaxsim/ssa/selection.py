"""The uniforms of a step, and the choice of a reaction from them.

The reaction is the first whose running sum of propensities reaches u a0. A float32 running sum
would swallow any reaction below 1e-7 of the total. So the threshold is held in two parts, and the
propensities are taken away from the coarse one. The remainder is then small, and so finely
resolved, just where the choice is made. That resolves about 3e-11 of the total.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsim.backend.hints import Stage, inline
from jaxsim.ensemble.draws import Draws
from jaxsim.ensemble.keys import Words, double_uniform, single_uniform, threefry, words_once
from jaxsim.network.program import selection_margin

COARSE_BITS = 12


class Uniforms(NamedTuple):
    """`coarse + fine` selects the reaction; in float32, `coarse` has only `COARSE_BITS` bits."""

    time: jax.Array
    coarse: jax.Array
    fine: jax.Array
    draws: Draws | None = None  # for delays, bursts and events


def random_words(
    key: Words, step: jax.Array, dtype: DTypeLike, level: int = 0, stage: Stage = inline
) -> list[Words]:
    """The bits of one choice: one pair of words in single precision, and two in double.

    A step makes the choice of level 0, and one more at each level of a table. Level n has the
    streams 4n and 4n + 1, and a cancellation has stream 2. `ensemble.draws` uses the rest.
    """
    streams = range(4 * level, 4 * level + np.dtype(dtype).itemsize // 4)
    counters = ((step.astype(jnp.uint32), np.uint32(stream)) for stream in streams)
    return [words_once(functools.partial(threefry, key, each), stage) for each in counters]


def cancellation_word(key: Words, step: jax.Array) -> jax.Array:
    """The bits that choose which pending completion a step cancels."""
    return threefry(key, (step.astype(jnp.uint32), np.uint32(2)))[0]


def uniforms_from(draws: Sequence[Words], channels: int) -> Uniforms:
    """The uniforms that `random_words` stand for, in a choice among so many channels."""
    if len(draws) == 2:
        time, select = map(double_uniform, draws)
        return Uniforms(time, select, jnp.zeros_like(select))
    (words,) = draws
    spare = (words[0] << np.uint32(3)) & np.uint32(0xFF8) | words[1] & np.uint32(7)
    coarse = spare.astype(jnp.int32).astype(jnp.float32) * 2.0**-COARSE_BITS
    fine = single_uniform(words[1]) * 2.0**-COARSE_BITS
    return Uniforms(
        single_uniform(words[0]), coarse, fine + (coarse + fine) * selection_margin(channels)
    )


def largest_total(dtype: DTypeLike) -> float:
    """The largest total propensity, which leaves room for the scaling in `select`."""
    return float(np.finfo(dtype).max) * 2.0**-13


def select(propensities: Iterable[jax.Array], total: jax.Array, uniforms: Uniforms) -> jax.Array:
    """The first channel whose running sum reaches the threshold, or one past the last."""
    remainder, excess = _threshold(total, uniforms)
    channel = jnp.zeros((), jnp.int32)
    for passed, propensity in enumerate(propensities, 1):
        remainder = remainder - propensity
        channel = jnp.where(remainder > excess, passed, channel)
    return channel


def select_row(propensities: jax.Array, total: jax.Array, uniforms: Uniforms) -> jax.Array:
    """`select` among the rows of an array, as a loop."""
    remainder, excess = _threshold(total, uniforms)

    def take(loop: tuple[jax.Array, jax.Array], row: jax.Array) -> tuple[tuple, None]:
        remainder = loop[0] - row
        return (remainder, loop[1] + (remainder > excess)), None

    return jax.lax.scan(take, (remainder, jnp.zeros(total.shape, jnp.int32)), propensities)[0][1]


def _threshold(total: jax.Array, uniforms: Uniforms) -> tuple[jax.Array, jax.Array]:
    """u a0, as a coarse part less a fine one."""
    if total.dtype == jnp.float32:
        leading = jax.lax.bitcast_convert_type(total, jnp.int32) & np.int32(-(1 << COARSE_BITS))
        leading = jax.lax.bitcast_convert_type(leading, jnp.float32)
        exact = uniforms.coarse * leading
        # On a grid of powers of two, neighbouring thresholds meet the same rounding below.
        grid = total * 2.0 ** (23 - COARSE_BITS)
        remainder = (exact + grid) - grid
        excess = (remainder - exact) - uniforms.coarse * (total - leading)
        excess = excess - unfused(uniforms.fine * total)
    else:
        remainder, excess = unfused(uniforms.coarse * total), jnp.zeros_like(total)
    return remainder, excess


def unfused(product: jax.Array) -> jax.Array:
    """Keep a product that is not negative from being fused into the next addition.

    Compilers fuse where they like, and the different rounding would make a path depend on the
    shape of the loop around it.
    """
    return jnp.abs(product)
