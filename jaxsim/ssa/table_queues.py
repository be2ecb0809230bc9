"""The delayed reactions of a table: all their queues as arrays, with lanes on the last axis.

Every queue is a heap (`heaps`), since a lane can edit one of those by its number. The time at which
each is next due is kept beside them, and a step is shown the earliest as its only front.
"""

import jax
import jax.numpy as jnp

from jaxsim.backend.control import choose
from jaxsim.backend.hints import Stage
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.network.program import Delays, Numbers, Program, TableQueues
from jaxsim.results.status import Status
from jaxsim.ssa.delays import cancelled_rank
from jaxsim.ssa.forms import least_row, own, rows, with_own
from jaxsim.ssa.heaps import Edit, Heaps
from jaxsim.ssa.state import Entry


def first_due(program: Program, queues: TableQueues, heaps: Heaps, stage: Stage) -> Entry:
    """The completion that is due first, or one that is never due."""
    high, low = queues.due
    least = least_row(lambda: high, stage)

    def lows() -> jax.Array:
        return jnp.where(high == least[None, :], low, jnp.inf)

    def numbers() -> jax.Array:
        counted = jax.lax.broadcasted_iota(jnp.int32, low.shape, 0)
        return jnp.where(lows() == due.low[None, :], counted, len(low) - 1)

    due = Clock(least, least_row(lows, stage))
    queue = least_row(numbers, stage)
    front = stage(lambda: heaps.first_of(queue))._replace(due=due)
    return front if program.shares_queues else front._replace(completion=queue)


def update(
    program: Program,
    numbers: Numbers,
    table: Delays,
    queues: TableQueues,
    heaps: Heaps,
    action: jax.Array,
    due: Clock,
    size: jax.Array,
    word: jax.Array,
    stage: Stage,
) -> tuple[TableQueues, Heaps, jax.Array]:
    """Start, complete or cancel what each lane's `action` does, if it is not -1.

    A new completion is `due` then, and the random `word` chooses the one to cancel. Also returns
    the `Status` of each lane.
    """
    started = started_by(table, action)
    completed = action - (len(table.starts) - len(program.completions))
    adds, which = started >= 0, jnp.maximum(jnp.maximum(started, completed), -1)
    which = stage(lambda: which)
    queue = stage(lambda: rows(table.queue, jnp.maximum(which, 0)))
    length = stage(lambda: own(queues.lengths, queue))
    entry = Entry(
        due, which if program.shares_queues else None, size if program.has_sizes else None
    )
    hole = jnp.where(adds, length, jnp.where(completed >= 0, 0, -1))
    edit = stage(lambda: Edit(queue, length - (completed >= 0), hole, adds, heaps.packed(entry)))
    full = (length >= numbers.slots) | (own(queues.pending, which * adds) >= numbers.capacity)
    status = stage(lambda: jnp.where(adds & full, jnp.int32(Status.BUFFER_FULL), 0))
    queues = queues._replace(latest=choose(adds, due, clock.never(due)))
    queues, heaps = _edited(queues, heaps, edit, which, stage)
    if table.cancels is None:
        return queues, heaps, status

    which, queue, length = stage(lambda: cancelled_by(table, queues, action))
    missing = (which >= 0) & (length == 0)
    status = jnp.where(missing, jnp.int32(Status.NOTHING_TO_CANCEL), status)
    hole = jnp.where((which >= 0) & ~missing, cancelled_rank(word, length), -1)
    edit = stage(lambda: Edit(queue, length - 1, hole, jnp.zeros_like(adds), edit.new))
    return *_edited(queues, heaps, edit, which, stage), status


def started_by(table: Delays, action: jax.Array) -> jax.Array:
    """The completion that each lane's action starts, or -1."""
    return jnp.where(action >= 0, rows(table.starts, jnp.maximum(action, 0)), -1)


def cancelled_by(
    table: Delays, queues: TableQueues, action: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The completion that each lane's action cancels or -1, with its queue and that's length."""
    assert table.cancels is not None
    which = jnp.where(action >= 0, rows(table.cancels, jnp.maximum(action, 0)), -1)
    queue = rows(table.queue, jnp.maximum(which, 0))
    return which, queue, own(queues.lengths, queue)


def _edited(
    queues: TableQueues, heaps: Heaps, edit: Edit, which: jax.Array, stage: Stage
) -> tuple[TableQueues, Heaps]:
    heaps, which = heaps.edited(edit), jnp.maximum(which, 0)

    def changes() -> tuple[TableQueues, TableQueues]:
        gain = jnp.where(edit.hole >= 0, 2 * jnp.int32(edit.adds) - 1, 0)
        length, due = own(queues.lengths, edit.queue) + gain, heaps.first_of(edit.queue).due
        due = choose(length > 0, due, clock.never(due))
        index = TableQueues(which, edit.queue, Clock(edit.queue, edit.queue))
        values = TableQueues(own(queues.pending, which) + gain, length, due)
        return jax.tree.map(lambda part: part[None], (index, values))

    updated = with_own(queues._replace(latest=None), *stage(changes), not heaps.side_by_side)
    return updated._replace(latest=queues.latest), heaps
