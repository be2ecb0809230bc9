"""One run of a lattice model, from checked arguments to arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.arguments import arithmetic, require_memory
from jaxsim.ensemble.chunks import Chunk, Progress
from jaxsim.ensemble.driver import run_job, tracing
from jaxsim.ensemble.status import Status
from jaxsim.lattice import rules as lr
from jaxsim.lattice.audit import INVARIANTS
from jaxsim.lattice.census import Census
from jaxsim.lattice.grid import site_count
from jaxsim.lattice.job import Ending, Replicates, Saved, Shared
from jaxsim.lattice.model import Model
from jaxsim.lattice.program import Program, Stage
from jaxsim.lattice.request import GROWTH, Request
from jaxsim.lattice.step import Engine, takes_turns_at_once
from jaxsim.lattice.tables import Form
from jaxsim.model.errors import SimulationError
from jaxsim.model.values import is_traced


def make_job(
    program: Program, dtype: str, agents: int, audit: bool, grids: bool, on_cpu: bool, rows: int
) -> Replicates:
    scatters = takes_turns_at_once(program) or any(isinstance(r, lr.Influx) for r in program.rules)
    # Under a caller's `jit`, XLA would split the operations over whole tables between threads.
    whole = on_cpu and not (scatters or program.fields or tracing())
    form = Form(agents, parallel=not on_cpu, hinted=on_cpu and not whole)
    return Replicates(Engine(program, form, dtype, audit), rows, grids, whole)


def simulate_lattice(
    model: Model, request: Request, grids: bool, audit: bool, throw: bool, progress: Progress | None
) -> Census:
    with arithmetic(request.dtype):
        saved, capacity = _run(request, grids, audit, throw, progress)
    if throw and not is_traced(saved):
        for replicate in np.flatnonzero(saved.ending.status)[:1]:
            ending = Ending(*(np.asarray(column)[replicate] for column in saved.ending))
            raise SimulationError(
                f"replicate {replicate} failed {describe_fault(request, ending, capacity)} "
                f"To see its turns, call jaxsim.trace with the same arguments, "
                f"replicate={replicate} and last=20. With throw=False the other "
                "replicates are kept, and `status` marks the failed ones."
            )
    outputs = dict(saved.outputs)
    outputs["reals"] = {
        name: each.astype(jnp.result_type(float)) for name, each in outputs["reals"].items()
    }
    return Census(
        times=request.times,
        status=jax.device_put(saved.ending.status),
        key=request.key,
        t0=request.t0,
        params=request.values.by_name,
        _initial=request.initial,
        _outputs=jax.device_put(outputs),
        _recorded=jax.device_put(saved.ending.recorded),
        precision="double" if request.dtype == "float64" else "single",
        _model=model,
        _batched=request.values.batched,
    )


def _run(
    request: Request, grids: bool, audit: bool, throw: bool, progress: Progress | None
) -> tuple[Saved, int]:
    """It starts again if the table of agents has to grow."""
    program, replicates = request.program, request.values.size or 1
    sites, width = site_count(program.grid), np.dtype(request.dtype).itemsize
    reals = sum(map(np.size, program.state.values())) + grids * sites * len(program.fields)
    row_bytes = 64 + len(request.times) * (
        4 * (len(program.kinds) + len(program.rules) + 4) + grids * sites + width * reals
    )
    require_memory(
        replicates * row_bytes, "ask for fewer replicates or times" + ", or no grids" * grids
    )
    shared = Shared(jax.random.key_data(request.key), request.outputs)
    everything = Chunk(shared, request.numbers, np.int32(0), np.int32(replicates), request.batched)
    traced = tracing() or is_traced(everything)
    capacity = request.room if traced and program.grows else request.capacity
    while True:
        may_grow = capacity < request.room and not traced
        fatal = list(Status)[1:] if throw else [Status.BUFFER_FULL] * may_grow
        job = functools.partial(make_job, program, request.dtype, capacity, audit, grids)
        working = 32 * (
            sites + capacity * (len(program.grid.directions) + len(program.attributes) + 8)
        )
        saved = run_job(job, everything, row_bytes, fatal, progress, lane_bytes=working)
        status = np.asarray(saved.ending.status) if may_grow else np.zeros(0)
        if Status.BUFFER_FULL not in status[np.isin(status, fatal)][:1]:
            return saved, capacity
        capacity = min(capacity * GROWTH, request.room)


def describe_fault(request: Request, ending: Ending, capacity: int) -> str:
    program, culprit = request.program, int(ending.culprit)
    stages = [each for each in program.stages if isinstance(each, Stage) and each.index == culprit]
    rules = ", ".join(lr.label(rule) for each in stages for rule in (*each.turns, *each.influx))
    causes = {
        Status.BAD_PROPENSITY: (
            f"in phase {culprit} ({rules}) a probability, rate or weight is negative, infinite or "
            "NaN, or the probabilities of one turn sum to more than 1."
        ),
        Status.BUFFER_FULL: (
            f"there are more agents than capacity={capacity} allows. Pass a larger one, such as "
            f"capacity={4 * capacity}, or leave it out to have it chosen."
        ),
        Status.COUNT_OVERFLOW: "the ids have passed 2^31 - 1. End the run earlier.",
        Status.BLOW_UP: "a field or the state is not finite. Check the hooks and the rates.",
        Status.AUDIT_FAILED: f"the audit found that {INVARIANTS[culprit % len(INVARIANTS)]}.",
        Status.BAD_ARGUMENT: "the times or the initial numbers are not valid.",
    }
    time = float(request.t0 + ending.steps * program.dt)
    return f"in step {int(ending.steps)}, by t = {time:g}: {causes[Status(int(ending.status))]}"
