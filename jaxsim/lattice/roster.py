"""Who takes a turn in a phase, and in what order."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.lattice import rules as lr
from jaxsim.lattice.draws import ORDER, Draws, below
from jaxsim.lattice.program import Stage
from jaxsim.lattice.tables import Form, Tables, get, in_turn
from jaxsim.lattice.world import Agent, Context

_LAST = np.uint32(2**32 - 1)


class Roster(NamedTuple):
    """The slots of the agents or pairs, by id. Turn `i` is that of number `order[i]`."""

    first: jax.Array | None  # None if every agent has a turn
    second: jax.Array | None
    size: jax.Array
    order: jax.Array | None  # None if they go in order, or are picked with replacement


def most_turns(context: Context, stage: Stage) -> int:
    return context.form.capacity * (
        len(context.program.grid.directions) // 2 if stage.pairwise else 1
    )


def _matches(context: Context, stage: Stage) -> np.ndarray:
    """Which kinds, or pairs of kinds, take turns."""
    code, size = context.program.code, len(context.program.kinds) + 1
    matches = np.zeros((size, size) if stage.pairwise else size, bool)
    for rule in stage.turns:
        if stage.pairwise:
            first, second = code(rule.kind), code(vars(rule)["other"])
            matches[first, second] = matches[second, first] = True
        else:
            matches[code(rule.kind)] = True
    return matches


def draw_up(context: Context, stage: Stage, draws: Draws) -> Roster:
    world, form, most = context.world, context.form, most_turns(context, stage)
    tables, matches = world.tables, _matches(context, stage)
    slots, width = jnp.arange(form.capacity, dtype=jnp.int32), len(context.program.grid.directions)

    def entries(slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An agent's partners of higher id, in order, and how many entries it has."""
        agent = Agent(context, tables, slot)
        if not stage.pairwise:
            return slot[None], get(matches, agent._kind).astype(jnp.int32)
        wanted = get(matches.ravel(), agent._kind * len(matches) + agent._kinds) & (
            agent._cells - 1 > slot
        )
        earlier = wanted[None, :] & (agent._cells[None, :] < agent._cells[:, None])
        here = wanted[None, :] & (
            earlier.sum(1, dtype=jnp.int32)[None, :] == np.arange(width, dtype=np.int32)[:, None]
        )
        return jnp.where(here, agent._cells[None, :] - 1, 0).sum(1, dtype=jnp.int32), wanted.sum(
            dtype=jnp.int32
        )

    if not stage.pairwise and matches[1:].all():
        first, second, count = None, None, world.size
    elif form.parallel:
        partners, counts = jax.vmap(entries)(slots)
        wanted = np.arange(partners.shape[1], dtype=np.int32)[None, :] < counts[:, None]
        (places,) = jnp.nonzero(wanted.ravel(), size=most)
        first, second, count = (
            (places // partners.shape[1]).astype(jnp.int32),
            partners.ravel()[places],
            counts.sum(dtype=jnp.int32),
        )
    else:

        def visit(slot: jax.Array, _: Any, lists: Tables, count: jax.Array) -> Any:
            partners, added = entries(slot)
            places = [count + index for index in range(len(partners))]
            patch = {
                "first": [(p, slot) for p in places],
                "second": list(zip(places, partners, strict=True)),
            }
            return patch, count + added

        blank = jnp.zeros(most + width + 1, jnp.int32)
        lists, count = in_turn(
            form,
            world.size,
            form.capacity,
            lambda *_: None,
            visit,
            {"first": blank, "second": blank},
            jnp.int32(0),
        )
        first, second = lists["first"], lists["second"]
    order = (
        shuffled(form, draws, count, most)
        if stage.schedule in ("shuffle", "simultaneous")
        else None
    )
    return Roster(first, second if stage.pairwise else None, count, order)


def shuffled(form: Form, draws: Draws, count: jax.Array, most: int) -> jax.Array:
    """A uniform order of the numbers below `count`: by sorting tickets, or by Fisher and Yates."""
    if form.parallel:
        numbers = jnp.arange(most, dtype=jnp.int32)
        # The sort is stable, so the numbers that are not wanted stay last.
        tickets = [jnp.where(numbers < count, word, _LAST) for word in draws.words(ORDER, numbers)]
        return jax.lax.sort((*tickets, numbers), num_keys=2)[2]

    def visit(number: jax.Array, word: jax.Array, lists: Tables, _: None) -> Any:
        place = below(word, number + 1)
        return {"order": [(number, get(lists["order"], place)), (place, number)]}, None

    blank = {"order": jnp.zeros(most + 1, jnp.int32)}
    return in_turn(
        form, count, most, lambda numbers, _: draws.words(ORDER, numbers)[0], visit, blank
    )[0]["order"]


def is_blind(stage: Stage) -> bool:
    """Whether a turn looks at no site but its own and one that is known beforehand."""
    for rule in stage.turns:
        updates = [
            v for key, each in vars(rule).items() if key.endswith("update") for v in each.values()
        ]
        looks = isinstance(rule, lr.Aimed) and (
            rule.weights is not None or rule.blocked == "redraw"
        )
        picks = isinstance(rule, lr.Interact) and not stage.pairwise
        if looks or picks or any(map(callable, (rule.prob, rule.rate, *updates))):
            return False
    return True
