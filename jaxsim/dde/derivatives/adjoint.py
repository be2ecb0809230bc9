"""Reverse mode for one member: the discrete adjoint of its steps.

If step n takes the state x_n to x_{n+1} = F_n(x_n, p), the gradient of a loss L is

    a_n = dL/dx_n + (dF_n/dx_n)^T a_{n+1},    dL/dp = sum_n (dF_n/dp)^T a_{n+1},

at a cost that does not depend on how many parameters p there are (Griewank and Walther 2008,
Evaluating Derivatives, chapters 3 and 12). Here x holds the time and the stored past too, so the
gradient follows discontinuities that move.

The member is first solved again, and the last of its steps are kept on a tape. Earlier ones are
recomputed from checkpoints when their turn comes, so memory does not depend on how many there are.
That solve carries one derivative, in a fixed random direction, only so that error control sees it:
at an equilibrium the state alone would allow steps that are far too long for the gradient.

Each turn of the outer loop solves up to the steps that have been reversed, and reverses a tape of
them. A card's launch ends between turns, so there a turn may also break off a long solve.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend import jaxprs
from jaxsim.backend.control import choose
from jaxsim.backend.linear import pulled_back
from jaxsim.dde.derivatives.replay import Cotangents, TapedSteps
from jaxsim.dde.derivatives.tape import Tape, empty_tape, outline
from jaxsim.dde.equations.problem import Inputs, Task, with_constants
from jaxsim.dde.solver import loop, step
from jaxsim.dde.solver.discontinuities import Schedule
from jaxsim.dde.solver.loop import SolveEnding
from jaxsim.dde.solver.past import TERMS, Store, empty_store
from jaxsim.dde.solver.step import Position
from jaxsim.dde.solver.stiffness import TURNED_STIFF
from jaxsim.model.values import PyTree

# Memory is cleared before it is used, which must not take longer than a small solve does.
_TAPE_BYTES, _CHECKPOINT_BYTES = 2**19, 2**21
_LESS_ON_A_CARD = 16  # where tens of thousands of members run at once
_SHORTEST_TAPE, _LONGEST_TAPE, _MOST_CHECKPOINTS = 128, 4096, 32
_MOST_APART = 4  # numbers that a card's thread differentiates by, beyond which they are one array
_UNKNOWN = np.iinfo(np.int32).max


class _Checkpoint(NamedTuple):
    """All that is needed to go on with a solve."""

    position: Position
    store: Store


class _BrokenOff(NamedTuple):
    """A solve that the next turn takes up."""

    run: _Checkpoint
    until: jax.Array  # the step of its next checkpoint, or 0 if no solve was broken off


class _Reversal(NamedTuple):
    left: jax.Array  # steps that are still to be reversed
    checkpoints: _Checkpoint
    depth: jax.Array  # how many of them are in use
    cotangents: Cotangents
    ending: SolveEnding
    broken_off: _BrokenOff | None


class _Taping(NamedTuple):
    run: _Checkpoint  # where the solve has come to
    tape: Tape
    checkpoints: _Checkpoint
    depth: jax.Array
    until: jax.Array  # the step of the next checkpoint


def _allowed(task: Task, memory: int) -> int:
    return memory // _LESS_ON_A_CARD if task.compiler else memory


def tape_length(task: Task) -> int:
    """How many steps the tape holds."""
    problem = task.problem
    numbers = problem.states.size * (2 + TERMS * (1 + problem.reads_past)) + 2 * len(problem.lags)
    fitting = _allowed(task, _TAPE_BYTES) // ((numbers + 8) * problem.dtype.itemsize)
    return max(min(fitting, _LONGEST_TAPE), _SHORTEST_TAPE, task.capacity // 2)


def attempts_of_a_turn(task: Task) -> int:
    """After how many attempts a card's thread breaks off a solve."""
    return 2 * tape_length(task)


def count_checkpoints(task: Task, each_bytes: int) -> int:
    """How many checkpoints of this size a member keeps."""
    slots = min(_allowed(task, _CHECKPOINT_BYTES) // each_bytes, _MOST_CHECKPOINTS)
    return slots if task.problem.reads_past else max(slots, 8 if task.compiler else 4)


def gradient(
    task: Task, inputs_at: Callable[[jax.Array], Inputs], point: jax.Array, scales: jax.Array
) -> tuple[SolveEnding, jax.Array]:
    """The gradient at a `point`, of the loss whose cotangent is the inputs' `seed`.

    It is NaN if the loss reads an output that was not reached.
    """
    direction = scales * np.random.default_rng(0).standard_normal(len(point)).astype(point.dtype)
    task = dataclasses.replace(task, directions=(None,))

    def unused_derivative(point: jax.Array) -> tuple[tuple[()], tuple[SolveEnding, jax.Array]]:
        return (), _reverse(task, inputs_at, point)

    return jax.jvp(unused_derivative, (point,), (direction,), has_aux=True)[2]


def _reverse(
    task: Task, inputs_at: Callable[[jax.Array], Inputs], point: jax.Array
) -> tuple[SolveEnding, jax.Array]:
    problem, inputs = task.problem, with_constants(task.problem, inputs_at(point))
    position, schedule = loop.begin(
        task, inputs, empty_store(4, problem.states.size, problem.dtype)
    )
    steps, finish = _differentiable_start(task, inputs_at, lax.stop_gradient(point), schedule.end)

    def start() -> _Checkpoint:
        return _Checkpoint(position, empty_store(task.capacity, problem.states.size, problem.dtype))

    shapes = jax.eval_shape(start)
    # Twice over, with the derivative.
    size = 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    slots = count_checkpoints(task, size)

    def reverse_some(so_far: _Reversal) -> _Reversal:
        run = start()
        if slots:
            latest = jax.tree.map(lambda each: each[so_far.depth - 1], so_far.checkpoints)
            run = choose(so_far.depth > 0, latest, run)
        if (broken_off := so_far.broken_off) is not None:
            run = choose(broken_off.until > 0, broken_off.run, run)
        first = run.store.stored
        run, tape, checkpoints, depth, until = _run_on(task, inputs, schedule, run, so_far)
        (position, store), status = lax.stop_gradient(run), run.position.status
        # An attempt that failed has its place on the tape, but is no step.
        last = choose(status == 0, outline(position), tape.entry(store.stored).before)
        left = jnp.maximum(store.stored - (tape_length(task) - 1), first)
        goes_on = broken_off is not None and _unfinished(task, inputs, run, so_far.left)
        left = jnp.where((status == TURNED_STIFF) | goes_on, store.stored, left)
        reached = steps.outputs_before(last)
        cotangents = steps.back_to(left, tape, store, last, reached, so_far.cotangents)
        ending = SolveEnding(status, position.time, position.attempts, store.stored, reached)
        left = jnp.where(goes_on, so_far.left, left)
        useful = (np.arange(slots) < depth) & (checkpoints.store.stored < left)
        return _Reversal(
            jnp.where(status == TURNED_STIFF, 0, left),
            checkpoints,
            useful.sum(dtype=jnp.int32),
            cotangents,
            choose(so_far.left == _UNKNOWN, ending, so_far.ending),
            broken_off and _BrokenOff(run, jnp.where(goes_on, until, 0)),
        )

    none = jnp.int32(0)
    first = _Reversal(
        jnp.int32(_UNKNOWN),
        jax.tree.map(lambda leaf: jnp.zeros((slots, *leaf.shape), leaf.dtype), shapes),
        none,
        steps.no_cotangents(lax.stop_gradient(position)),
        SolveEnding(none, jnp.zeros((), problem.dtype), none, none, none),
        _BrokenOff(jax.tree.map(jnp.zeros_like, shapes), none) if task.compiler else None,
    )
    *_, cotangents, ending, _ = lax.while_loop(lambda so_far: so_far.left > 0, reverse_some, first)
    missed = (np.arange(len(inputs.outputs)) >= ending.recorded)[:, None] & (inputs.seed != 0)
    return ending, jnp.where(missed.any(), jnp.nan, finish(cotangents))


def _differentiable_start(
    task: Task, inputs_at: Callable[[jax.Array], Inputs], point: jax.Array, end: jax.Array
) -> tuple[TapedSteps, Callable[[Cotangents], jax.Array]]:
    """The steps as functions of the numbers that depend on the point, and the chain rule to it."""

    def prepare(point: jax.Array) -> PyTree:
        inputs = with_constants(task.problem, inputs_at(point))
        store = empty_store(4, task.problem.states.size, end.dtype)
        position, schedule = loop.begin(task, inputs, store)
        nothing: PyTree = None
        return position.state, inputs.outputs, (inputs._replace(outputs=nothing), schedule.lags)

    jaxpr, closed, shapes = jaxprs.trace(prepare, point)
    reached = jaxprs.downstream(jaxpr.eqns, jaxpr.invars)
    moving = [
        index
        for index, atom in enumerate(jaxpr.outvars[2:])
        if reached.intersection(jaxprs.variables([atom]))
        and jaxprs.array_type(atom).dtype.kind == "f"
    ]
    types = [jaxprs.array_type(jaxpr.outvars[2 + index]) for index in moving]
    # A thread keeps one array in memory, whereas single numbers would crowd its registers.
    joined = task.compiler is not None and len(moving) > _MOST_APART

    def evaluate(point: jax.Array) -> tuple[PyTree, list[jax.Array]]:
        state, outputs, *leaves = map(jnp.asarray, jax.core.eval_jaxpr(jaxpr, closed, point))
        numbers = [leaves[index] for index in moving]
        if joined:
            numbers = [jnp.concatenate([each.ravel() for each in numbers])]
        return (state, outputs, numbers), leaves

    (_, outputs, numbers), pullback, leaves = jax.vjp(evaluate, point, has_aux=True)

    def inputs_with(numbers: list[jax.Array]) -> tuple[Inputs, Schedule]:
        if joined:
            parts = zip(lax.split(numbers[0], [x.size for x in types]), types, strict=True)
            numbers = [part.reshape(x.shape).astype(x.dtype) for part, x in parts]
        merged = dict(enumerate(leaves)) | dict(zip(moving, numbers, strict=True))
        inputs, lags = jax.tree.unflatten(jax.tree.structure(shapes[2]), merged.values())
        inputs = inputs._replace(outputs=outputs)
        return inputs, Schedule(task, inputs, lags, end)

    def finish(found: Cotangents) -> jax.Array:
        return pulled_back(pullback, (found.state, found.outputs, found.numbers))[0]

    return TapedSteps(task, numbers, inputs_with), finish


def _unfinished(task: Task, inputs: Inputs, run: _Checkpoint, until: jax.Array) -> jax.Array:
    ended = loop.is_past_output(task, inputs, run.position, len(inputs.outputs) - 1)
    return (run.position.status == 0) & (run.store.stored < until) & ~ended


def _run_on(
    task: Task, inputs: Inputs, schedule: Schedule, run: _Checkpoint, so_far: _Reversal
) -> _Taping:
    """Solve up to the steps that have been reversed, with evenly spaced checkpoints on the way."""
    length, slots = tape_length(task), len(so_far.checkpoints.store.stored)
    attempted, broken_off = run.position.attempts, so_far.broken_off

    def goes_on(run: _Checkpoint, until: jax.Array) -> jax.Array:
        in_turn = not broken_off or run.position.attempts - attempted < attempts_of_a_turn(task)
        return _unfinished(task, inputs, run, until) & in_turn

    def advance(carry: tuple[_Checkpoint, Tape]) -> tuple[_Checkpoint, Tape]:
        (before, store), tape = carry
        store = store.with_latest(before.segment, before.breakpoint, task.writes_in_a_loop)
        after, taken = step.take(task, inputs, schedule, store, before)
        tape = tape.with_step(task, store, before, after, taken)
        sound = step.Decisions(*(each & (after.status == 0) for each in taken))
        return _Checkpoint(after, loop.counted(store, sound)), tape

    def to_next_checkpoint(carry: _Taping) -> _Taping:
        run, tape, checkpoints, depth, planned = carry
        taken, time = run.store.stored, lax.stop_gradient(run.position.time)
        guessed = taken * jnp.nan_to_num(jnp.minimum(schedule.end / time - 1, 2 * slots))
        ahead = jnp.where(so_far.left == _UNKNOWN, guessed.astype(jnp.int32), so_far.left - taken)
        until = taken + jnp.maximum(ahead // (slots - depth + 1), length - 1)
        until = jnp.where(depth < slots, jnp.minimum(until, so_far.left), so_far.left)
        until = jnp.where(taken < planned, planned, until)
        run, tape = lax.while_loop(lambda each: goes_on(each[0], until), advance, (run, tape))
        if slots:
            saves = _unfinished(task, inputs, run, so_far.left) & (run.store.stored == until)
            checkpoints = lax.cond(
                saves,
                lambda: jax.tree.map(
                    lambda kept, x: lax.dynamic_update_index_in_dim(kept, x, depth, 0),
                    checkpoints,
                    run,
                ),
                lambda: checkpoints,
            )
            depth += saves
        return _Taping(run, tape, checkpoints, depth, until)

    until = broken_off.until if broken_off else jnp.int32(0)
    first = _Taping(run, empty_tape(task, length, *run), so_far.checkpoints, so_far.depth, until)
    return lax.while_loop(lambda each: goes_on(each.run, so_far.left), to_next_checkpoint, first)
