"""How much error a step may make, and the iteration that settles a step's polynomial.

State i may be off by atol_i + rtol |y_i| (Hairer, Nørsett and Wanner 1993, section II.4). Unless
the user gives it, atol_i follows the largest value that the state itself has had, so that one in a
small unit is solved as well as one in a large unit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.dde.evaluation import Notes
from jaxsim.dde.past import Segment
from jaxsim.model.values import Array, PyTree

DIRECTIONS = "jaxsim directions"
_ATOL_OVER_RTOL = 1e-3
_LOOSER_FOR_DERIVATIVES = 10
ROUNDINGS = 16  # by which a state is nudged, to see how much of its derivative is noise

MOST_SWEEPS = 12


class Tolerance(NamedTuple):
    """`absolute` may be raised for a state that is too young or too noisy, up to `loosest`."""

    relative: jax.Array
    absolute: jax.Array
    loosest: jax.Array
    foresight: jax.Array  # the share of a step's change that is allowed as error


def chosen_absolute(relative: jax.Array, largest: jax.Array) -> jax.Array:
    smallest = 1e-30 if relative.dtype == np.float32 else 1e-40
    return _ATOL_OVER_RTOL * relative * jnp.minimum(largest, 1) + smallest


def for_step(
    rtol: jax.Array, atol: jax.Array, loosest: jax.Array, largest: jax.Array, steps_like_it: Any
) -> Tolerance:
    """`atol` is the user's, or NaN.

    A state that rises from zero as a power of t has the same relative error in any first step.
    So it is also judged by the size that it would reach at its present rate, over the whole span.
    """
    own = jnp.where(jnp.isnan(atol), chosen_absolute(rtol, largest), loosest)
    return Tolerance(rtol, own, loosest, _ATOL_OVER_RTOL * rtol * steps_like_it)


def _ratio(error: jax.Array, before: jax.Array, after: jax.Array, limits: Tolerance) -> jax.Array:
    absolute = limits.absolute + limits.foresight * jnp.abs(after - before)
    allowed = jnp.minimum(absolute, limits.loosest)
    allowed += limits.relative * jnp.maximum(jnp.abs(before), jnp.abs(after))
    ratio = jnp.abs(error) / jnp.broadcast_to(allowed, error.shape)
    return jnp.where(jnp.isfinite(ratio) & jnp.isfinite(after).all(), ratio, jnp.inf).max()


@jax.custom_jvp
def excess(error: jax.Array, before: jax.Array, after: jax.Array, limits: Tolerance) -> jax.Array:
    """The error as a multiple of what is allowed."""
    return _ratio(error, before, after, limits)


@excess.defjvp
def _with_derivatives(values: Any, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    # Derivatives count too: at an equilibrium the state alone would allow any step.
    limits, (error, before, after, _) = values[3], tangents
    floor = jnp.maximum(limits.loosest, chosen_absolute(limits.relative, jnp.abs(after).max()))
    own = _ratio(error, before, after, limits._replace(absolute=floor, loosest=floor))
    worst = jnp.maximum(_ratio(*values), lax.pmax(own, DIRECTIONS) / _LOOSER_FOR_DERIVATIVES)
    return worst, jnp.zeros_like(worst)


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


def weighted_sum(weights: Array, rows: jax.Array) -> jax.Array:
    """`weights @ rows`, spelled so that it can be part of one CPU kernel."""
    weights = jnp.asarray(weights)[..., None]
    return (weights * jnp.expand_dims(rows, range(weights.ndim - rows.ndim))).sum(-2)
