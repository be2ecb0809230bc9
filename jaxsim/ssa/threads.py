"""The loop of a stochastic run as a GPU kernel, in which each replicate is a thread."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.division import with_exact_division
from jaxsim.backend.kernels import as_threads
from jaxsim.ensemble.chunks import Chunk, Report
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.keys import Words
from jaxsim.network.program import Program
from jaxsim.ssa.blocks import LoopShape, Stepping
from jaxsim.ssa.loop import Carry, Lanes, PerReplicate, Saved, Shared, Tile, completed
from jaxsim.ssa.state import AT_HORIZON, NOTHING

_STEPS_OF_A_BLOCK = 64  # the unit of a budget
# Under a caller's `jit` nothing times a launch, and a display's driver ends one of a few seconds.
_STEPS_UNDER_JIT = 2**13


@dataclass(frozen=True)
class Threads:
    """The job that `ensemble.chunks` runs. A thread's state is that of a tile with one lane."""

    stepping: Stepping
    program: Program
    compiler: Compiler
    chunk_size: int
    slots: int = 0
    keeps_state: bool = False

    @property
    def tile(self) -> Tile:
        return Tile(self.stepping, self.program, LoopShape(lanes=1, block=1), 1, self.slots)

    def begin(self, chunk: Chunk) -> Carry:
        def one(own: PerReplicate) -> Carry:
            carry = self.tile.begin(_alone(chunk, own))
            store = carry.store and carry.store.begin(own.pending, jnp.ones(1, bool))
            lanes = carry.lanes._replace(row=carry.lanes.output)
            return carry._replace(lanes=lanes, saved=carry.saved._replace(final=None), store=store)

        own, axes = chunk.take(jnp.arange(self.chunk_size, dtype=jnp.int32))
        return with_exact_division(lambda: jax.vmap(one, (axes,), axis_size=self.chunk_size)(own))

    def resume(self, chunk: Chunk, carry: Carry, budget: jax.Array) -> tuple[Carry, Report]:
        """Run until the chunk is done or `budget` blocks are spent."""
        wanted = jnp.arange(self.chunk_size, dtype=jnp.int32)[:, None] < chunk.count

        def running(carry: Carry) -> jax.Array:
            return wanted & ~self.tile.finished(chunk, carry.lanes)

        launch = functools.partial(self.launch, chunk)
        if chunk.budget_per_block:
            carry = launch(carry, jnp.minimum(budget, 2**24) * _STEPS_OF_A_BLOCK)
        else:
            carry = lax.while_loop(
                lambda carry: running(carry).any(),
                lambda carry: launch(carry, jnp.int32(_STEPS_UNDER_JIT)),
                carry,
            )
        done = jnp.where(running(carry), 1 - self.tile.share_left(chunk, carry.lanes), wanted)
        return carry, Report(running(carry), done, carry.saved.ending.status[:, 0])

    def finish(self, carry: Carry) -> Saved:
        tile = dataclasses.replace(self.tile, keeps_state=self.keeps_state)
        saved = carry.saved._replace(final=jax.vmap(tile.final)(carry.lanes.state, carry.store))
        return completed(self.program, self.keeps_state, jax.tree.map(lambda x: x[:, 0], saved))

    def launch(self, chunk: Chunk, carry: Carry, steps: jax.Array) -> Carry:
        """Take up to so many steps in each thread."""
        rows = jnp.arange(self.chunk_size, dtype=jnp.int32)
        own, axes = chunk.take(rows)

        def thread(
            carry: Carry, own: PerReplicate, keys: Words, steps: jax.Array, shared: Shared
        ) -> tuple[Carry, None]:
            mine = _alone(dataclasses.replace(chunk, shared=shared), own)
            return self._thread(mine, keys, carry, steps), None

        kernel = as_threads(self.compiler, thread, (0, axes, 0, 0, None), self.chunk_size, "ssa")
        allowed = jnp.where(rows < chunk.count, steps, 0)
        return kernel(carry, own, chunk.keys(rows[:, None]), allowed, chunk.shared)[0]

    def _thread(self, chunk: Chunk, keys: Words, carry: Carry, steps: jax.Array) -> Carry:
        """One flat loop, so that the threads of a warp never wait for each other at an output."""
        tile, own = self.tile, chunk.per_replicate

        def record(lanes: Lanes, saved: Saved, _: Clock) -> tuple[Lanes, Saved, Clock]:
            saved = tile.record(saved, lanes, jnp.ones(1, bool))
            lanes = lanes._replace(output=tile.next_output(chunk, lanes))
            return lanes, saved, _horizon(chunk.shared, lanes)

        def turn(loop: tuple[Carry, Clock, jax.Array]) -> tuple[Carry, Clock, jax.Array]:
            (lanes, started, saved, store), horizon, steps = loop
            state = lanes.state._replace(action=jnp.full(1, NOTHING, jnp.int32))
            state, store = self.stepping.turn(
                self.program, own.numbers, keys, horizon, state, store
            )
            lanes, saved, horizon = _if(
                state.action[0] == AT_HORIZON, record, lanes._replace(state=state), saved, horizon
            )
            return Carry(lanes, started, saved, store), horizon, steps - 1

        carry, _, _ = lax.while_loop(
            lambda loop: ~tile.finished(chunk, loop[0].lanes)[0] & (loop[2] > 0),
            turn,
            (carry, _horizon(chunk.shared, carry.lanes), steps),
        )
        ending = tile.diagnose(*chunk.take(carry.lanes.row), carry.lanes)
        return carry._replace(saved=carry.saved._replace(ending=ending))


def _alone(chunk: Chunk, own: PerReplicate) -> Chunk:
    """The chunk of one replicate, whose inputs these are."""
    return dataclasses.replace(
        chunk, per_replicate=own, count=1, batched=(False,) * len(chunk.batched)
    )


def _horizon(shared: Shared, lanes: Lanes) -> Clock:
    return jax.tree.map(lambda part: part.at[lanes.output].get(mode="clip"), shared.outputs)


def _if(condition: jax.Array, change: Callable[..., Any], *values: Any) -> Any:
    return lax.cond(condition, change, lambda *same: same, *values)
