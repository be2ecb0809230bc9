"""Tells a slow transient from rest.

With the derivatives f and their Jacobian J, the state moves in a time h by about

    d = h (I - h J)^-1 f,

which is a step of the implicit Euler method. Rounding leaves an error e in f, and so one of up to
h |(I - h J)^-1| e in d. That grows without bound along a conserved total, and only there. A state
is at rest if, for every h, each component of d is negligible or is within that error. Neither the
conservation laws nor the time scales need be known, and J may be singular.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.dde.equations.mean_field import terms_of
from jaxsim.dde.rest.frozen import FOREVER, Frozen
from jaxsim.model.caching import cached_per_model
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network

ROUNDING = 8 * float(np.finfo(np.float64).eps)  # of a derivative, as a share of its terms
_SLOWEST = 1e9  # the longest time scale that is looked for among rates that rounding hides
_RUNG = 1000


class Fluxes(NamedTuple):
    """A network's rate laws, and for each the pairs of a state and its gain."""

    laws: tuple[Expression, ...]
    gains: tuple[tuple[tuple[str, float], ...], ...]

    def terms(self, frozen: Frozen, state: jax.Array) -> jax.Array:
        """What each law adds to each derivative, as `(states, laws)`."""
        states, inputs = frozen.problem.states, frozen.inputs
        gains = np.zeros((states.size, len(self.laws)))
        for column, pairs in enumerate(self.gains):
            for name, gain in pairs:
                gains[states.span(name), column] = gain
        values, time = {**inputs.params, **states.split(state)}, inputs.t0 + FOREVER
        found = [evaluate(law, values, time, jnp, state.dtype, None, False) for law in self.laws]
        return jnp.nan_to_num(jnp.stack(found), posinf=0, neginf=0)[None] * gains


@cached_per_model
def fluxes_of(model: Network) -> Fluxes | None:
    """None unless it has reactions, and their laws are formulas of the present state."""
    terms = terms_of(model._definition)
    laws = tuple(law for law, _ in terms if isinstance(law, Expression))
    if not laws or any(law.operators & {"delay", "function"} for law in laws):
        return None
    return Fluxes(laws, tuple(tuple(gains.items()) for _, gains in terms))


def _implicit(jacobian: jax.Array, span: jax.Array | float) -> jax.Array:
    """I / h - J. The diagonal is raised by its rounding, or 1 could be lost beside h J."""
    return jnp.diag(1 / span + ROUNDING * jnp.abs(jnp.diagonal(jacobian))) - jacobian


def _response(jacobian: jax.Array, span: jax.Array | float) -> jax.Array:
    """h (I - h J)^-1."""
    return jnp.linalg.inv(_implicit(jacobian, span))


def time_of_drift(
    jacobian: jax.Array, rates: jax.Array, noise: jax.Array, negligible: jax.Array, time: jax.Array
) -> jax.Array:
    """About when a state that is still at `time` will be seen to move, or 0 if it never will."""

    def further(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        span = jnp.minimum(loop[0] * _RUNG, FOREVER)
        response = _response(jacobian, span)
        excess = jnp.abs(response @ rates) / (negligible + jnp.abs(response) @ noise)
        return span, jnp.where(excess > 1, excess, 0).max()

    last = jnp.where(jnp.all(jnp.abs(rates) <= noise), 0, FOREVER)
    # Under vmap this also runs for a member that failed at the time 0, which no factor would raise.
    first = jnp.where(time > 0, time, FOREVER), jnp.zeros_like(time)
    span, excess = lax.while_loop(lambda x: (x[0] < last) & (x[1] == 0), further, first)
    return jnp.where(excess > 0, jnp.maximum(4 * time, span / excess), 0)


def time_for_hidden_terms(
    jacobian: jax.Array,
    rates: jax.Array,
    terms: jax.Array | None,
    noise: jax.Array,
    state: jax.Array,
    negligible: jax.Array,
) -> jax.Array:
    """How long to go on if a term that matters is as small as the rounding of the others, or 0.

    A slow leak from a fast equilibrium then looks like a conserved total, and only the solution
    itself can tell them apart. Where the `terms` are not known, it takes a leak of over half a
    unit in the last place, since `(a + b) * y` makes one of less, which would drain a true total.
    """
    response = _response(jacobian, _SLOWEST)
    error = jnp.abs(response) @ noise
    if terms is None:
        hidden = jnp.abs(response @ rates) > error / 16 + 1e-2 * jnp.abs(state) + negligible
    else:
        faint = jnp.abs(terms).max(0, keepdims=True) < 2 * noise.sum()
        effects = jnp.abs(response @ (terms * faint))
        matters = effects > (1e-4 * jnp.abs(state) + negligible)[:, None]
        hidden = matters & (effects < 2 * error[:, None])
    return jnp.where(hidden.any(), 10 * _SLOWEST, 0)


def time_to_relax(jacobian: jax.Array, scales: jax.Array) -> jax.Array:
    """How long a change of the state by its `scales` takes to fade, as far as it ever does."""
    spans = 10.0 ** np.arange(-9, np.log10(FOREVER) + 1)
    change = scales * np.random.default_rng(0).uniform(0.5, 1.5, len(scales))
    rates = jacobian @ change

    def moved(span: jax.Array) -> tuple[jax.Array, jax.Array]:
        matrix = _implicit(jacobian, span)
        found = jnp.linalg.solve(matrix, rates)
        # The residual shows the elimination's own error, which in a stiff network is the larger.
        noise = 8 * ROUNDING * jnp.abs(jacobian) @ (change + jnp.abs(found))
        noise += 2 * jnp.abs(matrix @ found - rates)
        return found, jnp.abs(_response(jacobian, span)) @ noise

    found, errors = lax.map(moved, spans)
    allowed = 0.03 * (scales[None] + jnp.abs(found[1:])) + errors[1:] + errors[:-1]
    return 10 * jnp.where((jnp.abs(jnp.diff(found, axis=0)) > allowed).any(1), spans[1:], 0).max()
