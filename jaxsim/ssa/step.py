"""Gillespie's direct method: one step of one replicate, as a pure function of its uniforms."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.backend.hints import Stage, inline
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.network.program import Numbers, Program
from jaxsim.ssa import delays, events, thinning
from jaxsim.ssa.failures import state_is_sound, within_limits
from jaxsim.ssa.selection import Uniforms, largest_total, select, unfused
from jaxsim.ssa.state import AT_HORIZON, EVENTS, FAILED, NOTHING, PAUSED, Entry, Reader, State, Stop


def step(
    program: Program,
    numbers: Numbers,
    horizon: Clock,
    state: State,
    fronts: Sequence[Entry],
    uniforms: Uniforms,
    stage: Stage = inline,
) -> State:
    """Do the next thing that happens: complete, fire events, reach a deadline, or react.

    If that lies past `horizon`, the replicate halts with its uniforms unspent and makes the same
    proposal when it resumes. So the path depends on neither the outputs nor the block length.
    `fronts` has the first entry of each queue. `stage` only groups arithmetic for the compiler.
    """
    read = Reader(program, numbers, state)
    rate = total = stage(lambda: Reader(program, numbers, state).total())
    stops = []
    if program.completions:
        stops.append(completion := delays.next_completion(program, fronts))
        completing = delays.is_due(state.clock, completion.moment)
    if program.deadlines:
        stops.append(Stop(events.next_deadline(read), NOTHING))
    if program.timed:
        rate = stage(lambda: thinning.total_bound(program, numbers, state))
        stops.append(Stop(thinning.window_end(state), NOTHING))
    wait = -jnp.log(uniforms.time) / rate
    lapse = wait
    if stops:
        stop = delays.earliest(stops)
        interrupted = clock.between(state.clock, stop.moment) <= wait
    if program.events:
        allowed = (state.action > AT_HORIZON) & state_is_sound(program, state)
        triggered, after_events = events.fire(
            read, allowed & ~completing if program.completions else allowed
        )
    seen = state
    if program.timed:
        limit = delays.earliest([stop, Stop(horizon, NOTHING)]).moment
        lapse, faulty = thinning.probe(program, numbers, state, wait, rate, limit)
        seen = state._replace(clock=clock.after(state.clock, lapse))
        interrupted = interrupted & ~faulty

    def decide() -> jax.Array:
        sizes = map(unfused, Reader(program, numbers, seen).propensities())
        channel = select(sizes, rate, uniforms)
        action = jnp.where(channel < len(program.laws), channel, NOTHING)
        action = jnp.where(wait <= clock.between(state.clock, horizon), action, AT_HORIZON)
        if stops:
            in_reach = clock.between(stop.moment, horizon) >= 0
            action = jnp.where(interrupted, jnp.where(in_reach, stop.action, AT_HORIZON), action)
        if program.timed:
            action = jnp.where(faulty, NOTHING, action)
            action = jnp.where(thinning.cannot_bound(numbers, state, rate), FAILED, action)
        action = jnp.where(total < largest_total(program.dtype), action, FAILED)
        if program.events:
            action = jnp.where(triggered, EVENTS, action)
        action = jnp.where(state_is_sound(program, state), action, FAILED)
        if program.completions:
            # Completions at one time are a batch: nothing looks at the state between them.
            action = jnp.where(completing, completion.action, action)
        action = jnp.where(within_limits(program, numbers, state), action, FAILED)
        if program.completions:
            action = jnp.where(delays.must_pause(state), PAUSED, action)
        return jnp.where(state.action <= AT_HORIZON, state.action, action)

    action = stage(decide)
    # Of the steps that change nothing, only a thinned proposal lets time pass.
    waited = (action >= 0) | (action == NOTHING) if program.timed else action >= 0
    now = choose(waited, clock.after(state.clock, lapse), state.clock)
    if stops:
        now = choose(interrupted & (action >= NOTHING), stop.moment, now)
    if program.completions:
        now = choose(completing, state.clock, now)
    if program.events:
        looked = (action > AT_HORIZON) & ~completing if program.completions else action > AT_HORIZON
        state = choose(looked, after_events, state)
    if program.timed:
        expired = interrupted & (clock.between(stop.moment, stops[-1].moment) <= 0)
        state = thinning.adapt(numbers, state, action == NOTHING, interrupted, expired)
    return carry_out(program, numbers, state._replace(clock=now), action)


def carry_out(program: Program, numbers: Numbers, state: State, action: jax.Array) -> State:
    """Apply a reaction or a completion, at the time that the clock shows."""
    counts = list(state.counts)
    for index, gains in _gains_by_count(program).items():
        counts[index] = _changed(counts[index], gains, action)
    for index, completion in enumerate(program.completions):
        at_once = (action == completion.law) & (numbers.delays[completion.queue].high == 0)
        happened = at_once | (action == len(program.laws) + index)
        for count, gain in completion.change:
            counts[count] = jnp.where(happened, counts[count] + np.int32(gain), counts[count])
    moved = action > AT_HORIZON
    return delays.update_queues(program, numbers, state, action)._replace(
        counts=tuple(counts),
        steps=state.steps + moved,
        reactions=state.reactions + (action >= 0),
        action=action,
        last_reaction=jnp.where(moved, action, state.last_reaction),
    )


def _gains_by_count(program: Program) -> dict[int, dict[int, int]]:
    """The stoichiometry: for each count, what it gains from each reaction."""
    gains: dict[int, Any] = defaultdict(Counter)
    for reaction, law in enumerate(program.laws):
        for index, gain in law.change:
            gains[index][reaction] += gain
    return gains


def _changed(count: jax.Array, gains: dict[int, int], action: jax.Array) -> jax.Array:
    """`count + gains.get(action, 0)`, with no table in memory, which would not vectorise.

    The gains of neighbouring reactions are packed as signed fields of a word. A shift brings one to
    the top, and a shift past the end gives zero.
    """
    width = max((gain if gain >= 0 else ~gain).bit_length() for gain in gains.values()) + 1
    fields = max(32 // width, 1)
    for word, group in itertools.groupby(gains, lambda reaction: reaction // fields):
        reactions = list(group)
        if len(reactions) < 3:  # Comparisons are then cheaper.
            for reaction in reactions:
                count = jnp.where(action == reaction, count + np.int32(gains[reaction]), count)
            continue
        bits = sum(gains[r] % 2**width << 32 - width * (r % fields + 1) for r in reactions)
        top = lax.shift_left(np.uint32(bits).view(np.int32), (action - word * fields) * width)
        count = count + lax.shift_right_arithmetic(top, np.int32(32 - width))
    return count
