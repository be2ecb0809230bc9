"""Blocks of steps over many replicates at once.

A lane is one replicate's place in the vectors that `vmap` makes. On a CPU, the random bits of a
whole block are drawn in one pass, and its steps are compiled as one piece of machine code. Saving
outputs and storing delayed completions wait for the end of the block.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxsim.backend.hints import Stage, inline, one_cpu_kernel, stored_once
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.keys import Words, pack, unpack
from jaxsim.model.values import Array, PyTree
from jaxsim.network.program import Numbers, Program
from jaxsim.ssa import table
from jaxsim.ssa.delays import Addition, Ring
from jaxsim.ssa.selection import Uniforms, cancellation_word, random_words, uniforms_from
from jaxsim.ssa.state import Entry, State, TableCounts


class Step(Protocol):
    """One step of one replicate, such as the direct method's. The loop knows nothing else of it."""

    def __call__(
        self,
        program: Program,
        numbers: Numbers,
        horizon: Clock,
        state: State,
        fronts: Sequence[Entry],
        uniforms: Uniforms,
        stage: Stage = ...,
    ) -> State: ...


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


def step_lanes(
    step: Step,
    program: Program,
    axes: PyTree,
    numbers: Numbers,
    horizon: Clock,
    state: State,
    ring: Ring | None,
    uniforms: Uniforms,
    stage: Stage = inline,
) -> tuple[State, Addition | None]:
    """Take one step in every lane. Returns the states, and the completions to add to the ring."""
    fronts = ring.fronts(state, stage) if ring else ()
    step_all = jax.vmap(functools.partial(step, program, stage=stage), (axes, 0, 0, 0, 0))
    after = step_all(numbers, horizon, state, fronts, uniforms)
    return after, ring.addition(state, after) if ring else None


def step_and_store(
    step: Step,
    program: Program,
    numbers: Numbers,
    keys: Words,
    horizon: Clock,
    state: State,
    ring: Ring | None,
) -> tuple[State, Ring | None]:
    """One step of a thread, which can write to its ring at once."""
    uniforms = uniforms_from(random_words(keys, state.steps, program.dtype), len(program.laws))
    state, added = step_lanes(step, program, None, numbers, horizon, state, ring, uniforms)
    if ring is None or added is None:
        return state, ring
    return ring.settle(state, ring.sparing(added), cancellation_word(keys, state.steps - 1))


def _step_table(
    step: Step,
    program: Program,
    axes: PyTree,
    numbers: Numbers,
    rates: table.Rates,
    horizon: Clock,
    lanes: tuple[State, TableCounts],
    ring: Ring | None,
    uniforms: Sequence[Uniforms],
    stage: Stage,
) -> tuple[tuple[State, TableCounts], Addition | None]:
    """The same step, which here picks a branch of the table where it would pick a reaction."""
    (state, table_counts), rows = lanes, numbers.table
    assert rows is not None
    sums = table.add_up(program, rows, rates, table_counts, stage)
    limit = jnp.where(table_counts.signs < 0, -1, numbers.step_limit)
    axes = table.with_branches(axes, [0] * len(sums.levels[0]), 0)
    numbers = table.with_branches(numbers, sums.levels[0], limit)
    state, added = step_lanes(
        step, program, axes, numbers, horizon, state, ring, uniforms[0], stage
    )
    leaf = table.descend(program, rows, rates, sums, state.action, uniforms[1:], stage)
    return table.fire(program, rows, state, table_counts, leaf, stage), added


def run_block(
    step: Step,
    program: Program,
    form: LoopShape,
    axes: PyTree,
    numbers: Numbers,
    keys: Words,
    horizon: Clock,
    state: State,
    ring: Ring | None,
) -> tuple[State, Ring | None]:
    """Take `form.block` steps in every lane. A lane that halts idles until the block ends."""
    hinted = form.hinted and form.on_cpu
    stage = stored_once if hinted else inline
    choices = (len(program.laws), *(program.tree.fans if program.tree else ()))
    rates = numbers.table and numbers.rates and table.read_rates(numbers.table, numbers.rates)
    table_counts = state.table_counts and state.table_counts._replace(
        counts=state.table_counts.counts.T
    )

    def draw(keys: Words, steps: jax.Array) -> list[list[Words]]:
        return [random_words(keys, steps, program.dtype, level) for level in range(len(choices))]

    def take(
        lanes: PyTree, ring: Ring | None, draws: list[list[Words]]
    ) -> tuple[Any, Addition | None]:
        uniforms = [*map(uniforms_from, draws, choices)]
        if rates is not None:
            return _step_table(
                step, program, axes, numbers, rates, horizon, lanes, ring, uniforms, stage
            )
        state = lanes[0]
        after, added = step_lanes(
            step, program, axes, numbers, horizon, state, ring, uniforms[0], stage
        )
        return (after, None), added

    lanes = (state._replace(table_counts=None), table_counts)
    if form.on_cpu:
        counters = state.steps[None, :] + jnp.arange(form.block, dtype=jnp.int32)[:, None]
        draws = draw((keys[0][None, :], keys[1][None, :]), counters)
        packed = [[*map(pack, level)] for level in draws]
        (state, table_counts), added = (one_cpu_kernel if hinted else inline)(
            lambda: jax.lax.scan(
                lambda lanes, row: take(lanes, ring, jax.tree.map(unpack, row)), lanes, packed
            )
        )
    else:
        (state, table_counts), added = _scan_on_accelerator(
            lambda lanes: take(lanes, ring, draw(keys, lanes[0].steps)), lanes, form.block
        )
        added = ring.sparing(added) if ring and added else None
    if ring is not None and added is not None:
        state, ring = ring.settle(state, added, cancellation_word(keys, state.steps - 1))
    return state._replace(
        table_counts=table_counts and table_counts._replace(counts=table_counts.counts.T)
    ), ring


def _scan_on_accelerator(take: Callable[[Any], Any], lanes: PyTree, steps: int) -> Any:
    """A table is carried flat, or XLA would choose a layout that puts its lanes far apart."""
    shape = lanes[1] and lanes[1].counts.shape

    def reshaped(lanes: PyTree, shape: Any) -> Any:
        return lanes[0], lanes[1] and lanes[1]._replace(counts=lanes[1].counts.reshape(shape))

    def turn(flat: Array, _: None) -> Any:
        after, added = take(reshaped(flat, shape))
        return reshaped(after, -1), added

    flat, added = jax.lax.scan(turn, reshaped(lanes, -1), length=steps)
    return reshaped(flat, shape), added
