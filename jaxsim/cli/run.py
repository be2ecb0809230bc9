"""`jaxsim run`."""

import time
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

from jaxsim.api import simulate
from jaxsim.cli import options
from jaxsim.cli.options import Precision
from jaxsim.cli.progress import progress_bar
from jaxsim.cli.simulation import Simulation, simulating
from jaxsim.cli.trace import suggest_trace
from jaxsim.formats.host import count_columns, host_paths, pending_names, saved_names, shown_names
from jaxsim.formats.plots import check_plotted, save_figure
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.result import Result

_MOST_PENDING_SHOWN = 6


@simulating
def run(
    simulation: Simulation,
    replicates: Annotated[int, typer.Option(metavar="N", min=1, help="Independent runs.")] = 1000,
    out: options.Out = None,
    plot: options.Plot = None,
    show: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Plot this quantity, or pending.REACTION, in place of the usual ones. Repeatable.",
        ),
    ] = None,
) -> None:
    """Simulate exact stochastic replicates of a model."""
    options.check_destinations(out, plot)
    if show and plot is None:
        raise ModelError("--show chooses what to plot, so it needs --plot FILE")
    arguments = simulation.arguments()
    model, seed = arguments["model"], simulation.seed
    check_plotted(model._definition, show or ())
    began = time.perf_counter()
    with progress_bar(model.name) as progress:
        try:
            result = simulate(**arguments, replicates=replicates, progress=progress)
        except SimulationError as error:
            suggest_trace(error, simulation)
            raise
        events = np.asarray(result.events).sum(dtype=np.int64)
    seconds = time.perf_counter() - began
    # Rules are evaluated as they are read, in the precision that is then in force.
    with jax.enable_x64(simulation.precision is Precision.double):
        # Files first: a closed pipe on standard output must not lose the run.
        _write(result, out, plot, show or None)
        typer.echo(
            f"{model.name}: {replicates:,} replicate{'s' if replicates > 1 else ''}, seed {seed}, "
            f"{events:,} events in {seconds:.1f} s on {jax.default_backend()}, compiling included"
        )
        typer.echo(summary(result))
    for path in filter(None, (out, plot)):
        typer.echo(f"Wrote {path}")


def _write(result: Result, out: Path | None, plot: Path | None, show: list[str] | None) -> None:
    if out is not None:
        result.save(out)
    if plot is not None:
        import matplotlib.pyplot as plt

        plt.switch_backend("agg")
        figure = result.plot(show)
        save_figure(figure, plot)
        plt.close(figure)


def summary(result: Result) -> str:
    """A table of each quantity's spread at the last time."""
    names = [*shown_names(result), *pending_names(result._definition)[:_MOST_PENDING_SHOWN]]
    counts, hidden = count_columns(result._definition), len(saved_names(result)) - len(names)
    rows = [[f"At time {float(result.times[-1]):g}", "mean", "sd", "min", "max"]]
    for name, paths in host_paths(result, names).items():
        last = paths[:, -1].astype(np.float64)
        whole = ".0f" if name in counts else ".6g"
        with np.errstate(invalid="ignore"):
            moments = [f"{last.mean():.6g}", f"{last.std():.6g}"]
        rows.append([name, *moments, format(last.min(), whole), format(last.max(), whole)])
    width = max(len(row[0]) for row in rows)
    lines = [row[0].ljust(width) + "".join(f" {cell:>12}" for cell in row[1:]) for row in rows]
    if hidden:
        lines.append(f"and {hidden:,} more; --out saves them all")
    return "\n".join(lines)
