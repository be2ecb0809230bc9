"""Blocks of steps over many replicates at once.

A lane is one replicate's place in the vectors that `vmap` makes. On a CPU, the random bits of a
whole block are drawn in one pass, and its steps are compiled as one piece of machine code. Saving
outputs, and storing the completions of fixed delays, wait for the end of the block.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxsim.backend.hints import Stage, inline, one_cpu_kernel, stored_once
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.draws import Keyed
from jaxsim.ensemble.keys import Words, pack, unpack
from jaxsim.model.values import PyTree
from jaxsim.network.program import Numbers, Program
from jaxsim.ssa.heaps import Added, PendingStore
from jaxsim.ssa.selection import Uniforms, cancellation_word, random_words, uniforms_from
from jaxsim.ssa.state import Entry, ReplicateState, TableCounts
from jaxsim.ssa.table_step import TableLanes, TableStep


class Step(Protocol):
    """One step of one replicate, such as the direct method's. The loop knows nothing else of it."""

    def __call__(
        self,
        program: Program,
        numbers: Numbers,
        horizon: Clock,
        state: ReplicateState,
        fronts: Sequence[Entry],
        uniforms: Uniforms,
        stage: Stage = ...,
    ) -> ReplicateState: ...


class Stepping(NamedTuple):
    """An algorithm as the loop sees it: many steps of a tile's lanes, or one of a GPU's thread.

    The loop knows nothing else of it. The defaults are those of the direct method.

    Attributes:
        block: Has the arguments of `run_block`, less the first.
        turn: Has those of `step_and_store`, less the first.
        start: Adds to a replicate's first state whatever else the algorithm remembers.
        fewest_lanes: On a CPU, however few the replicates.
        operations_per_reaction: Roughly how many it adds to those of an exact step.
        most_hinted_under_jit: The most reactions for which a block is one CPU kernel under a
            caller's `jit`.
        most_in_a_thread: The most reactions for which a GPU kernel is compiled.
    """

    block: Callable[..., tuple[ReplicateState, PendingStore | None]]
    turn: Callable[..., tuple[ReplicateState, PendingStore | None]]
    start: Callable[[Program, ReplicateState], ReplicateState] | None = None
    fewest_lanes: int = 1
    operations_per_reaction: int = 0
    most_hinted_under_jit: float = math.inf
    most_in_a_thread: float = math.inf


@functools.cache
def repeating(step: Step) -> Stepping:
    """The algorithm that takes this step again and again."""
    return Stepping(functools.partial(run_block, step), functools.partial(step_and_store, step))


@dataclass(frozen=True)
class LoopShape:
    """The shape of the loop, which changes its speed and never its result.

    `hinted` is whether a CPU's block is one kernel. `unchecked` is how many blocks run before the
    loop tests whether to go on, which on an accelerator is a trip to the host.
    """

    lanes: int
    block: int
    on_cpu: bool = True
    hinted: bool = True
    unchecked: int = 1


class _BlockCarry(NamedTuple):
    """What the steps of a block change. A ring is only read, so it is not among these."""

    state: ReplicateState
    table_counts: TableCounts | None  # with lanes on the last axis
    heaps: PendingStore | None


def step_lanes(
    step: Step,
    program: Program,
    axes: PyTree,
    numbers: Numbers,
    horizon: Clock,
    state: ReplicateState,
    store: PendingStore | None,
    uniforms: Uniforms,
    stage: Stage = inline,
) -> tuple[ReplicateState, Added | None]:
    """Take one step in every lane. Returns the states, and the completions to add to the store."""
    fronts = store.fronts(state, stage) if store else ()
    step_all = jax.vmap(functools.partial(step, program, stage=stage), (axes, 0, 0, 0, 0))
    after = step_all(numbers, horizon, state, fronts, uniforms)
    return after, store.addition(state, after) if store else None


def step_and_store(
    step: Step,
    program: Program,
    numbers: Numbers,
    keys: Words,
    horizon: Clock,
    state: ReplicateState,
    store: PendingStore | None,
) -> tuple[ReplicateState, PendingStore | None]:
    """One step of a thread, which can write to its store at once."""
    if program.tree is not None:
        form = LoopShape(lanes=1, block=1, on_cpu=False)
        return run_block(
            step, program, form, all_shared(numbers), numbers, keys, horizon, state, store
        )
    uniforms = uniforms_at(program, keys, state.steps)
    state, added = step_lanes(step, program, None, numbers, horizon, state, store, uniforms)
    return stored(keys, state, store, added)


def all_shared(numbers: Numbers) -> PyTree:
    """The axes for `vmap` of numbers that every lane shares."""
    return jax.tree.map(lambda _: None, numbers)


def uniforms_at(program: Program, keys: Words, steps: jax.Array, stage: Stage = inline) -> Uniforms:
    """The uniforms of each lane's step number `steps`."""
    words = random_words(keys, steps, program.dtype, stage=stage)
    return uniforms_from(words, len(program.laws))._replace(draws=Keyed(keys, steps))


def stored(
    keys: Words, state: ReplicateState, store: PendingStore | None, added: Added | None
) -> tuple[ReplicateState, PendingStore | None]:
    """Write the steps' additions to the store, and carry out any cancellation."""
    if store is None or added is None:
        return state, store
    return store.settle(state, store.sparing(added), cancellation_word(keys, state.steps - 1))


def run_block(
    step: Step,
    program: Program,
    form: LoopShape,
    axes: PyTree,
    numbers: Numbers,
    keys: Words,
    horizon: Clock,
    state: ReplicateState,
    store: PendingStore | None,
) -> tuple[ReplicateState, PendingStore | None]:
    """Take `form.block` steps in every lane. A lane that halts idles until the block ends."""
    hinted = form.hinted and form.on_cpu
    stage = stored_once if hinted else inline
    choices = (len(program.laws), *(program.tree.fans if program.tree else ()))
    tabled = program.tree and TableStep(step, program, axes, numbers, stage, form.on_cpu)

    def draw(keys: Words, steps: jax.Array) -> list[list[Words]]:
        return [random_words(keys, steps, program.dtype, level) for level in range(len(choices))]

    def take(carry: _BlockCarry, draws: list[list[Words]]) -> tuple[_BlockCarry, Added | None]:
        state, _, heaps = carry
        uniforms = [*map(uniforms_from, draws, choices)]
        uniforms[0] = uniforms[0]._replace(draws=Keyed(keys, state.steps))
        if tabled:
            word = cancellation_word(keys, state.steps)
            return _BlockCarry(*tabled(horizon, TableLanes._make(carry), uniforms, word)), None
        state, added = step_lanes(
            step, program, axes, numbers, horizon, state, heaps or store, uniforms[0], stage
        )
        if heaps is None or added is None:
            return _BlockCarry(state, None, None), added
        state, heaps = heaps.settle(state, added, cancellation_word(keys, state.steps - 1))
        return _BlockCarry(state, None, heaps), None

    heaps = store if program.heaps else None
    carry = _BlockCarry(state._replace(table_counts=None), _transposed(state.table_counts), heaps)
    if form.on_cpu:
        counters = state.steps[None, :] + jnp.arange(form.block, dtype=jnp.int32)[:, None]
        draws = draw((keys[0][None, :], keys[1][None, :]), counters)
        packed = [[*map(pack, level)] for level in draws]
        kernel = functools.partial(one_cpu_kernel, updates=getattr(store, "cells", None))
        (state, table_counts, heaps), added = (kernel if hinted else inline)(
            lambda: jax.lax.scan(
                lambda carry, row: take(carry, jax.tree.map(unpack, row)), carry, packed
            )
        )
    else:
        (state, table_counts, heaps), added = _scan_on_accelerator(
            lambda carry: take(carry, draw(keys, carry.state.steps)), carry, form.block
        )
        added = store.sparing(added) if store and added else None
    store = heaps or store
    if store is not None and added is not None:
        state, store = store.settle(state, added, cancellation_word(keys, state.steps - 1))
    return state._replace(table_counts=_transposed(table_counts)), store


def _transposed(table_counts: TableCounts | None) -> TableCounts | None:
    return jax.tree.map(jnp.transpose, table_counts)


def _scan_on_accelerator(
    take: Callable[[_BlockCarry], tuple[_BlockCarry, Added | None]], first: _BlockCarry, steps: int
) -> tuple[_BlockCarry, Added | None]:
    """A table is carried flat, or XLA would choose a layout that puts its lanes far apart."""

    def flattened(carry: _BlockCarry) -> _BlockCarry:
        return carry._replace(table_counts=jax.tree.map(jnp.ravel, carry.table_counts))

    def restored(flat: _BlockCarry) -> _BlockCarry:
        shaped = jax.tree.map(
            lambda x, y: x.reshape(y.shape), flat.table_counts, first.table_counts
        )
        return flat._replace(table_counts=shaped)

    def turn(flat: _BlockCarry, _: None) -> tuple[_BlockCarry, Added | None]:
        after, added = take(restored(flat))
        return flattened(after), added

    flat, added = jax.lax.scan(turn, flattened(first), length=steps)
    return restored(flat), added
