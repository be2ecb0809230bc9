"""Collocation at four Radau points: L-stable, of order 7 at the ends of a step and 4 between.

The step is the quartic p with p(t) = y whose slope equals f at the points t + c_i h. Simplified
Newton iterations find it (Hairer and Wanner 1996, Solving Ordinary Differential Equations II,
section IV.8).

The error is judged by how far p fails the equation between those points. The usual estimate lets a
stiff problem take steps over which the polynomial, and so the past, is wrong.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import Legendre, Polynomial

from jaxsim.dde.error_control import ROUNDINGS, Attempt, Sweep, Tolerance, converge, weighted_sum
from jaxsim.dde.evaluation import Dynamics, Notes
from jaxsim.dde.past import basis, line

_NODES = np.sort((np.real(Legendre([0, 0, 0, -1, 1]).roots()).astype(float) + 1) / 2)
_NODES[-1] = 1
_PROBES = np.array([0, 0.24, 0.6])
_POINTS = np.concatenate([_PROBES, _NODES])
_BASIS = basis(Polynomial([0, 1]))
_SLOPES = np.array([term.deriv()(_POINTS) for term in _BASIS]).T
_AT_NODES = np.array([term(_NODES) for term in _BASIS[1:]]).T
_MATRIX = _AT_NODES @ np.linalg.inv(_SLOPES[len(_PROBES) :, 1:])
# Newton's system splits into one for each eigenvalue, and half of those are conjugates.
_VALUES, _VECTORS = np.linalg.eig(_MATRIX)
_UPPER = _VALUES.imag > 0
_SPLIT = (np.linalg.inv(_VECTORS) @ _MATRIX)[_UPPER]
_GATHER = np.vstack([np.zeros(2), 2 * np.linalg.solve(_AT_NODES, _VECTORS[:, _UPPER])])
_ERROR_WEIGHT = 0.3
LARGEST_IN_ONE_KERNEL = 12


def attempt(
    dynamics: Dynamics, guess: Sweep, fresh: jax.Array, retried: jax.Array, limits: Tolerance
) -> Attempt:
    state, size, dtype = guess.segment.terms[0], guess.segment.size, guess.slope.dtype
    paired = jnp.result_type(dtype, jnp.complex64)
    values = jnp.asarray(_VALUES[_UPPER], paired)
    scaled = lax.stop_gradient(size * _jacobian(dynamics, guess))
    # Rounding in a derivative's terms, of which a state that relaxes quickly keeps little.
    terms = (
        jnp.abs(scaled * lax.stop_gradient(state)[None]) * dynamics.problem.measured[None]
    ).sum(1)
    damping = 1 + jnp.where(np.eye(len(state), dtype=bool), jnp.abs(scaled), 0).sum(1)
    noise, scaled = ROUNDINGS * jnp.finfo(dtype).eps * terms / damping, scaled.astype(paired)
    identity = jnp.eye(len(state), dtype=paired)
    invert = _inverse if len(state) <= LARGEST_IN_ONE_KERNEL else jnp.linalg.inv
    inverses = jax.vmap(lambda value: invert(identity - value * scaled))(values)

    def sweep(old: Sweep) -> Sweep:
        segment = old.segment

        def evaluate(notes: Notes, point: jax.Array) -> tuple[Notes, jax.Array]:
            there = weighted_sum(jnp.stack(basis(point)), segment.terms)
            found = dynamics(point * size, there, segment, notes)
            return found.notes, found.rates

        notes, rates = lax.scan(evaluate, guess.notes, jnp.asarray(_POINTS, dtype))
        defects = size * rates - weighted_sum(_SLOPES.astype(dtype), segment.terms)
        probed, missed = jnp.split(defects.astype(paired), [len(_PROBES)])
        solved = (inverses * weighted_sum(_SPLIT.astype(paired), missed)[:, None, :]).sum(-1)
        terms = segment.terms + weighted_sum(_GATHER.astype(paired), solved).real
        # The filter turns a defect into an error, for stiff components and for others alike.
        errors = (_ERROR_WEIGHT * inverses[:1] * probed[:, None, :]).sum(-1)
        error = jnp.concatenate([errors.real, errors.imag])
        return Sweep(segment._replace(terms=terms), error, rates[-1], notes, noise)

    guess = guess._replace(error=jnp.zeros((2 * len(_PROBES), len(state)), dtype))
    return converge(sweep, guess, limits, implicit=True, may_overlap=True)


def _jacobian(dynamics: Dynamics, guess: Sweep) -> jax.Array:
    """By the state, and by a past so recent that it lies within the step."""
    start, size, terms = lax.stop_gradient(guess.segment)

    def rates(state: jax.Array) -> jax.Array:
        return dynamics(size / 2, state, line(start, size, state, 0 * state), guess.notes).rates

    found = jax.jacfwd(rates)(terms[0])
    # Newton's method needs only an approximation, and a root has no slope at zero.
    return jnp.where(jnp.isfinite(found), found, 0)


def _inverse(matrix: jax.Array) -> jax.Array:
    """Gauss-Jordan elimination with pivoting, since a kernel cannot call LAPACK."""
    rows = jnp.arange(len(matrix), dtype=jnp.int32)

    def eliminate(table: jax.Array, column: Any) -> tuple[jax.Array, None]:
        sizes = jnp.where(rows >= column, jnp.abs(table[:, column]), -1)
        pivot = lax.argmax(sizes, 0, jnp.int32)
        lead = table[pivot] / table[pivot, column]
        table = jnp.where((rows == pivot)[:, None], table[column][None], table)
        reduced = table - table[:, column][:, None] * lead[None]
        return jnp.where((rows == column)[:, None], lead[None], reduced), None

    table = jnp.concatenate([matrix, jnp.eye(len(matrix), dtype=matrix.dtype)], 1)
    return lax.scan(eliminate, table, rows)[0][:, len(matrix) :]
