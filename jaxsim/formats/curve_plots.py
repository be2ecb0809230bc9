"""Plots of a solution: a curve for each member, or for each element of an array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.dde.curves import Curves
from jaxsim.formats import host, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MEMBERS = 50
_ELEMENTS = 10  # as many as Matplotlib has colours for


def plot_curves(run: Curves, names: str | Sequence[str] | None = None) -> "Figure":
    from matplotlib.cm import ScalarMappable
    from matplotlib.ticker import MaxNLocator

    chosen = plots.chosen_names(run, names)
    plots.check_shown(host.model_of(run), [*run.names, *run.params], chosen)
    times, failed = host.host_times(run), host.host_status(run) != 0
    label, shades = _what_varies(run)
    order, is_batch = np.argsort(shades, kind="stable"), len(failed) > 1
    members = [
        *plots.spread(order[~failed[order]], _MEMBERS),
        *plots.spread(order[failed[order]], plots.FAILED_PATHS),
    ]
    scale = ScalarMappable(cmap="viridis")
    colors = scale.to_rgba(shades)

    def draw(axes: "Axes", name: str, paths: np.ndarray) -> None:
        elements = list(host.elements("", paths).items())
        drawn = [elements[index] for index in plots.spread(np.arange(len(elements)), _ELEMENTS)]
        lines = []
        for position, (_, curves) in enumerate(drawn):
            for member in members:
                lines += axes.plot(
                    times,
                    curves[member],
                    color=colors[member] if is_batch else f"C{position}",
                    linewidth=1 if is_batch else 1.5,
                    marker="o" if len(times) == 1 else None,
                )
                if failed[member]:
                    plots.mark_failure(axes, times, curves[member])
        if paths.ndim > 2:
            axes.set_ylabel(f"{len(drawn)} of {len(elements):,} elements")
            if not is_batch:
                axes.legend(lines, dict(drawn), fontsize="small", ncols=2)

    figure = plots.panels(run, chosen, draw)
    if is_batch:
        label += f" ({len(members)} members drawn)" * (len(members) < len(failed))
        ticks = MaxNLocator(integer=shades.dtype.kind == "i")
        figure.colorbar(scale, ax=figure.axes, ticks=ticks).set_label(label, parse_math=False)
    plots.add_title(figure, run, names is None, "a cross marks the last output before a failure")
    return figure


def _what_varies(run: Curves) -> tuple[str, np.ndarray]:
    """The one number that tells the members apart, or else their position."""
    given = {**run.params, **run._initial}
    if len(varying := sorted(run._batched.intersection(given))) == 1:
        values = np.asarray(given[varying[0]])
        if values.ndim == 1 and np.isfinite(values).all():
            return ("initial " if varying[0] in run.names else "") + varying[0], values
    return "member", np.arange(run.status.size)
