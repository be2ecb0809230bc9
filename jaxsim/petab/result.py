"""The fit of a PEtab problem: its plots, and its estimates as a parameter table."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxsim.fitting.saving import Origin
from jaxsim.fitting.search import Outcome, best_of
from jaxsim.fitting.smooth import SmoothFit
from jaxsim.fitting.surface import Surface
from jaxsim.fitting.uncertainty import Sample
from jaxsim.petab.likelihood import Likelihood
from jaxsim.results.atomic import check_destination, replacing

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

_COLUMNS, _MOST_NAMED = 3, 6


class ProblemFit(SmoothFit):
    """Its loss is minus twice the logarithm of the likelihood times any priors but uniform ones."""

    def __init__(
        self,
        origin: Origin,
        likelihood: Likelihood,
        surface: Surface,
        outcomes: list[Outcome],
        tables: tuple["pandas.DataFrame", "pandas.DataFrame"],
    ) -> None:
        self._likelihood, (self._parameters, measurements) = likelihood, tables
        found, information = best_of(outcomes).details
        with jax.enable_x64(True):
            loglik, scaled = likelihood.loglik(found), likelihood.scaled_residuals(found)
        sample = Sample(len(measurements), len(surface.bounds.names), estimated=False)
        kinks = likelihood.laplace.any()
        super().__init__(
            origin, surface, outcomes, sample, float(loglik), (), information if kinks else None
        )
        self.chi2 = float(scaled @ scaled)
        self.residuals = measurements.assign(simulation=found.value, sd=found.size, residual=scaled)

    def save(self, path: str | os.PathLike[str], *, profiles: bool = False) -> None:
        """Also `.tsv`: the problem's parameter table, with the estimates as its nominal values."""
        if Path(path).suffix.lower() != ".tsv":
            return super().save(path, profiles=profiles)
        check_destination(path, (".tsv",))
        listed = self._likelihood.tables.parameters.items()
        values = [
            repr(self.params[x]) if x in self.params else y.row["nominalValue"] for x, y in listed
        ]
        with replacing(path) as draft:
            self._parameters.assign(nominalValue=values).to_csv(draft, sep="\t", index=False)

    def _panel_rows(self) -> int:
        return math.ceil((1 + len(self._likelihood.rows)) / _COLUMNS)

    def _draw(self, figure: "SubFigure") -> None:
        def panel(number: int) -> "Axes":
            return figure.add_subplot(self._panel_rows(), _COLUMNS, number)

        self._draw_waterfall(panel(1))
        for number, (name, rows) in enumerate(self._likelihood.rows.items(), 2):
            self._draw_observable(axes := panel(number), rows)
            axes.set_title(name, parse_math=False, fontsize="medium")

    def _draw_waterfall(self, axes: "Axes") -> None:
        starts = self.starts.sort_values("fit.loss", ignore_index=True)
        for outcome, own in starts[np.isfinite(starts["fit.loss"])].groupby("fit.outcome"):
            marker = "o" if outcome == "converged" else "x"
            axes.plot(own.index + 1, own["fit.loss"] - self.deviance, marker, ms=4, label=outcome)
        axes.set_yscale("symlog", linthresh=0.1)
        axes.set(xlabel="start, from the best", ylabel="loss above the best")
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.legend(frameon=False, fontsize="small")

    def _draw_observable(self, axes: "Axes", rows: np.ndarray) -> None:
        """Against the time or, where no experiment has several times, against the experiment."""
        listed = self._likelihood.tables.measurements
        table = self.residuals.iloc[rows].assign(experiment=[listed[i].experiment for i in rows])
        groups = table.groupby("experiment", sort=False)
        if self._likelihood.logged[rows[0]]:
            axes.set_yscale("log")
        if groups["time"].nunique().max() == 1 or np.isinf(table["time"]).any():
            places = table.groupby(["experiment", "time"], sort=False).ngroup() + 1
            axes.plot(places, table["measurement"], "o", ms=3, alpha=0.7)
            axes.plot(places, table["simulation"], "k_", ms=10)
            axes.set_xlabel("experiment")
            return
        for index, (name, own) in enumerate(groups):
            own, label = own.sort_values("time"), str(name).replace("$", r"\$")
            axes.plot(own["time"], own["measurement"], "o", ms=3, alpha=0.7, color=f"C{index}")
            axes.plot(own["time"], own["simulation"], color=f"C{index}", label=f" {label}")
        if 1 < len(groups) <= _MOST_NAMED:
            axes.legend(frameon=False, fontsize="x-small")
        axes.set_xlabel("time")
