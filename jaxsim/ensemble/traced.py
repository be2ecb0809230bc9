"""Runs a job as one piece of traced code, under a caller's `jit` or `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.control import choose
from jaxsim.backend.hints import hinted_if_accepted
from jaxsim.ensemble.chunks import Chunk, Digest, Job, JobFactory
from jaxsim.model.errors import ModelError


def run_traced(
    make_job: JobFactory,
    everything: Chunk,
    digest: Digest | None,
    chunk_size: Callable[[bool], int],
) -> Any:
    replicates, x64 = int(everything.count), bool(jax.config.read("jax_enable_x64"))

    def run_on(on_cpu: bool, everything: Chunk, inputs: Chunk) -> Any:
        # XLA would simplify arithmetic on constants, and so undo the clock's second float.
        everything = jax.lax.optimization_barrier(everything)
        # A CPU holds only a tile's lanes at a time, whereas an accelerator holds a chunk's.
        size = replicates if on_cpu and digest is None else chunk_size(on_cpu)
        job = make_job(on_cpu, size)
        if digest is not None:
            return _digested(job, everything, digest._replace(inputs=inputs), replicates, size)
        if size == replicates:
            return _whole(job, everything)
        keep_all = Digest(lambda saved, _: (saved, None), lambda *_: None, everything)
        return _digested(job, everything, keep_all, replicates, size)[0]

    # A batched loop would copy every output at every block, so `vmap` runs one after another.
    @jax.custom_batching.sequential_vmap
    def run(chunks: tuple[Chunk, Chunk]) -> Any:
        with jax.enable_x64(x64):
            return jax.lax.platform_dependent(
                *chunks,
                cpu=functools.partial(hinted_if_accepted, functools.partial(run_on, True)),
                default=functools.partial(run_on, False),
            )

    return run(_without_gradient(jax.tree.map(jnp.asarray, (everything, digest and digest.inputs))))


def _whole(job: Job, chunk: Chunk) -> Any:
    return job.finish(job.resume(chunk, job.begin(chunk), jnp.int32(1))[0])


def _digested(job: Job, everything: Chunk, digest: Digest, replicates: int, size: int) -> Any:
    """One chunk after another, so that only one is held whole."""

    def run(start: jax.Array) -> tuple[Any, Any]:
        count = jnp.minimum(replicates - start, size)
        saved = _whole(job, everything.part(start, count, size))
        return digest.reduce(saved, digest.inputs.part(start, count, size))

    traced = jax.jit(run)

    def step(so_far: Any, start: Any) -> tuple[Any, Any]:
        rows, totals = traced(start)
        return choose(start == 0, totals, digest.combine(so_far, totals)), rows

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced, jnp.int32(0))[1])
    totals, rows = jax.lax.scan(step, nothing, np.arange(0, replicates, size, dtype=np.int32))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:replicates], rows), totals


@jax.custom_jvp
def _without_gradient(inputs: Any) -> Any:
    return inputs


@_without_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise ModelError(
        "a stochastic path has no derivative, and zero would mislead; differentiate the mean "
        "field with jaxsim.solve, or pass the inputs through jax.lax.stop_gradient"
    )
