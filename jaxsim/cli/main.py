"""The `jaxsim` command and its subcommands."""

from typing import Annotated

import typer

from jaxsim import __version__
from jaxsim.cli.benchmark import benchmark
from jaxsim.cli.cache import keeping_compiled_code
from jaxsim.cli.errors import reporting_errors
from jaxsim.cli.fit import fit
from jaxsim.cli.merge import merge
from jaxsim.cli.models import models
from jaxsim.cli.run import run
from jaxsim.cli.solve import solve
from jaxsim.cli.trace import trace
from jaxsim.cli.validate import compare, validate

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
for command in (run, merge, trace, solve, fit, validate, compare, benchmark, models):
    app.command()(reporting_errors(command))


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxsim {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Simulate thousands of exact stochastic replicates at once, and solve delay equations."""


def main() -> None:
    with keeping_compiled_code():
        app(prog_name="jaxsim")
