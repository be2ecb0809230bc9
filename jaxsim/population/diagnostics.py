"""What shows whether a population fit is right: residuals, NPDE and the visual predictive check."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxsim.model.arguments import positive_count
from jaxsim.model.errors import Argument, ModelError
from jaxsim.population.marginal import Sample
from jaxsim.population.study import STUDY_REPLICATES, Study

if TYPE_CHECKING:
    import pandas

_MOST_TOGETHER = 200  # of one subject's measurements
_MOST_TIMES, _MOST_BINS, _MOST_STRATA = 60, 12, 12
_FEWEST_IN_A_BIN, _FEWEST_AT_A_TIME = 20, 8
PERCENTILES = (5, 50, 95)


def residual_table(
    study: Study, sample: Sample, modes: np.ndarray, generator: np.random.Generator
) -> tuple["pandas.DataFrame", np.ndarray]:
    """`PopulationFit.residuals`, and the share of each subject's replicates that is unsolved."""
    import pandas

    seen, population = study.seen, sample.individuals.population
    chosen = (sample.weights.cumsum(0) < generator.random(len(modes))).sum(0)
    plausible = sample.draws.coordinates[
        chosen.clip(max=len(sample.weights) - 1), range(len(modes))
    ]
    three = np.stack([0 * modes + population.mean, modes, plausible])
    predicted, misfit, sd, _ = study.conditional.rows(
        study.values(population, three), population.sizes
    )
    imputed = _imputed(study, misfit[2], sd[2], generator)
    replicates = study.replicates(population, STUDY_REPLICATES, generator)
    censoring = {"censored": seen.censored.astype(int), "imputed": study.as_measured(imputed)}
    table = pandas.DataFrame(
        {
            "subject": seen.subject,
            "time": seen.time,
            "name": seen.output,
            "value": seen.value,
            "pred": predicted[0],
            "ipred": predicted[1],
            "iwres": np.where(seen.censored, np.nan, misfit[1] / sd[1]),
            "npde": npde(imputed, replicates, study.conditional.owner),
            **(censoring if seen.censored.any() else {}),
        }
    )
    return table, study.unsolved(replicates)


def _imputed(
    study: Study, misfit: np.ndarray, sd: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """A draw of how far each censored value lies from its limit, and 0 for the others.

    Leaving them out would leave the rest too high (Nguyen, Comets and Mentré 2012,
    J. Pharmacokinet. Pharmacodyn. 39, 499).
    """
    from scipy.stats import truncnorm

    data, found = study.objective.measured, np.zeros_like(misfit)
    if data.side is not None and data.width is not None:
        rows = data.side != 0
        side, width, misfit, sd = (x[rows] for x in (data.side, data.width, misfit, sd))
        low, high = np.sort([misfit, misfit - side * width], 0) / sd
        with np.errstate(all="ignore"):
            found[rows] = np.nan_to_num(
                sd * truncnorm.ppf(generator.random(len(sd)), low, high) - misfit
            )
    return found


def npde(measured: np.ndarray, replicates: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """Normalised prediction distribution errors (Brendel et al. 2006, Pharm. Res. 23, 2036).

    Each is the normal score of a measurement's rank among its replicates, once what the subject's
    earlier measurements predict has been taken out of all. The measured values share in that
    regression, so if the model is right their ranks are exactly uniform.
    """
    from scipy.special import ndtri

    found, order = np.zeros(len(measured)), np.argsort(owner, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(owner[order])) + 1):
        for rows in np.split(own, range(_MOST_TOGETHER, len(own), _MOST_TOGETHER)):
            both = np.vstack([measured[rows], replicates[:, rows]])
            both = both[~np.isnan(both).any(1)]
            apart, triangle = np.linalg.qr(both - both.mean(0))
            apart *= np.where(np.diag(triangle) < 0, -1, 1)
            ranks = (apart[1:] < apart[0]).sum(0) + 0.5
            found[rows[: len(ranks)]] = ndtri(ranks / len(both))
    return found


class Check(NamedTuple):
    """One panel of a visual predictive check. Percentiles are `(..., percentiles, bins)`."""

    output: str
    stratum: str
    times: np.ndarray
    values: np.ndarray
    middles: np.ndarray  # the median time in each bin
    measured: np.ndarray
    bands: np.ndarray  # the 2.5th, 50th and 97.5th percentiles of each, over the replicates


def predictive_checks(
    study: Study,
    residuals: "pandas.DataFrame",
    replicates: np.ndarray,
    stratify: str | Sequence[str],
    corrected: bool,
    bins: int | Sequence[float] | None,
) -> list[Check]:
    """If `corrected`, each value is times its bin's median population prediction over its own.

    That is the correction of Bergstrand et al. (2011, AAPS J. 13, 143).
    """
    strata, checks = _strata(study, [stratify] if isinstance(stratify, str) else stratify), []
    every = np.vstack([residuals.get("imputed", residuals["value"]), study.as_measured(replicates)])
    for (output, stratum), own in residuals.groupby(["name", strata], sort=True):
        values, times, typical = every[:, own.index], own["time"].to_numpy(), own["pred"].to_numpy()
        place = _bins(times, bins)
        members = [place == each for each in np.unique(place)]
        for rows in members if corrected else ():
            # A value that is predicted to be zero cannot be scaled.
            scaled = rows & (typical > 0)
            if scaled.any():
                values[:, scaled] *= np.median(typical[scaled]) / typical[scaled]
        percentile = np.nanpercentile if np.isnan(values).any() else np.percentile
        found = np.stack([percentile(values[:, x], PERCENTILES, 1).T for x in members], -1)
        bands = percentile(found[1:], (2.5, 50, 97.5), 0)
        middles = np.array([np.median(times[rows]) for rows in members])
        checks.append(Check(output, stratum, times, values[0], middles, found[0], bands))
    return checks


def _strata(study: Study, titles: Sequence[str]) -> np.ndarray:
    """A label for each measurement. An empty cell has its subject's last or next value."""
    import pandas

    records, parts = study.seen.records, []
    for title in (records.sheet.find(each, "stratify") for each in titles):
        labels = pandas.Series(records.sheet.labels(title)[records.row])
        labels = labels.where(records.sheet.filled(title)[records.row])
        labels = labels.groupby(records.subject).ffill().groupby(records.subject).bfill()
        parts.append([f"{title} = {x}" for x in labels.fillna("none")[study.seen.record]])
    found = np.array(
        [", ".join(x) for x in zip(*parts, strict=True)] or [""] * len(study.seen.time)
    )
    if (count := len(set(found))) > _MOST_STRATA:
        raise ModelError(
            Argument("stratify"),
            f" makes {count} groups, and {_MOST_STRATA} can be drawn; add a column of classes",
        )
    return found


def _bins(times: np.ndarray, bins: int | Sequence[float] | None) -> np.ndarray:
    """Each time's bin. By default a few planned times are one each, and others share equally."""
    if bins is None:
        distinct, place = np.unique(times, return_inverse=True)
        if len(distinct) <= _MOST_TIMES and len(times) >= _FEWEST_AT_A_TIME * len(distinct):
            return place
        bins = int(np.clip(len(times) // _FEWEST_IN_A_BIN, min(6, len(times)), _MOST_BINS))
    if np.ndim(bins) == 0:
        shares = np.linspace(0, 1, positive_count(bins, "bins", 1000) + 1)
        return np.searchsorted(np.quantile(times, shares[1:-1]), times)
    edges = np.sort(np.asarray(bins, float))
    if not (len(edges) > 1 and edges[0] <= times.min() and times.max() <= edges[-1]):
        raise ModelError(
            Argument("bins"), f": the edges must span {times.min():g} to {times.max():g}"
        )
    return np.searchsorted(edges[1:-1], times, "right")
