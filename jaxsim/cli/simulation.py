"""The options that only a stochastic run has, which `run` and `trace` share."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import typer

from jaxsim.api import read_source, stochastic
from jaxsim.cli import options
from jaxsim.cli.experiment import Experiment
from jaxsim.cli.options import Precision
from jaxsim.lattice.model import Model
from jaxsim.ssa.request import LARGEST_CAPACITY, MAX_EVENTS


class Algorithm(enum.StrEnum):
    auto = "auto"
    unrolled = "unrolled"
    table = "table"


@dataclasses.dataclass(frozen=True)
class Simulation(Experiment):
    """With a replicate's number, these settle its path."""

    seed: options.Seed = 0
    precision: Annotated[
        Precision, typer.Option(help="The arithmetic of propensities and times.")
    ] = Precision.single
    algorithm: Annotated[
        Algorithm,
        typer.Option(help="Compile every reaction, or keep a large network in a table."),
    ] = Algorithm.auto
    discrete_mass_action: options.DiscreteMassAction = False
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
            help="Fail a replicate in which a reaction has more completions pending, "
            "or a lattice more agents. By default, room is made as needed.",
        ),
    ] = None

    def _read(self) -> Mapping[str, Any]:
        defined = read_source(self.source, self.discrete_mass_action, self.to_molecules)
        if isinstance(model := defined["model"], Model):
            given = {"--max-events": self.max_events, "--algorithm": self.algorithm != "auto"}
            options.refuse(given, "a network", model.name)
        else:
            stochastic(model)
        return defined

    def arguments(self) -> dict[str, Any]:
        """What both `jaxsim.simulate` and `jaxsim.trace` take."""
        return super().arguments() | {
            "key": jax.random.key(self.seed),
            "precision": self.precision.value,
            "algorithm": self.algorithm.value,
            "max_events": self.max_events or MAX_EVENTS,
            "capacity": self.capacity,
        }
