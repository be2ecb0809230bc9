"""The members of one call of `solve`: which method and which form of the solver each is given."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend import jaxprs, kernels
from jaxsim.backend.compilers import Compiler
from jaxsim.backend.control import anywhere, choose
from jaxsim.backend.devices import (
    away_from_tpu,
    default_device,
    on_cpu_if,
    one_lapack_thread,
    tracing,
)
from jaxsim.backend.kernels import SelfTest, on_host_if_asked, preferring_kernels, preferring_lanes
from jaxsim.backend.operations import Untranslatable
from jaxsim.dde.derivatives.modes import Answer, DerivativeRequest, Differentiable
from jaxsim.dde.equations.problem import Inputs, Problem, Rows, Task, count_members, map_rows
from jaxsim.dde.jobs import workload
from jaxsim.dde.solver.linear_systems import DenseSystem, system_of
from jaxsim.dde.solver.loop import Solved
from jaxsim.dde.solver.stiffness import TURNED_STIFF
from jaxsim.ensemble.chunks import Chunk
from jaxsim.ensemble.driver import run_job, with_growing_buffer
from jaxsim.ensemble.progress import Progress
from jaxsim.model.values import Array, PyTree, is_traced

# A card's thread is far slower than a core, and XLA's form makes dozens of launches a step.
FEWEST_FOR_A_CARD, _FEWEST_FOR_XLA_ON_A_CARD = 256, 4096
_LARGEST_MATRIX = 64 * 64
_MOST_STORED = 2**21  # steps times states, of a store that is enlarged only to save time


def _calls_lapack(task: Task) -> bool:
    return task.stiff and isinstance(system_of(task), DenseSystem)


def _suits_lanes(task: Task) -> bool:
    if kernels.mode() == "off" or default_device().platform != "cpu" or _calls_lapack(task):
        return False
    return not _has_large_products(task.problem)


@functools.lru_cache(maxsize=128)
def _has_large_products(problem: Problem) -> bool:
    """XLA's library multiplies those faster than a kernel's plain loops do."""
    equations = jaxprs.nested(problem.functions.dynamics.jaxpr.eqns)
    factors = (x for each in equations if each.primitive.name == "dot_general" for x in each.invars)
    return any(jaxprs.array_type(x).size > _LARGEST_MATRIX for x in factors)


@jax.jit
def _placed_quickly(tree: PyTree) -> PyTree:
    """`device_put` in a quarter of its time, for what is small enough to be copied."""
    return tree


def _on_device(found: Answer) -> Answer:
    """What only the host reads stays there, since placing each array takes a few steps' time."""
    solved, (status, _, _, steps, _) = found[0], found[0].ending
    place = jax.device_put if status.ndim else _placed_quickly
    values, store, status, steps, slopes = place((*solved[:2], status, steps, found[1]))
    ending = solved.ending._replace(status=status, steps=steps)
    return solved._replace(values=values, store=store, ending=ending), slopes


def known_status(solved: Solved) -> np.ndarray | None:
    """Each member's status, or None if it is being traced."""
    status = solved.ending.status
    return None if isinstance(status, jax.core.Tracer) else np.asarray(status)


class _TaskChanges(TypedDict, total=False):
    stiff: bool
    capacity: int


@dataclasses.dataclass(frozen=True)
class Batch:
    """The members of one call of `solve`. `rows` says which inputs have a row for each."""

    task: Task
    rows: Rows
    self_test: SelfTest
    switches: bool  # whether members that turn out to be stiff are solved again
    gradient: str
    largest_capacity: int

    def solve(self, inputs: Inputs, fatal: Sequence[int], progress: Progress | None) -> Solved:
        """Solve every member. It may stop early once one has a `fatal` status."""
        if not (tracing() or is_traced(inputs)):
            return self._run(DerivativeRequest(), inputs, fatal, progress)[0]
        return Differentiable(self._run, self._run_apart, self.rows, self.gradient)(inputs)[0]

    def changed(self, **changes: Unpack[_TaskChanges]) -> "Batch":
        """The same batch with another method or another capacity."""
        return dataclasses.replace(self, task=dataclasses.replace(self.task, **changes))

    def _run_apart(
        self, request: DerivativeRequest, inputs: Inputs, steps: jax.Array, stiff: jax.Array
    ) -> Answer:
        """A derivative after its solution of so many `steps`, with a store that grows if it can."""
        if self.switches and not is_traced(stiff) and np.all(stiff):
            only_stiff = dataclasses.replace(self.changed(stiff=True), switches=False)
            return only_stiff._run_apart(request, inputs, steps, stiff)
        problem, capacity = self.task.problem, self.task.capacity
        rows = self.rows if inputs.seed is None else (*self.rows, any(self.rows))
        if request.kind == "adjoint" and problem.reads_past and not is_traced(steps):
            # The tape is as long as half the store, and a short one means solving again.
            roomy = min(self.largest_capacity, _MOST_STORED // problem.states.size)
            while np.max(steps) > 2 * capacity and 8 * capacity <= roomy:
                capacity *= 8

        def attempt(capacity: int, fatal: Sequence[int]) -> tuple[Answer, np.ndarray | None]:
            batch = dataclasses.replace(self.changed(capacity=capacity), rows=rows)
            found = batch._run(request, inputs, fatal)
            return found, known_status(found[0])

        return with_growing_buffer(attempt, capacity, self.largest_capacity, throw=False)[0]

    def _run(
        self,
        request: DerivativeRequest,
        inputs: Inputs,
        fatal: Sequence[int] = (),
        progress: Progress | None = None,
    ) -> Answer:
        """Members that the explicit method gives up on start again with the stiff one."""
        found = self._run_method(request, inputs, fatal, progress)
        if not self.switches:
            return found
        status = known_status(found[0])
        turned = (found[0].ending.status if status is None else status) == TURNED_STIFF

        def again() -> Answer:
            batch = self.changed(stiff=True)
            return batch._replacing(turned, found, request, inputs, fatal, progress)

        # Under `vmap` alone this is known, and the stiff method is compiled only if it is needed.
        needed = anywhere(turned) if status is None else np.count_nonzero(turned)
        if is_traced(needed):
            return lax.cond(needed, again, lambda: found)
        return again() if needed else found

    def _replacing(
        self,
        members: Array,
        found: Answer,
        request: DerivativeRequest,
        inputs: Inputs,
        fatal: Sequence[int],
        progress: Progress | None,
    ) -> Answer:
        """What was `found`, with this batch's answers for a mask of `members`."""
        if is_traced(members):
            # Traced code cannot leave the others out, so they are allowed no steps.
            rows = jax.tree.unflatten(jax.tree.structure(inputs), self.rows)
            rows = tuple(jax.tree.leaves(rows._replace(max_steps=any(self.rows))))
            only = inputs._replace(max_steps=jnp.where(members, inputs.max_steps, 0))
            again = dataclasses.replace(self, rows=rows)._run_method(request, only)
            return choose(jnp.asarray(members), again, found)
        with away_from_tpu("the stiff method"):
            if members.all():
                return self._run_method(request, inputs, fatal, progress)
            own = map_rows(lambda leaf: np.asarray(leaf)[members], self.rows, inputs)
            again = self._run_method(request, own, fatal, progress)
        found = jax.tree.map(np.array, found)
        for table, new in zip(jax.tree.leaves(found), jax.tree.leaves(again), strict=True):
            table[members] = new
        return jax.device_put(found)

    def _run_method(
        self,
        request: DerivativeRequest,
        inputs: Inputs,
        fatal: Sequence[int] = (),
        progress: Progress | None = None,
    ) -> Answer:
        rows = self.rows
        traced, members = tracing() or is_traced(inputs), count_members(rows, inputs)
        first = map_rows(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows, inputs)
        if not traced and jax.default_backend() != "cpu":
            inputs = jax.device_get(inputs)  # One that is tied to a card would take the work there.

        def run(task: Task) -> Answer:
            everything = Chunk(None, inputs, np.int32(0), np.int32(members), rows)
            found = run_job(workload(task, request, first), everything, fatal, progress)
            found = found if any(rows) else jax.tree.map(lambda leaf: leaf[0, ...], found)
            return found if traced else _on_device(found)

        def run_with(compiler: Compiler | None) -> Answer:
            task = dataclasses.replace(self.task, compiler=compiler)
            if compiler is not None and _calls_lapack(task):
                raise Untranslatable("it is stiff, with a large and dense Jacobian")
            if compiler is not None:
                return run(task)
            with on_cpu_if(not traced and members < _FEWEST_FOR_XLA_ON_A_CARD):
                if _suits_lanes(task):
                    return preferring_lanes(on_a_cpu, program)
                if traced or not _calls_lapack(task):
                    return run(task)
                with one_lapack_thread():
                    return jax.block_until_ready(run(task))

        def on_a_cpu(on_lanes: bool) -> Answer:
            return run(dataclasses.replace(self.task, on_lanes=on_lanes))

        program = self.task, request
        with on_host_if_asked(), on_cpu_if(not traced and members < FEWEST_FOR_A_CARD):
            return preferring_kernels(run_with, program, self.self_test)
