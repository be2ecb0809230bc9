"""Blocks of steps over a tile of replicates, in the form that suits each kind of device."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.kernels import Stage, inline, one_cpu_kernel, stored_once
from jaxsim.ensemble.keys import Words, pack, unpack
from jaxsim.ssa.program import Numbers, Program
from jaxsim.ssa.ring import Addition, Ring
from jaxsim.ssa.selection import Uniforms, cancellation_word, random_words, uniforms_from
from jaxsim.ssa.state import State
from jaxsim.ssa.step import step


@dataclass(frozen=True)
class Form:
    """The shape of the loop, which changes its speed and never its result.

    `fused` is how many steps an accelerator runs in one kernel; it is 0 for the CPU's form.
    """

    lanes: int
    block: int
    fused: int = 0


def step_lanes(
    program: Program,
    axes: Any,
    numbers: Numbers,
    horizon: Clock,
    state: State,
    ring: Ring | None,
    uniforms: Uniforms,
    stage: Stage = inline,
) -> tuple[State, Addition | None]:
    """One step in every lane, and what it adds to the ring, which is only read here."""
    fronts = ring.fronts(state, stage) if ring else ()
    step_all = jax.vmap(functools.partial(step, program, stage=stage), (axes, 0, 0, 0, 0))
    after = step_all(numbers, horizon, state, fronts, uniforms)
    return after, ring.addition(state, after) if ring else None


def run_block(
    program: Program,
    form: Form,
    axes: Any,
    numbers: Numbers,
    keys: Words,
    horizon: Clock,
    state: State,
    ring: Ring | None,
) -> tuple[State, Ring | None]:
    """Take `form.block` steps in every lane. A lane that halts idles until the block ends."""
    stage = inline if form.fused else stored_once

    def take(state: State, draws: list[Words]) -> tuple[State, Addition | None]:
        uniforms = uniforms_from(draws, len(program.laws))
        return step_lanes(program, axes, numbers, horizon, state, ring, uniforms, stage)

    if form.fused:
        state, added = jax.lax.scan(
            lambda state, _: take(state, random_words(keys, state.steps, program.dtype)),
            state,
            length=form.block,
            unroll=form.fused,
        )
    else:
        counters = state.steps[None, :] + jnp.arange(form.block, dtype=jnp.int32)[:, None]
        draws = random_words((keys[0][None, :], keys[1][None, :]), counters, program.dtype)
        packed = [pack(words) for words in draws]
        state, added = one_cpu_kernel(
            lambda: jax.lax.scan(lambda state, row: take(state, [*map(unpack, row)]), state, packed)
        )
    if ring is None or added is None:
        return state, None
    return ring.settle(state, added, cancellation_word(keys, state.steps - 1))
