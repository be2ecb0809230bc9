"""The state of one replicate, and the evaluation of a network's formulas in that state."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.backend.hints import Stage
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.draws import Draws
from jaxsim.model.draws import DRAWS
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array
from jaxsim.network.program import (
    LEAST_OF_FORM,
    SUM_OF_FORM,
    Numbers,
    Program,
    TableQueues,
    timed_name,
)
from jaxsim.network.propensities import GUARDS, call_propensity
from jaxsim.results.names import NEVER
from jaxsim.ssa.forms import value_of
from jaxsim.ssa.selection import unfused

# What a step did, where it was not the reaction of that index or, counting on from the reactions,
# that completion. The last three halt the replicate; PAUSED is until its queues are stored.
NOTHING, EVENTS, AT_HORIZON, FAILED, PAUSED = -1, -2, -3, -4, -5

# Not a round number, or windows would end just where a law such as `3 - time` reaches zero.
_FIRST_WINDOW = 0.6180339887


class ReplicateState(NamedTuple):
    """All that changes as one replicate runs.

    Every field but `table_counts` is a scalar, so that under `vmap` it is one vector over
    replicates, which a CPU updates with single instructions. A field is None if the network has no
    use for it.

    Attributes:
        counts: Of each species, and then of each delayed reaction's pending completions.
        variables: The parameters that events set.
        clock: The time since `t0`.
        action: What the last step did: a reaction's index, or one of the codes above.
        last_reaction: The last action that did not halt the replicate, for error messages.
    """

    counts: tuple[jax.Array, ...]
    variables: tuple[jax.Array, ...]
    clock: Clock
    steps: jax.Array  # also the index of the next draw
    reactions: jax.Array
    action: jax.Array
    last_reaction: jax.Array
    event_state: "EventState | None"
    queues: tuple["Queue", ...]
    cancelling: jax.Array | None  # the queue that has still to lose an entry, or -1
    window: jax.Array | None  # how far ahead propensities that read the time are bounded
    table_counts: "TableCounts | None"
    fault: jax.Array | None = None  # the `Status` of a failure that the counts do not show
    leaping: "Leaping | None" = None


class TableCounts(NamedTuple):
    """The counts of a network that is run as a table. Within a block, lanes are its last axis."""

    counts: jax.Array  # of every species, and then a 1
    action: jax.Array  # the last reaction or completion, in the model's order
    queues: TableQueues | None


class Entry(NamedTuple):
    """One pending completion: when it is due, and of which delayed reaction."""

    due: Clock
    completion: jax.Array | None  # None unless reactions share a queue
    size: jax.Array | None = None  # of its burst or its batch
    span: jax.Array | None = None  # how long a batch takes to complete from `due`; otherwise zero


class Queue(NamedTuple):
    """Entries from `head` up to `tail` are pending. Those before `stored` are in the ring."""

    head: jax.Array
    tail: jax.Array
    stored: jax.Array
    latest: Entry


class Batches(NamedTuple):
    """A delayed reaction's initiations that leapt, before and after they are in its queue."""

    count: jax.Array  # type: ignore[assignment]  # in the batch that is being gathered
    due: Clock  # when the first of those can complete
    span: jax.Array  # how long it has been gathered for; zero if there is none
    rate: jax.Array  # the propensity when it was begun
    flowing: jax.Array  # what is left of the batch that is completing
    until: Clock


class Leaping(NamedTuple):
    """What a replicate that leaps remembers besides. Only `leap` reads it."""

    exact_steps: jax.Array  # to take before a leap is considered again
    outstanding: jax.Array  # batches that have been begun, and have not begun to complete
    batches: tuple[Batches, ...]


class StoppingTime(NamedTuple):
    """A time that a step may not pass, such as a completion's, and the action to take there."""

    time: Clock
    action: jax.Array | int


class EventState(NamedTuple):
    """Each trigger's last truth, so that an event fires only as it turns true."""

    was_true: tuple[jax.Array, ...]
    last_event: jax.Array
    status: jax.Array  # of the assignments
    subject: jax.Array  # the species that one of them could not set


class Resumed(NamedTuple):
    """What a run that continues starts from, besides its counts, variables and completions."""

    clock: Clock
    steps: jax.Array
    was_true: tuple[Any, ...]
    window: jax.Array
    leaping: Leaping | None = None
    lengths: tuple[jax.Array, ...] | None = None  # of the queues, if an entry may be a whole batch


def blank_entry(program: Program, shape: tuple[int, ...]) -> Entry:
    """Entries of zeros, with the fields that this network's queues have."""
    time, zero = jnp.zeros(shape, program.dtype), jnp.zeros(shape, jnp.int32)
    return Entry(
        Clock(time, time),
        zero if program.shares_queues else None,
        zero if program.has_sizes else None,
        time if program.batched else None,
    )


def has_stopped(program: Program, state: ReplicateState) -> jax.Array:
    """Whether an event with `stop` has ended the replicate."""
    assert program.stop is not None
    return state.variables[program.stop] < NEVER / 2


def start(
    program: Program,
    numbers: Numbers,
    counts: tuple[Any, ...],
    variables: tuple[Any, ...],
    resumed: Resumed | None = None,
) -> ReplicateState:
    """The state at `t0`, at the start of a run-in, or where an earlier run ended."""
    zero, nothing = jnp.zeros((), jnp.int32), jnp.int32(NOTHING)
    time = jnp.zeros((), program.dtype)
    pending = counts[len(program.species) :]
    entry = blank_entry(program, ())
    unrolled = () if program.tree else program.queues
    lengths = [sum((pending[index] for index in members), zero) for members in unrolled]
    lengths = list(resumed and resumed.lengths or lengths)
    state = ReplicateState(
        counts=counts,
        variables=variables,
        clock=numbers.began or Clock(time, time),
        steps=zero,
        reactions=zero,
        action=nothing,
        last_reaction=nothing,
        event_state=None,
        queues=tuple(Queue(zero, length, length, entry) for length in lengths),
        cancelling=nothing if program.cancels and unrolled else None,
        window=time + _FIRST_WINDOW if program.timed else None,
        table_counts=None,
        fault=zero if program.can_fault else None,
    )
    if numbers.table_counts is not None:
        queues = numbers.table_queues
        queues = queues and queues._replace(latest=clock.never(state.clock))
        table_counts = TableCounts(numbers.table_counts.joined(), nothing, queues)
        state = state._replace(table_counts=table_counts)
    # Read here, since a completion that is pending for `t0` can turn a trigger true.
    read = Evaluator(program, numbers, state)
    truths = [(read(event.condition) != 0) & (not event.fires_at_start) for event in program.events]
    if resumed is not None:
        truths, window = list(resumed.was_true), resumed.window if program.timed else None
        state = state._replace(
            clock=resumed.clock, steps=resumed.steps, window=window, leaping=resumed.leaping
        )
    return state._replace(
        event_state=EventState(tuple(truths), nothing, zero, zero) if truths else None
    )


class Evaluator:
    """Evaluates a program's formulas in one state."""

    draw: Callable[..., jax.Array] | None = None

    def __init__(
        self,
        program: Program,
        numbers: Numbers,
        state: ReplicateState,
        time: jax.Array | None = None,
    ) -> None:
        self.program, self.numbers, self.state = program, numbers, state
        self.time = clock.absolute(state.clock, numbers.t0) if time is None else time
        counts = [count.astype(program.dtype) for count in state.counts[: len(program.species)]]
        self.counts = dict(zip(program.species, counts, strict=True))
        variables = dict(zip(program.variables, state.variables, strict=True))
        self.values = numbers.constants | variables | self.counts

    def __call__(self, formula: Expression) -> jax.Array:
        return evaluate(formula, self.values, self.time, jnp, self.program.dtype, self._special)

    def drawing(self, draws: Draws | None, wanted: jax.Array, stage: Stage) -> "Evaluator":
        """An evaluator that also makes random draws, which count only where they are `wanted`."""
        read = copy.copy(self)
        read.draw = draws and functools.partial(draws.draw, wanted=wanted, stage=stage)
        return read

    def propensities(self) -> list[jax.Array]:
        return [self(law.propensity) for law in self.program.laws]

    def total(self) -> jax.Array:
        """The sum of the propensities, or NaN if one is negative."""
        laws = self.program.laws
        if not laws:
            return jnp.zeros((), self.program.dtype)
        total = functools.reduce(operator.add, map(unfused, self.propensities()))
        signs = [self(law.sign) for law in laws if not law.has_fixed_sign]
        negative = functools.reduce(
            operator.or_, [x < 0 for x in (self.numbers.lowest_rate, *signs)]
        )
        return jnp.where(negative, jnp.nan, total)

    def _special(self, node: Expression) -> Array:
        if node.operator == "reached":
            return clock.between(self.state.clock, self.flip_time(node)) <= 0
        if node.operator in DRAWS and self.draw is not None:
            return self.draw(node, [*map(self, node.operands)])
        if node.operator in GUARDS:
            return GUARDS[node.operator](*map(self, node.operands))
        if node.operator in (SUM_OF_FORM, LEAST_OF_FORM):
            return self._of_form(node)
        params = {name: self.values[name] for name in self.program.parameters}
        counts, tree = self.counts, self.program.tree
        if tree is not None:
            # The function's result was found not to depend on the others.
            counts = dict.fromkeys(tree.species, jnp.zeros((), self.program.dtype)) | counts
        return call_propensity(node.value, self.time, counts, params)

    def _of_form(self, node: Expression) -> jax.Array:
        assert self.program.tree is not None
        form = self.program.tree.timed[node.value]
        leaves = {each: self.values[timed_name(node.value, each)] for each in form.leaves}
        laws = value_of(form.formula, leaves, self.program.dtype, self.time)
        return jnp.maximum(laws, 0).sum() if node.operator == SUM_OF_FORM else laws.min()

    def flip_time(self, reached: Expression) -> Clock:
        """When a `reached` node turns true, unless the state changes first."""
        if not reached.operands:
            return self.numbers.times[reached.value]
        time, t0 = self(reached.operands[0]), self.numbers.t0
        elapsed = clock.add(Clock(time, jnp.zeros_like(time)), Clock(-t0.high, -t0.low))
        return clock.nudge(elapsed, reached.value)
