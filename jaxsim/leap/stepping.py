"""Leaps and exact steps in one loop.

Deciding on a leap costs as much as a dozen exact steps. So a replicate for which one does not pay
takes a run of the direct method's own steps before it looks again. A block has a part for each
kind of step, which is skipped if no lane wants it.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.backend.hints import Stage, inline, one_cpu_kernel, stored_once
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.keys import Words
from jaxsim.leap.size import ChannelRates
from jaxsim.leap.step import leap, without_wrapping
from jaxsim.model.values import PyTree
from jaxsim.network.program import Numbers, Program
from jaxsim.ssa import blocks
from jaxsim.ssa.blocks import LoopShape, Stepping
from jaxsim.ssa.heaps import Added, PendingStore
from jaxsim.ssa.selection import Uniforms, cancellation_word
from jaxsim.ssa.state import AT_HORIZON, NOTHING, PAUSED, Batches, Entry, Leaping, ReplicateState
from jaxsim.ssa.step import step

_EXACT_BLOCKS = 2  # for each look at leaping
_ExactLoop = tuple[
    jax.Array, ReplicateState, PendingStore | None
]  # with the number of blocks so far


def _start(program: Program, state: ReplicateState) -> ReplicateState:
    """The state with no batches, unless it continues a run that leapt."""
    if state.leaping is not None:
        return state
    zero, time = jnp.zeros((), jnp.int32), jnp.zeros((), program.dtype)
    none = Batches(zero, state.clock, time, time, zero, state.clock)
    return state._replace(leaping=Leaping(zero, zero, (none,) * len(program.batched)))


def _is_exact(state: ReplicateState) -> jax.Array:
    assert state.leaping is not None
    return state.leaping.exact_steps > 0


def _paused_unless(wanted: jax.Array, state: ReplicateState) -> ReplicateState:
    """Lanes that only wait for their kind of step are woken first."""
    waiting = (state.action > AT_HORIZON) | (state.action == PAUSED)
    return state._replace(
        action=jnp.where(waiting, jnp.where(wanted, NOTHING, PAUSED), state.action)
    )


def _exact_step(
    program: Program,
    numbers: Numbers,
    horizon: Clock,
    state: ReplicateState,
    fronts: Sequence[Entry],
    uniforms: Uniforms,
    stage: Stage = inline,
) -> ReplicateState:
    action = jnp.where(_is_exact(state) | (state.action <= AT_HORIZON), state.action, PAUSED)
    after = step(program, numbers, horizon, state._replace(action=action), fronts, uniforms, stage)
    assert after.leaping is not None
    left = after.leaping.exact_steps - (after.action > AT_HORIZON)
    return without_wrapping(after)._replace(leaping=after.leaping._replace(exact_steps=left))


def _leap_step(
    rates: ChannelRates,
    keys: Words,
    horizon: Clock,
    state: ReplicateState,
    store: PendingStore | None,
) -> tuple[ReplicateState, Added | None]:
    fronts = store.fronts(state, rates.stage) if store else ()
    after = choose(_leaps(state), leap(rates, keys, horizon, state, fronts), state)
    return after, store.addition(state, after) if store else None


def _leaps(state: ReplicateState) -> jax.Array:
    return ~_is_exact(state) & (state.action > AT_HORIZON)


def _leap_block(
    program: Program,
    form: LoopShape,
    axes: PyTree,
    numbers: Numbers,
    keys: Words,
    horizon: Clock,
    state: ReplicateState,
    store: PendingStore | None,
) -> tuple[ReplicateState, PendingStore | None]:
    """Up to a block of leaps. As in `blocks.run_block`, a ring is written when they are done."""
    hinted = form.hinted and form.on_cpu
    rates = ChannelRates(program, axes, numbers, form.lanes, stored_once if hinted else inline)
    ring, heaps = (None, store) if program.heaps else (store, None)
    nothing = ring and ring.addition(state, state)
    additions = jax.tree.map(lambda x: jnp.broadcast_to(x, (form.block, *x.shape)), nothing)

    def turn(loop: PyTree) -> PyTree:
        count, state, heaps, additions = loop
        state, added = _leap_step(rates, keys, horizon, state, heaps or ring)
        if heaps is not None:
            state, heaps = heaps.settle(state, added, cancellation_word(keys, state.steps - 1))
        elif ring is not None:
            note = functools.partial(lax.dynamic_update_index_in_dim, index=count, axis=0)
            additions = jax.tree.map(note, additions, added)
        return count + 1, state, heaps, additions

    def run() -> PyTree:
        first = (jnp.int32(0), state, heaps, additions)
        return lax.while_loop(lambda x: (x[0] < form.block) & _leaps(x[1]).any(), turn, first)

    _, after, heaps, added = (
        one_cpu_kernel(run, updates=getattr(heaps, "cells", None)) if hinted else run()
    )
    return (after, heaps) if ring is None else blocks.stored(keys, after, ring, added)


def _block(
    program: Program,
    form: LoopShape,
    axes: PyTree,
    numbers: Numbers,
    keys: Words,
    horizon: Clock,
    state: ReplicateState,
    store: PendingStore | None,
) -> tuple[ReplicateState, PendingStore | None]:
    """A block of leaps, and then blocks of exact steps for the lanes that want them."""
    fixed = program, form, axes, numbers, keys, horizon

    def exact(loop: _ExactLoop) -> _ExactLoop:
        count, state, store = loop
        state, store = blocks.run_block(_exact_step, *fixed, state, store)
        return count + 1, _paused_unless(_is_exact(state), state), store

    def is_wanted(loop: _ExactLoop) -> jax.Array:
        count, state, _ = loop
        return (count < _EXACT_BLOCKS) & (state.action > AT_HORIZON).any()

    state, store = _leap_block(*fixed, state, store)
    first = (jnp.int32(0), _paused_unless(_is_exact(state), state), store)
    return lax.while_loop(is_wanted, exact, first)[1:]


def _turn(
    program: Program,
    numbers: Numbers,
    keys: Words,
    horizon: Clock,
    state: ReplicateState,
    store: PendingStore | None,
) -> tuple[ReplicateState, PendingStore | None]:
    def exact(state: ReplicateState) -> tuple[ReplicateState, Added | None]:
        if program.tree is not None:
            given = program, numbers, keys, horizon, state, store
            return blocks.step_and_store(_exact_step, *given)[0], None
        uniforms = blocks.uniforms_at(program, keys, state.steps)
        return blocks.step_lanes(
            _exact_step, program, None, numbers, horizon, state, store, uniforms
        )

    def leaping(state: ReplicateState) -> tuple[ReplicateState, Added | None]:
        rates = ChannelRates(program, blocks.all_shared(numbers), numbers, 1, inline)
        return _leap_step(rates, keys, horizon, state, store)

    state, added = lax.cond(_is_exact(state)[0], exact, leaping, state)
    return blocks.stored(keys, state, store, added)


LEAPING = Stepping(
    _block,
    _turn,
    _start,
    fewest_lanes=8,
    operations_per_reaction=400,
    most_hinted_under_jit=16,
    most_in_a_thread=63,
)
