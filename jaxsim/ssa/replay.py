"""One replicate of an ensemble run again by the ensemble's own tile, with every step logged."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.control import choose
from jaxsim.backend.hints import inline
from jaxsim.ensemble import clock
from jaxsim.ensemble.chunks import Chunk
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.driver import run_job
from jaxsim.ensemble.keys import replicate_key
from jaxsim.ensemble.status import Status
from jaxsim.model.errors import ModelError
from jaxsim.ssa import declared, queues
from jaxsim.ssa.blocks import Form
from jaxsim.ssa.checks import Ending
from jaxsim.ssa.forms import make_tile
from jaxsim.ssa.inputs import whole_ensemble
from jaxsim.ssa.pending import first_slots, more_slots
from jaxsim.ssa.plan import Plan
from jaxsim.ssa.request import Request
from jaxsim.ssa.ring import cancelled_rank
from jaxsim.ssa.selection import Uniforms, cancellation_word, random_words, uniforms_from
from jaxsim.ssa.state import AT_HORIZON, NOTHING, State
from jaxsim.ssa.tile import Carry, Tile

MOST_ROWS, _MOST_CELLS = 1_000_000, 100_000_000
_ROWS_AT_ONCE = 4096


class Log(NamedTuple):
    """A row for each step: what it chose from, and the state that it left."""

    state: State
    action: jax.Array  # this and the next two are in the model's order
    counts: jax.Array
    propensities: jax.Array
    uniforms: Uniforms
    u_cancel: jax.Array
    due: Clock
    next_completion: Clock


@dataclass(frozen=True)
class _Replay(Tile):
    def finish(self, carry: Carry) -> Any:
        return jax.tree.map(lambda leaf: leaf[None], carry)

    def log(self, chunk: Chunk, carry: Carry) -> tuple[Carry, Log]:
        own, axes = chunk.take(carry.lanes.row)
        keys = replicate_key(chunk.shared.key, chunk.first + carry.lanes.row)

        def one(carry: Carry, _: None) -> tuple[Carry, Log]:
            after = self._advance(chunk, own, axes, keys, carry)
            return after, self.row(chunk, carry.lanes.state, after)

        return jax.lax.scan(one, carry, length=_ROWS_AT_ONCE)

    def row(self, chunk: Chunk, before: State, after: Carry) -> Log:
        program, state = self.program, after.lanes.state
        own, axes = chunk.take(after.lanes.row)
        keys = replicate_key(chunk.shared.key, chunk.first + after.lanes.row)
        read = jax.vmap(functools.partial(declared.propensities, program), (axes.numbers, 0))
        taken = jax.vmap(functools.partial(declared.action, program), (axes.numbers, 0, 0))
        draws = random_words(keys, before.steps, program.dtype)
        due = upcoming = clock.never(state.clock)
        u_cancel = jnp.full(1, jnp.nan, program.dtype)
        if after.ring is not None:
            upcoming = queues.next_completion(program, after.ring.fronts(state, inline)).moment
        for old, new in zip(before.queues, state.queues, strict=True):
            due = choose(new.tail != old.tail, new.latest.due, due)
        for index, law in enumerate(program.laws):
            if law.cancels is not None:
                length = before.queues[law.cancels].tail - before.queues[law.cancels].head
                rank = cancelled_rank(cancellation_word(keys, before.steps), length)
                chosen = (rank.astype(program.dtype) + 0.5) / length.astype(program.dtype)
                u_cancel = jnp.where(state.action == index, chosen, u_cancel)
        uniforms = uniforms_from(draws, len(program.laws))
        if program.tree is not None:
            # A table chooses with several uniforms, so no one of them names the reaction.
            uniforms = uniforms._replace(coarse=uniforms.coarse * jnp.nan)
        return Log(
            state._replace(stock=None),
            taken(own.numbers, state, state.action),
            declared.counts(program, state) if program.columns else jnp.zeros((1, 0), jnp.int32),
            read(own.numbers, before._replace(clock=state.clock)),
            uniforms,
            u_cancel,
            due,
            upcoming,
        )


_log, _row = jax.jit(_Replay.log, static_argnums=0), jax.jit(_Replay.row, static_argnums=0)


def replay(plan: Plan, request: Request, replicate: int, last: int | None) -> tuple[Log, Ending]:
    """The steps, after a row for the state before them and before one for the state at the end."""
    slots: int | None = first_slots(plan.program, request)
    while slots is not None:
        chunk = _only(whole_ensemble(plan, request, slots), replicate)
        tile, end = _run(plan, slots, chunk)
        ending = jax.tree.map(lambda column: np.asarray(column)[0], end.saved.ending)
        slots = more_slots(request, slots) if ending.status == Status.BUFFER_FULL else None
    steps = end.lanes.state.steps.item()
    skipped = 0 if last is None else max(steps - last, 0)
    columns = plan.program.columns + len(request.definition.channels)
    most = min(MOST_ROWS, _MOST_CELLS // max(columns, 1))
    if steps - skipped > most:
        raise ModelError(
            f"this path has {steps:,} steps, and its trace holds at most {most:,}; "
            "pass last= to see its end, or end the times earlier"
        )
    # The limit on steps stops the fast loop just where the log is to begin.
    numbers = chunk.own.numbers._replace(step_limit=np.int32(skipped - 1))
    early = dataclasses.replace(chunk, own=chunk.own._replace(numbers=numbers))
    carry = _restarted(_run(plan, tile.slots, early)[1])
    tile = dataclasses.replace(tile, form=Form(lanes=1, block=1, fused=1))
    parts = [_row(tile, chunk, carry.lanes.state, carry)]
    while not tile._finished(chunk, carry.lanes):
        carry, log = _log(tile, chunk, carry)
        moved = np.asarray(log.state.action) > AT_HORIZON
        parts.append(jax.tree.map(lambda leaf, rows=moved: np.asarray(leaf)[rows], log))
    parts.append(_row(tile, chunk, end.lanes.state, _restarted(end)))
    return jax.tree.map(lambda *columns: np.concatenate(columns), *parts), ending


def _only(everything: Chunk, replicate: int) -> Chunk:
    own = everything.map_rows(lambda leaf: leaf[replicate : replicate + 1])
    return dataclasses.replace(everything, own=own, first=np.int32(replicate), count=np.int32(1))


def _run(plan: Plan, slots: int, chunk: Chunk) -> tuple[_Replay, Carry]:
    def make(on_cpu: bool, capacity: int) -> _Replay:
        return _Replay(**vars(make_tile(plan.program, slots, on_cpu, capacity)))

    carry = run_job(make, chunk, row_bytes=1, fatal=(), progress=None)
    return make(True, 1), jax.tree.map(lambda leaf: leaf[0], carry)


def _restarted(carry: Carry) -> Carry:
    state = carry.lanes.state._replace(action=jnp.full(1, NOTHING, jnp.int32))
    return carry._replace(lanes=carry.lanes._replace(row=jnp.zeros(1, jnp.int32), state=state))
