"""One attempted step of one member, as a pure function."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.dde import crossings, explicit, stiff
from jaxsim.dde.control import MOST_SWEEPS, Attempt, Sweep, Tolerance, chosen_absolute
from jaxsim.dde.crossings import Cut, Flip
from jaxsim.dde.problem import Inputs, Task
from jaxsim.dde.reading import Dynamics, Moment, Notes
from jaxsim.dde.recording import Reads
from jaxsim.dde.schedule import SMOOTH, Schedule
from jaxsim.dde.store import Mark, Segment, Store, line, tie
from jaxsim.ensemble.status import Status


class Position(NamedTuple):
    time: jax.Array
    state: jax.Array
    size: jax.Array  # proposed for the next step
    slope: jax.Array
    fresh: jax.Array  # whether anything may have jumped since `slope` was computed
    loose: jax.Array  # whether held switches led a step outside the domain of a function
    rejected: jax.Array
    segment: Segment  # the newest, like `mark`; the store is a step behind
    mark: Mark
    cursors: jax.Array
    hints: jax.Array
    modes: jax.Array
    was_true: jax.Array
    given: jax.Array
    largest: jax.Array
    attempts: jax.Array
    status: jax.Array


class _Survey(NamedTuple):
    """What has to happen before time moves on."""

    flip: Flip
    fires: jax.Array
    state: jax.Array
    was_true: jax.Array
    status: jax.Array


def first_fault(faults: Mapping[Status, Any]) -> jax.Array:
    status = jnp.int32(0)
    for fault, found in reversed(list(faults.items())):
        status = jnp.where(found, jnp.int32(fault.value), status)
    return status


def with_tolerance(inputs: Inputs, largest: jax.Array) -> Inputs:
    """The inputs with `atol` settled, given the largest state so far."""
    rtol, atol, longest = lax.stop_gradient(inputs.settings)
    atol = jnp.where(jnp.isnan(atol), chosen_absolute(rtol, largest), atol + 1e-30)
    return inputs._replace(settings=[rtol, atol, longest])


def take(
    task: Task, inputs: Inputs, schedule: Schedule, store: Store, old: Position
) -> tuple[Position, jax.Array, jax.Array]:
    """The new position, whether it has a new segment, and whether it has a new mark."""
    problem, time, no = task.problem, old.time, jnp.bool_(False)
    largest = lax.stop_gradient(jnp.maximum(old.largest, _magnitude(task, old.state)))
    inputs = with_tolerance(inputs, largest)
    rtol, limits = inputs.settings[0], Tolerance(*inputs.settings[:2])
    held = Dynamics(
        problem,
        inputs,
        store,
        time,
        old.cursors,
        old.modes,
        task.lockstep,
        schedule.infusion(old.given),
    )
    notes = Notes(old.hints, schedule.lags, no, no)
    stop = schedule.next_stop(store, old.cursors, old.given)
    survey = _survey(held, old, notes, stop.time - time <= tie(time, inputs.t0))
    acts = survey.flip.due | survey.fires

    room, proposal = stop.time - time, _proposal(task, inputs, schedule, old)
    lands = ~acts & (room <= 1.05 * proposal)
    # A stop that rounding puts just behind us still gives the step its derivative.
    size = jnp.where(lands, room - lax.stop_gradient(jnp.minimum(room, 0)), proposal)
    size = jnp.where(acts, survey.flip.size, size)
    last = old.segment
    secant = jnp.where(
        old.fresh | (last.size == 0), 0, last.terms[1] / jnp.where(last.size > 0, last.size, 1)
    )
    guess = Sweep(line(time, size, old.state, secant), old.slope, old.slope, notes)
    dynamics = dataclasses.replace(held, loose=old.loose) if problem.switches else held
    attempt = (stiff if task.stiff else explicit).attempt(dynamics, guess, old.fresh, limits)
    segment, notes = attempt.sweep.segment, attempt.sweep.notes
    accepted = attempt.excess <= 1

    end, cut = time + size, Cut(no, time, no)
    state = segment.end
    if problem.has_crossings:
        cut = crossings.first_crossing(held, segment, end, notes, accepted & (size > 0))
        short = cut.found & (cut.time < end)
        offset = lax.stop_gradient(cut.time - time)
        end = jnp.where(short, time + offset, end)
        state, lands = jnp.where(short, segment.at(time, offset), state), lands & ~short
    order = jnp.where(survey.fires, 0, jnp.where(acts, survey.flip.order, SMOOTH))
    mark = Mark(end, jnp.where(lands, stop.order, order), store.stored + 1)
    marked = accepted & schedule.worth_marking(mark, old.mark)
    moved = old._replace(
        time=end,
        state=jnp.where(survey.fires, survey.state, jnp.where(lands, state + stop.bolus, state)),
        slope=attempt.sweep.slope,
        fresh=acts | lands | cut.found,
        loose=no,
        segment=segment,
        mark=choose(marked, mark, old.mark),
        cursors=jnp.where(lands, stop.cursors, survey.flip.cursors),
        hints=notes.hints,
        modes=survey.flip.modes,
        was_true=survey.was_true,
        given=jnp.where(lands, stop.given, old.given),
    )
    new = choose(accepted, moved, old._replace(loose=old.loose | (attempt.excess == jnp.inf)))
    next_size = _next_size(task, old, lax.stop_gradient(size), attempt, cut.coarse, acts | lands)
    stuck = ~accepted & (next_size < 2 * tie(time, 0))
    wild = (attempt.excess == jnp.inf) | (_magnitude(task, old.state) >= largest) & jnp.any(
        jnp.abs(old.slope) * size > 1e-3 * largest
    )
    faults = {
        Status.BUFFER_FULL: notes.forgotten
        | jnp.any(store.marked - old.cursors >= task.capacity - 1)
        | task.dense & (store.stored >= task.capacity - 1),
        Status.NEGATIVE_LAG: accepted
        & ~cut.found
        & jnp.any(notes.lags < -tie(end, inputs.t0) - 100 * rtol * size),
        Status.BLOW_UP: stuck & wild,
        Status.TOLERANCE_NOT_MET: stuck,
        Status.STEP_LIMIT: old.attempts >= inputs.max_steps,
    }
    status = jnp.where(survey.status != 0, survey.status, first_fault(faults))
    new = new._replace(
        size=next_size,
        rejected=~accepted,
        largest=largest,
        attempts=old.attempts + 1,
        status=status,
    )
    return new, accepted, marked


def _magnitude(task: Task, state: jax.Array) -> jax.Array:
    states, counted = task.problem.states, np.ones(len(state), bool)
    for name in task.problem.unscaled:
        counted[states.span(name)] = False
    return jnp.where(counted, jnp.abs(state), 0).max()


def _proposal(task: Task, inputs: Inputs, schedule: Schedule, old: Position) -> jax.Array:
    size = jnp.minimum(old.size, inputs.settings[2])
    if task.problem.fixed_lags.any() and not task.stiff:
        # A step a little longer than a lag would need several sweeps, and gain less than they cost.
        shortest = jnp.where(task.problem.fixed_lags, schedule.lags, jnp.inf).min()
        size = jnp.where(size < 3 * shortest, jnp.minimum(size, shortest), size)
    # A whole number of the clock's smallest units, so that time and state advance together.
    return lax.stop_gradient(jnp.maximum((old.time + size) - old.time, tie(old.time, 0) / 4))


def _next_size(
    task: Task,
    old: Position,
    size: jax.Array,
    attempt: Attempt,
    coarse: jax.Array,
    imposed: jax.Array,
) -> jax.Array:
    watches_time = Reads.TIME in task.problem.switches
    cautious = old.rejected | (attempt.sweeps > MOST_SWEEPS * 2 // 3)
    most = jnp.where(coarse, 0.5, jnp.where(cautious, 1.0, 2.0 if watches_time else 8.0))
    factor = jnp.clip(0.9 * lax.stop_gradient(attempt.excess) ** -0.2, 0.1, most.astype(size.dtype))
    # A step that was cut short by a stop says little about how long the next may be.
    kept = imposed & (attempt.excess <= 1) & (factor >= 1)
    return jnp.where(kept, jnp.maximum(size * factor, old.size), size * factor)


def _survey(dynamics: Dynamics, old: Position, notes: Notes, stop_is_due: jax.Array) -> _Survey:
    problem, inputs = dynamics.problem, dynamics.inputs
    quiet = _Survey(
        crossings.no_flip(dynamics), jnp.bool_(False), old.state, old.was_true, jnp.int32(0)
    )
    if not (problem.has_crossings or problem.fires_at_start):
        return quiet

    def look() -> _Survey:
        flip, truths = crossings.next_flip(dynamics, old.state, notes)
        flip = flip._replace(size=jnp.where(flip.due, flip.size, 0))
        if not problem.fires_at_start:
            return quiet._replace(flip=flip)
        # Events go last at any one time, and see all else that happens at it.
        truths = jnp.where(flip.due | stop_is_due, old.was_true, truths)
        triggered = truths & ~old.was_true
        still = line(old.time, 0 * old.time, old.state, 0 * old.state)
        moment = Moment(problem, inputs, dynamics.store, still, old.time)
        state, fires = moment.call("fire", old.state, triggered), triggered.any()
        faults = {Status.NEGATIVE_LAG: moment.negative, Status.BUFFER_FULL: moment.forgotten}
        return _Survey(flip, fires, state, truths, jnp.where(fires, first_fault(faults), 0))

    return lax.cond(old.fresh, look, lambda: quiet)
