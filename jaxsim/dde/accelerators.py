"""Members on an accelerator: as the threads of one kernel, or side by side in XLA's loops."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.devices import default_device, most_at_once
from jaxsim.backend.kernels import as_threads
from jaxsim.backend.writer import LONGEST_UNROLLED
from jaxsim.dde.derivatives import Wanted, count_directions, with_jacobian
from jaxsim.dde.problem import Inputs, Rows, Task, axes_of, count_members, map_rows
from jaxsim.dde.store import TERMS

# Beyond this many states and sensitivities, a thread would work in memory and not in registers.
_MOST_FOR_A_THREAD = 256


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
