"""`jaxsim fit`."""

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from jaxsim.api import continuous, read_source
from jaxsim.cli import experiment, options, output, tables
from jaxsim.cli.errors import with_flags
from jaxsim.cli.options import Method
from jaxsim.cli.pairs import not_empty, number_or_formula, once, read_pairs
from jaxsim.cli.tables import read_columns, read_outputs, repeated
from jaxsim.ensemble.progress import progress_bar
from jaxsim.fitting import api
from jaxsim.fitting.result import Fit
from jaxsim.fitting.saving import FIT_SUFFIXES
from jaxsim.inference.iterated import fit_stochastic
from jaxsim.inference.snapshot_results import GeneFits
from jaxsim.inference.snapshots import fit_snapshots
from jaxsim.model.arguments import LARGEST_COUNT
from jaxsim.model.dde import DDE
from jaxsim.model.doses import Dose
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.kinds import stochastic
from jaxsim.model.network import Network
from jaxsim.model.parsing import IDENTIFIER
from jaxsim.petab.problem import load_petab
from jaxsim.population.api import fit_population
from jaxsim.population.result import PopulationFit
from jaxsim.results.atomic import check_destination
from jaxsim.subjects.options import FIT_MAX_STEPS

# The options of each kind of fit, besides those that all have.
_OF_CURVES = """outputs error dose dosed covariates covariate_rule method rtol atol max_step
max_steps""".split()  # noqa: SIM905
_OF_A_SERIES, _OF_SNAPSHOTS = ["particles"], ["capture", "genes"]
_NOT_OF_A_POPULATION = [*_OF_A_SERIES, *_OF_SNAPSHOTS, "observe", "snapshots", "starts", "profile"]
_OF_A_PROBLEM = {
    "source",
    "starts",
    "seed",
    "iterations",
    "rtol",
    "max_steps",
    "profile",
    "plot",
    "out",
}


def fit(
    context: typer.Context,
    source: options.Model,
    data: Annotated[
        Path | None,
        typer.Argument(metavar="DATA", help="A CSV, TSV or xlsx file; none for a PEtab problem."),
    ] = None,
    free: Annotated[
        list[str] | None,
        repeated("--free", "NAME=LOW:HIGH", "Estimate a parameter or an initial value."),
    ] = None,
    observe: Annotated[
        list[str] | None,
        repeated(
            "--observe",
            "COLUMN=DISTRIBUTION",
            "Fit the stochastic model by filtering, as in 'B=poisson(rho*I)'. "
            "With --snapshots, SPECIES[=COLUMN].",
        ),
    ] = None,
    particles: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="With --observe, for each start.")
    ] = None,
    snapshots: Annotated[
        bool, typer.Option("--snapshots", help="Fit counts in cells, which have a row each.")
    ] = False,
    capture: Annotated[
        str | None,
        typer.Option(metavar="X|COLUMN", help="With --snapshots, the share that is counted."),
    ] = None,
    genes: Annotated[
        list[str] | None, repeated("--gene", "NAME", "With --snapshots, fit only these genes.")
    ] = None,
    random: Annotated[
        list[str] | None,
        repeated(
            "--random",
            "NAME[=DISTRIBUTION],...",
            "Fit a population, in which these differ among subjects: lognormal, logit or normal.",
        ),
    ] = None,
    correlated: Annotated[
        list[str] | None,
        repeated("--correlated", "NAME,NAME,...", "With --random, a block of correlated effects."),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="With --random, the HTML report; by default DATA-fit.html."
        ),
    ] = None,
    starts: Annotated[int | None, typer.Option(metavar="N", min=1, help="Starting points.")] = None,
    seed: options.Seed = 0,
    settings: options.Settings = None,
    columns: tables.Columns = None,
    outputs: Annotated[
        list[str] | None,
        repeated(
            "--output", "[DATA=]NAME", "Fit this output or formula, which the table may call DATA."
        ),
    ] = None,
    rows: Annotated[
        list[str] | None, repeated("--rows", "COLUMN=VALUE|LOW:HIGH", "Use only these rows.")
    ] = None,
    error: Annotated[
        list[str] | None,
        repeated(
            "--error",
            "[NAME=]KIND",
            "known, additive, proportional, combined, combined1 or lognormal. "
            "By default known where the table has SDs, and otherwise additive.",
        ),
    ] = None,
    dose: experiment.Doses = None,
    dosed: tables.Dosed = None,
    covariates: tables.Covariates = None,
    covariate_rule: tables.CovariateRule = None,
    start: options.Start = 0.0,
    method: Annotated[Method, typer.Option(help="As for solve.")] = Method.auto,
    rtol: Annotated[float, typer.Option(metavar="X", help="As for solve.")] = 1e-7,
    atol: Annotated[float | None, typer.Option(metavar="X", help="As for solve.")] = None,
    max_step: Annotated[float | None, typer.Option(metavar="T", help="As for solve.")] = None,
    max_steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=LARGEST_COUNT, help="As for solve.")
    ] = FIT_MAX_STEPS,
    iterations: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most for each start.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Find 95% profile-likelihood intervals.")
    ] = False,
    plot: options.Plot = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the estimates as .csv or .json.")
    ] = None,
) -> None:
    """Estimate a model's parameters from a table of measurements, or fit a PEtab problem's YAML."""
    options.check_destinations(None, plot, None)
    counts = {name: x for name, x in (("starts", starts), ("iterations", iterations)) if x}
    if Path(source).suffix.lower() in (".yaml", ".yml"):
        _refuse(context, context.params.keys() - _OF_A_PROBLEM, "to a PEtab problem")
        problem = load_petab(source, rtol=rtol)
        if out is not None:
            check_destination(out, (*FIT_SUFFIXES, ".tsv"))
            for each in problem.files:
                tables.refuse_overwriting(out, each)
        counts |= {"max_steps": max_steps} if _was_given(context, "max_steps") else {}
        fitted = problem.fit(key=jax.random.key(seed), progress=True, **counts)
        return _report(fitted, (), profile, out, plot)
    if data is None or not free:
        raise ModelError("fit needs a MODEL, its DATA and --free NAME=LOW:HIGH; or a PEtab problem")
    if out is not None:
        check_destination(out, FIT_SUFFIXES)
        tables.refuse_overwriting(out, data)
    if not random:
        _refuse(context, ["correlated", "report"], "without --random")
    if random:
        _refuse(context, _NOT_OF_A_POPULATION, "with --random")
        report = report or Path(f"{data.stem}-fit.html")
        check_destination(report, (".html",))
    elif snapshots:
        _refuse(context, [*_OF_CURVES, *_OF_A_SERIES], "with --snapshots")
    elif observe:
        _refuse(context, [*_OF_CURVES, *_OF_SNAPSHOTS], "with --observe alone")
    else:
        _refuse(context, [*_OF_A_SERIES, *_OF_SNAPSHOTS], "without --observe or --snapshots")
    regimen: Sequence[Dose] = ()
    found: Fit | GeneFits | PopulationFit
    # The model file is read inside too, or the JAX arrays that it makes would be rounded.
    with jax.enable_x64(True):
        defined = read_source(source, False, False)
        model, given = continuous(defined["model"]), options.read_settings(settings)
        # What only an observation reads is no name of the model's.
        others = {x: given.pop(x) for x in list(given) if _is_observed(x, observe, model)}
        params, initial = options.sort_settings(model, given)
        common: dict[str, Any] = {
            "free": _read_free(free),
            "key": jax.random.key(seed),
            "columns": read_columns(columns),
            "rows": _read_rows(rows),
            "params": params | others,
            "initial": initial,
            "t0": start,
            **counts,
        }
        if (snapshots or observe) and defined.get("doses"):
            raise ModelError("the model file has doses, which a stochastic fit cannot give")
        if snapshots:
            found = fit_snapshots(
                stochastic(model),
                data,
                observe=_read_species(observe),
                capture=None if capture is None else number_or_formula(capture),
                genes=genes,
                progress=True,
                **common,
            )
        elif observe:
            form = "COLUMN=DISTRIBUTION, as in --observe 'B=poisson(rho*I)'"
            observed = once("--observe", read_pairs("--observe", form, observe, not_empty))
            found = fit_stochastic(
                stochastic(model), data, observe=observed, particles=particles, **common
            )
        else:
            # The table's doses replace the model file's, which would otherwise be given as well.
            regimen = experiment.read_regimen(dose or [], {} if dosed else defined, start)
            fitting: Callable[..., Fit | PopulationFit] = api.fit
            if random:
                blocks = [[x.strip() for x in each.split(",")] for each in correlated or ()]
                fitting = functools.partial(
                    fit_population, random=_read_random(random), correlated=blocks
                )
            common |= {"rtol": rtol} if _was_given(context, "rtol") else {}
            found = fitting(
                model,
                data,
                outputs=read_outputs(outputs),
                error=_read_errors(error),
                doses=regimen,
                dosed=tables.read_dosed(dosed),
                covariates=tables.read_covariates(covariates),
                covariate_rule=covariate_rule,
                progress=True,
                method=method.value,
                atol=atol,
                max_step=max_step,
                max_steps=max_steps,
                **common,
            )
    if isinstance(found, GeneFits) and len(found) == len(found.table) == 1:
        (found,) = found.values()
    if isinstance(found, GeneFits):
        _report_genes(found, profile, out, plot)
    elif isinstance(found, PopulationFit):
        _report_population(found, output.dose_lines(regimen), [out, report], plot)
    else:
        _report(found, output.dose_lines(regimen), profile, out, plot)


def _refuse(context: typer.Context, names: Collection[str], when: str) -> None:
    """An option that would be ignored is an error."""
    for option in context.command.params:
        if option.name and option.name in names and _was_given(context, option.name):
            raise ModelError(f"{option.opts[0]} does not apply {when}")


def _was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _is_observed(name: str, observe: Sequence[str] | None, model: Network | DDE) -> bool:
    is_own = isinstance(model, Network) and name in model._definition.start
    return not is_own and any(name in IDENTIFIER.findall(each) for each in observe or ())


def _read_species(given: Sequence[str] | None) -> list[str] | dict[str, str] | None:
    if not any("=" in each for each in given or ()):
        return [each.strip() for each in given or ()] or None
    form = "SPECIES, or SPECIES=COLUMN for each"
    return once("--observe", read_pairs("--observe", form, given, not_empty))


def _report_genes(found: GeneFits, profile: bool, out: Path | None, plot: Path | None) -> None:
    if out is not None and out.suffix.lower() == ".csv":
        found.save(out, profiles=profile)
    typer.echo(str(found))
    if plot is not None or out is not None and out.suffix.lower() != ".csv":
        raise ModelError("many genes have only a .csv table; for .json or --plot, pick a --gene")
    if found.failed or not all(each.converged for each in found.values()):
        raise SimulationError("some genes' fits failed, or did not converge")


def _report_population(
    found: PopulationFit, opening: Sequence[str], paths: Sequence[Path | None], plot: Path | None
) -> None:
    found.notes = tuple(map(with_flags, found.notes))
    for path in filter(None, paths):
        found.save(path)
    if plot is not None:
        output.save_plot(found.plot, plot)
    _conclude(found, [*opening, str(found)], [*paths, plot])


def _conclude(
    found: Fit | PopulationFit, lines: Sequence[str], paths: Sequence[Path | None]
) -> None:
    typer.echo("\n".join([*lines, *(f"Wrote {path}" for path in paths if path)]))
    if not found.converged:
        raise SimulationError("the fit did not converge")


def _report(
    found: Fit, opening: Sequence[str], profile: bool, out: Path | None, plot: Path | None
) -> None:
    found.notes = tuple(map(with_flags, found.notes))
    # A profile is measured from a minimum.
    intervals = _intervals(found) if profile and found.converged else {}
    # Files first: a closed pipe on standard output must not lose the fit.
    if out is not None:
        found.save(out, profiles=bool(intervals))
    if plot is not None:
        output.save_plot(lambda: found.plot(profiles=bool(intervals)), plot)
    lines = [*opening, str(found)]
    if intervals:
        width = max(map(len, intervals))
        lines += ["", "95% profile-likelihood intervals:"]
        lines += [f"{name:<{width}}  {a:.5g} to {b:.5g}" for name, (a, b) in intervals.items()]
    _conclude(found, lines, [out, plot])


def _intervals(found: Fit) -> dict[str, tuple[float, float]]:
    intervals: dict[str, tuple[float, float]] = {}
    with progress_bar("profiles") as show:
        for name in found.params:
            show(len(intervals) / len(found.params))
            intervals[name] = found.interval(name)
    return intervals


def _range(text: str) -> tuple[float, float]:
    low, high = map(float, text.split(":"))
    return low, high


def _range_or_value(text: str) -> tuple[float, float] | str:
    try:
        return _range(text)
    except ValueError:
        return text


def _read_free(given: Sequence[str]) -> dict[str, tuple[float, float]]:
    form = "NAME=LOW:HIGH, as in --free tau=1:20"
    return once("--free", read_pairs("--free", form, given, _range))


def _read_random(given: Sequence[str]) -> dict[str, str]:
    parts = [x if "=" in x else f"{x}=lognormal" for each in given for x in each.split(",")]
    form = "NAME or NAME=DISTRIBUTION, as in --random CL,V,F=logit"
    return once("--random", read_pairs("--random", form, parts, not_empty))


def _read_rows(given: Sequence[str] | None) -> dict[str, tuple[float, float] | list[str]]:
    rows: dict[str, tuple[float, float] | list[str]] = {}
    form = "COLUMN=VALUE or COLUMN=LOW:HIGH"
    for title, kept in read_pairs("--rows", form, given, _range_or_value):
        earlier = rows.get(title, [])
        if isinstance(earlier, tuple) or (earlier and isinstance(kept, tuple)):
            raise ModelError(f"--rows takes one range, or any number of values, for {title!r}")
        rows[title] = kept if isinstance(kept, tuple) else [*earlier, kept]
    return rows


def _read_errors(given: Sequence[str] | None) -> str | dict[str, str] | None:
    if given and len(given) == 1 and "=" not in given[0]:
        return given[0].strip()
    form = "one KIND for all, or NAME=KIND for each output"
    return once("--error", read_pairs("--error", form, given, str)) or None
