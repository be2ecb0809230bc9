"""The numbers of a stochastic run, checked and put in the form that its loop reads.

These are rates, delays, initial counts, and any completions that are already pending at the start.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsim.backend.devices import default_device
from jaxsim.ensemble import clock
from jaxsim.ensemble.chunks import Chunk
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.options import MAX_EVENTS
from jaxsim.model.arguments import LARGEST_COUNT, in_order
from jaxsim.model.errors import Argument, Message, ModelError, Phrase, ReplicateNumber
from jaxsim.model.reaction import describe_bad_delay
from jaxsim.model.values import Array, PyTree, array_module, compute, fits_in, is_traced, magnitude
from jaxsim.network.planning import Lifted, Plan
from jaxsim.network.program import TOLERANCE, Integers, MostlyShared, Numbers, Program, TableQueues
from jaxsim.network.request import LARGEST_CAPACITY, Request
from jaxsim.results.state import slots_in
from jaxsim.ssa.continuing import continuation
from jaxsim.ssa.delays import FEWEST_SLOTS
from jaxsim.ssa.loop import PerReplicate, Shared
from jaxsim.ssa.state import Entry

_FIRST_SLOTS, _FIRST_SLOTS_IN_ALL = 1024, 2**15


def whole_ensemble(plan: Plan, request: Request, slots: int, room: int = 0) -> Chunk:
    """The inputs of every replicate as one chunk, with room for at least `room` outputs."""
    times, t0, dtype = request.times, request.t0, plan.program.dtype
    if dtype == "float32" and not is_traced(times, t0) and times[-1] - t0 > 1e35:
        raise ModelError(
            "the run is too long for single precision; pass ", Argument("precision", "double")
        )
    own, batched = gather(plan, request, slots)
    if request.doses and is_traced(valid := request.doses.valid):
        own, batched = _failing_unless(valid, own, batched)
    outputs = clock.elapsed(times, t0, dtype, clock.AFTER_EVERYTHING)
    if room > len(times):
        outputs = jax.tree.map(lambda part: np.pad(part, (0, room - len(times)), "edge"), outputs)
    shared = Shared(outputs, np.int32(len(times)))
    first, count = np.int32(request.first), np.int32(request.values.size or 1)
    return Chunk(shared, own, first, count, batched, key=jax.random.key_data(request.key))


def _failing_unless(
    valid: Array, own: PerReplicate, batched: tuple[bool, ...]
) -> tuple[PerReplicate, tuple[bool, ...]]:
    def with_limit(tree: PerReplicate, limit: Any) -> PerReplicate:
        return tree._replace(numbers=tree.numbers._replace(step_limit=limit))

    limit = jnp.where(valid, own.numbers.step_limit, -1)
    has_rows = with_limit(jax.tree.unflatten(jax.tree.structure(own), batched), limit.ndim > 0)
    return with_limit(own, limit), tuple(jax.tree.leaves(has_rows))


def gather(plan: Plan, request: Request, slots: int) -> tuple[PerReplicate, tuple[bool, ...]]:
    """Every replicate's inputs, and which leaves of them have a row for each."""
    program, dtype = plan.program, plan.program.dtype
    values, t0 = request.values, request.t0

    def value_of(lifted: Lifted) -> Array:
        return compute(lifted.formula, values.by_name, t0)

    def varies(lifted: Lifted) -> bool:
        return not lifted.formula.names.isdisjoint(values.batched)

    fitting: list[ArrayLike] = []  # whether each traced number survives the run's precision

    def real(value: Array, source: str, has_rows: bool) -> Array:
        if is_traced(fits := fits_in(value, dtype, source)):
            fitting.append(fits.all(tuple(range(has_rows, fits.ndim))))
        return value.astype(dtype)

    def constant(lifted: Lifted) -> Array:
        with jax.enable_x64(dtype == "float64" or default_device().platform != "tpu"):
            return real(value_of(lifted), lifted.source, varies(lifted))

    def has_rows(tree: PyTree, rank: int = 0) -> PyTree:
        return jax.tree.map(lambda leaf: np.ndim(leaf) > rank, tree)

    delays = [value_of(delay) for delay in plan.delays]
    valid = [_check_delay(*pair, dtype) for pair in zip(delays, plan.delays, strict=True)]
    for name, value in values.by_name.items():
        if name in values.overridden and not is_traced(value) and np.isnan(value).any():
            raise ModelError(f"{name!r} is NaN", _where(np.isnan(value), name in values.batched))
    pending = _pending_at_start(program, request, delays)
    valid += pending.valid
    step_limit: Integers = np.int32(request.max_events)
    variables, resumed, start = values.by_name, None, t0
    if request.earlier is not None:
        resumed, changed, waiting, queues, can_go_on = continuation(program, request, delays)
        pending, variables = _PendingAtStart(waiting, queues, []), {**variables, **changed}
        xp = array_module(can_go_on, resumed)
        step_limit = xp.minimum(resumed.steps, MAX_EVENTS - step_limit) + step_limit
        step_limit = xp.where(can_go_on, step_limit, np.int32(-1))
        # Under `jit`, the state's time has been rounded.
        start = request.earlier.time - 2.0**-22 * magnitude(request.earlier.time)
    if is_traced(request.times, start):
        valid.append(in_order(request.times, start))
    for holds in filter(is_traced, valid):
        step_limit = jnp.where(holds, step_limit, -1)
    constants = {key: constant(c) for key, c in plan.constants.items()}
    if request.tolerance:
        constants[TOLERANCE] = np.asarray(request.tolerance, dtype)
    times = {key: clock.elapsed(value_of(t), t0, dtype, t.margin) for key, t in plan.times.items()}
    signs = [constants[law.sign.value] for law in program.laws if law.has_fixed_sign]
    fixed = tuple(clock.split(delay, dtype) for delay in delays)
    numbers = Numbers(
        constants,
        functools.reduce(array_module(signs).minimum, signs, np.zeros((), dtype)),
        times,
        () if plan.table else fixed,
        clock.split(t0, dtype),
        step_limit,
        capacity=np.int32(request.capacity or slots),
        slots=np.int32(slots),
        began=None if request.began is None else clock.elapsed(request.began, t0, dtype),
    )
    counts = initial_counts(request)
    if plan.table is not None:
        rates = [constant(rate) for rate in plan.rates]
        table_counts = mostly_shared([*counts.values(), np.int32(1)])
        numbers = numbers._replace(
            table=plan.table,
            rates=mostly_shared(rates),
            table_counts=table_counts,
            table_delays=tuple(map(mostly_shared, zip(*fixed, strict=True))),
        )
        if program.completions:
            table_queues, entries = _as_arrays(program, pending)
            numbers = numbers._replace(table_queues=table_queues)
            pending = _PendingAtStart([], entries, [])
    own = PerReplicate(
        numbers,
        (*(counts[name] for name in program.species), *pending.counts),
        tuple(real(variables[x], repr(x), variables[x].ndim > 0) for x in program.variables),
        pending.queues,
        resumed,
    )
    batched = has_rows(own)
    # A parameter that is an array has axes of its own.
    by_formula = {key: varies(lifted) for key, lifted in plan.constants.items()}
    rows = batched.numbers._replace(
        constants=dict.fromkeys(constants, False) | by_formula,
        table=has_rows(numbers.table, 2),
        rates=has_rows(numbers.rates, 1),
        table_counts=has_rows(numbers.table_counts, 1),
        table_delays=has_rows(numbers.table_delays, 1),
        table_queues=has_rows(numbers.table_queues, 1),
    )
    batched = batched._replace(numbers=rows, pending=has_rows(own.pending, 2 if plan.table else 1))
    flags = tuple(jax.tree.leaves(batched))
    if fitting:
        return _failing_unless(jnp.asarray(functools.reduce(operator.and_, fitting)), own, flags)
    return own, flags


def initial_counts(request: Request) -> dict[str, Array]:
    """Each species' count at the start, checked."""
    by_name = request.values.by_name
    return {name: whole_count(by_name[name], name) for name in request.definition.species}


def mostly_shared(values: Sequence[Integers]) -> MostlyShared:
    """The values that are traced or differ by replicate are kept apart from the many others."""
    own = {place: value for place, value in enumerate(values) if is_traced(value) or value.ndim}
    dtype, module = values[0].dtype, array_module(own)
    shared = np.array([0 if place in own else value for place, value in enumerate(values)], dtype)
    columns = module.stack(module.broadcast_arrays(*own.values()), -1) if own else shared[:0]
    return MostlyShared(shared, np.array(list(own), np.int32), columns)


def _check_delay(delay: Array, lifted: Lifted, dtype: str) -> Array:
    if not is_traced(delay):
        faulty = ~(delay >= 0)
        if faulty.any():
            where = lifted.source + _where(faulty, delay.ndim > 0)
            raise ModelError(describe_bad_delay(where, float(delay[faulty][0])))
        fits_in(delay, dtype, f"the delay of {lifted.source}")
    return delay >= 0


def _where(faulty: Array, batched: bool) -> str:
    return Message(" in ", ReplicateNumber(np.argwhere(faulty)[0][0])) if batched else ""


def whole_count(value: Array, species: str) -> Array:
    """An initial count as int32. A traced one that is not a count becomes -1, and so fails."""
    module = array_module(value)
    if module is jnp and jnp.issubdtype(value.dtype, jnp.integer):
        return jnp.where(value <= LARGEST_COUNT, value, -1).astype(jnp.int32)
    value = module.asarray(value, float)
    whole = module.round(value)
    with np.errstate(invalid="ignore"):
        rounding = 2.0**-22 if value.dtype == np.float32 else 1e-12
        is_whole = module.abs(value - whole) <= rounding * module.abs(whole)
    valid = is_whole & (whole >= 0) & (whole < (2.0**24 if rounding > 1e-12 else 2.0**31))
    if module is np and not valid.all():
        found = np.asarray(value)[~valid].flat[0]
        hint = ""
        if 0 < found < LARGEST_COUNT:
            hint = Message(
                " If the amounts of an imported model are in moles, load it with ",
                Argument("to_molecules", True),
                ", or give the molecules in one unit by ",
                Phrase.WITH_SIZE,
                ".",
            )
        raise ModelError(
            f"species {species!r} starts at {found:.15g}",
            _where(~valid, value.ndim > 0),
            f", but a count must be a whole number from 0 to {LARGEST_COUNT:,}.",
            hint,
        )
    return module.where(valid, whole, -1).astype(np.int32)


class _PendingAtStart(NamedTuple):
    counts: list[Array]  # by completion
    queues: tuple[Entry, ...]
    valid: list[Array]  # checks that could not be made, because their input is traced


def _pending_at_start(
    program: Program, request: Request, delays: Sequence[Array]
) -> _PendingAtStart:
    labels = [channel.label for channel in request.definition.delayed]
    given = [request.pending.get(label, np.zeros(0)) for label in labels]
    counts = [(times < np.inf).sum(-1, dtype=np.int32) for times in given]
    valid = [
        _check_pending(label, times, request.t0, delays[completion.queue])
        for label, times, completion in zip(labels, given, program.completions, strict=True)
        if times.size
    ]
    queues = []
    for held in program.queues:
        module = array_module([given[index] for index in held])
        rows = np.broadcast_shapes(*(given[index].shape[:-1] for index in held))
        parts = [module.broadcast_to(given[i], (*rows, given[i].shape[-1])) for i in held]
        times = module.concatenate(parts, -1)
        which = np.repeat(np.array(held, np.int32), [part.shape[-1] for part in parts])
        order = module.argsort(times, stable=True)
        t0 = request.t0 if times.size else np.zeros(())  # A traced one would cost code.
        due = clock.elapsed(module.take_along_axis(times, order, -1), t0, program.dtype)
        which = module.asarray(which)[order]
        size = module.ones_like(which) if program.has_sizes else None
        span = module.zeros_like(due.high) if program.batched else None
        queues.append(Entry(due, which if program.shares_queues else None, size, span))
    return _PendingAtStart(counts, tuple(queues), valid)


def _as_arrays(program: Program, pending: _PendingAtStart) -> tuple[TableQueues, tuple[Entry, ...]]:
    """A table's queues at the start, and their entries as `(queues, slots)` if there can be any."""
    xp = array_module(pending.counts, pending.queues)
    counts = xp.stack(xp.broadcast_arrays(*pending.counts), -1).astype(np.int32)
    lengths = counts
    if program.shares_queues:
        lengths = xp.stack([counts[..., np.array(x)].sum(-1) for x in program.queues], -1)
    lengths, never = lengths.astype(np.int32), np.array([np.inf, 0], program.dtype)
    slots = max(each.due.high.shape[-1] for each in pending.queues)
    if not slots:
        due = Clock(*(np.full(lengths.shape, part) for part in never))
        return TableQueues(counts, lengths, due), ()

    def stacked(*parts: Array) -> Array:
        padded = [xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, slots - x.shape[-1])]) for x in parts]
        return xp.stack(xp.broadcast_arrays(*padded), -2)

    entries = jax.tree.map(stacked, *pending.queues)
    firsts = zip(entries.due, never, strict=True)
    due = Clock(*(xp.where(lengths > 0, part[..., 0], empty) for part, empty in firsts))
    return TableQueues(counts, lengths, due), (entries,)


def _check_pending(label: str, times: Array, t0: Array, delay: Array) -> Array:
    """A later time would be overtaken by a new initiation, and cannot have started by `t0`."""
    module = array_module(times, t0, delay)
    times, delay = module.atleast_2d(times), module.reshape(delay, (-1, 1))
    rounding = 4 * np.finfo(module.result_type(float)).eps * (magnitude(t0) + delay)
    valid = (times >= t0) & (times <= t0 + delay + rounding) | (times == np.inf)
    if module is np and not valid.all():
        row, column = np.argwhere(~valid)[0]
        times, delay = np.broadcast_arrays(times, delay)
        end = t0 + delay[row, column]
        raise ModelError(
            f"pending[{label!r}] has the time {times[row, column]:g}; a completion that is pending "
            "at the start must lie "
            + (
                f"between t0 = {t0:g} and t0 + delay = {end:g}"
                if end < np.inf
                else f"at t0 = {t0:g} or later"
            )
        )
    return valid.all(-1) if len(valid) > 1 else valid.all()


def first_slots(program: Program, request: Request) -> int:
    """The length of each queue at the first attempt, which is a power of two."""
    if not program.queues:
        return 0
    wanted = min(_FIRST_SLOTS, _FIRST_SLOTS_IN_ALL // len(program.queues))
    if request.capacity is not None:
        wanted = request.capacity * max(map(len, program.queues))
    delayed = request.definition.delayed
    given = [np.shape(request.pending.get(each.label, ()))[-1] for each in delayed]
    at_start = max(sum(given[index] for index in held) for held in program.queues)
    at_start = slots_in(request.earlier.state) if request.earlier else at_start
    wanted = max(wanted, at_start, FEWEST_SLOTS)
    if wanted > LARGEST_CAPACITY:
        raise ModelError(
            f"reactions with one delay can have at most {LARGEST_CAPACITY:,} completions "
            "pending between them; pass a smaller ",
            Argument("capacity"),
            ", or none",
        )
    return 1 << (wanted - 1).bit_length()


def most_slots(request: Request, slots: int) -> int:
    """What a queue of this size may grow to."""
    return LARGEST_CAPACITY if slots and request.capacity is None else slots
