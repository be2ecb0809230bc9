"""The options that say what to simulate, which `run` and `trace` share."""

import dataclasses
import functools
import inspect
import shlex
from collections.abc import Callable
from typing import Annotated, Any

import jax
import typer

from jaxsim.api import load
from jaxsim.cli import delays, options
from jaxsim.cli.options import Precision
from jaxsim.ssa.request import LARGEST_CAPACITY, MAX_EVENTS


@dataclasses.dataclass(frozen=True)
class Simulation:
    """With a replicate's number, these settle its path."""

    source: options.Model
    until: options.Until = None
    start: options.Start = 0.0
    points: options.Points = 201
    seed: options.Seed = 0
    settings: options.Settings = None
    delay: delays.Delays = None
    hold: delays.Held = None
    no_hold: delays.NotHeld = None
    precision: Annotated[
        Precision, typer.Option(help="The arithmetic of propensities and times.")
    ] = Precision.single
    discrete_mass_action: Annotated[
        bool, typer.Option("--discrete-mass-action", help="Read k*S*S for 2 S as k*S*(S - 1).")
    ] = False
    to_molecules: Annotated[
        bool, typer.Option("--to-molecules", help="Convert amounts in moles to molecules.")
    ] = False
    max_events: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_EVENTS, help="Fail a replicate that needs more reactions."
        ),
    ] = None
    capacity: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=LARGEST_CAPACITY,
            help="Fail a replicate in which a reaction has more completions pending. "
            "By default, room is made as needed.",
        ),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """What both `jaxsim.simulate` and `jaxsim.trace` take."""
        times = options.output_times(self.source, self.start, self.until, self.points)
        model = load(
            self.source,
            discrete_mass_action=self.discrete_mass_action,
            to_molecules=self.to_molecules,
        )
        settings = options.read_settings(self.settings)
        model = delays.attach(
            model, self.delay or [], self.hold or [], self.no_hold or [], settings
        )
        params, initial = options.sort_settings(model, settings)
        return {
            "model": model,
            "times": times,
            "key": jax.random.key(self.seed),
            "params": params,
            "initial": initial,
            "t0": self.start,
            "precision": self.precision.value,
            "max_events": self.max_events or MAX_EVENTS,
            "capacity": self.capacity,
        }

    def as_typed(self) -> str:
        """The same options, for a shell."""
        words = [f"./{self.source}" if self.source.startswith("-") else self.source]
        for field in dataclasses.fields(self)[1:]:
            value = getattr(self, field.name)
            flag = "--set" if field.name == "settings" else f"--{field.name.replace('_', '-')}"
            if value is True:
                words.append(flag)
            elif value != field.default:
                for each in value if isinstance(value, list) else [value]:
                    words += [flag, str(each)]
        return shlex.join(words)


def simulating(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command whose first argument is a `Simulation` an option for each of its fields."""
    shared = inspect.signature(Simulation).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        command(Simulation(**{name: given.pop(name) for name in shared}), **given)

    source, *others = shared.values()
    parameters = [source, *own, *others]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {each.name: each.annotation for each in parameters}
    return gathered
