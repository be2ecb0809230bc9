"""Delayed reactions: the queues of pending completions, and the ring buffers that hold them.

A reaction that starts at time t completes at t + tau (Barrio et al. 2006). Reactions with the same
delay share a queue. If tau is fixed, completions come due in the order in which they started, and
the queue is first in, first out. Otherwise see `heaps`.

A step only reads the ring buffer, since a write inside the loop would stop XLA from compiling the
loop as one piece. What a block of steps adds is stored when the block ends.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsim.backend.control import choose
from jaxsim.backend.hints import Stage
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.model.values import Array
from jaxsim.network.program import Program
from jaxsim.ssa.state import Entry, Queue, ReplicateState, StoppingTime, blank_entry

# More than a block can add, so that one block never writes a slot twice.
FEWEST_SLOTS = 64
_SHIFTED_AT_ONCE = 8
# Rings that start a power of two apart would compete for the same lines of the cache.
GAP = 16


def earliest(stops: Sequence[StoppingTime]) -> StoppingTime:
    """The stop that comes first or, of several at one time, the first listed."""
    return functools.reduce(
        lambda first, other: choose(clock.between(other.time, first.time) > 0, other, first),
        stops,
    )


def next_completion(program: Program, fronts: Sequence[Entry]) -> StoppingTime:
    """The completion that is due first, of those at the fronts of the queues."""
    if program.tree is not None:  # It has found the first already.
        assert fronts[0].completion is not None
        return StoppingTime(fronts[0].due, len(program.laws) + fronts[0].completion)
    stops = []
    for front, held in zip(fronts, program.queues, strict=True):
        which = front.completion if len(held) > 1 and front.completion is not None else held[0]
        stops.append(StoppingTime(front.due, len(program.laws) + which))
    return earliest(stops)


def is_due(now: Clock, due: Clock) -> jax.Array:
    """Whether a time has come, to within rounding."""
    return clock.between(now, due) <= clock.TIE * jnp.abs(now.high)


def must_pause(state: ReplicateState) -> jax.Array:
    """Whether a queue's first entry is unknown until the ring has been written."""
    unknown = [(each.head >= each.stored) & (each.tail - each.head > 1) for each in state.queues]
    return _any(unknown if state.cancelling is None else [*unknown, state.cancelling >= 0])


def _any(conditions: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, conditions)


def update_queues(
    program: Program,
    state: ReplicateState,
    action: jax.Array,
    delays: Sequence[Clock],
    size: jax.Array,
) -> ReplicateState:
    """The queues after `action`. A zero delay has completed already, and joins none."""
    updated = []
    for queue, held, delay in zip(state.queues, program.queues, delays, strict=True):
        initiated = {index: action == program.completions[index].law for index in held}
        joins = _any(initiated.values()) & (delay.high != 0)
        leaves = _any(action == len(program.laws) + index for index in held)
        which = queue.latest.completion
        if which is not None:
            for index in held:
                which = jnp.where(initiated[index], index, which)
        entry = blank_entry(program, ())._replace(
            due=clock.add(state.clock, delay),
            completion=which,
            size=size if program.has_sizes else None,
        )
        latest = choose(joins, entry, queue.latest)
        updated.append(Queue(queue.head + leaves, queue.tail + joins, queue.stored, latest))
    cancelling = state.cancelling
    for index, law in enumerate(program.laws):
        if law.cancels is not None and cancelling is not None:
            cancelling = jnp.where(action == index, law.cancels, cancelling)
    return state._replace(queues=tuple(updated), cancelling=cancelling)


class Addition(NamedTuple):
    """An entry for each lane, and its place in the ring."""

    place: jax.Array
    entry: Entry


def queue_cells(program: Program, slots: int) -> int:
    """How many entries one lane's queues take."""
    return len(program.queues) * (slots + GAP)


def entry_bytes(program: Program) -> int:
    """The memory that one pending completion takes."""
    return np.dtype(program.dtype).itemsize * program.entry_fields


def empty_ring(program: Program, lanes: int, slots: int) -> "Ring":
    """Ring buffers with nothing pending."""
    # The last place of the last gap takes the writes of lanes that have nothing to store.
    entries = blank_entry(program, (lanes * queue_cells(program, slots),))
    return Ring(entries, lanes, len(program.queues), slots)


def with_first(table: jax.Array, queue: int | slice, values: Array, fresh: jax.Array) -> jax.Array:
    """`table`, whose axes begin with lanes, queues and slots, with a queue's first entries."""
    place = (slice(None), queue, slice(values.shape[2 - table.ndim]))
    new = jnp.broadcast_to(values, table[place].shape)
    return table.at[place].set(choose(fresh, new, table[place]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ring:
    """A ring buffer for each lane and queue, laid end to end in one array.

    `slots`, the length of each, is a power of two. Arrays of positions have lanes on their last
    axis.
    """

    entries: Entry
    lanes: int = field(metadata={"static": True})
    queues: int = field(metadata={"static": True})
    slots: int = field(metadata={"static": True})

    def place(
        self, queue: jax.Array | int, position: jax.Array, wanted: ArrayLike = True
    ) -> jax.Array:
        first = (jnp.arange(self.lanes, dtype=jnp.int32) * self.queues + queue) * (self.slots + GAP)
        place = jnp.broadcast_to(first, position.shape) + (position & (self.slots - 1))
        return jnp.where(wanted, place, len(self.entries.due.high) - 1)

    def read(self, place: jax.Array) -> Entry:
        return jax.tree.map(
            lambda part: part.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False),
            self.entries,
        )

    def write(self, place: jax.Array, entry: Entry) -> "Ring":
        entries = jax.tree.map(
            lambda part, new: part.at[place].set(new, mode="drop", wrap_negative_indices=False),
            self.entries,
            entry,
        )
        return Ring(entries, self.lanes, self.queues, self.slots)

    def begin(self, pending: Sequence[Entry], fresh: jax.Array) -> "Ring":
        """Store what is pending at the start, in the lanes that take a new replicate."""
        tables = self._tables()
        for queue, entries in enumerate(pending):
            if entries.due.high.shape[-1]:
                tables = jax.tree.map(
                    lambda old, new, queue=queue: with_first(old, queue, new, fresh),
                    tables,
                    entries,
                )
        return Ring(jax.tree.map(jnp.ravel, tables), self.lanes, self.queues, self.slots)

    def _tables(self) -> Entry:
        return jax.tree.map(lambda part: part.reshape(self.lanes, self.queues, -1), self.entries)

    def contents(self) -> Entry:
        """As `(lanes, queues, slots)`. A queue starts at its head, and wraps around."""
        return jax.tree.map(lambda table: table[..., : self.slots], self._tables())

    def fronts(self, state: ReplicateState, stage: Stage) -> tuple[Entry, ...]:
        """The first entry of each queue, due never if there is none."""
        fronts = []
        for index, queue in enumerate(state.queues):
            stored = self.read(self.place(index, queue.head))
            front = choose(queue.head < queue.stored, stored, queue.latest)
            due = choose(queue.head < queue.tail, front.due, clock.never(front.due))
            fronts.append(front._replace(due=due))
        return stage(lambda: tuple(fronts))

    def addition(self, before: ReplicateState, after: ReplicateState) -> Addition:
        """What one step added; it adds to one queue at most."""
        found = None
        for index, (old, new) in enumerate(zip(before.queues, after.queues, strict=True)):
            joined = new.tail != old.tail
            here = Addition(self.place(index, old.tail, joined), new.latest)
            found = here if found is None else choose(joined, here, found)
        assert found is not None
        return found

    def sparing(self, added: Addition) -> Addition:
        """Drop the writes to the spare place, for which a GPU's threads would have to queue."""
        return added._replace(place=added.place + (added.place == len(self.entries.due.high) - 1))

    def settle(
        self, state: ReplicateState, added: Addition, word: jax.Array
    ) -> tuple[ReplicateState, "Ring"]:
        """Store the additions, and carry out a cancellation, which `word` chooses."""
        queues = tuple(queue._replace(stored=queue.tail) for queue in state.queues)
        state, ring = state._replace(queues=queues), self.write(*added)
        return (state, ring) if state.cancelling is None else ring._cancel(state, word)

    def _cancel(self, state: ReplicateState, word: jax.Array) -> tuple[ReplicateState, "Ring"]:
        """Move the entries ahead of the cancelled one back by a place, which keeps their order."""
        target, head, length = cancelled_queue(state)
        steps = jnp.arange(_SHIFTED_AT_ONCE, dtype=jnp.int32)[:, None]

        def shift(loop: tuple[Ring, jax.Array]) -> tuple[Ring, jax.Array]:
            ring, gap = loop
            to = gap[None, :] - steps
            moving = ring.read(ring.place(target, to - 1))
            ring = ring.write(ring.place(target, to, to > head[None, :]), moving)
            return ring, gap - _SHIFTED_AT_ONCE

        gap = head + cancelled_rank(word, length)
        ring, _ = jax.lax.while_loop(lambda loop: (loop[1] > head).any(), shift, (self, gap))
        return after_cancelling(state), ring


def after_cancelling(state: ReplicateState) -> ReplicateState:
    """The state with the cancelled entry taken off its queue's length."""
    target, _, length = cancelled_queue(state)
    queues = tuple(
        queue._replace(head=queue.head + ((target == index) & (length > 0)))
        for index, queue in enumerate(state.queues)
    )
    return state._replace(queues=queues, cancelling=jnp.full_like(target, -1))


def cancelled_queue(state: ReplicateState) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queue that is to lose an entry, its head and its length; all zero if there is none."""
    assert state.cancelling is not None
    found = (jnp.zeros_like(state.steps),) * 3
    for index, queue in enumerate(state.queues):
        here = (jnp.full_like(queue.head, index), queue.head, queue.tail - queue.head)
        found = choose(state.cancelling == index, here, found)
    return found


def cancelled_rank(word: jax.Array, length: jax.Array) -> jax.Array:
    """Which of a queue's `length` entries the random `word` cancels."""
    return (word % jnp.maximum(length, 1).astype(jnp.uint32)).astype(jnp.int32)
