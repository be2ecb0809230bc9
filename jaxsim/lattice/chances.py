"""Which of some competing rules a uniform chooses, and which direction another does."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.lattice.program import SUM_ROUNDING
from jaxsim.lattice.rules import Rule, label, probability
from jaxsim.lattice.world import Context, Site
from jaxsim.model.errors import ModelError


class Choice(NamedTuple):
    fires: list[jax.Array]  # for each rule
    threshold: jax.Array  # the upper one of the rule that fires, or else of the last
    valid: jax.Array


def number(context: Context, given: Any, rule: Rule, views: Sequence[Site]) -> jax.Array:
    value = context.value(given, label(rule), *views)
    if value.ndim:
        raise ModelError(
            f"a function of {label(rule)} returns the shape {value.shape}, not one number"
        )
    return value


def choose_rule(
    context: Context,
    rules: Sequence[Rule],
    applies: Sequence[Any],
    views: Sequence[Sequence[Site]],
    duration: float,
    uniform: jax.Array,
) -> Choice:
    """Probabilities lie end to end on (0, 1). Rates share the chance that any of them fires."""
    zero = jnp.zeros_like(uniform)
    sizes = [
        jnp.where(
            can, number(context, rule.prob if rule.rate is None else rule.rate, rule, seen), 0
        )
        for rule, can, seen in zip(rules, applies, views, strict=True)
    ]
    valid = functools.reduce(operator.and_, [(size >= 0) & (size < np.inf) for size in sizes])
    hazards = [size for size, rule in zip(sizes, rules, strict=True) if rule.rate is not None]
    if hazards:
        total = sum(hazards, zero)
        share = probability(total, jnp.asarray(duration, zero.dtype)) / jnp.where(
            total > 0, total, 1
        )
        sizes = [
            size if r.rate is None else size * share for size, r in zip(sizes, rules, strict=True)
        ]
    fires, lower, threshold = [], zero, zero
    for size in sizes:
        upper = lower + jnp.abs(size)  # `abs` stops a fused multiply-add, which rounds otherwise
        fires.append((lower <= uniform) & (uniform < upper))
        threshold = jnp.where(lower <= uniform, upper, threshold)
        lower = upper
    return Choice(fires, threshold, valid & (lower <= 1 + SUM_ROUNDING))


def choose_direction(weights: jax.Array, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The direction, and whether any had weight."""
    order = np.arange(len(weights), dtype=np.int32)
    sums = jnp.where(order[:, None] >= order[None, :], weights[None, :], 0).sum(1)
    open_ = (weights > 0) & (sums > uniform * sums[-1])
    last = jnp.where(weights > 0, order, 0).max()
    return jnp.where(open_, order, last).min(), sums[-1] > 0


def any_direction(count: int, uniform: jax.Array) -> jax.Array:
    return jnp.minimum((uniform * count).astype(jnp.int32), count - 1)
