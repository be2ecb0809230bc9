"""What every kind of fit returns: the estimates, their uncertainty, and the printed table."""

import abc
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxsim.fitting import uncertainty
from jaxsim.fitting.bounds import Bounds
from jaxsim.fitting.saving import Origin, save_fit
from jaxsim.model.errors import Argument, Message, ModelError, require_known

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure, SubFigure

_SAME_LOSS = 0.02
_MOST_MINIMA_SHOWN = 5
_STRONG_CORRELATION = 0.95


class Ends(NamedTuple):
    """Where each start ended, in the unit cube. A loss is minus twice a log-likelihood."""

    points: np.ndarray
    losses: np.ndarray  # infinite for a start that failed
    outcomes: Sequence[str]  # "converged", "stopped", "stopped on a plateau", or "failed: " and why
    iterations: np.ndarray

    @property
    def best(self) -> int:
        return int(np.argmin(self.losses))


class Fit(abc.ABC):
    """The outcome of a fit. Print it for a table.

    Attributes:
        params: The estimates, by name.
        stderr: Their standard errors; infinite for one that the data do not determine at all.
        correlation: A table of their correlations.
        loglik: The log-likelihood at the estimates.
        loglik_stderr: Its Monte Carlo error, which is zero unless it was found by simulation.
        deviance: The loss at the estimates: minus twice `loglik`, less a constant. With known SDs
            it is `chi2`.
        converged: Whether the best start reached a minimum.
        at_bound: The parameters that sit on a bound.
        unidentified: Those that the data determine poorly or not at all.
        minima: A table of the distinct minima, best first, and how many starts reached each.
        starts: A table of where each start ended, and how.
        notes: What was left out of the table, and what to be careful of.
        error_sizes: From `fit`: `sd.NAME` and `cv.NAME`, for each output whose error was estimated.
        chi2: From `fit`: the sum of the squared residuals, each over its SD. Censored values have
            none.
        residuals: From `fit`: a table of each measurement, with its prediction, SD and scaled
            residual. Such a fit also has `loss(params)`, which is as `loss_function` gives it,
            with the names that are left out as fitted.
    """

    chi2 = math.nan
    loglik_stderr = 0.0

    def __init__(
        self,
        origin: Origin,
        bounds: Bounds,
        ends: Ends,
        curvature: np.ndarray,
        sample: uncertainty.Sample,
        loglik: float,
        notes: Sequence[str] = (),
    ) -> None:
        """`curvature` is the loss's Hessian in the unit cube, at the best start's end.

        The estimates are the first `sample.parameters` of the `bounds`.
        """
        import pandas

        self._origin, self._bounds, self._sample = origin, bounds, sample
        self._profiles: dict[str, tuple[float, list[tuple[float, float]]]] = {}
        self._point, own = ends.points[ends.best], slice(sample.parameters)
        names = list(bounds.names[own])
        spread, null = uncertainty.covariance(curvature)
        self._errors = np.where(null, np.inf, np.sqrt(np.diag(spread) * sample.inflation))
        poor = uncertainty.poorly_determined(bounds, self._point, self._errors)

        def by_name(column: np.ndarray) -> dict[str, float]:
            return dict(zip(names, column.tolist(), strict=False))

        self.params: dict[str, float] = by_name(
            np.clip(bounds.values(self._point), bounds.low, bounds.high)
        )
        self.stderr: dict[str, float] = by_name(self._errors * bounds.slopes(self._point))
        roots = np.where(null, np.nan, np.sqrt(np.diag(spread)))
        self.correlation = pandas.DataFrame(
            (spread / np.outer(roots, roots))[own, own], names, names
        )
        self.error_sizes: dict[str, float] = {}
        self.loglik, self.deviance = float(loglik), float(ends.losses[ends.best])
        self.converged = ends.outcomes[ends.best] == "converged"
        edge = np.abs(self._point - 0.5) >= 0.5 - np.minimum(1e-6, self._errors / 100)
        self.at_bound = tuple(name for name, found in by_name(edge).items() if found)
        self.unidentified = tuple(name for name, found in by_name(poor).items() if found)
        table = pandas.DataFrame(bounds.values(ends.points)[:, own], columns=names)
        table["fit.loss"] = ends.losses
        self.starts = table.assign(
            **{"fit.outcome": ends.outcomes, "fit.iterations": ends.iterations}
        )
        same_loss = _SAME_LOSS + 6 * self.loglik_stderr
        reached = _distinct(ends, np.where(poor | edge, np.inf, self._errors), same_loss)
        self.minima = table.iloc[list(reached)].reset_index(drop=True)
        self.minima["fit.starts"] = list(reached.values())
        self.notes = (*notes, *_cautions(self))

    @abc.abstractmethod
    def _refit(self, points: np.ndarray, held: int) -> Ends:
        """Minimise the loss from each point, with one parameter held where it is."""

    @abc.abstractmethod
    def _panel_rows(self) -> int:
        """How many rows of panels `_draw` fills."""

    @abc.abstractmethod
    def _draw(self, figure: "SubFigure") -> None:
        """Draw the data beside the fitted model."""

    def _measure(self) -> tuple[str, str]:
        """What to call the loss, and the summary of the best one."""
        error = f" +/- {self.loglik_stderr:.2g}" if self.loglik_stderr else ""
        return "loss", f"log-likelihood {self.loglik:.3f}{error}"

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
        return self._bounds.values(places[:, None])[:, self._bounds.names.index(name)]

    def _profile(self, name: str, level: float) -> list[tuple[float, float]]:
        require_known([name], self.params, "free parameter", "profile")
        if not 0 < level < 1:
            raise ModelError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
        index, top = self._bounds.names.index(name), self._sample.threshold(level)
        # Another minimum that is nearly as good may be the better one along the way.
        rivals = self.minima[self.minima["fit.loss"] < self.deviance + top][list(self.params)][1:4]

        def refit(point: np.ndarray) -> tuple[np.ndarray, float]:
            points = np.tile(point, (1 + len(rivals), 1))
            for row, values in zip(points[1:], rivals.to_numpy(), strict=True):
                row[: len(values)] = self._bounds.point(np.resize(values, len(row)))[: len(values)]
            points[:, index] = point[index]
            found = self._refit(points.clip(0, 1), index)
            return found.points[found.best], float(found.losses[found.best]) - self.deviance

        if self._profiles.get(name, (0, []))[0] < top:
            points = uncertainty.walk_profile(self._point, index, self._errors[index], top, refit)
            self._profiles[name] = top, points
        return self._profiles[name][1]

    def plot(self, profiles: bool | Sequence[str] = False) -> "Figure":
        """Draw the data and the fit; and the profiles of all parameters or of the named."""
        chosen = [profiles] if isinstance(profiles, str) else profiles or []
        return _plot(self, list(self.params if chosen is True else chosen))

    def save(self, path: str | os.PathLike[str], *, profiles: bool = False) -> None:
        """Write the estimates as `.csv`, or the whole record of the fit as `.json`.

        The file appears whole or not at all. With `profiles`, each parameter also has `low` and
        `high`, the ends of its 95% `interval`.
        """
        save_fit(self, self._origin, path, profiles)

    def __repr__(self) -> str:
        return _as_text(self)


def _distinct(ends: Ends, errors: np.ndarray, same_loss: float) -> dict[int, int]:
    """For the best start of each minimum, how many reached it."""
    points, losses, reached = ends.points, ends.losses, dict[int, int]()
    for index in np.argsort(losses):
        if ends.outcomes[index] == "converged":
            near = (np.abs(points - points[index]) <= errors + 1e-7).all(1)
            same = [k for k in reached if near[k] and losses[index] - losses[k] < same_loss]
            first = same[0] if same else int(index)
            reached[first] = reached.get(first, 0) + 1
    return reached


def _cautions(fit: Fit) -> Iterator[str]:
    outcomes, losses = fit.starts["fit.outcome"], fit.minima["fit.loss"]
    if outcomes[fit.starts["fit.loss"].idxmin()] == "stopped on a plateau":
        yield Message(
            "The best start stopped on a plateau, where most parameters have no effect. Narrow the "
            "bounds, or raise ",
            Argument("starts"),
            ".",
        )
    elif not fit.converged:
        yield Message(
            "The best start did not converge, so the errors are not reliable. Raise ",
            Argument("iterations"),
            ".",
        )
    elif len(outcomes) > 1 and fit.minima["fit.starts"].iloc[0] == 1:
        yield Message(
            "Only one start reached the best minimum, so a better one may exist. Raise ",
            Argument("starts"),
            ".",
        )
    if rivals := int((losses[1:] < fit.deviance + fit._sample.threshold(0.95)).sum()):
        yield f"Other minima that fit about as well: {rivals}. The errors describe the best alone."
    for outcome, count in outcomes[outcomes.str.startswith("failed")].value_counts().items():
        yield f"{count} of {len(outcomes)} starts {outcome}."
    if fit._sample.size <= len(fit.params):
        yield "There are no more measurements than free parameters."
    names = list(fit.params)
    for row, first in enumerate(names):
        for second in names[row + 1 :]:
            if abs(value := fit.correlation.loc[first, second]) > _STRONG_CORRELATION:
                yield f"{first} and {second} are strongly correlated ({value:+.3f})."


def _as_text(fit: Fit) -> str:
    import pandas

    def remarks(name: str) -> str:
        found = {"on a bound": fit.at_bound, "poorly determined": fit.unidentified}
        return ", ".join(remark for remark, names in found.items() if name in names)

    rows = {
        name: {
            "estimate": f"{value:.5g}",
            "std. error": f"{fit.stderr[name]:.3g}",
            "": remarks(name),
        }
        for name, value in fit.params.items()
    }
    for name, size in fit.error_sizes.items():
        rows[name] = {"estimate": f"{size:.3g}", "std. error": "", "": ""}
    converged = int((fit.starts["fit.outcome"] == "converged").sum())
    measure, summary = fit._measure()
    lines = [
        f"{fit._origin.model}: {summary} on {fit._sample.size} points; "
        f"{converged} of {len(fit.starts)} starts converged",
        pandas.DataFrame(rows).T.to_string(),
    ]
    if len(fit.minima) > 1:
        best = fit.minima.head(_MOST_MINIMA_SHOWN).rename(
            columns={"fit.loss": measure, "fit.starts": "starts"}
        )
        text = best.to_string(index=False, float_format="{:.5g}".format)
        lines += ["", f"Distinct minima, the best {len(best)} of {len(fit.minima)}:", text]
    return "\n".join(
        line.rstrip() for part in [*lines, "", *fit.notes] for line in part.split("\n")
    ).rstrip()


def _plot(fit: Fit, profiles: Sequence[str]) -> "Figure":
    import matplotlib.pyplot as plt

    rows = math.ceil(len(profiles) / 3)
    heights = [3 * fit._panel_rows(), *([2.4 * rows] if rows else [])]
    figure = plt.figure(figsize=(10, 0.4 + sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    fit._draw(parts[0])
    for index, name in enumerate(profiles, 1):
        axes = parts[1].add_subplot(rows, 3, index)
        profile = fit.profile(name)
        axes.plot(profile["value"], profile["rise"], ".-")
        axes.axhline(fit._sample.threshold(0.95), color="0.5", linestyle="--")
        wide = 0 < 30 * profile["value"].min() < profile["value"].max()
        axes.set(xscale="log" if wide else "linear", ylabel="rise of the loss")
        axes.set_xlabel(name, parse_math=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(fit._origin.model, parse_math=False)
    return figure
