"""`jaxsim.sweep`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from jaxsim.ensemble.chunks import Progress
from jaxsim.lattice.model import Model
from jaxsim.model.network import Network
from jaxsim.sweeping.datasets import as_grid, labelled
from jaxsim.sweeping.running import plan_sweep

if TYPE_CHECKING:
    import pandas
    import xarray


def sweep(
    model: Network | Model,
    times: Any,
    sets: "Mapping[str, Any] | pandas.DataFrame | str | os.PathLike[str]",
    *,
    key: jax.Array,
    replicates: int = 1,
    progress: Progress | None = None,
    **options: Any,
) -> "xarray.Dataset":
    """Simulate replicates of each of many sets of parameters and initial counts.

    Replicate `r` of set `s` is number `s * replicates + r` of the key, so sets are independent.

    Args:
        model: A `Network` or a lattice model.
        times: The output times.
        sets: A mapping of names to values, for every combination of them; or a table with a row
            for each set, as a DataFrame or the path of a CSV, TSV or xlsx file.
        key: A JAX key.
        replicates: How many for each set.
        progress: Called now and then with the fraction done.
        options: Any other arguments of `simulate`, which all sets share.

    Returns:
        A dataset with a dimension for each name of a grid, or `set` for a table's rows, and then
        `replicate` and `time`. With `save="moments"`, `statistic` takes the place of `replicate`.
    """
    planned = plan_sweep(model, sets, replicates, times=times, key=key, **options)
    rows = planned.run(range(len(planned.sets)), progress)
    return as_grid(labelled(rows, planned.sets), planned.sets)
