"""The solve of one member: steps, accepted or rejected, until the last output is written."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.control import anywhere, choose
from jaxsim.backend.interrupts import limit_at
from jaxsim.dde.equations.problem import Inputs, Task, with_constants
from jaxsim.dde.solver import step, stillness
from jaxsim.dde.solver.discontinuities import Schedule
from jaxsim.dde.solver.error_control import smallest_rtol
from jaxsim.dde.solver.evaluation import Dynamics, Notes, PointEvaluator
from jaxsim.dde.solver.past import Breakpoint, Perturbation, Store, empty_store, line, tie
from jaxsim.dde.solver.step import Decisions, Position
from jaxsim.ensemble.clock import AFTER_EVERYTHING
from jaxsim.model.arguments import in_order
from jaxsim.network.event_queue import empty_queue
from jaxsim.results.names import NEVER, STOPPED_AT
from jaxsim.results.status import Status

_FIRST_STEP = 1e-4  # of the whole span
_OUTPUTS_AT_ONCE = 16  # on an accelerator, where each turn of a loop is a trip to the host

_Loop = TypeVar("_Loop")
_Written = tuple[jax.Array, jax.Array, jax.Array]  # the outputs, how many there are, and a status


class SolveEnding(NamedTuple):
    """How and when a member's solve ended, and how many outputs it had `recorded`."""

    status: jax.Array
    time: jax.Array
    attempts: jax.Array
    steps: jax.Array
    recorded: jax.Array


class Solved(NamedTuple):
    """A member's outputs, its steps if they are kept, and how it ended."""

    values: jax.Array  # (outputs, states and then derived outputs)
    store: Store | None
    ending: SolveEnding
    largest: jax.Array | None = None  # of each state, to judge a steady state and a rounding by
    stiff: jax.Array | None = None  # whether the stiff method solved it


class _SolveCarry(NamedTuple):
    position: Position
    store: Store
    values: jax.Array
    recorded: jax.Array


def solve_member(task: Task, inputs: Inputs) -> Solved:
    """Solve one member from its start to its last output, or until it fails."""
    problem, outputs = task.problem, inputs.outputs
    inputs = with_constants(problem, inputs)
    store = empty_store(task.capacity, problem.states.size, problem.dtype)
    # The spare row takes what an idle member writes.
    values = jnp.full((len(outputs) + 1, problem.columns.size), jnp.nan, problem.dtype)
    position, schedule = begin(task, inputs, store)

    def unfinished(carry: _SolveCarry) -> jax.Array:
        return (carry.position.status == 0) & (carry.recorded < len(outputs))

    def advance(carry: _SolveCarry) -> _SolveCarry:
        before = carry.position
        store = carry.store.with_latest(before.segment, before.breakpoint, task.writes_in_a_loop)
        after, taken = step.take(task, inputs, schedule, store, before)
        if task.lockstep:
            live = unfinished(carry)
            after, taken = choose(live, after, before), Decisions(*(live & x for x in taken))
        carry = carry._replace(position=after, store=store)
        carry = _record(task, inputs, carry, taken.accepted)
        return carry._replace(store=counted(store, taken))

    first = _SolveCarry(position, store, values, jnp.int32(0))
    position, store, values, recorded = _while(task, unfinished, advance, first)
    time = lax.stop_gradient(position.time)
    ending = SolveEnding(position.status, time, position.attempts, store.stored, recorded)
    kept = store.with_latest(position.segment, position.breakpoint) if task.dense else None
    largest = lax.stop_gradient(position.largest)
    return Solved(values[:-1], kept, ending, largest, jnp.bool_(task.stiff))


def counted(store: Store, taken: Decisions) -> Store:
    """The store with an attempt's segment and breakpoint counted, if it added them."""
    return store._replace(
        stored=store.stored + taken.accepted,
        breakpoints_stored=store.breakpoints_stored + taken.adds_breakpoint,
    )


def _simultaneous(time: jax.Array, t0: jax.Array) -> jax.Array:
    """An output includes what happens this soon after it, as it does in a stochastic run."""
    return tie(time, t0) + AFTER_EVERYTHING * lax.stop_gradient(time + jnp.abs(t0) * 2.0**-10)


def _while(
    task: Task,
    condition: Callable[[_Loop], jax.Array],
    body: Callable[[_Loop], _Loop],
    first: _Loop,
) -> _Loop:
    if not task.lockstep:
        return lax.while_loop(condition, body, first)
    return lax.while_loop(lambda carry: anywhere(condition(carry)), body, first)


def begin(task: Task, inputs: Inputs, store: Store) -> tuple[Position, Schedule]:
    """The position at the start, from inputs that have their constants."""
    problem, dtype = task.problem, task.problem.dtype
    time, none, lags = jnp.zeros((), dtype), jnp.int32(0), len(problem.lags)
    nothing = jnp.zeros(problem.states.size, dtype)
    past = PointEvaluator(problem, inputs, store, line(time, time, nothing, nothing), time)
    state = past.call("history", nothing)
    for name, value in inputs.initial.items():
        start = problem.states.span(name).start
        state = lax.dynamic_update_slice_in_dim(state, jnp.ravel(value).astype(dtype), start, 0)
    segment, cursors = line(time, time, state, nothing), jnp.zeros(lags, jnp.int32)
    notes = Notes(cursors, jnp.zeros(lags, dtype), jnp.bool_(False), jnp.bool_(False))
    modes = jnp.zeros(problem.switches, dtype)
    found = Dynamics(problem, inputs, store, time, cursors, modes, task.lockstep, loose=True)(
        time, state, segment, notes
    )
    last = lax.stop_gradient(inputs.outputs[-1])
    schedule = Schedule(task, inputs, found.notes.lags, last + 4 * _simultaneous(last, inputs.t0))
    rtol, atol, longest = inputs.accuracy
    valid = True if inputs.doses is None or inputs.doses.valid is None else inputs.doses.valid != 0
    faults = {
        Status.BAD_ARGUMENT: ~(in_order(inputs.outputs, time) & valid & (longest > 0)),
        Status.TOLERANCE_NOT_MET: ~(rtol >= smallest_rtol(dtype)) | jnp.any(atol < 0),
        Status.NEGATIVE_LAG: jnp.any(~(found.notes.lags >= 0)),
        Status.STEP_LIMIT: limit_at(inputs.max_steps, none) == 0,  # a member that is not wanted
    }
    pairs = zip(found.truths, problem.events, strict=True)
    was_true = [truth & (not event.fires_at_start) for truth, event in pairs]
    position = Position(
        time=time,
        state=state,
        size=_FIRST_STEP * schedule.end,
        slope=nothing,
        fresh=jnp.bool_(True),
        loose=jnp.bool_(False),
        rejected=jnp.bool_(False),
        segment=segment,
        breakpoint=Breakpoint(time, none, none),
        cursors=cursors,
        hints=cursors,
        lags=None if problem.fixed_lags.all() else lax.stop_gradient(found.notes.lags),
        modes=lax.stop_gradient(found.switches.value),
        signals=jnp.zeros(len(problem.signals), dtype) if len(problem.signals) else None,
        queue=empty_queue(problem.events, was_true, dtype) if problem.events else None,
        given=schedule.dosing.start() if schedule.dosing else None,
        largest=nothing,
        was_negative=state < 0 if problem.may_regrow.any() else None,
        noise=nothing,
        lost=nothing if dtype == np.float32 else None,
        memory=step.method_of(task).first_memory(task),
        milestone=time,
        aligned=jnp.bool_(False) if len(task.directions) > 1 and problem.has_crossings else None,
        attempts=none,
        status=step.first_fault(faults),
    )
    if inputs.rests_from is not None:
        still = stillness.Stillness(time, lax.stop_gradient(state), jnp.bool_(False))
        position = position._replace(size=time + stillness.FIRST_STEP, still=still)
    return position, schedule


def _has_stopped(task: Task, position: Position) -> jax.Array | bool:
    if position.still is not None:
        return position.still.reached
    states = task.problem.states
    return STOPPED_AT in states.names and states.part(position.state, STOPPED_AT) < NEVER / 2


def _output_time(inputs: Inputs, index: jax.Array | int) -> jax.Array:
    return lax.dynamic_index_in_dim(inputs.outputs, index, 0, False, allow_negative_indices=False)


def is_past_output(
    task: Task, inputs: Inputs, position: Position, index: jax.Array | int
) -> jax.Array:
    """An output at the very end of a step waits for what happens there, unless it goes first."""
    time = _output_time(inputs, index)
    past = (time + _simultaneous(time, inputs.t0) < position.time) | _has_stopped(task, position)
    return past | (index < position.given.outputs_before) if position.given else past


def output_row(
    task: Task,
    inputs: Inputs,
    store: Store,
    position: Position,
    time: jax.Array,
    perturbations: Perturbation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The states and derived outputs at a time within the latest step, and a status.

    After a stop, every output that is left holds the state there.
    """
    row = position.segment.at(time, 0)
    if not isinstance(stopped := _has_stopped(task, position), bool):
        row, time = choose(stopped, (position.state, position.time), (row, time))
    if not task.problem.observed.size:
        return row, jnp.int32(0)
    settled = step.with_tolerance(inputs, position.largest)
    evaluator = PointEvaluator(task.problem, settled, store, position.segment, time, perturbations)
    row = jnp.concatenate([row, evaluator.call("observe", row)])
    faults = {Status.NEGATIVE_LAG: evaluator.negative, Status.BUFFER_FULL: evaluator.forgotten}
    return row, step.first_fault(faults)


def _record(task: Task, inputs: Inputs, carry: _SolveCarry, accepted: jax.Array) -> _SolveCarry:
    """Write the outputs that the step covered."""
    position, outputs = carry.position, inputs.outputs

    def row_at(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        return output_row(task, inputs, carry.store, position, _output_time(inputs, index))

    def covered(index: jax.Array, status: jax.Array) -> jax.Array:
        reached = is_past_output(task, inputs, position, index)
        return accepted & (index < len(outputs)) & reached & (status == 0)

    def write(loop: _Written) -> _Written:
        values, index, status = loop
        due, (row, fault) = covered(index, status), row_at(index)
        status = jnp.where(due, fault, status)
        due &= status == 0
        place = jnp.where(due, index, len(outputs))
        values = lax.dynamic_update_index_in_dim(
            values, row, place, 0, allow_negative_indices=False
        )
        return values, index + due, status

    def write_several(loop: _Written) -> _Written:
        values, index, status = loop
        indexes = index + jnp.arange(_OUTPUTS_AT_ONCE, dtype=jnp.int32)
        due = jax.vmap(covered, (0, None))(indexes, status)
        rows = jax.vmap(row_at)(indexes)[0]
        values = values.at[jnp.where(due, indexes, len(values))].set(rows, mode="drop")
        return values, index + due.sum(dtype=jnp.int32), status

    # A derived output can fail, which must stop those after it.
    body = write_several if task.lockstep and not task.problem.observed.size else write
    first = (carry.values, carry.recorded, position.status)
    values, recorded, status = _while(task, lambda loop: covered(*loop[1:]), body, first)
    return _SolveCarry(position._replace(status=status), carry.store, values, recorded)
