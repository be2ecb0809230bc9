"""The parameter table: bounds, scales and priors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from jaxsim.model.values import Array
from jaxsim.petab.files import Row

# What a logarithm is divided by, on each scale that has one.
BASES = {"lin": None, "log": 1.0, "log10": math.log(10)}


def _rayleigh(x: Array, scale: float) -> jax.Array:
    return jnp.log(x / scale**2) - (x / scale) ** 2 / 2


class _Family(NamedTuple):
    name: str  # in SciPy
    log_density: Callable[..., jax.Array]
    arguments: Callable[..., dict[str, float]]  # from PEtab's


_FAMILIES = {
    "uniform": _Family("uniform", stats.uniform.logpdf, lambda a, b: {"loc": a, "scale": b - a}),
    "normal": _Family("norm", stats.norm.logpdf, lambda a, b: {"loc": a, "scale": b}),
    "laplace": _Family("laplace", stats.laplace.logpdf, lambda a, b: {"loc": a, "scale": b}),
    "cauchy": _Family("cauchy", stats.cauchy.logpdf, lambda a, b: {"loc": a, "scale": b}),
    "chisquare": _Family("chi2", stats.chi2.logpdf, lambda a: {"df": a}),
    "exponential": _Family("expon", stats.expon.logpdf, lambda a: {"scale": a}),
    "gamma": _Family("gamma", stats.gamma.logpdf, lambda a, b: {"a": a, "scale": b}),
    "rayleigh": _Family("rayleigh", _rayleigh, lambda a: {"scale": a}),
}
# For each of PEtab's names, the family, and what has that distribution.
_PRIORS = {name: (name, "value") for name in _FAMILIES} | {
    spelled: (name, of)
    for name in ("uniform", "normal", "laplace")
    for spelled, of in (
        (f"log-{name}", "logarithm"),
        (f"log{name.title()}", "logarithm"),
        (f"parameterScale{name.title()}", "scaled"),
    )
}


class Prior:
    """A distribution, cut off at a parameter's bounds.

    Attributes:
        limits: The least and the greatest value that it allows.
    """

    def __init__(self, name: str, given: list[float], scale: str, low: float, high: float) -> None:
        import scipy.stats

        family, of = _PRIORS[name]
        self._base = {"value": None, "logarithm": 1.0, "scaled": BASES[scale]}[of]
        # Version 1's priors on a parameter's scale are densities of the scaled value.
        self._has_jacobian, self._family = of == "logarithm", _FAMILIES[family]
        with np.errstate(divide="ignore"):
            given = list(np.log(given)) if (family, of) == ("uniform", "logarithm") else given
            self._arguments = self._family.arguments(*given)
            self._frozen = getattr(scipy.stats, self._family.name)(**self._arguments)
            inner = self._inner(np.array([low, high]), np)
            # In the upper tail, the share that lies above keeps the digits that the rest loses.
            self._is_upper = self._frozen.cdf(inner[0]) > 0.5
            self._shares = -self._frozen.sf(inner) if self._is_upper else self._frozen.cdf(inner)
        ends = self._outer(np.array(self._frozen.support()))
        ends = np.where(np.isclose(ends, [low, high], 1e-12, 0), [low, high], ends).tolist()
        self.limits = (max(ends[0], low), min(ends[1], high))
        self.is_valid, self.is_flat = self._shares[0] < self._shares[1], family == "uniform"
        self.is_constant = self.is_flat and not self._has_jacobian
        self.has_a_kink = family == "laplace"

    def _inner(self, value: Array, xp: Any) -> Array:
        return xp.log(xp.maximum(value, 0)) / self._base if self._base else value

    def _outer(self, inner: np.ndarray) -> np.ndarray:
        return np.exp(inner * self._base) if self._base else inner

    def log_density(self, value: Array) -> jax.Array:
        """Within the bounds."""
        if self.is_flat:  # Rounding must not put a bound outside it.
            found = jnp.zeros_like(value) - math.log(self._arguments["scale"])
        else:
            found = self._family.log_density(self._inner(value, jnp), **self._arguments)
        found -= math.log(self._shares[1] - self._shares[0])
        return found - jnp.log(value) if self._has_jacobian else found

    def quantile(self, share: np.ndarray) -> np.ndarray:
        low, high = self._shares
        share = low + share * (high - low)
        return self._outer(self._frozen.isf(-share) if self._is_upper else self._frozen.ppf(share))


class Parameter(NamedTuple):
    """A row of the table. Only one that is estimated has the fields after `nominal`."""

    row: Row
    nominal: float
    limits: tuple[float, float] | None = None
    scale: str = "lin"
    prior: Prior | None = None
    for_starts: Prior | None = None


def read_parameter(row: Row, version: int) -> Parameter:
    """A parameter of version 2 has no scale, and is searched on a log scale if it is above zero."""
    estimated = row["estimate"].lower().removesuffix(".0")
    if estimated not in ("0", "1", "true", "false"):
        row.refuse("estimate", "it must be 0 or 1" if version == 1 else "it must be true or false")
    if estimated in ("0", "false"):
        return Parameter(row, row.real("nominalValue"))
    low, high = row.real("lowerBound"), row.real("upperBound")
    if not low < high:
        row.refuse("upperBound", f"{high:g} is not above {low:g}")
    scale = row.choice("parameterScale", BASES) if version == 1 else "log" if low > 0 else "lin"
    if scale != "lin" and low <= 0:
        row.refuse("lowerBound", "a parameter on a log scale needs a bound above zero")

    def prior(kind: str, numbers: str) -> Prior | None:
        if not (row[kind] or row[numbers]):
            return None
        name = row.choice(kind, _PRIORS, "parameterScaleUniform")
        try:
            found = Prior(name, row.numbers(numbers) or whole_range(name), scale, low, high)
        except TypeError:
            row.refuse(numbers, f"that is the wrong number of parameters for {name!r}")
        if not found.is_valid:
            row.refuse(numbers, "this is no distribution, or has no weight between the bounds")
        return found

    def whole_range(name: str) -> list[float]:
        base = BASES[scale] if name == "parameterScaleUniform" else None
        ends = [math.log(x) / base if base else x for x in (low, high)]
        return ends if name.lower().endswith("uniform") else []

    if version == 1:
        own, for_starts = (
            prior(f"{x}PriorType", f"{x}PriorParameters") for x in ("objective", "initialization")
        )
    elif row["objectivePriorType"]:
        row.refuse("objectivePriorType", "version 2 has this in 'priorDistribution'")
    else:
        own = for_starts = prior("priorDistribution", "priorParameters")
    if own is None and math.isfinite(high - low):
        flat = "parameterScaleUniform" if version == 1 else "uniform"
        own = Prior(flat, whole_range(flat), scale, low, high)
    limits = own.limits if own and (row["objectivePriorType"] or version > 1) else (low, high)
    return Parameter(row, row.real("nominalValue", math.nan), limits, scale, own, for_starts)
