"""What `run` and `solve` write and print when they have finished."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import typer

from jaxsim.cli.doses import spell_dose
from jaxsim.formats import host
from jaxsim.formats.plots import save_figure
from jaxsim.lattice_result import LatticeResult
from jaxsim.model.dose import Dose
from jaxsim.result import Result
from jaxsim.solution import Solution

_MOST_PENDING_SHOWN = 6
_MOST_ELEMENTS_SHOWN = 6


def deliver(
    result: Result | LatticeResult | Solution,
    lines: Sequence[str],
    out: Path | None,
    plot: Path | None,
    show: list[str] | None,
    animation: Path | None = None,
) -> None:
    # Files first: a closed pipe on standard output must not lose the run.
    if out is not None:
        result.save(out)
    if plot is not None:
        import matplotlib.pyplot as plt

        plt.switch_backend("agg")
        figure = result.plot(show or None)
        save_figure(figure, plot)
        plt.close(figure)
    typer.echo("\n".join([*lines, *(f"Wrote {path}" for path in (out, plot, animation) if path)]))


def dose_lines(doses: Sequence[Dose]) -> list[str]:
    """Said aloud, since they may come from the model file."""
    return [f"Dose {index}: {spell_dose(dose)}" for index, dose in enumerate(doses)]


def summary(
    result: host.Run, heading: Sequence[str], cells: Callable[[str, np.ndarray], list[str]]
) -> list[str]:
    """A row for each quantity that there is room for, with `cells` of its paths."""
    pending = host.pending_names(host.model_of(result))
    names = [*host.shown_names(result), *pending[:_MOST_PENDING_SHOWN]]
    rows, hidden = [list(heading)], len(host.saved_names(result)) - len(names)
    for name, paths in host.host_paths(result, names).items():
        elements = list(host.elements(name, paths).items())
        rows += [[title, *cells(name, each)] for title, each in elements[:_MOST_ELEMENTS_SHOWN]]
        hidden += len(elements[_MOST_ELEMENTS_SHOWN:])
    width = max(len(row[0]) for row in rows)
    lines = [row[0].ljust(width) + "".join(f" {cell:>12}" for cell in row[1:]) for row in rows]
    return [*lines, f"and {hidden:,} more; --out saves them all"] if hidden else lines
