"""Arrays whose sizes are rounded up, or that are cut on the host, so that little is compiled.

Compiled code is for one shape. That holds for a slice or a reshape outside `jit` too, and compiling
one takes longer than most small runs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsim.model.values import Array, array_module, is_traced

MOST_ROUNDED_BYTES = 2**28  # Beyond this the memory counts, and compiling does not.
_Kind = TypeVar("_Kind", bound=Array)


def rounded_up(size: int, fewest: int = 1) -> int:
    """The next of 4, 5, 6, 7, 8, 10, 12, 14, 16, 20 and so on, which adds less than a quarter."""
    stride = 1 << max(size.bit_length() - 3, 0)
    return max(-(-size // stride) * stride, fewest)


def generously(size: int, fewest: int) -> int:
    """For what costs little: a power of two up to 128, and beyond that as `rounded_up`."""
    return max(1 << (size - 1).bit_length(), fewest) if size <= 128 else rounded_up(size)


def padded(values: Array, size: int, axis: int = 0, blank: float | None = None) -> Array:
    """With `size` entries along an axis. The new ones are `blank`, or else repeat the last."""
    if values.shape[axis] == size:
        return values
    widths, xp = [(0, 0)] * values.ndim, array_module(values)
    widths[axis] = (0, size - values.shape[axis])
    if blank is None:
        return xp.pad(values, widths, "edge")
    return xp.pad(values, widths, constant_values=blank)


def is_on_host(values: Array) -> bool:
    """Whether NumPy can read it in place."""
    if isinstance(values, jax.Array):
        return not is_traced(values) and [x.platform for x in values.devices()] == ["cpu"]
    return True


def by_numpy(function: Callable[[Any], Any], values: _Kind) -> _Kind:
    """A function that takes either kind of array, applied on the host if `values` is there.

    The result is of the same kind as `values`, and on the same device.
    """
    if not (isinstance(values, jax.Array) and is_on_host(values)):
        return function(values)
    with jax.default_device(*values.devices()), jax.enable_x64(True):
        return jax.device_put(function(np.asarray(values)))


def as_callers_floats(values: Array) -> jax.Array:
    """On a device, and no wider than JAX's setting allows."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    found = values if values.dtype == dtype else by_numpy(lambda x: x.astype(dtype), values)
    return found if isinstance(found, jax.Array) else jax.device_put(found)
