"""Dormand and Prince's pair of orders 5 and 4, with its interpolant of order 4.

With the stages k_i = f(t + c_i h, y + h sum_j a_ij k_j), the step is y + h sum_i b_i k_i, and its
error is estimated by h sum_i e_i k_i (Dormand and Prince 1980, J. Comput. Appl. Math. 6, 19). A
step that is longer than a lag reads its own polynomial, and is repeated until that settles.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend import jaxprs
from jaxsim.backend.control import choose
from jaxsim.dde.error_control import ROUNDINGS, Attempt, Sweep, Tolerance, converge, weighted_sum
from jaxsim.dde.evaluation import Dynamics, Notes
from jaxsim.model.values import Array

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


def attempt(
    dynamics: Dynamics, guess: Sweep, fresh: jax.Array, retried: jax.Array, limits: Tolerance
) -> Attempt:
    """One step. Unless it is `fresh`, `guess.slope` is its first stage.

    A step that is `retried` repeats its last stage with everything nudged by a few roundings. A
    state whose derivative is a difference of equal terms is mere noise, which no step can resolve.
    """
    state, size, dtype = guess.segment.terms[0], guess.segment.size, guess.slope.dtype
    count = 7 + int(dynamics.problem.measured.sum() > 1)
    repeated = np.minimum(np.arange(count), 6)
    nodes = jnp.asarray(_NODES[repeated], dtype)
    stages = jnp.asarray(np.pad(_STAGES[repeated], [(0, 0), (0, count - 7)]), dtype)
    rounding = ROUNDINGS * np.finfo(dtype).eps
    # Unrelated sizes and signs, so that nudges do not cancel.
    nudges = rounding * np.cos(1 + 2.4 * np.arange(len(state))) * dynamics.problem.measured

    def sweep(old: Sweep) -> Sweep:
        def stage(index: Array, loop: tuple[jax.Array, Notes]) -> tuple[jax.Array, Notes]:
            slopes, notes = loop
            node, row = (
                lax.dynamic_index_in_dim(t, index, 0, False, allow_negative_indices=False)
                for t in (nodes, stages)
            )
            offset, there = node * size, state + size * weighted_sum(row, slopes)
            if count > 7:
                offset = jnp.where(index == 7, offset - rounding * dynamics.time, offset)
                there = jnp.where(index == 7, there + there * nudges.astype(dtype), there)
            found = dynamics(offset, there, old.segment, notes)
            slopes = lax.dynamic_update_index_in_dim(
                slopes, found.rates, index, 0, allow_negative_indices=False
            )
            return slopes, choose(index == 7, notes, found.notes) if count > 7 else found.notes

        slopes = jnp.where((np.arange(count)[:, None] == 0) & ~fresh, guess.slope[None], 0)
        first, start = jnp.where(fresh, jnp.int32(0), jnp.int32(1)), (slopes, guess.notes)
        end = jnp.where(retried, jnp.int32(count), jnp.int32(7)) if count > 7 else jnp.int32(7)
        if dynamics.lockstep:
            slopes, notes = lax.scan(
                lambda loop, index: (
                    choose((index >= first) & (index < end), stage(index, loop), loop),
                    None,
                ),
                start,
                jnp.arange(count, dtype=jnp.int32),
                unroll=_is_small(dynamics),
            )[0]
        else:
            slopes, notes = lax.fori_loop(first, end, stage, start)
        noise = lax.stop_gradient(size * jnp.abs(slopes[-1] - slopes[6]))
        noise, slopes = jnp.where(retried & (noise < jnp.inf), noise, 0), slopes[:7]
        terms = size * weighted_sum(_TERMS.astype(dtype), slopes)
        terms = jnp.where(np.arange(len(terms))[:, None] == 0, state[None], terms)
        error = size * weighted_sum(np.array(_ERROR, dtype), slopes)
        return Sweep(old.segment._replace(terms=terms), error, slopes[6], notes, noise)

    return converge(sweep, guess, limits, implicit=False, may_overlap=bool(dynamics.problem.lags))
