"""The random numbers of a step. Each depends on its place alone, not on the order of use."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.keys import Words, double_uniform, pack, threefry, unpack
from jaxsim.lattice.model import MOST_REPEATS

TURNS, ORDER, INFLUX = 0, 2, 3  # streams; double precision takes two for a turn
ANY = -1


class Forced(NamedTuple):
    """Uniforms to use in place of those drawn, a row for each choice. NaN forces nothing."""

    phase: Any
    repeat: Any
    first: Any  # an agent's id or, for an influx, a site
    second: Any  # the higher id of a pair; -1 for an agent, and -2 for a site
    uniforms: Any


class Draws(NamedTuple):
    key: Words
    forced: Forced | None = None
    phase: Any = 0
    repeat: Any = 0

    def of_phase(self, step: jax.Array, phase: int, repeat: Any) -> "Draws":
        place = np.uint32(phase * MOST_REPEATS) + jnp.asarray(repeat, jnp.uint32)
        return Draws(
            threefry(self.key, (step.astype(jnp.uint32), place)), self.forced, phase, repeat
        )

    def words(self, stream: int, numbers: jax.Array) -> Words:
        return threefry(self.key, (numbers.astype(jnp.uint32), np.uint32(stream)))

    def bits(self, stream: int, numbers: jax.Array, dtype: Any) -> list[jax.Array]:
        return [pack(self.words(stream + i, numbers)) for i in range(np.dtype(dtype).itemsize // 4)]

    def uniforms(self, bits: list[jax.Array], first: jax.Array, second: Any) -> list[jax.Array]:
        """The two of one turn: which rule, and which direction."""
        pairs = [unpack(each) for each in bits]
        drawn = list(map(double_uniform, pairs) if len(pairs) == 2 else map(_single, pairs[0]))
        if (forced := self.forced) is None:
            return drawn
        here = (forced.phase == self.phase) & (
            (forced.repeat == self.repeat) | (forced.repeat == ANY)
        )
        here &= (forced.first == first) & (forced.second == second)
        chosen = [jnp.where(here & (given >= 0), given, -1).max() for given in forced.uniforms.T]
        return [jnp.where(c >= 0, c, own) for c, own in zip(chosen, drawn, strict=True)]


def _single(word: jax.Array) -> jax.Array:
    # With 31 bits, so that a small probability is still resolved.
    uniform = ((word >> np.uint32(1)).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
    return jnp.minimum(uniform, np.float32(1 - 2.0**-24))


def below(word: jax.Array, count: jax.Array) -> jax.Array:
    return jax.lax.rem(word, jnp.maximum(count, 1).astype(jnp.uint32)).astype(jnp.int32)
