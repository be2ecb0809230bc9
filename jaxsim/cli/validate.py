"""`jaxsim validate`: run a suite of cases whose true moments are known."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import jax
import typer
from tqdm import tqdm

from jaxsim.cli.errors import with_flags
from jaxsim.cli.options import Precision, Seed
from jaxsim.ensemble.progress import progress_bar
from jaxsim.validation.case import Options
from jaxsim.validation.suite import find_cases, run_cases


def validate(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FOLDER]",
            help="A case or a folder of cases in the SBML Test Suite's layout. "
            "By default, the built-in suite.",
        ),
    ] = None,
    replicates: Annotated[int, typer.Option(metavar="N", min=1, help="For each case.")] = 10_000,
    seed: Seed = 0,
    precision: Annotated[
        Precision, typer.Option(help="The arithmetic of the runs.")
    ] = Precision.single,
    sbml_version: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Such as l3v1. By default, every version present."),
    ] = None,
) -> None:
    """Compare ensembles with exact moments and distributions."""
    cases = find_cases(folder, sbml_version)
    # In a log the lines are progress enough, and the bar would be redrawn after each.
    with progress_bar("validate") if sys.stderr.isatty() else contextlib.nullcontext() as progress:
        options = Options(jax.random.key(seed), replicates, precision.value, progress)
        report = run_cases(cases, options, _print_above_bar)
    typer.echo(f"\n{report.summary()}")
    if not report.passed:
        raise typer.Exit(1)


def _print_above_bar(line: str) -> None:
    with tqdm.external_write_mode():
        typer.echo(with_flags(line))
