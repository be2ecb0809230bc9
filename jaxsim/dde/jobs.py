"""A batch of solves as a job for the driver.

The solver of one member is translated into a kernel: on a CPU each member is a lane of its vectors,
and on an NVIDIA card a thread. Equations that cannot be translated stay with XLA, which solves one
member after another on a CPU, and all side by side on an accelerator.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.tree_util import PyTreeDef

from jaxsim.backend import jaxprs
from jaxsim.backend.compilers import Compiler
from jaxsim.backend.devices import tracing
from jaxsim.backend.hints import without_hints
from jaxsim.backend.interrupts import Revocable, lowered_flag
from jaxsim.backend.kernels import FOR_A_THREAD
from jaxsim.backend.llvm import LaneFunction, vector_lanes
from jaxsim.backend.packing import Row, rows_of
from jaxsim.backend.pausing import Paused, resume
from jaxsim.backend.writer import Unrolling
from jaxsim.dde.derivatives import adjoint
from jaxsim.dde.derivatives.modes import Answer, DerivativeRequest, answer
from jaxsim.dde.equations.problem import Inputs, Task
from jaxsim.dde.solver.linear_systems import system_of
from jaxsim.dde.solver.past import TERMS
from jaxsim.ensemble.chunks import Chunk, DirectRunner, Job, JobReport, Workload
from jaxsim.ensemble.threads import ThreadJob
from jaxsim.model.values import Array, PyTree

_CPU_CHUNK, _CPU_CHUNK_BYTES = 256, 2**24
_STEPS_OF_A_BLOCK = 1024  # the unit of a CPU's budget
_WORK_UNDER_JIT = 2**14  # steps times states, of one launch on a card
_IN_LOOPS = FOR_A_THREAD._replace(longest=4, most=16, choices=2, straight=500)

_SoFar = tuple[jax.Array, Answer]  # the next row, and a table of each result

# Jitted, so that the solver is traced once however many loops are put around it.
_solve_one = jax.jit(answer, static_argnums=(0, 1))


def _stopped_by(flag: Array | None, inputs: Inputs) -> Inputs:
    """The solver's loop reads `max_steps` through `limit_at`, which takes either form."""
    limit: PyTree = inputs.max_steps if flag is None else Revocable(inputs.max_steps, flag)
    return inputs._replace(max_steps=limit)


@dataclasses.dataclass(frozen=True)
class _InOneGo(abc.ABC):
    """A job that `solve`s its whole chunk at once, whatever the budget."""

    task: Task
    request: DerivativeRequest
    chunk_size: int

    @abc.abstractmethod
    def solve(self, chunk: Chunk) -> Answer:
        """A row for each member."""

    def begin(self, chunk: Chunk) -> Answer:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(self.solve, chunk))

    def resume(self, chunk: Chunk, carry: object, budget: jax.Array) -> tuple[Answer, JobReport]:
        found = self.solve(chunk)
        wanted = jnp.arange(self.chunk_size, dtype=jnp.int32) < chunk.count
        return found, JobReport(jnp.bool_(False), chunk.count, found[0].ending.status * wanted)

    def finish(self, carry: Answer) -> Answer:
        return carry


class OnLanes(_InOneGo):
    """A CPU's job in traced code. Other code has `run_directly`."""

    def solve(self, chunk: Chunk) -> PyTree:
        leaves: list[Array] = [
            *map(jnp.asarray, jax.tree.leaves(chunk.per_replicate)),
            lowered_flag(),
        ]
        kernel = _kernel_for(self.task, self.request, chunk, leaves)
        return kernel.traced(np.ones(self.chunk_size, bool), leaves)


def run_directly(
    task: Task, request: DerivativeRequest, directions: int, cpu_rows: int, chunk: Chunk
) -> DirectRunner:
    """The same kernel outside tracing, where it has every core."""
    count, flag = int(chunk.count), lowered_flag()
    leaves = [*map(np.asarray, jax.tree.leaves(chunk.per_replicate)), flag]
    function = _kernel_for(task, request, chunk, leaves)
    found: PyTree
    found, for_a_thread = function.prepared(count, leaves)
    status = found[0].ending.status
    return DirectRunner(count, function.lanes, for_a_thread, found, status, flag)


def _kernel_for(
    task: Task, request: DerivativeRequest, chunk: Chunk, leaves: Sequence[Array]
) -> LaneFunction:
    structure, x64 = jax.tree.structure((chunk.per_replicate, 0)), jax.config.read("jax_enable_x64")
    rows = rows_of(leaves, (*chunk.batched, False))
    return _kernel(task, request, structure, rows, vector_lanes() if any(chunk.batched) else 1, x64)


@functools.lru_cache(maxsize=128)
def _kernel(
    task: Task,
    request: DerivativeRequest,
    structure: PyTreeDef,
    rows: tuple[Row, ...],
    lanes: int,
    x64: bool,
) -> LaneFunction:
    def member(*given: PyTree) -> Answer:
        return _traced_member(task, request, structure, tuple(x[:2] for x in rows), x64)(*given)

    return LaneFunction(member, structure, rows, lanes, "solve", (task, request))


@functools.lru_cache(maxsize=32)
def _traced_member(
    task: Task, request: DerivativeRequest, structure: PyTreeDef, types: tuple, x64: bool
) -> Callable[..., Answer]:
    """Traced once, whichever inputs have rows. `jit` would trace it again under each `vmap`."""

    def member(inputs: Inputs, flag: jax.Array | None) -> Answer:
        return answer(task, request, _stopped_by(flag, inputs))

    examples = jax.tree.unflatten(structure, itertools.starmap(jax.ShapeDtypeStruct, types))
    with without_hints():
        jaxpr, shapes = jaxprs.trace_plainly(member, *examples)
    returned = jax.tree.structure(shapes)
    return lambda *given: jax.tree.unflatten(returned, jaxpr_as_fun(jaxpr)(*jax.tree.leaves(given)))


@dataclasses.dataclass(frozen=True)
class AsThreads(ThreadJob[Paused[Answer], None]):
    """A card's job. A launch takes a budget of steps, and the next goes on from there."""

    name = "solve"

    task: Task
    request: DerivativeRequest
    compiler: Compiler
    chunk_size: int
    numbers: int  # the states and sensitivities of a member

    @property
    def unrolling(self) -> Unrolling:  # type: ignore[override]
        """The stages of even three states would overfill the registers, so they are in memory."""
        return FOR_A_THREAD if self.numbers == 1 and not self.task.stiff else _IN_LOOPS

    def advance(
        self, chunk: Chunk, keys: None, carry: Paused[Answer] | None, steps: jax.Array
    ) -> Paused[Answer]:
        leaves, structure = jax.tree.flatten((chunk.per_replicate, None))
        types, x64 = tuple((x.shape, x.dtype) for x in leaves), jax.config.read("jax_enable_x64")
        member = _traced_member(self.task, self.request, structure, types, x64)
        if self.request.kind == "adjoint":
            steps = -(-steps // adjoint.attempts_of_a_turn(self.task))
        return resume(lambda: member(*leaves), carry, steps)

    def begin(self, chunk: Chunk) -> Paused[Answer]:
        def nothing_yet() -> Paused[Answer]:
            return self.advance(chunk.alone(chunk.take(jnp.int32(0))[0]), None, None, jnp.int32(0))

        shapes = jax.eval_shape(nothing_yet)
        return jax.tree.map(lambda x: jnp.zeros((self.chunk_size, *x.shape), x.dtype), shapes)

    def finish(self, carry: Paused[Answer]) -> Answer:
        return carry.found

    def keys(self, chunk: Chunk, rows: jax.Array) -> None:
        """A solve draws nothing."""

    def steps_in(self, budget: jax.Array) -> jax.Array:
        return budget

    def steps_under_jit(self) -> int:
        return max(_WORK_UNDER_JIT // self.numbers, 16)

    def unfinished(self, chunk: Chunk, carry: Paused[Answer]) -> jax.Array:
        return ~carry.finished

    def share_done(self, chunk: Chunk, carry: Paused[Answer]) -> jax.Array:
        end = chunk.take(self.rows())[0].outputs[..., -1]
        return jnp.where(end > 0, jnp.minimum(carry.found[0].ending.time / end, 1), 0)

    def status(self, carry: Paused[Answer]) -> jax.Array:
        return carry.found[0].ending.status


class SideBySide(_InOneGo):
    """XLA's form on an accelerator."""

    @functools.partial(jax.jit, static_argnums=0)
    def solve(self, chunk: Chunk) -> Answer:
        rows = jnp.arange(self.chunk_size, dtype=jnp.int32)
        inputs, axes = chunk.take(rows)
        # A member past the end fails at its first step.
        inputs = inputs._replace(max_steps=jnp.where(rows < chunk.count, inputs.max_steps, 0))
        solve = functools.partial(
            answer, dataclasses.replace(self.task, lockstep=True), self.request
        )
        return jax.vmap(solve, (axes._replace(max_steps=0),))(inputs)


@dataclasses.dataclass(frozen=True)
class InTurn:
    """XLA's form on a CPU. It carries the next row, and the results so far."""

    task: Task
    request: DerivativeRequest
    chunk_size: int

    def _solve(self, chunk: Chunk, row: jax.Array) -> Answer:
        return _solve_one(self.task, self.request, _stopped_by(chunk.flag, chunk.take(row)[0]))

    def begin(self, chunk: Chunk) -> _SoFar:
        shapes = jax.eval_shape(self._solve, chunk, jnp.int32(0))
        tables = jax.tree.map(lambda x: jnp.zeros((self.chunk_size, *x.shape), x.dtype), shapes)
        return jnp.int32(0), tables

    def resume(self, chunk: Chunk, carry: _SoFar, budget: jax.Array) -> tuple[_SoFar, JobReport]:
        def next_member(
            loop: tuple[jax.Array, Answer, jax.Array],
        ) -> tuple[jax.Array, Answer, jax.Array]:
            row, tables, budget = loop
            found = self._solve(chunk, row)
            blocks = 1 + found[0].ending.attempts // _STEPS_OF_A_BLOCK
            tables = jax.tree.map(
                lambda table, x: lax.dynamic_update_index_in_dim(table, x, row, 0), tables, found
            )
            return row + 1, tables, budget - chunk.budget_per_block * blocks

        row, tables, _ = lax.while_loop(
            lambda loop: (loop[0] < chunk.count) & (loop[2] > 0), next_member, (*carry, budget)
        )
        return (row, tables), JobReport(row < chunk.count, row, tables[0].ending.status)

    def finish(self, carry: _SoFar) -> Answer:
        return carry[1]


def make_job(
    task: Task, request: DerivativeRequest, directions: int, cpu_rows: int, on_cpu: bool, rows: int
) -> Job[PyTree, Answer]:
    """The job for a chunk of so many `rows`, on a CPU or on an accelerator."""
    if task.compiler is not None and on_cpu == (task.compiler is Compiler.HOST):
        return AsThreads(task, request, task.compiler, rows, task.problem.states.size * directions)
    in_xla = dataclasses.replace(task, on_lanes=False, compiler=None)
    if not on_cpu:
        return SideBySide(in_xla, request, rows)
    if task.on_lanes:
        return OnLanes(task, request, rows)
    # Outside tracing, chunks of one size let batches of all sizes share compiled code.
    return InTurn(in_xla, request, rows if tracing() else cpu_rows)


def workload(task: Task, request: DerivativeRequest, own: Inputs) -> Workload:
    """What the driver must know to plan chunks. `own` has the shapes of one member's inputs."""
    directions, outputs = request.directions(own), own.outputs.shape[-1]
    problem, size = task.problem, task.problem.states.size
    width = directions * problem.dtype.itemsize
    # A card's kernel keeps only those entries of a matrix that may not be zero.
    entries = math.prod(system_of(task).shape) if task.stiff and task.compiler else size**2
    past, stages = task.capacity * (TERMS * size + 5), 64 * size + 8 * entries * task.stiff
    if request.kind == "adjoint":
        checkpoint = past + 16 * size
        past += task.capacity * TERMS * size + adjoint.tape_length(task) * (TERMS + 1) * size
        stages += (2 + adjoint.count_checkpoints(task, width * checkpoint)) * checkpoint
    row_bytes = width * ((outputs + 1) * (size + problem.observed.size) + past * task.dense)
    if request.kind != "jacobian":
        row_bytes += sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(own))
    cpu_rows = min(1 << max(_CPU_CHUNK_BYTES // row_bytes, 1).bit_length() - 1, _CPU_CHUNK)
    has_accelerator = jax.default_backend() != "cpu"
    return Workload(
        make_job,
        (task, request, directions, cpu_rows),
        row_bytes,
        lane_bytes=row_bytes + 2 * width * (past + stages),
        cpu_lanes=_CPU_CHUNK if task.compiler else 1,
        most_rows=(cpu_rows, 2**31),
        collective=False,
        watches_flag=task.compiler is None,
        # The caller's `jit` may yet be run on the CPU, which could not launch a card's kernel.
        portable=task.compiler is not Compiler.NVRTC and not (task.on_lanes and has_accelerator),
        direct=run_directly if task.on_lanes else None,
    )
