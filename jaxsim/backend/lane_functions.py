"""The functions that a stochastic step needs, as LLVM instructions on whole vectors.

C's library would take one lane at a time, and every step has a logarithm.
"""

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxsim.backend.lane_operations import Arithmetic

_INT = np.dtype(np.int32)
# The first has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 355 / 512, math.log(2) - 355 / 512
# Of `erf_inv`: the range of w, and then two of its root. Single precision never reaches the last.
_PIECES = ((0, 6.25), (2.5, 4), (4, 6.1))


def _number(real: "Arithmetic", value: float) -> str:
    return real.number(real.dtype.type(value))


def _polynomial(real: "Arithmetic", x: str, coefficients: Iterable[str]) -> str:
    """By Horner's rule, from the highest power."""
    return functools.reduce(lambda total, each: real.multiply_add(total, x, each), coefficients)


def log(real: "Arithmetic", x: str) -> str:
    """In single precision. With x = 2^k (1 + f) and s = f / (2 + f),

    ln x = k ln 2 + 2 atanh s = k ln 2 + f + s (2 s^2 / 3 + 2 s^4 / 5 + ... - f).
    """
    whole, number = real.of(_INT), functools.partial(_number, real)
    least = whole.number(np.float32(0.5**0.5).view(np.int32))  # of 1 + f
    above = whole.binary("sub", real.cast("bitcast", x, _INT), least)
    k = whole.converted(whole.binary("ashr", above, whole.number(23)), real.dtype)
    bits = whole.binary("add", whole.binary("and", above, whole.number(2**23 - 1)), least)
    f = real.binary("fsub", whole.cast("bitcast", bits, real.dtype), number(1))
    s = real.binary("fdiv", f, real.binary("fadd", f, number(2)))
    terms = [*(number(2 / n) for n in (9, 7, 5, 3)), real.apply("neg", {}, real.dtype, f)]
    found = real.multiply_add(s, _polynomial(real, real.binary("fmul", s, s), terms), f)
    for part in (_LN2_LOW, _LN2_HIGH):
        found = real.multiply_add(k, number(part), found)
    # Like XLA, it takes a subnormal number for zero.
    edge = real.where(real.compare("ge", x, number(0)), number(-np.inf), number(np.nan))
    found = real.where(real.compare("ge", x, number(2.0**-126)), found, edge)
    return real.where(real.compare("eq", x, number(np.inf)), x, found)


def exp(real: "Arithmetic", x: str) -> str:
    """In single precision, as 2^k exp(r), where r = x - k ln 2 is small enough for the series."""
    whole, number = real.of(_INT), functools.partial(_number, real)
    r = real.apply("clamp", {}, real.dtype, number(-104), x, number(89))
    doublings = real.binary("fmul", r, number(1 / math.log(2)))
    k = real.apply("round", {"rounding_method": 1}, real.dtype, doublings)
    for part in (_LN2_HIGH, _LN2_LOW):
        r = real.multiply_add(k, number(-part), r)
    found = _polynomial(real, r, [number(1 / math.factorial(n)) for n in range(7, -1, -1)])
    power = real.cast("fptosi", real.where(real.compare("eq", k, k), k, number(0)), _INT)
    half = whole.binary("ashr", power, whole.number(1))
    for share in (half, whole.binary("sub", power, half)):  # 2^k whole may be out of range.
        bits = whole.binary("shl", whole.binary("add", share, whole.number(127)), whole.number(23))
        found = real.binary("fmul", found, whole.cast("bitcast", bits, real.dtype))
    return found


def erf_inv(real: "Arithmetic", y: str) -> str:
    """y times a polynomial in w = -ln(1 - y^2) or, in the tails, in the root of w.

    The form is that of Giles (2012, GPU Computing Gems Jade Edition, chapter 10).
    """
    number, double = functools.partial(_number, real), real.dtype == np.float64

    def call(name: str, x: str) -> str:
        return real.apply(name, {}, real.dtype, x)

    rest = real.binary("fmul", *(real.binary(sign, number(1), y) for sign in ("fadd", "fsub")))
    w = call("neg", call("log", rest))
    root, pieces = call("sqrt", call("abs", w)), _PIECES if double else _PIECES[:2]
    beyond = [real.compare("ge", root, number(low)) for low, _ in pieces[1:]]

    def chosen(by_piece: Iterable[float]) -> str:
        found, *others = map(number, by_piece)
        for condition, other in zip(beyond, others, strict=True):
            found = real.where(condition, other, found)
        return found

    t = real.binary("fsub", real.where(beyond[0], root, w), chosen(np.mean(pieces, 1)))
    fits = [_fitted(piece, 24 if double else 10) for piece in pieces]
    found = _polynomial(real, t, map(chosen, np.transpose(fits)))
    found = real.where(real.compare("eq", rest, number(0)), number(np.inf), found)
    return real.binary("fmul", found, y)


@functools.cache
def _fitted(piece: tuple[float, float], degree: int) -> np.ndarray:
    """erfinv(y) / y in powers of the distance from the piece's middle, the highest first."""
    from scipy import special

    middle, half = np.mean(piece), (piece[1] - piece[0]) / 2

    def ratio(t: np.ndarray) -> np.ndarray:
        w = (middle + half * t) ** (2 if piece[0] else 1)
        y = np.sqrt(-np.expm1(-w))
        return np.where(y < 0.5, special.erfinv(y), special.erfcinv(np.exp(-w) / (1 + y))) / y

    chebyshev = np.polynomial.chebyshev
    nodes = chebyshev.chebpts1(degree + 1)
    powers = chebyshev.cheb2poly(chebyshev.chebfit(nodes, ratio(nodes), degree))
    powers = np.pad(powers, (0, degree + 1 - len(powers)))  # NumPy drops any last zeros.
    return (powers / half ** np.arange(degree + 1))[::-1]
