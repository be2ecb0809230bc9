"""The loop of a stochastic run as a kernel: each replicate is a GPU's thread or a CPU's lane."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.division import with_exact_division
from jaxsim.backend.kernels import FOR_A_THREAD
from jaxsim.backend.llvm import vector_lanes
from jaxsim.backend.writer import Unrolling
from jaxsim.ensemble.chunks import Chunk
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.keys import Words
from jaxsim.ensemble.threads import ThreadJob
from jaxsim.network.program import Program
from jaxsim.ssa.blocks import LoopShape, Stepping
from jaxsim.ssa.loop import Lanes, PerReplicate, Recorded, Shared, Tile, TileCarry, completed
from jaxsim.ssa.state import AT_HORIZON, NOTHING

_STEPS_OF_A_BLOCK = 64  # the unit of a budget
_STEPS_UNDER_JIT = 2**13
_MOST_FOR_TWO_VECTORS = 20  # reactions
# The rows of a table are loops, or they would not leave a step enough registers.
_FOR_A_TABLE = FOR_A_THREAD._replace(longest=8)


@dataclass(frozen=True)
class NetworkThreads(ThreadJob[TileCarry, Words]):
    """A network's job as a kernel. A thread's state is that of a tile with one lane."""

    name = "ssa"
    lane_axes = (1,)

    stepping: Stepping
    program: Program
    compiler: Compiler
    chunk_size: int
    slots: int = 0
    keeps_state: bool = False

    @property
    def unrolling(self) -> Unrolling:  # type: ignore[override]
        return _FOR_A_TABLE if self.program.tree else FOR_A_THREAD

    @property
    def tile(self) -> Tile:
        return Tile(self.stepping, self.program, LoopShape(lanes=1, block=1), 1, self.slots)

    def begin(self, chunk: Chunk) -> TileCarry:
        def one(own: PerReplicate) -> TileCarry:
            carry = self.tile.begin(chunk.alone(own))
            store = carry.store and carry.store.begin(own.pending, jnp.ones(1, bool))
            lanes = carry.lanes._replace(row=carry.lanes.output)
            return carry._replace(lanes=lanes, saved=carry.saved._replace(final=None), store=store)

        own, axes = chunk.take(self.rows())
        return with_exact_division(lambda: jax.vmap(one, (axes,), axis_size=self.chunk_size)(own))

    def finish(self, carry: TileCarry) -> Recorded:
        tile = dataclasses.replace(self.tile, keeps_state=self.keeps_state)
        saved = carry.saved._replace(final=jax.vmap(tile.final)(carry.lanes.state, carry.store))
        return completed(self.program, self.keeps_state, jax.tree.map(lambda x: x[:, 0], saved))

    def advance(self, chunk: Chunk, keys: Words, carry: TileCarry, steps: jax.Array) -> TileCarry:
        """One flat loop, so that the threads of a warp never wait for each other at an output."""
        tile, own = self.tile, chunk.per_replicate

        def record(lanes: Lanes, saved: Recorded, _: Clock) -> tuple[Lanes, Recorded, Clock]:
            saved = tile.record(saved, lanes, jnp.ones(1, bool))
            lanes = lanes._replace(output=tile.next_output(chunk, lanes))
            return lanes, saved, _horizon(chunk.shared, lanes)

        def turn(loop: tuple[TileCarry, Clock, jax.Array]) -> tuple[TileCarry, Clock, jax.Array]:
            (lanes, started, saved, store), horizon, steps = loop
            state = lanes.state._replace(action=jnp.full(1, NOTHING, jnp.int32))
            state, store = self.stepping.turn(
                self.program, own.numbers, keys, horizon, state, store
            )
            lanes, at_horizon = lanes._replace(state=state), state.action[0] == AT_HORIZON
            lanes, saved, horizon = lax.cond(
                at_horizon, record, lambda *same: same, lanes, saved, horizon
            )
            return TileCarry(lanes, started, saved, store), horizon, steps - 1

        carry, _, _ = lax.while_loop(
            lambda loop: ~tile.finished(chunk, loop[0].lanes)[0] & (loop[2] > 0),
            turn,
            (carry, _horizon(chunk.shared, carry.lanes), steps),
        )
        ending = tile.diagnose(*chunk.take(carry.lanes.row), carry.lanes)
        return carry._replace(saved=carry.saved._replace(ending=ending))

    def lanes(self) -> tuple[int, int]:
        """A short step, or a table's loops, have two vectors: a core has work while one waits."""
        program = self.program
        vector = vector_lanes() * 8 // np.dtype(program.dtype).itemsize
        # Every step reads all of a table's counts, which is quicker with the lanes side by side.
        staged = 2 * program.columns + 16 if program.tree else 0
        if self.chunk_size <= 2:  # Scalar code beats a vector that is mostly idle.
            return 1, staged
        longer = program.queues or program.timed or program.events or program.at_initiation
        short = not (longer or self.stepping.start) and len(program.laws) <= _MOST_FOR_TWO_VECTORS
        return vector * (2 if (short or program.tree) and self.chunk_size > vector else 1), staged

    def keys(self, chunk: Chunk, rows: jax.Array) -> Words:
        return chunk.keys(rows)

    def steps_in(self, budget: jax.Array) -> jax.Array:
        return jnp.minimum(budget, 2**24) * _STEPS_OF_A_BLOCK

    def steps_under_jit(self) -> int:
        return _STEPS_UNDER_JIT

    def unfinished(self, chunk: Chunk, carry: TileCarry) -> jax.Array:
        return ~self.tile.finished(chunk, carry.lanes)

    def share_done(self, chunk: Chunk, carry: TileCarry) -> jax.Array:
        return 1 - self.tile.share_left(chunk, carry.lanes)

    def status(self, carry: TileCarry) -> jax.Array:
        return carry.saved.ending.status[:, 0]


def _horizon(shared: Shared, lanes: Lanes) -> Clock:
    return jax.tree.map(lambda part: part.at[lanes.output].get(mode="clip"), shared.outputs)
