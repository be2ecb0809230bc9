"""One stochastic run of a network, from checked arguments to arrays."""

import dataclasses
import functools
import weakref

import numpy as np

from jaxsim.backend.devices import tracing
from jaxsim.ensemble.arguments import LARGEST_COUNT, arithmetic, numbered_from
from jaxsim.ensemble.chunks import Chunk, Progress
from jaxsim.ensemble.driver import run_job, shared_between_processes
from jaxsim.ensemble.keeping import Keeping
from jaxsim.ensemble.reduction import Kept, first_of, require_room, result_fields, run_and_keep
from jaxsim.ensemble.status import Status
from jaxsim.model.definition import Definition
from jaxsim.model.errors import SimulationError
from jaxsim.model.values import is_traced
from jaxsim.ssa.algorithms import plan_for
from jaxsim.ssa.forms import make_tile
from jaxsim.ssa.inputs import initial_counts, whole_ensemble
from jaxsim.ssa.messages import describe_failure
from jaxsim.ssa.pending import first_slots, more_slots
from jaxsim.ssa.plan import Plan
from jaxsim.ssa.request import Request
from jaxsim.ssa.trajectories import NetworkReader, Trajectories, has_jumps, reader_for

# So that a model's next run does not overflow, and start again, all over.
_slots_needed: weakref.WeakKeyDictionary[Definition, int] = weakref.WeakKeyDictionary()


def simulate_network(
    request: Request, keeping: Keeping, throw: bool, progress: Progress | None
) -> Trajectories:
    definition, values = request.declared, request.values
    plan = plan_for(request.definition, request.dtype, request.algorithm)
    batched = values.batched.intersection(definition.start)
    reader = reader_for(definition, keeping, batched)
    jumps = any(has_jumps(formula) for _, formula in reader.formulas)
    with arithmetic("float64" if jumps else plan.program.dtype):
        kept = _run(plan, request, keeping, reader, throw, progress)
    replicate, ending = kept.totals.failure
    if throw and not is_traced(kept) and replicate < LARGEST_COUNT:
        raise SimulationError(describe_failure(request, int(replicate), ending))
    return Trajectories(
        times=request.times,
        key=request.key,
        t0=request.t0,
        params={name: values.by_name[name] for name in definition.parameters},
        initial=initial_counts(request),
        replicates=request.replicates,
        precision="double" if plan.program.dtype == "float64" else "single",
        algorithm=request.algorithm,
        _pending=request.pending,
        _doses=tuple({dose.species: dose.numbers} for dose in request.doses),
        _definition=definition,
        _batched=batched,
        **result_fields(kept, keeping, reader, request.times),
    )


def _run(
    plan: Plan,
    request: Request,
    keeping: Keeping,
    reader: NetworkReader,
    throw: bool,
    progress: Progress | None,
) -> Kept:
    """It starts again if the queues have to grow."""
    program, definition, replicates = plan.program, request.definition, request.replicates
    reals = np.dtype(program.dtype).itemsize * (len(program.variables) + len(reader.formulas))
    row_bytes = 64 + len(request.times) * (4 * len(reader.counts) + reals)
    require_room(keeping, len(replicates), len(request.times) * (4 * len(reader.kept) + reals))
    slots, inputs = first_slots(program, request), _read_by(reader, request)
    traced = tracing() or request.traced
    # Another process may remember another size.
    if request.capacity is None and not (traced or shared_between_processes(len(replicates))):
        slots = max(slots, _slots_needed.get(definition, 0))
    while True:
        with numbered_from(replicates.start):
            everything = dataclasses.replace(
                whole_ensemble(plan, request, slots), first=inputs.first
            )
        larger = None if traced else more_slots(request, slots)
        fatal = list(Status)[1:] if throw else [Status.BUFFER_FULL] * (larger is not None)
        job = functools.partial(make_tile, program, slots)
        run = functools.partial(run_job, job, everything, row_bytes, fatal, progress)
        kept = run_and_keep(run, keeping, reader, inputs, program.dtype)
        if larger is not None:
            if first_of(kept.rows.status, fatal) == Status.BUFFER_FULL:
                slots = larger
                continue
            if kept.totals.failure.replicate == LARGEST_COUNT:
                _slots_needed[definition] = slots
        return kept


def _read_by(reader: NetworkReader, request: Request) -> Chunk:
    values, definition = request.values, request.declared
    read = frozenset().union(*(formula.names for _, formula in reader.formulas))
    names = sorted(read.intersection(definition.parameters).difference(definition.variables))
    return Chunk(
        None,
        (request.times, {name: values.by_name[name] for name in names}),
        np.int32(request.replicates.start),
        np.int32(len(request.replicates)),
        (False, *(name in values.batched for name in names)),
    )
