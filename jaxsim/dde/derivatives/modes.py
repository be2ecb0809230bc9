"""Derivatives of a solve, and the choice between forward and reverse mode.

In forward mode a member carries its sensitivities through the solver's own loop, one for each
number that is being differentiated. What JAX is then given is a product with that Jacobian, which
it can transpose. With many such numbers it is given a linear function instead, whose transpose is
the `adjoint`. Second derivatives are the sensitivities of the sensitivities.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxsim.backend.double import in_double
from jaxsim.backend.linear import linear
from jaxsim.dde.derivatives import adjoint
from jaxsim.dde.equations.problem import Inputs, Rows, Task
from jaxsim.dde.equations.systems import with_kinks_held
from jaxsim.dde.solver.loop import Solved, solve_member
from jaxsim.dde.solver.past import Segment
from jaxsim.model.errors import ModelError
from jaxsim.model.values import PyTree

MODES = ("auto", "forward", "reverse")
# In sensitivities, each of which costs a little less than a solve.
_COST_OF_AN_ADJOINT, _COST_OF_A_TANGENT = 8, 3

Wanted = tuple[bool, ...]  # for each leaf of the inputs


class DerivativeRequest(NamedTuple):
    """What is asked of each member: its solution, and the derivatives of each `wanted` order.

    These are whole Jacobians, or the product of the first, or of its transpose, with the `seed`.
    """

    wanted: tuple[Wanted, ...] = ()
    kind: Literal["jacobian", "tangent", "adjoint"] = "jacobian"

    def directions(self, own: Inputs) -> int:
        """How many numbers a member carries for each state, given the inputs of one."""
        if self.kind != "jacobian":
            return 2
        sizes = [sum(leaf.size for leaf in _chosen(wanted, own)) for wanted in self.wanted]
        return math.prod(size + 1 for size in sizes)


Answer = tuple[Solved, tuple[PyTree, ...]]  # with an entry for each order
Run = Callable[[DerivativeRequest, Inputs], Answer]  # `answer` for a batch
_Reals = tuple[jax.Array, Segment | None, tuple[PyTree, ...]]  # what in an answer has derivatives
_Tree = TypeVar("_Tree")


def answer(task: Task, request: DerivativeRequest, inputs: Inputs) -> Answer:
    """Solve one member, with the derivatives that are requested."""
    if not request.wanted:
        return solve_member(task, inputs), ()
    if request.kind == "jacobian":
        axes = tuple(f"jaxsim directions {order}" for order in range(len(request.wanted)))
        problem = with_kinks_held(task.problem) if axes[1:] else task.problem
        task = dataclasses.replace(task, problem=problem, directions=axes)
        return _with_jacobians(task, request.wanted, inputs)
    point, scales, inputs_at = _as_a_vector(request.wanted[0], inputs)
    if request.kind == "adjoint":
        ending, found = adjoint.gradient(task, inputs_at, point, scales)
        return Solved(found[:0], None, ending), (found,)
    assert inputs.seed is not None
    length = jnp.abs(inputs.seed / scales).max()
    length, task = jnp.where(length > 0, length, 1), dataclasses.replace(task, directions=(None,))

    def solve(point: jax.Array) -> tuple[jax.Array, Solved]:
        solved = solve_member(task, inputs_at(point))
        return solved.values, solved

    _, change, solved = jax.jvp(solve, (point,), (inputs.seed / length,), has_aux=True)
    return solved, (change * length,)


def _chosen(wanted: Wanted, tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf, want in zip(jax.tree.leaves(tree), wanted, strict=False) if want]


def _as_a_vector(
    wanted: Wanted, inputs: Inputs
) -> tuple[jax.Array, jax.Array, Callable[[jax.Array], Inputs]]:
    """The wanted inputs end to end, a scale for each, and the inputs as a function of them."""
    (leaves, structure), chosen = jax.tree.flatten(inputs), _chosen(wanted, inputs)
    point = jnp.concatenate([leaf.ravel() for leaf in chosen]).astype(inputs.t0.dtype)

    def inputs_at(point: jax.Array) -> Inputs:
        merged = list(leaves)
        parts = lax.split(point, [leaf.size for leaf in chosen])
        for index, part in zip(np.flatnonzero(wanted), parts, strict=True):
            merged[index] = part.reshape(leaves[index].shape).astype(leaves[index].dtype)
        return jax.tree.unflatten(structure, merged)

    # By relative changes, so that the tolerances mean the same for every parameter.
    scales = jnp.where(jnp.isfinite(point) & (point != 0), jnp.abs(point), 1)
    return point, lax.stop_gradient(scales), inputs_at


def _with_jacobians(task: Task, wanted: tuple[Wanted, ...], inputs: Inputs) -> Answer:
    """Each Jacobian is that of all the `_reals` before it, along a leading axis."""
    if not wanted:
        return solve_member(task, inputs), ()
    point, scales, inputs_at = _as_a_vector(wanted[-1], inputs)

    def solve(point: jax.Array) -> tuple[_Reals, Answer]:
        found = _with_jacobians(task, wanted[:-1], inputs_at(point))
        return _reals(found), found

    def along(direction: jax.Array, scale: jax.Array) -> tuple[Answer, _Reals]:
        _, change, found = jax.jvp(solve, (point,), (direction,), has_aux=True)
        return found, jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x / scale, 0), change)

    every = jax.vmap(along, out_axes=(None, 0), axis_name=task.directions[len(wanted) - 1])
    (solved, lower), jacobian = every(jnp.diag(scales), scales)
    return solved, (*lower, jacobian)


def _reals(found: Answer) -> _Reals:
    solved, jacobians = found
    return solved.values, solved.store.segments if solved.store else None, jacobians


@dataclasses.dataclass(frozen=True)
class Differentiable:
    """A batch that JAX can differentiate. `rows` says which inputs have one for each member.

    `run_apart` is for a derivative that is found after the solution, and so needs its own checks.
    """

    run: Run
    # It is also given the solution's steps, and whether the stiff method took them.
    run_apart: Callable[[DerivativeRequest, Inputs, jax.Array, jax.Array], Answer]
    rows: Rows
    mode: str

    def __call__(self, inputs: Inputs, lower: tuple[Wanted, ...] = ()) -> Answer:
        """The solution and its `lower` Jacobians."""
        solve = jax.custom_jvp(lambda inputs: self.run(DerivativeRequest(lower), inputs))
        solve.defjvp(functools.partial(self._with_tangents, lower), symbolic_zeros=True)
        return solve(inputs)

    def _with_tangents(
        self, lower: tuple[Wanted, ...], primals: PyTree, tangents: PyTree
    ) -> tuple[Answer, Answer]:
        # `jax.jvp` passes on a Python number as it is.
        leaves = [jnp.asarray(t) if isinstance(t, float) else t for t in jax.tree.leaves(tangents)]
        wanted = tuple(
            not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in leaves
        )
        (inputs,) = primals
        if not any(wanted):
            found = self(inputs, lower)
            return found, jax.tree.map(jax.custom_derivatives.zero_from_primal, found)
        if lower[1:]:
            raise ModelError("solve has first and second derivatives only")
        vector = self._vector(wanted, leaves, inputs)
        few = self.mode == "auto" and vector.shape[-1] <= _COST_OF_AN_ADJOINT
        if lower or few or self.mode == "forward":
            solved, (*jacobians, highest) = self(inputs, (*lower, wanted))
            found = solved, tuple(jacobians)
            values, segments, lower_changes = _product(vector, highest)
        else:
            found, segments, lower_changes = self(inputs), None, ()
            solved = found[0]
            fixed, structure = jax.tree.flatten((inputs, solved.ending.steps, solved.stiff))
            forms = functools.partial(self._form, wanted, structure, vector.shape[-1])
            values = linear(forms, fixed, vector, solved.values.shape)
        change = jax.tree.map(jax.custom_derivatives.zero_from_primal, solved)
        values = _unknown_change(jnp.isnan(solved.values), values)
        store = change.store and change.store._replace(segments=segments)
        return found, (change._replace(values=values, store=store), lower_changes)

    def _vector(self, wanted: Wanted, tangents: list[jax.Array], inputs: Inputs) -> jax.Array:
        """The tangents end to end; for a batch, a row of them for each member."""
        pairs = list(zip(jax.tree.leaves(inputs), self.rows, strict=True))
        members = next((leaf.shape[:1] for leaf, has_rows in pairs if has_rows), ())
        parts = [
            each.reshape(*members, -1)
            if has_rows
            else jnp.broadcast_to(each.ravel(), (*members, each.size))
            for each, has_rows, want in zip(tangents, self.rows, wanted, strict=True)
            if want
        ]
        return jnp.concatenate(parts, -1).astype(inputs.t0.dtype)

    def _form(
        self,
        wanted: Wanted,
        structure: jax.tree_util.PyTreeDef,
        size: int,
        transposed: bool,
        count: int | None,
    ) -> Callable[[list[jax.Array], jax.Array], jax.Array]:
        """The cheapest way to multiply so many vectors by the Jacobian, or by its transpose."""

        def apply(fixed: list[jax.Array], vector: jax.Array) -> jax.Array:
            inputs, *solution = jax.tree.unflatten(structure, fixed)
            cost = _COST_OF_AN_ADJOINT if transposed else _COST_OF_A_TANGENT
            insisted = transposed and self.mode == "reverse"
            if count is not None and (count * cost < size or insisted):
                request = DerivativeRequest((wanted,), "adjoint" if transposed else "tangent")
                return self.run_apart(request, inputs._replace(seed=vector), *solution)[1][0]
            solved, ((jacobian, *_),) = (
                self(inputs, (wanted,))
                if count is None
                else self.run_apart(DerivativeRequest((wanted,)), inputs, *solution)
            )
            # Where only this solve failed, the derivative is not known.
            missing = jnp.isnan(solved.values)
            if not transposed:
                return _product(vector, jacobian) * jnp.where(missing, jnp.nan, 1)
            found = jnp.einsum("...ptx,...tx->...p", jacobian, vector, precision="highest")
            return jnp.where((missing & (vector != 0)).any((-2, -1))[..., None], jnp.nan, found)

        return apply


@jax.jit
def _product(vector: jax.Array, jacobian: _Tree) -> _Tree:
    def one(vector: jax.Array, jacobian: _Tree) -> _Tree:
        return jax.tree.map(
            lambda rows: jnp.tensordot(vector, rows, 1, precision="highest"), jacobian
        )

    product = functools.partial(jax.vmap(one) if vector.ndim > 1 else one, vector, jacobian)
    return in_double(product) if vector.dtype == np.float64 else product()


@jax.custom_jvp
def nan_where(failed: jax.Array, values: jax.Array) -> jax.Array:
    """NaN where `failed`, and so is its derivative, which after `jnp.where` would be zero."""
    return jnp.where(failed, jnp.nan, values)


@nan_where.defjvp
def _with_unknown_change(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    return nan_where(*primals), _unknown_change(primals[0], tangents[1])


def _unknown_change(failed: jax.Array, change: jax.Array) -> jax.Array:
    """A tangent that is NaN where `failed`.

    In reverse mode a cotangent there becomes NaN unless it is zero. So a loss that does not read
    what failed, such as another member's or an earlier time's, keeps its gradient.
    """
    return linear(_unknown_forms, [failed], change, change.shape)


def _unknown_forms(transposed: bool, count: int | None) -> Callable[..., jax.Array]:
    return _unknown_cotangent if transposed else _unknown_tangent


@jax.jit
def _unknown_tangent(fixed: list[jax.Array], change: jax.Array) -> jax.Array:
    return jnp.where(fixed[0], jnp.nan, change)


@jax.jit
def _unknown_cotangent(fixed: list[jax.Array], change: jax.Array) -> jax.Array:
    return jnp.where(fixed[0] & (change != 0), jnp.nan, change)
