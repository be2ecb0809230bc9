"""`trace` for a network: one replicate run again by the ensemble's loop, with each step logged."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.control import choose
from jaxsim.backend.devices import arithmetic, default_device
from jaxsim.backend.division import with_exact_division
from jaxsim.backend.hints import inline
from jaxsim.backend.kernels import on_host_if_asked
from jaxsim.ensemble import clock
from jaxsim.ensemble.chunks import Chunk, JobReport, Workload
from jaxsim.ensemble.clock import Clock, to_float
from jaxsim.ensemble.driver import run_job, with_growing_buffer
from jaxsim.model.arguments import positive_count
from jaxsim.model.definition import Definition
from jaxsim.model.errors import Argument, Message, ModelError
from jaxsim.model.values import Array
from jaxsim.network.planning import Plan
from jaxsim.network.program import Numbers, Program
from jaxsim.network.request import Request
from jaxsim.results.status import Status
from jaxsim.ssa import delays, table
from jaxsim.ssa.blocks import repeating
from jaxsim.ssa.continuing import plan_of
from jaxsim.ssa.delays import cancelled_rank
from jaxsim.ssa.failures import Ending, describe_fault, event_label
from jaxsim.ssa.heaps import Heaps
from jaxsim.ssa.inputs import first_slots, most_slots, whole_ensemble
from jaxsim.ssa.loop import Tile, TileCarry
from jaxsim.ssa.selection import Uniforms, cancellation_word, random_words, uniforms_from
from jaxsim.ssa.simulation import make_job, with_kernel_if_possible
from jaxsim.ssa.state import AT_HORIZON, EVENTS, NOTHING, ReplicateState
from jaxsim.ssa.step import step
from jaxsim.ssa.table_queues import cancelled_by, first_due
from jaxsim.ssa.threads import NetworkThreads

if TYPE_CHECKING:
    import pandas

MOST_ROWS, _MOST_CELLS = 1_000_000, 100_000_000
_ROWS_AT_ONCE = 4096


class Log(NamedTuple):
    """A row for each step: what it chose from, and the state that it left."""

    state: ReplicateState
    action: jax.Array  # this and the next two are in the model's order
    counts: jax.Array
    propensities: jax.Array
    uniforms: Uniforms
    u_cancel: jax.Array
    due: Clock
    next_completion: Clock


@dataclass(frozen=True)
class _TracedJob:
    """A job of one replicate, whose result is all that it carries."""

    job: Tile | NetworkThreads
    chunk_size = 1

    def begin(self, chunk: Chunk) -> TileCarry:
        return self.job.begin(chunk)

    def resume(
        self, chunk: Chunk, carry: TileCarry, budget: jax.Array
    ) -> tuple[TileCarry, JobReport]:
        return self.job.resume(chunk, carry, budget)

    def finish(self, carry: TileCarry) -> TileCarry:
        return carry if isinstance(self.job, NetworkThreads) else _as_row(carry)

    @property
    def tile(self) -> Tile:
        if isinstance(self.job, NetworkThreads):
            return self.job.tile
        form = dataclasses.replace(self.job.form, block=1, hinted=False)
        return dataclasses.replace(self.job, form=form)

    def _step(self, chunk: Chunk, carry: TileCarry) -> TileCarry:
        """With the ensemble's own arithmetic, since a last bit can change a path."""
        if isinstance(self.job, NetworkThreads):
            return _first_row(self.job.launcher(chunk)(_as_row(carry), jnp.int32(1)))
        keys = chunk.keys(carry.lanes.row)
        advance = functools.partial(
            self.tile.advance, chunk, *chunk.take(carry.lanes.row), keys, carry
        )
        return advance() if self.job.form.on_cpu else with_exact_division(advance)

    def log(self, chunk: Chunk, carry: TileCarry) -> tuple[TileCarry, Log]:
        def one(carry: TileCarry, _: None) -> tuple[TileCarry, Log]:
            after = self._step(chunk, carry)
            return after, self.row(chunk, carry, after)

        return jax.lax.scan(one, carry, length=_ROWS_AT_ONCE)

    def row(self, chunk: Chunk, earlier: TileCarry, after: TileCarry) -> Log:
        program, before, state = self.job.program, earlier.lanes.state, after.lanes.state
        own, axes = chunk.take(after.lanes.row)
        keys = chunk.keys(after.lanes.row)
        read = jax.vmap(functools.partial(table.declared_propensities, program), (axes.numbers, 0))
        action = table.declared_action(state, state.action)
        draws = random_words(keys, before.steps, program.dtype)
        due = upcoming = clock.never(state.clock)
        u_cancel = jnp.full(1, jnp.nan, program.dtype)
        if state.table_counts and (queues := state.table_counts.queues) and queues.latest:
            assert isinstance(after.store, Heaps)
            queues = jax.tree.map(jnp.transpose, queues)
            due, upcoming = queues.latest, first_due(program, queues, after.store, inline).due
        elif after.store is not None:
            upcoming = delays.next_completion(program, after.store.fronts(state, inline)).time
        for old, new in zip(before.queues, state.queues, strict=True):
            due = choose(new.tail != old.tail, new.latest.due, due)
        for cancels, queue, length in _cancellations(program, own.numbers, before, action):
            rank = cancelled_rank(cancellation_word(keys, before.steps), length)
            if program.heaps and earlier.store is not None:
                rank = _rank_in_time(earlier.store.contents().due, queue, rank, length)
            chosen = (rank.astype(program.dtype) + 0.5) / length.astype(program.dtype)
            u_cancel = jnp.where(cancels, chosen, u_cancel)
        uniforms = uniforms_from(draws, len(program.laws))
        if program.tree is not None:
            # A table chooses with several uniforms, so no one of them names the reaction.
            uniforms = uniforms._replace(coarse=uniforms.coarse * jnp.nan)
        return Log(
            state._replace(table_counts=None),
            action,
            table.declared_counts(program, state)
            if program.columns
            else jnp.zeros((1, 0), jnp.int32),
            read(own.numbers, before._replace(clock=state.clock)),
            uniforms,
            u_cancel,
            due,
            upcoming,
        )


def _cancellations(
    program: Program, numbers: Numbers, before: ReplicateState, action: jax.Array
) -> Iterator[tuple[jax.Array, jax.Array | int, jax.Array]]:
    """For each way in which a step can cancel: whether it did, the queue, and its length."""
    if program.cancels and numbers.table and numbers.table.effects.delays and before.table_counts:
        queues = jax.tree.map(jnp.transpose, before.table_counts.queues)
        which, queue, length = cancelled_by(numbers.table.effects.delays, queues, action)
        yield which >= 0, queue[0], length
    for index, law in enumerate(program.laws):
        if law.cancels is not None:
            waiting = before.queues[law.cancels]
            yield action == index, law.cancels, waiting.tail - waiting.head


def _rank_in_time(
    due: Clock, queue: jax.Array | int, place: jax.Array, length: jax.Array
) -> jax.Array:
    """How many entries of a heap are due before the one in this place."""
    due = Clock(*(part[0, queue] for part in due))
    sooner = clock.between(due, Clock(*(part[place[0]] for part in due))) > 0
    return (sooner & (np.arange(len(sooner)) < length[0])).sum(keepdims=True)


_log, _logged_row = (
    jax.jit(_TracedJob.log, static_argnums=0),
    jax.jit(_TracedJob.row, static_argnums=0),
)


def replay(plan: Plan, request: Request, last: int | None) -> tuple[Log, Ending]:
    """The steps, after a row for the state before them and before one for the state at the end."""
    with on_host_if_asked():
        return with_kernel_if_possible(
            functools.partial(_replay, plan, request, last), repeating(step), plan.program
        )


def _replay(
    plan: Plan, request: Request, last: int | None, compiler: Compiler | None
) -> tuple[Log, Ending]:
    def attempt(
        slots: int, _: Sequence[Status]
    ) -> tuple[tuple[Chunk, _TracedJob, TileCarry], jax.Array]:
        chunk = whole_ensemble(plan, request, slots)
        job, end = _run(plan, slots, compiler, chunk)
        return (chunk, job, end), end.saved.ending.status

    slots = first_slots(plan.program, request)
    (chunk, job, end), _ = with_growing_buffer(attempt, slots, most_slots(request, slots), False)
    ending = jax.tree.map(lambda column: np.asarray(column)[0], end.saved.ending)
    steps, resumed = end.lanes.state.steps.item(), chunk.per_replicate.resumed
    first = 0 if resumed is None else resumed.steps.item()
    skipped = first if last is None else max(steps - last, first)
    columns = plan.program.columns + len(request.definition.channels)
    most = min(MOST_ROWS, _MOST_CELLS // max(columns, 1))
    if steps - skipped > most:
        raise ModelError(
            f"this path has {steps - first:,} steps, and its trace holds at most {most:,}; pass ",
            Argument("last="),
            " to see its end, or end the times earlier",
        )
    # The limit on steps stops the fast loop just where the log is to begin.
    numbers = chunk.per_replicate.numbers._replace(
        step_limit=np.full_like(chunk.per_replicate.numbers.step_limit, skipped - 1)
    )
    early = dataclasses.replace(chunk, per_replicate=chunk.per_replicate._replace(numbers=numbers))
    carry = _restarted(_run(plan, job.job.slots, compiler, early)[1])
    parts = [_logged_row(job, chunk, carry, carry)]
    while not job.tile.finished(chunk, carry.lanes):
        carry, log = _log(job, chunk, carry)
        moved = np.asarray(log.state.action) > AT_HORIZON
        parts.append(jax.tree.map(lambda leaf, rows=moved: np.asarray(leaf)[rows], log))
    parts.append(_logged_row(job, chunk, end, _restarted(end)))
    log = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
    return log._replace(state=log.state._replace(steps=log.state.steps - first)), ending


def _run(
    plan: Plan, slots: int, compiler: Compiler | None, chunk: Chunk
) -> tuple[_TracedJob, TileCarry]:
    structure = (plan.program, slots, compiler)
    carry = run_job(Workload(_make_replay, structure, row_bytes=1), chunk)
    return _make_replay(*structure, default_device().platform == "cpu", 1), _first_row(carry)


def _make_replay(
    program: Program, slots: int, compiler: Compiler | None, on_cpu: bool, chunk_size: int
) -> _TracedJob:
    return _TracedJob(
        make_job(repeating(step), program, slots, compiler, False, on_cpu, chunk_size)
    )


def _as_row(carry: TileCarry) -> TileCarry:
    return jax.tree.map(lambda leaf: leaf[None], carry)


def _first_row(carry: TileCarry) -> TileCarry:
    return jax.tree.map(lambda leaf: leaf[0], carry)


def _restarted(carry: TileCarry) -> TileCarry:
    state = carry.lanes.state._replace(action=jnp.full(1, NOTHING, jnp.int32))
    return carry._replace(lanes=carry.lanes._replace(row=jnp.zeros(1, jnp.int32), state=state))


def trace_network(request: Request, last: int | None) -> "pandas.DataFrame":
    """The table of the steps of a request's only replicate, or of the `last` so many."""
    import pandas

    last = None if last is None else positive_count(last, "last")
    plan = plan_of(request)
    with arithmetic(plan.program.dtype):
        log, ending = replay(plan, request, last)
    table = pandas.DataFrame(_columns(request, plan.program, log))
    # The first row is the start only if no step was left out.
    table = table.iloc[int(log.state.steps[0] > 0) : len(table) - (not ending.status)]
    table = table.reset_index(drop=True)
    failure = (
        Message(f"replicate {request.first} failed ", describe_fault(request, ending))
        if ending.status
        else None
    )
    table.attrs["failure"] = failure
    return table


def _columns(request: Request, program: Program, log: Log) -> dict[str, Array]:
    definition, state = request.definition, log.state
    reactions = reaction_names(definition)
    delayed = [
        name for name, each in zip(reactions, definition.channels, strict=True) if each.delay
    ]
    actions, which = np.unique(log.action, return_inverse=True)
    kinds = np.array([kind_of(definition, action) for action in actions], object)[which]
    kinds[0], kinds[-1] = "start", "failure"
    subjects = np.array([*reactions, *delayed, ""], object)[np.maximum(log.action, -1)]
    if state.event_state is not None:
        variables, boluses = (
            dict(zip(definition.variables, state.variables, strict=True)),
            request.doses,
        )
        given = np.transpose(boluses.counts_in(variables)) if boluses else ()
        for row in np.flatnonzero(state.action == EVENTS):
            places = boluses.given_between(given[row - 1], given[row]) if boluses else []
            doses = [f"dose {place}" for place in places]
            # One of the model's events may share the doses' step.
            last = int(state.event_state.last_event[row])
            names = list(doses)
            if not doses or last < len(definition.triggers):
                names.append(event_label(definition, last))
            subjects[row] = ", ".join(names)
            if kinds[row] == "event" and doses:
                kinds[row] = "dose"

    def time(reading: Clock) -> np.ndarray:
        times = request.t0 + to_float(reading)
        return np.where(np.isfinite(times), times, np.nan)

    def drawn(*parts: jax.Array) -> np.ndarray:
        total = sum(np.asarray(part, np.float64) for part in parts)
        return np.where((kinds == "start") | (kinds == "failure"), np.nan, total)

    columns: dict[str, Array] = {
        "step": state.steps,
        "time": time(state.clock),
        "kind": kinds,
        "reaction": subjects,
        "u_time": drawn(log.uniforms.time),
        "u_select": drawn(log.uniforms.coarse, log.uniforms.fine),
    }
    if program.cancels:
        columns["u_cancel"] = drawn(log.u_cancel)
    columns |= {
        f"propensity.{name}": a for name, a in zip(reactions, log.propensities.T, strict=True)
    }
    queue: dict[str, Array] = {}
    if program.completions:
        pending = zip(delayed, log.counts.T[len(definition.species) :], strict=True)
        queue = {f"pending.{name}": count for name, count in pending}
        queue |= {"due": time(log.due), "next_completion": time(log.next_completion)}
    values = dict(zip(definition.species, log.counts.T, strict=False))
    values |= dict(zip(request.declared.variables, state.variables, strict=False))
    for name, column in values.items():
        title = name
        while title in columns or title in queue or title != name and title in values:
            title += "_"
        columns[title] = column
    return columns | queue


def reaction_names(definition: Definition) -> list[str]:
    """Each reaction's name. Unnamed ones with one equation are told apart by their position."""
    labels = [channel.label for channel in definition.channels]
    uses = collections.Counter(labels)
    return [
        label if uses[label] == 1 else f"{label} #{index}" for index, label in enumerate(labels)
    ]


def kind_of(definition: Definition, action: int) -> str:
    """The word for what a step did, as a trace and a `Stepper` give it."""
    if action < 0:
        return "event" if action == EVENTS else "none"
    if action >= len(definition.channels):
        return "completion"
    return "reaction" if definition.channels[action].delay is None else "initiation"
