"""The direct method with the score of its path: the derivative of the path's log-likelihood.

By a constant c of the propensities, the score up to the time t is

    S(t) = sum over the firings of (da_j/dc) / a_j  -  integral up to t of da0/dc

(Glynn 1990, Commun. ACM 33, 75; Plyasunov and Arkin 2007, J. Comput. Phys. 221, 724). Each score
is one of the run's variables, so the loop records it like any other, and it takes no memory for
each event. The path is that of the plain step.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.hints import Stage, inline
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.draws import Keyed
from jaxsim.model.caching import cached_per_model
from jaxsim.model.definition import Definition
from jaxsim.model.evaluation import OPERATIONS, evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array, shape_of
from jaxsim.network.planning import Planner
from jaxsim.network.program import Numbers, Program
from jaxsim.network.propensities import GUARDS
from jaxsim.ssa.blocks import repeating
from jaxsim.ssa.selection import Uniforms
from jaxsim.ssa.state import AT_HORIZON, Entry, Evaluator, ReplicateState, has_stopped
from jaxsim.ssa.step import step

# How far past the clock the integrals have been taken. An output does not move the clock.
_AHEAD = "scored ahead"
_QUADRATURE = 2**28 - 1  # a branch of a step's draws that no event takes


def score_names(constant: str, shape: tuple[int, ...]) -> list[str]:
    """The variables that hold the scores by a constant's elements."""
    return [f"score {constant} {index}" for index in range(math.prod(shape))]


@cached_per_model
def with_scores(
    definition: Definition, names: frozenset[str]
) -> tuple[Definition, Mapping[str, Expression]]:
    """The definition with variables for scores, and the formula of each constant that has one.

    Those are the constants of the propensities that read any of `names`.
    """
    # Events are planned after the laws, so they do not change what a law's constants are called.
    plan = Planner(dataclasses.replace(definition, triggers=())).plan("float32")
    read = set(plan.program.parameters).union(*(x.propensity.names for x in plan.program.laws))
    constants = {
        key: each.formula
        for key, each in plan.constants.items()
        if key in read and each.formula.names & names
    }
    added = [_AHEAD]
    for key in constants:
        added += score_names(key, shape_of(definition.start.get(key, 0)))
    start = {**definition.start, **dict.fromkeys(added, np.zeros(()))}
    variables = (*definition.variables, *added)
    return dataclasses.replace(definition, variables=variables, start=start), constants


class _Differentiable(Evaluator):
    """Without the guards against rounding, which have no slope where they act."""

    def __call__(self, formula: Expression) -> jax.Array:
        dtype = self.program.dtype
        return evaluate(
            formula, self.values, self.time, jnp, dtype, self._special, dtype == "float64"
        )

    def _special(self, node: Expression) -> Array:
        if node.operator in GUARDS:
            plain = OPERATIONS[node.operator.removeprefix("guarded ")]
            return plain(jnp, *map(self, node.operands))
        return super()._special(node)


def _slopes(
    program: Program, numbers: Numbers, state: ReplicateState, law: Expression
) -> Iterator[tuple[str, jax.Array]]:
    """Each score that a propensity has a part in, with the propensity's derivative."""

    def value(changed: Mapping[str, Array]) -> jax.Array:
        given = numbers._replace(constants={**numbers.constants, **changed})
        return _Differentiable(program, given, state)(law)

    def scored(keys: Collection[str]) -> dict[str, Array]:
        found = (key for key in sorted(keys) if score_names(key, ())[0] in program.variables)
        return {key: numbers.constants[key] for key in found}

    if "function" in law.operators:
        for key, slope in jax.grad(value)(scored(program.parameters)).items():
            yield from zip(score_names(key, slope.shape), slope.ravel(), strict=True)
    # Forward, so that the NaN of a branch which is not taken stays there.
    for key, constant in scored(law.names).items():
        slope = jax.jvp(value, ({key: constant},), ({key: jnp.ones_like(constant)},))[1]
        yield score_names(key, ())[0], slope


def scoring_step(
    program: Program,
    numbers: Numbers,
    horizon: Clock,
    state: ReplicateState,
    fronts: Sequence[Entry],
    uniforms: Uniforms,
    stage: Stage = inline,
) -> ReplicateState:
    """Take a step, and add its part to each score.

    A score becomes NaN if a propensity is zero and its derivative is not. That reaction is on no
    path, so no weighting of the paths can show what it would do.
    """
    after = step(program, numbers, horizon, state, fronts, uniforms, stage)
    variables = dict(zip(program.variables, after.variables, strict=True))
    moved, ahead = clock.between(state.clock, after.clock), variables[_AHEAD]
    waits = after.action == AT_HORIZON
    if program.stop is not None:
        waits &= ~has_stopped(program, state)
    reached = jnp.maximum(jnp.where(waits, clock.between(state.clock, horizon), moved), ahead)
    span, variables[_AHEAD] = reached - ahead, reached - moved

    firing = during = state
    if program.timed:
        # The integrand at a uniform time, by the span, has the integral as its mean.
        assert isinstance(uniforms.draws, Keyed)
        share = uniforms.draws.branch(_QUADRATURE).uniforms(0, 0, np.dtype(program.dtype), stage)
        during = state._replace(clock=clock.after(state.clock, ahead + share[0] * span))
        firing = state._replace(clock=after.clock)
    fired = [after.action == index for index in range(len(program.laws))]
    at_firing = Evaluator(program, numbers, firing).propensities()
    inverse = 1 / functools.reduce(
        lambda other, each: jnp.where(each[0], each[1], other),
        zip(fired, at_firing, strict=True),
        jnp.ones_like(span),
    )
    meanwhile = Evaluator(program, numbers, during).propensities()
    for law, fires, propensity in zip(program.laws, fired, meanwhile, strict=True):
        slopes = dict(_slopes(program, numbers, during, law.propensity))
        last = dict(_slopes(program, numbers, firing, law.propensity)) if law.timed else slopes
        exposure = jnp.where(propensity > 0, span, jnp.nan)
        for name, slope in slopes.items():
            expected = jnp.where((span > 0) & (slope != 0), slope * exposure, 0)
            variables[name] += jnp.where(fires, last[name] * inverse, 0) - expected
    return after._replace(variables=tuple(variables.values()))


SCORING = repeating(scoring_step)
