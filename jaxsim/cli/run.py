"""`jaxsim run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from jaxsim.api import load, simulate
from jaxsim.cli import options
from jaxsim.cli.options import Precision
from jaxsim.cli.progress import progress_bar
from jaxsim.formats.host import host_paths, shown_names
from jaxsim.formats.plots import save_figure
from jaxsim.result import Result


def run(
    source: options.Model,
    until: options.Until = None,
    points: options.Points = 201,
    replicates: Annotated[int, typer.Option(metavar="N", min=1, help="Independent runs.")] = 1000,
    seed: options.Seed = 0,
    settings: options.Settings = None,
    out: options.Out = None,
    plot: options.Plot = None,
    start: options.Start = 0.0,
    precision: Annotated[
        Precision, typer.Option(help="The arithmetic of propensities and times.")
    ] = Precision.single,
    discrete_mass_action: Annotated[
        bool, typer.Option("--discrete-mass-action", help="Read k*S*S for 2 S as k*S*(S - 1).")
    ] = False,
    to_molecules: Annotated[
        bool, typer.Option("--to-molecules", help="Convert amounts in moles to molecules.")
    ] = False,
    max_events: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Fail a replicate that needs more reactions."),
    ] = None,
) -> None:
    """Simulate exact stochastic replicates of a model."""
    options.check_destinations(out, plot)
    times = options.output_times(source, start, until, points)
    model = load(source, discrete_mass_action=discrete_mass_action, to_molecules=to_molecules)
    params, initial = options.read_settings(model, settings)
    limits: dict[str, Any] = {} if max_events is None else {"max_events": max_events}
    began = time.perf_counter()
    with progress_bar(model.name) as progress:
        result = simulate(
            model,
            times,
            key=jax.random.key(seed),
            replicates=replicates,
            params=params,
            initial=initial,
            t0=start,
            precision=precision.value,
            progress=progress,
            **limits,
        )
        events = np.asarray(result.events).sum(dtype=np.int64)
    seconds = time.perf_counter() - began
    # Rules are evaluated as they are read, in the precision that is then in force.
    with jax.enable_x64(precision is Precision.double):
        # Files first: a closed pipe on standard output must not lose the run.
        _write(result, out, plot)
        typer.echo(
            f"{model.name}: {replicates:,} replicate{'s' if replicates > 1 else ''}, seed {seed}, "
            f"{events:,} events in {seconds:.1f} s on {jax.default_backend()}, compiling included"
        )
        typer.echo(summary(result))
    for path in filter(None, (out, plot)):
        typer.echo(f"Wrote {path}")


def _write(result: Result, out: Path | None, plot: Path | None) -> None:
    if out is not None:
        result.save(out)
    if plot is not None:
        import matplotlib.pyplot as plt

        plt.switch_backend("agg")
        figure = result.plot()
        save_figure(figure, plot)
        plt.close(figure)


def summary(result: Result) -> str:
    """A table of each quantity's spread at the last time."""
    names = shown_names(result)
    rows = [[f"At time {float(result.times[-1]):g}", "mean", "sd", "min", "max"]]
    for name, paths in host_paths(result, names).items():
        last = paths[:, -1].astype(np.float64)
        whole = ".0f" if name in result.species else ".6g"
        with np.errstate(invalid="ignore"):
            moments = [f"{last.mean():.6g}", f"{last.std():.6g}"]
        rows.append([name, *moments, format(last.min(), whole), format(last.max(), whole)])
    width = max(len(row[0]) for row in rows)
    lines = [row[0].ljust(width) + "".join(f" {cell:>12}" for cell in row[1:]) for row in rows]
    if len(names) < len(result.names):
        lines.append(f"and {len(result.names) - len(names):,} more; --out saves them all")
    return "\n".join(lines)
