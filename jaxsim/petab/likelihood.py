"""The likelihood of a problem's measurements, and its priors, as JAX functions."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.dde.solving import RTOL, Options
from jaxsim.fitting.surface import Effort, ValuesAt
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array, array_module
from jaxsim.petab.experiments import TIME, Experiments, Read
from jaxsim.petab.parameters import BASES
from jaxsim.petab.tables import Tables

_ROUNDED = 1e-3  # of its size, over which a fit rounds the kink of Laplace noise


class Predicted(NamedTuple):
    """For each measurement, its prediction and the size of its noise."""

    value: jax.Array
    size: jax.Array


@jax.tree_util.register_static
class Likelihood:
    """Each measurement m, on its observable's scale h, is normal or Laplace about h(y)."""

    def __init__(self, tables: Tables, options: Options) -> None:
        self.tables, self.options, self.experiments = tables, options, Experiments(tables)
        self.members = max(map(len, self.experiments.batches))
        self._limited: dict[int, Likelihood] = {}
        self.estimated = [each for each in tables.parameters.values() if each.limits]
        names = np.array([each.observable for each in tables.measurements])
        self.rows = {name: np.flatnonzero(names == name) for name in dict.fromkeys(names.tolist())}
        self.measured = np.array([each.value for each in tables.measurements])
        own = [tables.observables[name] for name in names]
        self.laplace = np.array([each.noise == "laplace" for each in own])
        self.logged = np.array([each.scale != "lin" for each in own])
        self.bases = np.array([BASES[each.scale] or 1 for each in own])

    def within(self, max_steps: int) -> "Likelihood":
        """The same with a limit on each solve's steps. It is kept, and so is its compiled code."""
        if max_steps not in self._limited:
            self._limited[max_steps] = limited = copy.copy(self)
            limited.options = replace(self.options, max_steps=max_steps)
        return self._limited[max_steps]

    def predict(self, given: Mapping[str, Array], options: Options) -> tuple[Predicted, jax.Array]:
        """With each solve's status. A parameter that is not `given` has its nominal value."""
        nominal = {name: np.asarray(each.nominal) for name, each in self.tables.parameters.items()}
        values = nominal | dict(given)
        read, statuses = self.experiments.solve(values, options)

        def at(rows: np.ndarray, name: str) -> Array:
            is_plain = name not in self.tables.targets and name not in self.tables.model.names
            return values[name] if is_plain and name in values else read(name)[places[rows]]

        places = self.experiments.places
        parts = [self._observed(name, at) for name in self.rows]
        order = np.argsort(np.concatenate(list(self.rows.values())))
        return Predicted(*(jnp.concatenate(x)[order] for x in zip(*parts, strict=True))), statuses

    def _observed(self, name: str, at: Callable[[np.ndarray, str], Array]) -> list[jax.Array]:
        rows, formulas = self.rows[name], self.tables.observables[name].formulas
        read: Read = functools.cache(functools.partial(at, rows))
        overrides = [self.tables.measurements[row].overrides for row in rows]

        def value(formula: Expression) -> jax.Array:
            names = {x: filled(x) if x in overrides[0] else read(x) for x in formula.names}
            found = evaluate(formula, names, read(TIME), jnp, np.float64, forgiving=False)
            return jnp.broadcast_to(found, len(rows))

        def filled(placeholder: str) -> Array:
            own = [each[placeholder] for each in overrides]
            found: Array = np.array([x.value if x.operator == "number" else np.nan for x in own])
            for formula in dict.fromkeys(x for x in own if x.operator != "number"):
                found = jnp.where(np.array([x == formula for x in own]), value(formula), found)
            return found

        return [value(formula) for formula in formulas]

    def on_its_scale(self, values: Array) -> Array:
        xp = array_module(values)
        return xp.where(self.logged, xp.log(xp.where(self.logged, values, 1)) / self.bases, values)

    def scaled_residuals(self, found: Predicted) -> Array:
        return (self.on_its_scale(self.measured) - self.on_its_scale(found.value)) / found.size

    def loglik(self, found: Predicted, rounded: bool = False) -> jax.Array:
        """The density is that of the measurement itself, whatever its scale."""
        z = self.scaled_residuals(found)
        distance = jnp.hypot(z, _ROUNDED) if rounded else jnp.abs(z)
        terms = jnp.where(self.laplace, distance + math.log(2), (z**2 + math.log(2 * math.pi)) / 2)
        jacobian = np.log(np.where(self.logged, self.measured * self.bases, 1))
        return -(terms + jnp.log(found.size) + jacobian).sum()

    def logprior(self, given: Mapping[str, Array], with_constants: bool = True) -> jax.Array:
        """Within the bounds. The constants are the priors that are uniform."""
        priors = {name: each.prior for name, each in self.tables.parameters.items() if each.prior}
        kept = {name: x for name, x in priors.items() if with_constants or not x.is_constant}
        return sum((x.log_density(given[name]) for name, x in kept.items()), jnp.zeros(()))

    def local(
        self, values_at: ValuesAt, point: Array, effort: Effort, least_rtol: Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, tuple[Predicted, jax.Array]]:
        """See `surface.Differentiable`. The loss is minus twice the log of the posterior.

        Its details are the predictions, and twice Fisher's information.
        """
        rtol: Any = jnp.maximum(least_rtol, self.options.rtol or RTOL)
        options = replace(self.options, gradient="forward", capacity=effort.capacity, rtol=rtol)

        def predicted(point: jax.Array) -> tuple[Predicted, tuple[Predicted, jax.Array]]:
            found = self.predict(values_at(point), options)
            return found[0], found

        def penalty(point: jax.Array) -> jax.Array:
            return -2 * self.logprior(values_at(point), with_constants=False)

        slopes, (found, statuses) = jax.jacfwd(predicted, has_aux=True)(point)
        value, by = jax.value_and_grad(lambda found: -2 * self.loglik(found, True))(found)
        # Fisher's information is 1 / size^2 for the centre, and for a normal's size twice that.
        weight = jnp.where(self.logged, 1 / (found.value * self.bases), 1) / found.size
        of_centre = weight[:, None] * slopes.value
        of_size = (np.where(self.laplace, 1, math.sqrt(2)) / found.size)[:, None] * slopes.size
        # Each prior reads one parameter, so this is the whole of their Hessian.
        (prior, pull), (_, bend) = jax.jvp(jax.value_and_grad(penalty), (point,), (0 * point + 1,))
        kinked = np.array([bool(x.prior and x.prior.has_a_kink) for x in self.estimated])
        rest = 2 * of_size.T @ of_size + jnp.diag(jnp.where(kinked, pull**2 / 2, bend.clip(0)))
        curvature = information = 2 * of_centre.T @ of_centre + rest
        if self.laplace.any():
            # The parabola that touches |z| from above, as in iteratively reweighted least squares.
            touching = jnp.where(
                self.laplace, 1 / jnp.hypot(self.scaled_residuals(found), _ROUNDED), 1
            )
            curvature = 2 * of_centre.T @ (touching[:, None] * of_centre) + rest
        gradient = by.value @ slopes.value + by.size @ slopes.size + pull
        return value + prior, gradient, curvature, statuses, (found, information)
