"""The bounds of the free parameters, mapped to the unit cube in which the optimiser works.

A parameter whose bounds are above zero is mapped on a log scale.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.keys import typed_key
from jaxsim.model.arguments import positive_count
from jaxsim.model.errors import Argument, ModelError, require_known
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array, shape_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bounds:
    """The free parameters' names and limits, and the map from the unit cube to their values."""

    low: np.ndarray
    high: np.ndarray
    names: tuple[str, ...] = field(metadata={"static": True})
    linear: tuple[int, ...] = field(default=(), metadata={"static": True})  # though above zero

    def logged(self) -> np.ndarray:
        """Which parameters are on a log scale."""
        return (self.low > 0) & ~np.isin(np.arange(len(self.names)), self.linear)

    def extended(self, limits: Mapping[str, tuple[float, float]]) -> "Bounds":
        """With these after its own."""
        low, high = np.reshape(list(limits.values()), (-1, 2)).T
        names = *self.names, *limits
        return Bounds(np.r_[self.low, low], np.r_[self.high, high], names, self.linear)

    def _ends(self, xp: ModuleType) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        logged = self.logged()
        low, high = (
            xp.where(logged, xp.log(xp.where(logged, end, 1)), end) for end in (self.low, self.high)
        )
        return logged, low, high - low

    def values(self, point: Array, xp: ModuleType = np) -> np.ndarray:
        """The parameters at a point of the unit cube."""
        logged, low, width = self._ends(xp)
        scaled = low + width * point
        return xp.where(logged, xp.exp(xp.where(logged, scaled, 0)), scaled)

    def named(self, point: jax.Array) -> dict[str, jax.Array]:
        return dict(zip(self.names, self.values(point, jnp), strict=True))

    def point(self, values: np.ndarray) -> np.ndarray:
        logged, low, width = self._ends(np)
        with np.errstate(all="ignore"):
            return (np.where(logged, np.log(values), values) - low) / width

    def slopes(self, point: np.ndarray) -> np.ndarray:
        """How fast each value changes along its side of the unit cube."""
        logged, _, width = self._ends(np)
        return width * np.where(logged, self.values(point), 1)


def read_bounds(
    free: Mapping[str, tuple[float, float]],
    declared: Mapping[str, Expression | Array],
    fixed: Collection[str] = (),
) -> Bounds:
    """The argument `free`, checked against the names that are `declared` and those given values."""
    if not isinstance(free, Mapping) or not free:
        raise ModelError(
            Argument("free"), " must map at least one name to its bounds, as in {'tau': (1, 20)}"
        )
    require_known(free, declared, "parameter or species", Argument("free"))
    limits = {}
    for name, given in free.items():
        if shape_of(declared[name]):
            raise ModelError(
                Argument("free"), f": {name!r} is an array, and only single numbers can be fitted"
            )
        if name in fixed:
            raise ModelError(f"{name!r} is both free and given a fixed value, or a covariate")
        try:
            low, high = map(float, given)
        except (TypeError, ValueError):
            low = high = math.nan
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ModelError(f"the bounds of {name!r} must be two finite numbers, not {given!r}")
        if low >= high:
            raise ModelError(
                f"the bounds of {name!r} are reversed or equal: {low:g} is not below {high:g}"
            )
        limits[name] = (low, high)
    lows, highs = np.array(list(limits.values())).T
    return Bounds(lows, highs, tuple(limits))


def starting_points(
    bounds: Bounds, declared: Mapping[str, Expression | Array], key: jax.Array, starts: int
) -> np.ndarray:
    """A Latin hypercube. Its first point has the `declared` values, where they are in bounds."""
    count = positive_count(starts, "starts", 100_000)
    order, within = jax.random.uniform(typed_key(key), (2, count, len(bounds.names)))
    points = (np.argsort(order, axis=0) + np.asarray(within)) / count
    values = [declared.get(name) for name in bounds.names]
    own = bounds.point(
        np.array([v if isinstance(v, np.ndarray) else np.nan for v in values], float)
    )
    points[0] = np.where((own >= 0) & (own <= 1), own, points[0])
    return points
