"""A batch of solves as a job for the driver.

On a CPU core the members are solved one after another, each by one piece of machine code. On an
NVIDIA card each is a thread of a kernel, and on any other accelerator they go side by side.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend import jaxprs
from jaxsim.backend.compilers import Compiler
from jaxsim.backend.devices import default_device, on_cpu_if, tracing
from jaxsim.backend.hints import fits_one_kernel, jit_for_cpu
from jaxsim.backend.kernels import SelfTest, as_threads, on_host_if_asked, preferring_kernels
from jaxsim.backend.writer import LONGEST_UNROLLED
from jaxsim.dde.derivatives import Wanted, count_directions, differentiable, with_jacobian
from jaxsim.dde.loop import Solved
from jaxsim.dde.past import TERMS
from jaxsim.dde.problem import Inputs, Rows, Task, axes_of, count_members, map_rows
from jaxsim.dde.stiff import LARGEST_IN_ONE_KERNEL
from jaxsim.ensemble.chunks import Chunk, Report, Workload
from jaxsim.ensemble.driver import run_job
from jaxsim.ensemble.progress import Progress
from jaxsim.model.values import PyTree, is_traced

# A card's thread is far slower than a core, and XLA's form makes dozens of launches a step.
FEWEST_FOR_A_CARD, _FEWEST_FOR_XLA_ON_A_CARD = 256, 4096
# Beyond this many states and sensitivities, a thread would work in memory and not in registers.
_MOST_FOR_A_THREAD = 256
_CPU_CHUNK, _CPU_CHUNK_BYTES = 256, 2**24
_STEPS_OF_A_BLOCK = 1024  # the unit of a budget

# Jitted, so that the solver is traced once however many loops are put around it.
_solve_one = jax.jit(with_jacobian, static_argnums=(0, 1))
_solve_alone = jit_for_cpu(with_jacobian, static=2)


@dataclasses.dataclass(frozen=True)
class InTurn:
    """A CPU's job. It carries the next row, and the results so far."""

    task: Task
    wanted: Wanted
    chunk_size: int

    def _solve(self, chunk: Chunk, row: jax.Array) -> Any:
        return _solve_one(self.task, self.wanted, chunk.take(row)[0])

    def begin(self, chunk: Chunk) -> Any:
        shapes = jax.eval_shape(self._solve, chunk, jnp.int32(0))
        tables = jax.tree.map(lambda x: jnp.zeros((self.chunk_size, *x.shape), x.dtype), shapes)
        return jnp.int32(0), tables

    def resume(self, chunk: Chunk, carry: PyTree, budget: jax.Array) -> tuple[Any, Report]:
        def next_member(loop: PyTree) -> Any:
            row, tables, budget = loop
            found = self._solve(chunk, row)
            blocks = 1 + found[0].ending.attempts // _STEPS_OF_A_BLOCK
            tables = jax.tree.map(
                lambda table, x: lax.dynamic_update_index_in_dim(table, x, row, 0), tables, found
            )
            return row + 1, tables, budget - chunk.budget_per_block * blocks

        first: Any = (*carry, budget)
        row, tables, _ = lax.while_loop(
            lambda loop: (loop[0] < chunk.count) & (loop[2] > 0), next_member, first
        )
        return (row, tables), Report(row < chunk.count, row, tables[0].ending.status)

    def finish(self, carry: PyTree) -> Any:
        return carry[1]


@dataclasses.dataclass(frozen=True)
class AtOnce:
    """An accelerator's job: a kernel if the task has a compiler, and otherwise XLA's loops."""

    task: Task
    wanted: Wanted
    chunk_size: int

    @functools.partial(jax.jit, static_argnums=0)
    def _solve(self, chunk: Chunk) -> Any:
        rows = jnp.arange(self.chunk_size, dtype=jnp.int32)
        inputs, axes = chunk.take(rows)
        # A member past the end fails at its first step.
        inputs = inputs._replace(max_steps=jnp.where(rows < chunk.count, inputs.max_steps, 0))
        axes, compiler = axes._replace(max_steps=0), self.task.compiler
        if compiler is None:
            task = dataclasses.replace(self.task, lockstep=True)
            return jax.vmap(functools.partial(with_jacobian, task, self.wanted), (axes,))(inputs)

        def thread(nothing: tuple[()], inputs: Inputs) -> Any:
            return nothing, with_jacobian(self.task, self.wanted, inputs)

        return as_threads(compiler, thread, (0, axes), self.chunk_size, "solve")((), inputs)[1]

    def begin(self, chunk: Chunk) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(self._solve, chunk))

    def resume(self, chunk: Chunk, carry: PyTree, budget: jax.Array) -> tuple[Any, Report]:
        found, wanted = (
            self._solve(chunk),
            jnp.arange(self.chunk_size, dtype=jnp.int32) < chunk.count,
        )
        return found, Report(jnp.bool_(False), chunk.count, found[0].ending.status * wanted)

    def finish(self, carry: PyTree) -> Any:
        return carry


def make_job(
    task: Task, wanted: Wanted, directions: int, cpu_rows: int, on_cpu: bool, rows: int
) -> InTurn | AtOnce:
    if not on_cpu or task.compiler is Compiler.HOST:
        return AtOnce(task, wanted, rows)
    # Outside tracing, chunks of one size let batches of all sizes share compiled code.
    return InTurn(_for_cpu(task, directions), wanted, rows if tracing() else cpu_rows)


def _for_cpu(task: Task, directions: int) -> Task:
    """Under a caller's `jit`, XLA splits large operations over threads, and one kernel cannot."""
    problem, size = task.problem, task.problem.states.size
    equations = [each for part in problem.functions for each in jaxprs.nested(part.jaxpr.eqns)]
    widest = max(
        (size + len(task.dosed))
        * (4 * size if task.stiff else TERMS + 2)
        * (1 + len(problem.lags)),
        *(getattr(atom.aval, "size", 1) for each in equations for atom in each.invars),
    )
    fits = fits_one_kernel(equations) and not (task.stiff and size > LARGEST_IN_ONE_KERNEL)
    small = not tracing() or directions * widest * problem.dtype.itemsize <= 8192
    return dataclasses.replace(task, one_kernel=fits and small, compiler=None)


_for_cpu_alone = functools.lru_cache(maxsize=128)(_for_cpu)


def workload(task: Task, wanted: Wanted, directions: int, outputs: int) -> Workload:
    problem, size = task.problem, task.problem.states.size
    width = directions * problem.dtype.itemsize
    past, stages = task.capacity * (TERMS * size + 5), size * (64 + 8 * size * task.stiff)
    row_bytes = width * ((outputs + 1) * (size + problem.observed.size) + past * task.dense)
    cpu_rows = min(1 << max(_CPU_CHUNK_BYTES // row_bytes, 1).bit_length() - 1, _CPU_CHUNK)
    return Workload(
        make_job,
        (task, wanted, directions, cpu_rows),
        row_bytes,
        lane_bytes=row_bytes + 2 * width * (past + stages),
        cpu_lanes=_CPU_CHUNK if task.compiler else 1,
        most_rows=(cpu_rows, 2**31),
        collective=False,
        # The caller's `jit` may yet be run on the CPU, which could not launch a card's kernel.
        portable=task.compiler is not Compiler.NVRTC,
    )


@dataclasses.dataclass(frozen=True)
class Batch:
    """The members of one call of `solve`. `rows` says which inputs have a row for each."""

    task: Task
    rows: Rows
    self_test: SelfTest

    def solve(self, inputs: Inputs, fatal: Sequence[int], progress: Progress | None) -> Solved:
        if not (tracing() or is_traced(inputs)):
            return self._run((False,) * len(self.rows), inputs, fatal, progress)[0]
        axes = axes_of(inputs, self.rows) if any(self.rows) else None
        return differentiable(self._run, axes)(inputs)

    def _run(
        self,
        wanted: Wanted,
        inputs: Inputs,
        fatal: Sequence[int] = (),
        progress: Progress | None = None,
    ) -> Any:
        """The solutions, and their derivatives by the `wanted` inputs."""
        rows, size = self.rows, self.task.problem.states.size
        traced, members = tracing() or is_traced(inputs), count_members(rows, inputs)
        first = map_rows(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows, inputs)
        directions = count_directions(wanted, first)
        if not traced and jax.default_backend() != "cpu":
            inputs = jax.device_get(inputs)  # One that is tied to a card would take the work there.

        def run(compiler: Compiler | None) -> Any:
            task = dataclasses.replace(self.task, compiler=compiler) if compiler else self.task
            with on_cpu_if(not (traced or compiler) and members < _FEWEST_FOR_XLA_ON_A_CARD):
                if not (traced or compiler or any(rows)) and default_device().platform == "cpu":
                    # The driver's threads would take longer to start than a small solve takes.
                    return _solve_alone(_for_cpu_alone(task, directions), wanted, inputs)
                work = workload(task, wanted, directions, inputs.outputs.shape[-1])
                everything = Chunk(None, inputs, np.int32(0), np.int32(members), rows)
                found = run_job(work, everything, fatal, progress)
                found = found if traced else jax.device_put(found)
                return found if any(rows) else jax.tree.map(lambda leaf: leaf[0], found)

        suits_a_thread = size <= LONGEST_UNROLLED and size * directions <= _MOST_FOR_A_THREAD
        with on_host_if_asked(), on_cpu_if(not traced and members < FEWEST_FOR_A_CARD):
            if self.task.stiff or not suits_a_thread:
                return run(None)
            return preferring_kernels(run, (self.task, wanted), self.self_test)
