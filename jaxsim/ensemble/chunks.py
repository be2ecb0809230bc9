"""Runs a job over replicates: in chunks, on every core, in slices short enough for Ctrl-C."""

import concurrent.futures
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.kernels import CPU_OPTIONS

Progress = Callable[[float], object]

_SLICE_SECONDS = 0.2
_FIRST_BUDGET = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chunk:
    """`count` consecutive replicates, from number `first`.

    `batched` says which leaves of `own` have a row for each; the others serve all alike.
    """

    shared: Any
    own: Any
    first: Any
    count: Any
    batched: tuple[bool, ...] = field(metadata={"static": True})
    metered: int = field(default=0, metadata={"static": True})  # what a block costs of the budget

    def map_rows(self, function: Callable[[Any], Any]) -> Any:
        leaves, structure = jax.tree.flatten(self.own)
        pairs = zip(leaves, self.batched, strict=True)
        return jax.tree.unflatten(
            structure, [function(leaf) if rows else leaf for leaf, rows in pairs]
        )

    def take(self, rows: jax.Array) -> tuple[Any, Any]:
        """The inputs of some rows, and their axes for `vmap`."""
        axes = jax.tree.unflatten(
            jax.tree.structure(self.own), [0 if has else None for has in self.batched]
        )
        return self.map_rows(lambda leaf: jnp.asarray(leaf).at[rows].get(mode="clip")), axes


class Report(NamedTuple):
    unfinished: jax.Array
    replicates_done: jax.Array
    status: jax.Array


class Job(Protocol):
    """An engine's loop over one chunk. It is hashable, and equal jobs share compiled code."""

    @property
    def capacity(self) -> int: ...
    def __hash__(self) -> int: ...
    def begin(self, chunk: Chunk) -> Any: ...
    def resume(self, chunk: Chunk, carry: Any, budget: Any) -> tuple[Any, Report]: ...
    def finish(self, carry: Any) -> Any: ...


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_traced(job: Job, everything: Chunk) -> Any:
    """All replicates as one chunk, in one piece of traced code."""
    return job.finish(job.resume(everything, job.begin(everything), jnp.int32(1))[0])


@functools.lru_cache(maxsize=128)
def _compiled(job: Job, device: Any, structure: Any, shapes: Any, x64: bool) -> tuple[Any, Any]:
    placement = jax.device_put(np.int32(0), device).sharding
    place = functools.partial(jax.ShapeDtypeStruct, sharding=placement)
    chunk = structure.unflatten([place(*shape) for shape in shapes])
    options = CPU_OPTIONS if device.platform == "cpu" else None
    begin = jax.jit(job.begin, keep_unused=True).lower(chunk)
    carry = jax.tree.map(lambda leaf: place(leaf.shape, leaf.dtype), begin.out_info)
    resume = jax.jit(job.resume, donate_argnums=1).lower(chunk, carry, place((), np.int32))
    return begin.compile(), resume.compile(options)


class Runner:
    """One run outside tracing. Every worker takes the next chunk until none is left."""

    def __init__(
        self, job: Job, everything: Chunk, device: Any, size: int, fatal: Sequence[int]
    ) -> None:
        self.job, self.everything, self.device, self.fatal = job, everything, device, fatal
        self.size = size
        self.total = int(everything.count)
        self.starts = range(0, self.total, size)
        self.done = dict.fromkeys(self.starts, 0.0)
        # After a fatal status, only an earlier replicate's could change what happens next.
        self.needed = self.total
        self.lock = threading.Lock()
        self.x64 = bool(jax.config.read("jax_enable_x64"))

    def run(self, workers: int, progress: Progress | None) -> list[Any]:
        """Each chunk's saved rows, in order."""
        leaves, structure = jax.tree.flatten(self._chunk(0))
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self.begin, self.resume = _compiled(self.job, self.device, structure, shapes, self.x64)
        with concurrent.futures.ThreadPoolExecutor(workers, "jaxsim") as pool:
            try:
                futures = [pool.submit(self._work, start) for start in self.starts]
                for future in futures:
                    while concurrent.futures.wait([future], timeout=0.1).not_done:
                        if progress is not None:
                            progress(min(sum(self.done.values()) / self.total, 1.0))
                    future.result()
            except BaseException:
                self.needed = 0
                raise
        if progress is not None and self.needed == self.total:
            progress(1.0)
        return [rows for future in futures if (rows := future.result()) is not None]

    def _count(self, start: int) -> np.int32:
        return np.int32(min(self.size, max(self.needed - start, 0)))

    def _chunk(self, start: int) -> Chunk:
        def rows(leaf: np.ndarray) -> np.ndarray:
            return leaf.take(range(start, start + self.job.capacity), axis=0, mode="clip")

        whole = self.everything
        first = np.int32(whole.first + start)
        return Chunk(
            whole.shared, whole.map_rows(rows), first, self._count(start), whole.batched, 1
        )

    def _work(self, start: int) -> Any:
        if start >= self.needed:
            return None
        with jax.enable_x64(self.x64):
            chunk = jax.device_put(self._chunk(start), self.device)
            carry, budget = self.begin(chunk), _FIRST_BUDGET
            while start < self.needed:
                began = time.perf_counter()
                chunk = Chunk(**vars(chunk) | {"count": self._count(start)})
                carry, report = self.resume(chunk, carry, np.int32(budget))
                unfinished, done, status = jax.device_get(report)
                self.done[start] = float(done)
                for row in np.flatnonzero(np.isin(status, self.fatal))[:1]:
                    with self.lock:
                        self.needed = min(self.needed, start + int(row) + 1)
                if not unfinished:
                    break
                growth = min(_SLICE_SECONDS / (time.perf_counter() - began), 8)
                budget = min(max(int(budget * growth), 1), 2**30)
            return self.job.finish(carry)
