"""Failures turned into one message and an exit status."""

import functools
import re
from collections.abc import Callable
from typing import Any, NoReturn

import typer

from jaxsim.model.errors import ModelError, SimulationError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

_FLAGS = {
    # No option does this, so the sentence goes.
    r" With throw=False[^.]*\.": "",
    r"\bprecision=[\"'](\w+)[\"']": r"--precision \1",
    r"\bto_molecules=True": "--to-molecules",
    r"\bdiscrete_mass_action=True": "--discrete-mass-action",
    r"\bmax_events(=(?=\d))": "--max-events ",
    r"\bmax_events\b=?": "--max-events",
    r"\b(?:params|initial)\['(\w+)'\]": r"--set \1",
    r"\b(?:params|initial)=": "--set",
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
            command(*arguments, **options)
        except (typer.Exit, typer.BadParameter, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            _stop("interrupted", INTERRUPTED)
        except ModelError as error:
            _stop(f"error: {with_flags(str(error))}", BAD_INPUT)
        except SimulationError as error:
            _stop(f"error: {with_flags(str(error))}", FAILED)
        except Exception as error:
            _stop(f"error: {type(error).__name__}: {error}", FAILED)

    return guarded


def _stop(message: str, status: int) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(status)
