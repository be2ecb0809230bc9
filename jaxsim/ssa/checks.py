"""Cheap tests that halt a replicate, and the fuller diagnosis made once it has halted."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.backend.control import choose
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.status import Status
from jaxsim.ssa import declared, thinning
from jaxsim.ssa.events import WHOLE_IN_SINGLE
from jaxsim.ssa.program import Numbers, Program
from jaxsim.ssa.state import EVENTS, FAILED, Reader, State


class Ending(NamedTuple):
    """How a replicate ended. An index is -1 where it does not apply."""

    status: jax.Array
    reaction: jax.Array
    event: jax.Array
    species: jax.Array
    propensity: jax.Array
    clock: Clock
    reactions: jax.Array
    recorded: jax.Array


def _fragile(program: Program) -> tuple[int, ...]:
    return program.fragile if program.dtype == "float32" else ()


def _room(program: Program, numbers: Numbers, state: State) -> list[jax.Array]:
    """One of these is negative if too many completions are pending."""
    room = [numbers.capacity - count for count in state.counts[len(program.species) :]]
    shared = (queue for queue, held in zip(state.queues, program.queues, strict=True) if held[1:])
    return room + [numbers.slots - (queue.tail - queue.head) for queue in shared]


def within_limits(program: Program, numbers: Numbers, state: State) -> jax.Array:
    room = _room(program, numbers, state)
    return functools.reduce(operator.or_, room, numbers.step_limit - state.steps) >= 0


def state_is_sound(program: Program, state: State) -> jax.Array:
    # A count that passes 2^31 wraps, so the sign bits show overflow too.
    sound = functools.reduce(operator.or_, state.counts, jnp.int32(0)) >= 0
    for species in _fragile(program):
        sound = sound & (state.counts[species] < WHOLE_IN_SINGLE)
    if state.watch is not None:
        sound = sound & (state.watch.status == 0)
    return sound


def _first_largest(values: jax.Array) -> jax.Array:
    # `argmax` cannot be lowered in double precision under a caller's single-precision `jit`.
    index = jnp.arange(len(values), dtype=jnp.int32)
    return jnp.where(values == values.max(), index, len(values) - 1).min()


def success(state: State, recorded: jax.Array) -> Ending:
    none, zero = jnp.int32(-1), jnp.zeros_like(state.clock.high)
    return Ending(jnp.int32(0), none, none, none, zero, state.clock, state.reactions, recorded)


def diagnose(program: Program, numbers: Numbers, state: State, recorded: jax.Array) -> Ending:
    """Say why a replicate halted. Of several faults, the last one listed here is reported."""
    ending = fine = success(state, recorded)

    def report(condition: Any, status: Any, **details: Any) -> Ending:
        indexes: dict[str, Any] = {
            field: jnp.asarray(value, getattr(fine, field).dtype)
            for field, value in details.items()
        }
        return choose(condition, fine._replace(status=jnp.int32(status), **indexes), ending)

    if program.laws:
        by_reaction = functools.partial(declared.by_reaction, program, numbers, state)
        propensities = declared.propensities(program, numbers, state)
        signs = by_reaction(
            lambda given: [Reader(program, given, state)(law.sign) for law in program.laws]
        )
        propensities = jnp.where((signs < 0) & (propensities == 0), signs, propensities)
        if program.timed:
            bounds = by_reaction(lambda given: thinning.upper_bounds(program, given, state))
            propensities = jnp.where((propensities >= 0).all(), bounds, propensities)
        worst = _first_largest(jnp.where(propensities >= 0, propensities, jnp.inf))
        ending = report(True, Status.BAD_PROPENSITY, reaction=worst, propensity=propensities[worst])
    ending = report(state.steps > numbers.step_limit, Status.EVENT_LIMIT)
    for fragile in _fragile(program):
        too_large = state.counts[fragile] >= WHOLE_IN_SINGLE
        species = declared.species(program, fragile)
        ending = report(too_large, Status.NEEDS_DOUBLE_PRECISION, species=species)
    reaction = jnp.maximum(declared.action(program, numbers, state, state.last_reaction), -1)
    if state.counts or state.stock:
        counts = declared.counts(program, state)
        lowest, species = counts.min(), _first_largest(~counts)
        status = jnp.where(
            lowest < -(2**30), Status.COUNT_OVERFLOW.value, Status.NEGATIVE_COUNT.value
        )
        ending = report(lowest < 0, status, species=species, reaction=reaction)
    if program.completions:
        pending = counts[-len(program.completions) :]
        ending = report((pending < 0).any(), Status.NOTHING_TO_CANCEL, reaction=reaction)
        full = jnp.stack(_room(program, numbers, state)).min() < 0
        ending = report(full, Status.BUFFER_FULL, reaction=reaction)
    if (watch := state.watch) is not None:
        event = jnp.where(state.last_reaction == EVENTS, watch.last_event, -1)
        species = declared.species(program, watch.subject)
        ending = report(watch.status != 0, watch.status, event=event, species=species)
    ending = report(numbers.step_limit < 0, Status.BAD_ARGUMENT)
    return choose(state.action == FAILED, ending, fine)
