"""Queues of completions that come due in any order, as binary heaps (Williams 1964).

Entry i is due no later than entries 2i + 1 and 2i + 2, so the next completion is entry 0. To remove
an entry, its hole sinks to a leaf and the last entry rises from there; a new entry rises from the
end. Either takes about log2(n) moves. Unlike a ring, a heap is written at every step.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.backend.hints import Stage
from jaxsim.ensemble import clock
from jaxsim.network.program import Program
from jaxsim.ssa import delays
from jaxsim.ssa.delays import GAP
from jaxsim.ssa.state import Entry, ReplicateState, blank_entry

# One heap's moves each wait for the last. A CPU overlaps those of so many.
_GROUP = 16


class Edit(NamedTuple):
    """Each lane's change to one queue, which then has `length` entries, not counting a new one."""

    queue: jax.Array
    length: jax.Array
    hole: jax.Array  # the entry that is removed; `length` for a new one; or -1 for no change
    adds: jax.Array | bool
    new: jax.Array


Added = delays.Addition | Edit  # what steps have added to a store
_Loop = TypeVar("_Loop")
_Moving = tuple[jax.Array, jax.Array, jax.Array]  # the cells, a hole, and its children or parent


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Heaps:
    """A heap for each lane and queue, laid end to end. An entry's fields are adjacent floats.

    An accelerator edits all lanes `side_by_side`. A CPU picks out those with a like edit.
    """

    cells: jax.Array
    program: Program = field(metadata={"static": True})
    lanes: int = field(metadata={"static": True})
    slots: int = field(metadata={"static": True})
    side_by_side: bool = field(metadata={"static": True})

    def _table(self) -> jax.Array:
        return self.cells.reshape(self.lanes, -1, self.slots + GAP, self.program.entry_fields)

    def packed(self, entry: Entry) -> jax.Array:
        """Entries as cells, with their fields on a last axis."""
        return jnp.stack([part.astype(self.cells.dtype) for part in jax.tree.leaves(entry)], -1)

    def _unpacked(self, cells: jax.Array) -> Entry:
        blanks, structure = jax.tree.flatten(blank_entry(self.program, ()))
        return jax.tree.unflatten(
            structure, (cells[..., i].astype(x.dtype) for i, x in enumerate(blanks))
        )

    def begin(self, pending: Sequence[Entry], fresh: jax.Array) -> "Heaps":
        """Store what is pending at the start. A sorted list is a heap as it stands."""
        table = self._table()
        if self.program.tree is not None:
            for entries in pending:  # Its queues are one array, if any has an entry.
                table = delays.with_first(table, slice(None), self.packed(entries), fresh)
            return dataclasses.replace(self, cells=table.ravel())
        for queue, entries in enumerate(pending):
            if entries.due.high.shape[-1]:
                table = delays.with_first(table, queue, self.packed(entries), fresh)
        return dataclasses.replace(self, cells=table.ravel())

    def contents(self) -> Entry:
        """As `(lanes, queues, slots)`."""
        return self._unpacked(self._table()[:, :, : self.slots])

    def fronts(self, state: ReplicateState, stage: Stage) -> tuple[Entry, ...]:
        def front(index: int) -> Entry:
            root, queue = self._unpacked(self._table()[:, index, 0]), state.queues[index]
            due = choose(queue.head < queue.tail, root.due, clock.never(root.due))
            return root._replace(due=due)

        return stage(lambda: tuple(map(front, range(len(state.queues)))))

    def first_of(self, queue: jax.Array) -> Entry:
        """The first entry of one queue in each lane. It means nothing if that queue is empty."""
        width = self.program.entry_fields
        places = self._roots(queue)[:, None] * width + jnp.arange(width, dtype=jnp.int32)[None]
        return self._unpacked(_take(self.cells, places))

    def _roots(self, queue: jax.Array) -> jax.Array:
        lanes = jnp.arange(self.lanes, dtype=jnp.int32)
        return (lanes * len(self.program.queues) + queue) * (self.slots + GAP)

    def addition(self, before: ReplicateState, after: ReplicateState) -> Edit:
        """What one step added or completed; it changes one queue at most."""
        found = None
        for index, (old, new) in enumerate(zip(before.queues, after.queues, strict=True)):
            adds, length = new.tail != old.tail, old.tail - new.head
            hole = jnp.where(adds, length, jnp.where(new.head != old.head, 0, -1))
            here = Edit(jnp.full_like(hole, index), length, hole, adds, self.packed(new.latest))
            found = here if found is None else choose(hole >= 0, here, found)
        assert found is not None
        return found

    def sparing(self, edit: Edit) -> Edit:
        return edit

    def settle(
        self, state: ReplicateState, edit: Edit, word: jax.Array
    ) -> tuple[ReplicateState, "Heaps"]:
        """Make the edit, and carry out a cancellation, which `word` chooses."""
        queues = tuple(queue._replace(stored=queue.tail) for queue in state.queues)
        state, heaps = state._replace(queues=queues), self.edited(edit)
        if state.cancelling is None:
            return state, heaps
        queue, _, length = delays.cancelled_queue(state)
        hole = jnp.where(length > 0, delays.cancelled_rank(word, length), -1)
        removal = Edit(queue, length - 1, hole, jnp.zeros_like(edit.adds), edit.new)
        return delays.after_cancelling(state), heaps.edited(removal)

    def edited(self, edit: Edit) -> "Heaps":
        """The heaps after each lane's edit."""
        size, root, cells = self.slots + GAP, self._roots(edit.queue), self.cells
        if self.side_by_side or self.lanes == 1:
            cells = _apply(cells, root, edit, size - 1, _scatter if self.side_by_side else _in_turn)
        elif self.program.tree is not None:
            cells = _one_by_one(cells, root, edit, size - 1)
        else:
            for adds in False, True:
                cells = _in_groups(cells, root, edit, size - 1, adds)
        return dataclasses.replace(self, cells=cells)


class PendingStore(Protocol):
    """The pending completions of a tile's lanes: a `Ring`, or `Heaps` if they can overtake.

    Steps only read its `fronts`. What `addition` finds that they added is written by `settle`, of
    the same store.
    """

    @property
    def slots(self) -> int: ...
    def begin(self, pending: Sequence[Entry], fresh: jax.Array) -> "PendingStore": ...
    def contents(self) -> Entry: ...
    def fronts(self, state: ReplicateState, stage: Stage) -> tuple[Entry, ...]: ...
    def addition(self, before: ReplicateState, after: ReplicateState) -> Added: ...
    def sparing(self, added: Any, /) -> Added: ...
    def settle(
        self, state: ReplicateState, added: Any, word: jax.Array, /
    ) -> tuple[ReplicateState, "PendingStore"]: ...


_part = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)


def empty_store(
    program: Program, lanes: int, slots: int, on_cpu: bool = True
) -> PendingStore | None:
    """The store that suits this network, or None if it has no delayed reaction."""
    if not program.queues:
        return None
    if not program.heaps:
        return delays.empty_ring(program, lanes, slots)
    width = program.entry_fields
    cells = jnp.zeros(lanes * delays.queue_cells(program, slots) * width, program.dtype)
    return Heaps(cells, program, lanes, slots, not on_cpu)


def _precedes(first: jax.Array, second: jax.Array) -> jax.Array:
    (high, low), (other_high, other_low) = ((each[:, 0], each[:, 1]) for each in (first, second))
    return (high < other_high) | (high == other_high) & (low < other_low)


def _apply(
    cells: jax.Array, root: jax.Array, edit: Edit, spare: int, put: Callable[..., jax.Array]
) -> jax.Array:
    """Make an edit in each of several heaps. Those that are done write to their `spare` place.

    Each turn of a loop writes and then reads, or XLA would copy all the cells.
    """
    width = edit.new.shape[1]

    def read(cells: jax.Array, place: jax.Array, count: int = 1) -> jax.Array:
        return jax.vmap(lambda start: _part(cells, start, count * width))((root + place) * width)

    def write(cells: jax.Array, place: jax.Array, entry: jax.Array, active: jax.Array) -> jax.Array:
        return put(cells, (root + jnp.where(active, place, spare)) * width, entry)

    def has_child(hole: jax.Array) -> jax.Array:
        return (hole >= 0) & (2 * hole + 1 < edit.length)

    def sink(loop: _Moving) -> _Moving:
        cells, hole, children = loop
        left, right = children[:, :width], children[:, width:]
        second = (2 * hole + 2 < edit.length) & _precedes(right, left)
        cells = write(cells, hole, choose(second, right, left), has_child(hole))
        hole = jnp.where(has_child(hole), 2 * hole + 1 + second, hole)
        return cells, hole, read(cells, 2 * hole + 1, 2)

    hole, moving = edit.hole, edit.new
    if edit.adds is not True:
        first = cells, hole, read(cells, 2 * hole + 1, 2)
        cells, hole, _ = lax.while_loop(lambda loop: has_child(loop[1]).any(), sink, first)
        moving = choose(edit.adds, moving, read(cells, edit.length))

    def rise(loop: _Moving) -> _Moving:
        cells, hole, parent = loop
        rises = (hole > 0) & _precedes(moving, parent)
        cells = write(cells, hole, choose(rises, parent, moving), hole >= 0)
        hole = jnp.where(rises, (hole - 1) >> 1, -1)
        return cells, hole, read(cells, (hole - 1) >> 1)

    first = cells, hole, read(cells, (hole - 1) >> 1)
    return lax.while_loop(lambda loop: (loop[1] >= 0).any(), rise, first)[0]


def _one_by_one(cells: jax.Array, root: jax.Array, edit: Edit, spare: int) -> jax.Array:
    """Slower than in groups and far less code, which suits a table, whose steps are long anyway."""

    def apply(lane: jax.Array, cells: jax.Array) -> jax.Array:
        own_root, own = jax.tree.map(lambda part: _part(part, lane, 1), (root, edit))
        return _apply(cells, own_root, own, spare, _in_turn)

    return _repeat(len(root), apply, cells)


def _in_groups(cells: jax.Array, root: jax.Array, edit: Edit, spare: int, adds: bool) -> jax.Array:
    chosen = (edit.hole >= 0) & (edit.adds == adds)

    def note(lane: jax.Array, loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        order, count = loop
        return _put(order, lane[None], count), count + _part(chosen, lane, 1)[0]

    order = jnp.zeros(len(chosen) + _GROUP, jnp.int32)
    order, count = _repeat(len(chosen), note, (order, jnp.int32(0)))

    def apply(group: jax.Array, cells: jax.Array) -> jax.Array:
        lanes = _part(order, group * _GROUP, _GROUP)
        own_root, own = jax.tree.map(lambda part: _take(part, lanes), (root, edit))
        real = group * _GROUP + jnp.arange(_GROUP, dtype=jnp.int32) < count
        own = own._replace(hole=jnp.where(real, own.hole, -1), adds=adds)
        return _apply(cells, own_root, own, spare, _in_turn)

    return _repeat(lax.div(count + (_GROUP - 1), jnp.int32(_GROUP)), apply, cells)


def _scatter(cells: jax.Array, starts: jax.Array, rows: jax.Array) -> jax.Array:
    places = starts[:, None] + jnp.arange(rows.shape[1], dtype=jnp.int32)[None]
    return cells.at[places].set(rows, unique_indices=True, wrap_negative_indices=False)


def _in_turn(cells: jax.Array, starts: jax.Array, rows: jax.Array) -> jax.Array:
    """The same for a few rows, in a form that can be part of one CPU kernel."""
    for start, row in zip(starts, rows, strict=True):
        cells = _put(cells, row, start)
    return cells


def _repeat(
    times: jax.Array | int, body: Callable[[jax.Array, _Loop], _Loop], first: _Loop
) -> _Loop:
    return lax.fori_loop(jnp.int32(0), jnp.int32(times), body, first)


def _take(array: jax.Array, places: jax.Array) -> jax.Array:
    return array.at[places].get(mode="clip", wrap_negative_indices=False)


def _put(array: jax.Array, values: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, values, start, 0, allow_negative_indices=False)
