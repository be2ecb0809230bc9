"""What a suite is made of, and the case that compares an ensemble with exact references."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from jaxsim import api
from jaxsim.ensemble.names import CONCENTRATION, PENDING
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.validation.checks import Check, Reference
from jaxsim.validation.sampling import Options, Source, check_ensemble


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
        sources = [_source(model, reference) for reference in self.references]
        return check_ensemble(model, self.references, sources, options)


def _source(model: Network, reference: Reference) -> Source:
    name = reference.quantity
    if reference.concentration:
        return Source(CONCENTRATION + name, None)
    is_count = name in model.species or name.startswith(PENDING)
    return Source(name, _largest_jump(model, name) if is_count else None)


def _largest_jump(model: Network, species: str) -> float:
    jumps = [1.0]
    for channel in model._definition.channels:
        first, later = channel.change.get(species, 0), channel.completion.get(species, 0)
        # With a delay of zero, the two are one jump.
        jumps += [abs(first), abs(later), abs(first + later)]
    return max(jumps)
