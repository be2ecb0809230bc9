"""What `fit` returns: a model's curves, fitted to measurements with errors."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxsim.backend.devices import arithmetic
from jaxsim.fitting import uncertainty
from jaxsim.fitting.objective import Objective, is_error_size, left_out_of_the_loss
from jaxsim.fitting.saving import Origin
from jaxsim.fitting.search import Outcome, best_of
from jaxsim.fitting.smooth import SmoothFit
from jaxsim.fitting.surface import Surface
from jaxsim.readers.tables.measurements import Observations

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

_CURVE_POINTS = 400
_MOST_SUBJECTS_NAMED = 8
_TOO_LARGE = "Chi-square is far too large: the model or the SDs are wrong, and so are the errors."
_curves = jax.jit(Objective.curves)


class CurveFit(SmoothFit):
    """A `Fit` with residuals."""

    def __init__(
        self,
        objective: Objective,
        surface: Surface,
        data: Observations,
        outcomes: list[Outcome],
        origin: Origin,
    ) -> None:
        import pandas
        from scipy import stats

        self._objective, self._subjects = objective, data.records.subjects
        design, best = objective.design, best_of(outcomes)
        free = sum(not is_error_size(name, design) for name in surface.bounds.names)
        sample = uncertainty.Sample(len(data.time), free, set(design.kinds) != {"known"})
        loglik = -(best.value + left_out_of_the_loss(objective, data)) / 2
        super().__init__(origin, surface, outcomes, sample, loglik, data.notes)
        residuals, fitted = best.details
        misfit, sd, predicted = (x[: sample.size] for x in (*residuals, fitted.predicted))
        exact = data.censored == 0
        scaled = np.where(exact, misfit / sd, np.nan)
        self.error_sizes = {name: float(size) for name, size in fitted.error_sizes.items()}
        self.chi2, spare = float(scaled[exact] @ scaled[exact]), sample.size - free
        if spare > 0 and not self.error_sizes and stats.chi2.sf(self.chi2, spare) < 1e-4:
            self.notes += (_TOO_LARGE,)
        self.residuals = pandas.DataFrame(
            {
                "subject": data.subject,
                "time": data.time,
                "name": data.output,
                "value": data.value,
                "predicted": predicted,
                "sd": sd,
                "residual": scaled,
                **({} if exact.all() else {"censored": data.censored.astype(int)}),
            }
        )

    def loss(self, params: Mapping[str, object]) -> jax.Array:
        """The loss as a JAX function, as `loss_function` gives it. Names left out are as fitted."""
        combined = {
            k: v for k, v in self.error_sizes.items() if f"balance.{k[3:]}" in self._bounds.names
        }
        objective = self._objective
        if jax.numpy.result_type(float) == np.float32:
            # The fit's own tolerance is for double precision.
            objective = objective.with_solver(rtol=max(objective.design.solver.rtol or 0, 1e-5))
        return objective.loss({**self.params, **combined, **params}, self._subjects)

    def _measure(self) -> tuple[str, str]:
        measure = "loss" if self.error_sizes else "chi-square"
        return measure, f"{measure} {self.deviance:.3f}"

    def _panel_rows(self) -> int:
        return len(self._objective.design.outputs)

    def _draw(self, figure: "SubFigure") -> None:
        design, table = self._objective.design, self.residuals
        cohort = self._objective.cohort.densely(_CURVE_POINTS)
        with arithmetic("float64"):
            drawn = _curves(dataclasses.replace(self._objective, cohort=cohort), self.params)[0]
        curves = np.asarray(drawn).reshape(*cohort.times.shape, -1)
        grid = figure.add_gridspec(len(design.outputs), 6)
        for row, (name, kind) in enumerate(zip(design.outputs, design.kinds, strict=True)):
            main, residual = figure.add_subplot(grid[row, :4]), figure.add_subplot(grid[row, 4:])
            for member, index in enumerate(cohort.subject):
                main.plot(cohort.times[member], curves[member, :, row], color=f"C{index}")
            for index, subject in enumerate(self._subjects):
                own, color = (
                    table[(table["name"] == name) & (table["subject"] == subject)],
                    f"C{index}",
                )
                censored, own = own[own["residual"].isna()], own[own["residual"].notna()]
                main.plot(censored["time"], censored["value"], "x", markersize=4, color=color)
                bars = own["sd"] if kind == "known" else None
                main.errorbar(
                    own["time"], own["value"], bars, fmt="o", markersize=3, color=color, alpha=0.7
                )
                main.plot([], [], color=color, label=subject.replace("$", r"\$"))
                residual.plot(own["time"], own["residual"], "o", markersize=3, color=color)
            if 1 < len(self._subjects) <= _MOST_SUBJECTS_NAMED:
                main.legend(title="subject", frameon=False)
            main.set_title(name, parse_math=False)
            residual.axhspan(-2, 2, color="0.92", zorder=0)
            residual.set(title="residuals", ylabel="SDs", xlabel="time")
            main.set_xlabel("time")
