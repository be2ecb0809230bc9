"""`jaxsim run`."""

import time
from typing import Annotated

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
from jaxsim.formats.host import count_columns
from jaxsim.formats.plots import check_plotted
from jaxsim.model.errors import SimulationError
from jaxsim.result import Result


@gathering
def run(
    simulation: Simulation,
    replicates: Annotated[int, typer.Option(metavar="N", min=1, help="Independent runs.")] = 1000,
    out: options.Out = None,
    plot: options.Plot = None,
    show: options.Show = None,
) -> None:
    """Simulate exact stochastic replicates of a model."""
    options.check_destinations(out, plot, show)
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
    headline = (
        f"{model.name}: {replicates:,} replicate{'s' if replicates > 1 else ''}, seed {seed}, "
        f"{events:,} events in {seconds:.1f} s on {jax.default_backend()}, compiling included"
    )
    # Rules are evaluated as they are read, in the precision that is then in force.
    with jax.enable_x64(simulation.precision is Precision.double):
        lines = [headline, *output.dose_lines(arguments["doses"]), *_summary(result)]
        output.deliver(result, lines, out, plot, show)


def _summary(result: Result) -> list[str]:
    """A table of each quantity's spread at the last time."""
    counts = count_columns(result._definition)

    def cells(name: str, paths: np.ndarray) -> list[str]:
        last = paths[:, -1].astype(np.float64)
        whole = ".0f" if name in counts else ".6g"
        with np.errstate(invalid="ignore"):
            moments = [f"{last.mean():.6g}", f"{last.std():.6g}"]
        return [*moments, format(last.min(), whole), format(last.max(), whole)]

    heading = [f"At time {float(result.times[-1]):g}", "mean", "sd", "min", "max"]
    return output.summary(result, heading, cells)
