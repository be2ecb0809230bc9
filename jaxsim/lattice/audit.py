"""The invariants of a world, checked on the device."""

import jax
import jax.numpy as jnp

from jaxsim.ensemble.status import Status
from jaxsim.lattice.grid import site_count
from jaxsim.lattice.program import Program
from jaxsim.lattice.tables import get
from jaxsim.lattice.world import Numbers, World, fail

INVARIANTS = (
    "the population changed by other than births + entries - deaths - exits",
    "the kinds do not sum to the total",
    "an agent is out of bounds",
    "the grid and the table of agents disagree",
    "an obstacle or an edge was overwritten",
    "ids are not unique",
)


def counts_of(program: Program, world: World) -> jax.Array:
    kinds = world.tables["kind"][:-1]
    return jnp.stack(
        [jnp.sum(kinds == program.code(kind), dtype=jnp.int32) for kind in program.kinds]
    )


def audited(program: Program, numbers: Numbers, before: World, world: World) -> World:
    tables = {name: table[:-1] for name, table in world.tables.items()}
    slots, ids = jnp.arange(len(tables["kind"]), dtype=jnp.int32), tables["id"]
    unused, site = slots >= world.size, tables["site"]
    births, deaths, entries, exits = (world.tallies - before.tallies)[:4]
    holds = (
        world.size == before.size + births + entries - deaths - exits,
        (counts_of(program, world).sum() == world.size) & jnp.all(unused | (tables["kind"] > 0)),
        jnp.all(unused | (site >= 0) & (site < site_count(program.grid))),
        jnp.all(unused | (get(tables["cells"], site) == slots + 1))
        & (jnp.sum(tables["cells"] > 0) == world.size),
        jnp.all(jnp.minimum(tables["cells"], 0) == jnp.minimum(numbers.layout.cells[:-1], 0)),
        jnp.all(unused[1:] | (ids[1:] > ids[:-1])) & jnp.all(unused | (ids < world.next_id)),
    )
    for index, held in enumerate(holds):
        world = fail(world, ~held, Status.AUDIT_FAILED, index)
    return world
