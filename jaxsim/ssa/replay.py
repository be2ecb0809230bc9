"""One replicate of an ensemble run again by the ensemble's own loop, with every step logged."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.control import choose
from jaxsim.backend.devices import default_device
from jaxsim.backend.division import with_exact_division
from jaxsim.backend.hints import inline
from jaxsim.backend.kernels import on_host_if_asked
from jaxsim.ensemble import clock
from jaxsim.ensemble.chunks import Chunk, Report
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.driver import run_job
from jaxsim.ensemble.keys import replicate_key
from jaxsim.ensemble.status import Status
from jaxsim.model.errors import ModelError
from jaxsim.ssa import declared, queues
from jaxsim.ssa.checks import Ending
from jaxsim.ssa.inputs import whole_ensemble
from jaxsim.ssa.pending import first_slots, more_slots
from jaxsim.ssa.plan import Plan
from jaxsim.ssa.request import Request
from jaxsim.ssa.ring import cancelled_rank
from jaxsim.ssa.selection import Uniforms, cancellation_word, random_words, uniforms_from
from jaxsim.ssa.simulation import make_job, with_best_form
from jaxsim.ssa.state import AT_HORIZON, NOTHING, State
from jaxsim.ssa.threads import Threads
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
class _Replay:
    """A job of one replicate, whose result is all that it carries."""

    job: Tile | Threads
    capacity = 1

    def begin(self, chunk: Chunk) -> Carry:
        return self.job.begin(chunk)

    def resume(self, chunk: Chunk, carry: Carry, budget: jax.Array) -> tuple[Carry, Report]:
        return self.job.resume(chunk, carry, budget)

    def finish(self, carry: Carry) -> Carry:
        return carry if isinstance(self.job, Threads) else _as_row(carry)

    @property
    def tile(self) -> Tile:
        if isinstance(self.job, Threads):
            return self.job.tile
        form = dataclasses.replace(self.job.form, block=1, hinted=False)
        return dataclasses.replace(self.job, form=form)

    def _step(self, chunk: Chunk, carry: Carry) -> Carry:
        """With the ensemble's own arithmetic, since a last bit can change a path."""
        if isinstance(self.job, Threads):
            return _first_row(self.job.launch(chunk, _as_row(carry), jnp.int32(1)))
        keys = replicate_key(chunk.shared.key, chunk.first + carry.lanes.row)
        step = functools.partial(
            self.tile.advance, chunk, *chunk.take(carry.lanes.row), keys, carry
        )
        return step() if self.job.form.on_cpu else with_exact_division(step)

    def log(self, chunk: Chunk, carry: Carry) -> tuple[Carry, Log]:
        def one(carry: Carry, _: None) -> tuple[Carry, Log]:
            after = self._step(chunk, carry)
            return after, self.row(chunk, carry.lanes.state, after)

        return jax.lax.scan(one, carry, length=_ROWS_AT_ONCE)

    def row(self, chunk: Chunk, before: State, after: Carry) -> Log:
        program, state = self.job.program, after.lanes.state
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
    with on_host_if_asked():
        run = functools.partial(_replay, plan, request, replicate, last)
        return with_best_form(run, plan.program)


def _replay(
    plan: Plan, request: Request, replicate: int, last: int | None, compiler: Compiler | None
) -> tuple[Log, Ending]:
    slots: int | None = first_slots(plan.program, request)
    while slots is not None:
        chunk = _only(whole_ensemble(plan, request, slots), replicate)
        job, end = _run(plan, slots, compiler, chunk)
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
    carry = _restarted(_run(plan, job.job.slots, compiler, early)[1])
    parts = [_row(job, chunk, carry.lanes.state, carry)]
    while not job.tile.finished(chunk, carry.lanes):
        carry, log = _log(job, chunk, carry)
        moved = np.asarray(log.state.action) > AT_HORIZON
        parts.append(jax.tree.map(lambda leaf, rows=moved: np.asarray(leaf)[rows], log))
    parts.append(_row(job, chunk, end.lanes.state, _restarted(end)))
    return jax.tree.map(lambda *columns: np.concatenate(columns), *parts), ending


def _only(everything: Chunk, replicate: int) -> Chunk:
    own = everything.map_rows(lambda leaf: leaf[replicate : replicate + 1])
    return dataclasses.replace(everything, own=own, first=np.int32(replicate), count=np.int32(1))


def _run(plan: Plan, slots: int, compiler: Compiler | None, chunk: Chunk) -> tuple[_Replay, Carry]:
    def make(on_cpu: bool, capacity: int) -> _Replay:
        return _Replay(make_job(plan.program, slots, compiler, on_cpu, capacity))

    carry = run_job(make, chunk, row_bytes=1, fatal=(), progress=None)
    return make(default_device().platform == "cpu", 1), _first_row(carry)


def _as_row(carry: Carry) -> Carry:
    return jax.tree.map(lambda leaf: leaf[None], carry)


def _first_row(carry: Carry) -> Carry:
    return jax.tree.map(lambda leaf: leaf[0], carry)


def _restarted(carry: Carry) -> Carry:
    state = carry.lanes.state._replace(action=jnp.full(1, NOTHING, jnp.int32))
    return carry._replace(lanes=carry.lanes._replace(row=jnp.zeros(1, jnp.int32), state=state))
