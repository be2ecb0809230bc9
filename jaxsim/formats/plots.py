"""Plots of an ensemble: its mean, a band and a few sample paths."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.ensemble.outputs import Outputs
from jaxsim.formats.atomic import check_destination, replacing
from jaxsim.formats.host import count_columns, host_paths, host_times, pending_names, shown_names
from jaxsim.model.definition import Definition
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_SAMPLE_PATHS = 3
_FAILED_PATHS = 20
_COLUMNS = 3


def check_plotted(definition: Definition, names: Sequence[str]) -> None:
    pending = pending_names(definition)
    known = [*definition.start, *pending]
    by_label = dict(zip((channel.label for channel in definition.delayed), pending, strict=True))
    for name in names:
        if name in by_label and name not in known:
            raise UnknownNameError(f"{name!r} is a reaction; did you mean {by_label[name]!r}?")
        if name not in known:
            raise UnknownNameError(describe_unknown("name", name, known))
        if np.ndim(definition.start.get(name, 0)):
            raise ModelError(f"{name!r} is an array, and only single numbers can be plotted")


def plot_ensemble(run: Outputs, names: Sequence[str] | None = None) -> "Figure":
    import matplotlib.pyplot as plt

    chosen = shown_names(run) if names is None else list(names)
    check_plotted(run._definition, chosen)
    quantities, counts = host_paths(run, chosen), count_columns(run._definition)
    if not quantities:
        raise ModelError("there is nothing to plot")
    columns = 2 if len(quantities) == 4 else min(len(quantities), _COLUMNS)
    rows = math.ceil(len(quantities) / columns)
    figure = plt.figure(figsize=(max(7, 4 * columns), 1.4 + 2.5 * rows), layout="constrained")
    times, failed = host_times(run), np.asarray(run.status) != 0
    valid = np.asarray(run._valid())
    for position, (name, paths) in enumerate(quantities.items()):
        axes = figure.add_subplot(rows, columns, position + 1)
        _draw(axes, times, np.where(valid, paths, np.nan), failed)
        axes.set_title(name, parse_math=False)
        axes.set_ylabel("count" if name in counts else "value")
        if position >= len(quantities) - columns:
            axes.set_xlabel("time")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
    hidden = len(run.names) - len(quantities) if names is None else 0
    figure.suptitle(_title(run._definition.name, failed, hidden), parse_math=False)
    return figure


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    suffix = check_destination(path, PLOT_SUFFIXES)
    with replacing(path) as draft:
        figure.savefig(draft, format=suffix[1:], dpi=130)


def _title(model: str, failed: np.ndarray, hidden: int) -> str:
    title = f"{model}: {len(failed):,} replicate{'s' if len(failed) > 1 else ''}"
    if hidden:
        title += f" ({hidden:,} more quantities are not shown)"
    if failed.any():
        title += f"\n{failed.sum():,} failed; the mean and the band end at the first failure"
    return title


def _spread(replicates: np.ndarray, most: int) -> np.ndarray:
    """Evenly from the first to the last, since in a sweep neighbours have like parameters."""
    positions = np.linspace(0, len(replicates) - 1, min(most, len(replicates)))
    return replicates[positions.round().astype(int)]


def _draw(axes: "Axes", times: np.ndarray, paths: np.ndarray, failed: np.ndarray) -> None:
    marker = "o" if len(times) == 1 else None
    alone = len(paths) == 1
    for replicate in _spread(np.flatnonzero(~failed), _SAMPLE_PATHS):
        style = {"color": "C0"} if alone else {"color": "0.35", "linewidth": 0.6, "alpha": 0.5}
        axes.step(
            times, paths[replicate], where="post", marker=marker, label="sample path", **style
        )
    if not alone:
        # NaN spreads on purpose: statistics of the survivors alone would be biased.
        with np.errstate(invalid="ignore"):
            low, high = np.percentile(paths, [5, 95], axis=0)
            mean = paths.mean(axis=0)
        axes.fill_between(times, low, high, color="C0", alpha=0.25, label="5th to 95th percentile")
        axes.plot(times, mean, color="C0", linewidth=2, marker=marker, label="mean")
    for replicate in _spread(np.flatnonzero(failed), _FAILED_PATHS):
        path = paths[replicate]
        last = np.flatnonzero(np.isfinite(path))[-1:]
        axes.step(times, path, where="post", color="C3", linewidth=0.6)
        axes.plot(times[last], path[last], "x", color="C3", label="last output before a failure")
    if times[-1] > times[0]:
        axes.set_xlim(times[0], times[-1])
    axes.spines[["top", "right"]].set_visible(False)
