"""Chooses how a job is run, and puts its chunks together."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.chunks import Chunk, Job, Progress, Runner, cores, run_traced
from jaxsim.model.errors import ModelError
from jaxsim.model.values import is_traced

# Given whether it is for a CPU and the most replicates that a chunk will hold.
JobFactory = Callable[[bool, int], Job]

_CPU_CHUNK_BYTES, _CPU_CHUNK_REPLICATES = 2**26, 2**13
_ACCELERATOR_CHUNK_BYTES, _ACCELERATOR_CHUNK_REPLICATES = 2**31, 2**20
_FEWEST_FOR_A_CORE = 16


def tracing() -> bool:
    """Whether we are under `jit` or the like, even if every argument is concrete."""
    return is_traced(jax.lax.optimization_barrier(np.int32(0)))


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def run_job(
    make_job: JobFactory,
    everything: Chunk,
    row_bytes: int,
    fatal: Sequence[int],
    progress: Progress | None,
    lane_bytes: int = 0,
) -> Any:
    """The job's saved rows for every replicate: on the host for a CPU, else on the device.

    Rows after the first with a `fatal` status may be missing or unfinished. `lane_bytes` is what a
    replicate needs while it runs, which on an accelerator all of a chunk do at once.
    """
    replicates = int(everything.count)
    if tracing() or is_traced(everything):
        return _run_traced(make_job, everything, replicates)
    device = default_device()
    on_cpu = device.platform == "cpu"
    workers = min(cores(), math.ceil(replicates / _FEWEST_FOR_A_CORE)) if on_cpu else 1
    size = _chunk_size(replicates, row_bytes + lane_bytes * (not on_cpu), workers, on_cpu)
    # Rounded up, so that similar numbers of replicates share compiled code.
    job = make_job(on_cpu, 1 << (size - 1).bit_length())
    chunks = Runner(job, everything, device, size, fatal).run(workers, progress)

    def join(*parts: Any) -> Any:
        used = [min(size, replicates - index * size) for index in range(len(parts))]
        module = np if on_cpu else jnp
        return module.concatenate([module.asarray(p)[:n] for p, n in zip(parts, used, strict=True)])

    return jax.tree.map(join, *chunks)


def _chunk_size(replicates: int, row_bytes: int, workers: int, on_cpu: bool) -> int:
    """Equal chunks, and equally many for each worker."""
    if on_cpu:
        largest = min(_CPU_CHUNK_REPLICATES, _CPU_CHUNK_BYTES // row_bytes)
    else:
        largest = min(_ACCELERATOR_CHUNK_REPLICATES, _ACCELERATOR_CHUNK_BYTES // row_bytes)
    rounds = math.ceil(replicates / (workers * max(largest, 1)))
    return math.ceil(replicates / (workers * rounds))


def _run_traced(make_job: JobFactory, everything: Chunk, replicates: int) -> Any:
    x64 = bool(jax.config.read("jax_enable_x64"))

    # A batched loop would copy every output at every block, so `vmap` runs one after another.
    @jax.custom_batching.sequential_vmap
    def run(everything: Chunk) -> Any:
        with jax.enable_x64(x64):
            return jax.lax.platform_dependent(
                everything,
                cpu=lambda chunk: run_traced(make_job(True, replicates), chunk),
                default=lambda chunk: run_traced(make_job(False, replicates), chunk),
            )

    return run(_without_gradient(jax.tree.map(jnp.asarray, everything)))


@jax.custom_jvp
def _without_gradient(inputs: Any) -> Any:
    return inputs


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise ModelError(
        "a stochastic path has no derivative, and zero would mislead; differentiate the mean "
        "field with jaxsim.solve, or pass the inputs through jax.lax.stop_gradient"
    )
