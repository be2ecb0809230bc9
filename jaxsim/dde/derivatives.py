"""Derivatives of a solve, in forward and reverse mode.

Each member carries its sensitivities to the numbers that are being differentiated through the
solver's own loop. What JAX is then given is a product with that Jacobian, which it can transpose.
So reverse mode stores no steps, and its cost grows with the number of those inputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxsim.dde.error_control import DIRECTIONS
from jaxsim.dde.loop import Solved, solve_member
from jaxsim.dde.problem import Inputs, Task
from jaxsim.model.errors import ModelError
from jaxsim.model.values import PyTree

Wanted = tuple[bool, ...]  # for each leaf of the inputs


def count_directions(wanted: Wanted, own: Inputs) -> int:
    """One for the solution and one for each sensitivity, from the inputs of one member."""
    leaves = jax.tree.leaves(own)
    return 1 + sum(leaf.size for leaf, want in zip(leaves, wanted, strict=True) if want)


def with_jacobian(task: Task, wanted: Wanted, inputs: Inputs) -> tuple[Solved, Any]:
    """The solve and, if any input is wanted, its derivatives by each, along a leading axis."""
    if not any(wanted):
        return solve_member(task, inputs), None
    leaves, structure = jax.tree.flatten(inputs)
    chosen = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
    flat = jnp.concatenate([leaf.ravel() for leaf in chosen]).astype(task.problem.dtype)
    # By relative changes, so that the tolerances mean the same for every parameter.
    scales = jnp.where(jnp.isfinite(flat) & (flat != 0), jnp.abs(flat), 1)

    def solve(*given: jax.Array) -> tuple[Any, Solved]:
        fed = iter(given)
        merged = [next(fed) if want else leaf for leaf, want in zip(leaves, wanted, strict=True)]
        solved = solve_member(task, jax.tree.unflatten(structure, merged))
        return _reals(solved), solved

    def along(direction: jax.Array, scale: jax.Array) -> tuple[Solved, Any]:
        tangents, first = [], 0
        for leaf in chosen:
            tangents.append(
                direction[first : first + leaf.size].reshape(leaf.shape).astype(leaf.dtype)
            )
            first += leaf.size
        _, change, solved = jax.jvp(solve, chosen, tangents, has_aux=True)
        return solved, jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x / scale, 0), change)

    return jax.vmap(along, out_axes=(None, 0), axis_name=DIRECTIONS)(jnp.diag(scales), scales)


def _reals(solved: Solved) -> Any:
    return solved.values, solved.store and solved.store.segments


def differentiable(
    run: Callable[[Wanted, Inputs], tuple[Solved, Any]], axes: PyTree
) -> Callable[[Inputs], Solved]:
    """`run` is `with_jacobian` for a batch, whose inputs have `axes`; or, if None, for one."""

    @jax.custom_jvp
    def solve(inputs: Inputs) -> Solved:
        return run((False,) * len(jax.tree.leaves(inputs)), inputs)[0]

    @functools.partial(solve.defjvp, symbolic_zeros=True)
    def _(primals: PyTree, tangents: PyTree) -> tuple[Solved, Solved]:
        # `jax.jvp` passes on a Python number as it is.
        leaves = [
            jnp.asarray(t) if isinstance(t, float) else t for t in jax.tree.leaves(tangents[0])
        ]
        wanted = tuple(
            not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in leaves
        )
        solved, jacobian = run(wanted, _first_order(primals[0]))
        change = jax.tree.map(jax.custom_derivatives.zero_from_primal, solved)
        if jacobian is None:
            return solved, change
        moving = [tangent for tangent, want in zip(leaves, wanted, strict=True) if want]
        if axes is None:
            values, segments = _product(moving, jacobian, solved.values)
        else:
            own = [
                axis
                for axis, want in zip(
                    jax.tree.leaves(axes, lambda axis: axis is None), wanted, strict=True
                )
                if want
            ]
            values, segments = jax.vmap(_product, (own, 0, 0))(moving, jacobian, solved.values)
        store = change.store and change.store._replace(segments=segments)
        return solved, change._replace(values=values, store=store)

    return solve


@jax.jit
def _product(tangents: list[jax.Array], jacobian: Any, values: jax.Array) -> Any:
    flat = jnp.concatenate([tangent.ravel() for tangent in tangents]).astype(values.dtype)
    change, segments = jax.tree.map(
        lambda rows: jnp.tensordot(flat, rows, 1, precision="highest"), jacobian
    )
    # Transposed, this keeps the NaN of a failed member's loss out of what members share.
    return jnp.where(jnp.isnan(values), 0, change), segments


@jax.custom_jvp
def _first_order(inputs: Inputs) -> Inputs:
    return inputs


@_first_order.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> Any:
    raise ModelError(
        "solve has first derivatives only; for curvature use the Gauss-Newton matrix J.T @ J, "
        "or differences of the gradient"
    )
