"""What `fit` returns."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsim.ensemble.status import Status
from jaxsim.fitting import report, uncertainty
from jaxsim.fitting.box import Box
from jaxsim.fitting.objective import Objective, is_error_size
from jaxsim.fitting.observations import Observations
from jaxsim.model.definition import require_known
from jaxsim.model.errors import ModelError

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from jaxsim.fitting.search import Start

_SAME_LOSS = 0.02
_PROFILE_ITERATIONS = 200


class Fit:
    """The outcome of `fit`. Print it for a table.

    Attributes:
        params: The estimates, by name.
        stderr: Their standard errors; infinite for one that the data do not determine at all.
        correlation: A table of their correlations.
        error_sizes: `sd.NAME` and `cv.NAME`, for each output whose error was estimated.
        chi2: The sum of the squared residuals, each over its SD.
        deviance: The loss at the estimates. With known SDs it is `chi2`.
        converged: Whether the best start reached a minimum.
        at_bound: The parameters that sit on a bound.
        unidentified: Those that the data determine poorly or not at all.
        minima: A table of the distinct minima, best first, and how many starts reached each.
        starts: A table of where each start ended, and how.
        residuals: A table of each measurement, with its prediction, SD and scaled residual.
        notes: What was left out of the table, and what to be careful of.
    """

    def __init__(
        self,
        objective: Objective,
        box: Box,
        data: Observations,
        subjects: Sequence[str],
        starts: "Start",
    ) -> None:
        import pandas

        self._objective, self._box, self._subjects = objective, box, tuple(subjects)
        self._profiles: dict[str, tuple[float, list[tuple[float, float]]]] = {}
        design = objective.design
        best = jax.tree.map(lambda part: part[np.argmin(starts.best.value)], starts)
        names = [name for name in box.names if not is_error_size(name, design)]
        self._point, own = best.best.point, slice(len(names))
        self._sample = uncertainty.Sample(
            len(data.time), len(names), set(design.kinds) != {"known"}
        )
        spread, null = uncertainty.covariance(best.best.curvature)
        self._errors = np.where(null, np.inf, np.sqrt(np.diag(spread) * self._sample.inflation))
        poor = uncertainty.poorly_determined(box, self._point, self._errors)
        scaled = best.residuals.misfit / best.residuals.sd

        def by_name(column: np.ndarray) -> dict[str, Any]:
            return dict(zip(names, column.tolist(), strict=False))

        self.params: dict[str, float] = by_name(np.clip(box.values(self._point), box.low, box.high))
        self.stderr: dict[str, float] = by_name(self._errors * box.slopes(self._point))
        roots = np.where(null, np.nan, np.sqrt(np.diag(spread)))
        self.correlation = pandas.DataFrame(
            (spread / np.outer(roots, roots))[own, own], names, names
        )
        self.error_sizes = {name: float(size) for name, size in best.details[1].items()}
        self.chi2, self.deviance = float(scaled @ scaled), float(best.best.value)
        self.converged = bool(best.converged)
        edge = np.abs(self._point - 0.5) >= 0.5 - np.minimum(1e-6, self._errors / 100)
        self.at_bound = tuple(name for name, found in by_name(edge).items() if found)
        self.unidentified = tuple(name for name, found in by_name(poor).items() if found)
        self.residuals = pandas.DataFrame(
            {
                "subject": data.subject,
                "time": data.time,
                "name": data.output,
                "value": data.value,
                "predicted": best.details[0],
                "sd": best.residuals.sd,
                "residual": scaled,
            }
        )
        ends = pandas.DataFrame(
            [box.values(point)[own] for point in starts.best.point], columns=names
        )
        outcome = list(map(_outcome, starts.converged, starts.best.value, starts.status))
        summary = {
            "fit.loss": starts.best.value,
            "fit.outcome": outcome,
            "fit.iterations": starts.iterations,
        }
        self.starts = ends.assign(**summary)
        reached = _distinct(starts, np.where(poor | edge, np.inf, self._errors))
        self.minima = ends.assign(**{"fit.loss": starts.best.value}).iloc[list(reached)]
        self.minima = self.minima.assign(**{"fit.starts": list(reached.values())}).reset_index(
            drop=True
        )
        self.notes = (*data.notes, *report.cautions(self))

    def loss(self, params: Mapping[str, Any]) -> jax.Array:
        """The loss as a JAX function, as `loss_function` gives it. Names left out are as fitted."""
        combined = {
            k: v for k, v in self.error_sizes.items() if f"balance.{k[3:]}" in self._box.names
        }
        objective = self._objective
        if jax.numpy.result_type(float) == np.float32:
            # The fit's own tolerance is for double precision.
            objective = objective.with_solver(
                rtol=max(dict(objective.design.solver)["rtol"] or 0, 1e-5)
            )
        return objective.loss({**self.params, **combined, **params})

    def profile(self, name: str, level: float = 0.95) -> "pandas.DataFrame":
        """How much the loss rises with a parameter held at each value and the others refitted."""
        import pandas

        places, rises = np.array(self._profile(name, level)).T
        return pandas.DataFrame({"value": self._values(name, places), "rise": rises})

    def interval(self, name: str, level: float = 0.95) -> tuple[float, float]:
        """The profile-likelihood interval. An end that lies beyond the bounds is infinite."""
        ends = np.array(
            uncertainty.crossings(self._profile(name, level), self._sample.threshold(level))
        )
        low, high = np.where(np.isinf(ends), ends, self._values(name, np.clip(ends, 0, 1))).tolist()
        return low, high

    def _values(self, name: str, places: np.ndarray) -> np.ndarray:
        return self._box.values(places[:, None])[:, self._box.names.index(name)]

    def _profile(self, name: str, level: float) -> list[tuple[float, float]]:
        from jaxsim.fitting.search import descend

        require_known([name], self.params, "free parameter", "profile")
        if not 0 < level < 1:
            raise ModelError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
        index, top = self._box.names.index(name), self._sample.threshold(level)
        # Another minimum that is nearly as good may be the better one along the way.
        rivals = self.minima[self.minima["fit.loss"] < self.deviance + top][list(self.params)][1:4]

        def refit(point: np.ndarray) -> tuple[np.ndarray, float]:
            points = np.tile(point, (1 + len(rivals), 1))
            for row, values in zip(points[1:], rivals.to_numpy(), strict=True):
                row[: len(values)] = self._box.point(np.resize(values, len(row)))[: len(values)]
            points[:, index] = point[index]
            found = descend(
                self._objective, self._box, points.clip(0, 1), _PROFILE_ITERATIONS, held=index
            ).best
            return np.asarray(found.point[np.argmin(found.value)]), float(
                found.value.min()
            ) - self.deviance

        if self._profiles.get(name, (0, []))[0] < top:
            points = uncertainty.walk_profile(self._point, index, self._errors[index], top, refit)
            self._profiles[name] = top, points
        return self._profiles[name][1]

    def plot(self, profiles: bool | Sequence[str] = False) -> "Figure":
        """Draw the data, the fit and the residuals; and the profiles of all or the named."""
        from jaxsim.fitting.plots import plot_fit

        chosen = [profiles] if isinstance(profiles, str) else profiles or []
        return plot_fit(self, list(self.params if chosen is True else chosen))

    def __repr__(self) -> str:
        return report.table(self)


def _outcome(converged: bool, loss: float, status: int) -> str:
    if converged:
        return "converged"
    if loss < np.inf:
        return "stopped"
    return f"failed: {Status(status).name if status else 'the loss is not finite'}"


def _distinct(starts: "Start", errors: np.ndarray) -> dict[int, int]:
    """For the best start of each minimum, how many reached it."""
    points, losses, reached = starts.best.point, starts.best.value, dict[int, int]()
    for index in np.argsort(losses):
        if starts.converged[index]:
            near = (np.abs(points - points[index]) <= errors + 1e-7).all(1)
            same = [k for k in reached if near[k] and losses[index] - losses[k] < _SAME_LOSS]
            first = same[0] if same else int(index)
            reached[first] = reached.get(first, 0) + 1
    return reached
