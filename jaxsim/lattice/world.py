"""The state of one replicate, and what a rule's function sees of it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.lattice.grid import coordinates, neighbor, site_count
from jaxsim.lattice.placement import Layout
from jaxsim.lattice.program import Program
from jaxsim.lattice.tables import Form, Tables, get
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.functions import guarded
from jaxsim.model.values import Named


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
    tallies: jax.Array  # `TALLIES`, and then how often each rule has been followed
    fields: dict[str, jax.Array]
    state: dict[str, jax.Array]
    steps: jax.Array
    status: jax.Array
    culprit: jax.Array  # the phase that failed, or the invariant that broke
    claims: jax.Array | None  # scratch over sites, for turns that are taken at once


def fail(world: World, condition: Any, status: int, culprit: Any = 0) -> World:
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
