"""A job that launches a kernel until all replicates are done.

On a GPU each replicate is a thread, and all run at once. On a CPU each is a lane of the vectors. A
launch there fills the lanes with the first replicates that are unfinished, so few lanes are idle
however much the replicates differ in length.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.kernels import FOR_A_THREAD, as_threads
from jaxsim.backend.llvm import in_lanes
from jaxsim.backend.writer import Unrolling
from jaxsim.ensemble.chunks import Chunk, JobReport

Carry = TypeVar("Carry")
Keys = TypeVar("Keys")

_BUDGET_OF_A_LAUNCH = 16  # on a CPU, after which finished replicates give up their lanes


class ThreadJob(abc.ABC, Generic[Carry, Keys]):
    """The `resume` of a `Job` whose carry has a row for each thread.

    An engine adds `begin`, `finish` and the abstract methods, of which `advance` is its step.

    Attributes:
        name: Part of the kernel's name.
        lane_axes: The axes of length 1 in what `unfinished` and `share_done` give, after the rows.
    """

    name: ClassVar[str]
    lane_axes: ClassVar[tuple[int, ...]] = ()
    unrolling: ClassVar[Unrolling] = FOR_A_THREAD
    compiler: Compiler
    chunk_size: int

    @abc.abstractmethod
    def advance(self, chunk: Chunk, keys: Keys, carry: Carry, steps: jax.Array) -> Carry:
        """The code of one thread: up to so many steps of a chunk with one replicate."""

    @abc.abstractmethod
    def keys(self, chunk: Chunk, rows: jax.Array) -> Keys:
        """The keys of these rows, in the form that `advance` takes."""

    @abc.abstractmethod
    def steps_in(self, budget: jax.Array) -> jax.Array:
        """How many steps a thread may take for a budget."""

    @abc.abstractmethod
    def steps_under_jit(self) -> int:
        """The steps of a launch that nothing times. A display's driver ends one after seconds."""

    @abc.abstractmethod
    def unfinished(self, chunk: Chunk, carry: Carry) -> jax.Array:
        """Whether each thread has steps left to take."""

    @abc.abstractmethod
    def share_done(self, chunk: Chunk, carry: Carry) -> jax.Array:
        """How far each unfinished thread has got, from 0 to 1."""

    @abc.abstractmethod
    def status(self, carry: Carry) -> jax.Array:
        """The `Status` of each thread."""

    def lanes(self) -> tuple[int, int]:
        """How many replicates a CPU advances together, and their `Unrolling.staged`."""
        return 1, 0

    def rows(self) -> jax.Array:
        """The number of each thread."""
        return jnp.arange(self.chunk_size, dtype=jnp.int32)

    def resume(self, chunk: Chunk, carry: Carry, budget: jax.Array) -> tuple[Carry, JobReport]:
        """Launch once, for the budget; or in traced code, until the chunk is done."""
        wanted = jnp.expand_dims(self.rows(), self.lane_axes) < chunk.count

        def running(carry: Carry) -> jax.Array:
            return wanted & self.unfinished(chunk, carry)

        launch, on_lanes = self.launcher(chunk), self.compiler is Compiler.LLVM
        if chunk.budget_per_block and not on_lanes:
            carry = launch(carry, self.steps_in(budget))
        else:
            cost = _BUDGET_OF_A_LAUNCH * chunk.budget_per_block
            short = jnp.int32(_BUDGET_OF_A_LAUNCH)
            steps = self.steps_in(short) if on_lanes else jnp.int32(self.steps_under_jit())
            carry, _ = lax.while_loop(
                lambda loop: running(loop[0]).any() & (loop[1] > 0),
                lambda loop: (launch(loop[0], steps), loop[1] - cost),
                (carry, budget),
            )
        done = jnp.where(running(carry), self.share_done(chunk, carry), wanted)
        return carry, JobReport(running(carry), done, self.status(carry))

    def launcher(self, chunk: Chunk) -> Callable[[Carry, jax.Array], Carry]:
        """A function that takes up to so many steps in each thread, or in each lane."""
        rows = self.rows()
        (own, axes), keys = chunk.take(rows), self.keys(chunk, rows[:, None])

        def thread(
            carry: Carry, own: object, keys: Keys, steps: jax.Array, shared: object
        ) -> tuple[Carry, None]:
            mine = dataclasses.replace(chunk.alone(own), shared=shared)
            return self.advance(mine, keys, carry, steps), None

        def on_lanes(carry: Carry, steps: jax.Array) -> Carry:
            chosen = (rows < chunk.count) & self.unfinished(chunk, carry).ravel()
            kernel = in_lanes(thread, (0, axes, 0, None, None), chosen, *self.lanes(), self.name)
            return kernel(carry, own, keys, steps, chunk.shared)[0]

        def on_threads(carry: Carry, steps: jax.Array) -> Carry:
            mapped, size = (0, axes, 0, 0, None), self.chunk_size
            kernel = as_threads(self.compiler, thread, mapped, size, self.name, self.unrolling)
            allowed = jnp.where(rows < chunk.count, steps, 0)
            return kernel(carry, own, keys, allowed, chunk.shared)[0]

        return on_lanes if self.compiler is Compiler.LLVM else on_threads
