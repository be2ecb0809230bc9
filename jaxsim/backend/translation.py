"""Translates the jaxpr of one replicate into statements on single numbers.

This file follows calls, loops and branches. `array_rules`, `operations` and `spelled_out` have the
other primitives, and `writer` says how an array is held.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.typing import ArrayLike, DTypeLike

from jaxsim.backend import jaxprs
from jaxsim.backend.array_rules import Operation
from jaxsim.backend.hints import UNROLLED
from jaxsim.backend.operations import ELEMENTWISE, Element, Untranslatable, c_type, is_constant
from jaxsim.backend.spelled_out import SPELLED_OUT
from jaxsim.backend.statements import Branch, Buffer, ThreadCode, Unrolled, While, pruned
from jaxsim.backend.unrolling import unroll
from jaxsim.backend.writer import Array, Index, Unrolling, Writer
from jaxsim.model.values import is_traced

# Opens a loop, and gives the results of its body for the values that it carries.
_Turn = Callable[[Callable[[], list[Array]]], contextlib.AbstractContextManager[list[Array]]]

_LARGEST_CONSTANT = 2**22
_CHEAP = frozenset(
    """abs add add_any and convert_element_type eq ge gt le lt max min mul ne neg not or select_n
    sub""".split()  # noqa: SIM905
)
_COST_OF_MEMORY, _COST_OF_A_FUNCTION = 2, 10  # in cheap operations, for one element
_USUAL_TURNS = 4  # of a loop
_CALLS = frozenset(
    """call closed_call composite custom_jvp_call custom_vjp_call custom_vmap_call eval_jaxpr jit
    remat2 xla_metadata_call""".split()  # noqa: SIM905
)
# These say where an array is kept, or how XLA and JAX are to treat it, and leave its values alone.
_NO_EFFECT = frozenset(
    """copy device_put layout_constraint name optimization_barrier pvary relayout reshard
    sharding_constraint stage stop_gradient xla_metadata_value""".split()  # noqa: SIM905
)


def translate(
    jaxpr: ClosedJaxpr, mapped: Sequence[bool], in_place: int, unrolling: Unrolling
) -> ThreadCode:
    """The code with which a replicate evaluates the jaxpr, on its row of each `mapped` argument.

    The first `in_place` results share their buffers with the first arguments.
    """
    writer = Writer(unrolling)
    given = [jaxprs.array_type(atom) for atom in jaxprs.opened(jaxpr).invars]
    inputs = [
        Buffer(f"in{index}", aval.dtype, aval.size, shared=not own)
        for index, (aval, own) in enumerate(zip(given, mapped, strict=True))
    ]
    outputs = [Buffer(f"out{i}", x.dtype, x.size, 0) for i, x in enumerate(_result_types(jaxpr))]
    writer.memories += outputs
    arguments = []
    for memory, aval in zip([*outputs[:in_place], *inputs[in_place:]], given, strict=True):
        array = writer.contents(memory, aval.shape, aval.dtype)
        if aval.size < 2:
            array = writer.array(aval.shape, aval.dtype, array.find)
        elif aval.size <= unrolling.staged and not memory.shared:
            array = writer.in_new_memory(array)
        arguments.append(array)
    for memory, result in zip(outputs, _Translator(writer).call(jaxpr, arguments), strict=True):
        writer.fill(memory, result)
    code = pruned(ThreadCode([x for x in inputs + outputs if x.size], writer.statements))
    return pruned(code._replace(body=unroll(code.body, unrolling.straight)))


def _result_types(jaxpr: ClosedJaxpr) -> list[ShapedArray]:
    return [jaxprs.array_type(atom) for atom in jaxprs.opened(jaxpr).outvars]


def _called(equation: JaxprEqn) -> ClosedJaxpr:
    return next(equation.params[x] for x in ("jaxpr", "call_jaxpr", "call") if x in equation.params)


class _Readings:
    """About how many times each element of a variable is read."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Jaxpr, dict[Var, float]]] = {}

    def within(self, closed: Jaxpr | ClosedJaxpr) -> dict[Var, float]:
        jaxpr = jaxprs.opened(closed)
        if id(jaxpr) not in self._found:
            times: dict[Var, float] = collections.defaultdict(float)
            shares = [x for e in jaxpr.eqns for x in zip(e.invars, self._by(e), strict=True)]
            for atom, share in [*shares, *((atom, 1) for atom in jaxpr.outvars)]:
                if isinstance(atom, Var):
                    times[atom] += share
            self._found[id(jaxpr)] = jaxpr, times  # Kept, so that its id is not used again.
        return self._found[id(jaxpr)][1]

    def _of_arguments(self, closed: ClosedJaxpr) -> np.ndarray:
        return np.array([self.within(closed)[each] for each in jaxprs.opened(closed).invars])

    def _by(self, equation: JaxprEqn) -> Sequence[float]:
        """For each of its operands."""
        name, params, count = equation.primitive.name, equation.params, len(equation.invars)
        if name in _CALLS:
            return list(self._of_arguments(_called(equation)))
        if name == "cond":
            return [1, *np.max([self._of_arguments(each) for each in params["branches"]], 0)]
        if name in ("scan", "while"):
            parts = [("jaxpr", jaxprs.scan_counts(equation)[0])] if name == "scan" else [
                (f"{part}_jaxpr", params[f"{part}_nconsts"]) for part in ("cond", "body")
            ]  # fmt: skip
            fixed = [x for key, first in parts for x in self._of_arguments(params[key])[:first]]
            return [_USUAL_TURNS * x for x in fixed] + [1] * (count - len(fixed))
        if name == "dot_general":
            return [_USUAL_TURNS] * count
        if name.startswith(
            ("reduce", "arg", "scatter", "dynamic_update", "concat", "stack", "pad")
        ):
            return [1] * count
        made = sum(getattr(each.aval, "size", 1) for each in equation.outvars)
        return [made / max(getattr(each.aval, "size", 1), 1) for each in equation.invars]


class _Translator:
    def __init__(self, writer: Writer) -> None:
        self.writer, self.readings = writer, _Readings()
        # For a loop's body, which of the values that it carries it updates in memory.
        self.updated: dict[tuple[int, int], set[int]] = {}

    def call(self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Array]) -> list[Array]:
        def rule(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
            """An array is stored if that costs less than to compute it for each reader."""
            results = self.equation(equation, operands)
            for place, x in enumerate(results):
                if x.cost:
                    readings = self.readings.within(jaxpr)[equation.outvars[place]]
                    if x.cost * (readings - 1) > _COST_OF_MEMORY:
                        results[place] = self.writer.in_new_memory(x)
            return results

        consts = [self.constant(value) for value in getattr(jaxpr, "consts", ())]
        return jaxprs.interpret(jaxpr, arguments, rule, consts, self.constant)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
        if is_traced(value) or np.size(value) > _LARGEST_CONSTANT:
            raise Untranslatable("it closes over a large or traced array")
        values = np.asarray(value, dtype)
        c_type(values.dtype)  # Refuses a type that kernels do not have.
        return self.writer.from_registers(values, values.dtype)

    def equation(self, equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        name, params = equation.primitive.name, equation.params
        if not (equation.outvars or equation.effects):
            return []
        if name in _NO_EFFECT:
            return operands
        if name in _CALLS and params.get("name") == UNROLLED:
            return self.unrolled(_called(equation), operands)
        if name in _CALLS:
            return self.call(_called(equation), operands)
        if name == "custom_linear_solve":  # Its other functions serve its derivatives.
            product, transposed, own, _ = params["const_lengths"]
            fixed = operands[product + transposed :][:own]
            right = operands[sum(params["const_lengths"]) :]
            return self.call(params["jaxprs"].solve, [*fixed, *right])
        if name in SPELLED_OUT:
            examples = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
            return self.call(jaxprs.trace_plainly(SPELLED_OUT[name], *examples)[0], operands)
        if name == "while":
            return self.while_loop(equation, operands)
        if name == "scan":
            return self.scan(equation, operands)
        if name == "platform_index":  # The default branch is last, and is right anywhere.
            if params["platforms"][-1] is not None:
                raise Untranslatable("it has code for particular platforms only")
            return [self.constant(len(params["platforms"]) - 1, np.int32)]
        if name == "cond" and is_constant(which := operands[0].find(())):
            return self.call(params["branches"][int(which)], operands[1:])
        if name == "cond":
            return self.branch(params["branches"], *operands)
        if not equation.outvars:
            raise Untranslatable(f"it uses {name!r}")
        avals = [jaxprs.array_type(var) for var in equation.outvars]
        for aval in avals:
            c_type(aval.dtype)
        results = Operation(self.writer, params, avals).results(name, operands)
        computes = name in ELEMENTWISE or name in ("gather", "integer_pow", "polynomial", "square")
        own = 1 if name in _CHEAP or name == "gather" else _COST_OF_A_FUNCTION * computes
        for x in results:
            if x.source is None and x.registers is None and x not in operands:
                x.cost = own + sum(each.cost for each in operands)
        return results

    def unrolled(self, jaxpr: ClosedJaxpr, operands: list[Array]) -> list[Array]:
        writer, outer = self.writer, self.writer.statements
        outer.append(part := Unrolled([[]]))
        writer.statements = part.blocks[0]
        results = [writer.in_new_memory(x) if x.cost else x for x in self.call(jaxpr, operands)]
        writer.statements = outer
        return results

    def while_loop(self, equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        writer, params = self.writer, equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        @contextlib.contextmanager
        def turn(carry: Callable[[], list[Array]]) -> Iterator[list[Array]]:
            writer.statements.append(loop := While(np.True_, ([], [])))
            with writer.into(loop.blocks[0]):
                (again,) = self.call(params["cond_jaxpr"], [*operands[:first], *carry()])
                # A loop that is mapped over one member, such as a thread's only lane, is plain.
                if math.prod(again.shape) != 1:
                    raise Untranslatable("it maps a loop whose length varies")
                loop.condition = again.find((0,) * len(again.shape))
                with writer.into(loop.blocks[1]):
                    yield self.call(params["body_jaxpr"], [*operands[first:second], *carry()])

        return self.loop(params, operands[second:], turn)

    def scan(self, equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        writer, params, length = self.writer, equation.params, equation.params["length"]
        fixed, carried = jaxprs.scan_counts(equation)
        stacked = [(x.shape, x.dtype) for x in map(jaxprs.array_type, equation.outvars[carried:])]
        memories = [writer.allocate(*each) for each in stacked]

        def row(x: Array, at: Element) -> Array:
            return writer.array(x.shape[1:], x.dtype, lambda index: x.find((at, *index)))

        @contextlib.contextmanager
        def turn(carry: Callable[[], list[Array]]) -> Iterator[list[Array]]:
            with writer.counting(length, not (carried or writer.is_small((length,)))) as count:
                at = writer.linear((length - 1, 1), (count, -1)) if params["reverse"] else count
                rows = [row(x, at) for x in operands[fixed + carried :]]
                results = self.call(params["jaxpr"], [*operands[:fixed], *carry(), *rows])
                for memory, x in zip(memories, results[carried:], strict=True):
                    for index in writer.each(x.shape):
                        writer.store(memory, (length, *x.shape), (at, *index), x.find(index))
                yield results[:carried]

        carry = operands[fixed : fixed + carried]
        carry = self.loop(params, carry, turn) if length else carry
        for memory in memories:
            writer.changed(memory)
        return carry + [
            writer.contents(m, *each) for m, each in zip(memories, stacked, strict=True)
        ]

    def loop(self, params: object, first: list[Array], turn: _Turn) -> list[Array]:
        """If the body turns out to update in memory what was in registers, it is written again."""
        writer = self.writer
        updated = self.updated.setdefault((id(params), writer.depth), set())
        while True:
            written, restore = len(writer.statements), writer.checkpoint()
            places = self.places(first, updated)
            current = functools.partial(self.current, places)
            with self.owning(places), turn(current) as results:
                moved = {
                    index
                    for index, (place, x) in enumerate(zip(places, results, strict=True))
                    if place.source is None and x.memory and x.memory.owner is not None
                }
                if not moved:
                    self.put(places, results)
            if not moved:
                return current()
            updated |= moved
            del writer.statements[written:]
            restore()

    def places(self, values: Sequence[Array], in_memory: set[int]) -> list[Array]:
        """Variables or memory that start with these values, for a loop to change."""
        writer, places = self.writer, list[Array]()
        for index, x in enumerate(values):
            owned = writer.may_write(x)
            if owned and any(x.memory is other.memory for other in places):
                places.append(writer.in_new_memory(x))
            elif 0 not in x.shape and (owned or index in in_memory or not writer.is_small(x.shape)):
                places.append(writer.writable(x)[1])
            else:
                places.append(self.variables(x))
        return places

    def variables(self, x: Array) -> Array:
        def declare(index: Index) -> str:
            return self.writer.variable(x.dtype, x.find(index))

        return self.writer.array(x.shape, x.dtype, declare)

    @contextlib.contextmanager
    def owning(self, places: Sequence[Array]) -> Iterator[None]:
        """Hand these places to a loop, inside and after which what they held cannot be read."""

        def hand_over(depth: int) -> None:
            self.writer.depth = depth
            for memory, _ in filter(None, (place.source for place in places)):
                memory.owner = depth
                self.writer.changed(memory)

        hand_over(self.writer.depth + 1)
        yield
        hand_over(self.writer.depth - 1)

    def current(self, places: Sequence[Array]) -> list[Array]:
        """What the places hold now."""
        return [
            self.writer.contents(x.source[0], x.shape, x.dtype)
            if x.source
            else self.writer.array(x.shape, x.dtype, x.find)
            for x in places
        ]

    def put(self, places: Sequence[Array], values: Sequence[Array]) -> None:
        """Give each place its value, all at once."""
        writer, dtypes, names, elements, copies = self.writer, [], list[Element](), [], []
        for place, x in zip(places, values, strict=True):
            if place.source is None:
                for index in np.ndindex(*place.shape):
                    dtypes.append(place.dtype)
                    names.append(place.find(index))
                    elements.append(x.find(index))
            elif x.memory is not place.source[0]:
                small = writer.is_small(x.shape)
                copies.append(
                    (place.source[0], writer.array(x.shape, x.dtype, x.find) if small else x)
                )
        # What is computed may read what is only copied, and must do so before that is overwritten.
        for memory, x in sorted(copies, key=lambda pair: -pair[1].cost):
            writer.fill(memory, x)
        writer.assign(dtypes, names, elements)

    def branch(
        self, branches: Sequence[ClosedJaxpr], which: Array, *operands: Array
    ) -> list[Array]:
        """A result stays in the memory where the first branch leaves it, if that may be written."""
        writer = self.writer

        def zeros_like(aval: ShapedArray) -> Array:
            return Array(aval.shape, aval.dtype, lambda _: aval.dtype.type(0))

        zeros = map(zeros_like, _result_types(branches[0]))
        places = [self.variables(x) if writer.is_small(x.shape) else x for x in zeros]
        statement = Branch(which.find(()), [[] for _ in branches])
        writer.statements.append(statement)
        restore, written = writer.checkpoint(), set[Buffer]()
        for jaxpr, block in zip(branches, statement.blocks, strict=True):
            with writer.into(block):
                results = self.call(jaxpr, operands)
                for place, x in enumerate(results if block is statement.blocks[0] else ()):
                    taken = any(other.source and x.memory is other.source[0] for other in places)
                    if writer.may_write(x) and not taken:
                        places[place] = x
                    elif not writer.is_small(x.shape):
                        memory = writer.allocate(x.shape, x.dtype)
                        places[place] = writer.contents(memory, x.shape, x.dtype)
                self.put(places, results)
            written |= restore()
        for memory in written:
            writer.changed(memory)
        return self.current(places)
