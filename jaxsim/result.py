"""What `simulate` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax

from jaxsim.ensemble.outputs import Outputs
from jaxsim.formats.atomic import check_destination, replacing
from jaxsim.formats.host import require_one_ensemble
from jaxsim.formats.netcdf import to_dataset, write_netcdf
from jaxsim.formats.plots import plot_ensemble
from jaxsim.formats.tables import write_csv

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

WRITERS = {".csv": write_csv, ".nc": write_netcdf}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Result(Outputs):
    """An ensemble's paths, read by name: `run["X"]` has the shape `(replicates, times)`."""

    def to_xarray(self) -> "xarray.Dataset":
        """The paths over `replicate` and `time`, with the model, key, parameters and versions."""
        require_one_ensemble(self)
        return to_dataset(self)

    def plot(self, names: str | Sequence[str] | None = None) -> "Figure":
        """Draw the mean, the 5th to 95th percentile and a few paths, and return the figure.

        Args:
            names: The quantities to draw, a panel each; `pending.NAME` for a delayed reaction.
                By default all of them, up to twelve.
        """
        require_one_ensemble(self)
        return plot_ensemble(self, [names] if isinstance(names, str) else names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.csv` table or a `.nc` NetCDF file. It appears whole or not at all."""
        require_one_ensemble(self)
        write = WRITERS[check_destination(path, WRITERS)]
        with replacing(path) as draft:
            write(self, draft)
