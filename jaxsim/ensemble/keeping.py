"""What a run is asked to keep, checked."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsim.ensemble.arguments import nearest_outputs, one_of
from jaxsim.ensemble.histograms import read_edges
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.model.values import is_traced


@dataclass(frozen=True)
class Measure:
    """As `save`, it keeps the moments of what `function(paths by name, numbers)` gives by name.

    Runs with equal functions share compiled code.
    """

    function: Callable[[Mapping[str, Any], Any], Mapping[str, Any]]
    numbers: Any
    reads: tuple[str, ...]
    gives: tuple[str, ...]


@dataclass(frozen=True)
class Keeping:
    save: str
    species: tuple[str, ...] | None
    edges: Mapping[str, np.ndarray]
    outputs: np.ndarray  # those at which the histograms are taken
    measure: Measure | None

    @property
    def wanted(self) -> tuple[str, ...]:
        """What has to be read besides `species`."""
        return self.measure.reads if self.measure else tuple(self.edges)

    def chosen(self, species: Collection[str], rules: Collection[str] = ()) -> Collection[str]:
        """The species to keep, and the rules that were asked for by name."""
        known = {*species, *rules}
        for name in self.species or ():
            if name not in known:
                unknown = describe_unknown("name", name, [*species, *rules])
                raise UnknownNameError(f"species: {unknown}")
        return set(species if self.species is None else self.species)


def read_keeping(
    save: Any,
    choices: Collection[str],
    species: Any,
    histograms: Any,
    histogram_times: Any,
    times: Any,
) -> Keeping:
    measure = save if isinstance(save, Measure) else None
    save = "moments" if measure else one_of(save, "save", choices)
    if species is not None:
        listed = isinstance(species, Iterable) and not isinstance(species, str)
        species = tuple(species) if listed else (species,)
        if not all(isinstance(name, str) for name in species):
            raise ModelError(f"species must be a list of names, not {species!r}")
    if not isinstance(histograms, Mapping | None):
        raise ModelError("histograms must map names to a number of bins, or to their edges")
    if histograms and save != "moments":
        raise ModelError('histograms= needs save="moments"; with paths, use numpy.histogram')
    outputs = np.arange(len(times))
    if histogram_times is not None:
        if not histograms:
            raise ModelError("histogram_times= needs histograms=")
        if is_traced(times, histogram_times):
            raise ModelError("with histogram_times=, neither it nor times can be traced")
        outputs = np.unique(nearest_outputs(times, histogram_times, "histogram_times"))
    edges = {name: read_edges(given, name) for name, given in (histograms or {}).items()}
    return Keeping(save, species, edges, outputs.astype(np.int32), measure)
