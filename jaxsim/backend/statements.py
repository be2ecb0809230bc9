"""The code of one replicate, in no language yet: statements on single numbers, and their memory.

`writer` makes it. `cuda` prints it for a card, and `lanes` for a vector of a CPU.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxsim.backend.operations import Element


@dataclass(eq=False)
class Buffer:
    """An array in memory: an argument or a result, a table of constants, or scratch space.

    Only statements directly in the loop at depth `owner` may write it, since any deeper loop
    would expect the same contents at each turn. It is None for what is only read.
    """

    name: str
    dtype: np.dtype
    size: int
    owner: int | None = None
    shared: bool = False  # by all replicates, which otherwise have one each
    table: np.ndarray | None = None
    is_scratch: bool = False
    version: int = 0


class Let(NamedTuple):
    """Name the result of an elementwise primitive, whose operands have the `given` types."""

    name: str
    dtype: np.dtype
    operation: str
    operands: Sequence[Element]
    given: Sequence[np.dtype]
    params: Mapping[str, Any]


class Load(NamedTuple):
    """Name an element of a buffer."""

    name: str
    buffer: Buffer
    place: Element


class Store(NamedTuple):
    """Write an element of a buffer, if that is `wanted`."""

    buffer: Buffer
    place: Element
    value: Element
    wanted: Element = np.True_


class Allocate(NamedTuple):
    """Scratch space, whose contents need not outlast the turn of the loop that this is in."""

    buffer: Buffer


class Assign(NamedTuple):
    """Give a variable its value."""

    name: str
    dtype: np.dtype
    value: Element
    declares: bool = False


@dataclass(eq=False)
class Count:
    """A loop whose counter, `name`, runs from 0 to below `length`.

    If it is `independent`, no turn touches an element that another writes. Nor does any change a
    variable from outside, except to add to a `total`, which starts from that operation's identity.
    """

    name: str
    length: int
    blocks: Sequence["Block"]  # one: the body
    independent: bool = False
    total: str | None = None


@dataclass(eq=False)
class While:
    """A loop that runs its first block and then, if the `condition` holds, its second."""

    condition: Element
    blocks: Sequence["Block"]


@dataclass(eq=False)
class Branch:
    """Run the block whose number is nearest to the `condition`."""

    condition: Element
    blocks: Sequence["Block"]


@dataclass(eq=False)
class Unrolled:
    """A part for `unrolling` to replace. Its one block is in the scope of those around it."""

    blocks: Sequence["Block"]


@dataclass(eq=False)
class Gap:
    """Room for statements that may turn out to be needed here. `pruned` closes it."""

    statements: "Block" = field(default_factory=list)


Control = Count | While | Branch | Unrolled
Statement = Let | Load | Store | Allocate | Assign | Control | Gap
Block = list[Statement]


class ThreadCode(NamedTuple):
    """A whole kernel. Its `buffers` are its arguments and then its results."""

    buffers: Sequence[Buffer]
    body: Block


def reads(statement: Statement) -> list[str | Buffer]:
    """The names and the buffers that a statement itself reads."""
    found: Sequence[object] = ()
    if isinstance(statement, Let):
        found = statement.operands
    elif isinstance(statement, Load):
        found = (statement.buffer, statement.place)
    elif isinstance(statement, Store):
        found = statement[1:]
    elif isinstance(statement, Assign):
        found = (statement.value,)
    elif isinstance(statement, While | Branch):
        found = (statement.condition,)
    return [each for each in found if isinstance(each, str | Buffer)]


def written(statement: Statement) -> str | Buffer | None:
    """The name or the buffer that a statement gives a value."""
    if isinstance(statement, Store | Allocate):
        return statement.buffer
    return getattr(statement, "name", None)


def walk(block: Block, around: tuple[Control, ...] = ()) -> Iterator[tuple[Statement, tuple]]:
    """Every statement in order, with the loops and branches around it."""
    for statement in block:
        if isinstance(statement, Gap):
            yield from walk(statement.statements, around)
            continue
        yield statement, around
        if isinstance(statement, Control):
            for inner in statement.blocks:
                yield from walk(inner, (*around, statement))


def pruned(code: ThreadCode) -> ThreadCode:
    """The code without its gaps, and without all that no result depends on."""
    writers = collections.defaultdict(list)
    for statement, around in walk(code.body):
        writers[written(statement)].append((*around, statement))
    waiting: list[str | Buffer] = list(code.buffers)
    needed = set[int]()
    while waiting:
        for statement in itertools.chain(*writers.pop(waiting.pop(), ())):
            if id(statement) not in needed:
                needed.add(id(statement))
                waiting += reads(statement)

    def kept(block: Block) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, Gap):
                yield from kept(statement.statements)
            elif id(statement) in needed and isinstance(statement, Control):
                yield replace(statement, blocks=[list(kept(each)) for each in statement.blocks])
            elif id(statement) in needed:
                yield statement

    return code._replace(body=list(kept(code.body)))


def tables_of(body: Block) -> list[Buffer]:
    """The tables of constants that it reads."""
    loaded = dict.fromkeys(each.buffer for each, _ in walk(body) if isinstance(each, Load))
    return [buffer for buffer in loaded if buffer.table is not None]


def lay_out(body: Block, room: Callable[[Buffer], int]) -> tuple[dict[Buffer, int], int]:
    """A start for each scratch buffer that needs `room`, and the room that all need together.

    Buffers that are never needed at once share their place, so that the whole stays in a cache.
    """
    spans, starts, end = _lifetimes(body), dict[Buffer, int](), 0
    alive: list[Buffer] = []
    for buffer in sorted(filter(room, spans), key=lambda each: spans[each][0]):
        alive = [each for each in alive if spans[each][1] >= spans[buffer][0]]
        start = 0
        for other in sorted(alive, key=starts.__getitem__):
            if start + room(buffer) <= starts[other]:
                break
            start = starts[other] + room(other)
        starts[buffer], end = start, max(end, start + room(buffer))
        alive.append(buffer)
    return starts, end


def _lifetimes(body: Block) -> dict[Buffer, tuple[int, int]]:
    """The first and the last statement, by number, during which each scratch buffer is needed."""
    listed, extents = list(walk(body)), dict[Control, tuple[int, int]]()
    for number, (_, around) in enumerate(listed):
        for control in around:
            extents[control] = (extents.get(control, (number,))[0], number)
    homes = {each.buffer: around for each, around in listed if isinstance(each, Allocate)}
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, (statement, around) in enumerate(listed):
        if isinstance(statement, Load | Store) and (buffer := statement.buffer).is_scratch:
            loops = (x for x in around if not isinstance(x, Branch) and x not in homes[buffer])
            first, last = next((extents[loop] for loop in loops), (number, number))
            old = spans.get(buffer, (first, last))
            spans[buffer] = (min(old[0], first), max(old[1], last))
    return spans
