"""Chunks of replicates, the job that an engine supplies for one, and the loop that runs a job.

A job is run in slices of a fraction of a second, so that the host can report progress, hear Ctrl-C,
and give an idle core some of a busy one's replicates.
"""

import functools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.devices import default_device, most_at_once
from jaxsim.backend.interrupts import raise_flag
from jaxsim.backend.jaxprs import quickly
from jaxsim.ensemble.keys import Words, replicate_key
from jaxsim.ensemble.schedule import Piece, WorkQueue
from jaxsim.ensemble.sharding import DeviceGroup, TreeShapes, shapes_of
from jaxsim.model.values import Array, PyTree

Shared = TypeVar("Shared")
Own = TypeVar("Own")
Carry = TypeVar("Carry")
Saved = TypeVar("Saved", covariant=True)
Rows = TypeVar("Rows")
Totals = TypeVar("Totals")
# A whole number, on the host or traced.
Count = int | np.integer | Array

# An idle core waits for the end of another's slice to be given some of its rows.
_CPU_SLICE_SECONDS, _ACCELERATOR_SLICE_SECONDS = 0.05, 0.2
_FIRST_BUDGET = 64
_CPU_CHUNK_BYTES, _CPU_MOST_BYTES = 2**26, 2**28
_CPU_CHUNK_REPLICATES, _ACCELERATOR_CHUNK_REPLICATES = 2**13, 2**20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chunk(Generic[Shared, Own]):
    """The inputs of `count` consecutive replicates, from number `first`.

    Attributes:
        shared: What all replicates must have in common, such as the output times.
        per_replicate: What they may differ in.
        batched: For each leaf of `per_replicate`, whether it does have a row for each.
    """

    shared: Shared
    per_replicate: Own
    first: Count
    count: Count
    batched: tuple[bool, ...] = field(metadata={"static": True})
    # 1 when a job runs in slices; 0 in traced code, where it then runs to the end.
    budget_per_block: int = field(default=0, metadata={"static": True})
    # The two words of the run's key; or a row with those of each replicate's own.
    key: Array | None = None
    flag: Array | None = None  # raised on Ctrl-C; see `backend.interrupts`

    def keys(self, rows: jax.Array) -> Words:
        """The key of the replicate in each of these rows."""
        assert self.key is not None
        if self.key.ndim == 1:
            return replicate_key(self.key, self.first + rows)
        words = jnp.asarray(self.key).at[rows].get(mode="clip")
        return words[..., 0], words[..., 1]

    def map_rows(self, function: Callable[[Array], Array]) -> Own:
        """`per_replicate`, with `function` applied to the leaves that have rows."""
        leaves, structure = jax.tree.flatten(self.per_replicate)
        pairs = zip(leaves, self.batched, strict=True)
        return jax.tree.unflatten(
            structure, [function(leaf) if rows else leaf for leaf, rows in pairs]
        )

    def take(self, rows: jax.Array) -> tuple[Own, PyTree]:
        """The inputs of some rows, and their axes for `vmap`."""
        axes = jax.tree.unflatten(
            jax.tree.structure(self.per_replicate), [0 if has else None for has in self.batched]
        )
        return self.map_rows(lambda leaf: jnp.asarray(leaf).at[rows].get(mode="clip")), axes

    def alone(self, own: Own) -> "Chunk[Shared, Own]":
        """The chunk of one replicate, whose inputs these are."""
        return replace(self, per_replicate=own, count=1, batched=(False,) * len(self.batched))

    def part(self, start: Count, count: Count, chunk_size: int) -> "Chunk[Shared, Own]":
        """Its rows from `start`, of which `count` are wanted; the last is repeated to fill it."""
        module = jnp if isinstance(start, jax.Array) else np
        rows = start + module.arange(chunk_size, dtype=jnp.int32 if module is jnp else np.int64)
        own = self.map_rows(lambda leaf: module.take(leaf, rows, axis=0, mode="clip"))
        key = self.key
        if key is not None and key.ndim > 1:
            key = module.take(key, rows, axis=0, mode="clip")
        return replace(self, per_replicate=own, first=self.first + start, count=count, key=key)


class JobReport(NamedTuple):
    """How far a job has got with its chunk.

    The first two fields may be arrays for the host to add up, which saves XLA tuning a reduction.
    """

    unfinished: jax.Array
    replicates_done: Count
    status: jax.Array


class Job(Protocol[Carry, Saved]):
    """An engine's loop over one chunk. It is hashable, and equal jobs share compiled code.

    `begin` makes the loop's carry. `resume` advances it until the chunk is done or a budget of work
    is spent. `finish` takes from it a pytree with a row for each replicate.
    """

    @property
    def chunk_size(self) -> int: ...
    def __hash__(self) -> int: ...
    def begin(self, chunk: Chunk, /) -> Carry: ...
    def resume(
        self, chunk: Chunk, carry: Carry, budget: jax.Array, /
    ) -> tuple[Carry, JobReport]: ...
    def finish(self, carry: Carry, /) -> Saved: ...


@dataclass(frozen=True)
class Workload(Generic[Saved]):
    """What the driver must know of an engine's work, to cut it into chunks and make their job.

    Attributes:
        make_job: Called as `make_job(*structure, on_cpu, chunk_size)`. The job may hold more rows
            than it was asked to.
        structure: All that the compiled code depends on, but for the shapes of its inputs.
        row_bytes: What one replicate's outputs take.
        lane_bytes: What one replicate needs while it runs. On an accelerator a whole chunk runs
            at once, and on a CPU core at most `cpu_lanes`.
        holds_every_row: Whether a CPU's job too has the state of its whole chunk at once.
        fewest_for_a_core: Fewer replicates than this are not worth a thread or a device.
        most_rows: The engine's own limits on a chunk, on a CPU and on an accelerator.
        collective: Whether the processes of `jax.distributed` share the run.
        portable: Whether either form of the job is right on any device. Traced code then holds
            the default device's alone, which halves the time to trace.
        watches_flag: Whether the CPU's job, whose slices may be long, stops at its chunk's `flag`.
        direct: For a job that is machine code of its own, called as `direct(*structure, chunk)`
            outside tracing, in place of XLA.
    """

    make_job: Callable[..., Job[Any, Saved]]
    structure: tuple[Hashable, ...]
    row_bytes: int
    lane_bytes: int = 0
    cpu_lanes: int = 128
    holds_every_row: bool = False
    fewest_for_a_core: int = 16
    most_rows: tuple[int, int] = (2**31, 2**31)
    collective: bool = True
    portable: bool = False
    watches_flag: bool = False
    direct: Callable[..., "DirectRunner"] | None = None

    def job(self, on_cpu: bool, chunk_size: int) -> Job[Any, Saved]:
        """The job for a CPU or an accelerator. Its carry is its own affair."""
        return self.make_job(*self.structure, on_cpu, chunk_size)

    def largest_chunk(self, on_cpu: bool, devices: Sequence[jax.Device] = ()) -> int:
        """The most replicates in a chunk that memory and the engine allow."""
        if not on_cpu:
            each = self.row_bytes + self.lane_bytes
            fitting = most_at_once(each, *devices or [default_device()])
            return min(fitting, _ACCELERATOR_CHUNK_REPLICATES, self.most_rows[1])
        each = self.row_bytes + self.lane_bytes * self.holds_every_row
        # Large rows are given more memory, or a tile would have idle lanes.
        to_fill_tiles = min(2 * self.cpu_lanes, _CPU_MOST_BYTES // each)
        fitting = max(_CPU_CHUNK_BYTES // each, to_fill_tiles, 1)
        return min(fitting, _CPU_CHUNK_REPLICATES, self.most_rows[0])

    def chunk_size(
        self, replicates: int, on_cpu: bool, slots: int = 1, devices: Sequence[jax.Device] = ()
    ) -> int:
        """Equal chunks, and equally many for each of so many cores or devices."""
        rounds = math.ceil(replicates / (slots * self.largest_chunk(on_cpu, devices)))
        return math.ceil(replicates / (slots * rounds))


class Reducer(NamedTuple, Generic[Rows, Totals]):
    """Turns each chunk's saved rows into smaller rows and totals, before the next chunk is run.

    `reduce(saved, its part of inputs)` is hashable, and ignores the rows past the part's count.
    `combine` gives the same in any order, on the host or in traced code.
    """

    reduce: Callable[[PyTree, Chunk], tuple[Rows, Totals]]
    combine: Callable[[Totals, Totals], Totals]
    inputs: Chunk


class _Compiled(NamedTuple):
    begin: jax.stages.Compiled
    resume: jax.stages.Compiled
    finish: Callable[[object], object]
    saved: TreeShapes  # on one device


@functools.lru_cache(maxsize=128)
@quickly()
def _compiled(job: Job, group: DeviceGroup, shapes: TreeShapes, x64: bool) -> _Compiled:
    chunk = group.examples(shapes)
    begin = group.jit(job.begin, keep_unused=True).lower(chunk)
    one_carry = group.shapes_on_each(begin.out_info)
    carry, budget = group.examples(shapes_of((one_carry, np.int32(0))))
    resume = group.jit(job.resume, donate_argnums=1)
    return _Compiled(
        begin.compile(),
        group.compile(resume, chunk, carry, budget),
        group.jit(job.finish) if len(group.devices) > 1 else job.finish,
        shapes_of(jax.eval_shape(job.finish, one_carry)),
    )


@functools.lru_cache(maxsize=128)
def _compiled_reducer(
    reduce: Callable[[object, Chunk], object],
    group: DeviceGroup,
    saved: TreeShapes,
    shapes: TreeShapes,
    x64: bool,
) -> jax.stages.Compiled:
    """Apart from the job, since models of one shape can share it."""
    examples = group.examples(saved), group.examples(shapes)
    return group.compile(group.jit(reduce), *examples)


class Runner:
    """One run outside tracing. Each device has a piece, and takes another when done."""

    def __init__(
        self, job: Job, everything: Chunk, reducer: Reducer | None, group: DeviceGroup
    ) -> None:
        self.job, self.everything, self.reducer, self.group = job, everything, reducer, group
        x64 = bool(jax.config.read("jax_enable_x64"))
        shapes = shapes_of(self._part(everything, 0, 0))
        self.begin, self.resume, self.finish, saved = _compiled(job, group, shapes, x64)
        if reducer is not None:
            shapes = shapes_of(self._part(reducer.inputs, 0, 0))
            self.reduce = _compiled_reducer(reducer.reduce, group, saved, shapes, x64)
        self.flag = group.place([everything.flag] * len(group.devices))

    def interrupt(self) -> None:
        """End the slices that are under way, if the job watches a flag."""
        if isinstance(self.flag, jax.Array):
            raise_flag(self.flag)

    def _part(self, whole: Chunk, start: int, count: int | np.int32) -> Chunk:
        return replace(
            whole.part(np.int32(start), np.int32(count), self.job.chunk_size), budget_per_block=1
        )

    def _placed(
        self, whole: Chunk, pieces: Sequence[Piece | None], counts: Sequence[np.int32]
    ) -> Chunk:
        starts = [piece.start if piece else 0 for piece in pieces]
        return self.group.place(
            [self._part(whole, *each) for each in zip(starts, counts, strict=True)]
        )

    def work(self, schedule: WorkQueue, collect: Callable[[Piece, object, object], None]) -> None:
        """`collect` is given each piece's rows and totals."""
        group, carry = self.group, None
        seconds = _CPU_SLICE_SECONDS if group.on_cpu else _ACCELERATOR_SLICE_SECONDS
        pieces: list[Piece | None] = [None] * len(group.devices)
        while True:
            fresh = schedule.fill(pieces)
            if not any(pieces):
                return
            counts = [np.int32(schedule.count(piece)) for piece in pieces]
            if sum(fresh) == sum(piece is not None for piece in pieces):
                carry, budget = None, _FIRST_BUDGET
            if any(fresh):
                chunk = self._placed(self.everything, pieces, counts)
                carry = group.pick(fresh, self.begin(chunk), carry)
            began = time.perf_counter()
            chunk = replace(chunk, count=group.stack(counts), flag=self.flag)
            carry, reports = self._run_slice(chunk, carry, budget)
            if any(report.unfinished for report in reports):
                growth = min(seconds / (time.perf_counter() - began), 8)
                budget = min(max(int(budget * growth), 1), 2**30)
            for piece, (unfinished, done, status) in zip(pieces, reports, strict=True):
                if piece is not None:
                    schedule.report(piece, bool(unfinished), float(done), np.asarray(status))
            ended = {i: p for i, p in enumerate(pieces) if p and not reports[i].unfinished}
            if ended:
                self._hand_over(carry, pieces, counts, ended, collect)
            for index, piece in ended.items():
                schedule.finish(piece)
                pieces[index] = None

    def _run_slice(self, chunk: Chunk, carry: Carry, budget: int) -> tuple[Carry, list[JobReport]]:
        """The next carry, and each device's report."""
        budgets = self.group.stack([np.int32(budget)] * len(self.group.devices))
        try:
            carry, reports = self.resume(chunk, carry, budgets)
            reports = jax.device_get(reports)
        except ValueError as error:  # What JAX calls a failure of any call but a program's first.
            raise jax.errors.JaxRuntimeError(str(error)) from error
        return carry, [
            JobReport(unfinished.any(), done.sum(), status)
            for unfinished, done, status in self.group.unstack(reports)
        ]

    def _hand_over(
        self,
        carry: object,
        pieces: Sequence[Piece | None],
        counts: Sequence[np.int32],
        ended: dict[int, Piece],
        collect: Callable[[Piece, object, object], None],
    ) -> None:
        found = self.finish(carry), None
        if self.reducer is not None:
            found = self.reduce(found[0], self._placed(self.reducer.inputs, pieces, counts))
        for index, piece in ended.items():
            collect(piece, *self.group.share(found, index))


@dataclass(frozen=True)
class DirectRunner:
    """One run of a kernel on a CPU's lanes, which writes each replicate's results into `rows`.

    Attributes:
        for_a_thread: Gives a function that runs the replicates from a first to a stop.
        status: Part of `rows`.
        flag: What the kernel watches; see `backend.interrupts`.
    """

    total: int
    lanes: int
    for_a_thread: Callable[[], Callable[[int, int], None]]
    rows: object
    status: np.ndarray
    flag: np.ndarray

    def interrupt(self) -> None:
        self.flag.fill(1)

    def work(self, schedule: WorkQueue) -> None:
        """Run one piece after another."""
        run = self.for_a_thread()
        while True:
            pieces: list[Piece | None] = [None]
            schedule.fill(pieces)
            if (piece := pieces[0]) is None:
                return
            run(piece.start, piece.start + schedule.count(piece))
            schedule.report(piece, False, 0, self.status[piece.start : piece.stop])
            schedule.finish(piece)
