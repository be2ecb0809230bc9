"""One stochastic run of a network, from checked arguments to arrays."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import clock
from jaxsim.ensemble.arguments import in_order, require_memory
from jaxsim.ensemble.chunks import Chunk, Progress
from jaxsim.ensemble.driver import run_job
from jaxsim.ensemble.outputs import Outputs
from jaxsim.model.definition import Definition
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.values import Values, is_traced
from jaxsim.ssa.blocks import Form
from jaxsim.ssa.inputs import gather
from jaxsim.ssa.messages import describe_failure
from jaxsim.ssa.plan import plan_for
from jaxsim.ssa.program import Program
from jaxsim.ssa.tile import Shared, Tile

DTYPES = {"single": "float32", "double": "float64"}


def make_tile(program: Program, on_cpu: bool, capacity: int) -> Tile:
    if on_cpu:
        # One lane is scalar code, which beats a vector that is mostly idle.
        lanes = 1 if capacity <= 2 else min(max(capacity, 8), 128)
        return Tile(program, Form(lanes=lanes, block=32), capacity)
    return Tile(program, Form(lanes=capacity, block=32, fused=8), capacity)


def simulate_network(
    definition: Definition,
    times: Any,
    *,
    t0: Any,
    key: jax.Array,
    values: Values,
    precision: str,
    max_events: int,
    throw: bool,
    progress: Progress | None,
) -> Outputs:
    plan = plan_for(definition, DTYPES[precision])
    program, replicates = plan.program, values.size or 1
    itemsize = np.dtype(program.dtype).itemsize
    row_bytes = 64 + len(times) * (4 * len(program.species) + itemsize * len(program.variables))
    require_memory(replicates * row_bytes, "ask for fewer replicates or fewer times")
    words = jax.random.key_data(key)
    step_limit: Any = np.int32(max_events)
    if is_traced(times, t0):
        step_limit = jnp.where(in_order(times, t0), step_limit, -1)
    double = program.dtype == "float64"
    with jax.enable_x64(True) if double else contextlib.nullcontext():
        if not double and not is_traced(times, t0) and times[-1] - t0 > 1e35:
            raise ModelError('the run is too long for single precision; pass precision="double"')
        own, batched = gather(plan, values, t0, step_limit)
        shared = Shared(words, clock.elapsed(times, t0, program.dtype, clock.AFTER_EVERYTHING))
        everything = Chunk(shared, own, np.int32(0), np.int32(replicates), batched)
        saved = run_job(
            functools.partial(make_tile, program), everything, row_bytes, throw, progress
        )
    if throw and not is_traced(saved):
        for replicate in np.flatnonzero(saved.ending.status)[:1]:
            ending = jax.tree.map(
                lambda column, row=replicate: np.asarray(column)[row], saved.ending
            )
            raise SimulationError(describe_failure(definition, replicate, float(t0), ending))
    return Outputs(
        times=times,
        events=jax.device_put(saved.ending.reactions),
        status=jax.device_put(saved.ending.status),
        key=key,
        t0=t0,
        params={name: values.by_name[name] for name in definition.parameters},
        initial=dict(zip(definition.species, own.counts, strict=True)),
        _counts=jax.device_put(saved.counts),
        _variables=jax.device_put(saved.variables.astype(jnp.result_type(float))),
        _recorded=jax.device_put(saved.ending.recorded),
        precision="double" if double else "single",
        _definition=definition,
        _batched=values.batched,
    )
