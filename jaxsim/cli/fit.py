"""`jaxsim fit`."""

from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from jaxsim.api import continuous, read_source
from jaxsim.cli import doses, fit_options, fit_output, options, output
from jaxsim.cli.errors import with_flags
from jaxsim.cli.solve import Method
from jaxsim.ensemble.arguments import LARGEST_COUNT
from jaxsim.ensemble.progress import progress_bar
from jaxsim.fitting import entry
from jaxsim.fitting.estimates import Fit
from jaxsim.formats.atomic import check_destination
from jaxsim.formats.plots import save_figure
from jaxsim.model.errors import ModelError, SimulationError


def _repeated(flag: str, form: str, meaning: str) -> Any:
    return typer.Option(flag, metavar=form, help=f"{meaning} Repeatable.")


def fit(
    source: options.Model,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A CSV, TSV or xlsx file.")],
    free: Annotated[
        list[str], _repeated("--free", "NAME=LOW:HIGH", "Estimate a parameter or an initial value.")
    ],
    starts: Annotated[int, typer.Option(metavar="N", min=1, help="Starting points.")] = 16,
    seed: options.Seed = 0,
    settings: options.Settings = None,
    columns: Annotated[
        list[str] | None,
        _repeated(
            "--column",
            "ROLE=TITLE",
            "Say which column is the time, name, value, sigma, subject, amount or duration.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        _repeated("--output", "[DATA=]NAME", "Fit this output, which the table may call DATA."),
    ] = None,
    rows: Annotated[
        list[str] | None, _repeated("--rows", "COLUMN=VALUE|LOW:HIGH", "Use only these rows.")
    ] = None,
    error: Annotated[
        list[str] | None,
        _repeated(
            "--error",
            "[NAME=]KIND",
            "known, additive, proportional, combined or lognormal. "
            "By default known where the table has SDs, and otherwise additive.",
        ),
    ] = None,
    dose: doses.Doses = None,
    dosed: Annotated[
        str | None, typer.Option(metavar="SPECIES", help="Where the table's doses go.")
    ] = None,
    dose_lag: Annotated[
        str | None, typer.Option(metavar="NAME", help="A parameter that delays the table's doses.")
    ] = None,
    start: options.Start = 0.0,
    method: Annotated[Method, typer.Option(help="As for solve.")] = Method.explicit,
    rtol: Annotated[float, typer.Option(metavar="X", help="As for solve.")] = 1e-7,
    atol: Annotated[float | None, typer.Option(metavar="X", help="As for solve.")] = None,
    max_step: Annotated[float | None, typer.Option(metavar="T", help="As for solve.")] = None,
    max_steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=LARGEST_COUNT, help="As for solve.")
    ] = 50_000,
    iterations: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most for each start.")
    ] = 500,
    profile: Annotated[
        bool, typer.Option("--profile", help="Find 95% profile-likelihood intervals.")
    ] = False,
    plot: options.Plot = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the estimates as .csv or .json.")
    ] = None,
) -> None:
    """Estimate a model's parameters from a table of measurements."""
    options.check_destinations(None, plot, None)
    if out is not None:
        check_destination(out, fit_output.SUFFIXES)
        target, table = out.expanduser(), data.expanduser()
        if target.exists() and table.exists() and target.samefile(table):
            raise ModelError(f"--out {out} would overwrite the data")
    bounds = fit_options.read_free(free)
    # The model file is read inside too, or the JAX arrays that it makes would be rounded.
    with jax.enable_x64(True):
        defined = read_source(source, False, False)
        model = continuous(defined["model"])
        params, initial = options.sort_settings(model, options.read_settings(settings))
        # The table's doses replace the model file's, which would otherwise be given as well.
        regimen = doses.read_regimen(dose or [], {} if dosed else defined, start)
        found = entry.fit(
            model,
            data,
            free=bounds,
            key=jax.random.key(seed),
            starts=starts,
            columns=fit_options.read_columns(columns or []),
            outputs=fit_options.read_outputs(outputs or []),
            rows=fit_options.read_rows(rows or []),
            error=fit_options.read_errors(error or []),
            params=params,
            initial=initial,
            doses=regimen,
            dosed=dosed,
            dose_lag=dose_lag,
            t0=start,
            iterations=iterations,
            progress=True,
            method=method.value,
            rtol=rtol,
            atol=atol,
            max_step=max_step,
            max_steps=max_steps,
        )
    found.notes = tuple(map(with_flags, found.notes))
    # A profile is measured from a minimum.
    intervals = _intervals(found) if profile and found.converged else {}
    # Files first: a closed pipe on standard output must not lose the fit.
    if out is not None:
        about = {"model": model.name, "data": str(data), "seed": seed, "bounds": bounds}
        fit_output.save_fit(found, intervals, about, out)
    if plot is not None:
        import matplotlib.pyplot as plt

        plt.switch_backend("agg")
        figure = found.plot(profiles=bool(intervals))
        save_figure(figure, plot)
        plt.close(figure)
    lines = [*output.dose_lines(regimen), str(found)]
    if intervals:
        width = max(map(len, intervals))
        lines += ["", "95% profile-likelihood intervals:"]
        lines += [f"{name:<{width}}  {a:.5g} to {b:.5g}" for name, (a, b) in intervals.items()]
    typer.echo("\n".join([*lines, *(f"Wrote {path}" for path in (out, plot) if path)]))
    if not found.converged:
        raise SimulationError("the fit did not converge")


def _intervals(found: Fit) -> dict[str, tuple[float, float]]:
    intervals: dict[str, tuple[float, float]] = {}
    with progress_bar("profiles") as show:
        for name in found.params:
            show(len(intervals) / len(found.params))
            intervals[name] = found.interval(name)
    return intervals
