"""`fit_snapshots`: a network's parameters, from counts of molecules in many cells."""

import numbers
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxsim import api
from jaxsim.backend.devices import one_lapack_thread
from jaxsim.ensemble.progress import Progress, shown_progress
from jaxsim.fitting.bounds import read_bounds, starting_points
from jaxsim.fitting.result import Fit
from jaxsim.fitting.saving import Origin
from jaxsim.inference.cell_counts import Cells, read_counts
from jaxsim.inference.scoring import search
from jaxsim.inference.snapshot_likelihood import Family, Likelihood
from jaxsim.inference.snapshot_results import GeneFits, SnapshotFit
from jaxsim.model.arguments import output_times, positive_count
from jaxsim.model.errors import Argument, ModelError
from jaxsim.model.network import Network
from jaxsim.model.values import is_traced, read_overrides
from jaxsim.subjects.options import TableSource
from jaxsim.validation.references.chain import starting_values
from jaxsim.validation.references.master import MAX_STATES

_STARTS = 8


def fit_snapshots(
    model: Network,
    counts: TableSource,
    *,
    free: Mapping[str, tuple[float, float]],
    key: jax.Array,
    starts: int | None = None,
    observe: str | Sequence[str] | Mapping[str, str] | None = None,
    genes: Sequence[str] | None = None,
    capture: float | str | None = None,
    columns: Mapping[str, str | None] | None = None,
    rows: Mapping[str, object] | None = None,
    params: Mapping[str, object] | None = None,
    initial: Mapping[str, object] | None = None,
    t0: float = 0,
    iterations: int = 200,
    max_states: int = MAX_STATES,
    progress: Progress | bool | None = None,
) -> Fit | GeneFits:
    """Estimate parameters from counts in independent cells, by their exact likelihood.

    Columns that are named as species are fitted together, and other species are summed out. If
    there is none, each column of numbers is a gene, which is fitted alone; and so is each value of
    a column `gene`. Cells are at steady state, unless a time column says when each was counted.

    Args:
        model: A network that `validation.exact` can solve.
        counts: The path of a CSV, TSV or xlsx file, or a DataFrame, with a row for each cell.
        free: Bounds for each parameter to estimate, and for `"capture"` if that is unknown. Bounds
            above zero are searched on a log scale.
        key: A JAX key, which places the starts.
        starts: How many. The first has the model's own values. By default there are 8, of which
            each of many genes uses only enough for two to reach its best minimum.
        observe: The species that were counted, or the column of each. For genes it is by default
            the one species that is in no conservation law.
        genes: Which genes to fit, if not all.
        capture: The chance that a molecule is counted: a number, or a column's title.
        columns: The column of the `"time"` or the `"gene"`, or None if there is no such column.
        rows: For some columns, the value, list of values or `(low, high)` range to keep.
        params: Fixed values.
        initial: Every cell's counts at `t0`.
        t0: The start time.
        iterations: The most for each start.
        max_states: As for `validation.exact`.
        progress: Whether to show a bar, or a function of the fraction done.

    Returns:
        A `Fit` for one gene, or `GeneFits` for several.

    Examples:
        >>> import pandas
        >>> steps = [js.Reaction("-> M", rate="k"), js.Reaction("M ->", rate=1)]
        >>> gene, cells = js.Network({"M": 0}, steps, {"k": 1}), pandas.DataFrame({"M": [2, 3, 7]})
        >>> found = js.fit_snapshots(gene, cells, free={"k": (0.1, 100)}, key=jax.random.key(0))
        >>> round(found.params["k"], 1)
        4.0
    """
    if is_traced(free, key, capture, params, initial, t0):
        raise ModelError("fit_snapshots cannot run under jit, grad or vmap")
    iterations = positive_count(iterations, "iterations")
    max_states, t0 = positive_count(max_states, "max_states"), float(output_times([t0], t0)[1])
    model = api.stochastic(model)
    starting_values(model, params, initial, t0)
    definition = model._definition
    given = read_overrides(
        params, initial, definition.parameters, definition.species, definition.rules
    )
    declared = {"capture": np.array(0.5), **definition.start}
    bounds = read_bounds(free, declared, given)
    if "capture" in free and "capture" not in definition.start:
        if capture is not None:
            raise ModelError("the capture efficiency is both free and given")
        if not 0 < free["capture"][0] < free["capture"][1] <= 1:
            raise ModelError("the bounds of 'capture' must be above 0 and at most 1")
    elif species := [name for name in free if name in model.species]:
        raise ModelError(f"{species[0]!r} is a whole number of molecules, which cannot be fitted")
    capture = 1 if capture is None else capture
    if not (
        isinstance(capture, str) or isinstance(capture, numbers.Real) and 0 < float(capture) <= 1
    ):
        raise ModelError(
            Argument("capture"), f" must be above 0 and at most 1, or a column, not {capture!r}"
        )
    table = read_counts(model, counts, observe, genes, columns or {}, rows or {}, capture, t0)
    family = Family(model, given, bounds, table.species, t0, max_states)
    points, origin = (
        starting_points(bounds, declared, key, _STARTS if starts is None else starts),
        Origin.of(model.name, counts, free, key),
    )

    def fit(cells: Cells, origin: Origin, notes: Sequence[str]) -> Fit:
        if not len(cells.weights):
            raise ModelError("no cell has a count")
        likelihood = Likelihood(family, cells)
        ends = search(likelihood, points, iterations, until_two_agree=table.many and starts is None)
        return SnapshotFit(likelihood, ends, origin, notes)

    found: dict[str, Fit | ModelError] = {}
    with one_lapack_thread(), shown_progress(progress, model.name) as show:
        if not table.many:
            return fit(next(iter(table.genes.values())), origin, table.notes)
        for gene, cells in table.genes.items():
            try:
                found[gene] = fit(cells, origin._replace(model=f"{model.name}, {gene}"), ())
            except ModelError as error:
                found[gene] = ModelError(error.message)
            if show:
                show(len(found) / len(table.genes))
    fits = GeneFits(found, bounds.names, table.notes)
    if not fits:
        gene, cause = next(iter(fits.failed.items()))
        raise ModelError(f"no gene could be fitted. For {gene}, {cause}")
    return fits
