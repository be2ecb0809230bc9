"""An accelerator's block: bursts of steps, each of which is meant to compile to one kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim.backend.control import hoisted
from jaxsim.ensemble.keys import Words
from jaxsim.ssa.ring import Addition, Ring
from jaxsim.ssa.selection import cancellation_word
from jaxsim.ssa.state import NOTHING, PAUSED, State, Stock

Lanes = tuple[State, Stock | None]
Step = Callable[[Lanes, Ring | None], tuple[Lanes, Addition | None]]


def run_bursts(
    take: Step, bursts: int, steps: int, keys: Words, lanes: Lanes, ring: Ring | None
) -> tuple[Lanes, Ring | None]:
    """The ring is read before each burst of so many steps, and written after it."""
    take = jax.jit(hoisted(take, lanes, ring and ring.read_ahead(lanes[0], steps)))

    table = lanes[1] and lanes[1].counts.shape

    def packed(state: State, stock: Stock | None) -> Lanes:
        """Between bursts a queue is stored up to its tail, so the loop carries no copy of that.

        A flat table leaves XLA no choice of layout. It would put the lanes far apart in memory.
        """
        queues = tuple(queue._replace(stored=None) for queue in state.queues)
        return state._replace(queues=queues), stock and stock._replace(counts=stock.counts.ravel())

    def unpacked(state: State, stock: Stock | None) -> Lanes:
        queues = tuple(queue._replace(stored=queue.tail) for queue in state.queues)
        stock = stock and stock._replace(counts=stock.counts.reshape(table))
        return state._replace(queues=queues), stock

    def burst(loop: tuple[Lanes, Ring | None], _: None) -> Any:
        lanes, ring = unpacked(*loop[0]), loop[1]
        ahead, added = ring and ring.read_ahead(lanes[0], steps), []
        for _step in range(steps):
            after, addition = take(lanes, ahead)
            lanes, ahead = after, ahead and ahead.follow(lanes[0], after[0])
            added.append(addition)
        state, stock = packed(*lanes)
        if ring is not None:
            state = state._replace(action=jnp.where(state.action == PAUSED, NOTHING, state.action))
        # Or XLA would cut its kernels elsewhere, and repeat arithmetic on both sides of the cut.
        state, stock, added = jax.lax.optimization_barrier((state, stock, added))
        if ring is not None:
            stacked = ring.sparing(jax.tree.map(lambda *parts: jnp.stack(parts), *added))
            state, ring = ring.settle(state, stacked, cancellation_word(keys, state.steps - 1))
        return (packed(state, stock), ring), None

    # Counting a turn is a launch too: every other one, where a burst is a single kernel.
    unroll = 2 if ring is None and steps > 1 else 1
    lanes, ring = jax.lax.scan(burst, (packed(*lanes), ring), length=bursts, unroll=unroll)[0]
    return unpacked(*lanes), ring
