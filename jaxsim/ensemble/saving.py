"""The `save`, `species` and `histograms` arguments: their validation, and their effect on each
chunk.

A finished chunk is reduced on the device that ran it, and then dropped. So a run that keeps only
moments needs little memory, however many replicates it has.
"""

import dataclasses
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.backend.devices import require_memory
from jaxsim.ensemble.chunks import Chunk, Reducer
from jaxsim.model.arguments import LARGEST_COUNT, nearest_outputs, one_of
from jaxsim.model.errors import Argument, ModelError, UnknownNameError, describe_unknown
from jaxsim.model.values import Array, PyTree, is_traced
from jaxsim.results import sums
from jaxsim.results.base import Places, part_of, placed_counts
from jaxsim.results.building import KeptOutputs
from jaxsim.results.histograms import Binned, add_bins, count_bins, read_edges, thresholds
from jaxsim.results.sizes import by_numpy, padded, rounded_up

# Gives quantities by name, from the paths by name and any numbers of its own.
Measurement = Callable[[Mapping[str, jax.Array], PyTree], Mapping[str, jax.Array]]

_MOMENT_ROWS = 60  # the sums for moments take at most as much memory as so many replicates


@dataclass(frozen=True)
class Measure:
    """As `save`, it keeps the moments of what `function(paths by name, numbers)` gives by name.

    Runs with equal functions share compiled code.
    """

    function: Measurement
    numbers: PyTree
    reads: tuple[str, ...]
    gives: tuple[str, ...]


@dataclass(frozen=True)
class SaveOptions:
    """What a run is to keep. `edges` has those of each histogram."""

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
                raise UnknownNameError(Argument("species"), f": {unknown}")
        return set(species if self.species is None else self.species)


def read_save_options(
    save: object,
    choices: Collection[str],
    species: Iterable[str] | None,
    histograms: object,
    histogram_times: ArrayLike | None,
    times: Array,
) -> SaveOptions:
    """Check the arguments that say what a run is to keep. `choices` are those of `save`."""
    measure = save if isinstance(save, Measure) else None
    kind = "moments" if measure else one_of(save, "save", choices)
    names = None
    if species is not None:
        names = (
            (species,)
            if isinstance(species, str) or not isinstance(species, Iterable)
            else tuple(species)
        )
        if not all(isinstance(name, str) for name in names):
            raise ModelError(Argument("species"), f" must be a list of names, not {names!r}")
    if not isinstance(histograms, Mapping | None):
        raise ModelError("histograms must map names to a number of bins, or to their edges")
    if histograms and kind != "moments":
        raise ModelError(
            Argument("histograms="),
            " needs ",
            Argument("save", "moments"),
            "; with paths, use numpy.histogram",
        )
    outputs = np.arange(len(times))
    if histogram_times is not None:
        if not histograms:
            raise ModelError(Argument("histogram_times="), " needs ", Argument("histograms="))
        if is_traced(times, histogram_times):
            raise ModelError(
                "with ", Argument("histogram_times="), ", neither it nor times can be traced"
            )
        outputs = np.unique(
            nearest_outputs(np.asarray(times), histogram_times, Argument("histogram_times"))
        )
    edges = {name: read_edges(given, name) for name, given in (histograms or {}).items()}
    return SaveOptions(kind, names, edges, outputs.astype(np.int32), measure)


class Reader(Protocol):
    """An engine's way from saved rows to a result's arrays. Equal readers share compiled code."""

    @property
    def places(self) -> Places: ...
    def __hash__(self) -> int: ...
    def __call__(self, saved: PyTree, inputs: PyTree) -> tuple[dict[str, jax.Array], jax.Array]:
        """The arrays that `places` refers to, and each replicate's events."""


class Rows(NamedTuple):
    """What is kept of each replicate."""

    events: Array
    status: Array
    arrays: Mapping[str, Array]  # empty with moments
    recorded: Array | None  # None with moments
    final: PyTree = None  # what else the engine keeps of each replicate


class Failure(NamedTuple):
    """The first replicate that failed, and its row of the engine's `Ending`."""

    replicate: Array  # LARGEST_COUNT if none did
    ending: PyTree


class Totals(NamedTuple):
    """What is combined over chunks, and not kept for each replicate."""

    failure: Failure
    recorded: Array  # the fewest outputs of any replicate
    moment_sums: dict[str, sums.MomentSums]
    bins: Mapping[str, Array]


class Kept(NamedTuple):
    """What is left of a run once its chunks have been reduced."""

    rows: Rows
    totals: Totals


@dataclass(frozen=True)
class Reduction:
    reader: Reader
    moments: bool
    measure: Measurement | None

    def __call__(self, saved: PyTree, chunk: Chunk) -> Kept:
        ending, xp = saved.ending, sums.module_of(saved)
        arrays, events = self.reader(saved, chunk.per_replicate)
        numbers = xp.arange(len(events), dtype=np.int32)
        failed = xp.where((numbers < chunk.count) & (ending.status != 0), numbers, LARGEST_COUNT)
        row = failed.min()
        failure = Failure(
            xp.minimum(row, LARGEST_COUNT - chunk.first) + chunk.first,
            jax.tree.map(lambda column: column[row % len(events)], ending),
        )
        fewest = xp.where(numbers < chunk.count, ending.recorded, LARGEST_COUNT).min(keepdims=True)
        final = getattr(saved, "final", None)
        if not self.moments:
            rows = Rows(events, ending.status, arrays, ending.recorded, final)
            return Kept(rows, Totals(failure, fewest, {}, {}))
        limits, outputs, measured = chunk.shared
        read = [each for each in self.reader.places if self.measure or each[0] in limits]
        paths = {name: part_of(arrays, place) for name, place in read}
        if self.measure is not None:
            paths = arrays = dict(self.measure(paths, measured))
        bins = {}
        for name in limits:
            if paths[name].ndim != 2:
                raise ModelError(f"{name!r} is an array, and only single numbers have a histogram")
            bins[name] = count_bins(paths[name][:, outputs], limits[name], chunk.count)
        moment_sums = {
            group: sums.moment_sums(values, chunk.count) for group, values in arrays.items()
        }
        return Kept(
            Rows(events, ending.status, {}, None, final), Totals(failure, fewest, moment_sums, bins)
        )


def _combine_totals(first: Totals, second: Totals) -> Totals:
    xp, earlier = sums.module_of(first, second), first.failure.replicate < second.failure.replicate
    return Totals(
        jax.tree.map(lambda a, b: xp.where(earlier, a, b), first.failure, second.failure),
        xp.minimum(first.recorded, second.recorded),
        jax.tree.map(
            sums.combine, first.moment_sums, second.moment_sums, is_leaf=sums.is_moment_sums
        ),
        jax.tree.map(add_bins, first.bins, second.bins),
    )


def require_memory_for(saving: SaveOptions, replicates: int, row_bytes: int) -> None:
    """Refuse a run whose results would not fit. `row_bytes` is what one replicate's paths take."""
    if saving.save == "moments":
        bins = len(saving.outputs) * sum(map(len, saving.edges.values()))
        needed = 8 * replicates + _MOMENT_ROWS * row_bytes + 4 * bins
        return require_memory(needed, "ask for fewer times, species or bins")
    other = Argument("save", "moments") if saving.save == "paths" else f"no {saving.save}"
    advice = "ask for fewer replicates, times or species, or for " + other
    return require_memory(replicates * (64 + row_bytes), advice)


def run_and_keep(
    run: Callable[..., PyTree], saving: SaveOptions, reader: Reader, inputs: Chunk, dtype: str
) -> Kept:
    """Run a job, and reduce each chunk to what was asked for.

    `run` is `run_job` with all its arguments but the reducer. `inputs` has what the reader needs.
    """
    measure, moments = saving.measure, saving.save == "moments"
    reduction = Reduction(reader, moments, measure.function if measure else None)
    if not moments and saving.species is None:
        # Nothing is dropped, so it is not worth compiling.
        rows, totals = reduction(run(), inputs)
        return Kept(rows, totals if is_traced(totals) else jax.device_get(totals))
    known = dict(reader.places)
    for name in saving.wanted:
        if name not in known:
            raise UnknownNameError(
                Argument("histograms"), ": ", describe_unknown("name", name, known)
            )
    limits = {name: thresholds(edges, dtype) for name, edges in saving.edges.items()}
    outputs = padded(saving.outputs, rounded_up(len(saving.outputs)))
    shared = (limits, outputs, measure.numbers if measure else None)
    return Kept(
        *run(
            reducer=Reducer(reduction, _combine_totals, dataclasses.replace(inputs, shared=shared))
        )
    )


def _without_spare_outputs(kept: Kept, saving: SaveOptions, count: int) -> Kept:
    """An engine may round up the number of outputs, so that similar runs share compiled code."""

    def first(size: int, axis: int, tree: PyTree) -> PyTree:
        cut = operator.itemgetter((*[slice(None)] * axis, slice(size)))
        return jax.tree.map(lambda x: by_numpy(cut, x) if x.shape[axis] > size else x, tree)

    def at_most(recorded: PyTree) -> PyTree:
        return jax.tree.map(lambda each: by_numpy(lambda x: x.clip(max=count), each), recorded)

    rows, totals = kept
    moment_sums = totals.moment_sums if saving.measure else first(count, 0, totals.moment_sums)
    bins = first(len(saving.outputs), 0, totals.bins)
    return Kept(
        rows._replace(arrays=first(count, 1, rows.arrays), recorded=at_most(rows.recorded)),
        totals._replace(recorded=at_most(totals.recorded), moment_sums=moment_sums, bins=bins),
    )


def kept_outputs(kept: Kept, saving: SaveOptions, reader: Reader, times: Array) -> KeptOutputs:
    """What a result holds of what was kept, in the caller's precision."""

    def narrowed(array: Array) -> Array:
        return array.astype(jnp.result_type(float)) if array.dtype.kind == "f" else array

    rows, totals = _without_spare_outputs(kept, saving, len(times))
    places = reader.places
    if saving.measure:
        places = tuple((name, (name, None)) for name in saving.measure.gives)
    arrays: Mapping[str, Array | sums.MomentSums]
    if saving.save != "moments":
        arrays = {name: placed_counts(narrowed(each)) for name, each in rows.arrays.items()}
    else:
        arrays = (
            jax.tree.map(narrowed, totals.moment_sums) if is_traced(kept) else totals.moment_sums
        )
    return KeptOutputs(
        events=placed_counts(rows.events),
        status=jax.device_put(rows.status),
        recorded=jax.device_put(totals.recorded if rows.recorded is None else rows.recorded),
        save=saving.save,
        arrays=arrays,
        places=places,
        histograms={
            name: Binned(times[saving.outputs], edges, jax.device_put(totals.bins[name]))
            for name, edges in saving.edges.items()
        },
    )
