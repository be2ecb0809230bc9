"""Tolerances, and the iteration that both methods need when a step reads its own polynomial."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.dde.reading import Notes
from jaxsim.dde.store import Segment

DIRECTIONS = "jaxsim directions"
MOST_SWEEPS = 12
_LOOSER_FOR_DERIVATIVES = 10


class Tolerance(NamedTuple):
    relative: jax.Array
    absolute: jax.Array


def chosen_absolute(relative: jax.Array, largest: jax.Array) -> jax.Array:
    """The default `atol`, which shrinks for a model whose every state is small."""
    return 1e-3 * relative * jnp.minimum(largest, 1) + 1e-30


def _ratio(error: jax.Array, before: jax.Array, after: jax.Array, limits: Tolerance) -> jax.Array:
    before, after = (jnp.broadcast_to(state, error.shape) for state in (before, after))
    allowed = limits.absolute + limits.relative * jnp.maximum(jnp.abs(before), jnp.abs(after))
    ratio = jnp.abs(error) / allowed
    return jnp.where(jnp.isfinite(ratio) & jnp.isfinite(after), ratio, jnp.inf).max()


@jax.custom_jvp
def excess(error: jax.Array, before: jax.Array, after: jax.Array, limits: Tolerance) -> jax.Array:
    """The error as a multiple of what is allowed."""
    return _ratio(error, before, after, limits)


@excess.defjvp
def _with_derivatives(values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Derivatives count too: at an equilibrium the state alone would allow any step.
    relative, absolute = values[3]
    floor = chosen_absolute(relative, jnp.abs(tangents[2]).max())
    error, before, after, _ = tangents
    own = _ratio(error, before, after, Tolerance(relative, jnp.maximum(absolute, floor)))
    worst = jnp.maximum(_ratio(*values), lax.pmax(own, DIRECTIONS) / _LOOSER_FOR_DERIVATIVES)
    return worst, jnp.zeros_like(worst)


class Sweep(NamedTuple):
    """A better polynomial for a step, computed from a guess at it."""

    segment: Segment
    error: jax.Array
    slope: jax.Array  # at the end
    notes: Notes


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
    if not (implicit or may_overlap):
        found = sweep(guess)
        return Attempt(found, excess(found.error, state, found.segment.end, limits), jnp.int32(1))
    settled = lax.stop_gradient(jnp.maximum(0.03, 4 * jnp.finfo(state.dtype).eps / limits.relative))

    def again(loop: tuple[Sweep, jax.Array, jax.Array, jax.Array]) -> Any:
        old, last_change, count, _ = loop
        new = sweep(old)

        def measure() -> jax.Array:
            moved = new.segment.terms - old.segment.terms
            # The higher terms are small within the step; these are the most that they reach.
            moved = moved * np.array([[0], [1], [0.25], [0.15], [0.06]], state.dtype)
            return excess(moved, state, new.segment.end, limits)

        change = (
            measure() if implicit else lax.cond(new.notes.overlaps, measure, lambda: 0 * settled)
        )
        hopeful = (count < MOST_SWEEPS - 1) & ((count < 3) | (change < last_change))
        return new, change, count + 1, hopeful & (change > settled) & (change < jnp.inf)

    first = (guess, settled, jnp.int32(0), jnp.bool_(True))
    found, change, sweeps, _ = lax.while_loop(lambda loop: loop[3], again, first)
    size = excess(found.error, state, found.segment.end, limits)
    return Attempt(found, jnp.where((change <= settled) | (size == jnp.inf), size, 20), sweeps)


def combine(weights: Any, rows: jax.Array) -> jax.Array:
    """`weights @ rows`, spelled so that it can be part of one CPU kernel."""
    weights = jnp.asarray(weights)[..., None]
    return (weights * jnp.expand_dims(rows, range(weights.ndim - rows.ndim))).sum(-2)
