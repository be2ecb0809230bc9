"""A CPU's quick form of a phase in which agents only hop, without looking where.

Such an agent's rule and target depend on nothing that an earlier turn can change. So they are found
for a block of turns in vector code, and all that is left to do in order is to test one site and
write two. The path is that of `take_turn`, which traces and accelerators use.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.hints import one_cpu_kernel
from jaxsim.lattice.advice import is_watched
from jaxsim.lattice.choices import TURNS, Draws, choose_rule, two_uniforms
from jaxsim.lattice.state import Agent, Context, Tables, entry, get, put
from jaxsim.lattice.turn import TurnDraws, aim, blind_target, laps_in, stepped
from jaxsim.model.lattice import rules as lr
from jaxsim.model.lattice.definition import TOTALS, Stage

_BLOCK = 256
# A plan is a target and, above its bits, the rule's number: one result, since a CPU's vector loop
# has only one, and would draw again for a second.
_SITE_BITS, _NO_RULE, _INVALID = 25, 62, 63


def only_hops(context: Context, stage: Stage) -> bool:
    program, form = context.program, context.form
    blind = all(
        isinstance(rule, lr.Move)
        and rule.blocked == "lost"
        and not any(map(callable, (rule.prob, rule.rate, rule.weights)))
        for rule in stage.turns
    )
    return (
        blind
        and not (form.parallel or form.thread or is_watched(program, stage))
        and stage.schedule in ("shuffle", "sequential")
        and "absorbing" not in program.grid.boundary
        and len(stage.turns) < _NO_RULE
    )


def hop(
    context: Context,
    stage: Stage,
    draws: Draws,
    count: jax.Array,
    slots_of: Callable[[jax.Array], jax.Array],
) -> tuple[Tables, jax.Array, jax.Array]:
    """The tables after `count` turns, the totals, and whether a probability was not valid."""
    program, before = context.program, context.world.tables
    size = min(_BLOCK, 1 << (context.form.capacity - 1).bit_length())

    def plan(turn: jax.Array, slot: jax.Array, here: jax.Array) -> jax.Array:
        u, v = two_uniforms(draws.bits(TURNS, turn, context.dtype))
        agent = Agent(context, before, slot, here)
        own = TurnDraws(u, v, blind_target(program.grid, here, v))
        applies = [len(program.kinds) == 1 or agent._kind == program.code(r.kind) for r in stage.turns]
        duration = float(program.dt) / stage.repeat
        choice = choose_rule(context, stage.turns, applies, [[agent]] * len(applies), duration, u)
        found = here + (_NO_RULE << _SITE_BITS)
        for number, (rule, fires) in enumerate(zip(stage.turns, choice.fires, strict=True)):
            assert isinstance(rule, lr.Move)
            target, possible, _ = aim(context, rule, agent, own)
            found = jnp.where(fires & possible, target + (number << _SITE_BITS), found)
        return jnp.where(choice.valid, found, here + (_INVALID << _SITE_BITS))

    def block(index: jax.Array, loop: Any) -> Any:
        tables, hops = loop
        turns = index * size + jnp.arange(size, dtype=jnp.int32)
        # Each apart, or the reads would turn the arithmetic into scalar code.
        slots = one_cpu_kernel(lambda: slots_of(turns))
        here = one_cpu_kernel(lambda: get(tables["site"], slots))
        plans = one_cpu_kernel(lambda: jax.vmap(plan)(turns, slots, here))
        targets, rules = plans & ((1 << _SITE_BITS) - 1), plans >> _SITE_BITS

        def turn(within: jax.Array, inner: Any) -> Any:
            tables, there = inner
            slot, site, target = (entry(each, within) for each in (slots, here, targets))
            # All ones if the target is empty. With masks in place of choices, no branch is
            # mispredicted, and no write's address has to wait for a read.
            free = ((there - 1) & ~there) >> 31
            patch = {
                "cells": [(target, there | (slot + 1) & free), (site, (slot + 1) & ~free)],
                "site": [(slot, site ^ (site ^ target) & free)],
            }
            tables = put(tables, patch)
            return tables, entry(tables["cells"], entry(targets, within + 1))

        start = tables, entry(tables["cells"], targets[0])
        tables, _ = lax.fori_loop(jnp.int32(0), jnp.minimum(size, count - index * size), turn, start)
        after = one_cpu_kernel(lambda: get(tables["site"], slots))
        counted = [(after != here) & (rules == number) for number in range(len(stage.turns))]
        return tables, [
            tally + (each & (turns < count))
            for tally, each in zip(hops, [*counted, rules == _INVALID], strict=True)
        ]

    def run() -> Any:
        tallies = [jnp.zeros(size, jnp.int32)] * (len(stage.turns) + 1)
        start = {name: before[name] for name in ("cells", "site")}, tallies
        return lax.fori_loop(jnp.int32(0), (count + size - 1) // size, block, start)

    tables, (*hops, invalid) = one_cpu_kernel(run, if_it_fits=True) if context.form.hinted else run()
    if laps := laps_in(before):
        tables |= stepped(program.grid, {k: before[k] for k in ("site", *laps)}, tables["site"])
    order = np.arange(len(TOTALS) + len(program.rules), dtype=np.int32) - len(TOTALS)
    totals = jnp.zeros_like(context.world.totals)
    for rule, tally in zip(stage.turns, hops, strict=True):
        totals = jnp.where(order == program.rules.index(rule), tally.sum(dtype=jnp.int32), totals)
    return before | tables, totals, invalid.any()
