"""What is evaluated as a reaction fires: the size of its burst, and a delay that is not fixed.

Both read the state in which it fires, before any of its changes.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.hints import Stage
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.draws import Draws
from jaxsim.model.arguments import LARGEST_COUNT
from jaxsim.network.program import Numbers, Program
from jaxsim.results.status import Status
from jaxsim.ssa.events import WHOLE_IN_SINGLE
from jaxsim.ssa.state import Evaluator, ReplicateState


class Initiation(NamedTuple):
    delays: list[Clock]  # by queue
    size: jax.Array  # 1 unless the reaction has a burst
    fault: jax.Array | None


def initiate(
    program: Program,
    numbers: Numbers,
    state: ReplicateState,
    action: jax.Array,
    draws: Draws | None,
    stage: Stage,
) -> Initiation:
    """The delays and the burst size of the reaction `action`, drawn if they are random."""
    delays, size, fault = list(numbers.delays), jnp.int32(1), state.fault
    if fault is None:
        return Initiation(delays, size, None)
    read = Evaluator(program, numbers, state)

    for queue, formula in enumerate(program.delays):
        if formula is not None:
            laws = (program.completions[index].law for index in program.queues[queue])
            fires = functools.reduce(operator.or_, (action == law for law in laws))
            delay = stage(functools.partial(read.drawing(draws, fires, stage), formula))
            fault = jnp.where(fires & ~(delay >= 0), Status.BAD_DELAY.value, fault)
            delays[queue] = Clock(delay, jnp.zeros_like(delay))

    for index, law in enumerate(program.laws):
        if law.burst is not None:
            fires = action == index
            drawn = stage(functools.partial(read.drawing(draws, fires, stage), law.burst))
            whole, valid = whole_burst(drawn, _largest_gain(program, index))
            fault = jnp.where(fires & ~valid, Status.BAD_BURST.value, fault)
            size = jnp.where(fires & valid, whole, size)
    return Initiation(delays, size, fault)


def whole_burst(drawn: jax.Array, gain: jax.Array | int) -> tuple[jax.Array, jax.Array]:
    """A burst's size as an integer, and whether it is valid.

    Its last digit must be exact, and its products, `gain` for each member, must not wrap around.
    """
    whole, single = jnp.round(drawn), drawn.dtype == np.float32
    valid = jnp.abs(drawn - whole) <= (2.0**-22 if single else 1e-12) * jnp.minimum(whole, 2**19)
    valid &= whole < jnp.asarray(LARGEST_COUNT // 2 // gain, whole.dtype)
    return whole.astype(jnp.int32), valid & (whole < WHOLE_IN_SINGLE) if single else valid


def _largest_gain(program: Program, index: int) -> int:
    later = [pair for each in program.completions if each.law == index for pair in each.repeated]
    return max(abs(gain) for _, gain in (*program.laws[index].repeated, *later))
