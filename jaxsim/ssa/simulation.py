"""One stochastic run of a network, from checked arguments to arrays."""

import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.arguments import arithmetic, require_memory
from jaxsim.ensemble.chunks import Progress
from jaxsim.ensemble.driver import run_job, tracing
from jaxsim.ensemble.outputs import Outputs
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
from jaxsim.ssa.tile import Saved

# So that a model's next run does not overflow, and start again, all over.
_slots_needed: weakref.WeakKeyDictionary[Definition, int] = weakref.WeakKeyDictionary()


def simulate_network(request: Request, throw: bool, progress: Progress | None) -> Outputs:
    definition, values = request.declared, request.values
    plan = plan_for(request.definition, request.dtype, request.algorithm)
    with arithmetic(plan.program.dtype):
        saved = _run(plan, request, throw, progress)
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
        initial=initial_counts(request),
        _pending=request.pending,
        _doses=tuple({dose.species: dose.numbers} for dose in request.doses),
        _counts=jax.device_put(saved.counts),
        _variables=jax.device_put(variables.astype(jnp.result_type(float))),
        _recorded=jax.device_put(saved.ending.recorded),
        precision="double" if plan.program.dtype == "float64" else "single",
        _definition=definition,
        _batched=values.batched.intersection(definition.start),
    )


def _run(plan: Plan, request: Request, throw: bool, progress: Progress | None) -> Saved:
    """The saved rows. It starts again if the queues have to grow."""
    program, definition = plan.program, request.definition
    counts = program.columns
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
        return saved
