"""Shares one replicate's code among the threads of a block, with the barriers that this takes.

Each statement is run in one of three ways:

| Statements | Who runs them |
|---|---|
| A loop whose turns are independent, as over the elements of an array | Each thread takes a share |
| A store, and a loop or a branch with nothing in it to share | The first thread, the *leader* |
| All else | Every thread, with the same values |

So all threads take the same way through the loops and branches that have a barrier in them. No two
write one element, and a sum is added up in a fixed order: results do not depend on timing.
"""

import collections
import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxsim.backend.statements import (
    Allocate,
    Assign,
    Block,
    Buffer,
    Control,
    Count,
    Load,
    Statement,
    Store,
    walk,
)


class Barrier(NamedTuple):
    """Wait for all of the block's threads, and see what they have written."""


class ByLeader(NamedTuple):
    """Statements that only the first thread runs."""

    body: Block


class InShares(NamedTuple):
    """A loop of which thread t, among n, takes the turns t, t + n, t + 2n and so on."""

    loop: Count


class Combine(NamedTuple):
    """Give each thread the total of all threads' values of a variable."""

    name: str
    dtype: np.dtype
    operation: str


Step = Statement | Barrier | ByLeader | InShares | Combine


class BlockCode(NamedTuple):
    """What each thread runs, and the memory on the chip through which the leader passes values."""

    body: list[Step]
    passed: list[Buffer]


def shared_out(body: Block) -> BlockCode:
    """The code with which a block of threads does what one thread does with this."""
    sharer = _Sharer()
    return BlockCode(sharer.block(body), list(sharer.passed.values()))


class _Use(enum.Enum):
    """Of memory. All of it counts as one array, since buffers share their places."""

    READ = enum.auto()  # by any thread
    LEADER = enum.auto()  # read or written, by the leader alone
    WRITE = enum.auto()  # and perhaps read, by any thread


def _is_shared(statement: Statement) -> bool:
    """A loop that has scratch space of its own is not, since threads would each need a copy."""
    return (
        isinstance(statement, Count)
        and statement.independent
        and not any(isinstance(each, Allocate) for each, _ in walk([statement]))
    )


def _use_by_all(statement: Statement) -> _Use | None:
    inside = [each for each, _ in walk([statement])]
    if any(isinstance(each, Store) for each in inside):
        return _Use.WRITE
    reads = any(isinstance(each, Load) and each.buffer.owner is not None for each in inside)
    return _Use.READ if reads else None


def _changed_by(statement: Statement) -> dict[str, np.dtype]:
    """The variables from outside a statement that it assigns."""
    assigned = [each for each, _ in walk([statement]) if isinstance(each, Assign)]
    own = {each.name for each in assigned if each.declares}
    return {each.name: each.dtype for each in assigned if each.name not in own}


@dataclass
class _Sharer:
    passed: dict[np.dtype, Buffer] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    last: _Use | None = None  # since the last barrier

    def block(self, block: Block) -> list[Any]:
        return [step for statement in block for step in self.steps(statement)]

    def before(self, use: _Use | None) -> Iterator[Barrier]:
        """Only reads may follow reads, and the leader itself, without a barrier."""
        if use is not None:
            if self.last is _Use.WRITE or self.last not in (None, use):
                yield Barrier()
            self.last = use

    def steps(self, statement: Statement) -> Iterator[Step]:
        if isinstance(statement, Count) and _is_shared(statement):
            yield from self.before(_use_by_all(statement))
            yield InShares(statement)
            for name, dtype in _changed_by(statement).items():
                assert statement.total is not None
                yield Combine(name, dtype, statement.total)
                self.last = None  # It has barriers of its own.
        elif isinstance(statement, Control) and any(_is_shared(x) for x, _ in walk([statement])):
            # Where paths meet, any use may have come before.
            blocks = []
            for block in statement.blocks:
                self.last = _Use.WRITE
                blocks.append(self.block(block))
            self.last = _Use.WRITE
            yield replace(statement, blocks=blocks)
        elif isinstance(statement, Control | Store):
            yield from self.by_leader(statement)
        else:
            yield from self.before(_use_by_all(statement))
            yield statement

    def by_leader(self, statement: Statement) -> Iterator[Step]:
        """The other threads are then told the new values of the variables."""
        body, told, taken = [statement], list[Step](), collections.Counter[np.dtype]()
        for name, dtype in _changed_by(statement).items():
            memory = self.passed.setdefault(dtype, Buffer(f"passed_{dtype}", dtype, 0, owner=0))
            place, copy = taken[dtype], f"p{next(self.numbers)}"
            taken[dtype], memory.size = place + 1, max(memory.size, place + 1)
            body.append(Store(memory, place, name))
            told += [Load(copy, memory, place), Assign(name, dtype, copy)]
        yield from self.before(_Use.LEADER)
        yield ByLeader(body)
        yield from self.before(_Use.READ if told else None)
        yield from told
