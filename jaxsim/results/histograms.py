"""How many replicates are in each bin, with a bin for all that lies beyond either end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.model.arguments import LARGEST_COUNT, positive_count
from jaxsim.model.errors import Argument, ModelError
from jaxsim.model.values import Array, as_numbers, is_traced
from jaxsim.results.sums import module_of

_MOST_BINS = 2**24


class Histogram(NamedTuple):
    """Every replicate is counted once at each time. From a failure on, all numbers are -1.

    Attributes:
        times: The times at which it was taken.
        edges: Bin `i` has the values from `edges[i]` up to, but not including, `edges[i + 1]`.
        counts: `(times, bins)`.
        below: `(times,)`: the replicates below the first edge.
        above: `(times,)`: those at or above the last edge.

    Examples:
        >>> decay = js.Network({"X": 2}, [js.Reaction("X ->", rate=1)])
        >>> kept = {"save": "moments", "histograms": {"X": 3}}
        >>> run = js.simulate(decay, [0, 99], replicates=5, key=jax.random.key(0), **kept)
        >>> run.histogram("X").counts.tolist()
        [[0, 0, 5], [5, 0, 0]]
    """

    times: Any
    edges: Any
    counts: Any
    below: Any
    above: Any


class Binned(NamedTuple):
    """`counts` has `below` and `above` at its ends."""

    times: Any
    edges: Array
    counts: Any


def read_edges(given: Any, name: str) -> np.ndarray:
    what = Argument("histograms", key=name)
    if is_traced(given):
        raise ModelError(what, " cannot be traced; give plain numbers")
    edges = as_numbers(given, what)
    if not edges.ndim:
        return np.arange(positive_count(given, what, _MOST_BINS) + 1.0)
    if edges.ndim > 1 or len(edges) < 2 or not np.isfinite(edges).all() or min(np.diff(edges)) <= 0:
        raise ModelError(
            what, " must be a number of bins, or at least two finite edges in increasing order"
        )
    return edges


def thresholds(edges: np.ndarray, dtype: str) -> tuple[Any, Any]:
    """The edges for real values; and the largest count below each, unless those are -1, 0, 1..."""
    below = np.clip(np.ceil(edges) - 1, -1, LARGEST_COUNT).astype(np.int32)
    with np.errstate(over="ignore"):
        return edges.astype(dtype), None if (below == np.arange(len(below)) - 1).all() else below


def count_bins(values: jax.Array, limits: tuple[Any, Any], count: jax.Array) -> jax.Array:
    """Over the first `count` rows of `(rows, times)`."""
    if jnp.issubdtype(values.dtype, jnp.floating):
        bins, missing = jnp.searchsorted(limits[0], values, side="right"), jnp.isnan(values)
    elif limits[1] is None:
        bins, missing = jnp.minimum(values, len(limits[0]) - 1) + 1, values < 0
    else:
        bins, missing = jnp.searchsorted(limits[1], values, side="left"), values < 0
    row, time = (jax.lax.broadcasted_iota(jnp.int32, values.shape, axis) for axis in (0, 1))
    counts = jnp.zeros((values.shape[1], len(limits[0]) + 1), jnp.int32)
    counts = counts.at[time, bins].add((row < count).astype(jnp.int32))
    return jnp.where((missing & (row < count)).any(0)[:, None], -1, counts)


def add_bins(first: Any, second: Any) -> Any:
    return module_of(first, second).where((first < 0) | (second < 0), -1, first + second)
