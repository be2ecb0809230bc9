"""The loop of a lattice run as a GPU kernel, in which each replicate is a thread or a block.

A thread runs the CPU's serial loop, and so takes many steps in one launch. XLA's form takes one
step of all agents at once, in dozens of launches. Both give the same paths.

Fields are too much work for one thread, so a replicate that has any gets a block of threads. They
share the work over whole arrays. Their sums have another order than XLA's, and so other rounding.
"""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.kernels import FOR_A_THREAD
from jaxsim.backend.writer import Unrolling
from jaxsim.ensemble.chunks import Chunk
from jaxsim.ensemble.threads import ThreadJob
from jaxsim.lattice.loop import Carry, Replicates, Saved
from jaxsim.lattice.schedules import stays_until_its_turn
from jaxsim.lattice.step import takes_turns_at_once
from jaxsim.model.lattice.definition import LatticeProgram
from jaxsim.model.lattice.grid import site_count

# Estimates, from no timing on a card. A thread's turn waits about 2 us for memory, whatever the
# replicates. XLA's step costs about 200 us in launches, and then 1 ns an agent and replicate.
_FEWEST_REPLICATES, _FEW_AGENTS = 2048, 128
# XLA spreads a larger grid over the whole card, where a block has one of its processors.
_MOST_SITES_OF_A_BLOCK = 2**14
_TURNS_UNDER_JIT = 2**16


def needs_blocks(program: LatticeProgram) -> bool:
    """Fields and simultaneous turns are work over whole arrays."""
    return bool(program.fields) or takes_turns_at_once(program)


def kernel_should_win(program: LatticeProgram, replicates: int, capacity: int) -> bool:
    """It always does where XLA's form would take turns one at a time, with launches for each."""
    serial = any(each.continuous or not stays_until_its_turn(each) for each in program.phases)
    if program.fields:  # Whatever the replicates, or their number would change a rounding.
        return serial or site_count(program.grid) <= _MOST_SITES_OF_A_BLOCK
    if takes_turns_at_once(program):  # In a block, one thread shuffles and settles the claims.
        return serial
    return serial or replicates >= _FEWEST_REPLICATES or capacity <= _FEW_AGENTS


@dataclass(frozen=True)
class LatticeThreads(ThreadJob[Carry, jax.Array]):
    """A lattice's job on a GPU. A thread's state is that of a chunk of one row."""

    name = "lattice"

    alone: Replicates
    compiler: Compiler
    chunk_size: int

    def begin(self, chunk: Chunk) -> Carry:
        return jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (self.chunk_size, *leaf.shape)),
            self.alone.begin(chunk),
        )

    def finish(self, carry: Carry) -> Saved:
        return jax.tree.map(lambda leaf: leaf[:, 0], carry.saved)

    def advance(self, chunk: Chunk, keys: jax.Array, carry: Carry, steps: jax.Array) -> Carry:
        mine = dataclasses.replace(chunk, budget_per_block=1, key=keys)
        return self.alone.resume(mine, carry, steps)[0]

    def keys(self, chunk: Chunk, rows: jax.Array) -> jax.Array:
        return jnp.stack(chunk.keys(rows), -1)

    def steps_in(self, budget: jax.Array) -> jax.Array:
        return budget

    def steps_under_jit(self) -> int:
        return max(_TURNS_UNDER_JIT // self.alone.engine.form.capacity, 1)

    def unfinished(self, chunk: Chunk, carry: Carry) -> jax.Array:
        return carry.row == 0

    def share_done(self, chunk: Chunk, carry: Carry) -> jax.Array:
        return jnp.maximum(carry.steps, 0) / jnp.maximum(chunk.shared.legs[-1], 1)

    def status(self, carry: Carry) -> jax.Array:
        return carry.saved.ending.status[:, 0]


class LatticeBlocks(LatticeThreads):
    """The same job, in which a block of threads stands for each thread."""

    name = "lattice_blocks"

    @property
    def unrolling(self) -> Unrolling:  # type: ignore[override]
        """A neighbourhood is kept in registers. A grid is not, or its solver would be unrolled."""
        most = min(max(site_count(self.alone.engine.program.grid) - 1, 4), 32)
        return FOR_A_THREAD._replace(longest=most, most=most, in_blocks=True)

    def steps_under_jit(self) -> int:
        engine = self.alone.engine
        work = engine.form.capacity + site_count(engine.program.grid) * len(engine.program.fields)
        return max(_TURNS_UNDER_JIT // work, 1)
