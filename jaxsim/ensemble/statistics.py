"""Means and standard deviations from exact sums.

`n sum(x^2) - sum(x)^2` is formed in long whole numbers, so nothing is lost when its terms cancel.
A long number has its digits along the last axis, lowest first, and they may be negative.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.sums import BITS, Tally, module_of, terms

_MASK = 2**BITS - 1
_WORD_DIGITS = 5


class Statistics(NamedTuple):
    """All are NaN from a failure on. On the host they are in double precision."""

    mean: Any
    std: Any
    min: Any
    max: Any


def statistics(found: Tally, replicates: int, ddof: Any = 0) -> Statistics:
    xp, digits = module_of(found), found.digits
    dtype = np.float64 if xp is np else jnp.result_type(float)
    high, low = found.high, found.low
    parts = [low & _MASK, low >> BITS, high & _MASK, (high >> BITS) & _MASK, high >> 2 * BITS]
    first, second = (_settled(xp.concatenate(parts, -1) @ each, xp) for each in _places(digits))
    spread = sum(
        _raised(second, place, xp) * ((replicates >> BITS * place) & _MASK) for place in range(3)
    ) - sum(_raised(first, place, xp) * first[..., place, None] for place in range(digits + 4))

    lowest, highest = found.lowest.astype(dtype), found.highest.astype(dtype)
    with np.errstate(all="ignore"):
        fraction, exponent = _rounded(first, dtype, xp)
        mean = xp.ldexp(fraction / float(replicates), exponent + BITS * (found.top - digits))
        fraction, exponent = _rounded(_settled(spread, xp), dtype, xp)
        freedom = float(replicates) * (replicates - ddof if replicates > ddof else np.nan)
        root = xp.sqrt(fraction * (1 + (exponent & 1)).astype(dtype) / freedom)
        std = xp.ldexp(root, (exponent >> 1) + BITS * (found.top - digits))
        finite = xp.isfinite(lowest) & xp.isfinite(highest)
        # The clip gives a value that never varies its own last digit.
        mean = xp.where(finite, xp.clip(mean, lowest, highest), lowest + highest)
    failed = lowest < 0 if found.lowest.dtype.kind == "i" else xp.isnan(mean)
    each = (mean, xp.where(finite, std, np.nan), lowest, highest)
    return Statistics(*(xp.where(failed, np.nan, values) for values in each))


@functools.cache
def _places(digits: int) -> np.ndarray:
    """What each digit of each sum adds to the sum of values, and to the sum of squares."""
    matrices = np.zeros((2, _WORD_DIGITS, len(terms(digits)), 2 * digits + 8), np.int32)
    for index, (i, j) in enumerate(terms(digits)):
        power, weight = (2 * digits - i - j, 2 - (i == j)) if i else (digits - j, 1)
        for place in range(_WORD_DIGITS):
            matrices[int(i > 0), place, index, power + place] = weight
    return matrices.reshape(2, -1, matrices.shape[-1])


def _raised(number: Any, places: int, xp: Any) -> Any:
    return xp.pad(number, [(0, 0)] * (number.ndim - 1) + [(places, 0)])[..., : number.shape[-1]]


def _settled(number: Any, xp: Any) -> Any:
    """With no digit much beyond half the base, so that the leading one outweighs the rest."""
    for _ in range(2):
        carry = (number + 2 ** (BITS - 1)) >> BITS
        number = number - (carry << BITS) + _raised(carry, 1, xp)
    return number


def _rounded(number: Any, dtype: Any, xp: Any) -> tuple[Any, Any]:
    """A float, and the exponent of two that scales it: the number may be too large for one."""
    places = np.arange(number.shape[-1], dtype=np.int32)
    worth = xp.asarray((0.5 ** (BITS * places)).astype(dtype))
    places = np.expand_dims(places, tuple(range(number.ndim - 1)))
    leading = xp.where(number != 0, places, 0).max(-1)
    scaled = number.astype(dtype) * worth[xp.maximum(leading[..., None] - places, 0)]
    return scaled.sum(-1), BITS * leading
