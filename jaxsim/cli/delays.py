"""`--delay`, `--hold` and `--no-hold`."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from jaxsim.model.delaying import find_reaction
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.model.parsing import Formula

Delays = Annotated[
    list[str] | None,
    typer.Option(
        "--delay",
        metavar="REACTION=VALUE",
        help="Have a reaction's products appear after a delay: a number or a parameter's name. "
        "Repeatable.",
    ),
]
Held = Annotated[
    list[str] | None,
    typer.Option(
        "--hold",
        metavar="REACTION",
        help="A species on both sides of it, such as a gene, is away for the --delay.",
    ),
]
NotHeld = Annotated[
    list[str] | None,
    typer.Option("--no-hold", metavar="REACTION", help="Such a species stays available instead."),
]


def attach(
    model: Network,
    given: Sequence[str],
    held: Sequence[str],
    not_held: Sequence[str],
    settings: Mapping[str, float],
) -> Network:
    """A delay may name a parameter that the model lacks, if `--set` gives it a value."""
    delays = _read_delays(given)
    holds = {name.strip(): True for name in held}
    for name in map(str.strip, not_held):
        if holds.setdefault(name, False):
            raise ModelError(f"{name!r} has both --hold and --no-hold; give one")
    for name in (*delays, *holds):
        find_reaction(model.reactions, model._definition, name)
        if name not in delays:
            raise ModelError(f"--hold and --no-hold need --delay {shlex.quote(f'{name}=VALUE')}")
    for name, text in delays.items():
        delay: Formula = text
        new = {}
        if text in settings and text not in model._definition.start:
            new[text] = settings[text]
        elif text not in model._definition.start:
            with contextlib.suppress(ValueError):
                delay = float(text)
        try:
            model = model.with_delay(name, delay, hold=holds.get(name), params=new)
        except ModelError as error:
            # Not for every message: in a Python model's own errors, hold= is what to write.
            message = str(error).replace("hold=True", f"--hold {shlex.quote(name)}")
            message = message.replace("hold=False", f"--no-hold {shlex.quote(name)}")
            raise ModelError(message) from None
    return model


def _read_delays(given: Sequence[str]) -> dict[str, str]:
    delays: dict[str, str] = {}
    for option in given:
        name, _, text = (part.strip() for part in option.rpartition("="))
        if not (name and text):
            raise ModelError(f"--delay needs REACTION=VALUE, as in --delay R1=2.5, not {option!r}")
        if name in delays:
            raise ModelError(f"--delay is given twice for {name!r}")
        delays[name] = text
    return delays
