"""One replicate as the model declares it, whichever algorithm holds it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim.ssa.program import Numbers, Program
from jaxsim.ssa.state import Reader, State
from jaxsim.ssa.table import is_branch, leaf_products, with_branches


def counts(program: Program, state: State) -> jax.Array:
    """Every species' count and then the pending counts, on a last axis."""
    if state.stock is None:
        return jnp.stack(state.counts, -1)
    pending = [count[..., None] for count in state.counts[len(program.species) :]]
    return jnp.concatenate([state.stock.counts[..., :-1], *pending], -1)


def species(program: Program, index: Any) -> Any:
    """From an index of `program.species`."""
    return index if program.tree is None else jnp.array((*program.tree.named, -1), jnp.int32)[index]


def action(program: Program, numbers: Numbers, state: State, taken: jax.Array) -> jax.Array:
    """`taken` with reactions counted in the model's order. It must be the latest step's."""
    if numbers.table is None or state.stock is None:
        return taken
    law, leaf = jnp.asarray(numbers.table.law), jnp.asarray(numbers.table.channel)
    other = jnp.where(law == taken, jnp.arange(len(law), dtype=jnp.int32), 0).max()
    reaction = jnp.where(is_branch(program, taken), leaf[state.stock.leaf], other)
    completion = taken - len(program.laws) + len(law)
    return jnp.where(taken < 0, taken, jnp.where(taken < len(program.laws), reaction, completion))


def by_reaction(
    program: Program, numbers: Numbers, state: State, by_law: Callable[[Numbers], Sequence[Any]]
) -> jax.Array:
    """A value that is proportional to each reaction's propensity, from that of each law."""
    table = numbers.table
    if table is None or state.stock is None or program.tree is None or numbers.rates is None:
        return jnp.stack(by_law(numbers))
    ones = [jnp.ones((), program.dtype)] * program.tree.branches
    values = jnp.stack(by_law(with_branches(numbers, ones, numbers.step_limit)))[table.law]
    values = jnp.where(table.leaf < 0, values, values / program.tree.surplus(program.dtype))
    rates = numbers.rates.joined()
    rate = rates[table.rate][table.leaf]
    product = leaf_products(program, table, rates, state.stock.counts)[table.leaf]
    # A negative rate is a fault even with nothing to act on, so it is shown either way.
    signed = jnp.where(rate < 0, jnp.where(product > 0, -product, rate), values * product)
    return jnp.where(table.leaf < 0, values, signed)


def propensities(program: Program, numbers: Numbers, state: State) -> jax.Array:
    if not program.laws:
        return jnp.zeros(0, program.dtype)
    return by_reaction(
        program, numbers, state, lambda given: Reader(program, given, state).propensities()
    )
