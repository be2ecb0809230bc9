"""Plots of a fit: data and curves, residuals, and profiles."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxsim.ensemble.arguments import arithmetic
from jaxsim.fitting.objective import Objective

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxsim.fitting.estimates import Fit

_CURVE_POINTS = 400
_MOST_SUBJECTS_NAMED = 8
_curves = jax.jit(Objective.curves)


def plot_fit(fit: "Fit", profiles: Sequence[str]) -> "Figure":
    import matplotlib.pyplot as plt

    design, table = fit._objective.design, fit.residuals
    groups = tuple(
        group._replace(
            times=np.linspace(design.t0, group.times[:, -1], _CURVE_POINTS, axis=1),
            late_times=np.zeros((len(group.times), _CURVE_POINTS), bool),
        )
        for group in fit._objective.groups
    )
    with arithmetic("float64"):
        curves = np.asarray(
            _curves(dataclasses.replace(fit._objective, groups=groups), fit.params)[0]
        )
    times = np.concatenate([group.times for group in groups])
    curves = curves.reshape(*times.shape, -1)
    heights = [3] * len(design.outputs) + [2.4] * math.ceil(len(profiles) / 3)
    figure = plt.figure(figsize=(10, 0.4 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), 6, height_ratios=heights)
    for row, (name, kind) in enumerate(zip(design.outputs, design.kinds, strict=True)):
        main, residual = figure.add_subplot(grid[row, :4]), figure.add_subplot(grid[row, 4:])
        for index, subject in enumerate(fit._subjects):
            own, color = table[(table["name"] == name) & (table["subject"] == subject)], f"C{index}"
            bars = own["sd"] if kind == "known" else None
            main.errorbar(
                own["time"], own["value"], bars, fmt="o", markersize=3, color=color, alpha=0.7
            )
            main.plot(
                times[index], curves[index, :, row], color=color, label=subject.replace("$", r"\$")
            )
            residual.plot(own["time"], own["residual"], "o", markersize=3, color=color)
        if 1 < len(fit._subjects) <= _MOST_SUBJECTS_NAMED:
            main.legend(title="subject", frameon=False)
        main.set_title(name, parse_math=False)
        residual.axhspan(-2, 2, color="0.92", zorder=0)
        residual.set(title="residuals", ylabel="SDs", xlabel="time")
        main.set_xlabel("time")
    for index, name in enumerate(profiles):
        row, column = divmod(index, 3)
        axes = figure.add_subplot(grid[len(design.outputs) + row, 2 * column : 2 * column + 2])
        profile = fit.profile(name)
        axes.plot(profile["value"], profile["rise"], ".-")
        axes.axhline(fit._sample.threshold(0.95), color="0.5", linestyle="--")
        wide = 0 < 30 * profile["value"].min() < profile["value"].max()
        axes.set(xscale="log" if wide else "linear", ylabel="rise of the loss")
        axes.set_xlabel(name, parse_math=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(design.model.name, parse_math=False)
    return figure
