"""Writes the statements of one replicate's code, and holds the arrays that they work on.

A small array is unrolled into single values, which the compiler keeps in registers. A large one is
a rule for finding an element, so that a chain of operations becomes one loop. It is given memory
when it is reduced into, carried by a loop, updated or read often. An update is made in place, and
the older array is copied only if it turns out to be read afterwards.
"""

import contextlib
import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxsim.backend import operations
from jaxsim.backend.operations import Element, Untranslatable, is_constant, text
from jaxsim.backend.statements import Allocate, Assign, Block, Buffer, Count, Gap, Let, Load, Store

Index = tuple[Element, ...]
Shape = tuple[int, ...]
INT, BOOL = np.dtype(np.int32), np.dtype(np.bool_)


class Unrolling(NamedTuple):
    """How much is written out one element at a time, which suits registers but compiles slowly."""

    longest: int  # elements of an array along an axis
    most: int  # and in all
    choices: int  # of a register, by an index that is not constant
    values: int  # in the whole kernel, beyond which it is refused
    straight: int = 12_000  # values, of a part that asks to be `hints.unrolled`
    staged: float = 0  # elements of a replicate's own argument, that is copied to scratch space
    in_blocks: bool = False  # whether a block of threads shares the loops over a replicate's arrays


@dataclass(eq=False)
class Array:
    """An array in a replicate's code. `find` gives an element, and writes what that takes."""

    shape: Shape
    dtype: np.dtype
    find: Callable[[Index], Element]
    source: tuple[Buffer, int] | None = None  # the buffer, at that version, that is all of it
    registers: np.ndarray | None = None  # of elements
    cost: int = 0  # the operations that `find` writes anew for each reader

    @property
    def memory(self) -> Buffer | None:
        """The buffer that holds it, unless that has since been overwritten."""
        return self.source[0] if self.source and self.source[0].version == self.source[1] else None


class Writer:
    """The statements of a replicate's code so far, with the values and memory that they declare."""

    def __init__(self, unrolling: Unrolling) -> None:
        self.unrolling = unrolling
        self.statements: Block = []  # of the innermost open block
        self.memories: list[Buffer] = []
        self.depth = 0  # of loops
        self.bounds: dict[str, tuple[int, int]] = {}  # of those whole numbers whose range is known
        self._tables: dict[Hashable, Buffer] = {}
        self._known: ChainMap[Hashable, Element] = ChainMap()
        self._numbers, self._versions = itertools.count(1), itertools.count(1)
        self._overwriting: Hashable = None  # the element that `fill` is about to replace

    def is_small(self, shape: Shape) -> bool:
        """Whether an array of this shape is unrolled into single values."""
        longest, most, *_ = self.unrolling
        return math.prod(shape) <= most and max(shape, default=0) <= longest or 0 in shape

    def _name(self, letter: str) -> str:
        if (number := next(self._numbers)) > self.unrolling.values:
            raise Untranslatable("it is too large for one thread")
        return f"{letter}{number}"

    @contextlib.contextmanager
    def into(self, block: Block) -> Iterator[None]:
        """Write to a block, at the end of which its values go out of scope."""
        outer, self.statements, self._known = self.statements, block, self._known.new_child()
        yield
        self.statements, self._known = outer, self._known.parents

    @contextlib.contextmanager
    def counting(
        self, length: int, independent: bool = False, total: str | None = None
    ) -> Iterator[str]:
        loop = Count(self._name("i"), length, [[]], independent, total)
        self.statements.append(loop)
        self.bounds[loop.name] = (0, length - 1)
        with self.into(loop.blocks[0]):
            yield loop.name

    def variable(self, dtype: np.dtype, first: Element) -> str:
        self.statements.append(Assign(name := self._name("x"), dtype, first, declares=True))
        return name

    def assign(
        self, dtypes: Sequence[np.dtype], names: Sequence[str], new: Sequence[Element]
    ) -> None:
        """All at once: a new value may be the old value of another."""
        old, pairs = set(names), zip(dtypes, new, strict=True)
        new = [self.apply("copy", dtype, x) if text(x) in old else x for dtype, x in pairs]
        self.statements += map(Assign, names, dtypes, new)

    def apply(
        self,
        name: str,
        dtype: np.dtype,
        *operands: Element,
        given: Sequence[np.dtype] | None = None,
        params: Mapping[str, object] | None = None,
    ) -> Element:
        """An elementwise primitive, or a value in scope that is the same.

        By default its operands have the result's type.
        """
        known = operations.folded(name, dtype, list(operands))
        if known is not None:
            return known
        own = {k: x for k, x in (params or {}).items() if k in operations.PARAMS}
        key = (name, dtype, *map(text, operands), *own.values())
        if (found := self._known.get(key)) is None:
            self._known[key] = found = self._name("v")
            types = given or [dtype] * len(operands)
            self.statements.append(Let(found, dtype, name, operands, types, own))
        return found

    def where(self, dtype: np.dtype, condition: Element, yes: Element, no: Element) -> Element:
        return self.apply("select_n", dtype, condition, no, yes, given=[BOOL, dtype, dtype])

    def compare(self, name: str, left: Element, right: Element, dtype: np.dtype = INT) -> Element:
        return self.apply(name, BOOL, left, right, given=[dtype, dtype])

    def all(self, conditions: Sequence[Element]) -> Element:
        if any(is_constant(each) and not each for each in conditions):
            return np.False_
        unknown = [each for each in conditions if not is_constant(each)]
        return functools.reduce(functools.partial(self.apply, "and", BOOL), unknown or [np.True_])

    def linear(self, *terms: tuple[Element, int]) -> Element:
        """An index: the sum of each element times its factor."""
        fixed = sum(int(x) * int(factor) for x, factor in terms if is_constant(x))
        moving = [(x, int(factor)) for x, factor in terms if factor and not is_constant(x)]
        if not moving:
            return fixed
        names, factors = zip(*moving, strict=True)
        if factors == (1,) and not fixed:
            return names[0]
        found = self.apply("linear", INT, *names, params={"factors": (*factors, fixed)})
        if all(name in self.bounds for name in names):
            ends = np.sort([np.multiply(self.bounds[x], factor) for x, factor in moving]).sum(0)
            self.bounds[found] = (fixed + ends[0], fixed + ends[1])
        return found

    def ravel(self, index: Index, shape: Shape) -> Element:
        if self.unrolling.in_blocks and (number := self._known.get((shape, *map(text, index)))):
            return number  # that it was unravelled from
        strides = [math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for axis in range(len(shape))]
        return self.linear(*zip(index, strides, strict=True))

    def unravel(self, number: Element, shape: Shape) -> Index:
        if is_constant(number):
            return tuple(map(int, np.unravel_index(number, shape)))
        if math.prod(shape) == max(shape, default=1):
            return tuple(number if size > 1 else 0 for size in shape)
        index = tuple(
            self.apply("digit", INT, number, math.prod(shape[axis + 1 :]), size) if size > 1 else 0
            for axis, size in enumerate(shape)
        )
        if self.unrolling.in_blocks:
            self._known[shape, *map(text, index)] = number
            self.bounds |= {text(i): (0, n - 1) for i, n in zip(index, shape, strict=True) if n > 1}
        return index

    def each(self, shape: Shape, independent: bool = True) -> Iterator[Index]:
        """Every index. The longest axes are loops, inside which the rest go one by one.

        For a block it is one loop, which threads share if the work at each index is `independent`.
        """
        if self.is_small(shape):
            yield from np.ndindex(*shape)
            return
        if self.unrolling.in_blocks:
            with self.counting(math.prod(shape), independent) as counter:
                yield self.unravel(counter, shape)
            return
        longest = self.unrolling.longest
        axis = next((i for i, size in enumerate(shape) if size > longest), int(np.argmax(shape)))
        with self.counting(shape[axis]) as counter:
            for rest in self.each(shape[:axis] + shape[axis + 1 :]):
                yield *rest[:axis], counter, *rest[axis:]

    def array(self, shape: Shape, dtype: np.dtype, find: Callable[[Index], Element]) -> Array:
        """The array whose elements `find` gives: at once if it is small, or else on demand."""
        if self.is_small(shape):
            elements = np.empty(shape, object)
            for index in itertools.product(*map(range, shape)):
                elements[index] = find(index)
            return self.from_registers(elements, dtype)

        def remembered(index: Index) -> Element:
            key = (found, tuple(map(text, index)))
            if key not in self._known:
                self._known[key] = find(index)
            return self._known[key]

        return (found := Array(shape, dtype, remembered))

    def from_registers(self, elements: np.ndarray, dtype: np.dtype) -> Array:
        """`elements` has objects, or is an ordinary array of constants."""
        if not elements.shape:
            only = elements[()]
            return Array((), dtype, lambda _: only, registers=elements)
        gap, stored = self._gap(), list[Buffer]()

        def find(index: Index) -> Element:
            if str not in map(type, index):
                return elements[index]
            choices = elements[tuple(int(i) if is_constant(i) else slice(None) for i in index)]
            if choices.size <= self.unrolling.choices or _all_the_same(choices):
                number = self.ravel(tuple(i for i in index if not is_constant(i)), choices.shape)
                few = list(choices.flat[: self.unrolling.choices])
                return self.apply("select_n", dtype, number, *few, given=[INT, *[dtype] * len(few)])
            if not stored:
                stored.append(self._stored(elements, dtype, gap))
            found = self.load(stored[0], self.ravel(index, elements.shape))
            if stored[0].table is not None and dtype.kind in "iu":
                self.bounds[found] = (int(choices.min()), int(choices.max()))
            return found

        return Array(elements.shape, dtype, find, registers=elements)

    def _gap(self) -> Gap:
        self.statements.append(gap := Gap())
        return gap

    def _stored(self, elements: np.ndarray, dtype: np.dtype, gap: Gap) -> Buffer:
        """A table of constants, or else scratch space that is filled in the `gap`."""
        if elements.dtype != object or all(map(is_constant, elements.flat)):
            values = elements.astype(dtype).ravel()
            table = Buffer(f"table{len(self._tables)}", dtype, values.size, None, True, values)
            if np.isfinite(values).all():
                return self._tables.setdefault((dtype, values.tobytes()), table)
        with self.into(gap.statements):
            memory = self.allocate(elements.shape, dtype)
            self.statements += [Store(memory, *each) for each in enumerate(elements.flat)]
        return memory

    def allocate(self, shape: Shape, dtype: np.dtype) -> Buffer:
        if math.prod(shape) > np.iinfo(INT).max:
            raise Untranslatable("it has an array that is too large for a 32-bit index")
        memory = Buffer(self._name("m"), dtype, math.prod(shape), self.depth, is_scratch=True)
        self.memories.append(memory)
        self.statements.append(Allocate(memory))
        return memory

    def load(self, memory: Buffer, place: Element, version: int | None = None) -> str:
        """An element of a buffer as it is now, or as it still is at this `version`."""
        key = (memory, text(place), memory.version if version is None else version)
        if key not in self._known:
            self._known[key] = self._name("v")
            self.statements.append(Load(self._known[key], memory, place))
        return self._known[key]

    def contents(self, memory: Buffer, shape: Shape, dtype: np.dtype) -> Array:
        """What the memory holds now. If that is read after it is overwritten, it is copied here."""
        source, gap, copies = (memory, memory.version), self._gap(), list[Buffer]()

        def find(index: Index) -> Element:
            place = self.ravel(index, shape)
            if memory.version == source[1] or self._overwriting == (source, text(place)):
                return self.load(memory, place, source[1])
            if not copies:
                with self.into(gap.statements):
                    copies.append(self.allocate(shape, dtype))
                    with self.counting(memory.size, independent=True) as each:
                        self.statements.append(Store(copies[0], each, self.load(memory, each)))
            return self.load(copies[0], place)

        return Array(shape, dtype, find, source)

    def checkpoint(self) -> Callable[[], set[Buffer]]:
        """A function that forgets all that is written from now on, and says where that was."""
        versions, known = (
            {memory: memory.version for memory in self.memories},
            dict(self._known.maps[0]),
        )

        def restore() -> set[Buffer]:
            written = {memory for memory, version in versions.items() if memory.version != version}
            for memory in written:
                memory.version = versions[memory]
            self._known.maps[0].clear()
            self._known.maps[0].update(known)
            return written

        return restore

    def changed(self, memory: Buffer) -> None:
        memory.version = next(self._versions)

    def store(
        self, memory: Buffer, shape: Shape, index: Index, value: Element, wanted: Element = np.True_
    ) -> None:
        if not is_constant(wanted) or wanted:
            self.statements.append(Store(memory, self.ravel(index, shape), value, wanted))

    def fill(self, memory: Buffer, array: Array) -> Array:
        """Store an array, which may be computed from the memory's own contents."""
        if array.memory is memory:
            return array
        if self.is_small(array.shape):
            array = self.array(array.shape, array.dtype, array.find)
        source = (memory, memory.version)
        self.changed(memory)
        for index in self.each(array.shape):
            self._overwriting = (source, text(self.ravel(index, array.shape)))
            self.store(memory, array.shape, index, array.find(index))
        self._overwriting = None
        return self.contents(memory, array.shape, array.dtype)

    def in_new_memory(self, array: Array) -> Array:
        return self.fill(self.allocate(array.shape, array.dtype), array)

    def may_write(self, array: Array) -> bool:
        """Whether it is in memory that may be written here."""
        return array.memory is not None and array.memory.owner == self.depth

    def writable(self, array: Array) -> tuple[Buffer, Array]:
        """A buffer that holds the array and may be written here: its own, or else a copy."""
        array = array if self.may_write(array) else self.in_new_memory(array)
        assert array.memory is not None
        return array.memory, array

    def fold(
        self,
        shape: Shape,
        dtypes: Sequence[np.dtype],
        first: Sequence[Element],
        add: Callable[[Sequence[Element], Index], Sequence[Element]],
        total: str | None = None,
    ) -> Sequence[Element]:
        """Accumulate over every index, in order. A block shares out a `total` by that operation."""
        if self.is_small(shape):
            return functools.reduce(add, np.ndindex(*shape), first)
        names = [self.variable(*pair) for pair in zip(dtypes, first, strict=True)]
        with contextlib.ExitStack() as loops:
            if total and self.unrolling.in_blocks:
                counter = loops.enter_context(self.counting(math.prod(shape), True, total))
                index = self.unravel(counter, shape)
            else:
                index = tuple(loops.enter_context(self.counting(n)) if n > 1 else 0 for n in shape)
            self.assign(dtypes, names, add(names, index))
        return names


def _all_the_same(elements: np.ndarray) -> bool:
    first = text(elements.flat[0])
    return all(text(each) == first for each in elements.flat)
