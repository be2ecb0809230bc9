"""The stored past: a ring buffer of each step's polynomial, and another of the breakpoints."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.model.values import Array

TERMS = 5
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def basis(theta: Any) -> list[Any]:
    """Quartics in the fraction of a step. All but the first two vanish at both of its ends."""
    bump = theta * (1 - theta)
    return [theta**0, theta, bump, bump * theta, bump * bump]


class Segment(NamedTuple):
    """The solution over one step. Leading axes, if any, run over several segments."""

    start: jax.Array
    size: jax.Array
    terms: jax.Array  # (TERMS, state)

    def at(self, base: jax.Array, offset: Any) -> jax.Array:
        """The value at `base + offset`, given apart so that a late time does not round it."""
        theta = ((base - self.start) + offset) / jnp.where(self.size > 0, self.size, 1)
        theta = lax.clamp(-jnp.ones_like(theta), theta, 2 * jnp.ones_like(theta))[..., None]
        a, b, c, d, e = (self.terms[..., index, :] for index in range(TERMS))
        return a + theta * (b + (1 - theta) * (c + theta * (d + (1 - theta) * e)))

    @property
    def end(self) -> jax.Array:
        return self.terms[0] + self.terms[1]


def line(start: jax.Array, size: jax.Array, state: jax.Array, slope: jax.Array) -> Segment:
    zero = jnp.zeros_like(state)
    return Segment(start, size, jnp.stack([state, size * slope, zero, zero, zero]))


class Breakpoint(NamedTuple):
    """A time at which the derivative of this `order` may jump, and the first segment after it."""

    time: jax.Array
    order: jax.Array
    first: jax.Array


class Store(NamedTuple):
    """The two ring buffers, and how many entries each has been given.

    Segment number `stored` is the step under way, which is passed beside the store.
    """

    segments: Segment
    stored: jax.Array
    breakpoints: Breakpoint
    breakpoints_stored: jax.Array

    @property
    def capacity(self) -> int:
        return len(self.segments.start)

    @property
    def oldest(self) -> jax.Array:
        return jnp.maximum(self.stored - self.capacity, 0)

    def _get(self, ring: Any, number: jax.Array) -> Any:
        slot = number & (self.capacity - 1)
        return jax.tree.map(lambda part: part.at[slot].get(**_UNCHECKED), ring)

    def breakpoint(self, number: jax.Array) -> Breakpoint:
        return self._get(self.breakpoints, number)

    def with_latest(self, segment: Segment, breakpoint: Breakpoint) -> "Store":
        """Write the newest of each. XLA would copy a ring that a loop read before it wrote."""

        def put(ring: Any, newest: Any, count: jax.Array) -> Any:
            slot = (count - 1) & (self.capacity - 1)
            return jax.tree.map(
                lambda part, new: lax.dynamic_update_index_in_dim(
                    part, new, slot, 0, allow_negative_indices=False
                ),
                ring,
                newest,
            )

        segments = put(self.segments, segment, self.stored)
        return self._replace(
            segments=segments,
            breakpoints=put(self.breakpoints, breakpoint, self.breakpoints_stored),
        )

    def start_of(self, number: jax.Array, current: Segment) -> jax.Array:
        stored = self._get(lax.stop_gradient(self.segments.start), number)
        return jnp.where(number == self.stored, lax.stop_gradient(current.start), stored)

    def segment(self, number: jax.Array, current: Segment) -> Segment:
        current = jax.tree.map(
            lambda part: jnp.broadcast_to(part, number.shape + part.shape), current
        )
        return choose(number == self.stored, current, self._get(self.segments, number))

    def walk(
        self, current: Segment, time: jax.Array, low: Array, high: Array, guess: Any
    ) -> jax.Array:
        """The last segment from `low` to `high` that starts by `time`, sought from a near guess."""
        time = lax.stop_gradient(time)

        def move(number: jax.Array) -> jax.Array:
            later = (number < high) & (self.start_of(number + 1, current) <= time)
            earlier = (number > low) & (self.start_of(number, current) > time)
            return number + later - earlier

        def go(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return pair[1], move(pair[1])

        guess = jnp.clip(guess, low, high)
        return lax.while_loop(lambda pair: jnp.any(pair[0] != pair[1]), go, (guess - 1, guess))[1]

    def bisect(
        self, current: Segment, time: jax.Array, low: Array, high: Array, unroll: bool = False
    ) -> jax.Array:
        """The same segment, without a guess."""
        time, rounds = lax.stop_gradient(time), self.capacity.bit_length()

        def halve(loop: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, None]:
            number, stride = loop
            tried = jnp.minimum(number + stride, high)
            return (
                jnp.where(self.start_of(tried, current) <= time, tried, number),
                stride >> 1,
            ), None

        first = (jnp.broadcast_to(low, time.shape), jnp.int32(self.capacity))
        return lax.scan(halve, first, length=rounds, unroll=unroll)[0][0]


def empty_store(capacity: int, size: int, fill: jax.Array) -> Store:
    times, counts = jnp.broadcast_to(fill, capacity), jnp.zeros(capacity, jnp.int32)
    segments = Segment(times, times, jnp.broadcast_to(fill, (capacity, TERMS, size)))
    return Store(segments, jnp.int32(0), Breakpoint(times, counts, counts), jnp.int32(1))


def tie(time: Any, t0: Any) -> jax.Array:
    """Moments this close differ by rounding alone."""
    scale = lax.stop_gradient(jnp.abs(time) + jnp.abs(t0))
    return 4 * jnp.finfo(scale.dtype).eps * scale + 1e-30
