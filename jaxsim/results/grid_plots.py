"""Pictures of a lattice: snapshots of one replicate, their animation, and the mean occupancy."""

import math
import numbers
import os
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsim.model.arguments import nearest_outputs
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.results import host
from jaxsim.results.atomic import check_destination, replacing
from jaxsim.results.base import Ensemble
from jaxsim.results.names import GRIDS
from jaxsim.results.plots import spread

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

ANIMATION_SUFFIXES = (".gif",)
_SNAPSHOTS, _COLUMNS = 6, 3
_MOST_FRAMES, _FRAMES_A_SECOND = 500, 10
_OBSTACLE, _EMPTY = "0.55", "white"
_MOST_ELONGATED = 8  # beyond this ratio of sides, square sites would leave only a sliver


def plot_snapshots(run: Ensemble, times: Any, replicate: int) -> "Figure":
    import matplotlib.pyplot as plt

    recorded = _recorded(run, replicate)
    outputs = spread(np.arange(recorded), _SNAPSHOTS) if times is None else _outputs(run, times)
    if outputs.max() >= recorded:
        raise ModelError(f"replicate {replicate} failed before {_when(run, recorded)}")
    columns, height = (1, 1.1) if _rank(run) == 1 else (min(len(outputs), _COLUMNS), 3.3)
    rows = math.ceil(len(outputs) / columns)
    figure = plt.figure(figsize=(max(7, 3.4 * columns), 1 + height * rows), layout="constrained")
    for position, output in enumerate(outputs):
        axes = figure.add_subplot(rows, columns, position + 1)
        _show(axes, run, _picture(run, replicate, output))
        axes.set_title(_when(run, output))
    _caption(figure, run, replicate)
    return figure


def animate(run: Ensemble, path: str | os.PathLike[str], replicate: int) -> None:
    from matplotlib.animation import PillowWriter
    from matplotlib.figure import Figure

    check_destination(path, ANIMATION_SUFFIXES)
    outputs = spread(np.arange(_recorded(run, replicate)), _MOST_FRAMES)
    figure = Figure(figsize=(6, 2.2 if _rank(run) == 1 else 6), layout="constrained")
    axes, writer = figure.add_subplot(), PillowWriter(fps=_FRAMES_A_SECOND)
    image = _show(axes, run, _picture(run, replicate, 0))
    _caption(figure, run, replicate)
    with replacing(path) as draft:
        named = draft.with_suffix(".gif")  # the writer takes the format from the name
        writer.setup(figure, named, dpi=90)
        for output in outputs:
            image.set_data(_picture(run, replicate, output))
            axes.set_title(_when(run, output))
            writer.grab_frame()
            figure.set_layout_engine("none")  # so that the later frames stay put
        writer.finish()
        named.rename(draft)


def plot_occupancy(run: Ensemble, kind: str | None, time: float | None) -> "Figure":
    import matplotlib.pyplot as plt

    host.require_one_run(run)
    if kind is not None and kind not in run._model.species:
        raise UnknownNameError(describe_unknown("kind", kind, run._model.species))
    if np.asarray(time).ndim:
        raise ModelError("time must be one number")
    output = len(run.times) - 1 if time is None else int(_outputs(run, time)[0])
    grids, obstacles = np.asarray(grids_of(run)[:, output]), _obstacles(run)
    if failed := np.count_nonzero(np.asarray(run._recorded) <= output):
        raise ModelError(
            f"{failed:,} of the replicates failed before {_when(run, output)}, and a mean of the "
            "others would be biased; choose an earlier time"
        )
    held = grids > 0 if kind is None else grids == 1 + run._model.species.index(kind)
    share = np.ma.masked_array(held.mean(0), obstacles)
    label = f"mean occupancy by {kind or 'any kind'}" + ", averaged along z" * (share.ndim == 3)
    figure, axes = plt.subplots(figsize=(7, 3.5 if share.ndim == 1 else 5.8), layout="constrained")
    if share.ndim == 1:
        axes.stairs(share.filled(0), np.arange(len(share) + 1) - 0.5, fill=True)
        axes.bar(np.flatnonzero(obstacles), 1, width=1, color=_OBSTACLE)
        axes.set(xlabel="x", ylabel=label, xlim=(-0.5, len(share) - 0.5), ylim=(0, 1))
    else:
        flat = share.mean(2) if share.ndim == 3 else share
        colors = plt.get_cmap("viridis").with_extremes(bad=_OBSTACLE)
        image = _show(axes, run, flat.T, cmap=colors, vmin=0, vmax=flat.filled(0).max() or 1)
        figure.colorbar(image, label=label)
    replicates = f"{len(grids):,} replicate{'s' if len(grids) > 1 else ''}"
    figure.suptitle(f"{run._model.title}: {replicates} at {_when(run, output)}", parse_math=False)
    return figure


def grids_of(run: Ensemble) -> jax.Array:
    if GRIDS not in run._kept:
        raise ModelError('the grids were not kept; simulate with save="grids"')
    return run[GRIDS]


def _obstacles(run: Ensemble) -> np.ndarray:
    assert run._model.obstacles is not None
    return run._model.obstacles


def _rank(run: Ensemble) -> int:
    return _obstacles(run).ndim


def _when(run: Ensemble, output: int) -> str:
    return f"t = {host.host_times(run)[output]:g}"


def _recorded(run: Ensemble, replicate: int) -> int:
    """How many grids the replicate has."""
    host.require_one_run(run)
    first, last = run.replicates.start, run.replicates.start + len(grids_of(run)) - 1
    if not (isinstance(replicate, numbers.Integral) and first <= replicate <= last):
        raise ModelError(f"replicate must be from {first} to {last}, not {replicate!r}")
    if not (recorded := int(run._recorded[replicate - first])):
        raise ModelError(f"replicate {replicate} failed before {_when(run, 0)}")
    return recorded


def _outputs(run: Ensemble, times: Any) -> np.ndarray:
    return nearest_outputs(host.host_times(run), times, "times")


def _palette(run: Ensemble) -> np.ndarray:
    """The colours of an empty site, each kind and an obstacle."""
    from matplotlib import colormaps, colors

    plain = [f"C{index}" for index in (3, 0, 2, 1, 4, 9, 5, 6, 8)]  # all but the grey
    count = len(run._model.species)
    kinds = plain[:count] if count <= len(plain) else colormaps["turbo"](np.linspace(0, 1, count))
    return colors.to_rgba_array([_EMPTY, *kinds, _OBSTACLE])


def _picture(run: Ensemble, replicate: int, output: int) -> np.ndarray:
    """Colours, with a row for each y."""
    grid = grids_of(run)[replicate - run.replicates.start, output]
    codes = np.where(_obstacles(run), -1, np.asarray(grid))
    flat = codes[..., codes.shape[2] // 2] if codes.ndim == 3 else codes
    return _palette(run)[np.atleast_2d(flat.T)]


def _show(axes: "Axes", run: Ensemble, picture: np.ndarray, **style: Any) -> "AxesImage":
    sides = picture.shape[:2]
    square = _rank(run) > 1 and max(sides) <= _MOST_ELONGATED * min(sides)
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.set(xlabel="x", ylabel="y")
    axes.yaxis.set_visible(_rank(run) > 1)
    return axes.imshow(picture, origin="lower", aspect="equal" if square else "auto", **style)


def _caption(figure: "Figure", run: Ensemble, replicate: int) -> None:
    from matplotlib.patches import Patch

    obstacles = _obstacles(run)
    labels = [*run._model.species, *["obstacle"] * bool(obstacles.any())]
    patches = [Patch(color=color) for color in _palette(run)[1 : 1 + len(labels)]]
    figure.legend(patches, labels, loc="outside lower center", ncols=5, frameon=False)
    title = f"{run._model.title}: replicate {replicate}"
    title += f", at z = {obstacles.shape[2] // 2}" if _rank(run) == 3 else ""
    title += ", which failed" if run.status[replicate - run.replicates.start] else ""
    figure.suptitle(title, parse_math=False)
