"""Gillespie's direct method: one step of one replicate, as a pure function of its uniforms.

In the state x, reaction j has the propensity a_j(x), and a0 is their sum. Given two uniforms u1 and
u2, the next reaction comes after

    wait = -ln(u1) / a0

and is the first j for which

    a_1 + ... + a_j >= u2 a0.

It changes the state by its stoichiometry, to x + v_j (Gillespie 1977, J. Phys. Chem. 81, 2340). A
delayed completion or an event that is due sooner goes first, and the wait is then drawn again
(Barrio et al. 2006, PLoS Comput. Biol. 2, e117).

Ensembles `vmap` this function, a GPU thread runs its translation, and `Stepper` and `trace` call
it.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.backend.hints import Stage, inline
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.draws import Draws
from jaxsim.network.program import Change, Numbers, Program
from jaxsim.ssa import delays, events, thinning
from jaxsim.ssa.failures import state_is_sound, within_limits
from jaxsim.ssa.initiation import initiate
from jaxsim.ssa.selection import Uniforms, largest_total, select, unfused
from jaxsim.ssa.state import (
    AT_HORIZON,
    EVENTS,
    FAILED,
    NOTHING,
    PAUSED,
    Entry,
    Evaluator,
    ReplicateState,
    StoppingTime,
    has_stopped,
)


def step(
    program: Program,
    numbers: Numbers,
    horizon: Clock,
    state: ReplicateState,
    fronts: Sequence[Entry],
    uniforms: Uniforms,
    stage: Stage = inline,
) -> ReplicateState:
    """Take one step of the direct method, or whatever `Interruptions` finds to come first.

    Args:
        program: The network's structure.
        numbers: This replicate's rates, delays and limits.
        horizon: The next output time. If the next reaction lies past it, the replicate halts with
            its uniforms unspent, and makes the same proposal when it resumes. So the path depends
            on neither the outputs nor the length of a block.
        fronts: The first pending completion of each queue.
        stage: Groups arithmetic for the compiler, and changes no result.
    """
    total = stage(lambda: Evaluator(program, numbers, state).total())
    rate = stage(lambda: thinning.total_bound(program, numbers, state)) if program.timed else total
    wait = -jnp.log(uniforms.time) / rate
    others = Interruptions(
        program, numbers, horizon, state, fronts, wait, rate, uniforms.draws, stage
    )

    def decide() -> jax.Array:
        propensities = Evaluator(program, numbers, others.at_proposal).propensities()
        reaction = select(map(unfused, propensities), rate, uniforms)
        action = jnp.where(reaction < len(program.laws), reaction, NOTHING)
        action = jnp.where(wait <= clock.between(state.clock, horizon), action, AT_HORIZON)
        return others.overrule(action, total)

    action = stage(decide)
    return carry_out(
        program, numbers, others.advance(action), action, fronts, uniforms.draws, stage
    )


class Interruptions:
    """All that can come before the proposed reaction. A network has code only for what it uses.

    Waiting times have no memory, so a proposal that is overtaken is dropped and drawn afresh.

    | What comes first | Where it is defined |
    |---|---|
    | A delayed reaction completes (Barrio et al. 2006) | `delays` |
    | An event or a dose fires, or the time of a trigger is reached | `events` |
    | The bound on a time-dependent rate runs out (Lewis and Shedler 1979) | `thinning` |
    | The replicate fails | `failures` |
    """

    def __init__(
        self,
        program: Program,
        numbers: Numbers,
        horizon: Clock,
        state: ReplicateState,
        fronts: Sequence[Entry],
        wait: jax.Array,
        rate: jax.Array,
        draws: Draws | None,
        stage: Stage,
        other_stops: Sequence[StoppingTime] = (),
    ) -> None:
        self.program, self.numbers, self.horizon, self.state = program, numbers, horizon, state
        self.rate, self.lapse, self.at_proposal = rate, wait, state
        read, self.stops = Evaluator(program, numbers, state), list[StoppingTime]()
        if program.completions:
            self.stops.append(delays.next_completion(program, fronts))
            self.completing = delays.is_due(state.clock, self.stops[0].time)
        if program.deadlines:
            self.stops.append(StoppingTime(stage(lambda: events.next_deadline(read)), NOTHING))
        self.stops += other_stops
        if program.timed:
            self.stops.append(StoppingTime(thinning.window_end(state), NOTHING))
        if self.stops:
            self.stop = delays.earliest(self.stops)
            self.interrupted = clock.between(state.clock, self.stop.time) <= wait
        if program.events:
            allowed = (state.action > AT_HORIZON) & state_is_sound(program, state)
            self.triggered, self.after_events = events.fire(
                read, self._unless_completing(allowed), draws, stage
            )
        if program.timed:
            limit = delays.earliest([self.stop, StoppingTime(horizon, NOTHING)]).time
            self.lapse, self.faulty = thinning.probe(program, numbers, state, wait, rate, limit)
            self.at_proposal = state._replace(clock=clock.after(state.clock, self.lapse))
            self.interrupted = self.interrupted & ~self.faulty

    def overrule(self, action: jax.Array, total: jax.Array) -> jax.Array:
        """The action that is taken in place of the proposed one. Each line outranks those above."""
        program, numbers, state = self.program, self.numbers, self.state
        if self.stops:
            in_reach = clock.between(self.stop.time, self.horizon) >= 0
            instead = jnp.where(in_reach, self.stop.action, AT_HORIZON)
            action = jnp.where(self.interrupted, instead, action)
        if program.timed:
            action = jnp.where(self.faulty, NOTHING, action)
            action = jnp.where(thinning.cannot_bound(numbers, state, self.rate), FAILED, action)
        action = jnp.where(total < largest_total(program.dtype), action, FAILED)
        if program.events:
            action = jnp.where(self.triggered, EVENTS, action)
        action = jnp.where(state_is_sound(program, state), action, FAILED)
        if program.completions:
            # Completions at one time are a batch: nothing looks at the state between them.
            action = jnp.where(self.completing, self.stops[0].action, action)
        if program.stop is not None:
            ended = has_stopped(program, state) & state_is_sound(program, state)
            action = jnp.where(ended, AT_HORIZON, action)
        action = jnp.where(within_limits(program, numbers, state), action, FAILED)
        if state.queues:
            action = jnp.where(delays.must_pause(state), PAUSED, action)
        return jnp.where(state.action <= AT_HORIZON, state.action, action)

    def advance(self, action: jax.Array) -> ReplicateState:
        """The state at the time of `action`, with any events done."""
        program, state = self.program, self.state
        # Of the steps that change nothing, only a thinned proposal lets time pass.
        waited = (action >= 0) | (action == NOTHING) if program.timed else action >= 0
        now = choose(waited, clock.after(state.clock, self.lapse), state.clock)
        if self.stops:
            now = choose(self.interrupted & (action >= NOTHING), self.stop.time, now)
        if program.completions:
            now = choose(self.completing, state.clock, now)
        if program.events:
            state = choose(self._unless_completing(action > AT_HORIZON), self.after_events, state)
        if program.timed:
            expired = self.interrupted & (clock.between(self.stop.time, self.stops[-1].time) <= 0)
            state = thinning.adapt(
                self.numbers, state, action == NOTHING, self.interrupted, expired
            )
        return state._replace(clock=now)

    def _unless_completing(self, condition: jax.Array) -> jax.Array:
        return condition & ~self.completing if self.program.completions else condition


def carry_out(
    program: Program,
    numbers: Numbers,
    state: ReplicateState,
    action: jax.Array,
    fronts: Sequence[Entry],
    draws: Draws | None,
    stage: Stage = inline,
) -> ReplicateState:
    """Add the stoichiometry of a reaction or a completion to the counts, and count the step."""
    counts, drawn = list(state.counts), initiate(program, numbers, state, action, draws, stage)

    def add(happened: jax.Array, change: Change, times: jax.Array | int = 1) -> None:
        for count, gain in change:
            gained = counts[count] + np.int32(gain) * times
            counts[count] = jnp.where(happened, gained, counts[count])

    for index, gains in _gains_by_count(program).items():
        counts[index] = _changed(counts[index], gains, action)
    for index, law in enumerate(program.laws):
        if law.repeated:
            add(action == index, law.repeated, drawn.size - 1)
    for index, completion in enumerate(() if program.tree else program.completions):
        at_once = (action == completion.law) & (drawn.delays[completion.queue].high == 0)
        happened = at_once | (action == len(program.laws) + index)
        add(happened, completion.change)
        if completion.repeated:
            waiting = fronts[completion.queue].size
            assert waiting is not None
            size = jnp.where(at_once, drawn.size, waiting)
            add(happened, completion.repeated, size - 1)
    moved = action > AT_HORIZON
    if state.queues:
        state = delays.update_queues(program, state, action, drawn.delays, drawn.size)
    return state._replace(
        fault=drawn.fault,
        counts=tuple(counts),
        steps=state.steps + moved,
        reactions=state.reactions + (action >= 0),
        action=action,
        last_reaction=jnp.where(moved, action, state.last_reaction),
    )


def _gains_by_count(program: Program) -> dict[int, dict[int, int]]:
    """The stoichiometry: for each count, what it gains from each reaction."""
    gains: dict[int, dict[int, int]] = defaultdict(Counter)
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
        if len(reactions) == 1:  # A comparison is then cheaper.
            count = jnp.where(action == reactions[0], count + np.int32(gains[reactions[0]]), count)
            continue
        bits = sum(gains[r] % 2**width << 32 - width * (r % fields + 1) for r in reactions)
        top = lax.shift_left(np.uint32(bits).view(np.int32), (action - word * fields) * width)
        count = count + lax.shift_right_arithmetic(top, np.int32(32 - width))
    return count
