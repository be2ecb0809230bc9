"""Prints a replicate's code as LLVM's, in which each value is a vector with a replicate to a lane.

The lanes take every statement together (Pharr and Mark 2012, ispc: a SPMD compiler for
high-performance CPU programming). Where they part ways, a mask says which of them may write: a loop
turns until its last lane is done, and a branch is skipped only if no lane takes it. A value that is
the same in all lanes, such as an index from a table, stays a single number.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxsim.backend.lane_operations import Arithmetic, literal, type_of
from jaxsim.backend.operations import Element, is_constant
from jaxsim.backend.statements import (
    Allocate,
    Assign,
    Block,
    Branch,
    Buffer,
    Count,
    Let,
    Load,
    Statement,
    Store,
    ThreadCode,
    While,
    lay_out,
    reads,
    tables_of,
    written,
)
from jaxsim.backend.writer import BOOL, INT

_WIDE, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)
CACHE_LINE = 64
_LONGEST_BLOCK = 1500  # statements


@dataclass(frozen=True)
class LaneKernel:
    """The function `name(buffers, rows)` runs one replicate in each lane.

    `buffers` points to the addresses of the arguments, the results and then the scratch space.
    `rows` points to each lane's replicate, which several lanes may repeat.
    """

    name: str
    source: str
    lanes: int
    buffers: int
    scratch_bytes: int


def as_lanes(code: ThreadCode, name: str, lanes: int, fuses: bool) -> LaneKernel:
    """The kernel in which so many replicates run the code together. See `Arithmetic.fuses`."""
    printer = _Printer(code, lanes, fuses)
    printer.block(code.body)
    body = "\n".join(itertools.chain(printer.entry, *printer.parts))
    rest = "\n".join([*map(_table, tables_of(code.body)), *printer.functions.values()])
    name = f"{name}_{hashlib.sha256((body + rest).encode()).hexdigest()[:16]}"
    head = f"define internal void @{name}(ptr %buffers, ptr %rows) #0"
    source = f"{head} {{\n{body}\nret void\n}}\n{rest}\n"
    return LaneKernel(name, source, lanes, len(code.buffers) + 1, printer.scratch_bytes)


def _table(buffer: Buffer) -> str:
    assert buffer.table is not None
    spelled = "\\" + buffer.table.tobytes().hex("\\")
    return f'@{buffer.name} = private constant [{buffer.table.nbytes} x i8] c"{spelled}", align 8'


def _in_memory(buffer: Buffer) -> np.dtype:
    """A truth value is a bit in a register, and a byte in memory."""
    return _BYTE if buffer.dtype == BOOL else buffer.dtype


class _Variation:
    """Which values and buffers may differ between lanes, and which writes need a mask.

    A write does if lanes may have parted ways since its variable or buffer was declared.
    """

    def __init__(self, code: ThreadCode, lanes: int) -> None:
        self.varying: set[object] = {x for x in code.buffers if lanes > 1 and not x.shared}
        self.masked: set[int] = set()  # the ids of statements
        self._homes: dict[object, Hashable] = {}
        known = 0
        while known < len(self.varying):
            known = len(self.varying)
            self._visit(code.body, None)

    def _visit(self, block: Block, region: Hashable) -> None:
        """A region is the innermost loop, or block of a branch, at which lanes may part."""
        for statement in block:
            target, varies = written(statement), not self.varying.isdisjoint(reads(statement))
            if isinstance(statement, Count | While | Branch):
                for number, inner in enumerate(statement.blocks):
                    own = (statement, number if isinstance(statement, Branch) else 0)
                    self._visit(inner, own if varies else region)
            elif isinstance(statement, Allocate) or getattr(statement, "declares", False):
                self._homes[target] = region
            elif isinstance(statement, Store | Assign) and self._homes.get(target) != region:
                self.masked.add(id(statement))
                varies = True
            if varies and target is not None:
                self.varying.add(target)


class _Printer:
    def __init__(self, code: ThreadCode, lanes: int, fuses: bool) -> None:
        self.lanes, self.fuses, variation = lanes, fuses, _Variation(code, lanes)
        self.varying, self.masked = variation.varying, variation.masked
        self.entry: list[str] = []
        self.parts: list[list[str]] = [[]]  # A part ends at a value that may yet need a copy.
        self.functions: dict[str, str] = {}
        self.mask = literal(True, BOOL, lanes)
        self.values: dict[str, str] = {}  # LLVM's name for each
        self.copies: dict[tuple[str, int], str] = {}  # of single values, in every lane
        self.ends: dict[str, list[str]] = {}  # the part that each of those ends
        self.wide: dict[str, str] = {}  # indexes in 64 bits, which spares extending each
        self.variables: set[str] = set()
        self._numbers = itertools.count()

        starts, self.scratch_bytes = lay_out(code.body, self._room)
        for number, name in enumerate([*(each.name for each in code.buffers), "scratch"]):
            self.entry.append(f"%{name}.slot = getelementptr ptr, ptr %buffers, i64 {number}")
            self.entry.append(f"%{name} = load ptr, ptr %{name}.slot")
        self.starts = starts
        places = [self.emit(f"getelementptr i64, ptr %rows, i64 {i}") for i in range(lanes)]
        self.rows = [self.emit(f"load i64, ptr {place}") for place in places]

    def _room(self, buffer: Buffer) -> int:
        lines = -(-buffer.size * buffer.dtype.itemsize * self.width(buffer) // CACHE_LINE)
        return lines * CACHE_LINE

    def width(self, *things: object) -> int:
        """How many lanes it takes to hold all these elements or buffers."""
        varies = any(isinstance(x, str | Buffer) and x in self.varying for x in things)
        return self.lanes if varies else 1

    def line(self, instruction: str) -> None:
        self.parts[-1].append(instruction)

    def emit(self, instruction: str) -> str:
        self.line(f"{(name := f'%t{next(self._numbers)}')} = {instruction}")
        return name

    def on(self, dtype: np.dtype, lanes: int) -> Arithmetic:
        return Arithmetic(self.emit, self.functions, dtype, lanes, self.fuses)

    def define(self, name: str, value: str) -> None:
        self.values[name] = value
        if self.lanes > 1 and name not in self.varying:
            self.ends[name] = self.parts[-1]
            self.parts.append([])

    def spread(self, value: str, dtype: np.dtype, lanes: int) -> str:
        """A single number in so many lanes."""
        if lanes == 1:
            return value
        kind = type_of(dtype, lanes)
        one = self.emit(f"insertelement {kind} poison, {type_of(dtype)} {value}, i32 0")
        everywhere = f"<{lanes} x i32> zeroinitializer"
        return self.emit(f"shufflevector {kind} {one}, {kind} poison, {everywhere}")

    def get(self, element: Element, dtype: np.dtype, lanes: int) -> str:
        """An element as an operand of so many lanes."""
        if is_constant(element):
            return literal(element, dtype, lanes)
        own = self.width(element)
        if element in self.variables:
            value = self.emit(f"load {type_of(dtype, own)}, ptr %{element}")
            return value if own == lanes else self.spread(value, dtype, lanes)
        if own == lanes:
            return self.values[element]
        if (element, lanes) not in self.copies:  # It is made once, and outside any later loop.
            self.parts.append(self.ends[element])
            self.copies[element, lanes] = self.spread(self.values[element], dtype, lanes)
            self.parts.pop()
        return self.copies[element, lanes]

    def index(self, element: Element) -> str:
        """An index that all lanes share, in 64 bits."""
        if is_constant(element):
            return str(element)
        return self.wide.get(element) or self.on(INT, 1).cast(
            "sext", self.get(element, INT, 1), _WIDE
        )

    def block(self, block: Block) -> None:
        for number, statement in enumerate(block, 1):
            self.statement(statement)
            if number % _LONGEST_BLOCK == 0:
                self.split()

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(operation="linear"):
                self.linear(statement)
            case Let():
                self.let(statement)
            case Load(name, buffer, place):
                self.define(
                    name, self.load(buffer, self.addresses(buffer, place), self.width(name))
                )
            case Store():
                self.store(statement)
            case Assign():
                self.assign(statement)
            case Count():
                self.count(statement)
            case While():
                self.repeat(statement)
            case Branch():
                self.branch(statement)

    def let(self, statement: Let) -> None:
        name, dtype, operation, operands, given, params = statement
        lanes = self.width(name)
        x = [self.get(*pair, lanes) for pair in zip(operands, given, strict=True)]
        if operation == "pow":
            x[1] = self.on(given[1], lanes).converted(x[1], dtype)
        self.define(name, self.on(given[0], lanes).apply(operation, params, dtype, *x))

    def linear(self, statement: Let) -> None:
        lanes = self.width(statement.name)
        own = self.on(INT if lanes > 1 else _WIDE, lanes)
        *factors, fixed = statement.params["factors"]
        total = own.number(fixed)
        for x, factor in zip(statement.operands, factors, strict=True):
            term = self.get(x, INT, lanes) if lanes > 1 else self.index(x)
            total = own.binary("add nsw", own.binary("mul nsw", term, own.number(factor)), total)
        if lanes == 1:
            self.wide[statement.name], total = total, own.cast("trunc", total, INT)
        self.define(statement.name, total)

    def assign(self, statement: Assign) -> None:
        name, dtype, value, declares = statement
        own = self.on(dtype, self.width(name))
        if declares:
            self.variables.add(name)
            self.entry.append(f"%{name} = alloca {own.type}")
        new = self.get(value, dtype, own.lanes)
        if id(statement) in self.masked:
            new = own.where(self.mask, new, self.get(name, dtype, own.lanes))
        self.line(f"store {own.type} {new}, ptr %{name}")

    # Memory. In scratch space an element's lanes are side by side; elsewhere each has a row.

    def addresses(self, buffer: Buffer, place: Element) -> list[str]:
        """Where an element is: one address if it is all in one piece, or else one for each lane."""
        held, own, kind = self.width(buffer), self.width(place), type_of(_in_memory(buffer))
        start = f"{'%' if buffer.table is None else '@'}{buffer.name}"
        if buffer.is_scratch:
            start = self.emit(f"getelementptr inbounds i8, ptr %scratch, i64 {self.starts[buffer]}")
        whole = own == 1 and (buffer.is_scratch or held == 1)
        places = (
            [self.index(place)] * (1 if whole else self.lanes) if own == 1 else self.apart(place)
        )

        def address(lane: int, place: str) -> str:
            if buffer.is_scratch:
                size, outer, inner = held, place, str(lane % held)
            else:
                size, outer, inner = buffer.size, "0" if buffer.shared else self.rows[lane], place
            return self.emit(
                f"getelementptr inbounds [{size} x {kind}], ptr {start}, i64 {outer}, i64 {inner}"
            )

        return list(itertools.starmap(address, enumerate(places)))

    def apart(self, place: str) -> list[str]:
        """Each lane's own index, in 64 bits."""
        vector = f"{type_of(INT, self.lanes)} {self.get(place, INT, self.lanes)}"
        each = [self.emit(f"extractelement {vector}, i32 {lane}") for lane in range(self.lanes)]
        return [self.on(INT, 1).cast("sext", one, _WIDE) for one in each]

    def load(self, buffer: Buffer, addresses: list[str], lanes: int, how: str = "load") -> str:
        own, value = self.on(_in_memory(buffer), lanes), "poison"
        single = type_of(own.dtype)
        if len(addresses) == 1:
            value = self.emit(f"{how} {own.type}, ptr {addresses[0]}, align {own.dtype.itemsize}")
        else:
            for lane, address in enumerate(addresses):
                one = self.emit(f"load {single}, ptr {address}")
                value = self.emit(f"insertelement {own.type} {value}, {single} {one}, i32 {lane}")
        return own.converted(value, BOOL) if buffer.dtype == BOOL else value

    def store(self, statement: Store) -> None:
        """A lane that may not write puts back what was there."""
        buffer, place, value, wanted = statement
        addresses, own = self.addresses(buffer, place), self.on(buffer.dtype, self.width(buffer))
        new = self.get(value, buffer.dtype, own.lanes)
        masks = [self.mask] if id(statement) in self.masked else []
        masks += [] if is_constant(wanted) else [self.get(wanted, BOOL, own.lanes)]
        # Or LLVM would make a masked store of it, which AMD's processors take long over.
        old = self.load(buffer, addresses, own.lanes, "load volatile") if masks else ""
        for mask in masks:
            new = own.where(mask, new, old)
        if buffer.dtype == BOOL:
            new, own = own.converted(new, _BYTE), own.of(_BYTE)
        if len(addresses) == 1:
            self.line(f"store {own.type} {new}, ptr {addresses[0]}, align {own.dtype.itemsize}")
        else:
            for lane, address in enumerate(addresses):
                one = self.emit(f"extractelement {own.type} {new}, i32 {lane}")
                self.line(f"store {type_of(own.dtype)} {one}, ptr {address}")

    # Loops and branches.

    def labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def enter(self, label: str) -> None:
        self.line(f"br label %{label}\n{label}:")

    def split(self) -> None:
        """Start a new basic block, since LLVM's time for one grows faster than its length."""
        never, after = self.labels(2)
        missing = self.emit(f"icmp eq ptr {self.emit('load volatile ptr, ptr %buffers')}, null")
        self.line(f"br i1 {missing}, label %{never}, label %{after}\n{never}:\nret void\n{after}:")

    def any(self, mask: str) -> str:
        bits = self.emit(f"bitcast {type_of(BOOL, self.lanes)} {mask} to i{self.lanes}")
        return self.emit(f"icmp ne i{self.lanes} {bits}, 0")

    @contextlib.contextmanager
    def masked_by(self, mask: str) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def count(self, loop: Count) -> None:
        (before, body, last, after), name = self.labels(4), f"%{loop.name}"
        self.enter(before)
        self.enter(body)
        self.line(f"{name} = phi i64 [0, %{before}], [{name}.next, %{last}]")
        self.wide[loop.name] = name
        self.define(loop.name, self.emit(f"trunc i64 {name} to i32"))
        self.block(loop.blocks[0])
        self.enter(last)
        self.line(f"{name}.next = add nuw nsw i64 {name}, 1")
        again = self.emit(f"icmp ne i64 {name}.next, {loop.length}")
        self.line(f"br i1 {again}, label %{body}, label %{after}\n{after}:")

    def repeat(self, loop: While) -> None:
        (before, test, body, last, after), lanes = self.labels(5), self.width(loop.condition)
        truths, mask, left = self.on(BOOL, lanes), self.mask, self.mask
        self.enter(before)
        self.enter(test)
        if lanes > 1:
            mask = self.emit(f"phi {truths.type} [{mask}, %{before}], [%{test}.left, %{last}]")
        with self.masked_by(mask):
            self.block(loop.blocks[0])
        again = self.get(loop.condition, BOOL, lanes)
        if lanes > 1:
            self.line(f"{(left := f'%{test}.left')} = and {truths.type} {mask}, {again}")
            again = self.any(left)
        self.line(f"br i1 {again}, label %{body}, label %{after}\n{body}:")
        with self.masked_by(left):
            self.block(loop.blocks[1])
        self.enter(last)
        self.line(f"br label %{test}\n{after}:")

    def branch(self, statement: Branch) -> None:
        lanes, last = self.width(statement.condition), len(statement.blocks) - 1
        wholes, which = self.on(INT, lanes), self.get(statement.condition, INT, lanes)
        (end,) = self.labels(1)
        for number, block in enumerate(statement.blocks):
            test = "le" if number == 0 else "ge" if number == last else "eq"
            taken, mask = wholes.compare(test, which, wholes.number(number)), self.mask
            if lanes > 1:
                mask = wholes.of(BOOL).binary("and", mask, taken)
                taken = self.any(mask)
            body, after = self.labels(2)
            self.line(f"br i1 {taken}, label %{body}, label %{after}\n{body}:")
            with self.masked_by(mask):
                self.block(block)
            self.line(f"br label %{after if lanes > 1 else end}\n{after}:")
        self.enter(end)
