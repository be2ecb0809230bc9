"""Dormand and Prince's pair of orders 5 and 4, with its interpolant of order 4."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend import jaxprs
from jaxsim.backend.control import choose
from jaxsim.dde.control import Attempt, Sweep, Tolerance, combine, converge
from jaxsim.dde.reading import Dynamics, Notes

_NODES = np.array([0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1])
_STAGES = np.array([
    [0, 0, 0, 0, 0, 0, 0],
    [1 / 5, 0, 0, 0, 0, 0, 0],
    [3 / 40, 9 / 40, 0, 0, 0, 0, 0],
    [44 / 45, -56 / 15, 32 / 9, 0, 0, 0, 0],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0, 0],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0, 0],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
])  # fmt: skip
_ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]
_QUARTIC = [
    -12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072,
    701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423,
]  # fmt: skip
_FIRST, _WHOLE, _LAST = np.eye(7)[0], _STAGES[6], np.eye(7)[6]
_TERMS = np.array([0 * _WHOLE, _WHOLE, _FIRST - _WHOLE, 2 * _WHOLE - _FIRST - _LAST, _QUARTIC])


def _is_small(dynamics: Dynamics) -> bool:
    """Whether the stages can be unrolled, and so fused, without a long wait for the compiler."""
    return len(list(jaxprs.nested(dynamics.problem.functions.dynamics.jaxpr.eqns))) <= 200


def attempt(dynamics: Dynamics, guess: Sweep, fresh: jax.Array, limits: Tolerance) -> Attempt:
    """One step. Unless it is `fresh`, `guess.slope` is its first stage."""
    state, size, dtype = guess.segment.terms[0], guess.segment.size, guess.slope.dtype
    nodes, stages = (jnp.asarray(table, dtype) for table in (_NODES, _STAGES))

    def sweep(old: Sweep) -> Sweep:
        def stage(index: Any, loop: tuple[jax.Array, Notes]) -> tuple[jax.Array, Notes]:
            slopes, notes = loop
            node, row = (
                lax.dynamic_index_in_dim(t, index, 0, False, allow_negative_indices=False)
                for t in (nodes, stages)
            )
            found = dynamics(node * size, state + size * combine(row, slopes), old.segment, notes)
            slopes = lax.dynamic_update_index_in_dim(
                slopes, found.rates, index, 0, allow_negative_indices=False
            )
            return slopes, found.notes

        slopes = jnp.where((_FIRST[:, None] > 0) & ~fresh, guess.slope[None], 0)
        first, start = jnp.where(fresh, jnp.int32(0), jnp.int32(1)), (slopes, guess.notes)
        if dynamics.lockstep:
            slopes, notes = lax.scan(
                lambda loop, index: (choose(index >= first, stage(index, loop), loop), None),
                start,
                jnp.arange(7, dtype=jnp.int32),
                unroll=_is_small(dynamics),
            )[0]
        else:
            slopes, notes = lax.fori_loop(first, jnp.int32(7), stage, start)
        terms = size * combine(_TERMS.astype(dtype), slopes)
        terms = jnp.where(np.arange(len(terms))[:, None] == 0, state[None], terms)
        error = size * combine(np.array(_ERROR, dtype), slopes)
        return Sweep(old.segment._replace(terms=terms), error, slopes[6], notes)

    return converge(sweep, guess, limits, implicit=False, may_overlap=bool(dynamics.problem.lags))
