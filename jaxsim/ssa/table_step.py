"""One step of a large network in every lane: the direct method, around a table's sums and effects.

The step itself picks a branch of the table where it would pick a reaction, and sees all queues as
one. `table` descends from the branch to a reaction, whose effects are then looked up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.backend.control import choose
from jaxsim.backend.hints import Stage
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.model.arguments import LARGEST_COUNT
from jaxsim.model.values import Array, PyTree
from jaxsim.network.program import Effects, Numbers, Program, Table, Tree
from jaxsim.results.status import Status
from jaxsim.ssa import delays, forms, table, table_queues
from jaxsim.ssa.events import WHOLE_IN_SINGLE
from jaxsim.ssa.forms import own, own_columns, rows, with_own
from jaxsim.ssa.heaps import Heaps
from jaxsim.ssa.initiation import whole_burst
from jaxsim.ssa.selection import Uniforms
from jaxsim.ssa.state import NOTHING, ReplicateState, TableCounts


class TableLanes(NamedTuple):
    """All that a step changes. `state` is without its `table_counts`, which have lanes last."""

    state: ReplicateState
    table_counts: TableCounts
    heaps: Heaps | None


class TableStep:
    """The steps of one block. `axes` says which of the `numbers` have a row for each lane."""

    def __init__(
        self,
        step: Callable[..., ReplicateState],
        program: Program,
        axes: PyTree,
        numbers: Numbers,
        stage: Stage,
        on_cpu: bool,
    ) -> None:
        assert program.tree and numbers.table and numbers.rates
        self.step, self.program, self.axes, self.numbers = step, program, axes, numbers
        self.tree, self.table, self.stage = program.tree, numbers.table, stage
        self.on_cpu = on_cpu
        self.rates = table.read_rates(numbers.table, numbers.rates, on_cpu)
        self.delays = numbers.table_delays and Clock(*map(table.columns, numbers.table_delays))

    def __call__(
        self, horizon: Clock, lanes: TableLanes, uniforms: Sequence[Uniforms], word: jax.Array
    ) -> TableLanes:
        """`uniforms` are for each level of the table, and `word` is for a cancellation."""
        program, stage, (state, table_counts, heaps) = self.program, self.stage, lanes
        sums = table.add_up(program, self.table, self.rates, table_counts, state.variables, stage)
        faulty, fronts = out_of_range(self.tree, self.table, table_counts.counts, stage), []
        if table_counts.queues and heaps:
            fronts.append(table_queues.first_due(program, table_counts.queues, heaps, stage))
            # Completions at one time are a batch: nothing looks at the state between them.
            faulty &= ~delays.is_due(state.clock, fronts[0].due)
        limit = jnp.where(faulty, -1, self.numbers.step_limit)
        axes = table.with_branches(self.axes, [0] * self.tree.branches, 0)
        numbers = table.with_branches(self.numbers, sums.levels[0], limit)
        leaves = table.timed_leaves(program, self.table, sums.amounts, self.rates.constants)
        leaves = stage(lambda: leaves) if leaves else leaves
        axes = table.with_constants(axes, dict.fromkeys(leaves, 1))
        numbers = table.with_constants(numbers, leaves)
        each = jax.vmap(functools.partial(self.step, program, stage=stage), (axes, 0, 0, 0, 0))
        state = each(numbers, horizon, state, fronts, uniforms[0])

        action = table.descend(
            program, self.table, self.rates, sums, state.action, uniforms[1:], stage
        )
        time = clock.absolute(state.clock, self.numbers.t0)
        for number, form in enumerate(self.tree.timed):
            member = table.timed_reaction(form, number, leaves, time, uniforms[1])
            chosen = state.action == program.first_branch - len(self.tree.timed) + number
            action = jnp.where(chosen, rows(self.table.timed_channels[number], member), action)
        # A draw past the last child is a thinned proposal, which the branch's sum allows for.
        missed = (state.action >= 0) & (action < 0)
        state = state._replace(
            reactions=state.reactions - missed, action=jnp.where(missed, NOTHING, state.action)
        )
        drawn = functools.partial(
            forms.at_firing,
            amounts=sums.amounts,
            constants=self.rates.constants,
            time=time,
            draws=uniforms[0].draws,
            stage=stage,
        )
        state, size = self._burst(state, action, drawn)
        if fronts and fronts[0].size is not None:
            size = jnp.where(action >= len(self.table.law), fronts[0].size, size)
        counts = self._changed(state, table_counts.counts, action, size)
        state = state._replace(counts=tuple(counts[row] for row in self.tree.named))
        latest = jnp.where(action >= 0, action, table_counts.action)
        lanes = TableLanes(state, TableCounts(counts, latest, table_counts.queues), heaps)
        return self._queued(lanes, action, size, word, drawn) if fronts else lanes

    def _place(self, places: Array, action: jax.Array) -> jax.Array:
        return self.stage(
            lambda: jnp.where((action >= 0)[None], own_columns(places, jnp.maximum(action, 0)), -1)
        )

    def _burst(
        self, state: ReplicateState, action: jax.Array, drawn: Callable[..., jax.Array]
    ) -> tuple[ReplicateState, jax.Array]:
        """The size of each lane's burst, which is 1 for a reaction that has none."""
        if (bursts := self.table.effects.bursts) is None:
            return state, jnp.ones_like(action)
        place = self._place(bursts.places, action)
        size, valid = whole_burst(
            drawn(self.tree.bursts, bursts.indexes, place),
            rows(bursts.largest_gain, jnp.maximum(action, 0)),
        )
        state = _failing(state, (place[0] >= 0) & ~valid, Status.BAD_BURST)
        return state, self.stage(lambda: jnp.where((place[0] >= 0) & valid, size, 1))

    def _changed(
        self, state: ReplicateState, counts: jax.Array, action: jax.Array, size: jax.Array
    ) -> jax.Array:
        """The counts with the step's own changes, and then those of `action`."""
        effects: Effects = self.table.effects
        for row, count in zip(self.tree.named, state.counts, strict=True):
            counts = jax.lax.dynamic_update_slice_in_dim(counts, count[None, :], row, 0)
        column = jnp.maximum(action, 0)

        def gained() -> jax.Array:
            gains = own_columns(effects.gain, column)
            if effects.bursts is not None:
                gains += own_columns(effects.bursts.gain, column) * (size - 1)[None, :]
            return jnp.where((action >= 0)[None, :], gains, 0)

        changed = self.stage(lambda: own_columns(effects.changed, column))
        values = self.stage(lambda: own(counts, changed) + gained())
        return with_own(counts, changed, values, self.on_cpu)

    def _queued(
        self,
        lanes: TableLanes,
        action: jax.Array,
        size: jax.Array,
        word: jax.Array,
        drawn: Callable[..., jax.Array],
    ) -> TableLanes:
        """Bring the queues up to date. A delay of zero is completed by the next step."""
        (state, table_counts, heaps), own_table = lanes, self.table.effects.delays
        assert own_table and self.delays and table_counts.queues and heaps
        started = self.stage(lambda: table_queues.started_by(own_table, action))
        queue = rows(own_table.queue, jnp.maximum(started, 0))
        delay = self.stage(lambda: jax.tree.map(lambda part: own(part, queue), self.delays))
        if self.tree.delays:
            place = self._place(own_table.places, action)
            found = drawn(self.tree.delays, own_table.indexes, place)
            state = _failing(state, ~(found >= 0), Status.BAD_DELAY)
            found = jnp.where(found >= 0, found, jnp.inf)
            delay = choose(place[0] >= 0, Clock(found, jnp.zeros_like(found)), delay)
        due = self.stage(lambda: clock.add(state.clock, delay))
        queues, heaps, status = table_queues.update(
            self.program,
            self.numbers,
            own_table,
            table_counts.queues,
            heaps,
            action,
            due,
            size,
            word,
            self.stage,
        )
        at_once = (started >= 0) & (delay.high == 0)  # Its two halves count as one reaction.
        state = _failing(state, status != 0, status)._replace(reactions=state.reactions - at_once)
        return TableLanes(state, table_counts._replace(queues=queues), heaps)


def out_of_range(tree: Tree, table: Table, counts: jax.Array, stage: Stage) -> jax.Array:
    """Whether a count is negative, has wrapped around, or has lost a digit that matters."""

    def signs() -> jax.Array:
        if not tree.needs_last_digit:
            return counts
        largest = jnp.where(table.needs_last_digit, WHOLE_IN_SINGLE - 1, LARGEST_COUNT)
        return counts | largest.astype(jnp.int32)[:, None] - counts

    return forms.least_row(signs, stage) < 0


def _failing(state: ReplicateState, fails: jax.Array, status: Status | jax.Array) -> ReplicateState:
    assert state.fault is not None
    return state._replace(fault=jnp.where(fails, jnp.int32(status), state.fault))
