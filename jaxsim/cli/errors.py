"""Failures turned into one message and an exit status."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import typer

from jaxsim.model.errors import ModelError, SimulationError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

_FLAGS = {
    # Only Python can do these, so the sentences go.
    r" With throw=False[^.]*\.": "",
    r" To see its last steps, call jaxsim\.trace\(.*?last=\d+\)\.": "",
    r" To see its turns, call jaxsim\.trace with .*?last=\d+\.": "",
    r"\bin pending=": "in pending=, from Python",
    r"\bcapacity=(?=\d)": "--capacity ",
    r"\ba smaller capacity\b": "a smaller --capacity",
    r"\bpass last=": "pass --last",
    r"\bparams=\{'(\w+)': VALUE\}": r"--set \1=VALUE",
    r"\bprecision=[\"'](\w+)[\"']": r"--precision \1",
    r"\b(algorithm|save)=[\"'](\w+)[\"']": r"--\1 \2",
    r"^species(?=:)|\bspecies=": "--species",
    r"\bhistogram_times\b=?": "--histogram-time",
    r"\bhistograms\['([\w.]+)'\]": r"--histogram \1",
    r"^histograms(?=:)|\bhistograms=": "--histogram",
    r"\bconservation_only=True": "--conservation-only",
    r"\braise max_states\b": "raise --max-states",
    r"^tolerance\b": "--tolerance",
    r"\bto_molecules=True": "--to-molecules",
    r"\bdiscrete_mass_action=True": "--discrete-mass-action",
    r"\bmax_events(=(?=\d))": "--max-events ",
    r"\bmax_events\b=?": "--max-events",
    r"\b(?:params|initial)\['(\w+)'\]": r"--set \1",
    r"\b(?:params|initial)=": "--set",
    r"^member 0 failed": "the solve failed",
    r"\bUse solve\b": "Use jaxsim solve",
    r"\buse simulate\b": "use jaxsim run",
    r"\bwith Reaction\(delay=\) or Network\.with_delay": "with --delay",
    r"\bt0 or later": "--start or later",
    r"\bmethod=[\"'](\w+)[\"']": r"--method \1",
    r"\bset jax_enable_x64": "pass --precision double",
    r"\bcolumns=\{'(\w+)': ([^{}]+)\}": r"--column \1=\2",
    r"\brows=\{([^{}]+): VALUE\}": r"--rows \1=VALUE",
    r"\bin columns=": "with --column amount=TITLE",
    r"^(column|output)s(?=:)": r"--\1",
    r"\boutputs=": "--output",
    r"^(free|rows|error|dose_lag)(?=:| must| names)": r"--\1",
    r"(?<![\w'-])(rows|error|dosed|dose_lag)=(?!\w)": r"--\1",
    r"--dose_lag\b": "--dose-lag",
    r"^unknown error\b": "--error: unknown kind",
    r"\bt0(?: =|=(?!\S))": "--start",
    r"\bRaise (iterations|starts)\b": r"Raise --\1",
    # As words of their own, and not as a quoted name or a part of a path.
    r"(?<!\S)(rtol|atol|max_steps?)=": r"\1 ",
    r"(?<!\S)([ra]tol)(?=[.,;]?(\s|$))": r"--\1",
    r"(?<!\S)max_(steps?)(?=[.,;]?(\s|$))": r"--max-\1",
}


def with_flags(message: str) -> str:
    """Show the Python arguments that a message names as the options that set them."""
    for argument, flag in _FLAGS.items():
        message = re.sub(argument, flag, message)
    return message


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(*arguments: Any, **options: Any) -> None:
        try:
            with _warnings_as_lines():
                command(*arguments, **options)
        except (typer.Exit, typer.BadParameter, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            _stop("interrupted", INTERRUPTED)
        except ModelError as error:
            _stop(f"error: {with_flags(str(error))}", BAD_INPUT)
        except SimulationError as error:
            # A note is written for the command line already, and may quote the user's options.
            notes = getattr(error, "__notes__", ())
            _stop("\n".join([f"error: {with_flags(str(error))}", *notes]), FAILED)
        except Exception as error:
            _stop(f"error: {type(error).__name__}: {error}", FAILED)

    return guarded


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """Without the line of source code that Python would show."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {with_flags(str(message))}\n"  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.formatwarning = usual


def _stop(message: str, status: int) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(status)
