"""`jaxsim solve`."""

import enum
import time
from typing import Annotated

import jax
import numpy as np
import typer

from jaxsim import api
from jaxsim.backend.devices import platform_of
from jaxsim.cli import options, output
from jaxsim.cli.experiment import Experiment, gathering
from jaxsim.cli.options import Precision
from jaxsim.dde.solving import MAX_STEPS, system_for
from jaxsim.dde.systems import problem_for
from jaxsim.model.arguments import LARGEST_COUNT
from jaxsim.model.dde import DDE
from jaxsim.model.network import Network
from jaxsim.results.names import ModelNames
from jaxsim.results.plots import check_shown


class Method(enum.StrEnum):
    auto = "auto"
    explicit = "explicit"
    stiff = "stiff"


@gathering
def solve(
    experiment: Experiment,
    out: options.Out = None,
    plot: options.Plot = None,
    show: options.Show = None,
    method: Annotated[
        Method, typer.Option(help="With auto, stiff takes over where it is needed.")
    ] = Method.auto,
    rtol: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="The relative error allowed in a step. "
            "By default 1e-8, or 1e-5 in single precision.",
        ),
    ] = None,
    atol: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="The absolute error allowed. By default it follows from --rtol."
        ),
    ] = None,
    max_step: Annotated[
        float | None,
        typer.Option(metavar="T", help="The longest step, so that no brief input is missed."),
    ] = None,
    max_steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=LARGEST_COUNT, help="Fail after this many steps.")
    ] = MAX_STEPS,
    precision: Annotated[Precision, typer.Option(help="The arithmetic.")] = Precision.double,
) -> None:
    """Solve a delay equation, or the mean field of a network."""
    options.check_destinations(out, plot, show)
    # The model file is read inside too, or the JAX arrays that it makes would be rounded.
    with jax.enable_x64(precision is Precision.double):
        arguments = experiment.arguments()
        if show:
            _check_shown(arguments["model"], show)
        began = time.perf_counter()
        solution = api.solve(
            **arguments,
            method=method.value,
            rtol=rtol,
            atol=atol,
            max_step=max_step,
            max_steps=max_steps,
        )
        headline = (
            f"{arguments['model'].name}: {int(solution.steps):,} steps in "
            f"{time.perf_counter() - began:.1f} s on {platform_of(solution.status)}, "
            "compiling included"
        )
        heading = ["", f"at {solution.times[-1]:g}", "min", "max"]
        table = output.summary(solution, heading, _cells)
        lines = [
            headline,
            *output.dose_lines(arguments["doses"]),
            *table,
            *output.stop_lines(solution),
        ]
        output.deliver(solution, lines, out, plot, show)


def _cells(name: str, curves: np.ndarray) -> list[str]:
    return [f"{value:.6g}" for value in (curves[0, -1], curves.min(), curves.max())]


def _check_shown(model: Network | DDE, names: list[str]) -> None:
    """Before the solve, which a misspelt name would waste."""
    if isinstance(model, Network):
        check_shown(ModelNames.of(model), model._definition.start, names)
    else:
        problem, _ = problem_for(system_for(model), jax.numpy.result_type(float))
        check_shown(
            ModelNames.of(model),
            [*problem.states.names, *problem.observed.names, *model.params],
            names,
        )
