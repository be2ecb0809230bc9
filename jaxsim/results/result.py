"""What `simulate` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from jaxsim.results import grid_plots
from jaxsim.results.arrays import Census, Curves, Trajectories
from jaxsim.results.netcdf import to_dataset
from jaxsim.results.plots import plot_curves, plot_ensemble
from jaxsim.results.saving import save_run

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LatticeResult(Census):
    """An ensemble of lattices, read by name: `run["tumor"]` is `(replicates, times)` counts."""

    def to_xarray(self) -> "xarray.Dataset":
        """The counts and any grids and fields, with the model, key, parameters and versions."""
        return to_dataset(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.csv` table of counts or a `.nc` NetCDF file. It appears whole or not at all."""
        save_run(self, path)

    def plot(self, names: str | Sequence[str] | None = None) -> "Figure":
        """Draw the mean, the 5th to 95th percentile and a few paths, and return the figure.

        Args:
            names: The quantities to draw, a panel each. By default the kinds and the state.
        """
        return plot_ensemble(self, names)

    def plot_snapshots(self, times: Any = None, replicate: int | None = None) -> "Figure":
        """Draw one replicate's grid; in three dimensions, the middle of the last axis.

        Args:
            times: Some of the output times. By default up to six, from the first to the last.
            replicate: Its number. By default the first.
        """
        return grid_plots.plot_snapshots(self, times, self._or_first(replicate))

    def plot_occupancy(self, kind: str | None = None, time: float | None = None) -> "Figure":
        """Draw the share of replicates that have an agent on each site.

        In three dimensions it is averaged along the last axis, obstacles aside.

        Args:
            kind: By default any.
            time: One of the output times. By default the last.
        """
        return grid_plots.plot_occupancy(self, kind, time)

    def animate(self, path: str | os.PathLike[str], replicate: int | None = None) -> None:
        """Write a `.gif` of one replicate's snapshots. It appears whole or not at all."""
        grid_plots.animate(self, path, self._or_first(replicate))

    def _or_first(self, replicate: int | None) -> int:
        return self.replicates.start if replicate is None else replicate


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Solution(Curves):
    """A solution, read by name: `sol["x"]` has the shape `(times,)`, or `(members, times)`."""

    def to_xarray(self) -> "xarray.Dataset":
        """The curves over `time`, and `member` in a batch, with the model and all settings."""
        return to_dataset(self)

    def plot(self, names: str | Sequence[str] | None = None) -> "Figure":
        """Draw a curve for each member, or each element of an array, and return the figure.

        Args:
            names: The quantities to draw, a panel each; `pending.NAME` for a delayed reaction.
                By default all of them, up to twelve.
        """
        return plot_curves(self, names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.csv` table or a `.nc` NetCDF file. It appears whole or not at all."""
        save_run(self, path)
