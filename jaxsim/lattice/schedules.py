"""The turns of a phase: one after another, in rounds that cannot tell, or all at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.backend.control import anywhere
from jaxsim.backend.hints import inline, one_cpu_kernel
from jaxsim.lattice.draws import ORDER, TURNS, Draws, below
from jaxsim.lattice.grid import site_count
from jaxsim.lattice.program import Stage
from jaxsim.lattice.roster import Roster, is_blind, most_turns
from jaxsim.lattice.tables import DROPPING, Patch, Tables, entries, get, in_turn, only, put
from jaxsim.lattice.turn import Dice, Outcome, Turn, blind_target, take_turn
from jaxsim.lattice.world import Agent, Context

UNCLAIMED = 2**31 - 1
_MOST_CACHED = 2**14  # agents, whose tables about fill the second cache of a CPU core


class Taken(NamedTuple):
    tables: Tables  # with a table `log.COLUMN` for each column of a trace, if one is kept
    tallies: jax.Array
    invalid: jax.Array
    claims: Any


def _fetched(tables: Tables, slots: jax.Array, targets: jax.Array) -> jax.Array:
    """`targets`, after a block's entries are read, so that its turns find them in the cache."""

    def read() -> jax.Array:
        here = get(tables["cells"], get(tables["site"], slots))
        seen = get(tables["kind"], slots) & here & get(tables["cells"], targets)
        # No kind is so large, but XLA cannot tell, and so keeps the reads.
        return jnp.where(seen == UNCLAIMED, 0, targets)

    return one_cpu_kernel(read)


class Turns:
    def __init__(self, context: Context, stage: Stage, draws: Draws, roster: Roster, logged: bool):
        self.context, self.stage, self.draws, self.roster = context, stage, draws, roster
        self.most, self.logged = most_turns(context, stage), logged

    def take(self) -> Taken:
        world, schedule = self.context.world, self.stage.schedule
        start = Taken(world.tables, jnp.zeros_like(world.tallies), jnp.bool_(False), world.claims)
        if self.logged:
            turns, rows, _ = self._everyone()
            turn = jax.eval_shape(jax.vmap(self._turn, (0, 0, None)), turns, rows, world.tables)
            columns = turn.record | {"outcome": turn.outcome}
            log = {
                f"log.{name}": jnp.full(self.most + 1, -1, each.dtype)
                for name, each in columns.items()
            }
            start = start._replace(tables=start.tables | log)
        if schedule == "simultaneous":
            return self._at_once(start)
        return (
            self.in_rounds(start)
            if self.context.form.parallel and schedule != "replacement"
            else self.in_order(start)
        )

    def _prepare(self, turns: jax.Array, tables: Tables, stage: Any = inline) -> Any:
        """The slots and the random bits of some turns."""
        roster, numbers = self.roster, turns
        if self.stage.schedule == "replacement":
            numbers = below(self.draws.words(ORDER, turns)[0], roster.size)
        elif roster.order is not None:
            numbers = get(roster.order, turns)
        slots = (
            numbers if roster.first is None else get(roster.first, numbers),
            None if roster.second is None else get(roster.second, numbers),
        )
        bits = stage(lambda: self.draws.bits(TURNS, turns, self.context.dtype))
        if self.stage.schedule == "replacement":
            return slots, bits, None
        # An agent stays where it is until its one turn, so a block of targets is found at once.
        dice = jax.vmap(self._dice, (0, None))((slots, bits, None), tables)
        return slots, bits, dice.blind

    def _dice(self, row: Any, tables: Tables) -> Dice:
        (first, second), bits, blind = row
        ids = get(tables["id"], first), -1 if second is None else get(tables["id"], second)
        rule, direction = self.draws.uniforms(bits, *ids)
        if blind is None:
            blind = blind_target(self.context.program.grid, get(tables["site"], first), direction)
        return Dice(rule, direction, blind)

    def _turn(self, turn: jax.Array, row: Any, tables: Tables) -> Turn:
        nursery = self.context.world.size + turn
        return take_turn(self.context, self.stage, tables, row[0], self._dice(row, tables), nursery)

    def _log(self, index: jax.Array, turn: Turn) -> Patch:
        columns = turn.record | {"outcome": turn.outcome} if self.logged else {}
        return {f"log.{name}": [(index, value)] for name, value in columns.items()}

    def in_order(self, start: Taken) -> Taken:
        def visit(index: jax.Array, row: Any, tables: Tables, carry: Any) -> Any:
            turn = self._turn(index, row, tables)
            after = carry[0] + turn.tallies, carry[1] | (turn.outcome == Outcome.INVALID.value)
            return turn.patch | self._log(index, turn), after

        def prepare(turns: jax.Array, tables: Tables) -> Any:
            if form.parallel:
                return self._prepare(turns, tables)
            # Kept apart, or the bits would be drawn again, in scalar code, for the targets.
            slots, bits, targets = self._prepare(turns, tables, one_cpu_kernel)
            if form.capacity > _MOST_CACHED and self.stage.schedule == "shuffle":
                return slots, bits, _fetched(tables, slots[0], targets)
            return slots, bits, targets

        form = self.context.form
        tables, (tallies, invalid) = in_turn(
            form, self.roster.size, self.most, prepare, visit, start.tables, start[1:3]
        )
        return Taken(tables, tallies, invalid, start.claims)

    def _everyone(self) -> tuple[jax.Array, Any, jax.Array]:
        turns = jnp.arange(self.most, dtype=jnp.int32)
        return turns, self._prepare(turns, self.context.world.tables), turns < self.roster.size

    def _earliest(
        self, claims: jax.Array, sites: jax.Array, wanting: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Which turns are the earliest to want all their sites; and the claims, cleared."""
        real = wanting[:, None] & (sites < site_count(self.context.program.grid))
        places = jnp.where(real, sites, len(claims) - 1)
        turns = jax.lax.broadcasted_iota(jnp.int32, sites.shape, 0)
        claims = entries(claims, places).min(turns, **DROPPING)
        first = wanting & (~real | (get(claims, places) == turns)).all(1)
        # Cleared through its own result, so that XLA need not keep a copy to read.
        return first, entries(claims, places).max(
            jnp.where(first[:, None], UNCLAIMED, UNCLAIMED - 1), **DROPPING
        )

    def _carry_out(
        self, taken: Taken, turns: jax.Array, found: Turn, acting: jax.Array, seen: jax.Array
    ) -> Taken:
        patch = only(acting, found.patch, taken.tables) | only(
            seen, self._log(turns, found), taken.tables
        )
        return taken._replace(
            tables=put(taken.tables, patch),
            tallies=taken.tallies
            + jnp.where(acting[:, None], found.tallies, 0).sum(0, dtype=jnp.int32),
            invalid=taken.invalid | jnp.any(seen & (found.outcome == Outcome.INVALID.value)),
        )

    def in_rounds(self, start: Taken) -> Taken:
        """A turn is taken once no earlier one that is still waiting shares a site with it."""
        turns, rows, waiting = self._everyone()

        def footprint(row: Any) -> jax.Array:
            agents = [
                Agent(self.context, start.tables, slot) for slot in row[0] if slot is not None
            ]
            sites = [agent._site[None] for agent in agents]
            if not is_blind(self.stage):
                sites += [agent._adjacent for agent in agents]
            elif not self.stage.pairwise:
                sites.append(row[2][None])
            return jnp.concatenate(sites)

        sites = jax.vmap(footprint)(rows)

        def one_round(loop: tuple[Taken, jax.Array]) -> tuple[Taken, jax.Array]:
            taken, waiting = loop
            ready, claims = self._earliest(taken.claims, sites, waiting)
            found = jax.vmap(self._turn, (0, 0, None))(turns, rows, taken.tables)
            return self._carry_out(
                taken._replace(claims=claims), turns, found, ready, ready
            ), waiting & ~ready

        return jax.lax.while_loop(lambda loop: anywhere(loop[1]), one_round, (start, waiting))[0]

    def _at_once(self, start: Taken) -> Taken:
        turns, rows, real = self._everyone()
        found = jax.vmap(self._turn, (0, 0, None))(turns, rows, start.tables)
        sites = jnp.stack([site for site, _ in found.patch["cells"]], 1)
        wins, claims = self._earliest(start.claims, sites, real)
        found = found._replace(
            outcome=jnp.where(
                wins | (found.outcome != Outcome.DONE.value), found.outcome, Outcome.LOST.value
            )
        )
        return self._carry_out(start._replace(claims=claims), turns, found, wins, real)
