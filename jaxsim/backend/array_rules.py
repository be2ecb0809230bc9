"""JAX's operations on arrays, each as a rule for finding one element of its result.

The semantics are those of https://openxla.org/xla/operation_semantics.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxsim.backend import operations
from jaxsim.backend.operations import Element, Untranslatable, is_constant
from jaxsim.backend.writer import BOOL, INT, Array, Index, Shape, Writer

_REDUCTIONS = {
    "reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min",
    "reduce_and": "and", "reduce_or": "or", "pmax": "max",
}  # fmt: skip
_CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}


def _with(index: Index, axis: int, *new: Element, replacing: int = 1) -> Index:
    return (*index[:axis], *new, *index[axis + replacing :])


def _merged(rank: int, axes: Sequence[int], on_axes: Index, others: Index) -> Index:
    """An index that has `on_axes` at `axes`, and `others` in the remaining places."""
    placed, rest = dict(zip(axes, on_axes, strict=True)), iter(others)
    return tuple(placed[axis] if axis in placed else next(rest) for axis in range(rank))


def _identity(operation: str, dtype: np.dtype) -> Element:
    if operation in ("add", "or", "mul"):
        return dtype.type(operation == "mul")
    if dtype.kind == "b":
        return np.bool_(operation != "max")
    if operation == "and":
        return ~dtype.type(0)
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return dtype.type(low if operation == "max" else high)


class Window(NamedTuple):
    """How a gather or a scatter maps the axes of its slices to those of its operand."""

    axes: Sequence[int]  # of the slices, that run within a window
    dropped: Sequence[int]  # of the operand, along which a window has one element
    indexed: Sequence[int]  # of the operand, for which a start is given
    batched: Sequence[int]  # of the operand
    batched_starts: Sequence[int]  # the matching axes of the starts


class Operation:
    """One equation. The method that has its primitive's name gives its results."""

    def __init__(
        self, writer: Writer, params: Mapping[str, Any], avals: Sequence[ShapedArray]
    ) -> None:
        self.writer, self.params, self.avals = writer, params, avals
        self.shape, self.dtype = avals[0].shape, avals[0].dtype

    def results(self, name: str, operands: Sequence[Array]) -> list[Array]:
        if name in _REDUCTIONS:
            return [self._reduce(_REDUCTIONS[name], operand) for operand in operands]
        if name in _CUMULATIVE:
            return [self._cumulative(_CUMULATIVE[name], *operands)]
        rule = getattr(type(self), name.replace("-", "_"), None)
        found = rule(self, *operands) if rule else self._elementwise(name, *operands)
        return found if isinstance(found, list) else [found]

    def _result(self, find: Callable[[Index], Element]) -> Array:
        return self.writer.array(self.shape, self.dtype, find)

    def _computed_once(self, find: Callable[[Index], Element]) -> Array:
        result = self._result(find)
        return result if self.writer.is_small(self.shape) else self.writer.in_new_memory(result)

    def _map(self, function: Callable[..., Element], *operands: Array) -> Array:
        def element(x: Array, index: Index) -> Element:
            return x.find(tuple(i if n > 1 else 0 for i, n in zip(index, x.shape, strict=False)))

        return self._result(lambda index: function(*(element(x, index) for x in operands)))

    def _elementwise(self, name: str, *operands: Array) -> Array:
        if name not in operations.ELEMENTWISE:
            raise Untranslatable(f"it uses {name!r}")
        if name == "convert_element_type" and operands[0].dtype == self.dtype:
            return operands[0]
        given = [x.dtype for x in operands]
        apply = functools.partial(self.writer.apply, name, self.dtype)
        return self._map(functools.partial(apply, given=given, params=self.params), *operands)

    def _arithmetic(self, name: str) -> Callable[..., Element]:
        return functools.partial(self.writer.apply, name, self.dtype)

    def square(self, x: Array) -> Array:
        return self._map(self._arithmetic("mul"), x, x)

    def integer_pow(self, x: Array) -> Array:
        exponent, one = self.params["y"], self.dtype.type(1)

        def power(base: Element) -> Element:
            size = operations.power(self._arithmetic("mul"), base, abs(exponent))
            return size if exponent > 0 else self._arithmetic("div")(one, size)

        return self._map(power if exponent else lambda _: one, x)

    def polynomial(self, x: Array, *terms: Array) -> Array:
        add, multiply = self._arithmetic("add"), self._arithmetic("mul")

        def horner(at: Element, *values: Element) -> Element:
            return functools.reduce(lambda y, term: add(multiply(y, at), term), reversed(values))

        return self._map(horner, x, *terms)

    # Operations that move elements.

    def empty(self) -> Array:
        return self._result(lambda _: self.dtype.type(0))

    empty2 = empty

    def iota(self) -> Array:
        convert = functools.partial(self.writer.apply, "convert_element_type", given=[INT])
        return self._result(lambda index: convert(self.dtype, index[self.params["dimension"]]))

    def broadcast_in_dim(self, x: Array) -> Array:
        axes = list(zip(self.params["broadcast_dimensions"], x.shape, strict=True))
        return self._result(lambda index: x.find(tuple(index[a] if n > 1 else 0 for a, n in axes)))

    def reshape(self, x: Array) -> Array:
        if self.params.get("dimensions") is not None:
            raise Untranslatable("it uses a reshape that also transposes")
        return self.squeeze(x)

    def squeeze(self, x: Array) -> Array:
        if x.memory is not None and not self.writer.is_small(self.shape):
            return self.writer.contents(x.memory, self.shape, self.dtype)
        writer, long = self.writer, [axis for axis, size in enumerate(x.shape) if size != 1]

        def find(index: Index) -> Element:
            kept = [(i, size) for i, size in zip(index, self.shape, strict=True) if size != 1]
            if [size for _, size in kept] != [x.shape[axis] for axis in long]:
                return x.find(writer.unravel(writer.ravel(index, self.shape), x.shape))
            rank = len(x.shape)
            return x.find(_merged(rank, long, tuple(i for i, _ in kept), (0,) * rank))

        return self._result(find)

    def transpose(self, x: Array) -> Array:
        order = self.params["permutation"]
        return self._result(lambda index: x.find(_merged(len(order), order, index, ())))

    def rev(self, x: Array) -> Array:
        def find(index: Index) -> Element:
            for axis in self.params["dimensions"]:
                back = self.writer.linear((x.shape[axis] - 1, 1), (index[axis], -1))
                index = _with(index, axis, back)
            return x.find(index)

        return self._result(find)

    def tile(self, x: Array) -> Array:
        wrap = functools.partial(self._index, "rem")
        return self._result(lambda index: x.find(tuple(map(wrap, index, x.shape))))

    def _index(self, name: str, index: Element, size: int) -> Element:
        if is_constant(index):
            return int(index) % size if name == "rem" else int(index) // size
        if size == 1:
            return 0 if name == "rem" else index
        return self.writer.apply(name, INT, index, size)

    def _part(self, x: Array, shape: Shape, starts: Index, strides: Sequence[int]) -> Array:
        def find(index: Index) -> Element:
            terms = zip(starts, index, strides, strict=True)
            return x.find(tuple(self.writer.linear((s, 1), (i, k)) for s, i, k in terms))

        return self.writer.array(shape, x.dtype, find)

    def slice(self, x: Array) -> Array:
        strides = self.params["strides"] or [1] * len(x.shape)
        return self._part(x, self.shape, self.params["start_indices"], strides)

    def split(self, x: Array) -> list[Array]:
        axis, rank = self.params["axis"], len(x.shape)
        starts = itertools.accumulate(map(int, self.params["sizes"]), initial=0)
        return [
            self._part(x, aval.shape, _with((0,) * rank, axis, start), [1] * rank)
            for aval, start in zip(self.avals, starts, strict=False)
        ]

    def unstack(self, x: Array) -> list[Array]:
        def find(place: int, index: Index) -> Element:
            return x.find(_with(index, self.params["axis"], place, replacing=0))

        return [self._result(functools.partial(find, place)) for place in range(len(self.avals))]

    def stack(self, *parts: Array) -> Array:
        axis = self.params["axis"]
        shape = _with(self.shape, axis, 1)
        rows = [Array(shape, x.dtype, lambda i, x=x: x.find(_with(i, axis))) for x in parts]  # type: ignore[misc]
        return self._joined(axis, rows)

    def concatenate(self, *parts: Array) -> Array:
        return self._joined(self.params["dimension"], parts)

    def _joined(self, axis: int, parts: Sequence[Array]) -> Array:
        writer = self.writer
        starts = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
        if writer.is_small(self.shape):
            elements = [writer.array(x.shape, x.dtype, x.find).registers for x in parts]
            return writer.from_registers(np.concatenate(elements, axis), self.dtype)  # type: ignore[arg-type]
        memory = writer.allocate(self.shape, self.dtype)
        for start, x in zip(starts, parts, strict=False):
            for index in writer.each(x.shape):
                place = _with(index, axis, writer.linear((index[axis], 1), (start, 1)))
                writer.store(memory, self.shape, place, x.find(index))
        return writer.contents(memory, self.shape, self.dtype)

    def pad(self, x: Array, filler: Array) -> Array:
        writer, padding = self.writer, self.params["padding_config"]

        def find(index: Index) -> Element:
            places, tests = [], [np.bool_(0 not in x.shape)]
            for at, size, (before, _, between) in zip(index, x.shape, padding, strict=True):
                step, shifted = int(between) + 1, writer.linear((at, 1), (int(before), -1))
                place, inside = self._clamped(shifted, (size - 1) * step)
                tests += [inside, writer.compare("eq", self._index("rem", place, step), 0)]
                places.append(self._index("div", place, step))
            if is_constant(inside := writer.all(tests)) and not inside:
                return filler.find(())
            return writer.where(x.dtype, inside, x.find(tuple(places)), filler.find(()))

        return self._result(find)

    # Operations with indexes that are computed. None ever leaves its array.

    def _clamped(self, start: Element, last: int, dtype: np.dtype = INT) -> tuple[Element, Element]:
        """The nearest index from 0 to `last`, and whether that is `start` itself."""
        if is_constant(start):
            return min(max(int(start), 0), last), np.bool_(0 <= start <= last)
        writer, top = self.writer, dtype.type(min(last, np.iinfo(dtype).max))
        low, high = writer.bounds.get(start, (-1, 0))
        within = low >= 0 and high <= last
        kept = start if within else writer.apply("clamp", dtype, dtype.type(0), start, top)
        place = (
            kept if dtype == INT else writer.apply("convert_element_type", INT, kept, given=[dtype])
        )
        inside = np.True_ if within else writer.compare("eq", kept, start, dtype)
        return place if top else 0, inside

    def _corner(self, x: Array, sizes: Shape, starts: Sequence[Array]) -> Index:
        room = [whole - size for whole, size in zip(x.shape, sizes, strict=True)]
        pairs = zip(starts, room, strict=True)
        return tuple(self._clamped(start.find(()), last, start.dtype)[0] for start, last in pairs)

    def dynamic_slice(self, x: Array, *starts: Array) -> Array:
        corner = self._corner(x, self.shape, starts)
        return self._ahead_of_updates(x, self._part(x, self.shape, corner, [1] * len(starts)))

    def _ahead_of_updates(self, whole: Array, part: Array) -> Array:
        """A small part is read at once, or an update of the whole would have to copy all of it."""
        little = 4 * math.prod(part.shape) <= math.prod(whole.shape)
        if little and part.registers is None and self.writer.may_write(whole):
            return self.writer.in_new_memory(part)
        return part

    def dynamic_update_slice(self, x: Array, new: Array, *starts: Array) -> Array:
        corner = self._corner(x, new.shape, starts)

        def place(index: Index) -> tuple[Index, Element]:
            pairs = zip(corner, index, strict=True)
            return tuple(self.writer.linear((c, 1), (i, 1)) for c, i in pairs), np.True_

        moving = [size for size, at in zip(x.shape, corner, strict=True) if not is_constant(at)]
        return self._updated(x, new, place, math.prod(moving), distinct=True)

    def _windowed(
        self, x: Array, starts: Array, window: Window, shape: Shape, index: Index
    ) -> tuple[Index, Element]:
        """Where an element of the slices lies in the operand, and whether its window fits."""
        which = tuple(i for axis, i in enumerate(index) if axis not in window.axes)
        spanned = [a for a in range(len(x.shape)) if a not in (*window.dropped, *window.batched)]
        place, sizes, fits = [0] * len(x.shape), [1] * len(x.shape), []
        for axis, source in zip(spanned, window.axes, strict=True):
            place[axis], sizes[axis] = index[source], shape[source]
        for axis, source in zip(window.batched, window.batched_starts, strict=True):
            place[axis] = which[source]
        for number, axis in enumerate(window.indexed):
            given = starts.find((*which, number))
            start, inside = self._clamped(given, x.shape[axis] - sizes[axis], starts.dtype)
            place[axis] = self.writer.linear((start, 1), (place[axis], 1))
            fits.append(inside)
        return tuple(place), self.writer.all(fits)

    def gather(self, x: Array, starts: Array) -> Array:
        window = Window(*self.params["dimension_numbers"])

        def find(index: Index) -> Element:
            place, fits = self._windowed(x, starts, window, self.shape, index)
            if self.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
                return x.find(place)
            filler = self.dtype.type(self.params["fill_value"])
            return self.writer.where(self.dtype, fits, x.find(place), filler)

        return self._ahead_of_updates(x, self._result(find))

    def scatter(self, x: Array, starts: Array, new: Array, operation: str | None = None) -> Array:
        window = Window(*self.params["dimension_numbers"])

        def place(index: Index) -> tuple[Index, Element]:
            found, fits = self._windowed(x, starts, window, new.shape, index)
            return found, np.True_ if self.params["mode"] == lax.GatherScatterMode.CLIP else fits

        fixed = starts.registers is not None and all(map(is_constant, starts.registers.flat))
        choices = 1 if fixed else math.prod(x.shape[axis] for axis in window.indexed)
        return self._updated(
            x, new, place, choices, operation, distinct=self.params["unique_indices"]
        )

    scatter_add = functools.partialmethod(scatter, operation="add")
    scatter_sub = functools.partialmethod(scatter, operation="sub")
    scatter_min = functools.partialmethod(scatter, operation="min")
    scatter_max = functools.partialmethod(scatter, operation="max")
    scatter_mul = functools.partialmethod(scatter, operation="mul")

    def _updated(
        self,
        x: Array,
        new: Array,
        place: Callable[[Index], tuple[Index, Element]],
        choices: int,
        operation: str | None = None,
        *,
        distinct: bool,
    ) -> Array:
        """`x` with each element of `new` at its place, of which it has so many `choices`.

        Unless the places are sure to be `distinct`, they are written in order.
        """
        writer = self.writer

        def combined(old: Callable[[], Element], index: Index) -> Element:
            value = new.find(index)
            return writer.apply(operation, x.dtype, old(), value) if operation else value

        small = writer.is_small(x.shape) and writer.is_small(new.shape)
        if small and choices <= writer.unrolling.choices and not writer.may_write(x):
            return self._updated_registers(x, new, place, combined)
        if self.writer.is_small(new.shape):
            new = writer.array(new.shape, new.dtype, new.find)
        memory, _ = writer.writable(x)
        writer.changed(memory)
        for index in writer.each(new.shape, distinct):
            at, wanted = place(index)
            old = functools.partial(writer.load, memory, writer.ravel(at, x.shape))
            writer.store(memory, x.shape, at, combined(old, index), wanted)
            writer.changed(memory)
        return writer.contents(memory, x.shape, x.dtype)

    def _updated_registers(
        self,
        x: Array,
        new: Array,
        place: Callable[[Index], tuple[Index, Element]],
        combined: Callable[[Callable[[], Element], Index], Element],
    ) -> Array:
        writer, elements = self.writer, self._result(x.find).registers
        assert elements is not None

        def candidates(at: Index) -> Iterator[Index]:
            pairs = zip(at, x.shape, strict=True)
            return itertools.product(*([int(i)] if is_constant(i) else range(n) for i, n in pairs))

        for index in np.ndindex(*new.shape):
            at, wanted = place(index)
            for there in candidates(at):
                same = [writer.compare("eq", *pair) for pair in zip(at, there, strict=True)]
                value = combined(functools.partial(elements.__getitem__, there), index)
                hit = writer.all([wanted, *same])
                elements[there] = writer.where(x.dtype, hit, value, elements[there])
        return writer.from_registers(elements, x.dtype)

    # Reductions, which add up in order unless a block of threads shares them.

    def _total(self, operation: str, shape: Shape, term: Callable[[Index], Element]) -> Element:
        combine = self._arithmetic(operation)
        if self.writer.is_small(shape) and 0 not in shape:
            return functools.reduce(combine, map(term, np.ndindex(*shape)))
        first = [_identity(operation, self.dtype)]
        return self.writer.fold(
            shape, [self.dtype], first, lambda s, i: [combine(*s, term(i))], operation
        )[0]

    def _reduce(self, operation: str, x: Array) -> Array:
        axes, rank = self.params["axes"], len(x.shape)
        shape = tuple(x.shape[axis] for axis in axes)
        return self._computed_once(
            lambda kept: self._total(
                operation, shape, lambda along: x.find(_merged(rank, axes, along, kept))
            )
        )

    def _cumulative(self, operation: str, x: Array) -> Array:
        axis, backward = self.params["axis"], self.params["reverse"]
        if not self.writer.is_small(x.shape):
            return self._cumulative_in_memory(operation, x)

        def find(index: Index) -> Element:
            end = x.shape[axis] - 1
            places = range(end, index[axis] - 1, -1) if backward else range(index[axis] + 1)
            terms = (x.find(_with(index, axis, place)) for place in places)
            return functools.reduce(self._arithmetic(operation), terms)

        return self._result(find)

    def _cumulative_in_memory(self, operation: str, x: Array) -> Array:
        writer, axis = self.writer, self.params["axis"]
        memory, last = writer.allocate(x.shape, x.dtype), x.shape[axis] - 1
        for others in writer.each(_with(x.shape, axis)):
            total = writer.variable(x.dtype, _identity(operation, x.dtype))
            with writer.counting(last + 1) as count:
                at = writer.linear((last, 1), (count, -1)) if self.params["reverse"] else count
                index = _with(others, axis, at, replacing=0)
                value = self._arithmetic(operation)(total, x.find(index))
                writer.store(memory, x.shape, index, value)
                writer.assign([x.dtype], [total], [value])
        return writer.contents(memory, x.shape, x.dtype)

    def dot_general(self, left: Array, right: Array) -> Array:
        (summed, batched), multiply = self.params["dimension_numbers"], self._arithmetic("mul")
        shape = tuple(left.shape[axis] for axis in summed[0])
        ends = len(batched[0]), len(left.shape) - len(shape)

        def term(index: Index, along: Index) -> Element:
            factors = []
            for side, x, own in ((0, left, index[ends[0] : ends[1]]), (1, right, index[ends[1] :])):
                axes = (*batched[side], *summed[side])
                found = x.find(_merged(len(x.shape), axes, (*index[: ends[0]], *along), own))
                if x.dtype != self.dtype:
                    found = self._arithmetic("convert_element_type")(found, given=[x.dtype])
                factors.append(found)
            return multiply(*factors)

        return self._computed_once(lambda i: self._total("add", shape, functools.partial(term, i)))

    def argmax(self, x: Array, beats: str = "gt") -> Array:
        """The first of the largest, where NaN is larger than any number."""
        writer, (axis,) = self.writer, self.params["axes"]

        def find(index: Index) -> Element:
            def element(place: Element) -> Element:
                return x.find(_with(index, axis, place, replacing=0))

            def compete(best: Sequence[Element], place: Index) -> list[Element]:
                value, test = element(place[0]), functools.partial(writer.compare, dtype=x.dtype)
                first_nan = writer.all([test("ne", value, value), test("eq", best[0], best[0])])
                wins = writer.apply("or", BOOL, test(beats, value, best[0]), first_nan)
                return [
                    writer.where(x.dtype, wins, value, best[0]),
                    writer.where(INT, wins, place[0], best[1]),
                ]

            _, found = writer.fold((x.shape[axis],), [x.dtype, INT], [element(0), 0], compete)
            return self._arithmetic("convert_element_type")(found, given=[INT])

        return self._computed_once(find)

    argmin = functools.partialmethod(argmax, beats="lt")
