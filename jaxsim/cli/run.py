"""`jaxsim run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from jaxsim.api import simulate
from jaxsim.cli import options, output
from jaxsim.cli.experiment import gathering
from jaxsim.cli.options import Precision
from jaxsim.cli.simulation import Simulation
from jaxsim.cli.trace import suggest_trace
from jaxsim.ensemble.progress import progress_bar
from jaxsim.formats.atomic import check_destination
from jaxsim.formats.grid_plots import ANIMATION_SUFFIXES
from jaxsim.formats.host import Ensemble, count_names
from jaxsim.formats.plots import check_plotted
from jaxsim.lattice.model import Model
from jaxsim.model.errors import ModelError, SimulationError


@gathering
def run(
    simulation: Simulation,
    replicates: Annotated[int, typer.Option(metavar="N", min=1, help="Independent runs.")] = 1000,
    out: options.Out = None,
    plot: options.Plot = None,
    show: options.Show = None,
    grids: Annotated[
        bool,
        typer.Option("--grids", help="Save a lattice's sites and fields too, in --out FILE.nc."),
    ] = False,
    audit: Annotated[
        bool, typer.Option("--audit", help="Check a lattice's invariants at every step.")
    ] = False,
    animate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a lattice's first replicate as .gif.")
    ] = None,
) -> None:
    """Simulate exact stochastic replicates of a model."""
    options.check_destinations(out, plot, show)
    arguments = simulation.arguments()
    model, seed = arguments["model"], simulation.seed
    _check_lattice_options(model, grids, audit, animate, out)
    check_plotted(model if isinstance(model, Model) else model._definition, show or ())
    arguments |= {"save": "grids" if grids else "paths", "audit": audit}
    began = time.perf_counter()
    with progress_bar(model.name) as progress:
        try:
            result = simulate(**arguments, replicates=replicates, progress=progress)
        except SimulationError as error:
            suggest_trace(error, simulation)
            raise
        events = np.asarray(result.events).sum(dtype=np.int64)
    seconds = time.perf_counter() - began
    headline = (
        f"{model.name}: {replicates:,} replicate{'s' if replicates > 1 else ''}, seed {seed}, "
        f"{events:,} events in {seconds:.1f} s on {jax.default_backend()}, compiling included"
    )
    if animate is not None:
        # The first replicate is the same when run alone, so the others' grids need not be kept.
        arguments["save"] = "grids"
        (result if grids else simulate(**arguments)).animate(animate)
    # Rules are evaluated as they are read, in the precision that is then in force.
    with jax.enable_x64(simulation.precision is Precision.double):
        lines = [headline, *output.dose_lines(arguments["doses"]), *_summary(result)]
        output.deliver(result, lines, out, plot, show, animate)


def _check_lattice_options(
    model: Any, grids: bool, audit: bool, animate: Path | None, out: Path | None
) -> None:
    if not isinstance(model, Model):
        given = {"--grids": grids, "--audit": audit, "--animate": animate}
        options.refuse(given, "a lattice model", model.name)
    if grids and (out is None or out.suffix.lower() != ".nc"):
        raise ModelError("--grids chooses what to save, so it needs --out FILE.nc")
    if animate is not None:
        check_destination(animate, ANIMATION_SUFFIXES)


def _summary(result: Ensemble) -> list[str]:
    """A table of each quantity's spread at the last time."""
    counts = count_names(result)

    def cells(name: str, paths: np.ndarray) -> list[str]:
        last = paths[:, -1].astype(np.float64)
        whole = ".0f" if name in counts else ".6g"
        with np.errstate(invalid="ignore"):
            moments = [f"{last.mean():.6g}", f"{last.std():.6g}"]
        return [*moments, format(last.min(), whole), format(last.max(), whole)]

    heading = [f"At time {float(result.times[-1]):g}", "mean", "sd", "min", "max"]
    return output.summary(result, heading, cells)
