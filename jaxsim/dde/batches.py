"""Runs members: one after another on each CPU core, and side by side on an accelerator."""

import concurrent.futures
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxsim.backend import jaxprs
from jaxsim.backend.devices import cores, default_device, tracing
from jaxsim.backend.hints import CPU_OPTIONS, fits_one_kernel
from jaxsim.dde.derivatives import Wanted, differentiable, with_jacobian
from jaxsim.dde.loop import Solved
from jaxsim.dde.problem import Inputs, Task
from jaxsim.dde.stiff import LARGEST_IN_ONE_KERNEL
from jaxsim.dde.store import TERMS
from jaxsim.model.values import is_traced

_CHUNK = 64
Rows = tuple[bool, ...]  # for each leaf of the inputs, whether it has a row for each member


def solve_batch(task: Task, inputs: Inputs, rows: Rows) -> Solved:
    if not (tracing() or is_traced(inputs)):
        return _at_once(task, rows, (False,) * len(rows), inputs)[0]
    axes = axes_of(inputs, rows) if any(rows) else None
    return differentiable(functools.partial(_run, task, rows), axes)(inputs)


def axes_of(inputs: Inputs, rows: Rows) -> Any:
    return jax.tree.unflatten(jax.tree.structure(inputs), [0 if has else None for has in rows])


def _run(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    return (_traced if tracing() or is_traced(inputs) else _at_once)(task, rows, wanted, inputs)


def _at_once(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    if default_device().platform != "cpu":
        return _on_accelerator(task, rows, wanted, inputs)
    leaves, structure = jax.tree.flatten(inputs)
    if not any(rows):
        return _on_cpu(task, rows, wanted, inputs, np.int32(1))
    leaves = [
        np.asarray(leaf) if has else jax.device_put(leaf)
        for leaf, has in zip(leaves, rows, strict=True)
    ]
    members, x64 = len(leaves[rows.index(True)]), jax.config.read("jax_enable_x64")

    def chunk(first: int) -> Any:
        taken = np.arange(first, first + _CHUNK)
        own = [
            x.take(taken, 0, mode="clip") if has else x for x, has in zip(leaves, rows, strict=True)
        ]
        count = np.int32(min(_CHUNK, members - first))
        with jax.enable_x64(x64):
            solved = _on_cpu(task, rows, wanted, jax.tree.unflatten(structure, own), count)
        return jax.tree.map(lambda part: np.asarray(part)[:count], solved)

    # Chunks of one size share compiled code, use every core, and leave room for Ctrl-C.
    chunks = [chunk(0)]
    with concurrent.futures.ThreadPoolExecutor(cores(), "jaxsim") as pool:
        chunks += pool.map(chunk, range(_CHUNK, members, _CHUNK))
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *chunks))


def _form(task: Task, wanted: Wanted, inputs: Inputs, splits: bool) -> Task:
    """The task for a CPU, where XLA `splits` large operations over threads unless told not to."""
    problem, leaves = task.problem, jax.tree.leaves(inputs)
    directions = 1 + sum(leaf.size for leaf, want in zip(leaves, wanted, strict=True) if want)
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
    leaves, structure = jax.tree.flatten(inputs)

    def one(index: jax.Array) -> Any:
        own = [leaf[index] if has else leaf for leaf, has in zip(leaves, rows, strict=True)]
        given = jax.tree.unflatten(structure, own)
        # A member past the end fails at its first step.
        return member(
            given if count is None else given._replace(max_steps=given.max_steps * (index < count))
        )

    return lax.map(one, np.arange(len(leaves[rows.index(True)]), dtype=np.int32))


@jax.jit(static_argnums=(0, 1, 2), compiler_options=CPU_OPTIONS)
def _on_cpu(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs, count: Any) -> Any:
    def member(own: Inputs) -> Any:
        return with_jacobian(_form(task, wanted, own, splits=False), wanted, own)

    return _in_turn(member, rows, inputs, count) if any(rows) else member(inputs)


def side_by_side(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    member = functools.partial(with_jacobian, dataclasses.replace(task, lockstep=True), wanted)
    return (jax.vmap(member, (axes_of(inputs, rows),)) if any(rows) else member)(inputs)


_on_accelerator = jax.jit(side_by_side, static_argnums=(0, 1, 2))


@jax.jit(static_argnums=(0, 1, 2))
def _traced(task: Task, rows: Rows, wanted: Wanted, inputs: Inputs) -> Any:
    def accelerator(inputs: Inputs) -> Any:
        return side_by_side(task, rows, wanted, inputs)

    def cpu(inputs: Inputs) -> Any:
        @jax.custom_batching.sequential_vmap
        def member(own: Inputs) -> Any:
            return with_jacobian(_form(task, wanted, own, splits=True), wanted, own)

        return _in_turn(member, rows, inputs) if any(rows) else member(inputs)

    # Tracing both forms would double the wait, and either is right on any device.
    return (cpu if jax.default_backend() == "cpu" else accelerator)(inputs)
