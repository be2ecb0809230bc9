"""What a suite is made of, and the case that compares an ensemble with exact references."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import jax

from jaxsim import api
from jaxsim.formats.host import device_paths
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.validation.checks import Check, Reference, check_moments
from jaxsim.validation.distributions import check_distribution
from jaxsim.validation.scores import moments


@dataclass(frozen=True)
class Options:
    key: jax.Array
    replicates: int
    precision: str
    progress: Callable[[float], None] | None


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def tests(self) -> int:
        """How many of its p-values can be small by chance. It is known before the run."""

    def run(self, options: Options) -> list[Check]: ...


@dataclass(frozen=True)
class UnreadableCase:
    """It keeps its place in the suite, so that it fails on its own line."""

    name: str
    reason: str
    tests: int = 0

    def run(self, options: Options) -> list[Check]:
        raise ModelError(self.reason)


@dataclass(frozen=True)
class MomentCase:
    """A model that starts at time 0, and references that share their times."""

    name: str
    model: Network | Path
    references: Sequence[Reference]

    @property
    def tests(self) -> int:
        return sum(reference.tests for reference in self.references)

    def run(self, options: Options) -> list[Check]:
        model = api.stochastic(api.load(self.model)) if isinstance(self.model, Path) else self.model
        run = api.simulate(model, self.references[0].times, **vars(options))
        checks = []
        for reference in self.references:
            name = reference.quantity
            # Rules are evaluated as they are read, in the precision that is then in force.
            with jax.enable_x64(True) if options.precision == "double" else nullcontext():
                samples = (
                    run.concentration(name) if reference.concentration else device_paths(run, name)
                )
                found = moments(samples, reference.mean, reference.sd)
            jump = _largest_jump(model, name) if samples.dtype.kind == "i" else None
            checks += check_moments(found, options.replicates, reference, jump)
            if reference.law is not None:
                checks.append(check_distribution(name, reference.times, samples, reference.law))
        return checks


def _largest_jump(model: Network, species: str) -> float:
    jumps = [1.0]
    for channel in model._definition.channels:
        first, later = channel.change.get(species, 0), channel.completion.get(species, 0)
        # With a delay of zero, the two are one jump.
        jumps += [abs(first), abs(later), abs(first + later)]
    return max(jumps)
