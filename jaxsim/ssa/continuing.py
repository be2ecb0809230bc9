"""Runs that continue: a `State` from how replicates ended, and the start of the next run from it.

A replicate halts with its clock at its last event, and its next reaction proposed for after the
end. With the same key and parameters it makes that proposal again, as an unbroken run would. With
any other, the proposal cannot be used: its wait is known to be long. Waits have no memory, so the
clock then moves to the end of the earlier run, and the next uniforms are drawn.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsim.backend.division import with_exact_division
from jaxsim.ensemble import clock
from jaxsim.ensemble.chunks import Chunk
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.keys import replicate_key, threefry
from jaxsim.model.caching import cached_per_model
from jaxsim.model.definition import Definition
from jaxsim.model.errors import Argument, ModelError
from jaxsim.model.values import Array, PyTree, array_module, compute, is_traced, magnitude
from jaxsim.network.continuing import Earlier, names_of
from jaxsim.network.planning import Plan
from jaxsim.network.program import Program
from jaxsim.network.request import Request
from jaxsim.network.table import plan_for
from jaxsim.results import provenance
from jaxsim.results.sizes import padded
from jaxsim.results.state import (
    UNUSED,
    State,
    StateFields,
    as_flags,
    given_parameters,
    has_unchanged_delays,
    in_three_parts,
    pack,
    unpack,
)
from jaxsim.ssa.blocks import Stepping
from jaxsim.ssa.loop import Final, PerReplicate
from jaxsim.ssa.state import Batches, Entry, Leaping, Resumed, start
from jaxsim.version import __version__

_NEVER = np.array(1e30)  # later than any dose, and finite, to be divided by an interval
_ENTRIES_AT_THE_START = 128  # of each queue. A state with more has a loop compiled for it.


class Continuation(NamedTuple):
    """What the engine starts from in a run that continues, besides the counts of the species."""

    resumed: Resumed
    variables: dict[str, Array]
    counts: list[Array]  # by completion
    queues: tuple[Entry, ...]
    valid: Array  # whether each replicate can go on


def plan_of(request: Request) -> Plan:
    """The plan of a run, with heaps for queues if new completions may overtake pending ones.

    They may if the run continues with a fixed delay that has been shortened.
    """
    plan, earlier = plan_for(request.definition, request.dtype, request.algorithm), request.earlier
    program = plan.program
    if earlier is None or not program.queues or has_unchanged_delays(earlier.state):
        return plan
    delays = [compute(each.formula, request.values.by_name, request.t0) for each in plan.delays]
    if is_traced(earlier.state, delays):
        # A heap would cancel another completion than a ring, and so leave the unbroken path.
        needs_heaps = not program.cancels
    else:
        for queue, apart in _batches_stay_apart(program, unpack(earlier.state), delays):
            if not apart.all():
                raise ModelError(
                    f"the delay of {plan.delays[queue].source} cannot be shortened in a run that "
                    "continues with ",
                    Argument("algorithm", "leap"),
                )
        needs_heaps = not program.heaps and not _in_order(earlier, delays).all()
    if program.heaps or not needs_heaps:
        return plan
    return dataclasses.replace(plan, program=dataclasses.replace(program, heaps=True))


def _batched_queues(program: Program) -> list[int]:
    return [program.completions[index].queue for index in program.batched]


def _batches_stay_apart(
    program: Program, saved: StateFields, delays: Sequence[Array]
) -> list[tuple[int, Array]]:
    """For each queue of batches, whether its new ones would complete after those that it has.

    Only one batch of a reaction can be completing at a time. An exact run has left none.
    """
    return [
        (queue, saved.end[:, 0] + delays[queue] >= last * (1 - 1e-6))
        for queue, last in zip(_batched_queues(program), saved.batch_ends.T, strict=False)
    ]


def _in_order(earlier: Earlier, delays: Sequence[Array]) -> Array:
    """Whether each replicate's queues are sorted, and would stay so."""
    xp = array_module(earlier.state, delays)
    dtype = "float64" if xp is np else earlier.dtype
    saved = unpack(earlier.state, dtype)
    latest = xp.stack([saved.end.sum(-1) + delay for delay in delays], 1)[..., None]
    used = np.arange(saved.due.shape[2])[None, None] < saved.lengths[..., None]
    due = xp.concatenate([xp.where(used, saved.due.sum(-1), latest), latest], 2)
    return (due[..., :-1] <= due[..., 1:] * (1 + 4 * np.finfo(dtype).eps)).all((1, 2))


@cached_per_model
def _checksum(definition: Definition) -> int:
    described = json.dumps(provenance.describe(definition), default=str)
    return zlib.crc32((described + provenance.fingerprint(definition)).encode())


def _signature(program: Program, request: Request) -> Array:
    """Two words for each replicate, which change with its key, parameters, model and release."""
    definition, values, size = request.declared, request.values, len(request.replicates)
    method = f"{__version__} {program.dtype} {request.algorithm} {request.tolerance}"
    salt = zlib.crc32(method.encode(), _checksum(definition))

    def hashed(numbers: Array, places: np.ndarray) -> list[Array]:
        fraction, exponent = array_module(numbers).frexp(numbers.astype(float))
        words = fraction.astype(np.float32).view(np.uint32), exponent.astype(np.uint32)
        found = threefry(words, (places.astype(np.uint32)[None], np.uint32(salt)))
        return [each.sum(1, dtype=np.uint32) for each in found]

    # Values that all replicates share are hashed together, which is quicker.
    parts, shared, places, count = [], [np.zeros(1)], [np.arange(1)], 1
    for name in definition.parameters:
        value, rows = values.by_name[name], size if name in values.batched else 1
        own = count + np.arange(value.size // rows)
        count += len(own)
        if rows > 1 or is_traced(value):
            parts.append(hashed(value.reshape(rows, -1), own))
        else:
            shared, places = [*shared, np.ravel(value)], [*places, own]
    parts.append(hashed(np.concatenate(shared)[None], np.concatenate(places)))
    key, numbers = jax.random.key_data(request.key), np.array(request.replicates)
    parts.append([*replicate_key(key if is_traced(key) else np.asarray(key), numbers)])
    words = array_module(parts).stack([sum(each) for each in zip(*parts, strict=True)], 1)
    return words.view(np.int32)


def _doses_by(request: Request, t0: Array, end: Array, inclusive: Array) -> dict[str, Array]:
    """The doses' variables at `end`, which is a clock's reading just after an output time."""
    margin = 4 * clock.AFTER_EVERYTHING * (magnitude(end) + magnitude(t0 + end) * 2.0**-10 + 1e-18)
    return request.doses.until(t0 + end - margin * ~inclusive) if request.doses else {}


def continuation(program: Program, request: Request, delays: Sequence[Array]) -> Continuation:
    """The start of a run, from the state that it was given."""
    earlier, dtype = request.earlier, program.dtype
    assert earlier is not None
    # The engine's records are typed as it sees them, traced; these may still be on the host.
    saved: Any = unpack(earlier.state, dtype)
    names = names_of(request.declared, program.leaps)
    same = (_signature(program, request) == saved.signature).all(1)
    xp = array_module(same, request.values.by_name)

    variables = _doses_by(request, earlier.t0, saved.end.sum(-1), saved.dosed_at_end)
    for index, name in enumerate(names.variables):
        value, first = saved.variables[:, index], saved.variable_starts[:, index]
        # A parameter that events set keeps its value, unless the call gives it a new start.
        new = request.values.by_name[name].astype(dtype) if name in earlier.given else first
        variables[name] = xp.where(new.astype(np.float32) == first.astype(np.float32), value, new)
    dose_triggers = [np.False_] * (len(program.events) - len(names.events))
    resumed = Resumed(
        Clock(*xp.where(same[:, None], saved.clock, saved.end).T),
        saved.steps + ~same,
        (*dose_triggers, *saved.was_true.T),
        saved.window,
        _resumed_leaping(program, saved, same) if saved.exact_steps.size else None,
        tuple(saved.lengths.T) if program.batched else None,
    )

    valid = earlier.valid
    if program.queues and not (program.heaps or has_unchanged_delays(earlier.state)):
        valid = valid & _in_order(earlier, delays)
    for _, apart in _batches_stay_apart(program, saved, delays):
        valid = valid & apart
    queues = tuple(_entries(program, saved, queue) for queue in range(len(program.queues)))
    return Continuation(resumed, variables, list(saved.pending.T), queues, valid)


def _entries(program: Program, saved: Any, queue: int) -> Entry:
    due, xp = saved.due[:, queue], array_module(saved)
    completion, size, span = (
        field[:, queue] if field.size else None
        for field in (saved.completion, saved.size, saved.span)
    )
    if program.batched:  # The earlier run may have been exact.
        size = xp.ones(due.shape[:2], np.int32) if size is None else size
        span = xp.zeros(due.shape[:2], program.dtype) if span is None else span
    return Entry(Clock(due[..., 0], due[..., 1]), completion, size, span)


def _resumed_leaping(program: Program, saved: Any, same: Array) -> Leaping:
    batches = tuple(
        Batches(
            saved.batch_count[:, index],
            Clock(*saved.batch_due[:, index].T),
            saved.batch_span[:, index],
            # A rate that matches no propensity closes the batch, whose delay may have changed.
            array_module(same).where(same, saved.batch_rate[:, index], -1).astype(program.dtype),
            saved.batch_flowing[:, index],
            Clock(*saved.batch_until[:, index].T),
        )
        for index in range(len(program.batched))
    )
    return Leaping(saved.exact_steps, saved.outstanding, batches)


def in_one_layout(stepping: Stepping, program: Program, everything: Chunk, slots: int) -> Chunk:
    """The same inputs, shaped alike for a first run and for those that continue it.

    They then share a compiled loop. A first run is resumed from its own start.
    """
    own, rows = everything.per_replicate, int(everything.count)
    if own.resumed is None:
        first = _at_the_start(stepping, program, everything.batched, own)
        own = own._replace(resumed=jax.device_get(first))

    def spread(leaf: Array) -> np.ndarray:
        return np.broadcast_to(leaf, rows)

    def widened(part: Array) -> np.ndarray:
        width = max(part.shape[-1], min(slots, _ENTRIES_AT_THE_START))
        return np.broadcast_to(padded(part, width, -1, blank=0), (rows, width))

    counts, variables, resumed, limit = jax.tree.map(
        spread, (own.counts, own.variables, own.resumed, own.numbers.step_limit)
    )
    pending = jax.tree.map(widened, own.pending)
    own = PerReplicate(own.numbers._replace(step_limit=limit), counts, variables, pending, resumed)
    before = jax.tree.unflatten(jax.tree.structure(everything.per_replicate), everything.batched)
    flags = jax.tree.map(lambda _: True, own)._replace(
        numbers=before.numbers._replace(step_limit=True)
    )
    return dataclasses.replace(everything, per_replicate=own, batched=tuple(jax.tree.leaves(flags)))


@jax.jit(static_argnums=(0, 1, 2))
def _at_the_start(
    stepping: Stepping, program: Program, batched: tuple[bool, ...], own: PerReplicate
) -> Resumed:
    def one(own: PerReplicate) -> Resumed:
        state = start(program, own.numbers, own.counts, own.variables)
        state = stepping.start(program, state) if stepping.start else state
        return Resumed(
            state.clock,
            state.steps,
            state.event_state.was_true if state.event_state else (),
            jnp.ones((), program.dtype) if state.window is None else state.window,
            state.leaping,
            tuple(queue.tail for queue in state.queues) if program.batched else None,
        )

    axes = jax.tree.unflatten(jax.tree.structure(own), [0 if x else None for x in batched])
    return with_exact_division(lambda: (jax.vmap(one, (axes,)) if any(batched) else one)(own))


def saved_state(
    plan: Plan, request: Request, final: Final, status: Array, idle: Mapping[str, Array]
) -> State:
    """The `State` in which a run has ended. `idle` has the counts of species that it left out."""
    program, values, xp = plan.program, request.values.by_name, array_module(final)
    state, entries = jax.tree.map(xp.asarray, final)
    names, dtype = names_of(request.declared, program.leaps), program.dtype

    def by_row(tree: PyTree, dtype: DTypeLike | None = None) -> Array:
        """An axis of replicates, and then one for each level of tuples or lists."""
        if isinstance(tree, tuple | list):
            return xp.stack([by_row(each, dtype) for each in tree], 1) if tree else UNUSED
        return xp.broadcast_to(xp.asarray(tree, dtype), len(request.replicates))

    counts = dict(zip(program.species, state.counts, strict=False)) | dict(idle)
    if program.tree is not None:
        counts |= dict(zip(program.tree.species, state.table_counts.counts.T, strict=False))
    pending = by_row(state.counts[len(program.species) :], np.int32)
    lengths = by_row([queue.tail - queue.head for queue in state.queues], np.int32)
    if program.tree is not None and program.completions:
        pending, lengths, *_ = state.table_counts.queues
    end = clock.elapsed(request.times[-1], request.t0, dtype, clock.AFTER_EVERYTHING)
    before_end, by_end, in_all = _doses_given(request, end.high + end.low)
    with jax.enable_x64(True):
        parameters = by_row([values[name] for name in names.parameters], np.float64)
        params, params_not_kept = _given_parameters(request, names.parameters)
    saved = StateFields(
        status=by_row(status),
        steps=state.steps,
        signature=_signature(program, request),
        t0=by_row(in_three_parts(request.t0)),
        time=by_row(in_three_parts(request.times[-1])),
        clock=by_row(state.clock, dtype),
        end=by_row(end, dtype),
        window=by_row(state.window if program.timed else 1, dtype),
        dosed_at_end=by_row(before_end != by_end),
        doses_to_come=by_row(in_all > by_end),
        params=params,
        params_not_kept=params_not_kept,
        counts=xp.maximum(by_row([counts[name] for name in names.species], np.int32), 0),
        pending=xp.maximum(pending, 0),
        variables=by_row(state.variables[: len(names.variables)], dtype),
        variable_starts=by_row([values[name] for name in names.variables], dtype),
        parameters=parameters,
        was_true=by_row(state.event_state.was_true[-len(names.events) :] if names.events else ()),
    )
    if entries is not None:
        lengths = xp.where(saved.status[:, None] == 0, lengths, 0)
        used = np.arange(entries.due.high.shape[2])[None, None] < lengths[..., None]
        due, completion, size, span = jax.tree.map(lambda part: xp.where(used, part, 0), entries)
        saved = saved._replace(
            lengths=lengths, due=xp.stack(due, 3), completion=completion, size=size, span=span
        )
    if program.leaps:
        batches, queues = state.leaping.batches, _batched_queues(program)
        delays = [compute(plan.delays[queue].formula, values, request.t0) for queue in queues]
        saved = saved._replace(
            exact_steps=state.leaping.exact_steps,
            outstanding=state.leaping.outstanding,
            batch_count=by_row([each.count for each in batches]),
            batch_due=by_row([each.due for each in batches]),
            batch_span=by_row([each.span for each in batches]),
            batch_rate=by_row([each.rate for each in batches]),
            batch_flowing=by_row([each.flowing for each in batches]),
            batch_until=by_row([each.until for each in batches]),
            batch_ends=by_row([end.high + delay for delay in delays], dtype),
        )
    return pack(saved, names)


def _doses_given(request: Request, end: Array) -> list[Array | int]:
    """How many doses there are before the last output time, up to and at it, and in all."""
    if not request.doses:
        return [0, 0, 0]
    states = [_doses_by(request, request.t0, end, np.array(at_end)) for at_end in (False, True)]
    return [sum(request.doses.counts_in(each)) for each in (*states, request.doses.until(_NEVER))]


def _given_parameters(request: Request, drawn: Sequence[str]) -> tuple[dict[str, Array], Array]:
    """The values from `params=`, in this run or an earlier one, and flags for any left out."""
    values, earlier, rows = request.values, request.earlier, len(request.replicates)
    parameters = request.declared.parameters
    kept = given = values.overridden.intersection(parameters).difference(drawn)
    if earlier and is_traced(earlier.state):  # The carry of a `scan` cannot gain leaves.
        kept = given.intersection(given_parameters(earlier.state))
    arrays = {}
    for name in kept:
        value = values.by_name[name].astype(np.float64)
        shape = value.shape if name in values.batched else (rows, *value.shape)
        arrays[name] = array_module(value).broadcast_to(value, shape)
    return arrays, np.tile(as_flags(parameters, given - kept), (rows, 1))
