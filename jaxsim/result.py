"""What `simulate` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax

from jaxsim.formats.netcdf import to_dataset
from jaxsim.formats.plots import plot_ensemble
from jaxsim.formats.saving import save_run
from jaxsim.ssa.trajectories import Trajectories

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Result(Trajectories):
    """An ensemble, read by name: `run["X"]` has the shape `(replicates, times)`."""

    def to_xarray(self) -> "xarray.Dataset":
        """The paths or their moments, with the model, key, parameters and versions."""
        return to_dataset(self)

    def plot(self, names: str | Sequence[str] | None = None) -> "Figure":
        """Draw the mean, the 5th to 95th percentile and a few paths, and return the figure.

        For moments, it draws the mean, a standard deviation either side, and the extremes.

        Args:
            names: The quantities to draw, a panel each; `pending.NAME` for a delayed reaction.
                By default all of them, up to twelve.
        """
        return plot_ensemble(self, names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.csv` table or a `.nc` NetCDF file. It appears whole or not at all."""
        save_run(self, path)
