"""Runs a job over all of its chunks, on the cores, devices and hosts at hand.

`simulate`, `sweep`, `fit` and batches of `solve` all come through `run_job`, and grow their buffers
through `with_growing_buffer`.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.devices import (
    chosen_device,
    cores,
    default_device,
    tracing,
    with_callers_settings,
)
from jaxsim.backend.interrupts import lowered_flag
from jaxsim.ensemble import hosts
from jaxsim.ensemble.chunks import Chunk, DirectRunner, Reducer, Runner, Workload
from jaxsim.ensemble.progress import Progress
from jaxsim.ensemble.schedule import Piece, WorkQueue
from jaxsim.ensemble.sharding import DeviceGroup
from jaxsim.ensemble.traced import run_traced
from jaxsim.model.values import Array, is_traced
from jaxsim.results.status import Status

Found = TypeVar("Found")
Rows = TypeVar("Rows")
Totals = TypeVar("Totals")
# What each worker does with the queue, and how to interrupt them.
_Started = tuple[Callable[[WorkQueue], None], Callable[[], None]]
_GROWTH, _MOST_THREADS = 8, 4096
_PIECES_A_CORE, _MOST_GROUPS = 16, 32


class Collector:
    """Puts the pieces of a run together as they arrive, so that none has to be kept.

    `processes` take chunks of `size` in turn. Rows that one accelerator made stay on it.
    """

    def __init__(
        self,
        total: int,
        size: int,
        processes: int,
        on_host: bool,
        combine: Callable[[object, object], object] | None,
    ) -> None:
        self.total, self.size, self.processes, self.on_host = total, size, processes, on_host
        self.combine = combine or (lambda first, second: None)
        self._rows: object = None
        self._totals: object = None
        self._on_device: dict[int, object] = {}
        self._lock = threading.Lock()

    def chunks(self, process: int) -> Iterator[Piece]:
        """With none to run, an empty one shows the process what shape the results have."""
        starts = range(process * self.size, self.total, self.processes * self.size)
        return (Piece(each, min(each + self.size, self.total)) for each in starts or [self.total])

    def add(self, piece: Piece, rows: object, totals: object) -> None:
        """Take in a finished piece. Several threads may call this at once."""
        count, turn = piece.stop - piece.start, self.processes * self.size
        totals = jax.tree.map(np.asarray, totals)
        with self._lock:
            self._totals = totals if self._totals is None else self.combine(self._totals, totals)
            if not self.on_host:
                self._on_device[piece.start] = jax.tree.map(lambda leaf: leaf[:count], rows)
                return
            if self._rows is None:
                length = math.ceil(self.total / turn) * self.size
                self._rows = jax.tree.map(
                    lambda leaf: np.zeros((length, *leaf.shape[1:]), leaf.dtype), rows
                )
        first = piece.start // turn * self.size + piece.start % self.size
        for table, part in zip(jax.tree.leaves(self._rows), jax.tree.leaves(rows), strict=True):
            table[first : first + count] = np.asarray(part)[:count]

    def result(self) -> tuple[object, object]:
        """The rows and the totals of all processes."""
        rows, totals = self._rows, self._totals
        if not self.on_host:
            parts = [self._on_device[start] for start in sorted(self._on_device)]
            return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts), totals
        if self.processes > 1:
            rows, each = hosts.exchange(rows, totals, self.size)
            totals = functools.reduce(self.combine, each)
        return jax.tree.map(lambda table: table[: self.total], rows), totals


def _devices(replicates: int, fewest: int, collective: bool) -> tuple[DeviceGroup, int]:
    """This process's devices, and how many processes share the run."""
    chosen = chosen_device()
    if replicates < 2 * fewest or not isinstance(chosen, str | None):
        return DeviceGroup((default_device(),)), 1
    processes = jax.process_count(chosen) if collective else 1
    return DeviceGroup(tuple(jax.local_devices(backend=chosen))), processes


def shared_between_processes(replicates: int) -> bool:
    """Whether the processes of `jax.distributed` would share a run of so many replicates."""
    return _devices(replicates, Workload.fewest_for_a_core, True)[1] > 1


@overload
def run_job(
    work: Workload[Found],
    everything: Chunk,
    fatal: Sequence[int] = (),
    progress: Progress | None = None,
) -> Found: ...
@overload
def run_job(
    work: Workload,
    everything: Chunk,
    fatal: Sequence[int] = (),
    progress: Progress | None = None,
    *,
    reducer: Reducer[Rows, Totals],
) -> tuple[Rows, Totals]: ...
def run_job(
    work: Workload,
    everything: Chunk,
    fatal: Sequence[int] = (),
    progress: Progress | None = None,
    *,
    reducer: Reducer | None = None,
) -> object:
    """The job's saved rows for every replicate; or with a `reducer`, its rows and its totals.

    They are on the host, unless one accelerator made them. Rows after the first with a `fatal`
    status may be missing or unfinished.
    """
    if tracing() or is_traced(everything, reducer and reducer.inputs):
        return run_traced(work, everything, reducer, run_job)
    replicates = int(everything.count)
    if work.direct is not None:
        return _run_directly(work.direct(*work.structure, everything), fatal, progress)
    group, processes = _devices(replicates, work.fewest_for_a_core, work.collective)
    busy = min(cores(), math.ceil(replicates / (processes * work.fewest_for_a_core)))
    workers = max(busy // len(group.devices), 1) if group.on_cpu else 1
    at_once = workers * len(group.devices)
    size = work.chunk_size(replicates, group.on_cpu, at_once * processes, group.devices)
    if processes > 1:
        size = hosts.agree_on_size(
            size, (everything, reducer and reducer.inputs, work.row_bytes, fatal)
        )
    # Rounded up, so that similar numbers of replicates share compiled code.
    job = work.job(group.on_cpu, 1 << (size - 1).bit_length())
    if work.watches_flag and group.on_cpu:
        everything = replace(everything, flag=lowered_flag())
    on_host = group.on_cpu or at_once * processes > 1
    collector = Collector(
        replicates, size, processes, on_host, reducer.combine if reducer else None
    )
    chunks = collector.chunks(jax.process_index() if processes > 1 else 0)
    schedule = WorkQueue(
        chunks, replicates, fatal, at_once, work.cpu_lanes if group.on_cpu else size
    )

    def compiled() -> _Started:
        runner = Runner(job, everything, reducer, group)
        work = with_callers_settings(runner.work)
        return lambda schedule: work(schedule, collector.add), runner.interrupt

    jointly = collector.result if processes > 1 else None
    found = _supervise(compiled, workers, schedule, progress, jointly) or collector.result()
    return found if reducer else found[0]


def _run_directly(runner: DirectRunner, fatal: Sequence[int], progress: Progress | None) -> object:
    """Each core takes a few groups of lanes at a time, and writes their rows in place."""
    total, lanes = runner.total, runner.lanes
    if total <= lanes and progress is None:  # A queue would take as long as a small solve.
        running = _threads().submit(runner.for_a_thread(), 0, total)
        try:
            running.result()
        except BaseException:
            runner.interrupt()
            raise
        return runner.rows
    workers = min(cores(), math.ceil(total / lanes))
    size = lanes * min(math.ceil(total / (lanes * workers * _PIECES_A_CORE)), _MOST_GROUPS)
    pieces = (Piece(start, min(start + size, total)) for start in range(0, total, size))
    schedule = WorkQueue(pieces, total, fatal, workers, size)
    _supervise(lambda: (runner.work, runner.interrupt), workers, schedule, progress)
    return runner.rows


@functools.cache
def _threads() -> futures.ThreadPoolExecutor:
    """Kept between runs, since starting a thread takes a good part of a small solve's time."""
    return futures.ThreadPoolExecutor(_MOST_THREADS, "jaxsim")


def _supervise(
    compiled: Callable[[], _Started],
    workers: int,
    schedule: WorkQueue,
    progress: Progress | None,
    jointly: Callable[[], Found] | None = None,
) -> Found | None:
    """Run the workers. The caller's thread only waits, and so is free for `progress` and Ctrl-C.

    Where processes share the run, it returns what they find `jointly` once all are done.
    """
    everywhere = shown = 0.0
    interrupt = None

    def note(done: float) -> None:
        nonlocal everywhere
        everywhere = done

    @with_callers_settings
    def with_other_processes(find: Callable[[], Found]) -> Found:
        hosts.keep_in_step(schedule, note)
        return find()

    pool, waiting = _threads(), set[futures.Future[Any]]()
    try:
        shared = [pool.submit(with_other_processes, jointly)] if jointly else []
        waiting.update(shared)
        work, interrupt = compiled()
        waiting.update(pool.submit(work, schedule) for _ in range(workers))
        while waiting:
            ended, waiting = futures.wait(waiting, 0.1, futures.FIRST_EXCEPTION)
            for future in ended:
                future.result()
            if waiting and progress is not None:
                shown = max(shown, everywhere, schedule.done())
                progress(min(shown / schedule.total, 1.0))
    except BaseException:
        schedule.abandon()
        if interrupt is not None:
            interrupt()
        futures.wait(waiting)
        raise
    if progress is not None and schedule.needed == schedule.total:
        progress(1.0)
    return shared[0].result() if shared else None


def with_growing_buffer(
    attempt: Callable[[int, Sequence[Status]], tuple[Found, Array | None]],
    size: int,
    largest: int,
    throw: bool,
) -> tuple[Found, int]:
    """The result of the first attempt whose buffer does not overflow, and that buffer's size.

    Compiled code has buffers of fixed size: for pending completions, agents or a solver's past.
    Draws depend on counters alone, so a run that starts again with more room takes the same paths.

    Args:
        attempt: Given a size, and the statuses at which it may stop early. It returns its result
            and each replicate's status, or None for those if they are being traced.
        throw: Whether any failure will be raised, so that nothing after it is needed.
    """
    while True:
        may_grow = size < largest
        fatal = [Status.BUFFER_FULL] if may_grow else []
        if throw:
            fatal = list(Status)[1:]
        found, status = attempt(size, fatal)
        if not may_grow or status is None or not np.any(status):
            return found, size
        failures = np.atleast_1d(status)
        failures = failures[np.isin(failures, fatal)]
        if not failures.size or failures[0] != Status.BUFFER_FULL:
            return found, size
        size = min(size * _GROWTH, largest)
