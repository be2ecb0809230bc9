"""Arrays that are changed a few entries at a time, one turn after another or many at once.

The last entry of each array is spare: it takes the writes that are not wanted.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.backend.hints import one_cpu_kernel

Tables = dict[str, jax.Array]
Patch = dict[str, list[tuple[Any, Any]]]  # for each table, indexes and values, written in order
DROPPING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
_BLOCK = 64


@dataclass(frozen=True)
class Form:
    """How the loops are arranged for a device."""

    capacity: int  # the most agents
    parallel: bool
    hinted: bool = False  # whether each serial loop is a CPU kernel of its own


def get(table: Any, index: Any) -> jax.Array:
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def entries(table: jax.Array, index: jax.Array) -> Any:
    """For a write with `DROPPING`, which skips the spare: a GPU's threads would queue for it."""
    return table.at[index + (index == len(table) - 1)]


def put(tables: Tables, patch: Patch) -> Tables:
    tables = dict(tables)
    for name, writes in patch.items():
        for index, value in writes:
            table, value = tables[name], jnp.asarray(value, tables[name].dtype)
            if jnp.ndim(index):
                tables[name] = entries(table, index).set(value, **DROPPING)
            else:
                tables[name] = lax.dynamic_update_index_in_dim(
                    table, value, index, 0, allow_negative_indices=False
                )
    return tables


def only(wanted: Any, patch: Patch, tables: Mapping[str, jax.Array]) -> Patch:
    return {
        name: [(jnp.where(wanted, index, len(tables[name]) - 1), value) for index, value in writes]
        for name, writes in patch.items()
    }


def in_turn(
    form: Form,
    count: jax.Array,
    most: int,
    prepare: Callable[[jax.Array, Tables], Any],
    visit: Callable[[jax.Array, Any, Tables, Any], tuple[Patch, Any]],
    tables: Tables,
    carry: Any = None,
) -> tuple[Tables, Any]:
    """Visit the numbers below `count` in order. `prepare` gives a block of them a row each.

    Each turn first writes what the last one decided, and then reads: XLA would copy a table that
    a loop read before it wrote.
    """
    size = min(_BLOCK, 1 << max(most - 1, 0).bit_length())

    def run(tables: Tables, carry: Any) -> tuple[Tables, Any]:
        def block(index: jax.Array, loop: Any) -> Any:
            first = index * size
            rows = prepare(first + jnp.arange(size, dtype=jnp.int32), loop[0])

            @jax.jit
            def decide(within: jax.Array, tables: Tables, carry: Any) -> tuple[Patch, Any]:
                row = jax.tree.map(lambda part: get(part, within), rows)
                patch, after = visit(first + within, row, tables, carry)
                patch = {
                    name: [
                        (jnp.asarray(i, jnp.int32), jnp.asarray(v, tables[name].dtype))
                        for i, v in writes
                    ]
                    for name, writes in patch.items()
                }
                if not form.parallel:
                    return patch, after
                # Under `vmap` every replicate takes the same number of turns, and some idle.
                live = first + within < count
                return only(live, patch, tables), choose(live, after, carry)

            def turn(within: jax.Array, inner: Any) -> Any:
                written = put(inner[0], inner[2])
                patch, after = decide(within, written, inner[1])
                return written, after, patch

            idle = jax.tree.map(jnp.zeros_like, jax.eval_shape(decide, index, *loop)[0])
            turns = size if form.parallel else jnp.minimum(size, count - first)
            start = (*loop, only(False, idle, loop[0]))
            tables, carry, patch = lax.fori_loop(jnp.int32(0), jnp.int32(turns), turn, start)
            return put(tables, patch), carry

        blocks = ((most if form.parallel else count) + size - 1) // size
        return lax.fori_loop(jnp.int32(0), jnp.int32(blocks), block, (tables, carry))

    return (
        one_cpu_kernel(lambda: run(tables, carry), if_it_fits=True)
        if form.hinted
        else run(tables, carry)
    )
