"""One stochastic run of a network, from checked arguments to arrays."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import clock
from jaxsim.ensemble.arguments import arithmetic, require_memory
from jaxsim.ensemble.chunks import Chunk, Progress
from jaxsim.ensemble.driver import run_job, tracing
from jaxsim.ensemble.kernels import unsplit_lanes
from jaxsim.ensemble.outputs import Outputs
from jaxsim.ensemble.status import Status
from jaxsim.model.definition import Definition
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.values import is_traced
from jaxsim.ssa.blocks import Form
from jaxsim.ssa.inputs import gather
from jaxsim.ssa.messages import describe_failure
from jaxsim.ssa.pending import first_slots, more_slots
from jaxsim.ssa.plan import Plan, plan_for
from jaxsim.ssa.program import Completion, Law, Program
from jaxsim.ssa.request import Request
from jaxsim.ssa.ring import entry_bytes
from jaxsim.ssa.tile import Own, Saved, Shared, Tile

_CPU_RING_BYTES, _ACCELERATOR_RING_BYTES = 2**28, 2**31

# So that a model's next run does not overflow, and start again, all over.
_slots_needed: weakref.WeakKeyDictionary[Definition, int] = weakref.WeakKeyDictionary()


def make_tile(program: Program, slots: int, on_cpu: bool, capacity: int) -> Tile:
    # A lane stops for the rest of its block at each cancellation.
    block = 8 if program.cancels else 32
    lane_bytes = max(len(program.queues) * slots * entry_bytes(program), 1)
    most = max((_CPU_RING_BYTES if on_cpu else _ACCELERATOR_RING_BYTES) // lane_bytes, 1)
    if on_cpu:
        # One lane is scalar code, which beats a vector that is mostly idle.
        lanes = 1 if capacity <= 2 else min(max(capacity, 8), 128)
        most = min(most, _lanes_under_jit(program)) if tracing() else most
        return Tile(program, Form(min(lanes, most), block), capacity, slots)
    return Tile(program, Form(min(capacity, most), block, fused=8), capacity, slots)


def _lanes_under_jit(program: Program) -> int:
    updates: list[Law | Completion] = [*program.laws, *program.completions]
    formulas = [law.propensity for law in program.laws]
    for rule in program.events:
        formulas += [rule.condition, *(value for _, value in rule.assignments)]
    operations = 4 * sum(each.size for each in formulas) + 4 * sum(len(u.change) for u in updates)
    if program.timed or any("function" in each.operators for each in formulas):
        operations = 20 * operations + 5000
    names = frozenset(program.species).union(*(each.names for each in formulas))
    arrays = 12 + len(names) + len(program.completions) + 8 * len(program.queues)
    return unsplit_lanes(operations, arrays * np.dtype(program.dtype).itemsize)


def whole_ensemble(plan: Plan, request: Request, slots: int) -> Chunk:
    times, t0, dtype = request.times, request.t0, plan.program.dtype
    if dtype == "float32" and not is_traced(times, t0) and times[-1] - t0 > 1e35:
        raise ModelError('the run is too long for single precision; pass precision="double"')
    own, batched = gather(plan, request, slots)
    for valid in filter(is_traced, (dose.valid for dose in request.doses)):
        own, batched = _failing_unless(valid, own, batched)
    outputs = clock.elapsed(times, t0, dtype, clock.AFTER_EVERYTHING)
    shared = Shared(jax.random.key_data(request.key), outputs)
    return Chunk(shared, own, np.int32(0), np.int32(request.values.size or 1), batched)


def _failing_unless(
    valid: Any, own: Own, batched: tuple[bool, ...]
) -> tuple[Own, tuple[bool, ...]]:
    def with_limit(tree: Own, limit: Any) -> Own:
        return tree._replace(numbers=tree.numbers._replace(step_limit=limit))

    limit = jnp.where(valid, own.numbers.step_limit, -1)
    has_rows = with_limit(jax.tree.unflatten(jax.tree.structure(own), batched), limit.ndim > 0)
    return with_limit(own, limit), tuple(jax.tree.leaves(has_rows))


def simulate_network(request: Request, throw: bool, progress: Progress | None) -> Outputs:
    definition, values = request.declared, request.values
    plan = plan_for(request.definition, request.dtype)
    with arithmetic(plan.program.dtype):
        saved, counts = _run(plan, request, throw, progress)
    if throw and not is_traced(saved):
        for replicate in np.flatnonzero(saved.ending.status)[:1]:
            ending = jax.tree.map(
                lambda column, row=replicate: np.asarray(column)[row], saved.ending
            )
            raise SimulationError(describe_failure(request, replicate, ending))
    variables = saved.variables[..., : len(definition.variables)]
    return Outputs(
        times=request.times,
        events=jax.device_put(saved.ending.reactions),
        status=jax.device_put(saved.ending.status),
        key=request.key,
        t0=request.t0,
        params={name: values.by_name[name] for name in definition.parameters},
        initial=dict(zip(definition.species, counts, strict=False)),
        _pending=request.pending,
        _doses=tuple({dose.species: dose.numbers} for dose in request.doses),
        _counts=jax.device_put(saved.counts),
        _variables=jax.device_put(variables.astype(jnp.result_type(float))),
        _recorded=jax.device_put(saved.ending.recorded),
        precision="double" if plan.program.dtype == "float64" else "single",
        _definition=definition,
        _batched=values.batched.intersection(definition.start),
    )


def _run(
    plan: Plan, request: Request, throw: bool, progress: Progress | None
) -> tuple[Saved, tuple[Any, ...]]:
    """The saved rows and the initial counts. It starts again if the queues have to grow."""
    program, definition = plan.program, request.definition
    counts = len(program.species) + len(program.completions)
    reals = np.dtype(program.dtype).itemsize * len(program.variables)
    row_bytes = 64 + len(request.times) * (4 * counts + reals)
    replicates = request.values.size or 1
    require_memory(replicates * row_bytes, "ask for fewer replicates or fewer times")
    slots = first_slots(program, request)
    traced = tracing() or request.traced
    if request.capacity is None and not traced:
        slots = max(slots, _slots_needed.get(definition, 0))
    while True:
        everything = whole_ensemble(plan, request, slots)
        larger = None if traced else more_slots(request, slots)
        fatal = list(Status)[1:] if throw else [Status.BUFFER_FULL] * (larger is not None)
        job = functools.partial(make_tile, program, slots)
        saved = run_job(job, everything, row_bytes, fatal, progress)
        if larger is not None:
            status = np.asarray(saved.ending.status)
            if Status.BUFFER_FULL in status[np.isin(status, fatal)][:1]:
                slots = larger
                continue
            if not status.any():
                _slots_needed[definition] = slots
        return saved, everything.own.counts
