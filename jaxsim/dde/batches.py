"""Members on an accelerator: as the threads of one kernel, or side by side in XLA's loops."""

import concurrent.futures
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend import jaxprs
from jaxsim.backend.compilers import Compiler
from jaxsim.backend.devices import (
    cores,
    default_device,
    most_at_once,
    on_cpu_if,
    tracing,
    with_callers_settings,
)
from jaxsim.backend.hints import fits_one_kernel, hinted_if_accepted, jit_for_cpu
from jaxsim.backend.kernels import as_threads, on_host_if_asked, preferring_kernels
from jaxsim.backend.writer import LONGEST_UNROLLED
from jaxsim.dde.derivatives import Wanted, count_directions, differentiable, with_jacobian
from jaxsim.dde.loop import Solved
from jaxsim.dde.past import TERMS
from jaxsim.dde.problem import Inputs, Rows, Task, axes_of, count_members, map_rows
from jaxsim.dde.stiff import LARGEST_IN_ONE_KERNEL
from jaxsim.model.dde import DDE
from jaxsim.model.values import is_traced

# Beyond this many states and sensitivities, a thread would work in memory and not in registers.
_MOST_FOR_A_THREAD = 256

_CHUNK = 64
# A card's thread is far slower than a core, and XLA's form makes dozens of launches a step.
FEWEST_FOR_A_CARD, _FEWEST_FOR_XLA_ON_A_CARD = 256, 4096


def _directions(rows: Rows, wanted: Wanted, inputs: Inputs) -> int:
    return count_directions(
        wanted, map_rows(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows, inputs)
    )


def suits_a_thread(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> bool:
    size = task.problem.states.size
    fits = (
        size <= LONGEST_UNROLLED and size * _directions(rows, wanted, inputs) <= _MOST_FOR_A_THREAD
    )
    return fits and not task.stiff


def chunk_size(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> int:
    """Equal chunks, each of which fits in the device's free memory."""
    problem, size = task.problem, task.problem.states.size
    past = task.capacity * (TERMS * size + 5)
    outputs = (inputs.outputs.shape[-1] + 1) * (size + problem.observed.size)
    stages = size * (64 + 8 * size * task.stiff)
    each = (
        2 * (past + outputs + stages) * _directions(rows, wanted, inputs) * problem.dtype.itemsize
    )
    members, most = count_members(rows, inputs), most_at_once(each, default_device())
    return math.ceil(members / math.ceil(members / most))


def all_at_once(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    return (as_kernel if task.compiler else side_by_side)(task, rows, wanted, inputs)


def in_chunks(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    """The same in traced code, with only one chunk's steps held at a time."""
    members, size = count_members(rows, inputs), chunk_size(task, rows, wanted, inputs)
    if size == members:
        return all_at_once(task, rows, wanted, inputs)

    def chunk(first: jax.Array) -> Any:
        taken = first + jnp.arange(size, dtype=jnp.int32)
        own = map_rows(lambda leaf: jnp.take(leaf, taken, 0, mode="clip"), rows, inputs)
        return all_at_once(task, rows, wanted, own)

    chunks = lax.map(chunk, np.arange(0, members, size, dtype=np.int32))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:members], chunks)


def side_by_side(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    member = functools.partial(with_jacobian, dataclasses.replace(task, lockstep=True), wanted)
    return (jax.vmap(member, (axes_of(inputs, rows),)) if any(rows) else member)(inputs)


def as_kernel(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    """One launch for all the solves. Each thread chooses its own steps."""
    members = count_members(rows, inputs)

    @jax.custom_batching.custom_vmap
    def launch(inputs: Inputs) -> Any:
        assert task.compiler is not None
        kernel = as_threads(
            task.compiler,
            lambda nothing, own: (nothing, with_jacobian(task, wanted, own)),
            (0, axes_of(inputs, rows)),
            members,
            "solve",
        )
        return kernel((), inputs)[1]

    @launch.def_vmap
    def as_more_members(size: int, mapped: Any, inputs: Inputs) -> tuple[Any, Any]:
        def folded(leaf: Any, has_rows: bool, is_mapped: bool) -> Any:
            if not (has_rows or is_mapped):
                return leaf
            leaf = jnp.expand_dims(leaf, [0] * (not is_mapped) + [1] * (not has_rows))
            return lax.collapse(jnp.broadcast_to(leaf, (size, members, *leaf.shape[2:])), 0, 2)

        (leaves, structure), axes = jax.tree.flatten(inputs), jax.tree.leaves(mapped)
        more = jax.tree.unflatten(structure, map(folded, leaves, rows, axes))
        found = in_chunks(task, tuple(map(max, rows, axes)), wanted, more)
        found = jax.tree.map(lambda leaf: leaf.reshape(size, members, *leaf.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    found = launch(inputs)
    return found if any(rows) else jax.tree.map(lambda leaf: leaf[0], found)


def solve_batch(task: Task, inputs: Inputs, rows: Rows) -> Solved:
    if not (tracing() or is_traced(inputs)):
        return _run(task, rows, (False,) * len(rows), inputs)[0]
    axes = axes_of(inputs, rows) if any(rows) else None
    return differentiable(functools.partial(_run, task, rows), axes)(inputs)


def _run(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    traced, members = tracing() or is_traced(inputs), count_members(rows, inputs)

    def run(compiler: Compiler | None) -> Any:
        chosen = dataclasses.replace(task, compiler=compiler) if compiler else task
        if traced:
            return _traced(chosen, rows, wanted, inputs)
        with on_cpu_if(not compiler and members < _FEWEST_FOR_XLA_ON_A_CARD):
            return _at_once(chosen, rows, wanted, inputs)

    with on_host_if_asked(), on_cpu_if(not traced and members < FEWEST_FOR_A_CARD):
        if not suits_a_thread(task, rows, wanted, inputs):
            return run(None)
        return preferring_kernels(run, (task, wanted), _self_test)


def _self_test() -> np.ndarray:
    """A delayed decay, with a lag for each member and more of those than fill whole blocks."""
    from jaxsim.dde.solving import (
        MAX_STEPS,
        solve_model,  # which imports this module
    )

    unset = dict.fromkeys(["initial", "rtol", "atol", "doses", "max_step", "capacity"])
    curves = solve_model(
        DDE(lambda t, y, past, p: {"y": -past(p["tau"])["y"]}, history={"y": 1}, params={"tau": 1}),
        np.arange(4.0),
        params={"tau": np.linspace(0.5, 1.5, 200)},
        t0=0,
        method="explicit",
        throw=True,
        dense=False,
        max_steps=MAX_STEPS,
        **unset,
    )
    return np.asarray(curves["y"])


def _at_once(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    on_cpu, members = default_device().platform == "cpu", count_members(rows, inputs)
    in_turn = on_cpu and task.compiler is None
    if on_cpu and jax.default_backend() != "cpu":
        inputs = jax.device_get(
            inputs
        )  # An input that is tied to a card would take the work there.
    if not any(rows):
        if in_turn:
            return _on_cpu(task, rows, wanted, inputs, np.int32(1))
        return _on_accelerator(task, rows, wanted, inputs)
    size = _CHUNK if on_cpu else chunk_size(task, rows, wanted, inputs)
    inputs = map_rows(jax.device_put, tuple(not has for has in rows), inputs)
    inputs = map_rows(np.asarray, rows, inputs)

    @with_callers_settings
    def chunk(first: int) -> Any:
        taken, count = np.arange(first, first + size), np.int32(min(size, members - first))
        own = map_rows(lambda leaf: leaf.take(taken, 0, mode="clip"), rows, inputs)
        if in_turn:
            solved = _on_cpu(task, rows, wanted, own, count)
        else:
            solved = jax.block_until_ready(_on_accelerator(task, rows, wanted, own))
        return jax.tree.map(lambda part: (np.asarray(part) if on_cpu else part)[:count], solved)

    # Chunks of one size share compiled code, use every core, and leave room for Ctrl-C.
    chunks = [chunk(0)]
    with concurrent.futures.ThreadPoolExecutor(cores() if on_cpu else 1, "jaxsim") as pool:
        chunks += pool.map(chunk, range(size, members, size))
    join: Any = np.concatenate if on_cpu else jnp.concatenate
    return jax.device_put(jax.tree.map(lambda *parts: join(parts), *chunks))


def _form(task: Task, wanted: Wanted, inputs: Inputs, splits: bool) -> Task:
    """The task for a CPU, where XLA `splits` large operations over threads unless told not to."""
    problem, directions = task.problem, count_directions(wanted, inputs)
    size = problem.states.size
    equations = [each for part in problem.functions for each in jaxprs.nested(part.jaxpr.eqns)]
    widest = max(
        (size + len(task.dosed))
        * (4 * size if task.stiff else TERMS + 2)
        * (1 + len(problem.lags)),
        *(getattr(atom.aval, "size", 1) for each in equations for atom in each.invars),
    )
    fits = fits_one_kernel(equations) and not (task.stiff and size > LARGEST_IN_ONE_KERNEL)
    small = not splits or directions * widest * problem.dtype.itemsize <= 8192
    return dataclasses.replace(task, one_kernel=fits and small)


def _in_turn(member: Any, rows: Rows, inputs: Inputs, count: Any = None) -> Any:
    """Solve the first `count` members, or all of them, one after another."""

    def one(index: jax.Array) -> Any:
        given = map_rows(lambda leaf: leaf[index], rows, inputs)
        # A member past the end fails at its first step.
        return member(
            given if count is None else given._replace(max_steps=given.max_steps * (index < count))
        )

    return lax.map(one, np.arange(count_members(rows, inputs), dtype=np.int32))


@functools.partial(jit_for_cpu, static=3)
def _on_cpu(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs, count: Any) -> Any:
    def member(own: Inputs) -> Any:
        return with_jacobian(_form(task, wanted, own, splits=False), wanted, own)

    return _in_turn(member, rows, inputs, count) if any(rows) else member(inputs)


_on_accelerator = jax.jit(all_at_once, static_argnums=(0, 1, 2))


@jax.jit(static_argnums=(0, 1, 2))
def _traced(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    def in_turn(inputs: Inputs) -> Any:
        @jax.custom_batching.sequential_vmap
        def member(own: Inputs) -> Any:
            solve = functools.partial(with_jacobian, _form(task, wanted, own, splits=True), wanted)
            return hinted_if_accepted(solve, own)

        return _in_turn(member, rows, inputs) if any(rows) else member(inputs)

    at_once = functools.partial(in_chunks, task, rows, wanted)
    if task.compiler is Compiler.NVRTC:
        # The caller's `jit` may yet be run on the CPU, which could not launch the kernel.
        plain = dataclasses.replace(task, compiler=None)
        on_cpu = functools.partial(side_by_side, plain, rows, wanted)
        return lax.platform_dependent(inputs, cpu=on_cpu, default=at_once)
    # Tracing both forms would double the wait, and either is right on any device.
    return (at_once if task.compiler or default_device().platform != "cpu" else in_turn)(inputs)
