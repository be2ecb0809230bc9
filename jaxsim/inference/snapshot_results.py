"""What `fit_snapshots` returns, for one gene and for many."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.backend.devices import one_lapack_thread
from jaxsim.fitting.result import Ends, Fit
from jaxsim.fitting.saving import Origin
from jaxsim.fitting.uncertainty import Sample
from jaxsim.inference.cell_counts import MISSING
from jaxsim.inference.scoring import curvature_at, search
from jaxsim.inference.snapshot_likelihood import Likelihood, binomial
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.results.atomic import check_destination, replacing
from jaxsim.results.csv import write_table

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

_PROFILE_ITERATIONS = 200
_MOST_PANELS, _MOST_BARS = 4, 60
_CAPTURES_DRAWN = 50


class SnapshotFit(Fit):
    """A `Fit` of the distribution of counts among cells."""

    def __init__(
        self, likelihood: Likelihood, ends: Ends, origin: Origin, notes: Sequence[str]
    ) -> None:
        self._likelihood, point = likelihood, ends.points[ends.best]
        curvature = curvature_at(likelihood, likelihood.checked(point))
        self._limits, bounds = likelihood.limits, likelihood.family.bounds
        sample, loglik = Sample(likelihood.size, len(point), False), -ends.losses[ends.best] / 2
        super().__init__(origin, bounds, ends, curvature, sample, loglik, notes)
        likelihood.release()

    def _refit(self, points: np.ndarray, held: int) -> Ends:
        try:
            with one_lapack_thread():
                return search(self._likelihood, points, _PROFILE_ITERATIONS, held)
        finally:
            self._likelihood.limits = self._limits
            self._likelihood.release()

    def _panel_rows(self) -> int:
        return len(self._likelihood.family.species)

    def _draw(self, figure: "SubFigure") -> None:
        likelihood = self._likelihood
        family, cells, times = likelihood.family, likelihood.cells, likelihood.times
        near, capture = family.at(self._point)
        space, _, law = family.solve(near, self._limits, times, False)
        shown = np.unique(np.linspace(0, len(times) - 1, _MOST_PANELS).round().astype(int))
        grid = figure.subplots(len(family.species), len(shown), squeeze=False)
        for (row, column), axes in np.ndenumerate(grid):
            index = shown[column]
            own = (cells.times == times[index]) & (cells.counts[:, row] != MISSING)
            title = (
                "steady state" if times[index] == np.inf else f"time {times[index] + family.t0:g}"
            )
            axes.set(title=title, ylabel="share of cells" if column == 0 else "")
            axes.set_xlabel(family.species[row], parse_math=False)
            if not own.any():
                continue
            counts, weights = cells.counts[own, row], cells.weights[own]
            width = counts.max() // _MOST_BARS + 1
            edges = np.arange(0, counts.max() + 2 * width + 1, width)
            true = np.bincount(space.states[:, family.observed[row]], law.chances[index, 0])
            levels = (np.arange(_CAPTURES_DRAWN) + 0.5) / _CAPTURES_DRAWN
            shares = np.quantile(np.repeat(cells.capture[own] * (capture or 1), weights), levels)
            seen, expected = np.arange(edges[-1]), np.zeros(edges[-1])
            if shares.min() == 1:
                expected[: len(true)] = true[: len(seen)]
            else:
                for share, repeats in zip(*np.unique(shares, return_counts=True), strict=True):
                    thinned = binomial(seen[:, None], np.arange(len(true)), share) @ true
                    expected += thinned * repeats / len(shares)
            observed = np.histogram(counts, edges, weights=weights)[0] / weights.sum()
            axes.stairs(observed, edges - 0.5, fill=True, color="0.8", label="cells")
            axes.plot(
                edges[:-1] + (width - 1) / 2, expected.reshape(-1, width).sum(1), ".-", label="fit"
            )
        grid[0, -1].legend(frameon=False)


class GeneFits(Mapping[str, Fit]):
    """The fits of many genes. `fits[gene]` is one's `Fit`, and `table` has them all.

    Attributes:
        table: A row for each gene, with each estimate, its `NAME.stderr`, and `fit.loglik`,
            `fit.cells`, `fit.outcome`, `fit.at_bound` and `fit.unidentified`.
        failed: For each gene that has no fit, why. Its row has no numbers, and it is not a key.
        notes: What was left out of the table of counts.
    """

    def __init__(
        self, found: Mapping[str, Fit | ModelError], names: Sequence[str], notes: Sequence[str]
    ) -> None:
        import pandas

        self._fits = {gene: fit for gene, fit in found.items() if isinstance(fit, Fit)}
        self.failed = {gene: str(why) for gene, why in found.items() if gene not in self._fits}
        self.notes, self._names = tuple(notes), names
        rows = list(map(_summary, found.values()))
        titles = [title for name in names for title in (name, f"{name}.stderr")]
        titles += [f"fit.{x}" for x in ("loglik", "cells", "outcome", "at_bound", "unidentified")]
        self.table: pandas.DataFrame = pandas.DataFrame(rows, list(found), titles).rename_axis(
            "gene"
        )

    def __getitem__(self, gene: str) -> Fit:
        if gene in self.failed:
            raise UnknownNameError(f"gene {gene} has no fit: {self.failed[gene]}")
        if gene not in self._fits:
            raise UnknownNameError(describe_unknown("gene", gene, self._fits))
        return self._fits[gene]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def save(self, path: str | os.PathLike[str], *, profiles: bool = False) -> None:
        """Write `table` as `.csv`. `profiles` adds 95% intervals, as `NAME.low` and `NAME.high`."""
        check_destination(path, (".csv",))
        table = self.table.copy()
        for name in self._names if profiles else ():
            for gene, fit in self.items():
                table.loc[gene, [f"{name}.low", f"{name}.high"]] = fit.interval(name)
        with replacing(path) as draft:
            write_table(table.reset_index(), draft)

    def __repr__(self) -> str:
        converged = sum(fit.converged for fit in self.values())
        text = self.table.drop(columns=["fit.cells", "fit.outcome"]).to_string(
            max_rows=12, float_format="{:.5g}".format
        )
        failures = [f"{gene} failed: {why}" for gene, why in list(self.failed.items())[:5]]
        head = f"{len(self.table)} genes: {converged} converged, {len(self.failed)} failed"
        return "\n".join([head, text, *failures, *self.notes])


def _summary(fit: Fit | ModelError) -> dict[str, object]:
    if not isinstance(fit, Fit):
        return {"fit.outcome": f"failed: {fit}"}
    return {
        **fit.params,
        **{f"{name}.stderr": error for name, error in fit.stderr.items()},
        "fit.loglik": fit.loglik,
        "fit.cells": fit._sample.size,
        "fit.outcome": "converged" if fit.converged else "stopped",
        "fit.at_bound": " ".join(fit.at_bound),
        "fit.unidentified": " ".join(fit.unidentified),
    }
