"""Runs a job as one piece of traced code, under a caller's `jit` or `vmap`.

Left to JAX, `vmap` would batch the job's loops, and each turn would then copy every output. So a
mapped axis is folded into the replicates instead: 1,000 mapped calls of one replicate each become
one call of 1,000. Each row keeps its own key and number, and so its path.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.control import choose
from jaxsim.backend.devices import default_device
from jaxsim.backend.hints import hinted_if_accepted
from jaxsim.ensemble.chunks import Chunk, Job, Reducer, Workload
from jaxsim.ensemble.splitting import in_callers_mesh, split_by_rows
from jaxsim.model.errors import ModelError
from jaxsim.model.values import Array, PyTree

Tree = TypeVar("Tree")
Rows = TypeVar("Rows")
Totals = TypeVar("Totals")
RunJob = Callable[[Workload, Chunk], object]


def run_traced(
    work: Workload, everything: Chunk, reducer: Reducer | None, run_job: RunJob
) -> object:
    """What `run_job` gives. A folded call goes back to it, and outside `jit` has every core."""
    call = _Call(work, int(everything.count), run_job)
    chunks = without_gradient(jax.tree.map(jnp.asarray, (everything, reducer and reducer.inputs)))
    return call.rows(chunks[0]) if reducer is None else call.reduced(reducer, *chunks)


class _Call:
    """One traced call, and its rules for `vmap`."""

    def __init__(self, work: Workload, replicates: int, run_job: RunJob) -> None:
        self.work, self.replicates, self.run_job = work, replicates, run_job
        # A rule may be applied long after the call, when its precision is no longer in force.
        self.precision = functools.partial(jax.enable_x64, bool(jax.config.read("jax_enable_x64")))

    def rows(self, everything: Chunk) -> object:
        @jax.custom_batching.custom_vmap
        def run(everything: Chunk) -> object:
            with self.precision():
                return in_callers_mesh(_run(self.work, self.replicates, None, everything, None))

        def fold(mapped: Sequence[Chunk], size: int, everything: Chunk) -> object:
            if not size or _maps_shared_inputs(mapped[0]):
                return _map(run, mapped, [everything])
            folded = _folded(everything, mapped[0], size, self.replicates)
            found = self.run_job(replace(self.work, collective=False), folded)
            shape = (size, self.replicates)
            return jax.tree.map(lambda x: jnp.reshape(x, shape + x.shape[1:]), found)

        run.def_vmap(functools.partial(self.rule, fold))
        return run(everything)

    def reduced(self, reducer: Reducer, everything: Chunk, inputs: Chunk) -> object:
        @jax.custom_batching.custom_vmap
        def run(everything: Chunk, inputs: Chunk) -> object:
            with self.precision():
                found = _run(self.work, self.replicates, reducer[:2], everything, inputs)
                return in_callers_mesh(found)

        def whole(everything: Chunk, inputs: Chunk) -> object:
            return tuple(_reduce(reducer.reduce, self.rows(everything), inputs))

        def fold(mapped: Sequence[Chunk], size: int, *chunks: Chunk) -> object:
            """Only as many calls at once as fill a chunk, since their paths are held meanwhile."""
            on_cpu = default_device().platform == "cpu"
            together = min(self.work.largest_chunk(on_cpu) // self.replicates, size)
            if together < 2 or _maps_shared_inputs(mapped[0]):
                return _map(run, mapped, chunks)
            return _map(whole, mapped, chunks, together)

        run.def_vmap(functools.partial(self.rule, fold))
        return run(everything, inputs)

    def rule(
        self, fold: Callable[..., object], size: int, mapped: Sequence[Chunk], *chunks: Chunk
    ) -> tuple[object, object]:
        """The rule for `vmap`, by which each device folds the calls that it has."""
        with self.precision():
            found = split_by_rows(functools.partial(fold, mapped), mapped, *chunks)
        return found, jax.tree.map(lambda _: True, found)


def _maps_shared_inputs(mapped: Chunk) -> bool:
    """Whether the calls differ in what lanes must have in common, such as the output times."""
    return any(jax.tree.leaves(mapped.shared))


def _map(
    function: Callable[..., Tree],
    mapped: Sequence[Chunk],
    arguments: Sequence[Chunk],
    together: int = 1,
) -> Tree:
    """`function` over the leading axis of the `mapped` leaves, for so many rows at a time."""
    (leaves, structure), flags = jax.tree.flatten(list(arguments)), jax.tree.leaves(mapped)
    rows = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]

    def one(row: list[jax.Array | None]) -> Tree:
        merged = [leaf if own is None else own for leaf, own in zip(leaves, row, strict=True)]
        return function(*jax.tree.unflatten(structure, merged))

    if 1 < together == len(leaves[flags.index(True)]):
        return jax.vmap(one)(rows)
    return jax.lax.map(one, rows, batch_size=together if together > 1 else None)


def _folded(chunk: Chunk, mapped: Chunk, size: int, replicates: int) -> Chunk:
    """`size` chunks of so many replicates, as one."""
    flags = jax.tree.leaves(mapped.per_replicate)
    own, key = _folded_arrays(bool(mapped.key), tuple(flags), size, replicates, chunk)
    batched = tuple(map(max, chunk.batched, flags))
    return Chunk(chunk.shared, own, np.int32(0), np.int32(size * replicates), batched, key=key)


@jax.jit(static_argnums=(0, 1, 2, 3))
def _folded_arrays(
    mapped_key: bool, flags: tuple[bool, ...], size: int, replicates: int, chunk: Chunk
) -> tuple[object, Array | None]:
    def fold(leaf: Array, has_rows: bool, is_mapped: bool) -> Array:
        if not (has_rows or is_mapped):
            return leaf
        missing = [axis for axis, present in enumerate((is_mapped, has_rows)) if not present]
        leaf = jnp.expand_dims(leaf, missing)
        return jax.lax.collapse(jnp.broadcast_to(leaf, (size, replicates, *leaf.shape[2:])), 0, 2)

    def keys(key: Array) -> jax.Array:
        return jnp.stack(replace(chunk, key=key).keys(jnp.arange(replicates, dtype=jnp.int32)), -1)

    leaves, structure = jax.tree.flatten(chunk.per_replicate)
    own = jax.tree.unflatten(structure, map(fold, leaves, chunk.batched, flags))
    if chunk.key is None:
        return own, None
    return own, fold((jax.vmap(keys) if mapped_key else keys)(chunk.key), True, mapped_key)


@jax.jit(static_argnums=0)
def _reduce(reduce: Callable[[Rows, Chunk], Tree], saved: Rows, inputs: Chunk) -> Tree:
    return reduce(saved, inputs)


@jax.jit(static_argnums=(0, 1, 2))
def _run(
    work: Workload, replicates: int, reducing: PyTree, everything: Chunk, inputs: Chunk | None
) -> object:
    """`reducing` has the two functions of a `Reducer`, if there is one."""

    def run_on(on_cpu: bool, everything: Chunk, inputs: Chunk) -> object:
        # XLA would simplify arithmetic on constants, and so undo the clock's second float.
        everything = jax.lax.optimization_barrier(everything)
        # A CPU holds only a tile's lanes at a time, whereas an accelerator holds a chunk's.
        at_once = on_cpu and not (reducing or work.holds_every_row)
        size = replicates if at_once else work.chunk_size(replicates, on_cpu)
        job = work.job(on_cpu, size)
        if reducing:
            return _reduced(job, everything, Reducer._make([*reducing, inputs]), replicates, size)
        if size == replicates:
            return _whole(job, everything)
        keep_all = Reducer(lambda saved, _: (saved, None), lambda *_: None, everything)
        return _reduced(job, everything, keep_all, replicates, size)[0]

    on_cpu = functools.partial(hinted_if_accepted, functools.partial(run_on, True))
    elsewhere = functools.partial(run_on, False)
    if work.portable:
        return (on_cpu if default_device().platform == "cpu" else elsewhere)(everything, inputs)
    return jax.lax.platform_dependent(everything, inputs, cpu=on_cpu, default=elsewhere)


def _whole(job: Job, chunk: Chunk) -> object:
    return job.finish(job.resume(chunk, job.begin(chunk), jnp.int32(1))[0])


def _reduced(
    job: Job, everything: Chunk, reducer: Reducer[Rows, Totals], replicates: int, size: int
) -> tuple[Rows, Totals]:
    """One chunk after another, so that only one is held whole."""

    def run(start: jax.Array) -> tuple[Rows, Totals]:
        count = jnp.minimum(replicates - start, size)
        saved = _whole(job, everything.part(start, count, size))
        return reducer.reduce(saved, reducer.inputs.part(start, count, size))

    traced = jax.jit(run)

    def step(so_far: Totals, start: Array) -> tuple[Totals, Rows]:
        rows, totals = traced(start)
        return choose(start == 0, totals, reducer.combine(so_far, totals)), rows

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced, jnp.int32(0))[1])
    totals, rows = jax.lax.scan(step, nothing, np.arange(0, replicates, size, dtype=np.int32))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:replicates], rows), totals


@jax.custom_jvp
def without_gradient(inputs: Tree) -> Tree:
    """The inputs, by which nothing may then be differentiated."""
    return inputs


@without_gradient.defjvp
def _refuse_gradient(primals: object, tangents: object) -> NoReturn:
    raise ModelError(
        "a stochastic path has no derivative, and zero would mislead; for that of the mean, use "
        "jaxsim.sensitivity, or differentiate jaxsim.expectation by its params. Or differentiate "
        "the mean field with jaxsim.solve, or pass the inputs through jax.lax.stop_gradient"
    )
