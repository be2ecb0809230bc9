"""The state of one lattice replicate, how it is updated, and what a rule's function sees of it.

Agents are rows of a table, and the grid holds each one's row. A turn does not write to these: it
returns a `Patch`, so that a CPU can apply turns one after another and an accelerator many at once.
The last entry of each array is spare, and takes the writes that are not wanted.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.backend.hints import one_cpu_kernel
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.lattice.definition import Program
from jaxsim.model.lattice.grid import coordinates, neighbor, site_count
from jaxsim.model.lattice.placement import Layout
from jaxsim.model.values import Array, Named, PyTree, guarded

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


def get(table: Any, index: Array) -> jax.Array:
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
    carry: PyTree = None,
) -> tuple[Tables, Any]:
    """Visit the numbers below `count` in order. `prepare` gives a block of them a row each.

    Each turn first writes what the last one decided, and then reads: XLA would copy a table that
    a loop read before it wrote.
    """
    size = min(_BLOCK, 1 << max(most - 1, 0).bit_length())

    def run(tables: Tables, carry: PyTree) -> tuple[Tables, Any]:
        def block(index: jax.Array, loop: PyTree) -> Any:
            first = index * size
            rows = prepare(first + jnp.arange(size, dtype=jnp.int32), loop[0])

            @jax.jit
            def decide(within: jax.Array, tables: Tables, carry: PyTree) -> tuple[Patch, Any]:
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

            def turn(within: jax.Array, inner: PyTree) -> Any:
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


class Numbers(NamedTuple):
    """What one replicate reads and never changes."""

    params: dict[str, Any]
    layout: Layout
    scattered: tuple[Any, ...]  # how many of each kind are placed at random
    t0: Any
    valid: Any


class World(NamedTuple):
    """Between phases the first `size` slots hold the agents, by id, and the rest have kind 0.

    `tables` has `cells`, over sites, and over slots `site`, `kind`, `id`, `parent` and each
    attribute. There are slots for twice the capacity, since each turn may bear a daughter.
    """

    tables: Tables
    size: jax.Array
    next_id: jax.Array
    totals: jax.Array  # `TOTALS`, and then how often each rule has been followed
    fields: dict[str, jax.Array]
    state: dict[str, jax.Array]
    steps: jax.Array
    status: jax.Array
    culprit: jax.Array  # the phase that failed, or the invariant that broke
    claims: jax.Array | None  # scratch over sites, for turns that are taken at once


def fail(world: World, condition: Array, status: int, culprit: Any = 0) -> World:
    new = condition & (world.status == 0)
    return world._replace(
        status=jnp.where(new, jnp.int32(status), world.status),
        culprit=jnp.where(new, jnp.int32(culprit), world.culprit),
    )


@dataclass(frozen=True)
class Context:
    """What stays the same through a phase."""

    program: Program
    form: Form
    dtype: Any
    params: Mapping[str, Any]
    time: Any = 0
    world: Any = None

    def fixed(self, given: Any) -> jax.Array:
        if not isinstance(given, Expression):
            return jnp.asarray(given, self.dtype)
        return evaluate(given, self.params, None, jnp, self.dtype)

    def by_kind(self, formulas: Any, kind: jax.Array) -> jax.Array:
        return get(jnp.stack([self.fixed(formula) for formula in formulas]), kind)

    def value(self, given: Any, where: str, *views: "Site") -> jax.Array:
        """A rule's formula or function."""
        if callable(given):
            params = Named("parameter", self.params)
            return jnp.asarray(guarded(f"a function of {where}", given, *views, params), self.dtype)
        view = views[0]
        values = {**self.params, **view.state, **view.fields, **view._attributes}
        return evaluate(given, values, self.time, jnp, self.dtype)


class Site:
    """What an `Influx` function is given.

    Attributes:
        time: When this repeat of the phase began.
        state: The model's state, by name.
    """

    def __init__(self, context: Context, tables: Tables, site: jax.Array) -> None:
        self._context, self._tables, self._site = context, tables, site
        self._attributes: dict[str, jax.Array] = {}
        self.time, self.state = context.time, Named("state", context.world.state)

    @functools.cached_property
    def _adjacent(self) -> jax.Array:
        grid = self._context.program.grid
        return neighbor(grid, self._site, grid.directions)

    @functools.cached_property
    def _cells(self) -> jax.Array:
        return get(self._tables["cells"], self._adjacent)

    @functools.cached_property
    def _kinds(self) -> jax.Array:
        return jnp.where(self._cells > 0, get(self._tables["kind"], self._cells - 1), 0)

    @property
    def position(self) -> jax.Array:
        return jnp.stack(coordinates(self._context.program.grid, self._site))

    @property
    def neighbors(self) -> Mapping[str, jax.Array]:
        """How many adjacent sites hold each kind, and how many are "empty"."""
        program = self._context.program
        found = {kind: self._kinds == program.code(kind) for kind in program.kinds}
        found["empty"] = self._cells == 0
        return Named(
            "kind", {name: each.sum(dtype=self._context.dtype) for name, each in found.items()}
        )

    @property
    def fields(self) -> Mapping[str, jax.Array]:
        """Each field's value here."""
        return Named(
            "field", {k: get(v, self._site) for k, v in self._context.world.fields.items()}
        )

    @property
    def around(self) -> Mapping[str, jax.Array]:
        """Each field in each direction: as here beyond a wall, and 0 beyond an absorbing edge."""
        wall = site_count(self._context.program.grid)
        sites = jnp.where(self._adjacent == wall, self._site, self._adjacent)
        fields = self._context.world.fields
        return Named(
            "field", {k: jnp.where(sites > wall, 0, get(v, sites)) for k, v in fields.items()}
        )


class Agent(Site):
    """What a rule's function is given: a `Site`, with `id`, `parent` and `agent["attribute"]`."""

    def __init__(self, context: Context, tables: Tables, slot: jax.Array) -> None:
        super().__init__(context, tables, get(tables["site"], slot))
        self._slot, self._kind = slot, get(tables["kind"], slot)
        self._attributes = {name: get(tables[name], slot) for name in context.program.attributes}
        self.id, self.parent = get(tables["id"], slot), get(tables["parent"], slot)

    def __getitem__(self, attribute: str) -> jax.Array:
        return Named("attribute", self._attributes)[attribute]
