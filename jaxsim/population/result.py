"""What `fit_population` returns."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsim.backend.devices import arithmetic
from jaxsim.fitting.saving import write_json
from jaxsim.model.arguments import positive_count
from jaxsim.model.dde import DDE
from jaxsim.model.errors import ModelError, require_known
from jaxsim.model.network import Network
from jaxsim.population import plots
from jaxsim.population.diagnostics import predictive_checks
from jaxsim.population.distribution import Population
from jaxsim.population.effects import LINKS, Effect
from jaxsim.population.parameters import correlated_pairs, omega_name
from jaxsim.population.record import Record, read_record, some_subjects
from jaxsim.population.study import RTOL, Study, generator_for
from jaxsim.population.trials import new_trial
from jaxsim.results import pages
from jaxsim.results.atomic import check_destination, replacing
from jaxsim.results.csv import write_table
from jaxsim.subjects.options import TableOptions, TableSource

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

SUFFIXES = (".json", ".csv", ".html")
_REPLICATES = 500
# For each scale of an interval: the map onto it, the slope of that, and the map back.
_SCALES: dict[str, tuple[Callable[[Any], Any], ...]] = {
    "normal": (float, lambda x: 1, float),
    "lognormal": (np.log, lambda x: 1 / x, np.exp),
    "logit": (LINKS["logit"].to_normal, lambda x: 1 / (x - x**2), LINKS["logit"].from_normal),
    "correlation": (np.arctanh, lambda x: 1 / (1 - x**2), np.tanh),
}


class PopulationFit:
    """The outcome of `fit_population`. Print it for a table.

    Attributes:
        params: The typical values, and the other free parameters, by name.
        omega: The SD of each random effect, on the scale where it is normal. One that has
            collapsed is 0.
        correlation: A table of the random effects' correlations.
        error_sizes: `sd.NAME` and `cv.NAME`, for each output whose error was estimated.
        stderr: The standard errors of `params` and `error_sizes`, and of `omega.NAME` and
            `corr.NAME.NAME`. One is infinite on a bound, or if the data do not determine it.
        loglik: The log-likelihood at the estimates.
        loglik_stderr: Its Monte Carlo error.
        loglik_linearised: That of the model made linear about each subject's mode, as Monolix gives
            it by linearisation. It is only for comparing with that, and NaN if values are censored.
        aic: Minus twice `loglik`, plus twice the number of estimates.
        bic: Minus twice `loglik`, plus the number of estimates times ln(number of subjects).
        converged: Whether the search reached a maximum.
        notes: What was left out of the table, and what to be careful of.
        individuals: A table by subject: its covariates and its most likely parameters at its
            start, and each random effect as `eta.NAME`.
        shrinkage: For each effect, 1 less the SD of those etas over its `omega`.
        residuals: A table of the measurements, with the population's prediction `pred`, the
            individual's `ipred`, its weighted residual `iwres`, and `npde`. A censored value has no
            `iwres`, and its NPDE is that of a value `imputed` by a draw.
        history: A table of the estimates and the log-likelihood at each step of the search.
    """

    def __init__(self, record: Record, study: Study | None = None) -> None:
        import pandas

        self._record, self._study, estimates = record, study, record["estimates"]
        self._effects = tuple(Effect(**each) for each in record["effects"])
        self._estimates = named = {name: float(x["estimate"]) for name, x in estimates.items()}
        self.params = {name: named[name] for name in record["bounds"]}
        self.omega = {each.name: named[omega_name(each)] for each in self._effects}
        self.error_sizes = {name: named[name] for name in record["errors"]}
        self.stderr = {name: x["stderr"] or math.inf for name, x in estimates.items()}
        matrix, pairs = np.eye(len(self.omega)), correlated_pairs(self._effects)
        for name, pair in pairs.items():
            matrix[pair] = matrix[pair[::-1]] = named.get(name, 0)
        self.correlation = pandas.DataFrame(matrix, list(self.omega), list(self.omega))
        self.loglik, self.loglik_stderr = float(record["loglik"]), float(record["loglik_stderr"])
        self.loglik_linearised = float(record["loglik_linearised"] or math.nan)
        self.converged, self.notes = bool(record["converged"]), tuple(record["notes"])
        self.individuals = pandas.DataFrame(record["individuals"]).set_index("subject")
        self.history = pandas.DataFrame(record["history"], dtype=float)
        table = pandas.DataFrame(record["residuals"])
        self.residuals = table.astype(dict.fromkeys(("pred", "ipred", "iwres", "npde"), float))
        count = len(named.keys() | pairs.keys())
        self.aic = 2 * count - 2 * self.loglik
        self.bic = math.log(len(self.individuals)) * count - 2 * self.loglik
        self.shrinkage = {
            name: 1 - float(self.individuals[f"eta.{name}"].std(ddof=0)) / omega if omega else 1.0
            for name, omega in self.omega.items()
        }

    @functools.cached_property
    def _population(self) -> Population:
        varies = [each for each in self._effects if self.omega[each.name]]
        names = [each.name for each in varies]
        root = np.linalg.cholesky(self.correlation.loc[names, names])
        root *= np.array([self.omega[name] for name in names])[:, None]
        return Population(self.params, self.error_sizes, self._effects, varies, root)

    def interval(self, name: str, level: float = 0.95) -> tuple[float, float]:
        """A confidence interval, for any name in `stderr`.

        It is symmetric on the estimate's log, logit or Fisher's z scale, by Student's t with one
        degree of freedom fewer than there are subjects.
        """
        from scipy import stats

        require_known([name], self.stderr, "estimate", "interval")
        if not 0 < level < 1:
            raise ModelError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
        onto, slope, back = _SCALES[self._record["estimates"][name]["scale"]]
        value, error, subjects = self._estimates[name], self.stderr[name], len(self.individuals)
        if error == math.inf:
            return float(back(-error)), float(back(error))
        # An estimated variance is too small by what its mean absorbed.
        error *= slope(value) * math.sqrt(subjects / (subjects - 1))
        reach = error * stats.t.ppf((1 + level) / 2, subjects - 1)
        with np.errstate(over="ignore"):
            return float(back(onto(value) - reach)), float(back(onto(value) + reach))

    def plot(self) -> "Figure":
        """Draw the goodness of fit of each output, and the path of the search."""
        import matplotlib.pyplot as plt

        return self._goodness_of_fit(plt.figure)

    def _goodness_of_fit(self, new: plots.NewFigure) -> "Figure":
        return plots.goodness_of_fit(new, self._record["model"], self.residuals, self.history)

    def vpc(
        self,
        *,
        stratify: str | Sequence[str] = (),
        prediction_corrected: bool = False,
        bins: int | Sequence[float] | None = None,
        replicates: int = _REPLICATES,
        key: jax.Array | None = None,
    ) -> "Figure":
        """Draw a visual predictive check: the data's percentiles, among those of repeated studies.

        Args:
            stratify: One or more of the table's columns. Each of their values has a panel.
            prediction_corrected: Scale each value by its population prediction, so that subjects
                with different doses or covariates can share a panel.
            bins: How many bins of time, with equally many measurements; or their edges.
            replicates: How many times the study is repeated.
            key: A JAX key. By default the draws follow from the fit's.
        """
        import matplotlib.pyplot as plt

        count = positive_count(replicates, "replicates", 100_000, smallest=40)
        repeated = self._replicates(count, key)
        return self._vpc(plt.figure, repeated, stratify, prediction_corrected, bins)

    def _replicates(self, count: int = _REPLICATES, key: jax.Array | None = None) -> np.ndarray:
        study = self._with_a_model("vpc")
        generator = generator_for(jax.random.key(self._record["vpc_seed"]) if key is None else key)
        with arithmetic("float64"):
            return study.replicates(self._population, count, generator)

    def _vpc(
        self,
        new: plots.NewFigure,
        replicates: np.ndarray,
        stratify: str | Sequence[str] = (),
        corrected: bool = False,
        bins: int | Sequence[float] | None = None,
    ) -> "Figure":
        study, title = self._with_a_model("vpc"), self._record["model"]
        if (unsolved := study.unsolved(replicates)).any():
            names = some_subjects(study.conditional.subjects, unsolved > 0)
            title += f"\nwithout up to {unsolved.max():.1%} of the draws, which failed, for {names}"
        checks = predictive_checks(study, self.residuals, replicates, stratify, corrected, bins)
        return plots.predictive_check(new, title, checks, corrected)

    def simulate(
        self, table: TableSource, *, key: jax.Array, errors: bool = True, **options: Any
    ) -> "pandas.DataFrame":
        """A new virtual trial: the table, with measurements of subjects that are drawn afresh.

        Each row that is no dose or reset gets a value, in the column that the fit read. If several
        outputs shared that one, and this table does not say which a row is, each has its own.

        Args:
            table: Doses, times and covariates, as for `predict`.
            key: A JAX key.
            errors: Whether to add the errors of measurement.
            options: Those of the fit that differ for this table, such as `dosed` or `params`. The
                outputs and their errors stay the same.
        """
        study = self._with_a_model("simulate")
        with arithmetic("float64"):
            return new_trial(study, self._population, table, options, errors, generator_for(key))

    def _with_a_model(self, method: str) -> Study:
        if self._study is None:
            raise ModelError(f"{method} needs the model, so give load that too, with its table")
        return self._study

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole fit as `.json`, the estimates as `.csv`, or a report as `.html`."""
        suffix = check_destination(path, SUFFIXES)
        with replacing(path) as draft:
            if suffix == ".json":
                write_json(self._record, draft, indent=None)
            elif suffix == ".csv":
                write_table(self._table().assign(converged=self.converged), draft)
            else:
                draft.write_text(self._page(), encoding="utf-8")

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Network | DDE | None = None,
        table: "TableSource | None" = None,
        **options: Any,
    ) -> "PopulationFit":
        """The fit that was saved as `.json`. Nothing in the file is run.

        For `vpc` and `simulate`, also give the model, the table, and the options that say how the
        table is read and solved. They are refused unless they give the saved predictions.
        """
        record = read_record(path)
        try:
            found = cls(record)
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise ModelError(f"{path} is damaged: {error!r}") from None
        if model is None and table is None and not options:
            return found
        if model is None or table is None:
            raise ModelError("load takes the model and its table together, or neither")
        with arithmetic("float64"):
            study = Study(model, table, found._effects, TableOptions(**{"rtol": RTOL, **options}))
            if not study.reproduces(found._population, found.individuals, found.residuals):
                raise ModelError(f"{path} is not a fit of this model, table and options")
        return cls(record, study)

    def _table(self) -> "pandas.DataFrame":
        import pandas

        shrinkage = {omega_name(each): self.shrinkage[each.name] for each in self._effects}
        rows = [
            (name, value, self.stderr[name], *self.interval(name), shrinkage.get(name, math.nan))
            for name, value in self._estimates.items()
        ]
        return pandas.DataFrame(
            rows, None, ["name", "estimate", "stderr", "low", "high", "shrinkage"]
        )

    def _in_words(self) -> tuple[list[str], list[list[str]]]:
        """The lines of the summary, and the table's cells with their titles first."""
        summary = [
            f"{self._record['model']}: {len(self.residuals):,} points from "
            f"{len(self.individuals):,} subjects; {'' if self.converged else 'NOT '}converged",
            f"-2 log L {-2 * self.loglik:.2f} +/- {2 * self.loglik_stderr:.2f}, "
            f"AIC {self.aic:.2f}, BIC {self.bic:.2f}",
        ]
        rows = [["", "estimate", "std. error", "95% interval", "shrinkage"]]
        for name, value, error, low, high, shrinkage in self._table().to_numpy():
            spread = [f"{error:.3g}", f"{low:.4g} to {high:.4g}"] if error < math.inf else ["", ""]
            rows.append([name, f"{value:.5g}", *spread, f"{shrinkage:.0%}".replace("nan%", "")])
        return summary, rows

    def __repr__(self) -> str:
        import pandas

        summary, (titles, *rows) = self._in_words()
        table = pandas.DataFrame(rows, columns=titles).set_index("").rename_axis(None).to_string()
        lines = [*summary, *table.splitlines(), "", *self.notes]
        return "\n".join(line.rstrip() for line in lines).rstrip()

    def _page(self) -> str:
        from matplotlib.figure import Figure

        summary, (titles, *rows) = self._in_words()
        figures = {"Goodness of fit, and convergence": self._goodness_of_fit(Figure)}
        if self._study is not None:
            replicates = self._replicates()
            figures["Visual predictive check"] = self._vpc(Figure, replicates)
            figures["Corrected for prediction"] = self._vpc(Figure, replicates, corrected=True)
        own = self.individuals.reset_index()
        cells = [[name, *(f"{x:.4g}" for x in values)] for name, *values in own.to_numpy()]
        return pages.whole(
            "jaxsim population fit",
            "<h1>Population fit</h1>",
            pages.paragraphs(summary),
            f"<h2>Estimates</h2>{pages.text_table(titles, rows)}",
            f"<h2>Notes</h2>{pages.paragraphs(self.notes)}" if self.notes else "",
            *(f"<h2>{escape(x)}</h2>{pages.image(figure, x)}" for x, figure in figures.items()),
            f"<h2>Individuals</h2>{pages.text_table(list(own), cells)}",
        )
