"""A network as a step function reads it: its structure apart from its numbers.

The `Program` is static, and so is compiled in. `Numbers` are traced. Networks that differ in
numbers alone have equal programs, and so share their compiled code.
"""

import collections
import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsim.ensemble.clock import Clock
from jaxsim.model.definition import ParsedEvent
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array
from jaxsim.results.names import STOPPED_AT

# Operators for the sum and the least of the laws of one timed form, whose number is their value.
SUM_OF_FORM, LEAST_OF_FORM = "sum of form", "least of form"
TOLERANCE = "leap tolerance"  # among the constants
Integers = Array | np.int32  # one for all replicates, or one for each
Change = tuple[tuple[int, int], ...]  # (index of a count, molecules gained)


@dataclass(frozen=True)
class CompiledReaction:
    """A reaction. `sign` is the propensity, or the only factor of it that could be negative."""

    propensity: Expression
    change: Change
    sign: Expression
    timed: bool  # whether the propensity reads the time
    cancels: int | None  # a queue
    burst: Expression | None = None
    repeated: Change = ()  # by each member of a burst after the first
    reads: tuple[str, ...] = ()  # for a leap: the species that a propensity function uses

    @property
    def has_fixed_sign(self) -> bool:
        """Whether `sign` is the name of a constant."""
        return self.sign.operator == "name"


@dataclass(frozen=True)
class Completion:
    """The second half of a delayed reaction. Those with equal delays share a queue."""

    law: int
    change: Change
    queue: int
    repeated: Change = ()


class Form(NamedTuple):
    """What some formulas of a table have in common, with names such as "amount 0" as leaves."""

    formula: Expression
    leaves: tuple[str, ...]


@dataclass(frozen=True)
class Tree:
    """The shape of a table. Its branches are the program's last laws."""

    species: tuple[str, ...]  # all of the model's
    named: tuple[int, ...]  # which of those are the program's
    branches: int
    fans: tuple[int, ...]
    parts: tuple[Form, ...] = ()  # that many laws share
    laws: tuple[Form, ...] = ()  # of those that are not products
    timed: tuple[Form, ...] = ()  # of those that read the time; each is a law before the branches
    delays: tuple[Form, ...] = ()  # of those that vary
    bursts: tuple[Form, ...] = ()
    cancels: bool = False
    needs_last_digit: bool = False  # of any count, in single precision
    # For leaps: every reaction, and the names of the constants that end the table's rates.
    written_out: "Program | None" = None
    leap_constants: tuple[str, ...] = ()

    def surplus(self, dtype: DTypeLike) -> float:
        """How many proposals a branch makes for each one that reaches a reaction."""
        if dtype != "float32":
            return 1.0
        return math.prod(1 + selection_margin(fan) for fan in self.fans)


def timed_name(form: int, leaf: str) -> str:
    """What the law of a timed form calls one of its leaves, which has a value for each member."""
    return f"timed {form} {leaf}"


def branch_name(index: int) -> str:
    """What a branch's law calls its sum. No name in a model can have a space."""
    return f"branch {index}"


@dataclass(frozen=True)
class Program:
    """The structure of a network, which is compiled in.

    A replicate counts each species, and then how many of each completion are pending.
    `needs_last_digit` lists the species whose last digit some formula depends on. With a `tree`,
    `species` has only those that a law or an event here reads or changes, and it is the table that
    starts, cancels and carries out the `completions`.
    """

    species: tuple[str, ...]
    variables: tuple[str, ...]
    parameters: tuple[str, ...]  # those that propensity functions may read
    laws: tuple[CompiledReaction, ...]
    completions: tuple[Completion, ...]
    events: tuple[ParsedEvent, ...]  # whose conditions read the time only through `reached` nodes
    deadlines: tuple[Expression, ...]
    needs_last_digit: tuple[int, ...]
    dtype: str
    tree: Tree | None = None
    delays: tuple[Expression | None, ...] = ()  # by queue; None for one that is in `Numbers`
    heaps: bool = False  # whether completions can come due out of the order of their initiations
    leaps: bool = False
    batched: tuple[int, ...] = ()  # the completions whose initiations can leap
    closures: Hashable = None  # differs if an outside variable that a function reads does

    @property
    def columns(self) -> int:
        """How many counts a replicate has in all."""
        return len((self.tree or self).species) + len(self.completions)

    @property
    def first_branch(self) -> int:
        return len(self.laws) - (self.tree.branches if self.tree else 0)

    @functools.cached_property
    def queues(self) -> tuple[tuple[int, ...], ...]:
        """The completions that each queue holds."""
        held = collections.defaultdict(list)
        for index, completion in enumerate(self.completions):
            held[completion.queue].append(index)
        return tuple(tuple(held[queue]) for queue in range(len(held)))

    @property
    def shares_queues(self) -> bool:
        return len(self.queues) < len(self.completions)

    @functools.cached_property
    def has_sizes(self) -> bool:
        """Whether a pending completion can stand for several."""
        return any(completion.repeated for completion in self.completions) or bool(self.batched)

    @property
    def entry_fields(self) -> int:
        """How many numbers a pending completion takes."""
        return 2 + self.shares_queues + self.has_sizes + bool(self.batched)

    @property
    def at_initiation(self) -> list[Expression]:
        """The formulas that are evaluated as a reaction fires."""
        return [*filter(None, (*self.delays, *(law.burst for law in self.laws)))]

    @property
    def can_fault(self) -> bool:
        """Whether a reaction can fail in a way that the counts would not show."""
        return bool(self.at_initiation or self.tree and (self.completions or self.tree.bursts))

    @property
    def stop(self) -> int | None:
        """The variable in which an event notes when it stopped the replicate."""
        return self.variables.index(STOPPED_AT) if STOPPED_AT in self.variables else None

    @property
    def cancels(self) -> bool:
        return self.tree.cancels if self.tree else any(x.cancels is not None for x in self.laws)

    @property
    def timed(self) -> bool:
        return any(law.timed for law in self.laws)


class Bursts(NamedTuple):
    """The bursts of a table. An action is a reaction or, numbered on from those, a completion."""

    gain: np.ndarray  # (changes, actions): from each member of a burst after the first
    largest_gain: np.ndarray  # (actions,)
    places: np.ndarray  # (2, actions): the form of its size or -1, and its place in that form
    indexes: tuple[np.ndarray, ...]  # by form, (its leaves, its members)


class Delays(NamedTuple):
    """The delayed reactions of a table."""

    starts: np.ndarray  # (actions,): a completion, or -1
    cancels: np.ndarray | None  # the same
    queue: np.ndarray  # (completions,)
    places: np.ndarray  # as in `Bursts`, for the delays that vary
    indexes: tuple[np.ndarray, ...]


class Effects(NamedTuple):
    """What each action of a table does."""

    changed: np.ndarray  # (changes, actions): a row of the counts
    gain: np.ndarray  # (changes, actions)
    bursts: Bursts | None
    delays: Delays | None


class Table(NamedTuple):
    """A network as indexes. Its amounts are rows: the counts, a 1, the variables and the laws."""

    hub: np.ndarray  # (terms, bundles): a row of the amounts
    less: np.ndarray  # (terms, bundles): what is taken from it
    member: np.ndarray  # (leaves,): a row of the amounts
    rate: np.ndarray  # (leaves,)
    channel: np.ndarray  # (leaves,)
    leaf: np.ndarray  # (channels,), or -1
    law: np.ndarray  # (channels,)
    unrolled: np.ndarray  # (laws,): its first channel, or -1 for a branch
    parts: tuple[np.ndarray, ...]  # by form, (its leaves, its members)
    laws: tuple[np.ndarray, ...]
    timed: tuple[np.ndarray, ...]
    timed_channels: tuple[np.ndarray, ...]  # by form, (its members,)
    needs_last_digit: np.ndarray  # (counts,)
    effects: Effects


class TableQueues(NamedTuple):
    """What a replicate of a table knows of its queues, besides the heaps that hold them."""

    pending: Array  # by completion
    lengths: Array  # by queue
    due: Clock  # by queue: when its first entry is, or never
    latest: Clock | None = None  # when the entry that the last step added is due, or never


class MostlyShared(NamedTuple):
    """A vector that replicates share, but for the few places at which each has its own value."""

    shared: Array
    places: Array
    own: Array

    def joined(self) -> jax.Array:
        values = jnp.broadcast_to(self.shared, (*self.own.shape[:-1], len(self.shared)))
        return values.at[..., self.places].set(self.own, unique_indices=True)


class Numbers(NamedTuple):
    """What one replicate reads and never changes. Times are counted from `t0`."""

    constants: dict[str, Array]
    lowest_rate: Array  # the least of 0 and the fixed signs, so that a step tests them all at once
    times: dict[str, Clock]
    delays: tuple[Clock, ...]  # by queue
    t0: Clock
    step_limit: Integers  # -1 where a traced argument is not valid, which fails the first step
    capacity: Integers  # the most that one reaction may have pending
    slots: Integers  # the most that one queue can hold
    table: Table | None = None
    rates: MostlyShared | None = None  # the table's, and its other constants
    table_counts: MostlyShared | None = None  # the table's counts at the start
    began: Clock | None = None  # the clock's first reading, if there is a run-in before `t0`
    table_delays: tuple[MostlyShared, ...] = ()  # in place of `delays`, as the parts of a clock
    table_queues: TableQueues | None = None  # at the start


def selection_margin(channels: int) -> float:
    """How far past 1 the range of a choice in single precision goes.

    A rounded total can fall short of the last channel. A draw beyond every channel is drawn
    again, which favours none of them.
    """
    return 2.0 ** (math.ceil(math.log2(max(channels, 1))) - 23)
