"""What `solve` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax

from jaxsim.dde.curves import Curves
from jaxsim.formats.curve_plots import plot_curves
from jaxsim.formats.netcdf import to_dataset
from jaxsim.formats.saving import save_run

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure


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
