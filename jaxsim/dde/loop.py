"""The solve of one member: steps, accepted or rejected, until the last output is written."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxsim.backend.control import anywhere, choose
from jaxsim.backend.hints import one_cpu_kernel
from jaxsim.dde import step
from jaxsim.dde.discontinuities import Schedule
from jaxsim.dde.evaluation import Dynamics, Moment, Notes
from jaxsim.dde.past import Breakpoint, Store, empty_store, line, tie
from jaxsim.dde.problem import Inputs, Task
from jaxsim.dde.step import Position
from jaxsim.ensemble.clock import AFTER_EVERYTHING
from jaxsim.model.arguments import in_order
from jaxsim.model.values import PyTree
from jaxsim.network.event_queue import empty_queue
from jaxsim.results.status import Status

_FIRST_STEP = 1e-4  # of the whole span
_OUTPUTS_AT_ONCE = 16  # on an accelerator, where each turn of a loop is a trip to the host


class Ending(NamedTuple):
    status: jax.Array
    time: jax.Array
    attempts: jax.Array
    steps: jax.Array
    recorded: jax.Array


class Solved(NamedTuple):
    values: jax.Array  # (outputs, states and then derived outputs)
    store: Store | None
    ending: Ending


class _Carry(NamedTuple):
    position: Position
    store: Store
    values: jax.Array
    recorded: jax.Array


def smallest_rtol(dtype: DTypeLike) -> float:
    return 4 * float(np.finfo(dtype).eps)


def solve_member(task: Task, inputs: Inputs) -> Solved:
    problem, outputs = task.problem, inputs.outputs
    # A zero that has a derivative, so that the derivatives' buffers are made outside the kernel.
    zero = sum(
        (0 * jnp.where(False, x, 0).sum() for x in _reals(inputs)), jnp.zeros_like(inputs.t0)
    )
    store = empty_store(task.capacity, problem.states.size, zero)
    width = problem.states.size + problem.observed.size
    # The spare row takes what an idle member writes.
    values = jnp.broadcast_to(zero + jnp.nan, (len(outputs) + 1, width))

    def run() -> _Carry:
        position, schedule = _begin(task, inputs, store)

        def unfinished(carry: _Carry) -> jax.Array:
            return (carry.position.status == 0) & (carry.recorded < len(outputs))

        def advance(carry: _Carry) -> _Carry:
            before = carry.position
            store = carry.store.with_latest(before.segment, before.breakpoint)
            after, accepted, adds_breakpoint = step.take(task, inputs, schedule, store, before)
            if task.lockstep:
                live = unfinished(carry)
                after, accepted, adds_breakpoint = (
                    choose(live, after, before),
                    accepted & live,
                    adds_breakpoint & live,
                )
            carry = _record(task, inputs, carry._replace(position=after, store=store), accepted)
            counted = store._replace(
                stored=store.stored + accepted,
                breakpoints_stored=store.breakpoints_stored + adds_breakpoint,
            )
            return carry._replace(store=counted)

        return _while(task, unfinished, advance, _Carry(position, store, values, jnp.int32(0)))

    position, store, values, recorded = one_cpu_kernel(run) if task.one_kernel else run()
    status = position.status
    if task.dense:
        store = store.with_latest(position.segment, position.breakpoint)
    ending = Ending(
        status, lax.stop_gradient(position.time), position.attempts, store.stored, recorded
    )
    return Solved(values[:-1], store if task.dense else None, ending)


def _simultaneous(time: jax.Array, t0: jax.Array) -> jax.Array:
    """An output includes what happens this soon after it, as it does in a stochastic run."""
    return tie(time, t0) + AFTER_EVERYTHING * lax.stop_gradient(time + jnp.abs(t0) * 2.0**-10)


def _reals(inputs: Inputs) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(inputs) if x.dtype == inputs.t0.dtype]


def _while(
    task: Task, condition: Callable[[Any], Any], body: Callable[[Any], Any], first: Any
) -> Any:
    if not task.lockstep:
        return lax.while_loop(condition, body, first)
    return lax.while_loop(lambda carry: anywhere(condition(carry)), body, first)


def _begin(task: Task, inputs: Inputs, store: Store) -> tuple[Position, Schedule]:
    problem, dtype = task.problem, task.problem.dtype
    time, none, lags = jnp.zeros((), dtype), jnp.int32(0), len(problem.lags)
    nothing = jnp.zeros(problem.states.size, dtype)
    past = Moment(problem, inputs, store, line(time, time, nothing, nothing), time)
    state = problem.states.join(
        problem.states.split(past.call("history", nothing)) | inputs.initial, dtype
    )
    segment, cursors = line(time, time, state, nothing), jnp.zeros(lags, jnp.int32)
    notes = Notes(cursors, jnp.zeros(lags, dtype), jnp.bool_(False), jnp.bool_(False))
    modes = jnp.zeros(len(problem.switches), dtype)
    found = Dynamics(problem, inputs, store, time, cursors, modes, task.lockstep, loose=True)(
        time, state, segment, notes
    )
    last = lax.stop_gradient(inputs.outputs[-1])
    schedule = Schedule(task, inputs, found.notes.lags, last + 4 * _simultaneous(last, inputs.t0))
    rtol, atol, longest = inputs.settings
    faults = {
        Status.BAD_ARGUMENT: ~(
            in_order(inputs.outputs, time) & schedule.is_valid() & (longest > 0)
        ),
        Status.TOLERANCE_NOT_MET: ~(rtol >= smallest_rtol(dtype)) | jnp.any(atol < 0),
        Status.NEGATIVE_LAG: jnp.any(~(found.notes.lags >= 0)),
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
        modes=lax.stop_gradient(found.switches.value),
        queue=empty_queue(problem.events, was_true, dtype) if problem.events else None,
        given=jnp.zeros((2, len(task.dosed)), jnp.int32),
        largest=nothing,
        noise=nothing,
        lost=nothing if dtype == np.float32 else None,
        attempts=none,
        status=step.first_fault(faults),
    )
    return position, schedule


def _record(task: Task, inputs: Inputs, carry: _Carry, accepted: jax.Array) -> _Carry:
    """Write the outputs that the step covered. One at its very end waits for what happens there."""
    position, outputs = carry.position, inputs.outputs

    def time_of(index: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(
            outputs, index, keepdims=False, allow_negative_indices=False
        )

    def covered(index: jax.Array, status: jax.Array) -> jax.Array:
        time = time_of(index)
        reached = (index < len(outputs)) & (time + _simultaneous(time, inputs.t0) < position.time)
        return accepted & reached & (status == 0)

    def write(loop: PyTree) -> Any:
        values, index, status = loop
        time, due = time_of(index), covered(index, status)
        row = position.segment.at(time, 0)
        if task.problem.observed.size:
            settled = step.with_tolerance(inputs, position.largest)
            moment = Moment(task.problem, settled, carry.store, position.segment, time)
            row = jnp.concatenate([row, moment.call("observe", row)])
            faults = {Status.NEGATIVE_LAG: moment.negative, Status.BUFFER_FULL: moment.forgotten}
            status = jnp.where(due, step.first_fault(faults), status)
        due &= status == 0
        place = jnp.where(due, index, len(outputs))
        values = lax.dynamic_update_index_in_dim(
            values, row, place, 0, allow_negative_indices=False
        )
        return values, index + due, status

    def write_several(loop: PyTree) -> Any:
        values, index, status = loop
        indexes = index + jnp.arange(_OUTPUTS_AT_ONCE, dtype=jnp.int32)
        due = jax.vmap(covered, (0, None))(indexes, status)
        rows = jax.vmap(lambda index: position.segment.at(time_of(index), 0))(indexes)
        values = values.at[jnp.where(due, indexes, len(values))].set(rows, mode="drop")
        return values, index + due.sum(dtype=jnp.int32), status

    # A derived output can fail, which must stop those after it.
    body = write_several if task.lockstep and not task.problem.observed.size else write
    first = (carry.values, carry.recorded, position.status)
    values, recorded, status = _while(task, lambda loop: covered(*loop[1:]), body, first)
    return _Carry(position._replace(status=status), carry.store, values, recorded)
