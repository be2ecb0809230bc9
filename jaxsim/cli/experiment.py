"""The options that say what to run, which `run`, `trace` and `solve` share."""

import dataclasses
import functools
import inspect
import shlex
from collections.abc import Callable, Mapping
from typing import Any, Self

from jaxsim.api import continuous, read_source
from jaxsim.cli import delays, doses, options
from jaxsim.lattice.model import Model
from jaxsim.model.dde import DDE
from jaxsim.model.errors import ModelError


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A model, what is done to it, and when it is looked at."""

    source: options.Model
    until: options.Until = None
    start: options.Start = 0.0
    points: options.Points = None
    settings: options.Settings = None
    dose: doses.Doses = None
    delay: delays.Delays = None
    hold: delays.Held = None
    no_hold: delays.NotHeld = None
    to_molecules: options.ToMolecules = False

    def _read(self) -> Mapping[str, Any]:
        defined = read_source(self.source, False, self.to_molecules)
        continuous(defined["model"])
        return defined

    def arguments(self) -> dict[str, Any]:
        """What `jaxsim.simulate`, `jaxsim.trace` and `jaxsim.solve` all take."""
        defined, settings = self._read(), options.read_settings(self.settings)
        model, delaying = defined["model"], (self.delay or [], self.hold or [], self.no_hold or [])
        if isinstance(model, Model):
            given = dict(zip(("--delay", "--hold", "--no-hold"), delaying, strict=True))
            options.refuse(given | {"--dose": self.dose}, "a network", model.name)
        elif not isinstance(model, DDE):
            model = delays.attach(model, *delaying, settings)
        elif any(delaying):
            raise ModelError(
                f"--delay, --hold and --no-hold are for reactions, and {model.name!r} is a DDE; "
                "if its lag is a parameter, use --set"
            )
        params, initial = options.sort_settings(model, settings)
        return {
            "model": model,
            "times": options.output_times(defined, self.start, self.until, self.points),
            "params": params,
            "initial": initial,
            "doses": doses.read_regimen(self.dose or [], defined, self.start),
            "t0": self.start,
        }

    def setting(self, values: Mapping[str, float]) -> Self:
        """With more `--set` options."""
        more = [f"{name}={value!r}".removesuffix(".0") for name, value in values.items()]
        return dataclasses.replace(self, settings=[*(self.settings or ()), *more] or None)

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


def gathering(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of its leading arguments, which are dataclasses."""
    declared = list(inspect.signature(command).parameters.values())
    groups: list[Any] = [each.annotation for each in declared if each.default is each.empty]
    fields = [inspect.signature(group).parameters for group in groups]

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        values = [{name: given.pop(name) for name in names} for names in fields]
        command(*(group(**own) for group, own in zip(groups, values, strict=True)), **given)

    source, *shared = fields[0].values()
    grouped = [each for group in fields[1:] for each in group.values()]
    parameters = [source, *grouped, *declared[len(groups) :], *shared]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {each.name: each.annotation for each in parameters}
    return gathered
