"""The iteration that both methods need when a step reads its own polynomial."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.dde.reading import Notes
from jaxsim.dde.store import Segment
from jaxsim.dde.tolerances import Tolerance, excess

MOST_SWEEPS = 12


class Sweep(NamedTuple):
    """A better polynomial for a step, computed from a guess at it."""

    segment: Segment
    error: jax.Array
    slope: jax.Array  # at the end
    notes: Notes
    noise: jax.Array  # how much of each state's error rounding alone could cause


class Attempt(NamedTuple):
    sweep: Sweep
    excess: jax.Array
    sweeps: jax.Array


def converge(
    sweep: Callable[[Sweep], Sweep],
    guess: Sweep,
    limits: Tolerance,
    implicit: bool,
    may_overlap: bool,
) -> Attempt:
    """Sweep until the polynomial settles. If it does not, the attempt counts as too long."""
    state = guess.segment.terms[0]

    def judged(error: jax.Array, found: Sweep) -> jax.Array:
        allowing = limits._replace(absolute=limits.absolute + found.noise)
        return excess(error, state, found.segment.end, allowing)

    if not (implicit or may_overlap):
        found = sweep(guess)
        return Attempt(found, judged(found.error, found), jnp.int32(1))
    settled = lax.stop_gradient(jnp.maximum(0.03, 4 * jnp.finfo(state.dtype).eps / limits.relative))

    def again(loop: tuple[Sweep, jax.Array, jax.Array, jax.Array]) -> Any:
        old, last_change, count, _ = loop
        new = sweep(old)

        def measure() -> jax.Array:
            moved = new.segment.terms - old.segment.terms
            # The higher terms are small within the step; these are the most that they reach.
            moved = moved * np.array([[0], [1], [0.25], [0.15], [0.06]], state.dtype)
            return judged(moved, new)

        change = (
            measure() if implicit else lax.cond(new.notes.overlaps, measure, lambda: 0 * settled)
        )
        hopeful = (count < MOST_SWEEPS - 1) & ((count < 3) | (change < last_change))
        return new, change, count + 1, hopeful & (change > settled) & (change < jnp.inf)

    first = (guess, settled, jnp.int32(0), jnp.bool_(True))
    found, change, sweeps, _ = lax.while_loop(lambda loop: loop[3], again, first)
    size = judged(found.error, found)
    return Attempt(found, jnp.where((change <= settled) | (size == jnp.inf), size, 20), sweeps)


def combine(weights: Any, rows: jax.Array) -> jax.Array:
    """`weights @ rows`, spelled so that it can be part of one CPU kernel."""
    weights = jnp.asarray(weights)[..., None]
    return (weights * jnp.expand_dims(rows, range(weights.ndim - rows.ndim))).sum(-2)
