"""Puts the pieces of a run together as they arrive, so that none has to be kept."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.devices import (
    chosen_device,
    cores,
    default_device,
    most_at_once,
    tracing,
    with_callers_settings,
)
from jaxsim.ensemble import hosts
from jaxsim.ensemble.chunks import Chunk, Digest, JobFactory, Runner
from jaxsim.ensemble.progress import Progress
from jaxsim.ensemble.schedule import Piece, Schedule
from jaxsim.ensemble.sharding import Team
from jaxsim.ensemble.traced import run_traced
from jaxsim.model.values import is_traced

_CPU_CHUNK_BYTES, _CPU_CHUNK_REPLICATES = 2**26, 2**13
_CPU_MOST_BYTES = 2**28
_ACCELERATOR_CHUNK_REPLICATES = 2**20
_FEWEST_FOR_A_CORE = 16


class Collector:
    """`processes` take chunks of `size` in turn. Rows that one accelerator made stay there."""

    def __init__(
        self,
        total: int,
        size: int,
        processes: int,
        on_host: bool,
        combine: Callable[[Any, Any], Any] | None,
    ) -> None:
        self.total, self.size, self.processes, self.on_host = total, size, processes, on_host
        self.combine = combine or (lambda first, second: None)
        self._rows: Any = None
        self._totals: Any = None
        self._on_device: dict[int, Any] = {}
        self._lock = threading.Lock()

    def chunks(self, process: int) -> Iterator[Piece]:
        """With none to run, an empty one shows the process what shape the results have."""
        starts = range(process * self.size, self.total, self.processes * self.size)
        return (Piece(each, min(each + self.size, self.total)) for each in starts or [self.total])

    def add(self, piece: Piece, rows: Any, totals: Any) -> None:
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

    def result(self) -> tuple[Any, Any]:
        """The rows and the totals of all processes."""
        rows, totals = self._rows, self._totals
        if not self.on_host:
            parts = [self._on_device[start] for start in sorted(self._on_device)]
            return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts), totals
        if self.processes > 1:
            rows, each = hosts.exchange(rows, totals, self.size)
            totals = functools.reduce(self.combine, each)
        return jax.tree.map(lambda table: table[: self.total], rows), totals


def _devices(replicates: int) -> tuple[Team, int]:
    """This process's devices, and how many processes share the run."""
    chosen = chosen_device()
    if replicates < 2 * _FEWEST_FOR_A_CORE or not isinstance(chosen, str | None):
        return Team((default_device(),)), 1
    return Team(tuple(jax.local_devices(backend=chosen))), jax.process_count(chosen)


def shared_between_processes(replicates: int) -> bool:
    return _devices(replicates)[1] > 1


def run_job(
    make_job: JobFactory,
    everything: Chunk,
    row_bytes: int,
    fatal: Sequence[int],
    progress: Progress | None,
    lane_bytes: int = 0,
    cpu_lanes: int = 128,
    digest: Digest | None = None,
) -> Any:
    """The job's saved rows for every replicate; or with a `digest`, its rows and its totals.

    They are on the host, unless one accelerator made them. Rows after the first with a `fatal`
    status may be missing or unfinished. `lane_bytes` is what a replicate needs while it runs,
    which on an accelerator all of a chunk do at once, and on a CPU at most `cpu_lanes`.
    """
    replicates = int(everything.count)

    def chunk_size(on_cpu: bool, slots: int = 1, devices: Sequence[Any] = ()) -> int:
        """Equal chunks, and equally many for each core or device."""
        if on_cpu:
            largest = _largest_cpu_chunk(row_bytes, cpu_lanes)
        else:
            fitting = most_at_once(row_bytes + lane_bytes, *devices or [default_device()])
            largest = min(fitting, _ACCELERATOR_CHUNK_REPLICATES)
        rounds = math.ceil(replicates / (slots * largest))
        return math.ceil(replicates / (slots * rounds))

    if tracing() or is_traced(everything, digest and digest.inputs):
        return run_traced(make_job, everything, digest, chunk_size)
    team, processes = _devices(replicates)
    busy = min(cores(), math.ceil(replicates / (processes * _FEWEST_FOR_A_CORE)))
    workers = max(busy // len(team.devices), 1) if team.on_cpu else 1
    slots = workers * len(team.devices)
    size = chunk_size(team.on_cpu, slots * processes, team.devices)
    if processes > 1:
        size = hosts.agree_on_size(size, (everything, digest and digest.inputs, row_bytes, fatal))
    # Rounded up, so that similar numbers of replicates share compiled code.
    job = make_job(team.on_cpu, 1 << (size - 1).bit_length())
    on_host = team.on_cpu or slots * processes > 1
    collector = Collector(replicates, size, processes, on_host, digest.combine if digest else None)
    chunks = collector.chunks(jax.process_index() if processes > 1 else 0)
    schedule = Schedule(chunks, replicates, fatal, slots, cpu_lanes if team.on_cpu else size)
    found = _supervise(
        lambda: Runner(job, everything, digest, team), workers, schedule, collector, progress
    )
    return found if digest else found[0]


def _supervise(
    compiled: Callable[[], Runner],
    workers: int,
    schedule: Schedule,
    collector: Collector,
    progress: Progress | None,
) -> tuple[Any, Any]:
    """The caller's thread only waits, and so is free for `progress` and Ctrl-C."""
    everywhere = shown = 0.0

    def note(done: float) -> None:
        nonlocal everywhere
        everywhere = done

    @with_callers_settings
    def with_other_processes() -> tuple[Any, Any]:
        hosts.keep_in_step(schedule, note)
        return collector.result()

    with futures.ThreadPoolExecutor(workers + 1, "jaxsim") as pool:
        try:
            shared = [pool.submit(with_other_processes)] if collector.processes > 1 else []
            work = with_callers_settings(compiled().work)
            waiting: set[futures.Future[Any]] = {
                *shared,
                *(pool.submit(work, schedule, collector.add) for _ in range(workers)),
            }
            while waiting:
                ended, waiting = futures.wait(waiting, 0.1, futures.FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                if waiting and progress is not None:
                    shown = max(shown, everywhere, schedule.done())
                    progress(min(shown / schedule.total, 1.0))
        except BaseException:
            schedule.abandon()
            raise
    if progress is not None and schedule.needed == schedule.total:
        progress(1.0)
    return shared[0].result() if shared else collector.result()


def _largest_cpu_chunk(row_bytes: int, lanes: int) -> int:
    # Large rows are given more memory, or a tile would have idle lanes.
    to_fill_tiles = min(2 * lanes, _CPU_MOST_BYTES // row_bytes)
    return min(_CPU_CHUNK_REPLICATES, max(_CPU_CHUNK_BYTES // row_bytes, to_fill_tiles, 1))
