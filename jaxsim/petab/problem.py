"""`load_petab`, and what can be done with a problem."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.backend.devices import away_from_tpu, tracing
from jaxsim.backend.double import in_double
from jaxsim.dde.solving import Options
from jaxsim.ensemble.progress import Progress, shown_progress
from jaxsim.fitting.bounds import Bounds, starting_points
from jaxsim.fitting.result import Fit
from jaxsim.fitting.saving import Origin
from jaxsim.fitting.search import search
from jaxsim.fitting.surface import Surface
from jaxsim.model.arguments import positive_count
from jaxsim.model.errors import (
    Argument,
    MemberNumber,
    ModelError,
    SimulationError,
    ThrowAdvice,
    require_known,
)
from jaxsim.model.values import Array, as_numbers, is_traced
from jaxsim.petab.files import Files
from jaxsim.petab.likelihood import Likelihood, Predicted
from jaxsim.petab.result import ProblemFit
from jaxsim.petab.tables import Tables

if TYPE_CHECKING:
    import pandas

# Wide bounds hold many points that no solver gets through, and each takes all of these.
MAX_STEPS_IN_A_FIT = 5000
_TAIL = 1e-9  # of a prior, beyond which a fit does not look if the table has no bound


def load_petab(path: str | os.PathLike[str], *, rtol: float = 1e-8) -> "PEtabProblem":
    """Read an estimation problem in version 1 or 2 of PEtab, whose model is SBML.

    It needs the extra `petab`.

    Args:
        path: The problem's YAML file.
        rtol: The solver's relative tolerance, as for `solve`.
    """
    files = Files(Path(path))
    tables = Tables(files)
    files.check()
    # Most published problems are stiff somewhere in their bounds, and one method compiles sooner.
    return PEtabProblem(files, Likelihood(tables, Options(rtol=rtol, method="stiff", throw=False)))


@jax.jit
def _predicted(likelihood: Likelihood, values: dict[str, Array]) -> Predicted:
    return in_double(lambda: likelihood.predict(values, likelihood.options)[0])


@jax.jit(static_argnums=2)
def _loglik(likelihood: Likelihood, values: dict[str, Array], dtype: np.dtype) -> jax.Array:
    def compute() -> jax.Array:
        wide = jax.tree.map(lambda x: x.astype(np.float64), values)
        return likelihood.loglik(likelihood.predict(wide, likelihood.options)[0]).astype(dtype)

    return in_double(compute)


class PEtabProblem:
    """A model with its experiments, measurements and parameters, from `load_petab`.

    Parameters are given and returned as plain values, whatever their scale in the table. Those that
    `params` leaves out have their nominal values.

    Attributes:
        params: The nominal value of each parameter that is estimated.
        bounds: The least and the greatest value of each.
        files: The paths of its tables.
    """

    def __init__(self, files: Files, likelihood: Likelihood) -> None:
        self._files, self._likelihood, self._tables = files, likelihood, likelihood.tables
        listed = self._tables.parameters
        self.bounds = {name: each.limits for name, each in listed.items() if each.limits}
        self.files = files.paths
        self.params = {name: listed[name].nominal for name in self.bounds}

    def __repr__(self) -> str:
        measurements, estimated = len(self._tables.measurements), len(self.params)
        return (
            f"<PEtabProblem {self._name!r}: {measurements} measurements, {estimated} to estimate>"
        )

    @property
    def _name(self) -> str:
        return self._tables.model.network.name

    def _values(self, params: Mapping[str, ArrayLike] | None) -> dict[str, Array]:
        if not isinstance(params, Mapping | None):
            raise ModelError(f"params must map names to values, not {params!r}")
        require_known(params or {}, self._tables.parameters, "parameter", Argument("params"))
        for name, nominal in self.params.items():
            if np.isnan(nominal) and name not in (params or {}):
                self._tables.parameters[name].row.refuse("nominalValue", "give it, or pass a value")
        values = {x: as_numbers(y, repr(x)) for x, y in {**self.params, **(params or {})}.items()}
        for name, value in values.items():
            if value.ndim:
                raise ModelError(f"{name!r} must be one number; for a batch, use jax.vmap")
        return values

    def loglik(self, params: Mapping[str, ArrayLike] | None = None) -> jax.Array:
        """The log-likelihood, without priors. It works under `jit`, `grad` and `vmap`.

        There a model that cannot be solved gives NaN, and otherwise it raises `SimulationError`.
        """
        values, dtype = self._values(params), np.dtype(jnp.result_type(float))
        with away_from_tpu("a likelihood"):
            found = in_double(lambda: _loglik(self._likelihood, values, dtype))
            if not (tracing() or is_traced(found)) and not np.isfinite(found):
                self._explain(values)
        return found

    def logprior(self, params: Mapping[str, ArrayLike] | None = None) -> jax.Array:
        """The log-density of the priors, which `fit` adds to `loglik`. It is a JAX function too."""
        values = self._values(params)
        inside = [
            (low <= values[x]) & (values[x] <= high) for x, (low, high) in self.bounds.items()
        ]
        return jnp.where(jnp.array(inside, bool).all(), self._likelihood.logprior(values), -jnp.inf)

    def predict(self, params: Mapping[str, ArrayLike] | None = None) -> "pandas.DataFrame":
        """PEtab's simulation table: that of the measurements, with `simulation` in their place."""
        if tracing() or is_traced(values := self._values(params)):
            raise ModelError("predict returns a table, so it cannot run under jit, grad or vmap")
        with away_from_tpu("a prediction"), jax.enable_x64(True):
            found = np.asarray(_predicted(self._likelihood, values).value)
            if np.isnan(found).any():
                self._explain(values)
        table = self._measurements().rename(columns={"measurement": "simulation"})
        return table.assign(simulation=found)

    def _measurements(self) -> "pandas.DataFrame":
        times = [each.time for each in self._tables.measurements]
        return self._files.table("measurement").assign(
            time=times, measurement=self._likelihood.measured
        )

    def _explain(self, values: Mapping[str, Array], opening: str = "") -> None:
        """Solve outside tracing, where a failure has a message, and then look at each row."""
        likelihood = self._likelihood
        if unknown := [name for name, value in values.items() if np.isnan(value)]:
            raise SimulationError(f"{opening}the parameter {unknown[0]!r} is NaN")
        try:
            with jax.enable_x64(True), np.errstate(all="ignore"):
                found = likelihood.predict(values, replace(likelihood.options, throw=True))[0]
                found = jax.tree.map(np.asarray, found)
                bad = ~(np.isfinite(likelihood.scaled_residuals(found)) & (found.size > 0))
        except SimulationError as error:
            raise SimulationError(
                opening, error.message.without(MemberNumber, ThrowAdvice)
            ) from None
        if not bad.any():
            cause = "a derivative is not finite, or the solve needs a higher "
            raise SimulationError(opening, cause, Argument("max_steps"))
        row = int(bad.argmax())
        where = self._tables.measurements[row].row.where("measurement")
        raise SimulationError(
            f"{opening}{where} has no likelihood: "
            f"its prediction is {found.value[row]:g}, and its noise's size {found.size[row]:g}"
        )

    @functools.cached_property
    def _bounds(self) -> Bounds:
        listed = [self._tables.parameters[name] for name in self.bounds]
        if not listed:
            raise ModelError(f"{self._files.path.name} has no parameter to estimate")
        ends = np.array(list(self.bounds.values()))
        for own, each in zip(ends, listed, strict=True):
            if each.prior is not None:
                own[:] = np.where(
                    np.isinf(own), each.prior.quantile(np.array([_TAIL, 1 - _TAIL])), own
                )
            if np.isinf(own).any():
                each.row.refuse(
                    "upperBound" if own[1] == np.inf else "lowerBound",
                    "a fit needs a finite bound, or a prior",
                )
        linear = tuple(index for index, each in enumerate(listed) if each.scale == "lin")
        return Bounds(ends[:, 0], ends[:, 1], tuple(self.bounds), linear)

    def _starting_points(self, key: jax.Array, starts: int) -> np.ndarray:
        bounds, nominal = self._bounds, jax.tree.map(np.asarray, self.params)
        points = starting_points(bounds, nominal, key, starts)
        values = bounds.values(points)
        for index, name in enumerate(bounds.names):
            if prior := self._tables.parameters[name].for_starts:
                values[1:, index] = prior.quantile(points[1:, index])
        return bounds.point(values).clip(0, 1)

    def fit(
        self,
        *,
        key: jax.Array,
        starts: int = 16,
        iterations: int = 1000,
        max_steps: int = MAX_STEPS_IN_A_FIT,
        progress: Progress | bool | None = None,
    ) -> Fit:
        """Maximise the likelihood times the priors.

        The result's `plot` draws the starts' losses in order, and each observable. Its
        `save("estimates.tsv")` writes the parameter table, with the estimates as nominal values.

        Args:
            key: A JAX key, which places the starts.
            starts: How many. The first has the nominal values.
            iterations: The most for each start.
            max_steps: A point at which a solve needs more steps than this counts as failed.
            progress: As for `jaxsim.fit`.
        """
        iterations, bounds = positive_count(iterations, "iterations"), self._bounds
        with jax.enable_x64(True):
            points = self._starting_points(key, starts)
        surface = Surface(self._likelihood.within(max_steps), bounds, len(points))
        with shown_progress(progress, self._name) as show:
            found = search(surface, points, iterations, show)
        if all(each.best.value == np.inf for each in found):
            first = dict(zip(bounds.names, bounds.values(points[0]), strict=True))
            self._explain(first, "every start failed. At the first, ")
        limits = dict(zip(bounds.names, zip(bounds.low, bounds.high, strict=True), strict=True))
        origin = Origin.of(self._name, self._files.path, limits, key)
        tables = self._files.table("parameter"), self._measurements()
        return ProblemFit(origin, self._likelihood, surface, found, tables)
