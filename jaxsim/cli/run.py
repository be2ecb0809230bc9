"""`jaxsim run`."""

import dataclasses
import time
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

import jaxsim
from jaxsim.api import simulate
from jaxsim.backend.devices import default_device
from jaxsim.cli import options, output
from jaxsim.cli.batches import Work, run_resumably
from jaxsim.cli.checkpoints import Checkpoints, fingerprint
from jaxsim.cli.distributed import Distributed, join_processes
from jaxsim.cli.experiment import gathering
from jaxsim.cli.options import Precision
from jaxsim.cli.sampling import Sampling
from jaxsim.cli.simulation import Simulation
from jaxsim.cli.sweeps import Sweeping, Swept, work_of
from jaxsim.cli.trace import suggest_trace
from jaxsim.ensemble.progress import progress_bar
from jaxsim.formats.atomic import check_destination
from jaxsim.formats.grid_plots import ANIMATION_SUFFIXES
from jaxsim.formats.plots import check_plotted
from jaxsim.lattice.model import Model
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.sweeping.running import Sweep
from jaxsim.sweeping.sets import Settable


@gathering
def run(
    simulation: Simulation,
    sampling: Sampling,
    sweeping: Sweeping,
    out: options.Out = None,
    plot: options.Plot = None,
    show: options.Show = None,
    animate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a lattice's first replicate as .gif.")
    ] = None,
    distributed: Distributed = None,
) -> None:
    """Simulate exact stochastic replicates of a model."""
    options.check_destinations(out, plot, show)
    numbers, sweep = sampling.numbers(), None
    if distributed is not None:
        join_processes(distributed)
    if sweeping:
        sweep = sweeping.plan(simulation, numbers, lambda model: sampling.arguments(model, out))
        arguments, work = dict(sweep.arguments), work_of(sweep)
    else:
        arguments = simulation.arguments()
        arguments |= sampling.arguments(arguments["model"], out)
        work = _replicates(arguments, numbers)
    _check_pictures(work.model, arguments, show, animate, sweep)
    checkpoints = None
    # Processes must all make the same calls, and batches are chosen by the clock.
    if out is not None and distributed is None:
        settings = {name: arguments[name] for name in sorted(arguments.keys() - {"model", "key"})}
        settings |= dataclasses.asdict(simulation) | {"source": None, "numbers": numbers}
        settings["sets"] = sweep and sweep.sets.values
        checkpoints = Checkpoints(out, fingerprint(simulation.source, work.model, settings))

    # Rules are evaluated as they are read or saved, in the precision that is then in force.
    with jax.enable_x64(simulation.precision is Precision.double):
        began = time.perf_counter()
        result = _complete(work, checkpoints, simulation, sweep)
        events = np.asarray(result.events).sum(dtype=np.int64)
        size = result.title() if sweep else output.replicates_in_words(numbers)
        headline = (
            f"{work.model.name}: {size}, seed {simulation.seed}, {events:,} events in "
            f"{time.perf_counter() - began:.1f} s on {default_device().platform}, "
            "compiling included"
        )
        filmed = None if animate is None else _with_grids(result, arguments, numbers[:1])
        if jax.process_index() > 0:
            return
        if filmed is not None:
            filmed.animate(animate, numbers.start)
        table = result.summary(show) if sweep else output.ensemble_summary(result)
        lines = [headline, *output.dose_lines(arguments["doses"]), *table]
        tidy = checkpoints.remove if checkpoints else None
        output.deliver(result, lines, out, plot, show, animate, tidy)


def _with_grids(result: Any, arguments: dict[str, Any], first: range) -> Any:
    """The first replicate is the same when run alone, so the others' grids need not be kept."""
    alone: dict[str, Any] = {
        **arguments,
        "species": None,
        "histograms": None,
        "histogram_times": None,
    }
    alone |= {"save": "grids", "replicates": first}
    return result if arguments["save"] == "grids" else simulate(**alone)


def _replicates(arguments: dict[str, Any], numbers: range) -> Work:
    return Work(
        model=arguments["model"],
        units=numbers,
        unit_replicates=1,
        run=lambda batch, progress: simulate(**arguments, replicates=batch, progress=progress),
        join=jaxsim.merge,
        save=lambda part, path: part.save(path),
        load=jaxsim.load_result,
    )


def _complete(
    work: Work, checkpoints: Checkpoints | None, simulation: Simulation, sweep: Sweep | None
) -> Any:
    with progress_bar(work.model.name) as progress:
        try:
            if checkpoints is None:
                result = work.run(work.units, progress)
            else:
                result = run_resumably(work, checkpoints, progress)
        except SimulationError as error:
            suggest_trace(error, simulation, sweep)
            raise
    return Swept(sweep, result) if sweep else result


def _check_pictures(
    model: Any,
    arguments: dict[str, Any],
    show: list[str] | None,
    animate: Path | None,
    sweep: Sweep | None,
) -> None:
    """Before the run, which a misspelt name would waste."""
    check_plotted(model if isinstance(model, Model) else model._definition, show or ())
    names, kept = Settable.of(model), arguments["species"]
    changed = () if isinstance(model, Model) else model._definition.variables
    for name in show or ():
        if name in (*names.species, *names.rules):
            if kept and name not in kept:
                raise ModelError(f"--show {name} needs {name} in --species")
        elif sweep and name in names.declared and name not in changed:
            raise ModelError(f"--show: {name!r} is a constant, and a sweep shows what changes")
    if animate is not None:
        if not isinstance(model, Model):
            options.refuse({"--animate": animate}, "a lattice model", model.name)
        if sweep:
            raise ModelError("--animate draws one replicate; choose its values with --set")
        check_destination(animate, ANIMATION_SUFFIXES)
