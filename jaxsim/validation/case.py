"""What a suite is made of, and the case that compares an ensemble with exact references."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from jaxsim import api
from jaxsim.ensemble.names import CONCENTRATION, PENDING
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.validation.checks import Check, Reference
from jaxsim.validation.conservation import conservation_laws
from jaxsim.validation.references.chain import largest_jumps, starting_values
from jaxsim.validation.sampling import Conserved, Options, Source, check_ensemble


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def tests(self) -> int:
        """How many of its p-values can be small by chance. It is known before the run."""

    @property
    def note(self) -> str:
        """What a reader should know about its reference, if anything."""

    def run(self, options: Options) -> list[Check]: ...


@dataclass(frozen=True)
class UnreadableCase:
    """It keeps its place in the suite, so that it fails on its own line."""

    name: str
    reason: str
    tests: int = 0
    note: str = ""

    def run(self, options: Options) -> list[Check]:
        raise ModelError(self.reason)


@dataclass(frozen=True)
class MomentCase:
    """A network, and references that share their times. Its conservation laws are checked too.

    `arguments` are for `simulate`, and have the times if there are no references.
    """

    name: str
    model: Network | Path
    references: Sequence[Reference]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""

    @property
    def tests(self) -> int:
        return sum(reference.tests for reference in self.references)

    def run(self, options: Options) -> list[Check]:
        model = api.stochastic(api.load(self.model)) if isinstance(self.model, Path) else self.model
        jumps = largest_jumps(model)
        sources = [_source(reference, jumps) for reference in self.references]
        given = self.arguments.get
        start = starting_values(model, given("params"), given("initial"), given("t0", 0))
        laws = [
            Conserved(
                tuple(law.items()), sum(w * int(start.get(name, 0)) for name, w in law.items())
            )
            for law in conservation_laws(model)
        ]
        return check_ensemble(model, self.references, sources, options, laws, **self.arguments)


def _source(reference: Reference, jumps: Mapping[str, float]) -> Source:
    name = reference.quantity
    if reference.concentration:
        return Source(CONCENTRATION + name, None)
    return Source(name, 1.0 if name.startswith(PENDING) else jumps.get(name))
