"""The figures of a population fit. Each is drawn on a figure that `new_figure` makes."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.population.diagnostics import PERCENTILES, Check

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

NewFigure = Callable[..., "Figure"]
_ACROSS, _TRACES_ACROSS, _CHECKS_ACROSS = 5, 7, 3
_WIDE = 300  # the ratio of the largest value to the least, beyond which a log scale shows more


def goodness_of_fit(
    new_figure: NewFigure, title: str, residuals: "pandas.DataFrame", history: "pandas.DataFrame"
) -> "Figure":
    """A row of panels for each output, and below those the path of each estimate."""
    outputs, rows = residuals.groupby("name", sort=False), -(-history.shape[1] // _TRACES_ACROSS)
    heights = [2.8 * len(outputs), 1.7 * rows]
    figure = new_figure(figsize=(14, 0.4 + sum(heights)), layout="constrained")
    above, below = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
    panels = above.subplots(len(outputs), _ACROSS, squeeze=False)
    for (name, own), row in zip(outputs, panels, strict=True):
        _draw_output(row, str(name), own)
    for number, (name, path) in enumerate(history.items(), 1):
        axes = below.add_subplot(rows, _TRACES_ACROSS, number)
        if name == "loglik":  # The first steps would hide the rest.
            name, path = "loglik, below its best", path.max() - path
            axes.set_yscale("symlog")
        axes.plot(path.to_numpy(), ".-", markersize=3)
        axes.set_title(str(name), parse_math=False, fontsize="medium")
        axes.xaxis.get_major_locator().set_params(integer=True)
    below.supxlabel("step of the search", fontsize="medium")
    return _finished(figure, title)


def _draw_output(panels: Sequence["Axes"], name: str, own: "pandas.DataFrame") -> None:
    from scipy.special import ndtri

    dots = {
        "marker": "o",
        "linestyle": "",
        "markersize": 2.5,
        "alpha": max(0.15, 1 - len(own) / 600),
    }
    exact = own[own["iwres"].notna()]
    shown = exact[["value", "pred", "ipred"]].to_numpy()
    is_wide = len(exact) and 0 < _WIDE * shown.min() < shown.max()
    for axes, column, label in zip(
        panels, ("pred", "ipred"), ("population", "individual"), strict=False
    ):
        axes.plot(exact[column], exact["value"], **dots)  # type: ignore[arg-type]
        if is_wide:
            axes.set(xscale="log", yscale="log")
        axes.plot(
            *[np.sort(shown.ravel())[:: max(shown.size - 1, 1)]] * 2, color="0.3", linewidth=1
        )
        axes.set_xlabel(f"{label} prediction")
        axes.set_ylabel(name, parse_math=False)
    for axes, x, y in zip(panels[2:], ("ipred", "time"), ("iwres", "npde"), strict=False):
        axes.axhspan(-1.96, 1.96, color="0.93", zorder=0)
        axes.plot(own[x], own[y], **dots)  # type: ignore[arg-type]
        axes.set(xlabel="time" if x == "time" else "individual prediction", ylabel=y.upper())
    panels[2].set_xscale("log" if is_wide else "linear")
    normal = ndtri((np.arange(len(own)) + 0.5) / len(own))
    panels[4].plot(normal, np.sort(own["npde"]), **dots)  # type: ignore[arg-type]
    panels[4].plot(normal, normal, color="0.3", linewidth=1)
    panels[4].set(xlabel="normal quantile", ylabel="NPDE, in order")


def predictive_check(
    new_figure: NewFigure, title: str, checks: Sequence[Check], corrected: bool
) -> "Figure":
    """A panel for each check."""
    across = min(len(checks), _CHECKS_ACROSS)
    down = math.ceil(len(checks) / across)
    figure = new_figure(figsize=(3 + 4 * across, 0.8 + 3.4 * down), layout="constrained")
    panels: dict[str, Axes] = {}
    for number, check in enumerate(checks, 1):
        axes = figure.add_subplot(down, across, number)
        axes.plot(check.times, check.values, ".", color="0.65", markersize=3, zorder=0)
        for index, percentile in enumerate(PERCENTILES):
            (low, middle, high), color = check.bands[:, index], "C3" if percentile == 50 else "C0"
            axes.fill_between(check.middles, low, high, color=color, alpha=0.2, linewidth=0)
            axes.plot(check.middles, middle, "--", color=color, linewidth=1)
            axes.plot(check.middles, check.measured[index], ".-", color=color)
        if first := panels.get(check.output):
            axes.sharey(first)
        else:
            alike = [x for x in checks if x.output == check.output]
            shown = np.concatenate([np.r_[x.values, x.bands.ravel()] for x in alike])
            axes.set_yscale("log" if 0 < _WIDE * shown.min() < shown.max() else "linear")
            panels[check.output] = axes
        axes.set_xlabel("time")
        axes.set_ylabel(check.output + ", corrected" * corrected, parse_math=False)
        axes.set_title(check.stratum, parse_math=False, fontsize="medium")
    legend = "5th, 50th and 95th percentiles: measured (solid), and simulated with 95% bands"
    figure.supxlabel(legend, fontsize="small")
    return _finished(figure, title)


def _finished(figure: "Figure", title: str) -> "Figure":
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    return figure
