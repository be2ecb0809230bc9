"""Chooses where a batch of solves runs, and runs its members in turn on each core of a CPU."""

import concurrent.futures
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend import jaxprs
from jaxsim.backend.compilers import Compiler
from jaxsim.backend.devices import cores, default_device, on_cpu_if, tracing, with_callers_settings
from jaxsim.backend.hints import fits_one_kernel, hinted_if_accepted, jit_for_cpu
from jaxsim.backend.kernels import on_host_if_asked, preferring_kernels
from jaxsim.dde import accelerators
from jaxsim.dde.accelerators import side_by_side
from jaxsim.dde.derivatives import Wanted, count_directions, differentiable, with_jacobian
from jaxsim.dde.loop import Solved
from jaxsim.dde.problem import Inputs, Rows, Task, axes_of, count_members, map_rows
from jaxsim.dde.stiff import LARGEST_IN_ONE_KERNEL
from jaxsim.dde.store import TERMS
from jaxsim.model.dde import DDE
from jaxsim.model.values import is_traced

_CHUNK = 64
# A card's thread is far slower than a core, and XLA's form makes dozens of launches a step.
FEWEST_FOR_A_CARD, _FEWEST_FOR_XLA_ON_A_CARD = 256, 4096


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
        if not accelerators.suits_a_thread(task, rows, wanted, inputs):
            return run(None)
        return preferring_kernels(run, (task, wanted), _self_test)


def _self_test() -> np.ndarray:
    """A delayed decay, with a lag for each member and more of those than fill whole blocks."""
    from jaxsim.dde.solving import MAX_STEPS, solve_model  # which imports this module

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
    size = _CHUNK if on_cpu else accelerators.chunk_size(task, rows, wanted, inputs)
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


_on_accelerator = jax.jit(accelerators.all_at_once, static_argnums=(0, 1, 2))


@jax.jit(static_argnums=(0, 1, 2))
def _traced(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    def in_turn(inputs: Inputs) -> Any:
        @jax.custom_batching.sequential_vmap
        def member(own: Inputs) -> Any:
            solve = functools.partial(with_jacobian, _form(task, wanted, own, splits=True), wanted)
            return hinted_if_accepted(solve, own)

        return _in_turn(member, rows, inputs) if any(rows) else member(inputs)

    at_once = functools.partial(accelerators.in_chunks, task, rows, wanted)
    if task.compiler is Compiler.NVRTC:
        # The caller's `jit` may yet be run on the CPU, which could not launch the kernel.
        plain = dataclasses.replace(task, compiler=None)
        on_cpu = functools.partial(side_by_side, plain, rows, wanted)
        return lax.platform_dependent(inputs, cpu=on_cpu, default=at_once)
    # Tracing both forms would double the wait, and either is right on any device.
    return (at_once if task.compiler or default_device().platform != "cpu" else in_turn)(inputs)
