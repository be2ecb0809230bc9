"""One leap of every lane, by the weak trapezoidal method (Anderson and Koyama 2012).

A leap of the length h from the state x is two halves, in which channel j fires

    K_j  ~ Poisson(a_j(x) h / 2),                    to give y = x + sum_j v_j K_j,
    K'_j ~ Poisson(max(2 a_j(y) - a_j(x), 0) h / 2), to give y + sum_j v_j K'_j.

The errors of the mean and of the variance both fall as h^2 (Multiscale Model. Simul. 10, 1493).
Critical reactions fire one at a time, as in the direct method, and the first of them ends the leap.
So do outputs, doses, events and completions.

`size` keeps the chance of a negative count below 1e-10 a leap. If that happens all the same, the
leap is dropped and exact steps are taken, which can move no probability by more than that chance.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.control import choose
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.draws import Draws, Keyed
from jaxsim.ensemble.keys import Words, single_uniform, threefry, words_once
from jaxsim.leap import batches, firings
from jaxsim.leap.channels import rows, total
from jaxsim.leap.size import ChannelRates, LeapChoice, choose_leap, most_firings
from jaxsim.model.arguments import LARGEST_COUNT
from jaxsim.model.expression import Expression
from jaxsim.network.program import Numbers
from jaxsim.ssa import forms
from jaxsim.ssa.blocks import uniforms_at
from jaxsim.ssa.selection import select, select_row
from jaxsim.ssa.state import AT_HORIZON, NOTHING, Entry, Leaping, ReplicateState, StoppingTime
from jaxsim.ssa.step import Interruptions, carry_out
from jaxsim.ssa.table_step import out_of_range

_EXACT_STEPS = 128  # after a leap is found not to pay
_A_REACTION = 0  # stands for the critical one until the leap is done and it can be chosen


def leap(
    rates: ChannelRates, keys: Words, horizon: Clock, state: ReplicateState, fronts: Sequence[Entry]
) -> ReplicateState:
    """Take one leap in every lane. Lanes are the last axis of every array here."""
    program, stage = rates.program, rates.stage
    if not program.laws or not program.species:
        return _with_exact_steps(state, jnp.ones_like(state.steps, bool))
    step = _Leap(rates, keys, state)
    action, moved = step.first_to_happen(horizon, fronts)
    length = jnp.where(step.choice.pays, clock.between(state.clock, moved.clock), 0)
    counts, fired, sound = step.counts_after(action, moved.clock, length)
    if state.table_counts is None:
        gains = zip(moved.counts, counts - step.counts, strict=True)
        moved = moved._replace(counts=tuple(new + gain for new, gain in gains))
        action, moved = step.with_batches(action, moved, fronts, fired, length)
        action = stage(lambda: jnp.where(step.reacts, step.critical_reaction(counts), action))
    else:
        action, moved = step.into_table(action, moved, counts)

    finish = functools.partial(carry_out, rates.stepped, stage=stage)
    each = jax.vmap(finish, (rates.axes, 0, 0, 0, 0))
    after = each(rates.numbers, moved, action, fronts, step.uniforms.draws)
    after = without_wrapping(after._replace(reactions=after.reactions + step.events(fired)))
    dropped = state._replace(steps=state.steps + 1, action=jnp.full_like(action, NOTHING))
    after = choose(sound, after, dropped)
    return _with_exact_steps(after, (after.action > AT_HORIZON) & ~(step.choice.pays & sound))


def without_wrapping(state: ReplicateState) -> ReplicateState:
    """Keep the number of reactions at the largest that it can hold, where it would wrap around."""
    return state._replace(reactions=jnp.where(state.reactions < 0, LARGEST_COUNT, state.reactions))


def _with_exact_steps(state: ReplicateState, wanted: jax.Array) -> ReplicateState:
    """The direct method knows nothing of batches, so it waits until none is left."""
    assert state.leaping is not None
    for each in state.leaping.batches:
        wanted &= (each.flowing == 0) & (each.span == 0) & (state.leaping.outstanding == 0)
    steps = jnp.where(wanted, _EXACT_STEPS, 0).astype(jnp.int32)
    return state._replace(leaping=state.leaping._replace(exact_steps=steps))


class _Leap:
    def __init__(self, rates: ChannelRates, keys: Words, state: ReplicateState) -> None:
        assert state.leaping is not None
        program, channels, stage = rates.program, rates.channels, rates.stage
        self.rates, self.program, self.stage, self.state = rates, program, stage, state
        self.keys, self.leaping = keys, state.leaping
        self.uniforms = uniforms_at(program, keys, state.steps, stage)
        own = state.table_counts
        self.counts = stage(lambda: own.counts.T[:-1] if own else jnp.stack(state.counts))
        self.amounts = self._amounts(self.counts)
        self.propensities = rates.propensities(state, self.amounts)

        completions = [program.completions[index] for index in program.batched]
        self.starts = [int(channels.row_of[each.law]) for each in completions]
        self.queues = [each.queue for each in completions]
        self.first_flow = len(channels.reaction_of) - len(completions)
        flows = [batches.flow_rate(each, state.clock) for each in self.leaping.batches]
        delays = [rates.numbers.delays[queue].high + 0 * state.clock.high for queue in self.queues]
        self.choice: LeapChoice = choose_leap(
            rates, state, self.amounts, self.propensities, flows, delays
        )
        self.leaps = self.choice.leaps[: len(program.laws)]
        # The streams 4n are a table's, which only exact steps descend.
        streams = 4 + 4 * np.arange(len(channels.reaction_of), dtype=np.uint32)[:, None]
        counter = state.steps.astype(jnp.uint32)[None], streams
        self.words = words_once(lambda: threefry((keys[0][None], keys[1][None]), counter), stage)

    def _amounts(self, counts: jax.Array) -> jax.Array:
        return self.stage(lambda: counts[: len(self.program.species)].astype(self.program.dtype))

    def _critical(self, propensities: jax.Array) -> jax.Array:
        return self.stage(lambda: jnp.where(self.leaps, 0, jnp.maximum(propensities, 0)))

    def _critical_wait(self) -> jax.Array:
        """Their total propensity is taken to move in a line, as the leap's drift would move it."""
        choice, stage = self.choice, self.stage
        ahead = stage(
            lambda: self.amounts + choice.drift * jnp.where(choice.pays, choice.length, 0)[None]
        )
        now = total(self._critical(self.propensities), stage)
        later = total(self._critical(self.rates.propensities(self.state, ahead)), stage)
        wait = -jnp.log(self.uniforms.time) / now
        square = 1 + 2 * (later / now - 1) * wait / choice.length
        sloping = jnp.where(square >= 0, 2 * wait / (1 + jnp.sqrt(square)), jnp.inf)
        return stage(lambda: jnp.where(choice.pays & (now > 0), sloping, wait))

    def _stops(self, horizon: Clock) -> list[StoppingTime]:
        """The ends of a leap that the direct method does not have."""
        now, choice, program = self.state.clock, self.choice, self.program
        never, nothing = clock.never(now), jnp.full_like(self.state.steps, NOTHING)
        end = clock.after(now, jnp.where(choice.pays, choice.length, 0))
        # A lane that is at the horizon halts there, since its leap ends past it.
        reaches = (clock.between(now, horizon) > 0) & (clock.between(horizon, end) > 0)
        stops = [StoppingTime(choose(choice.pays, choose(reaches, horizon, end), never), nothing)]
        self.closing: list[jax.Array] = []
        most = most_firings(program)
        for index, (each, row) in enumerate(zip(self.leaping.batches, self.starts, strict=True)):
            rate, tolerance = self.propensities[row], self.rates.tolerance
            closes = batches.must_close(each, now, self.leaps[row], rate, tolerance, most)
            # A step can add to one queue at most.
            self.closing.append(functools.reduce(lambda x, other: x & ~other, self.closing, closes))
            stops.append(
                StoppingTime(choose(closes, now, choose(each.span > 0, each.due, never)), nothing)
            )
            leaps, word = (
                choice.leaps[self.first_flow + index],
                self.words[0][self.first_flow + index],
            )
            flow_end = batches.next_stop(
                each, now, leaps, single_uniform(word).astype(program.dtype)
            )
            stops.append(
                StoppingTime(flow_end, jnp.where(leaps, nothing, self._flow_action(index)))
            )
        return stops

    def _flow_action(self, index: int) -> int:
        return len(self.program.laws) + len(self.program.completions) + index

    def first_to_happen(
        self, horizon: Clock, fronts: Sequence[Entry]
    ) -> tuple[jax.Array, ReplicateState]:
        """What ends the leap, and the state with its clock there and any events done."""
        program, stage, rates = self.rates.stepped, self.stage, self.rates
        numbers, axes, own = rates.numbers, rates.axes, self.state.table_counts
        if program.tree and numbers.table and own:
            faulty = out_of_range(program.tree, numbers.table, own.counts.T, stage)
            numbers = numbers._replace(step_limit=jnp.where(faulty, -1, numbers.step_limit))
            axes = axes._replace(step_limit=0)
        signed = stage(lambda: jnp.where(self.propensities < 0, jnp.nan, self.propensities))
        everything = total(signed, stage)

        def one(
            numbers: Numbers,
            horizon: Clock,
            state: ReplicateState,
            fronts: Sequence[Entry],
            wait: jax.Array,
            everything: jax.Array,
            draws: Draws | None,
            stops: Sequence[StoppingTime],
        ) -> tuple[jax.Array, ReplicateState]:
            others = Interruptions(
                program, numbers, horizon, state, fronts, wait, everything, draws, stage, stops
            )
            action = jnp.where(wait <= clock.between(state.clock, horizon), _A_REACTION, AT_HORIZON)
            checked = jnp.where(numbers.lowest_rate < 0, jnp.nan, everything)
            action = stage(lambda: others.overrule(action.astype(jnp.int32), checked))
            return action, others.advance(action)

        given = fronts, self._critical_wait(), everything, self.uniforms.draws, self._stops(horizon)
        each = jax.vmap(one, (axes, *[0] * (2 + len(given))))
        action, moved = stage(lambda: each(numbers, horizon, self.state, *given))
        self.reacts = action == _A_REACTION
        return action, moved

    def counts_after(
        self, action: jax.Array, end: Clock, length: jax.Array
    ) -> tuple[jax.Array, ...]:
        """The counts, each channel's firings, and whether no count was negative on the way."""
        channels, stage, leaps = self.rates.channels, self.stage, self.leaps & (length > 0)[None]

        def half(
            number: int, rate: jax.Array, counts: jax.Array, earlier: jax.Array
        ) -> tuple[jax.Array, jax.Array, jax.Array]:
            mean = stage(lambda: jnp.where(leaps, jnp.maximum(rate, 0) * (length / 2)[None], 0))
            new = stage(lambda: firings.poisson(self.words[number][: len(mean)], mean))
            others = *self._bursts(number, new), *self._flows(number, action, end, length, earlier)
            fired = self.rates.joined([new, *(each[None] for each in others)])
            gains = channels.stoichiometry.times(fired, stage)
            after = stage(lambda: counts + gains)
            # A count that has overflowed is far below zero, and fails the next step.
            short = stage(lambda: ((after < 0) & (after > -(2**30))).astype(jnp.int32))
            return after, fired, (total(short, stage) == 0) & ~jnp.isnan(total(mean, stage))

        none = jnp.zeros(self.choice.leaps.shape, jnp.int32)
        middle, first, sound = half(0, self.propensities, self.counts, none)
        rate = 2 * self.rates.propensities(self.state, self._amounts(middle)) - self.propensities
        counts, second, still = half(1, rate, middle, first)
        return counts, first + second, sound & still | (length == 0)

    def _bursts(self, half: int, fired: jax.Array) -> list[jax.Array]:
        """A sum of K geometric sizes is Poisson, about a mean that is gamma with the shape K."""
        channels, found = self.rates.channels, []
        read = functools.partial(self.rates.read, self.state)
        for index, (reaction, size) in enumerate(channels.bursts.items()):
            bursts = fired[channels.row_of[reaction]]
            shape = bursts.astype(self.program.dtype)
            if size.geometric:
                # Events number their own draws from 0, and have far fewer.
                draws = Keyed(self.keys, self.state.steps).branch(2**29 + 2 * index + half)
                gamma = jax.vmap(self._gamma)(draws, [shape, jnp.ones_like(shape)], bursts > 0)
                shape = jnp.where(bursts > 0, gamma, 0)
            word, mean = self.words[half][len(fired) + index], shape * read(size.mean)
            drawn = self.stage(functools.partial(firings.poisson, word, mean))
            found.append(
                jnp.where(bursts > 0, bursts * read(size.fixed).astype(jnp.int32) + drawn, 0)
            )
        return found

    def _gamma(self, draws: Keyed, arguments: list[jax.Array], wanted: jax.Array) -> jax.Array:
        return draws.draw(Expression("gamma", value=0), arguments, wanted=wanted, stage=self.stage)

    def _flows(
        self, half: int, action: jax.Array, end: Clock, length: jax.Array, fired: jax.Array
    ) -> list[jax.Array]:
        found = []
        for index, each in enumerate(self.leaping.batches):
            row, left = self.first_flow + index, batches.time_left(each, self.state.clock)
            chance = jnp.clip(length / 2 / (left - half * length / 2), 0, 1)
            chance = jnp.where((batches.time_left(each, end) == 0) & half, 1, chance)
            chance = jnp.where(self.choice.leaps[row] & (length > 0), chance, 0)
            given = self.words[half][row], each.flowing - fired[row], chance
            drawn = self.stage(functools.partial(firings.binomial, *given))
            found.append(drawn + half * (action == self._flow_action(index)))
        return found

    def with_batches(
        self,
        action: jax.Array,
        state: ReplicateState,
        fronts: Sequence[Entry],
        fired: jax.Array,
        length: jax.Array,
    ) -> tuple[jax.Array, ReplicateState]:
        """The state with its batches brought up to date, and what is left for `carry_out`."""
        program, queues, updated = self.program, list(state.queues), []
        outstanding, left = self.leaping.outstanding, action
        for index, each in enumerate(self.leaping.batches):
            row, home = self.starts[index], self.queues[index]
            before = state.queues[home]
            due = clock.add(self.state.clock, self.rates.numbers.delays[home])
            span = jnp.where(self.leaps[row], length, 0)
            each = batches.gathered(each, due, self.propensities[row], fired[row], span)
            each = each._replace(flowing=each.flowing - fired[self.first_flow + index])
            each, queue = batches.closed(each, before, self.closing[index] & (action == NOTHING))
            front = fronts[home]
            assert front.span is not None
            comes = (action == len(program.laws) + program.batched[index]) & (front.span > 0)
            each, queues[home] = batches.released(each, queue, front, comes)
            outstanding += queue.tail - before.tail - comes
            left = jnp.where(comes | (action == self._flow_action(index)), NOTHING, left)
            updated.append(each)
        leaping = Leaping(self.leaping.exact_steps, outstanding, tuple(updated))
        return left, state._replace(queues=tuple(queues), leaping=leaping)

    def critical_reaction(self, counts: jax.Array) -> jax.Array:
        """It is chosen in the state after the leap, so that it has what it consumes."""
        critical = self._critical(self.rates.propensities(self.state, self._amounts(counts)))
        sizes, everything = (
            (critical[row] for row in self.rates.channels.row_of),
            total(critical, self.stage),
        )
        reaction = select(sizes, everything, self.uniforms)
        return jnp.where((reaction < len(critical)) & (everything > 0), reaction, NOTHING)

    def into_table(
        self, action: jax.Array, state: ReplicateState, counts: jax.Array
    ) -> tuple[jax.Array, ReplicateState]:
        """Give a table the `counts` after the leap, its critical reaction and any events.

        To `carry_out`, the critical reaction is then a branch, which changes nothing.
        """
        stepped, stage, channels = self.rates.stepped, self.stage, self.rates.channels
        assert stepped.tree is not None and state.table_counts is not None
        critical = self._critical(self.rates.propensities(self.state, self._amounts(counts)))
        everything = total(critical, stage)
        row = select_row(critical, everything, self.uniforms)
        fires = self.reacts & (row < len(critical)) & (everything > 0)
        row = stage(lambda: jnp.where(fires, row, -1))
        numbers = jax.lax.broadcasted_iota(jnp.int32, critical.shape, 0)
        counts += channels.stoichiometry.times((numbers == row[None]).astype(jnp.int32), stage)
        for place, new, old in zip(
            stepped.tree.named, state.counts, self.state.counts, strict=True
        ):
            changed = (counts[place] + new - old)[None]
            counts = jax.lax.dynamic_update_slice_in_dim(counts, changed, place, 0)
        reaction = forms.rows(channels.reaction_of.astype(np.int32), jnp.maximum(row, 0))
        table_counts = state.table_counts._replace(
            counts=stage(lambda: jnp.pad(counts.T, [(0, 0), (0, 1)], constant_values=1)),
            action=jnp.where(fires, reaction, state.table_counts.action),
        )
        named = tuple(counts[place] for place in stepped.tree.named)
        action = jnp.where(self.reacts, jnp.where(fires, stepped.first_branch, NOTHING), action)
        return action, state._replace(counts=named, table_counts=table_counts)

    def events(self, fired: jax.Array) -> jax.Array:
        """How many reactions and completions the leap stood for."""
        counted = np.r_[: len(self.program.laws), self.first_flow : len(fired)]
        return total(rows(fired, counted), self.stage)
