"""Evaluates the forms of a table (`network.forms`), with lanes on the last axis of every array.

A law is evaluated for all members of its form at every step. A delay or a burst is evaluated for
the one member that each lane fires.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsim.backend.hints import Stage, Tree, inline
from jaxsim.ensemble.draws import Draws
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array
from jaxsim.network.program import Form
from jaxsim.network.propensities import GUARDS

_FAN = 16


def rows(array: Array, index: Array) -> jax.Array:
    """These rows of an array, all of which exist."""
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def own(array: Array, index: jax.Array) -> jax.Array:
    """Each lane's entries of its own column, or of the only column."""
    columns = array.shape[1]
    lane = jax.lax.broadcasted_iota(jnp.int32, index.shape, index.ndim - 1) if columns > 1 else 0
    return rows(array.ravel(), index * columns + lane)


def leaves_of(
    form: Form,
    indexes: Array,
    amounts: jax.Array,
    constants: jax.Array,
    take: Callable[[jax.Array, jax.Array], jax.Array] = rows,
) -> dict[str, jax.Array]:
    """The value of each name in a form."""
    return {
        name: take(amounts if name.startswith("amount") else constants, index)
        for name, index in zip(form.leaves, jnp.asarray(indexes), strict=True)
    }


def value_of(
    formula: Expression,
    values: Mapping[str, Array],
    dtype: DTypeLike,
    time: jax.Array | None = None,
    draw: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """The value of a formula that has been planned, and so may have guards."""

    def special(node: Expression) -> jax.Array:
        operands = [*map(read, node.operands)]
        if node.operator in GUARDS:
            return GUARDS[node.operator](*operands)
        assert draw is not None
        return draw(node, operands)

    def read(node: Expression) -> jax.Array:
        return evaluate(node, values, time, jnp, dtype, special)

    return read(formula)


def extended(
    amounts: jax.Array,
    constants: jax.Array,
    forms: Sequence[Form],
    indexes: Sequence[Array],
    stage: Stage,
    check: Callable[[jax.Array], jax.Array] = lambda values: values,
) -> jax.Array:
    """The amounts, followed by the values of all members of these forms."""

    def members(form: Form, index: Array) -> jax.Array:
        found = value_of(form.formula, leaves_of(form, index, amounts, constants), amounts.dtype)
        return jnp.broadcast_to(check(found), (index.shape[1], amounts.shape[1]))

    parts = [stage(functools.partial(members, *each)) for each in zip(forms, indexes, strict=True)]
    return stage(lambda: jnp.concatenate([amounts, *parts])) if parts else amounts


def at_firing(
    forms: Sequence[Form],
    indexes: Sequence[Array],
    place: jax.Array,
    amounts: jax.Array,
    constants: jax.Array,
    time: jax.Array,
    draws: Draws | None,
    stage: Stage,
) -> jax.Array:
    """For each lane, the value of the member `place[1]` of the form `place[0]`; otherwise zero."""
    assert draws is not None

    def of_lane(
        form: Form, values: Mapping[str, Array], time: jax.Array, draws: Draws, wanted: jax.Array
    ) -> jax.Array:
        draw = functools.partial(draws.draw, wanted=wanted, stage=stage)
        return stage(lambda: value_of(form.formula, values, amounts.dtype, time, draw))

    def read(form: Form, index: Array, member: jax.Array) -> dict[str, jax.Array]:
        chosen = own_columns(index, member) if form.leaves else index
        return leaves_of(form, chosen, amounts, constants, own)

    found = jnp.zeros_like(time)
    for number, (form, index) in enumerate(zip(forms, indexes, strict=True)):
        wanted = place[0] == number
        values = stage(functools.partial(read, form, index, jnp.where(wanted, place[1], 0)))
        drawn = jax.vmap(functools.partial(of_lane, form))(values, time, draws, wanted)
        found = jnp.where(wanted, drawn, found)
    return found


def own_columns(array: Array, column: jax.Array) -> jax.Array:
    """A column of a table for each lane."""
    starts = jnp.arange(len(array), dtype=jnp.int32)[:, None] * array.shape[1]
    return rows(array.ravel(), starts + column[None, :])


def with_own(arrays: Tree, index: Tree, values: Tree, on_cpu: bool) -> Tree:
    """Each array with each lane's `values` at the rows `index` of its column, both `(n, lanes)`."""
    if not on_cpu:

        def scattered(array: jax.Array, index: jax.Array, new: jax.Array) -> jax.Array:
            lane = jax.lax.broadcasted_iota(jnp.int32, index.shape, 1)
            place = array.at[index, lane]
            return place.set(new, mode="promise_in_bounds", wrap_negative_indices=False)

        return jax.tree.map(scattered, arrays, index, values)

    # A scatter cannot be part of one CPU kernel.
    def put(lane: jax.Array, array: jax.Array, index: jax.Array, new: jax.Array) -> jax.Array:
        for place in range(len(index)):
            at = jnp.int32(place), lane
            row, value = (
                jax.lax.dynamic_slice(x, at, (1, 1), allow_negative_indices=False)
                for x in (index, new)
            )
            array = jax.lax.dynamic_update_slice(
                array, value, (row[0, 0], lane), allow_negative_indices=False
            )
        return array

    def in_lane(lane: jax.Array, arrays: Tree) -> Tree:
        return jax.tree.map(functools.partial(put, lane), arrays, index, values)

    # No row is negative. LLVM would write the loop out in full if it knew the length.
    first = jax.tree.leaves(index)[0]
    lanes = first.shape[1] + jnp.minimum(first[0, 0], 0)
    return jax.lax.fori_loop(jnp.int32(0), lanes, in_lane, arrays)


def least_row(compute: Callable[[], jax.Array], stage: Stage) -> jax.Array:
    """The least in each column of `compute()`."""
    if stage is inline:
        return compute().min(0)

    # In one CPU kernel, XLA would not vectorise that across the lanes. Parts here may overlap.
    def level(array: jax.Array) -> jax.Array:
        size = -(-len(array) // _FAN)
        starts = [min(start, len(array) - size) for start in range(0, len(array), size)]
        return functools.reduce(jnp.minimum, [array[start : start + size] for start in starts])

    array = stage(lambda: level(compute()))
    while len(array) > 1:
        array = stage(functools.partial(level, array))
    return array[0]
