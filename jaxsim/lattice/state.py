"""The state of one lattice replicate, how it is updated, and what a rule's function sees of it.

Agents are rows of a table, and the grid holds each one's row. A turn does not write to these: it
returns a `Patch`, so that a CPU can apply turns one after another and an accelerator many at once.
The last entry of each array is spare, and takes the writes that are not wanted.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxsim.backend.control import choose
from jaxsim.backend.hints import one_cpu_kernel
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.lattice.definition import LatticeProgram
from jaxsim.model.lattice.fields import Fixed
from jaxsim.model.lattice.grid import BEYOND, coordinates, neighbor, site_count
from jaxsim.model.lattice.placement import Placement
from jaxsim.model.lattice.rules import Law, Rule, label
from jaxsim.model.values import Array, Named, guarded
from jaxsim.results.status import Status

Tables = dict[str, jax.Array]
Integer = Array | int  # known while tracing, or not until the run
Flag = Array | np.bool_ | bool
# For each table, indexes and values, written in order.
Patch = dict[str, list[tuple[Integer, Array | float]]]
Row = TypeVar("Row")
Carried = TypeVar("Carried")
DROPPING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
_BLOCK = 64


@dataclass(frozen=True)
class LoopForm:
    """How the loops are arranged for a device."""

    capacity: int  # the most agents
    parallel: bool
    hinted: bool = False  # whether each serial loop is a CPU kernel of its own
    thread: bool = False  # whether it runs as a GPU's thread or block, with no vectors to fill


def get(table: Array, index: Integer) -> jax.Array:
    """Entries of a table. An index that is out of range reads the nearest end."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def entry(table: jax.Array, index: Integer) -> jax.Array:
    """One entry, in a serial loop. An unsigned index has only one bound for XLA to check."""
    return lax.dynamic_index_in_dim(table, jnp.asarray(index).astype(jnp.uint32), 0, False)


def with_entry(table: jax.Array, index: Integer, value: ArrayLike) -> jax.Array:
    """The table with one entry replaced, in a serial loop."""
    return lax.dynamic_update_index_in_dim(table, value, jnp.asarray(index).astype(jnp.uint32), 0)


def without_spare(table: jax.Array, index: Integer) -> Integer:
    """Indexes with which `DROPPING` skips the spare entry: a GPU's threads would queue for it."""
    return index + (index == len(table) - 1)


def put(tables: Tables, patch: Patch) -> Tables:
    """The tables with a patch's writes made, in order. None has an index twice, but the spare."""
    tables = dict(tables)
    for name, writes in patch.items():
        for index, value in writes:
            table, value = tables[name], jnp.asarray(value, tables[name].dtype)
            if jnp.ndim(index):
                entries = table.at[without_spare(table, index)]
                tables[name] = entries.set(value, unique_indices=True, **DROPPING)
            else:
                tables[name] = with_entry(table, index, value)
    return tables


def only(wanted: Flag, patch: Patch, tables: Mapping[str, jax.Array]) -> Patch:
    """The patch, with the writes that are not `wanted` sent to the spare entries."""
    return {
        name: [(jnp.where(wanted, index, len(tables[name]) - 1), value) for index, value in writes]
        for name, writes in patch.items()
    }


def typed(patch: Patch, tables: Tables) -> Patch:
    """The patch with arrays for its numbers, so that a loop can carry it."""
    return {
        name: [(jnp.asarray(i, jnp.int32), jnp.asarray(v, tables[name].dtype)) for i, v in writes]
        for name, writes in patch.items()
    }


def in_turn(
    form: LoopForm,
    count: jax.Array,
    most: int,
    prepare: Callable[[jax.Array, Tables], Row],
    visit: Callable[[jax.Array, Row, Tables, Carried], tuple[Patch, Carried]],
    tables: Tables,
    carry: Carried,
) -> tuple[Tables, Carried]:
    """Visit the numbers below `count` in order. `prepare` gives a block of them a row each.

    Each turn first writes what the last one decided, and then reads: XLA would copy a table that
    a loop read before it wrote.
    """
    size = 1 if form.thread else min(_BLOCK, 1 << max(most - 1, 0).bit_length())

    def run(tables: Tables, carry: Carried) -> tuple[Tables, Carried]:
        def block(index: jax.Array, loop: tuple[Tables, Carried]) -> tuple[Tables, Carried]:
            first = index * size
            rows = prepare(first + jnp.arange(size, dtype=jnp.int32), loop[0])

            @jax.jit
            def decide(within: jax.Array, tables: Tables, carry: Carried) -> tuple[Patch, Carried]:
                row = jax.tree.map(lambda part: get(part, within), rows)
                patch, after = visit(first + within, row, tables, carry)
                patch = typed(patch, tables)
                if not form.parallel:
                    return patch, after
                # Under `vmap` every replicate takes the same number of turns, and some idle.
                live = first + within < count
                return only(live, patch, tables), choose(live, after, carry)

            def turn(
                within: jax.Array, inner: tuple[Tables, Carried, Patch]
            ) -> tuple[Tables, Carried, Patch]:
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


class ReplicateInputs(NamedTuple):
    """What one replicate reads and never changes."""

    params: dict[str, Array]
    layout: Placement
    scattered: tuple[Array, ...]  # how many of each kind are placed at random
    t0: Array
    valid: Flag


class World(NamedTuple):
    """Between phases the first `size` slots hold the agents, by id, and the rest have kind 0.

    `tables` has `cells`, over sites, and over slots `site`, `kind`, `id`, `parent` and each
    attribute. There are slots for twice the capacity, since each turn may bear a daughter.
    """

    tables: Tables
    size: jax.Array
    next_id: jax.Array
    totals: jax.Array  # `TOTALS`, and then how often each rule has been followed
    carries: jax.Array  # the second word of each total; see `totals`
    fields: dict[str, jax.Array]
    state: dict[str, jax.Array]
    earlier: dict[int, dict[str, jax.Array]]  # the state before the hooks that rules look past
    steps: jax.Array
    into: jax.Array  # the time that has passed of a step that an output has cut
    status: jax.Array
    culprit: jax.Array  # the phase that failed, or the invariant that broke
    claims: jax.Array | None  # scratch over sites, for turns that are taken at once
    taken: dict[str, jax.Array]  # how much of each field the agents have taken up


def laps_table(axis: int) -> str:
    """The table of how often each agent has gone round a periodic axis, kept only for tracks."""
    return f"laps.{axis}"


def kinds_at_sites(world: World) -> jax.Array:
    """The kind on each site of the flattened grid, or 0."""
    cells = world.tables["cells"][:-BEYOND]
    return jnp.where(cells > 0, get(world.tables["kind"], cells - 1), 0)


def fail(world: World, condition: Flag, status: Integer, culprit: Integer = 0) -> World:
    """The world, with this status if the condition holds and it has not failed already."""
    new = condition & (world.status == 0)
    return world._replace(
        status=jnp.where(new, jnp.int32(status), world.status),
        culprit=jnp.where(new, jnp.int32(culprit), world.culprit),
    )


def within_limits(form: LoopForm, world: World, phase: int) -> World:
    """The world, marked as failed if it has too many agents or has run out of ids."""
    world = fail(world, world.size > form.capacity, Status.BUFFER_FULL, phase)
    world = fail(world, world.next_id < 0, Status.COUNT_OVERFLOW, phase)
    # What is left of a failed replicate has no agents, and so costs nothing.
    return world._replace(size=jnp.where(world.status == 0, world.size, 0))


class Course(NamedTuple):
    """The fields at the start, middle and end of a while in which agents act."""

    start: jax.Array
    length: jax.Array
    fields: tuple[Tables, Tables, Tables]

    def at(self, name: str, sites: jax.Array, time: jax.Array) -> jax.Array:
        """A field's values, along straight lines between the three."""
        first, middle, last = (get(each[name], sites) for each in self.fields)
        halves = 2 * (time - self.start) / self.length
        early = first + (middle - first) * jnp.clip(halves, 0, 1)
        late = middle + (last - middle) * jnp.clip(halves - 1, 0, 1)
        return jnp.where(halves < 1, early, late)


@dataclass(frozen=True)
class Context:
    """What stays the same through a phase."""

    program: LatticeProgram
    form: LoopForm
    dtype: DTypeLike
    params: Mapping[str, Array]
    time: Any = 0  # an array, once the agents are placed
    world: Any = None  # a `World`, from then on
    course: Course | None = None  # None while the fields are held

    def field(self, name: str, sites: jax.Array) -> jax.Array:
        if self.course is None:
            return get(self.world.fields[name], sites)
        return self.course.at(name, sites, self.time)

    def fixed(self, given: Fixed | float) -> jax.Array:
        """The value of numbers, or of a formula of the parameters."""
        if not isinstance(given, Expression):
            return jnp.asarray(given, self.dtype)
        return evaluate(given, self.params, None, jnp, self.dtype)

    def by_kind(self, formulas: Sequence[Fixed | float], kind: jax.Array) -> jax.Array:
        """Each kind's value, from a formula for no agent and then one for each kind."""
        return get(jnp.stack([self.fixed(formula) for formula in formulas]), kind)

    def value(self, given: Law, rule: Rule, *views: "Site") -> jax.Array:
        """A rule's formula or function."""
        if rule in self.program.earlier:
            views = tuple(map(copy.copy, views))
            for view in views:
                view.state = Named("state", self.world.earlier[self.program.earlier[rule]])
        if callable(given):
            params, where = Named("parameter", self.params), f"a function of {label(rule)}"
            return jnp.asarray(guarded(where, given, *views, params), self.dtype)
        assert isinstance(given, Expression)
        view = views[0]
        values = {**self.params, **view.state, **view.fields, **view._attributes}
        return evaluate(given, values, self.time, jnp, self.dtype)


class Site:
    """What an `Influx` function is given.

    Attributes:
        state: The model's state, by name.
    """

    def __init__(self, context: Context, tables: Tables, site: jax.Array) -> None:
        self._context, self._tables, self._site = context, tables, site
        self._attributes: dict[str, jax.Array] = {}
        self.state = Named("state", context.world.state)

    def _at(self, time: jax.Array) -> Self:
        """The same site or agent at another time."""
        other = copy.copy(self)
        other._context = replace(self._context, time=time)
        return other

    @property
    def time(self) -> jax.Array:
        """When this repeat of the phase began; in a continuous phase, the time of the event."""
        return self._context.time

    @functools.cached_property
    def _adjacent(self) -> jax.Array:
        grid = self._context.program.grid
        return neighbor(grid, self._site, grid.directions.T)

    @functools.cached_property
    def _cells(self) -> jax.Array:
        return get(self._tables["cells"], self._adjacent)

    @functools.cached_property
    def _kinds(self) -> jax.Array:
        return jnp.where(self._cells > 0, get(self._tables["kind"], self._cells - 1), 0)

    @property
    def _holding(self) -> dict[str, jax.Array]:
        program = self._context.program
        found = {kind: self._kinds == program.code(kind) for kind in program.kinds}
        return found | {"empty": self._cells == 0}

    @property
    def position(self) -> jax.Array:
        return jnp.stack(coordinates(self._context.program.grid, self._site))

    @property
    def neighbors(self) -> Mapping[str, jax.Array]:
        """How many adjacent sites hold each kind, and how many are "empty"."""
        dtype = self._context.dtype
        return Named("kind", {name: each.sum(dtype=dtype) for name, each in self._holding.items()})

    @property
    def fields(self) -> Mapping[str, jax.Array]:
        """Each field's value here."""
        context = self._context
        return Named("field", {k: context.field(k, self._site) for k in context.world.fields})

    @property
    def around(self) -> Mapping[str, jax.Array]:
        """What lies in each of the grid's directions.

        By a kind's name or "empty", 1 or 0; by "kind", its number as in the grids. By a field's
        name, its value: beyond an edge, its `boundary`, or else as here at a wall and 0 otherwise.
        """
        context, grid = self._context, self._context.program.grid
        wall, here = site_count(grid), coordinates(grid, self._site)
        sites = jnp.where(self._adjacent == wall, self._site, self._adjacent)
        found = {name: each.astype(context.dtype) for name, each in self._holding.items()}
        for name in context.world.fields:
            found[name] = jnp.where(sites > wall, 0, context.field(name, sites))
            for (axis, side), value in context.program.fields[name].held.items():
                at_edge = here[axis] == (0 if side < 0 else grid.shape[axis] - 1)
                beyond = at_edge & (grid.directions[:, axis] == side)
                found[name] = jnp.where(beyond, context.fixed(value), found[name])
        return Named("field or kind", found | {"kind": self._kinds})


class Agent(Site):
    """What a rule's function is given: a `Site`, with `id`, `parent` and `agent["attribute"]`."""

    def __init__(
        self, context: Context, tables: Tables, slot: jax.Array, site: jax.Array | None = None
    ) -> None:
        super().__init__(context, tables, get(tables["site"], slot) if site is None else site)
        self._slot, self._kind = slot, get(tables["kind"], slot)
        self._attributes = {name: get(tables[name], slot) for name in context.program.attributes}
        self.id, self.parent = get(tables["id"], slot), get(tables["parent"], slot)

    def __getitem__(self, attribute: str) -> jax.Array:
        return Named("attribute", self._attributes)[attribute]
