"""How a stochastic replicate fails: the tests in each step, the diagnosis, and the message.

A step only tests whether anything is wrong, which is cheap. `diagnose` finds the cause once the
replicate has halted.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsim.backend.control import choose
from jaxsim.ensemble.clock import Clock, to_float
from jaxsim.model.definition import Definition
from jaxsim.model.draws import is_random, requirements
from jaxsim.model.errors import Argument, Message, PythonOnly, ReplicateNumber, TraceAdvice
from jaxsim.model.values import Array
from jaxsim.network.program import Numbers, Program
from jaxsim.network.request import LARGEST_CAPACITY, Request
from jaxsim.network.timed_events import BAD_DELAY, ENDLESS
from jaxsim.results.status import Status
from jaxsim.ssa import table, thinning
from jaxsim.ssa.events import WHOLE_IN_SINGLE
from jaxsim.ssa.state import EVENTS, FAILED, Evaluator, ReplicateState


class Ending(NamedTuple):
    """How a replicate ended. An index is -1 where it does not apply."""

    status: jax.Array
    reaction: jax.Array
    event: jax.Array
    species: jax.Array
    propensity: jax.Array
    clock: Clock
    reactions: jax.Array
    recorded: jax.Array


def _limited_by_precision(program: Program) -> tuple[int, ...]:
    return program.needs_last_digit if program.dtype == "float32" else ()


def _room(program: Program, numbers: Numbers, state: ReplicateState) -> list[Array]:
    """One of these is negative if too many completions are pending. A table tests that itself."""
    if program.tree is not None:
        return []
    pending = list(state.counts[len(program.species) :])
    for index in program.batched:  # A batch takes one place.
        queue = state.queues[program.completions[index].queue]
        pending[index] = queue.tail - queue.head
    room = [numbers.capacity - count for count in pending]
    shared = (queue for queue, held in zip(state.queues, program.queues, strict=True) if held[1:])
    return room + [numbers.slots - (queue.tail - queue.head) for queue in shared]


def within_limits(program: Program, numbers: Numbers, state: ReplicateState) -> Array:
    """Whether the replicate has steps and room left, and has drawn nothing that is not valid."""
    room = _room(program, numbers, state)
    if state.fault is not None:
        room.append(-state.fault)
    return functools.reduce(operator.or_, room, numbers.step_limit - state.steps) >= 0


def state_is_sound(program: Program, state: ReplicateState) -> jax.Array:
    """Whether every count is in range, and no event has failed."""
    # A count that passes 2^31 wraps, so the sign bits show overflow too.
    sound = functools.reduce(operator.or_, state.counts, jnp.int32(0)) >= 0
    for species in _limited_by_precision(program):
        sound = sound & (state.counts[species] < WHOLE_IN_SINGLE)
    if state.event_state is not None:
        sound = sound & (state.event_state.status == 0)
    return sound


def _first_largest(values: jax.Array) -> jax.Array:
    # `argmax` cannot be lowered in double precision under a caller's single-precision `jit`.
    index = jnp.arange(len(values), dtype=jnp.int32)
    return jnp.where(values == values.max(), index, len(values) - 1).min()


def success(state: ReplicateState, recorded: jax.Array) -> Ending:
    """The ending of a replicate that did not fail."""
    none, zero = jnp.int32(-1), jnp.zeros_like(state.clock.high)
    return Ending(jnp.int32(0), none, none, none, zero, state.clock, state.reactions, recorded)


def diagnose(
    program: Program, numbers: Numbers, state: ReplicateState, recorded: jax.Array
) -> Ending:
    """Say why a replicate halted. Of several faults, the last one listed here is reported."""
    ending = fine = success(state, recorded)

    def report(condition: ArrayLike, status: ArrayLike, **details: ArrayLike) -> Ending:
        indexes: dict[str, Any] = {
            field: jnp.asarray(value, getattr(fine, field).dtype)
            for field, value in details.items()
        }
        return choose(condition, fine._replace(status=jnp.int32(status), **indexes), ending)

    if program.laws:
        by_reaction = functools.partial(table.by_reaction, program, numbers, state)
        propensities = table.declared_propensities(program, numbers, state)
        signs = by_reaction(
            lambda given: [Evaluator(program, given, state)(law.sign) for law in program.laws]
        )
        propensities = jnp.where((signs < 0) & (propensities == 0), signs, propensities)
        if program.timed:
            bounds = by_reaction(lambda given: thinning.upper_bounds(program, given, state))
            propensities = jnp.where((propensities >= 0).all(), bounds, propensities)
        worst = _first_largest(jnp.where(propensities >= 0, propensities, jnp.inf))
        ending = report(True, Status.BAD_PROPENSITY, reaction=worst, propensity=propensities[worst])
    ending = report(state.steps > numbers.step_limit, Status.EVENT_LIMIT)
    for index in _limited_by_precision(program):
        too_large = state.counts[index] >= WHOLE_IN_SINGLE
        species = table.declared_species(program, index)
        ending = report(too_large, Status.NEEDS_DOUBLE_PRECISION, species=species)
    if numbers.table and state.table_counts and program.tree and program.tree.needs_last_digit:
        exact = jnp.where(numbers.table.needs_last_digit, state.table_counts.counts, 0)
        too_large = exact.max() >= WHOLE_IN_SINGLE
        ending = report(too_large, Status.NEEDS_DOUBLE_PRECISION, species=_first_largest(exact))
    reaction = jnp.maximum(table.declared_action(state, state.last_reaction), -1)
    if state.counts or state.table_counts:
        counts = table.declared_counts(program, state)
        lowest, species = counts.min(), _first_largest(~counts)
        status = jnp.where(
            lowest < -(2**30), Status.COUNT_OVERFLOW.value, Status.NEGATIVE_COUNT.value
        )
        ending = report(lowest < 0, status, species=species, reaction=reaction)
    if state.queues:
        pending = counts[-len(program.completions) :]
        ending = report((pending < 0).any(), Status.NOTHING_TO_CANCEL, reaction=reaction)
        full = jnp.stack(_room(program, numbers, state)).min() < 0
        ending = report(full, Status.BUFFER_FULL, reaction=reaction)
    if state.fault is not None:
        ending = report(state.fault != 0, state.fault, reaction=reaction)
    if (event_state := state.event_state) is not None:
        event = jnp.where(state.last_reaction == EVENTS, event_state.last_event, -1)
        species = table.declared_species(program, event_state.subject)
        ending = report(event_state.status != 0, event_state.status, event=event, species=species)
    ending = report(numbers.step_limit < 0, Status.BAD_ARGUMENT)
    return choose(state.action == FAILED, ending, fine)


def describe_failure(request: Request, replicate: int, ending: Ending) -> str:
    """The message for a failed replicate of an ensemble, with how to replay it."""
    can_replay = request.algorithm != "leap"
    return Message(
        ReplicateNumber(replicate),
        " failed ",
        describe_fault(request, ending),
        _replay(request, replicate) if can_replay else "",
        PythonOnly(
            " With throw=False the other replicates are kept, and `status` marks the failed ones."
        ),
    )


def describe_fault(request: Request, ending: Ending) -> str:
    """When a replicate failed, why, and what to change."""
    time = float(request.t0) + float(to_float(ending.clock))
    return Message(
        f"at t = {time:.9g}: ",
        _cause(request.definition, ending, request.capacity, request.algorithm == "leap"),
    )


def _replay(request: Request, replicate: int) -> TraceAdvice:
    """The call, with the run's own variables standing for what is too long to print."""
    high, low = map(int, jax.random.key_data(request.key))
    key = f"jax.random.key({low})" if high == 0 and low < 2**31 else "key"
    return TraceAdvice(
        " To see its last steps, call jaxsim.trace(model, times, {}, last=20).",
        {"key": key, "replicate": str(replicate), **request.replay_arguments},
    )


def _cause(definition: Definition, ending: Ending, capacity: int | None, leaps: bool) -> str:
    status = Status(int(ending.status))
    species = (*definition.species, "")[min(int(ending.species), len(definition.species))]
    actions = (*definition.channels, *definition.delayed)
    channel = actions[ending.reaction] if ending.reaction >= 0 else None
    culprit = f"reaction {channel.label!r}" if channel else "a leap" if leaps else "the start"
    completing = channel is not None and ending.reaction >= len(definition.channels)
    if channel is not None and completing:
        # Counts are checked after a whole batch, whose last completion may be blameless.
        blameless = species and species not in channel.completion
        culprit = "a batch of completions" if blameless else f"the completion of {culprit}"
    if ending.event >= 0:
        label = event_label(definition, int(ending.event))
        culprit = label if ending.event >= len(definition.triggers) else f"event {label!r}"

    if status == Status.NEGATIVE_COUNT:
        advice = ""
        if completing:
            advice = " If another reaction removes what a completion needs, give that one cancels=."
        elif channel is not None:
            advice = " Its propensity must be zero whenever it lacks what it takes away."
            if channel.reactants.get(species, 0) > 1 and not definition.discrete_mass_action:
                advice += Message(
                    f" If its law is k*{species}*{species} and means k*{species}*({species} - 1), "
                    "load the model with ",
                    Argument("discrete_mass_action", True),
                    ".",
                )
        return Message(f"{culprit} would make the count of {species!r} negative.", advice)
    if status == Status.BAD_PROPENSITY:
        value = float(ending.propensity)
        if value < 0:
            return (
                f"the propensity of {culprit} is negative ({value:g}). Check its law and "
                "parameters; a net rate must be written as a forward and a reverse reaction."
            )
        if math.isinf(value) and channel and channel.law.operators & {"time", "function"}:
            return (
                f"the propensity of {culprit} is infinite or, if it reads the time, no finite "
                "bound can be proved for it here, as for sin(t) / t. Check its law and parameters."
            )
        size = "NaN" if math.isnan(value) else "infinite" if math.isinf(value) else f"{value:g}"
        advice = (
            Message(
                " If a term is beyond 1e30 or 1e-30, pass ", Argument("precision", "double"), "."
            )
            if ending.propensity.itemsize == 4
            else ""
        )
        return Message(
            f"the propensity of {culprit} is {size}. Check its law and parameters.", advice
        )
    if status == Status.BAD_DRAW:
        formulas = definition.triggers[ending.event].formulas
        if not any(map(is_random, formulas)):
            return f"{culprit} is one of several of equal priority, whose order is random."
        return f"{culprit} assigns NaN.{requirements(*formulas)}"
    if status == Status.BAD_DELAY and channel and channel.delay:
        return (
            f"the delay of {culprit}, {channel.delay!r}, came out negative or NaN."
            + requirements(channel.delay)
        )
    if status == Status.BAD_BURST and channel and channel.burst:
        return Message(
            f"the burst of {culprit}, {channel.burst.size!r}, is not a whole number from 0 to "
            "2^24, or to about 2^30 with ",
            Argument("precision", "double"),
            "." + requirements(channel.burst.size),
        )
    if status == Status.BUFFER_FULL and capacity is not None:
        return Message(
            f"{culprit} has more pending completions than ",
            Argument("capacity", capacity),
            " allows. Pass a larger one, such as ",
            Argument("capacity", 4 * capacity),
            ", or leave it out to have it chosen.",
        )
    return {
        Status.BUFFER_FULL: (
            f"{culprit} has more pending completions than the largest capacity, "
            f"{LARGEST_CAPACITY:,}. Check its rate and its delay."
        ),
        Status.NOTHING_TO_CANCEL: (
            Message(
                f"{culprit} cancels a completion, but none is pending. Its propensity must be "
                "zero then; if what it removes is there at the start, give those completions "
                "in ",
                Argument("pending="),
                ".",
            )
        ),
        Status.COUNT_OVERFLOW: (
            f"{culprit} makes the count of {species!r} overflow the largest, 2^31 - 1. "
            "End the run earlier, or check the rates."
        ),
        Status.EVENT_LIMIT: (
            Message(
                f"it reached the event limit after {int(ending.reactions):,} reactions. Raise ",
                Argument("max_events"),
                ", end the run earlier, or check the rates. At large counts, try ",
                Argument("algorithm", "leap"),
                ".",
            )
        ),
        Status.BAD_COUNT: (
            f"{culprit} sets {species!r} to a value that is not a whole number. "
            "Round it, for example with floor()."
        ),
        Status.BAD_ARGUMENT: "it had failed in the run that it continues.",
        Status.EVENT_LOOP: f"{ENDLESS}, the last being {culprit}.",
        Status.BAD_EVENT_DELAY: f"{culprit} {BAD_DELAY}.",
        Status.NEEDS_DOUBLE_PRECISION: (
            Message(
                f"a formula needs the last digit of {species!r}, which is too large for "
                "single precision. Pass ",
                Argument("precision", "double"),
                ".",
            )
        ),
    }[status]


def event_label(definition: Definition, number: int) -> str:
    """The name of an event. Doses are numbered on from the events."""
    events = definition.triggers
    return events[number].label if number < len(events) else f"dose {number - len(events)}"
