"""Runs an ensemble and checks it against references, in memory that does not grow with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import api
from jaxsim.ensemble.arguments import DTYPES
from jaxsim.ensemble.keeping import Measure
from jaxsim.formats.host import host_statistics
from jaxsim.lattice.model import Model
from jaxsim.model.network import Network
from jaxsim.validation.checks import Check, Reference, check_moments
from jaxsim.validation.distributions import check_distribution
from jaxsim.validation.scores import Moments, centre, deviations


@dataclass(frozen=True)
class Options:
    key: jax.Array
    replicates: int
    precision: str
    progress: Callable[[float], None] | None


@dataclass(frozen=True)
class Source:
    """A reference's quantity is `derive` of the paths called `name`.

    `jump` is the most that one step changes a count, or None for a real value.
    """

    name: str
    jump: float | None
    derive: Callable[[jax.Array], jax.Array] = jnp.asarray


@dataclass(frozen=True)
class _ValuesAndSquares:
    """The moments of the squared deviations give the fourth moment."""

    reads: tuple[tuple[str, Callable[[jax.Array], jax.Array]], ...]

    def __call__(self, paths: Mapping[str, Any], numbers: Any) -> dict[str, Any]:
        found = {}
        for index, (name, derive) in enumerate(self.reads):
            whole, rest, sd = (each[None] for each in numbers[index])
            found[f"value {index}"] = values = derive(paths[name])
            found[f"square {index}"] = (deviations(values, whole, rest) / sd) ** 2
        return found


def check_ensemble(
    model: Network | Model,
    references: Sequence[Reference],
    sources: Sequence[Source],
    options: Options,
) -> list[Check]:
    dtype, pairs = DTYPES[options.precision], list(enumerate(zip(references, sources, strict=True)))
    numbers = [
        (
            *centre(exact.mean, exact.sd, source.jump is not None, dtype),
            np.where(exact.sd == 0, 1, exact.sd).astype(dtype),
        )
        for _, (exact, source) in pairs
    ]
    names = [(f"value {index}", f"square {index}") for index, _ in pairs]
    measure: Any = Measure(
        _ValuesAndSquares(tuple((source.name, source.derive) for source in sources)),
        numbers,
        reads=tuple(source.name for source in sources),
        gives=sum(names, ()),
    )
    bins = {names[i][0]: exact.law.shape[1] for i, (exact, _) in pairs if exact.law is not None}
    run = api.simulate(
        model, references[0].times, save=measure, species=(), histograms=bins, **vars(options)
    )
    checks = []
    for index, (exact, source) in pairs:
        values, squares = host_statistics(run, names[index]).values()
        found = _moments(values, squares, exact)
        checks += check_moments(found, options.replicates, exact, source.jump)
        if exact.law is not None:
            seen = run.histogram(names[index][0])
            histograms = np.column_stack([seen.counts, seen.above])
            checks.append(check_distribution(exact.quantity, exact.times, histograms, exact.law))
    return checks


def _moments(values: np.ndarray, squares: np.ndarray, exact: Reference) -> Moments:
    mean, std, lowest, highest = values
    sd = np.where(exact.sd == 0, 1, exact.sd)
    first = (mean - exact.mean) / sd
    farthest = np.maximum(highest - exact.mean, exact.mean - lowest)
    return Moments(first, first**2 + (std / sd) ** 2, squares[0] ** 2 + squares[1] ** 2, farthest)
