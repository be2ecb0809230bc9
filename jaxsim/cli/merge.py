"""`jaxsim merge`."""

from pathlib import Path
from typing import Annotated

import jax
import typer

import jaxsim
from jaxsim.cli import options, output
from jaxsim.formats.host import model_of
from jaxsim.model.errors import ModelError
from jaxsim.solution import Solution


def merge(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILES", help="The .nc files of runs with --replicates A:B."),
    ],
    out: options.Out = None,
    plot: options.Plot = None,
    show: options.Show = None,
) -> None:
    """Join runs of different replicates into what one run of them all would give."""
    options.check_destinations(out, plot, show)
    parts = [jaxsim.load_result(file) for file in files]
    for file, part in zip(files, parts, strict=True):
        if isinstance(part, Solution):
            raise ModelError(f"{file} is from jaxsim solve, and has no replicates to merge")
    result = jaxsim.merge(parts)
    headline = (
        f"{model_of(result).name}: {output.replicates_in_words(result.replicates)}, "
        f"from {output.counted(len(files), 'file')}"
    )
    with jax.enable_x64(result.precision == "double"):
        output.deliver(result, [headline, *output.ensemble_summary(result)], out, plot, show)
