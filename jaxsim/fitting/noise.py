"""Error models: how far a measurement is expected to lie from its prediction.

An output's error has an overall size, whose best value follows from the residuals. So only the
balance of a combined error's two parts is searched for.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.model.errors import Argument, ModelError, require_known
from jaxsim.model.values import Array
from jaxsim.readers.measurements import Observations

SIZES = {
    "known": (),
    "additive": ("sd",),
    "proportional": ("cv",),
    "combined": ("sd", "cv"),
    "lognormal": ("sd",),
}
BALANCE_BOUNDS = (1e-4, 1e3)  # where the two parts are equal, as a multiple of the data's size
_LEAST_ERROR, NEGLIGIBLE = 1e-6, 1e-60  # of the data's size; the first is above the solver's error
NO_ZEROS = (
    "which an error in proportion cannot allow for; leave such rows out, or use a combined error"
)


class Measured(NamedTuple):
    value: Any
    sigma: Array
    output: Any  # an index
    scale: Any  # for each output, the size of its data


class Residuals(NamedTuple):
    misfit: jax.Array  # measured less predicted, on the scale where errors are normal
    sd: jax.Array


def choose_kinds(error: Any, data: Observations, outputs: Sequence[str]) -> tuple[str, ...]:
    if isinstance(error, Mapping):
        require_known(error, outputs, "output", Argument("error"))
    kinds = []
    for output in outputs:
        rows = data.output == output
        kind = error.get(output) if isinstance(error, Mapping) else error
        if kind is None:
            kind = "additive" if np.isnan(data.sigma[rows]).all() else "known"
        kinds.append(kind.replace("-", "") if isinstance(kind, str) else kind)
        require_known([str(kinds[-1])], SIZES, "kind", Argument("error"))
        for where in data.where[rows & np.isnan(data.sigma) & (kind == "known")][:1]:
            raise ModelError(
                f"{where} has no SD for {output!r}; give one, or choose an ", Argument("error=")
            )
        for where in data.where[rows & (data.value <= 0) & (kinds[-1] == "lognormal")][:1]:
            raise ModelError(f"{where}: a log-normal error needs {output!r} to be above zero")
        for where in data.where[rows & (data.value == 0) & (kind == "proportional")][:1]:
            raise ModelError(f"{where}: {output!r} is zero, {NO_ZEROS}")
    return tuple(kinds)


def residuals(
    outputs: Sequence[str],
    kinds: Sequence[str],
    data: Measured,
    predicted: jax.Array,
    given: Mapping[str, Any],
) -> tuple[Residuals, dict[str, jax.Array]]:
    """The residuals, and the size of each error: as `given`, or else the one that fits best."""
    misfit, sd, sizes = jnp.zeros_like(predicted), jnp.ones_like(predicted), {}
    for index, (name, kind) in enumerate(zip(outputs, kinds, strict=True)):
        rows, scale = data.output == index, data.scale[index]
        own, shape, floor = data.value - predicted, jnp.ones_like(predicted), NEGLIGIBLE * scale
        label = f"{'sd' if kind in ('additive', 'lognormal') else 'cv'}.{name}"
        if kind == "lognormal":
            own = jnp.log(jnp.where(rows, data.value, 1) / jnp.maximum(predicted, floor))
        elif kind in ("proportional", "combined"):
            if kind == "combined":
                floor = _balance(name, given, scale)
            shape = jnp.sqrt(predicted**2 + floor**2)
        if kind == "known":
            shape = jnp.where(rows, data.sigma, 1)
        else:
            least = _LEAST_ERROR * (scale if kind == "additive" else 1)
            best = jnp.sqrt(jnp.where(rows, (own / shape) ** 2, 0).sum() / rows.sum() + least**2)
            sizes[label] = given.get(label, best)
            shape = shape * sizes[label]
        if kind == "combined":
            sizes[f"sd.{name}"] = sizes[label] * floor
        misfit, sd = jnp.where(rows, own, misfit), jnp.where(rows, shape, sd)
    return Residuals(misfit, sd), sizes


def _balance(name: str, given: Mapping[str, Any], scale: Array) -> Any:
    if f"balance.{name}" in given:
        return given[f"balance.{name}"] * scale
    if not {f"sd.{name}", f"cv.{name}"} <= given.keys():
        raise ModelError(f"a combined error needs values for 'sd.{name}' and 'cv.{name}'")
    return given[f"sd.{name}"] / given[f"cv.{name}"]


def deviance(kinds: Sequence[str], data: Measured, found: Residuals) -> jax.Array:
    """Minus twice the log-likelihood, less a constant. With known SDs it is chi-square."""
    estimated = jnp.array([kind != "known" for kind in kinds])[data.output]
    return ((found.misfit / found.sd) ** 2 + jnp.where(estimated, 2 * jnp.log(found.sd), 0)).sum()


def information(
    kinds: Sequence[str], data: Measured, found: Residuals, slopes: Residuals
) -> jax.Array:
    """Fisher's information, from the residuals' Jacobians, allowing for the estimated sizes."""
    of_mean, of_sd = (part / found.sd[:, None] for part in slopes)
    rows = jax.nn.one_hot(data.output, len(kinds), dtype=of_sd.dtype)
    of_sd = of_sd - rows @ ((rows.T @ of_sd) / rows.sum(0)[:, None])
    return of_mean.T @ of_mean + 2 * of_sd.T @ of_sd
