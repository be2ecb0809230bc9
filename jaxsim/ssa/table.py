"""The choice of a reaction in a large network, whose reactions are rows of a table.

The direct method sees each branch of the table as one reaction. Once it has chosen a branch,
further uniforms descend from there to a single reaction. `network.table` builds the tree.

Arrays here have lanes on their last axis. Every sum is made afresh at each step, from whole rows:
that vectorises, where following a dependency graph would need a gather for every lane.

The `declared_` functions give counts and reactions in the model's own order, for either algorithm.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.backend.hints import Stage, inline
from jaxsim.model.values import Array
from jaxsim.network.program import (
    Form,
    MostlyShared,
    Numbers,
    Program,
    Table,
    branch_name,
    timed_name,
)
from jaxsim.ssa.forms import extended, leaves_of, own, rows, value_of
from jaxsim.ssa.selection import Uniforms, select, unfused
from jaxsim.ssa.state import Evaluator, ReplicateState, TableCounts

_Choice = tuple[jax.Array, jax.Array]  # a propensity, and a member of a form


class Sums(NamedTuple):
    amounts: jax.Array
    levels: list[jax.Array]  # from the branches down to the bundles


def _total(parts: Iterable[jax.Array]) -> jax.Array:
    """In order, so that the rounding does not depend on the number of lanes."""
    return functools.reduce(operator.add, parts)


def _hubs(table: Table, counts: jax.Array) -> list[jax.Array]:
    pairs = zip(table.hub, table.less, strict=True)
    return [rows(counts, row) - less[:, None].astype(counts.dtype) for row, less in pairs]


class LeafRates(NamedTuple):
    """Rates with a row for each leaf, or else with the `row` of each leaf."""

    values: jax.Array
    row: Array | None
    constants: jax.Array  # all of the table's, in one column or in a column for each lane

    def rows(self, leaves: jax.Array) -> jax.Array:
        return leaves if self.row is None else rows(self.row, leaves)


def columns(vector: MostlyShared) -> jax.Array:
    """A vector as one column, or as a column for each lane."""
    return jnp.atleast_2d(vector.joined()).T


def _unless_negative(values: jax.Array) -> jax.Array:
    """A negative rate or law is NaN, which fails the replicate."""
    return jnp.where(values < 0, jnp.nan, values)


def read_rates(table: Table, rates: MostlyShared, on_cpu: bool) -> LeafRates:
    """The table's rates, laid out for a block. A thread would need its own copy of each leaf's."""
    constants = columns(rates)
    values = _unless_negative(constants)
    if rates.own.ndim > 1 or not on_cpu:
        return LeafRates(values, table.rate, constants)
    return LeafRates(rows(values, table.rate), None, constants)


def _amounts(
    program: Program,
    table: Table,
    constants: jax.Array,
    counts: jax.Array,
    variables: Sequence[jax.Array],
    stage: Stage,
    check: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """The counts and the variables, and then the value of each law that is not a product."""
    tree = program.tree
    assert tree is not None
    # Flat, since LLVM would unroll so short a loop over lanes, and then not vectorise it.
    flat = counts.ravel()
    amounts = stage(lambda: flat.astype(program.dtype)).reshape(counts.shape)
    if variables and (tree.laws or tree.timed or tree.delays or tree.bursts):
        amounts = stage(lambda: jnp.concatenate([amounts, jnp.stack(variables)]))
    amounts = extended(amounts, constants, tree.parts, table.parts, stage)
    return extended(amounts, constants, tree.laws, table.laws, stage, check)


def add_up(
    program: Program,
    table: Table,
    rates: LeafRates,
    table_counts: TableCounts,
    variables: Sequence[jax.Array],
    stage: Stage,
) -> Sums:
    """The propensity of every bundle, and their sums at each level up to the branches."""
    assert program.tree is not None
    *fans, size = program.tree.fans
    amounts = _amounts(
        program, table, rates.constants, table_counts.counts, variables, stage, _unless_negative
    )

    def bundles() -> jax.Array:
        members = []
        for place in range(size):
            leaves = jnp.arange(place, len(table.member), size, dtype=jnp.int32)
            rate = rows(rates.values, rates.rows(leaves))
            members.append(unfused(rate * rows(amounts, rows(table.member, leaves))))
        return unfused(math.prod(_hubs(table, amounts), start=_total(members)))

    levels = [stage(bundles)]
    for fan in reversed(fans):
        levels.insert(0, stage(functools.partial(_parents, levels[0], fan)))
    return Sums(amounts, levels)


def _parents(children: jax.Array, fan: int) -> jax.Array:
    return _total(children[place::fan] for place in range(fan))


def with_branches(numbers: Numbers, branches: Iterable[Any], step_limit: Any) -> Numbers:
    """The numbers with the branches' sums among the constants, where their laws read them."""
    sums = {branch_name(index): branch for index, branch in enumerate(branches)}
    return with_constants(numbers, sums)._replace(step_limit=step_limit)


def with_constants(numbers: Numbers, constants: Mapping[str, Any]) -> Numbers:
    """The numbers with these too among the constants."""
    return numbers._replace(constants={**numbers.constants, **constants})


def timed_leaves(
    program: Program, table: Table, amounts: jax.Array, constants: jax.Array
) -> dict[str, jax.Array]:
    """What the laws of the timed forms read, each as `(members, lanes)`."""
    assert program.tree is not None
    return {
        timed_name(number, name): jnp.broadcast_to(values, (len(values), amounts.shape[1]))
        for number, each in enumerate(zip(program.tree.timed, table.timed, strict=True))
        for name, values in leaves_of(*each, amounts, constants).items()
    }


def timed_reaction(
    form: Form, number: int, leaves: Mapping[str, jax.Array], time: jax.Array, uniforms: Uniforms
) -> jax.Array:
    """The member of a timed form that each lane fires at `time`. This is in double precision."""
    values = {name: leaves[timed_name(number, name)] for name in form.leaves}
    laws = value_of(form.formula, values, time.dtype, time[None])

    def passing(loop: _Choice, row: _Choice) -> tuple[_Choice, None]:
        (left, chosen), (law, member) = loop, row
        return (left - law, jnp.where((left > 0) & (law > 0), member, chosen)), None

    first = unfused(uniforms.coarse * laws.sum(0)), jnp.zeros(len(time), jnp.int32)
    return jax.lax.scan(passing, first, (laws, jnp.arange(len(laws), dtype=jnp.int32)))[0][1]


def descend(
    program: Program,
    table: Table,
    rates: LeafRates,
    sums: Sums,
    action: jax.Array,
    uniforms: Sequence[Uniforms],
    stage: Stage,
) -> jax.Array:
    """Each lane's action in the model's order, or -1. Each level has uniforms of its own."""
    assert program.tree is not None
    node = jnp.where(is_branch(program, action), action - program.first_branch, -1)
    for fan, level, draw in zip(program.tree.fans, [*sums.levels[1:], None], uniforms, strict=True):
        children = jnp.maximum(node, 0)[None, :] * fan + jnp.arange(fan, dtype=jnp.int32)[:, None]

        def sizes(level: jax.Array | None = level, children: jax.Array = children) -> jax.Array:
            if level is not None:
                return own(level, children)
            rate = own(rates.values, rates.rows(children))
            return unfused(rate * own(sums.amounts, rows(table.member, children)))

        node = stage(functools.partial(_child, node, list(stage(sizes)), draw))

    def declared() -> jax.Array:
        laws = len(program.laws)
        reaction = rows(table.unrolled, jnp.clip(action, 0, laws - 1))
        reaction = jnp.where(node >= 0, rows(table.channel, jnp.maximum(node, 0)), reaction)
        completion = action - laws + len(table.law)
        return jnp.where(action < 0, -1, jnp.where(action < laws, reaction, completion))

    return stage(declared)


def _child(node: jax.Array, sizes: Sequence[jax.Array], uniforms: Uniforms) -> jax.Array:
    child = select(sizes, _total(sizes), uniforms)
    return jnp.where((node >= 0) & (child < len(sizes)), node * len(sizes) + child, -1)


def is_branch(program: Program, action: jax.Array) -> jax.Array:
    return (action >= program.first_branch) & (action < len(program.laws))


def declared_counts(program: Program, state: ReplicateState) -> jax.Array:
    """Every species' count and then the pending counts, on a last axis."""
    if state.table_counts is None:
        return jnp.stack(state.counts, -1)
    counts, _, queues = state.table_counts
    return jnp.concatenate([counts[..., :-1], *(queues[:1] if queues else ())], -1)


def declared_species(program: Program, index: jax.Array | int) -> jax.Array | int:
    """A species' place in the model, from its place in `program.species`."""
    return index if program.tree is None else jnp.array((*program.tree.named, -1), jnp.int32)[index]


def declared_action(state: ReplicateState, taken: jax.Array) -> jax.Array:
    """`taken` with reactions counted in the model's order. It must be the latest step's."""
    if state.table_counts is None:
        return taken
    return jnp.where(taken < 0, taken, state.table_counts.action)


def by_reaction(
    program: Program,
    numbers: Numbers,
    state: ReplicateState,
    by_law: Callable[[Numbers], Sequence[jax.Array]],
) -> jax.Array:
    """A value that is proportional to each reaction's propensity, from that of each law."""
    table = numbers.table
    if table is None or state.table_counts is None or program.tree is None or numbers.rates is None:
        return jnp.stack(by_law(numbers))
    tree, rates = program.tree, numbers.rates.joined()
    counts, variables = state.table_counts.counts[:, None], [x[None] for x in state.variables]
    column = _amounts(program, table, rates[:, None], counts, variables, inline, lambda x: x)
    leaves = jax.tree.map(jnp.ravel, timed_leaves(program, table, column, rates[:, None]))
    ones = [jnp.ones((), program.dtype)] * tree.branches
    given = with_constants(with_branches(numbers, ones, numbers.step_limit), leaves)
    values = jnp.stack(by_law(given))[table.law]
    values = jnp.where(table.leaf < 0, values, values / tree.surplus(program.dtype))
    for number, (form, channels) in enumerate(zip(tree.timed, table.timed_channels, strict=True)):
        law = program.first_branch - len(tree.timed) + number
        members = {x: leaves[x][:, None] for x in (timed_name(number, x) for x in form.leaves)}
        alone = jax.vmap(lambda one, law=law: by_law(with_constants(given, one))[law])
        values = values.at[channels].set(alone(members))
    hubs = [jnp.repeat(hub[:, 0], tree.fans[-1]) for hub in _hubs(table, column)]
    product = jnp.abs(math.prod(hubs, start=rates[table.rate])) * column[table.member, 0]
    rate, product = rates[table.rate][table.leaf], product[table.leaf]
    # A negative rate is a fault even with nothing to act on, so it is shown either way.
    signed = jnp.where(rate < 0, jnp.where(product > 0, -product, rate), values * product)
    return jnp.where(table.leaf < 0, values, signed)


def declared_propensities(program: Program, numbers: Numbers, state: ReplicateState) -> jax.Array:
    """The propensity of each reaction."""
    if not program.laws:
        return jnp.zeros(0, program.dtype)
    return by_reaction(
        program, numbers, state, lambda given: Evaluator(program, given, state).propensities()
    )
