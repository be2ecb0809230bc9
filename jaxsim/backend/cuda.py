"""Prints a replicate's code as C++ for a thread or a block, for NVRTC or the host's compiler."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxsim.backend import blocks, operations
from jaxsim.backend.operations import PRELUDE, Element, Untranslatable, c_type, is_constant, text
from jaxsim.backend.sharing import Barrier, ByLeader, Combine, InShares, Step, shared_out
from jaxsim.backend.statements import (
    Assign,
    Branch,
    Buffer,
    Count,
    Let,
    Load,
    Store,
    ThreadCode,
    While,
    lay_out,
    tables_of,
    walk,
)

THREADS_PER_BLOCK, WARP = 128, 32
_LONGEST_UNROLLED = 4  # turns of a loop. NVRTC would take minutes to unroll a solver's.
_MOST_BUFFERS = 500  # A kernel's parameters may take 4 KB.

_SOURCE = """\
// Written by jaxsim. Compile it with --fmad=false, or with -ffp-contract=off for the host:
// a fused multiply-add would change the two-float clock and the choice of a reaction.
{prelude}{tables}
#ifdef __CUDACC__
extern "C" __global__ __launch_bounds__({block}, 1) void {name}(
#else
static void {name}(long long thread,
#endif
    {parameters}) {{
#ifdef __CUDACC__
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
#endif
  const long long threads = *count;
  if (thread >= threads) return;
{body}
}}
"""


@dataclass(frozen=True)
class Kernel:
    """Its buffers are the number of replicates, the arguments, the results and the scratch space.

    Arrays with no elements are left out.
    """

    name: str
    source: str
    pointers: tuple[str, ...]  # the type of each
    scratch: tuple[tuple[np.dtype, int], ...]  # elements for each replicate
    threads_each: int = 1  # for a replicate


def as_cuda(code: ThreadCode, name: str, in_blocks: bool = False) -> Kernel:
    """The kernel in which each thread runs the code, or else each block of threads."""
    row = "replicate" if in_blocks else "thread"
    used = dict.fromkeys(x.buffer for x, _ in walk(code.body) if isinstance(x, Load | Store))
    starts, scratch = dict[Buffer, int](), dict[np.dtype, int]()
    for dtype in dict.fromkeys(each.dtype for each in used if each.is_scratch):
        own, scratch[dtype] = lay_out(code.body, lambda x, t=dtype: x.size * (x.dtype == t))  # type: ignore[misc]
        starts |= own
    parameters, lines = [("const int*", "count")], []
    for buffer in code.buffers:
        pointer = f"{'const ' if buffer.owner is None else ''}{c_type(buffer.dtype)}*"
        parameters.append((pointer, buffer.name if buffer in used else ""))
        if buffer in used and not buffer.shared:
            lines.append(f"{buffer.name} += {row} * {buffer.size};")
    parameters += [(f"{c_type(dtype)}*", f"scratch_{dtype}") for dtype in scratch]
    if len(parameters) > _MOST_BUFFERS:
        raise Untranslatable("it has too many arguments")
    if in_blocks:
        steps, passed = shared_out(code.body)
        lines += [f"scratch_{dtype} += replicate * {size};" for dtype, size in scratch.items()]
        lines += [f"ON_CHIP {c_type(x.dtype)} {x.name}[{x.size}];" for x in passed]
        lines += _BlockPrinter(starts).block(steps)
    else:
        start = f"thread % {WARP} + thread / {WARP} * {WARP}"
        lines += [f"scratch_{dtype} += {start} * {size};" for dtype, size in scratch.items()]
        lines += _Printer(starts).block(code.body)
    body = "\n".join(f"  {line}" for line in lines)
    tables = "".join(map(_table, tables_of(code.body)))
    # `__restrict__` would let a compiler move a read past the barrier that waits for its write.
    restrict = "" if in_blocks else "__restrict__ "
    declared = ",\n    ".join(f"{t} {restrict}{label}" if label else t for t, label in parameters)
    name = f"{name}_{hashlib.sha256((tables + declared + body).encode()).hexdigest()[:16]}"
    source = (blocks.SOURCE if in_blocks else _SOURCE).format(
        prelude=blocks.HEADERS + PRELUDE + blocks.FUNCTIONS if in_blocks else PRELUDE,
        tables=tables,
        block=THREADS_PER_BLOCK,
        name=name,
        parameters=declared,
        body=body,
    )
    pointers, each = tuple(t for t, _ in parameters), THREADS_PER_BLOCK if in_blocks else 1
    return Kernel(name, source, pointers, tuple(scratch.items()), each)


def _table(buffer: Buffer) -> str:
    assert buffer.table is not None
    values = map(str if buffer.dtype.kind == "i" else text, buffer.table)
    return f"DEVICE const {c_type(buffer.dtype)} {buffer.name}[] = {{{', '.join(values)}}};\n"


@dataclass
class _Printer:
    starts: dict[Buffer, int]  # of each scratch buffer

    def element(self, buffer: Buffer, place: Element) -> str:
        """A warp's threads are on the fast axis of its scratch space, so they touch adjacent words.

        With a stride that is constant, an address takes no register of its own.
        """
        if buffer.is_scratch:
            return f"scratch_{buffer.dtype}[({self.starts[buffer]}ll + {text(place)}) * {WARP}]"
        return f"{buffer.name}[{text(place)}]"

    def block(self, block: Sequence[Step]) -> Iterator[str]:
        for statement in block:
            yield from self.lines(statement)

    def braced(self, opening: str, *lines: str) -> Iterator[str]:
        yield from (f"{opening} {{", *(f"  {line}" for line in lines), "}")

    def lines(self, statement: Step) -> Iterator[str]:
        match statement:
            case Let(name, dtype, operation, operands, given, params):
                value = operations.expression(operation, params, dtype, given, *map(text, operands))
                yield f"const {c_type(dtype)} {name} = {value};"
            case Load(name, buffer, place):
                yield f"const {c_type(buffer.dtype)} {name} = {self.element(buffer, place)};"
            case Store(buffer, place, value, wanted):
                guard = "" if is_constant(wanted) else f"if ({wanted}) "
                yield f"{guard}{self.element(buffer, place)} = {text(value)};"
            case Assign(name, dtype, value, declares):
                yield f"{c_type(dtype) + ' ' if declares else ''}{name} = {text(value)};"
            case Count(name, length, [body]):
                if length > _LONGEST_UNROLLED:
                    yield "#pragma unroll 1"
                opening = f"for (int {name} = 0; {name} < {length}; {name}++)"
                yield from self.braced(opening, *self.block(body))
            case While(condition, [test, body]):
                leave = f"if (!{text(condition)}) break;"
                yield from self.braced("for (;;)", *self.block(test), leave, *self.block(body))
            case Branch(which, branches):
                for index, block in enumerate(branches):
                    asks = f"if ({which} <= {index})" if index < len(branches) - 1 else ""
                    opening = f"else {asks}".strip() if index else asks
                    yield from self.braced(opening, *self.block(block))


class _BlockPrinter(_Printer):
    def element(self, buffer: Buffer, place: Element) -> str:
        """Here neighbouring threads have neighbouring elements of one replicate's array."""
        if buffer.is_scratch:
            return f"scratch_{buffer.dtype}[{self.starts[buffer]}ll + {text(place)}]"
        return super().element(buffer, place)

    def lines(self, statement: Step) -> Iterator[str]:
        match statement:
            case Barrier():
                yield "barrier();"
            case ByLeader(body):
                yield from self.braced("if (member == 0)", *self.block(body))
            case InShares(Count(name, length, [body])):
                yield "#pragma unroll 1"
                opening = f"for (int {name} = member; {name} < {length}; {name} += MEMBERS)"
                yield from self.braced(opening, *self.block(body))
            case Combine(name, dtype, operation):
                kind = c_type(dtype)
                total = operations.expression(operation, {}, dtype, [dtype] * 2, "a", "b")
                add = f"[]({kind} a, {kind} b) -> {kind} {{ return {total}; }}"
                yield f"{name} = combined({name}, member, partial_totals, {add});"
            case _:
                yield from super().lines(statement)
