"""JAX's elementwise operations as LLVM instructions, with XLA's results in the corner cases.

The instructions are those of https://llvm.org/docs/LangRef.html, on numbers or on vectors of them.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from jaxsim.backend import lane_functions
from jaxsim.backend.operations import LIBRARY, Element, Untranslatable

_BOOL = np.dtype(np.bool_)
_OF_REALS = {"add": "fadd", "add_any": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_OF_WHOLES = {x: x for x in ("add", "sub", "mul", "and", "or", "xor")} | {"add_any": "add"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_INTRINSICS = {"abs": "fabs", "ceil": "ceil", "floor": "floor", "sqrt": "sqrt"}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}


def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    """LLVM's name for a number of this type, or for a vector of them."""
    real = {"float32": "float", "float64": "double"}.get(dtype.name)
    single = real or ("i1" if dtype == _BOOL else f"i{8 * dtype.itemsize}")
    return single if lanes == 1 else f"<{lanes} x {single}>"


def literal(value: Element, dtype: np.dtype, lanes: int = 1) -> str:
    """A constant with exactly this value, in every lane."""
    if dtype.kind == "f":
        single = f"0x{np.float64(value).view(np.uint64):016X}"
    elif dtype == _BOOL:
        single = "true" if value else "false"
    else:
        single = str(np.asarray(value).astype(f"i{dtype.itemsize}"))
    return single if lanes == 1 else f"splat ({type_of(dtype)} {single})"


@dataclass
class Arithmetic:
    """Writes operations on so many `lanes` of one type.

    Attributes:
        emit: Writes an instruction, and gives the name of its result.
        functions: Collects the declaration or definition of each function that is called.
        fuses: Whether LLVM may fuse products with sums. That is faster, but the last bit of a
            result then depends on the code around it.
    """

    emit: Callable[[str], str]
    functions: dict[str, str]
    dtype: np.dtype
    lanes: int
    fuses: bool = False

    @functools.cached_property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def of(self, dtype: np.dtype) -> "Arithmetic":
        return Arithmetic(self.emit, self.functions, dtype, self.lanes, self.fuses)

    def number(self, value: object) -> str:
        return literal(value, self.dtype, self.lanes)

    def binary(self, instruction: str, a: str, b: str) -> str:
        return self.emit(f"{instruction} {self.type} {a}, {b}")

    def where(self, condition: str, yes: str, no: str) -> str:
        kind = type_of(_BOOL, self.lanes)
        return self.emit(f"select {kind} {condition}, {self.type} {yes}, {self.type} {no}")

    def compare(self, name: str, a: str, b: str) -> str:
        if self.dtype.kind == "f":
            return self.binary("fcmp une" if name == "ne" else f"fcmp o{name}", a, b)
        sign = "" if name in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
        return self.binary(f"icmp {sign}{name}", a, b)

    def cast(self, instruction: str, x: str, new: np.dtype) -> str:
        return self.emit(f"{instruction} {self.type} {x} to {type_of(new, self.lanes)}")

    def _suffix(self) -> str:
        kind = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else type_of(self.dtype)
        return kind if self.lanes == 1 else f"v{self.lanes}{kind}"

    def call(self, function: str, *x: str, returns: str | None = None) -> str:
        head = f"{returns or self.type} @{function}"
        self.functions.setdefault(function, f"declare {head}({', '.join([self.type] * len(x))})")
        return self.emit(f"call {head}({', '.join(f'{self.type} {each}' for each in x)})")

    def multiply_add(self, a: str, b: str, c: str) -> str:
        """a b + c, which a processor that can fuse the two always does."""
        return self.call(f"llvm.fmuladd.{self._suffix()}", a, b, c)

    def library(self, name: str, *x: str) -> str:
        """A function of C's library, called for one lane after another."""
        name += "f" if self.dtype == np.float32 else ""
        if self.lanes == 1:
            return self.call(name, *x)
        each, lines, last = f"lanes.{name}", list[str](), "poison"

        def emit(instruction: str) -> str:
            lines.append(f"  %r{len(lines)} = {instruction}\n")
            return f"%r{len(lines) - 1}"

        if each not in self.functions:
            single, given = Arithmetic(emit, self.functions, self.dtype, 1), ("%a", "%b")[: len(x)]
            for lane in range(self.lanes):
                own = [emit(f"extractelement {self.type} {a}, i32 {lane}") for a in given]
                found = f"{single.type} {single.call(name, *own)}"
                last = emit(f"insertelement {self.type} {last}, {found}, i32 {lane}")
            head = f"{self.type} @{each}({', '.join(f'{self.type} {a}' for a in given)}) #0"
            body = f"{''.join(lines)}  ret {self.type} {last}"
            self.functions[each] = f"define internal {head} {{\n{body}\n}}"
        return self.call(each, *x)

    def extreme(self, name: str, a: str, b: str) -> str:
        """The larger or the smaller, or NaN if either is."""
        found = self.where(self.compare("gt" if name == "max" else "lt", a, b), a, b)
        return self.where(self.compare("ne", a, a), a, found) if self.dtype.kind == "f" else found

    def converted(self, x: str, new: np.dtype) -> str:
        old, target = self.dtype, self.of(new)
        if new == _BOOL:
            return self.compare("ne", x, self.number(0))
        if old.kind == "f" and new.kind != "f":  # XLA saturates, and takes NaN to zero.
            name = f"llvm.fpto{'s' if new.kind == 'i' else 'u'}i.sat.{target._suffix()}"
            return self.call(f"{name}.{self._suffix()}", x, returns=target.type)
        if old.kind != "f" and new.kind == "f":
            return self.cast("sitofp" if old.kind == "i" else "uitofp", x, new)
        if self.type == target.type:
            return x
        if new.itemsize < old.itemsize:
            return self.cast("fptrunc" if old.kind == "f" else "trunc", x, new)
        return self.cast({"f": "fpext", "i": "sext"}.get(old.kind, "zext"), x, new)

    def apply(self, name: str, params: Mapping[str, object], result: np.dtype, *x: str) -> str:
        """The primitive `name`, whose first operand has this type."""
        if name == "copy":
            return x[0]
        if name == "select_n" and self.dtype == _BOOL:
            return self.of(result).where(x[0], x[2], x[1])
        if name == "select_n":
            found = x[-1]
            for index, case in reversed(list(enumerate(x[1:-1]))):
                chosen = self.compare("le", x[0], self.number(index))
                found = self.of(result).where(chosen, case, found)
            return found
        if name == "convert_element_type":
            return self.converted(x[0], result)
        if name == "bitcast_convert_type" and result.itemsize == self.dtype.itemsize:
            return self.cast("bitcast", x[0], result)
        if name in ("max", "min"):
            return self.extreme(name, *x)
        if name == "clamp":
            return self.extreme("min", self.extreme("max", x[0], x[1]), x[2])
        if name in _COMPARISONS:
            return self.compare(name, *x)
        if name == "sign":
            below = self.where(self.compare("lt", x[0], self.number(0)), self.number(-1), x[0])
            return self.where(self.compare("gt", x[0], self.number(0)), self.number(1), below)
        if self.dtype.kind == "f":
            return self._real(name, params, *x)
        return self._whole(name, *x)

    def _real(self, name: str, params: Mapping[str, object], a: str, *b: str) -> str:
        one = self.number(1)
        if name in _OF_REALS:
            return self.binary(_OF_REALS[name] + " contract" * self.fuses, a, *b)
        if name in _INTRINSICS:
            return self.call(f"llvm.{_INTRINSICS[name]}.{self._suffix()}", a)
        if name == "round":  # Method 0 rounds a half away from zero, and 1 to the even neighbour.
            which = "rint" if params.get("rounding_method") else "round"
            return self.call(f"llvm.{which}.{self._suffix()}", a)
        if name in ("log", "exp") and self.dtype == np.float32:
            return (lane_functions.log if name == "log" else lane_functions.exp)(self, a)
        if name == "erf_inv":
            return lane_functions.erf_inv(self, a)
        if name in LIBRARY or name in ("pow", "rem"):
            return self.library("fmod" if name == "rem" else name, a, *b)
        if name == "neg":
            return self.emit(f"fneg {self.type} {a}")
        if name == "is_finite":
            return self.compare("lt", self._real("abs", {}, a), self.number(np.inf))
        if name == "rsqrt":
            return self.binary("fdiv", one, self._real("sqrt", {}, a))
        if name == "logistic":
            falling = self._real("exp", {}, self._real("neg", {}, a))
            return self.binary("fdiv", one, self.binary("fadd", one, falling))
        if name in ("lt_to", "le_to"):
            whole = self.of(np.dtype(f"i{self.dtype.itemsize}"))
            ranks = (whole._rank(self.cast("bitcast", each, whole.dtype)) for each in (a, *b))
            return whole.compare(name[:2], *ranks)
        raise Untranslatable(f"it uses {name!r}")

    def _rank(self, bits: str) -> str:
        """An integer that sorts as the float with these bits does in IEEE 754's total order."""
        flipped = self.binary("xor", bits, self.number(np.iinfo(self.dtype).max))
        return self.where(self.compare("lt", bits, self.number(0)), flipped, bits)

    def _whole(self, name: str, a: str, b: str = "", c: str = "") -> str:
        zero, ones = self.number(0), self.number(-1)
        if name in _OF_WHOLES:
            return self.binary(_OF_WHOLES[name], a, b)
        if name == "digit":
            return self.binary("urem", self.binary("udiv", a, b), c)
        if name == "not":
            return self.binary("xor", a, ones)
        if name == "neg":
            return self.binary("sub", zero, a)
        if name == "abs":
            return self.where(self.compare("lt", a, zero), self.binary("sub", zero, a), a)
        if name in ("lt_to", "le_to"):
            return self.compare(name[:2], a, b)
        if name in _SHIFTS:
            last = self.number(8 * self.dtype.itemsize - 1)
            within = self.binary("icmp ule", b, last)
            found = self.binary(_SHIFTS[name], a, self.where(within, b, last))
            return found if name == "shift_right_arithmetic" else self.where(within, found, zero)
        if name in ("div", "rem"):
            return self._divided(name, a, b)
        raise Untranslatable(f"it uses {name!r}")

    def _divided(self, name: str, a: str, b: str) -> str:
        """The processor would trap on a divisor of 0, and on the least integer over -1."""
        zero, one, ones = map(self.number, (0, 1, -1))
        by_zero, signed = self.compare("eq", b, zero), self.dtype.kind == "i"
        negates = self.compare("eq", b, ones) if signed else by_zero
        safe = self.where(by_zero, one, self.where(negates, one, b))
        found = self.binary(f"{'s' if signed else 'u'}{name}", a, safe)
        if name == "rem":
            return self.where(by_zero, a, found)
        return self.where(by_zero, ones, self.where(negates, self.binary("sub", zero, a), found))
