"""A history given by samples."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.model.errors import ModelError
from jaxsim.model.values import as_numbers, is_traced


class History:
    """Sampled values joined by straight lines. `history(t)` maps each name to its value at `t`.

    A time given twice is a jump, and the value there is the later one. Outside the samples the
    value is NaN, so a solve that reaches further back fails.

    Args:
        times: In increasing order.
        values: For each state, an array with a row for each time.
    """

    def __init__(self, times: Any, values: Mapping[str, Any]) -> None:
        self._times = times = as_numbers(times, "the times of a History")
        if times.ndim != 1 or len(times) < 2:
            raise ModelError("a History needs a list of at least two times")
        if not is_traced(times) and not (np.isfinite(times).all() and (np.diff(times) >= 0).all()):
            raise ModelError("the times of a History must be finite and in increasing order")
        if not isinstance(values, Mapping):
            raise ModelError(f"the values of a History must map names to arrays, not {values!r}")
        self._values = {name: as_numbers(rows, repr(name)) for name, rows in values.items()}
        for name, rows in self._values.items():
            if rows.shape[:1] != times.shape:
                raise ModelError(f"{name!r} has shape {rows.shape}; expected {len(times)} rows")

    def __call__(self, t: Any, p: Any = None) -> dict[str, jax.Array]:
        t = jnp.asarray(t, float)
        if t.ndim:
            return jax.vmap(self)(t)
        times = jnp.asarray(self._times, t.dtype)
        after = jnp.clip(jnp.searchsorted(times, t, side="right"), 1, len(times) - 1)
        width = times[after] - times[after - 1]
        part = jnp.where(width > 0, (t - times[after - 1]) / jnp.where(width > 0, width, 1), 1)
        rounding = 16 * jnp.finfo(t.dtype).eps * jnp.abs(times).max()
        # With `clip`, since a comparison would be a switch that the solver holds during a step.
        outside = jnp.clip(t, times[0] - rounding, times[-1] + rounding) != t
        part = jnp.where(outside, jnp.nan, part)
        tables = {name: jnp.asarray(rows, t.dtype) for name, rows in self._values.items()}
        return {
            name: rows[after - 1] + part * (rows[after] - rows[after - 1])
            for name, rows in tables.items()
        }
