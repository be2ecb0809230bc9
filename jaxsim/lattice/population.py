"""Filling the table of agents: at the start, after a phase, and by influx."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.control import repeat
from jaxsim.lattice.choices import INFLUX, ORDER, Draws, below, choose_rule
from jaxsim.lattice.state import (
    DROPPING,
    Context,
    Numbers,
    Patch,
    Site,
    Tables,
    World,
    fail,
    get,
    in_turn,
    only,
    put,
)
from jaxsim.lattice.turn import Outcome
from jaxsim.model.lattice.definition import TOTALS, Stage
from jaxsim.model.values import Array
from jaxsim.results.status import Status


def populate(context: Context, numbers: Numbers, draws: Draws) -> tuple[Tables, jax.Array]:
    """The tables at the start, and how many agents are wanted, whether or not they fit."""
    layout, capacity = numbers.layout, context.form.capacity
    slots, fixed = 2 * capacity + 1, jnp.sum(layout.kind > 0, dtype=jnp.int32)
    given = {"site": layout.site[:capacity], "kind": layout.kind[:capacity]}
    tables = {name: jnp.pad(column, (0, slots - len(column))) for name, column in given.items()}
    ends = [sum(numbers.scattered[: index + 1]) for index in range(len(numbers.scattered))]

    tables["cells"], free = jnp.asarray(layout.cells), jnp.asarray(layout.free)
    count = jnp.clip(ends[-1], 0, jnp.minimum(capacity - fixed, layout.free_count))

    def choice(number: jax.Array, _: Tables) -> jax.Array:
        return number + below(draws.words(ORDER, number)[0], layout.free_count - number)

    def placed(number: jax.Array, site: jax.Array) -> Patch:
        slot, kind = fixed + number, 1 + sum((number >= end).astype(jnp.int32) for end in ends)
        return {"cells": [(site, slot + 1)], "site": [(slot, site)], "kind": [(slot, kind)]}

    def place(number: jax.Array, chosen: jax.Array, tables: Tables, _: None) -> tuple[Patch, None]:
        swap: Patch = {"free": [(chosen, get(tables["free"], number))]}
        return swap | placed(number, get(tables["free"], chosen)), None

    if context.form.parallel:
        everyone = jnp.arange(capacity, dtype=jnp.int32)
        sites = get(free, swapped_out(choice(everyone, tables)))
        tables = put(tables, only(everyone < count, placed(everyone, sites), tables))
    else:
        tables, _ = in_turn(context.form, count, capacity, choice, place, tables | {"free": free})
        del tables["free"]
    tables |= {"id": jnp.arange(slots, dtype=jnp.int32), "parent": jnp.full(slots, -1, jnp.int32)}
    for name, formulas in context.program.attributes.items():
        tables[name] = context.by_kind(formulas, tables["kind"])
    return tables, fixed + ends[-1]


def swapped_out(chosen: jax.Array) -> jax.Array:
    """Where each entry comes from, if entry `i` is swapped with `chosen[i] >= i`, in order of `i`.

    It is Fisher and Yates's result without their loop, whose turns would be launches on a GPU.
    """
    size = len(chosen)
    numbers = jnp.arange(size, dtype=jnp.int32)
    # Before its own swap, an entry holds what the last swap to choose it brought there.
    last = jnp.full(size, -1, jnp.int32)
    last = last.at[jnp.where(chosen > numbers, chosen, size)].max(numbers, **DROPPING)
    held = repeat(size.bit_length(), lambda at: get(at, at), jnp.where(last < 0, numbers, last))
    targets, swaps = jax.lax.sort((chosen, numbers), num_keys=1)
    again = (numbers > 0) & (targets == jnp.roll(targets, 1))
    return numbers.at[swaps].set(jnp.where(again, get(held, jnp.roll(swaps, 1)), targets))


def close_up(context: Context, world: World, daughters: Any) -> World:
    """Drop the dead, and give ids to the daughters that lie in so many slots after the agents."""
    form, old_size = context.form, world.size
    columns = [name for name in world.tables if name != "cells"]

    def moved(tables: Tables, slot: Array, to: Any, new_id: Any) -> Patch:
        row = {name: get(tables[name], slot) for name in columns}
        row["id"] = jnp.where(slot >= old_size, new_id, row["id"])
        patch: Patch = {name: [(to, value)] for name, value in row.items()}
        patch = only(row["kind"] > 0, patch | {"cells": [(row["site"], to + 1)]}, tables)
        return patch | {"kind": [(slot, 0), *patch["kind"]]}

    if form.parallel:
        slots, alive = jnp.arange(2 * form.capacity, dtype=jnp.int32), world.tables["kind"][:-1] > 0
        kept, born = (
            jnp.cumsum(each, dtype=jnp.int32) for each in (alive, alive & (slots >= old_size))
        )
        tables = put(world.tables, moved(world.tables, slots, kept - 1, world.next_id + born - 1))
        size, next_id = kept[-1], world.next_id + born[-1]
    else:

        def visit(slot: jax.Array, _: None, tables: Tables, counts: Array) -> Any:
            alive = get(tables["kind"], slot) > 0
            return moved(tables, slot, *counts), (
                counts[0] + alive,
                counts[1] + (alive & (slot >= old_size)),
            )

        tables, (size, next_id) = in_turn(
            form,
            old_size + daughters,
            2 * form.capacity,
            lambda *_: None,
            visit,
            world.tables,
            (jnp.int32(0), world.next_id),
        )
    return world._replace(tables=tables, size=size, next_id=next_id)


def admit(
    context: Context, stage: Stage, world: World, draws: Draws
) -> tuple[World, jax.Array, Tables]:
    """Let every empty site draw at once. Gives the new world, the totals and the trace."""
    program, tables = context.program, world.tables
    masks = np.array([vars(rule)["where"].ravel() for rule in stage.influx])
    sites = np.flatnonzero(masks.any(0)).astype(np.int32)

    def draw(site: Any, allowed: Any) -> Any:
        uniform = draws.uniforms(draws.bits(INFLUX, site, context.dtype), site, -2)[0]
        applies = list(allowed & (get(tables["cells"], site) == 0))
        views = [[Site(context, tables, site)]] * len(applies)
        return uniform, choose_rule(
            context, stage.influx, applies, views, float(program.dt) / stage.repeat, uniform
        )

    uniforms, choice = jax.vmap(draw)(sites, masks[:, sites].T)
    kind, chosen = jnp.zeros(len(sites), jnp.int32), jnp.full(len(sites), -1, jnp.int32)
    totals = jnp.zeros_like(world.totals)
    for rule, fires in zip(stage.influx, choice.fires, strict=True):
        index = program.rules.index(rule)
        kind, chosen = (
            jnp.where(fires, program.code(rule.kind), kind),
            jnp.where(fires, index, chosen),
        )
        totals = totals.at[np.array([TOTALS.index("entries"), len(TOTALS) + index])].add(
            fires.sum(dtype=jnp.int32)
        )
    enters = kind > 0
    rank, count = jnp.cumsum(enters, dtype=jnp.int32) - 1, enters.sum(dtype=jnp.int32)
    row = {name: context.by_kind(formulas, kind) for name, formulas in program.attributes.items()}
    row |= {
        "site": jnp.asarray(sites),
        "kind": kind,
        "id": world.next_id + rank,
        "parent": 0 * kind - 1,
    }
    patch: Patch = {name: [(world.size + rank, value)] for name, value in row.items()}
    patch["cells"] = [(sites, world.size + rank + 1)]
    world = fail(world, ~choice.valid.all(), Status.BAD_PROPENSITY, stage.index)
    world = world._replace(
        tables=put(tables, only(enters, patch, tables)),
        size=world.size + count,
        next_id=world.next_id + count,
    )
    outcome = jnp.where(choice.valid, enters.astype(jnp.int32), Outcome.INVALID.value)
    log = {
        "agent": jnp.where(enters, row["id"], -1),
        "other": row["parent"],
        "site": row["site"],
        "target": row["parent"],
    }
    log |= {
        "rule": chosen,
        "u": uniforms,
        "threshold": choice.threshold,
        "u_direction": uniforms * np.nan,
    }
    return (
        world,
        totals,
        log | {"outcome": jnp.where(get(tables["cells"], sites) == 0, outcome, -1)},
    )
