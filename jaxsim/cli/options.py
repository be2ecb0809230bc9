"""The options that commands share, and what they mean to the library."""

import enum
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from jaxsim.formats.atomic import check_destination
from jaxsim.formats.bundled import bundled_models
from jaxsim.formats.plots import PLOT_SUFFIXES
from jaxsim.formats.python_file import run_python
from jaxsim.model.errors import ModelError, describe_unknown
from jaxsim.model.network import Network
from jaxsim.result import WRITERS

DEFAULT_DURATION = 100
MOST_POINTS = 1_000_000


class Precision(enum.StrEnum):
    single = "single"
    double = "double"


Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="An SBML, Antimony or Python file, or a bundled model."),
]
Start = Annotated[float, typer.Option(metavar="T", help="The start time.")]
Until = Annotated[
    float | None,
    typer.Option(
        metavar="T",
        help=f"The end time. By default {DEFAULT_DURATION} after the start, "
        "or what suits a bundled model.",
    ),
]
Points = Annotated[
    int,
    typer.Option(
        metavar="N", min=1, max=MOST_POINTS, help="Evenly spaced output times, both ends included."
    ),
]
# JAX would drop the high bits of a larger seed, and two seeds would give the same run.
Seed = Annotated[
    int, typer.Option(metavar="S", min=0, max=2**32 - 1, help="The same seed gives the same run.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=VALUE", help="Set a parameter or an initial count. Repeatable."
    ),
]
Out = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Save the paths as .csv or .nc (NetCDF).")
]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Save a plot as .png, .svg or .pdf.")
]


def check_destinations(out: Path | None, plot: Path | None) -> None:
    if out is not None:
        check_destination(out, WRITERS)
    if plot is not None:
        check_destination(plot, PLOT_SUFFIXES)


def output_times(source: str, start: float, until: float | None, points: int) -> np.ndarray:
    if until is None:
        bundled = bundled_models().get(source)
        until = start + (run_python(bundled)["until"] if bundled else DEFAULT_DURATION)
    if not (math.isfinite(start) and math.isfinite(until)):
        raise ModelError("--start and --until must be finite")
    if until <= start:
        raise ModelError(f"--until ({until:g}) must be later than --start ({start:g})")
    if points == 1:
        return np.array([until])
    # In decimal, since linspace gives 0.8999999999999999 for 0.9 and would miss an event there.
    first, last = Decimal(repr(start)), Decimal(repr(until))
    return np.array([float(first + (last - first) * step / (points - 1)) for step in range(points)])


def read_settings(settings: Sequence[str] | None) -> dict[str, float]:
    values = {}
    for setting in settings or ():
        name, _, text = (part.strip() for part in setting.partition("="))
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if math.isnan(value):
            raise ModelError(f"--set needs NAME=NUMBER, as in --set k=0.5, not {setting!r}")
        values[name] = value
    return values


def sort_settings(
    model: Network, settings: Mapping[str, float]
) -> tuple[dict[str, float], dict[str, float]]:
    """Sort `--set` options into parameters and initial counts."""
    params: dict[str, float] = {}
    initial: dict[str, float] = {}
    for name, value in settings.items():
        if name in model.rules:
            raise ModelError(f"--set: {name!r} is given by a rule; set what the rule reads instead")
        if name not in model.species and name not in model.params:
            known = [*model.params, *model.species]
            raise ModelError(f"--set: {describe_unknown('parameter or species', name, known)}")
        (initial if name in model.species else params)[name] = value
    return params, initial
