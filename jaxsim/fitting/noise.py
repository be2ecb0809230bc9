"""Error models: how far a measurement is expected to lie from its prediction.

An output's error has an overall size, whose best value follows from the residuals. So only the
balance of a combined error's two parts is searched for.

A censored value counts with the probability that the measurement lies beyond its limit, which is
method M3 of Beal (2001, J. Pharmacokinet. Pharmacodyn. 28, 481).
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

from jaxsim.model.errors import Argument, ModelError, require_known
from jaxsim.model.values import Array
from jaxsim.readers.tables.measurements import Observations

SIZES = {
    "known": (),
    "additive": ("sd",),
    "proportional": ("cv",),
    "combined": ("sd", "cv"),
    "combined1": ("sd", "cv"),
    "lognormal": ("sd",),
}
COMBINED = ("combined", "combined1")  # sqrt(a^2 + (b f)^2) and a + b f
_NEWTON_STEPS = 40
BALANCE_BOUNDS = (1e-4, 1e3)  # where the two parts are equal, as a multiple of the data's size
_LEAST_ERROR, NEGLIGIBLE = 1e-6, 1e-60  # of the data's size; the first is above the solver's error
NO_ZEROS = (
    "which an error in proportion cannot allow for; leave such rows out, or use a combined error"
)


class Measured(NamedTuple):
    """The measurements, as arrays with an entry for each."""

    value: np.ndarray
    sigma: np.ndarray
    output: np.ndarray  # an index
    scale: np.ndarray  # for each output, the size of its data
    # The last two are None unless a value is censored.
    side: np.ndarray | None = None  # 1 for one that is below its value, -1 above, or 0
    width: np.ndarray | None = None  # of its interval, on the scale where errors are normal


def gather(data: Observations, output: np.ndarray, kinds: Sequence[str]) -> Measured:
    """What the loss needs of a table. `output` numbers each row's, and `kinds` their errors."""
    scale = [np.abs(data.value[output == index]).mean() or 1.0 for index in range(len(kinds))]
    measured = Measured(data.value, data.sigma, output, np.array(scale))
    if not data.censored.any():
        return measured
    with np.errstate(all="ignore"):
        ratio = np.log(data.limit / data.value)
    width = np.abs(np.where(np.array(kinds)[output] == "lognormal", ratio, data.limit - data.value))
    return measured._replace(side=data.censored, width=np.where(np.isnan(width), np.inf, width))


class Residuals(NamedTuple):
    """How far each measurement is from its prediction, and how far it is expected to be."""

    misfit: jax.Array  # measured less predicted, on the scale where errors are normal
    sd: jax.Array


def choose_kinds(
    error: str | Mapping[str, str] | None, data: Observations, outputs: Sequence[str]
) -> tuple[str, ...]:
    """Each output's error model, from the argument `error`, checked against its measurements."""
    if isinstance(error, Mapping):
        require_known(error, outputs, "output", Argument("error"))
    kinds = []
    for output in outputs:
        rows = data.output == output
        kind = error.get(output) if isinstance(error, Mapping) else error
        if kind is None:
            kind = "additive" if np.isnan(data.sigma[rows]).all() else "known"
        require_known([str(kind)], SIZES, "kind", Argument("error"))
        kinds.append(kind)
        _check_rows(kind, output, data.value[rows], data.sigma[rows], data.where[rows])
    return tuple(kinds)


def _check_rows(
    kind: str, output: str, value: np.ndarray, sigma: np.ndarray, where: np.ndarray
) -> None:
    if kind == "known" and np.isnan(sigma).any():
        raise ModelError(
            f"{where[np.isnan(sigma)][0]} has no SD for {output!r}; give one, or choose an ",
            Argument("error="),
        )
    if kind == "lognormal" and (value <= 0).any():
        raise ModelError(
            f"{where[value <= 0][0]}: a log-normal error needs {output!r} to be above zero"
        )
    if kind == "proportional" and (value == 0).any():
        raise ModelError(f"{where[value == 0][0]}: {output!r} is zero, {NO_ZEROS}")


def residuals(
    outputs: Sequence[str],
    kinds: Sequence[str],
    data: Measured,
    predicted: jax.Array,
    given: Mapping[str, Array],
) -> tuple[Residuals, dict[str, Array]]:
    """The residuals, and the size of each error: as `given`, or else the one that fits best."""
    misfit, sd, sizes = jnp.zeros_like(predicted), jnp.ones_like(predicted), {}
    for index, (name, kind) in enumerate(zip(outputs, kinds, strict=True)):
        rows, scale = data.output == index, data.scale[index]
        own, shape, floor = data.value - predicted, jnp.ones_like(predicted), NEGLIGIBLE * scale
        label = f"{'sd' if kind in ('additive', 'lognormal') else 'cv'}.{name}"
        if kind == "lognormal":
            own = jnp.log(jnp.where(rows, data.value, 1) / jnp.maximum(predicted, floor))
        elif kind in ("proportional", *COMBINED):
            if kind in COMBINED:
                floor = _balance(name, given, scale)
            linear = kind == "combined1"
            shape = jnp.abs(predicted) + floor if linear else jnp.sqrt(predicted**2 + floor**2)
        if kind == "known":
            shape = jnp.where(rows, data.sigma, 1)
        else:
            least = _LEAST_ERROR * (scale if kind == "additive" else 1)
            best = jnp.sqrt(jnp.where(rows, (own / shape) ** 2, 0).sum() / rows.sum() + least**2)
            if data.side is not None and label not in given:
                best = _best_with_censoring(data, rows, Residuals(own, shape), best, least)
            sizes[label] = given.get(label, best)
            shape = shape * sizes[label]
        if kind in COMBINED:
            sizes[f"sd.{name}"] = sizes[label] * floor
        misfit, sd = jnp.where(rows, own, misfit), jnp.where(rows, shape, sd)
    return Residuals(misfit, sd), sizes


def moved(values: np.ndarray, errors: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """The values with errors added, on the scale where those are normal."""
    return np.where(logged, values * np.exp(np.where(logged, errors, 0)), values + errors)


def _log_chance(data: Measured, z: jax.Array, sd: jax.Array) -> jax.Array:
    """Of each censored value, whose limit is `z` SDs above its prediction; 0 for the others."""
    assert data.side is not None and data.width is not None
    bounded = data.width < np.inf
    high, width = data.side * z, jnp.where(bounded, data.width, 1) / sd
    # An interval is mirrored into the lower tail, where the difference keeps its digits.
    high = jnp.where(bounded & (2 * high > width), width - high, high)
    whole = log_ndtr(high)
    gap = jnp.where(bounded, log_ndtr(high - width) - whole, -1)
    return jnp.where(data.side != 0, whole + jnp.where(bounded, jnp.log(-jnp.expm1(gap)), 0), 0)


def _best_with_censoring(
    data: Measured, rows: Array, found: Residuals, guess: jax.Array, least: Array | float
) -> jax.Array:
    """By Newton's method on the size's inverse, in which the loss is convex (Olsen 1978)."""
    exact = rows & (data.side == 0)

    def loss(inverse: jax.Array, found: Residuals) -> jax.Array:
        z = jnp.where(rows, found.misfit / found.sd, 0) * inverse
        terms = jnp.where(exact, z**2 - 2 * jnp.log(inverse), 0) + (least * inverse) ** 2
        return jnp.where(rows, terms - 2 * _log_chance(data, z, found.sd / inverse), 0).sum()

    def improved(inverse: jax.Array, found: Residuals) -> jax.Array:
        slope, bend = jax.value_and_grad(jax.grad(loss))(inverse, found)
        return jnp.maximum(inverse - slope / bend, inverse / 4)

    still, first = jax.lax.stop_gradient((found, 1 / guess))
    inverse = jax.lax.fori_loop(0, _NEWTON_STEPS, lambda _, x: improved(x, still), first)
    return 1 / improved(inverse, found)  # One more step gives it its derivative.


def _balance(name: str, given: Mapping[str, Array], scale: Array) -> Array:
    if f"balance.{name}" in given:
        return given[f"balance.{name}"] * scale
    if not {f"sd.{name}", f"cv.{name}"} <= given.keys():
        raise ModelError(f"a combined error needs values for 'sd.{name}' and 'cv.{name}'")
    return given[f"sd.{name}"] / given[f"cv.{name}"]


def deviance(kinds: Sequence[str], data: Measured, found: Residuals) -> jax.Array:
    """Minus twice the log-likelihood, less a constant. With known SDs it is chi-square."""
    return deviances(kinds, data, found).sum()


def deviances(kinds: Sequence[str], data: Measured, found: Residuals) -> jax.Array:
    """Each measurement's part of the `deviance`."""
    estimated = jnp.array([kind != "known" for kind in kinds])[data.output]
    z = found.misfit / found.sd
    terms = z**2 + jnp.where(estimated, 2 * jnp.log(found.sd), 0)
    if data.side is not None:
        terms = jnp.where(data.side == 0, terms, -2 * _log_chance(data, z, found.sd))
    return terms


def information(
    kinds: Sequence[str], data: Measured, found: Residuals, slopes: Residuals
) -> jax.Array:
    """Fisher's information, from the residuals' Jacobians, allowing for the estimated sizes."""
    of_mean, of_sd = (part / found.sd[:, None] for part in slopes)
    # Each row of these has a product with itself in the information; the last column is the size's.
    of_mean, of_sd = (
        jnp.pad(part, ((0, 0), (0, 1)), constant_values=x) for part, x in ((of_mean, 0), (of_sd, 1))
    )
    first, second = of_mean, np.sqrt(2) * of_sd
    if data.side is not None:
        z, exact = found.misfit / found.sd, (data.side == 0)[:, None]
        slope = jax.grad(lambda z: _log_chance(data, z, found.sd).sum())
        weight = jnp.sqrt(jnp.clip(-jax.jvp(slope, (z,), (jnp.ones_like(z),))[1], 0, 1))
        first = jnp.where(exact, first, weight[:, None] * (of_mean - z[:, None] * of_sd))
        second = jnp.where(exact, second, 0)
    rows, output = jnp.concatenate([first, second]), jnp.tile(data.output, 2)
    estimated = jnp.array([kind != "known" for kind in kinds])[output]
    by_size = (
        jax.nn.one_hot(output, len(kinds), dtype=rows.dtype) * (rows[:, -1] * estimated)[:, None]
    )
    shares = (by_size.T @ rows[:, :-1]) / jnp.maximum((by_size**2).sum(0), 1e-300)[:, None]
    rest = rows[:, :-1] - by_size @ shares
    return rest.T @ rest
