"""Gillespie's direct method: one step of one replicate, as a pure function of its uniforms."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.kernels import Stage, choose, inline
from jaxsim.ssa import events
from jaxsim.ssa.checks import largest_total, state_is_sound
from jaxsim.ssa.program import Numbers, Program
from jaxsim.ssa.selection import Uniforms, select, unfused
from jaxsim.ssa.state import AT_HORIZON, EVENTS, FAILED, NOTHING, Reader, State


def step(
    program: Program,
    numbers: Numbers,
    horizon: Clock,
    state: State,
    uniforms: Uniforms,
    stage: Stage = inline,
) -> State:
    """Do the next thing that happens: fire events, reach a deadline, or react.

    If that lies past `horizon`, the replicate halts with its uniforms unspent and makes the same
    proposal when it resumes. So the path depends on neither the outputs nor the block length.
    `stage` only groups the arithmetic for the compiler.
    """
    read = Reader(program, numbers, state)
    total = stage(lambda: total_propensity(Reader(program, numbers, state)))
    wait = -jnp.log(uniforms.time) / total
    if program.deadlines:
        deadline = events.next_deadline(read)
        interrupted = clock.between(state.clock, deadline) <= wait
    if program.events:
        triggered, after_events = events.fire(read)

    def decide() -> jax.Array:
        sizes = map(unfused, Reader(program, numbers, state).propensities())
        channel = select(sizes, total, uniforms)
        action = jnp.where(channel < len(program.laws), channel, NOTHING)
        action = jnp.where(wait <= clock.between(state.clock, horizon), action, AT_HORIZON)
        if program.deadlines:
            in_reach = clock.between(deadline, horizon) >= 0
            action = jnp.where(interrupted, jnp.where(in_reach, NOTHING, AT_HORIZON), action)
        action = jnp.where(total < largest_total(program.dtype), action, FAILED)
        if program.events:
            action = jnp.where(triggered, EVENTS, action)
        action = jnp.where(state_is_sound(program, numbers, state), action, FAILED)
        return jnp.where(state.action <= AT_HORIZON, state.action, action)

    action = stage(decide)
    moved, reacted = action > AT_HORIZON, action >= 0
    now = choose(reacted, clock.after(state.clock, wait), state.clock)
    if program.deadlines:
        now = choose(interrupted & (action == NOTHING), deadline, now)
    if program.events:
        state = choose(moved, after_events, state)
    return state._replace(
        counts=_react(program, state.counts, action),
        clock=now,
        steps=state.steps + moved,
        reactions=state.reactions + reacted,
        action=action,
        last_reaction=jnp.where(moved, action, state.last_reaction),
    )


def total_propensity(read: Reader) -> jax.Array:
    """The sum of the propensities, or NaN if one is negative."""
    laws = read.program.laws
    if not laws:
        return jnp.zeros((), read.program.dtype)
    total = functools.reduce(operator.add, map(unfused, read.propensities()))
    negative = functools.reduce(operator.or_, [read(law.sign) < 0 for law in laws])
    return jnp.where(negative, jnp.nan, total)


def _react(
    program: Program, counts: tuple[jax.Array, ...], action: jax.Array
) -> tuple[jax.Array, ...]:
    """Stoichiometry as comparisons, since a table lookup does not vectorise."""
    updated = list(counts)
    for channel, law in enumerate(program.laws):
        for species, gain in law.change:
            count = updated[species]
            updated[species] = jnp.where(action == channel, count + np.int32(gain), count)
    return tuple(updated)
