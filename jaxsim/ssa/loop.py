"""The loop of a stochastic run through XLA: take blocks of steps, and record outputs between them.

A tile is a fixed number of lanes, each running one replicate. A lane that reaches an output time
halts until its block ends, is recorded, and goes on; no lane waits for another. A lane that
finishes takes the chunk's next replicate. The loop is given its step function, and knows no
algorithm.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.control import choose, repeat
from jaxsim.backend.devices import tracing
from jaxsim.backend.division import with_exact_division
from jaxsim.backend.hints import unsplit_lanes
from jaxsim.ensemble.chunks import Chunk, JobReport
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.keys import Words
from jaxsim.model.arguments import LARGEST_COUNT
from jaxsim.model.draws import draws_in
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array
from jaxsim.network.program import CompiledReaction, Completion, Integers, Numbers, Program
from jaxsim.results.names import NEVER
from jaxsim.ssa import failures
from jaxsim.ssa.blocks import LoopShape, Stepping
from jaxsim.ssa.delays import entry_bytes, queue_cells
from jaxsim.ssa.failures import Ending, success
from jaxsim.ssa.heaps import PendingStore, empty_store
from jaxsim.ssa.state import (
    AT_HORIZON,
    FAILED,
    NOTHING,
    Entry,
    ReplicateState,
    Resumed,
    has_stopped,
    start,
)
from jaxsim.ssa.table import declared_counts

_CPU_STORE_BYTES = 2**28
# On a CPU, a table's counts and sums should about fit the second cache.
_CPU_TABLE_CELLS = 2**18


class PerReplicate(NamedTuple):
    """The inputs that may differ from one replicate to the next."""

    numbers: Numbers
    counts: tuple[Array, ...]
    variables: tuple[Array, ...]
    pending: tuple[Entry, ...]  # by queue, in order of time
    resumed: Resumed | None = None


class Shared(NamedTuple):
    """The output times, which all replicates share."""

    outputs: Clock
    wanted: Integers  # how many of those; the last is repeated after them


class Final(NamedTuple):
    """A replicate as it ended, with its `(queues, slots)` pending entries if those are wanted."""

    state: ReplicateState
    entries: Entry | None


class Recorded(NamedTuple):
    """What is recorded: `(replicates, outputs, ...)` arrays, and how each replicate ended."""

    counts: jax.Array
    variables: jax.Array
    ending: Ending
    final: Any = None  # a `Final` during the run, and what `completed` keeps of it afterwards


class Lanes(NamedTuple):
    """The replicate that each lane is running."""

    row: jax.Array  # of the chunk; past its end for an empty lane
    output: jax.Array  # the next one to record
    state: ReplicateState


class TileCarry(NamedTuple):
    """What a tile carries from one block to the next."""

    lanes: Lanes
    started: jax.Array
    saved: Recorded
    store: PendingStore | None


@dataclass(frozen=True)
class Tile:
    """The driver's job for a chunk of up to `chunk_size` replicates."""

    stepping: Stepping
    program: Program
    form: LoopShape
    chunk_size: int
    slots: int = 0  # of each queue
    keeps_state: bool = False

    def begin(self, chunk: Chunk) -> TileCarry:
        program, lanes = self.program, self.form.lanes
        rows = jnp.zeros(lanes, jnp.int32)
        state = self._start(*chunk.take(rows))
        ending = jax.eval_shape(lambda: self.diagnose(*chunk.take(rows), Lanes(rows, rows, state)))
        shape = (self.chunk_size, len(chunk.shared.outputs.high))
        # XLA takes time over an empty array in proportion to the axes before its empty one.
        reals = (*shape, len(program.variables)) if program.variables else (self.chunk_size, 0, 0)
        saved = Recorded(
            jnp.full((*shape, program.columns), -1, jnp.int32),
            jnp.full(reals, jnp.nan, program.dtype),
            jax.tree.map(lambda leaf: jnp.zeros(self.chunk_size, leaf.dtype), ending),
        )
        store = empty_store(program, lanes, self.slots, self.form.on_cpu)
        final = jax.tree.map(
            lambda leaf: jnp.zeros((self.chunk_size, *leaf.shape[1:]), leaf.dtype),
            self.final(state, store),
        )
        saved = saved._replace(final=final)
        return TileCarry(Lanes(rows + self.chunk_size, rows, state), jnp.int32(0), saved, store)

    def resume(
        self, chunk: Chunk, carry: TileCarry, budget: jax.Array
    ) -> tuple[TileCarry, JobReport]:
        """Run until the chunk is done or `budget` blocks are spent."""
        run = functools.partial(self._resume, chunk, carry, budget)
        return run() if self.form.on_cpu else with_exact_division(run)

    def _resume(
        self, chunk: Chunk, carry: TileCarry, budget: jax.Array
    ) -> tuple[TileCarry, JobReport]:
        def has_work(carry: TileCarry) -> jax.Array:
            return (carry.started < chunk.count) | jnp.any(carry.lanes.row < chunk.count)

        def serve(loop: tuple[TileCarry, jax.Array]) -> tuple[TileCarry, jax.Array]:
            carry, budget = self._refill(chunk, loop[0]), loop[1]
            own, axes = chunk.take(carry.lanes.row)
            keys = chunk.keys(carry.lanes.row)

            def advance(loop: tuple[TileCarry, jax.Array]) -> tuple[TileCarry, jax.Array]:
                """Run one block, and record each lane that has reached its next output time."""
                block = functools.partial(self.advance, chunk, own, axes, keys)
                cost = self.form.unchecked * chunk.budget_per_block
                return repeat(self.form.unchecked, block, loop[0]), loop[1] - cost

            carry, budget = jax.lax.while_loop(
                lambda loop: self._keep_going(chunk, loop[0]) & (loop[1] > 0),
                advance,
                (carry, budget),
            )
            return self._retire(chunk, own, axes, carry), budget

        carry, _ = jax.lax.while_loop(
            lambda loop: has_work(loop[0]) & (loop[1] > 0), serve, (carry, budget)
        )
        unfinished = jnp.where(
            carry.lanes.row < chunk.count, self.share_left(chunk, carry.lanes), 0
        ).sum()
        done = carry.started.astype(unfinished.dtype) - unfinished
        return carry, JobReport(has_work(carry), done, carry.saved.ending.status)

    def finish(self, carry: TileCarry) -> Recorded:
        return completed(self.program, self.keeps_state, carry.saved)

    def final(self, state: ReplicateState, store: PendingStore | None) -> Final | None:
        if self.keeps_state:
            return Final(state, store.contents() if store else None)
        return None if self.program.stop is None else Final(state, None)

    def _start(self, own: PerReplicate, axes: PerReplicate) -> ReplicateState:
        def begin(
            numbers: Numbers,
            counts: tuple[Array, ...],
            variables: tuple[Array, ...],
            resumed: Resumed | None,
        ) -> ReplicateState:
            state = start(self.program, numbers, counts, variables, resumed)
            return self.stepping.start(self.program, state) if self.stepping.start else state

        each = jax.vmap(
            begin,
            (axes.numbers, axes.counts, axes.variables, axes.resumed),
            axis_size=self.form.lanes,
        )
        return each(own.numbers, own.counts, own.variables, own.resumed)

    def diagnose(self, own: PerReplicate, axes: PerReplicate, lanes: Lanes) -> Ending:
        each = jax.vmap(functools.partial(failures.diagnose, self.program), (axes.numbers, 0, 0))
        explain = functools.partial(each, own.numbers, lanes.state, lanes.output)
        if self.program.tree is None:
            return explain()
        # Reading every reaction of a table in this way costs as much as a block.
        fine = functools.partial(jax.vmap(success), lanes.state, lanes.output)
        return jax.lax.cond((lanes.state.action == FAILED).any(), explain, fine)

    def finished(self, chunk: Chunk, lanes: Lanes) -> jax.Array:
        return (lanes.output == chunk.shared.wanted) | (lanes.state.action == FAILED)

    def share_left(self, chunk: Chunk, lanes: Lanes) -> jax.Array:
        """Judged by the clock, since a run may have only one output."""
        times = chunk.shared.outputs.high
        return 1 - jnp.clip(
            lanes.state.clock.high / jnp.maximum(times[len(times) - 1], 1e-30), 0, 1
        )

    def _keep_going(self, chunk: Chunk, carry: TileCarry) -> jax.Array:
        """StoppingTime to refill once a sixteenth of the lanes could take new replicates."""
        idle = (self.finished(chunk, carry.lanes) | (carry.lanes.row >= chunk.count)).sum()
        lanes = self.form.lanes
        return idle < jnp.where(carry.started < chunk.count, max(lanes // 16, 1), lanes)

    def _refill(self, chunk: Chunk, carry: TileCarry) -> TileCarry:
        """Start the next replicates in the lanes that are empty."""
        empty = carry.lanes.row >= chunk.count
        row = carry.started + jnp.cumsum(empty, dtype=jnp.int32) - 1
        row = jnp.where(row < chunk.count, row, self.chunk_size)
        own, axes = chunk.take(row)
        fresh = Lanes(row, jnp.zeros_like(row), self._start(own, axes))
        started = jnp.minimum(carry.started + empty.sum(dtype=jnp.int32), chunk.count)
        store = carry.store and carry.store.begin(own.pending, empty)
        return TileCarry(choose(empty, fresh, carry.lanes), started, carry.saved, store)

    def advance(
        self, chunk: Chunk, own: PerReplicate, axes: PerReplicate, keys: Words, carry: TileCarry
    ) -> TileCarry:
        (row, output, state), saved, times = carry.lanes, carry.saved, chunk.shared.outputs
        running = ~self.finished(chunk, carry.lanes) & (row < chunk.count)
        halted = jnp.minimum(state.action, AT_HORIZON)
        state = state._replace(action=jnp.where(running, NOTHING, halted))
        horizon = jax.tree.map(lambda part: part.at[output].get(mode="clip"), times)
        state, store = self.stepping.block(
            self.program,
            self.form,
            axes.numbers,
            own.numbers,
            keys,
            horizon,
            state,
            carry.store,
        )

        due = running & (state.action == AT_HORIZON)
        saved = self.record(saved, Lanes(row, output, state), due)
        output = jnp.where(due, self.next_output(chunk, Lanes(row, output, state)), output)
        return TileCarry(Lanes(row, output, state), carry.started, saved, store)

    def next_output(self, chunk: Chunk, lanes: Lanes) -> jax.Array:
        """A replicate that has stopped is recorded once, and `completed` fills in the rest."""
        if self.program.stop is None:
            return lanes.output + 1
        stopped = has_stopped(self.program, lanes.state)
        return jnp.where(stopped, chunk.shared.wanted, lanes.output + 1)

    def record(self, saved: Recorded, lanes: Lanes, due: jax.Array) -> Recorded:
        """Write the counts of the lanes that are `due` into their rows of the output."""

        def write(table: jax.Array, values: Callable[[], jax.Array]) -> jax.Array:
            if not table.size:
                return table
            place = table.at[jnp.where(due, lanes.row, self.chunk_size), lanes.output]
            return place.set(values(), mode="drop", wrap_negative_indices=False)

        return saved._replace(
            counts=write(saved.counts, lambda: declared_counts(self.program, lanes.state)),
            variables=write(saved.variables, lambda: jnp.stack(lanes.state.variables, 1)),
        )

    def _retire(
        self, chunk: Chunk, own: PerReplicate, axes: PerReplicate, carry: TileCarry
    ) -> TileCarry:
        """Note how each finished replicate ended, and empty its lane."""
        lanes = carry.lanes
        finished = self.finished(chunk, lanes)
        row = jnp.where(finished, lanes.row, self.chunk_size)
        ending, final = jax.tree.map(
            lambda table, values: table.at[row].set(values, mode="drop"),
            (carry.saved.ending, carry.saved.final),
            (self.diagnose(own, axes, lanes), self.final(lanes.state, carry.store)),
        )
        lanes = lanes._replace(row=jnp.where(finished, self.chunk_size, lanes.row))
        return carry._replace(lanes=lanes, saved=carry.saved._replace(ending=ending, final=final))


def completed(program: Program, keeps_state: bool, saved: Recorded) -> Recorded:
    """Fill in the outputs after a stop, and make `final` a mapping of what a result keeps."""
    return saved if saved.final is None else _completed(program, keeps_state, saved)


@jax.jit(static_argnums=(0, 1))
def _completed(program: Program, keeps_state: bool, saved: Recorded) -> Recorded:
    state, entries = saved.final
    kept: dict[str, Final | jax.Array] = {}
    if keeps_state:
        if entries is not None and not program.heaps:
            heads, slots = jnp.stack([x.head for x in state.queues], 1), entries.due.high.shape[2]
            order = (heads[..., None] + np.arange(slots, dtype=np.int32)[None, None]) % slots
            entries = jax.tree.map(lambda part: jnp.take_along_axis(part, order, 2), entries)
        kept["state"] = Final(state, entries)
    if program.stop is not None:
        stopped, sound = has_stopped(program, state), saved.ending.status == 0
        time = jnp.where(stopped, state.variables[program.stop], jnp.inf)
        kept["stopped_at"] = jnp.where(sound, time, jnp.nan)
        before = (saved.variables[..., program.stop] > NEVER / 2).sum(1, dtype=jnp.int32)
        outputs = np.arange(saved.counts.shape[1], dtype=np.int32)[None]
        source = jnp.minimum(outputs, before[:, None])[..., None]
        counts, variables = (jnp.take_along_axis(each, source, 1) for each in saved[:2])
        saved = saved._replace(counts=counts, variables=variables)
    return saved._replace(final=kept)


def make_tile(
    stepping: Stepping, program: Program, slots: int, on_cpu: bool, chunk_size: int
) -> Tile:
    """The tile whose lanes and blocks suit this network and kind of device."""
    # A lane stops for the rest of its block at each cancellation.
    block = 8 if program.cancels and not program.heaps else 32
    if not on_cpu:
        indexable = LARGEST_COUNT // max(
            queue_cells(program, slots) * (4 if program.heaps else 1), _table_cells(program), 1
        )
        unchecked = 8 if program.tree is None else 1
        form = LoopShape(min(chunk_size, indexable), block, on_cpu=False, unchecked=unchecked)
        return Tile(stepping, program, form, chunk_size, slots)
    most = max(_CPU_STORE_BYTES // max(len(program.queues) * slots * entry_bytes(program), 1), 1)
    if program.tree is not None:
        most = min(
            most, max(1 << (_CPU_TABLE_CELLS // _table_cells(program)).bit_length() >> 1, 16)
        )
    elif tracing():
        most = min(most, _lanes_under_jit(stepping, program))
    # Under a caller's `jit`, XLA would split the operations over whole tables between threads.
    is_small = program.tree is None and len(program.laws) <= stepping.most_hinted_under_jit
    lanes = min(_cpu_lanes(max(chunk_size, stepping.fewest_lanes)), most)
    form = LoopShape(lanes, block, on_cpu=True, hinted=not tracing() or is_small)
    return Tile(stepping, program, form, chunk_size, slots)


def lane_bytes(program: Program, slots: int) -> int:
    """What a replicate needs while it runs, allowing for a copy."""
    cells = 32 + program.columns + len(program.variables) + _table_cells(program)
    if program.tree is not None:  # To name a failure, every reaction is read.
        cells += 2 * program.tree.branches * math.prod(program.tree.fans)
    return 2 * (queue_cells(program, slots) * entry_bytes(program) + 8 * cells)


def _table_cells(program: Program) -> int:
    tree = program.tree
    if tree is None:
        return 0
    bundles = tree.branches * math.prod(tree.fans[:-1])
    laws = 2 * bundles * tree.fans[-1] if tree.laws else 0
    return 2 * len(tree.species) + bundles + laws + 4 * len(program.completions)


def _cpu_lanes(chunk_size: int) -> int:
    # One lane is scalar code, which beats a vector that is mostly idle.
    return 1 if chunk_size <= 2 else min(max(chunk_size, 8), 128)


def _formulas(program: Program) -> list[Expression]:
    formulas = [law.propensity for law in program.laws] + program.at_initiation
    for event in program.events:
        formulas += event.formulas
    return formulas


def _operations(stepping: Stepping, program: Program) -> int:
    """Roughly how many the model adds to a step."""
    updates: list[CompiledReaction | Completion] = [*program.laws, *program.completions]
    formulas = _formulas(program)
    operations = 4 * sum(each.size for each in formulas) + 4 * sum(len(u.change) for u in updates)
    operations += 400 * sum(len(draws_in(each)) for each in formulas)
    operations += stepping.operations_per_reaction * len(program.laws)
    if program.timed or any("function" in each.operators for each in formulas):
        return 20 * operations + 5000
    return operations


def _lanes_under_jit(stepping: Stepping, program: Program) -> int:
    names = frozenset(program.species).union(*(each.names for each in _formulas(program)))
    arrays = 12 + len(names) + len(program.completions) + 8 * len(program.queues)
    return unsplit_lanes(_operations(stepping, program), arrays * np.dtype(program.dtype).itemsize)
