"""What all results have in common, and the reading of an ensemble's paths and moments by name."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsim.backend.devices import arithmetic
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown, require_one_name
from jaxsim.model.evaluation import JUMPS, evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array, is_traced
from jaxsim.results.histograms import Binned, Histogram
from jaxsim.results.moments import Statistics, summarize
from jaxsim.results.names import ModelNames
from jaxsim.results.sizes import by_numpy, generously, is_on_host, padded
from jaxsim.results.sums import MomentSums, statistics

# For each quantity that is kept: its array, and its column there unless it has the whole.
Place = tuple[str, int | None]
Places = tuple[tuple[str, Place], ...]
DoseNumbers = Mapping[str, Mapping[str, Array]]  # one dose, as {species: its numbers}
_FEWEST_TIMES, _MOST_PADDED = 64, 2**20
_Kept = TypeVar("_Kept", np.ndarray, jax.Array, MomentSums)


def static() -> Any:
    """A field of a dataclass that is part of its pytree's structure, and no leaf."""
    return field(metadata={"static": True})


def placed_counts(counts: Array) -> Array:
    """On the device; but counts past 2^31 - 1 stay in NumPy, since JAX would wrap them round."""
    wide = isinstance(counts, np.ndarray) and counts.dtype == np.int64
    return counts if wide and counts.max(initial=0) >= 2**31 else jax.device_put(counts)


def part_of(arrays: Mapping[str, _Kept], place: Place) -> _Kept:
    """One quantity's paths, or its sums, out of the arrays that a run has kept."""
    whole, column = arrays[place[0]], place[1]
    if column is None:
        return whole
    if isinstance(whole, MomentSums):
        return whole.column(column)
    return by_numpy(lambda paths: paths[..., column], whole)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """What every result has. Files and plots are written against this and `Ensemble` alone.

    Attributes:
        times: The output times.
        status: A `Status` for each replicate or member; 0 is success.
        t0: The start time.
        params: Each parameter's value at `t0`, with a leading axis if it differs among them.
    """

    times: Array
    status: jax.Array
    t0: Array
    params: Mapping[str, Array]
    _initial: Mapping[str, Array]
    _doses: tuple[DoseNumbers, ...]
    _recorded: jax.Array  # how many outputs came before a failure; with moments, only the fewest
    _model: ModelNames = static()
    _batched: frozenset[str] = static()  # the parameters and initial values with a leading axis

    @property
    def names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def __contains__(self, name: str) -> bool:
        return name in self.params or name in self.names

    def __getitem__(self, name: str) -> jax.Array:
        raise NotImplementedError

    @property
    def _has_rows(self) -> bool:
        """Whether its arrays have a leading axis of replicates or members."""
        return True

    @property
    def _derived_outputs(self) -> Sequence[str]:
        return [name for name in self.names if name in self._model.rules]

    def _valid(self) -> jax.Array:
        """Which outputs of each row came before any failure."""
        numbers = np.arange(self.times.shape[-1], dtype=np.int32)
        numbers = np.expand_dims(numbers, tuple(range(self._recorded.ndim)))
        valid = by_numpy(lambda recorded: recorded[..., None] > numbers, self._recorded)
        return valid if isinstance(valid, jax.Array) else jax.device_put(valid)

    def _by_row(self) -> dict[str, Array]:
        """What a file holds of each row beside its status, such as its count of events."""
        raise NotImplementedError

    def _settings(self) -> dict[str, object]:
        """How it was run, as the attributes of a file."""
        raise NotImplementedError

    def _host_paths(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Each quantity as `(rows, times)` and then any axes of its own. One member is one row.

        They are sliced on the host, which compiles nothing and keeps a loaded result's precision.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ensemble(Run):
    """The paths of stochastic replicates, or their moments.

    Attributes:
        events: How many reactions, initiations and completions each replicate carried out; or
            in a lattice, how many rules it followed.
        key: The key of the run.
        replicates: The replicates' numbers.
        precision: "single" or "double".
    """

    events: jax.Array
    key: jax.Array
    _arrays: Mapping[str, Any]  # each is (replicates, times, ...), or the `MomentSums` of that
    _histograms: Mapping[str, Binned]
    _pending: Mapping[str, Array]  # completion times at `t0`, as they were given
    replicates: range = static()
    precision: str = static()
    _save: str = static()
    _places: Places = static()

    def _derived(self, name: str) -> jax.Array:
        """The paths of what is neither kept nor a parameter, or else the reason for having none."""
        raise self._missing(name)

    def _by_row(self) -> dict[str, Array]:
        return {"events": self.events}

    def _settings(self) -> dict[str, object]:
        return {
            "key": np.asarray(jax.random.key_data(self.key)),
            "key_implementation": str(jax.random.key_impl(self.key)),
            "precision": self.precision,
            "save": self._save,
            **({"replicates": len(self.replicates)} if self._save == "moments" else {}),
        }

    def _host_paths(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        kept = {} if self._save == "moments" else self._kept
        needed = {kept[name][0] for name in names if name in kept}
        arrays = {group: np.asarray(self._arrays[group]) for group in needed}
        return {
            name: part_of(arrays, kept[name]) if name in kept else np.asarray(self[name])
            for name in names
        }

    @functools.cached_property
    def _kept(self) -> dict[str, Place]:
        return dict(self._places)

    def __getitem__(self, name: str) -> jax.Array:
        """One quantity's paths, as `(replicates, times)` and then any axes of its own."""
        require_one_name(name)
        if self._save == "moments":
            raise ModelError(
                f'a run with save="moments" has no paths; read mean({name!r}) and std({name!r}), '
                'or simulate with save="paths"'
            )
        if name in self._kept:
            paths = part_of(self._arrays, self._kept[name])
            if paths.dtype.kind == "f":
                return jnp.asarray(paths, float)
            return placed_counts(paths)  # type: ignore[return-value]  # NumPy only past 2^31 - 1
        if name in self.params:
            return self._parameter(name, self._valid())
        return self._derived(name)

    def _parameter(self, name: str, valid: jax.Array) -> jax.Array:
        return constant_paths(self.params[name], valid, 1 if name in self._batched else 2)

    def mean(self, name: str) -> jax.Array:
        """The mean over replicates at each time; NaN once any replicate has failed."""
        return self._moments(name, 0)[0]

    def std(self, name: str, ddof: int = 0) -> jax.Array:
        """The standard deviation over replicates at each time; NaN once any has failed."""
        return self._moments(name, ddof)[1]

    def _moments(self, name: str, ddof: int) -> tuple[jax.Array, jax.Array]:
        if self._save == "moments":
            mean, std, _, _ = self._statistics(name, ddof)
        elif isinstance(paths := self[name], np.ndarray):  # Counts beyond 32 bits.
            mean, std, _, _ = summarize(paths, np.asarray(self._valid()), ddof=ddof)
        else:
            return _with_spare_times(paths, self._valid(), ddof)
        return _as_floats(mean), _as_floats(std)

    def _statistics(self, name: str, ddof: int = 0) -> Statistics:
        """For a run that kept moments."""
        require_one_name(name)
        if name in self._kept:
            group = self._kept[name][0]
            whole = self._arrays[group]
            arrays = {group: whole if is_traced(whole) else jax.device_get(whole)}
            return statistics(part_of(arrays, self._kept[name]), len(self.replicates), ddof)
        if name not in self.params:
            raise self._missing(name)
        at_start = jnp.ones_like(self.status, bool)[..., None]
        values, axis = self._parameter(name, at_start), at_start.ndim - 2
        found = _summarize(values, at_start, axis, ddof)
        valid = jnp.expand_dims(self._valid()[..., 0, :], range(axis + 1, values.ndim - 1))
        return Statistics(*(jnp.where(valid, each, jnp.nan) for each in found))

    def _missing(self, name: str) -> ModelError:
        known = dict.fromkeys([*self.names, *self._kept, *self.params])
        return UnknownNameError(describe_unknown("name", name, known))

    def histogram(self, name: str) -> Histogram:
        """How many replicates were in each bin that `simulate` was given in `histograms`."""
        require_one_name(name)
        if name not in self._histograms:
            raise UnknownNameError(
                f'no histogram of {name!r} was taken; simulate with save="moments" and '
                f"histograms={{{name!r}: bins}}"
            )
        times, edges, counts = self._histograms[name]
        parts = (operator.itemgetter((..., bins)) for bins in (slice(1, -1), 0, -1))
        return Histogram(times, edges, *(by_numpy(part, counts) for part in parts))

    def __repr__(self) -> str:
        size = f"{len(self.replicates)} replicates"
        if self.replicates.start:
            size += f" from number {self.replicates.start}"
        kept = "moments of " if self._save == "moments" else ""
        times, caveat = self.times.shape[-1], approximation(getattr(self, "tolerance", None))
        return (
            f"<{type(self).__name__} of {self._model.title!r}: {kept}{size}, {times} times{caveat}>"
        )


def approximation(tolerance: float | None) -> str:
    """What follows the title of a run that leapt."""
    return "" if tolerance is None else f" (approximate: tau-leaping, tolerance {tolerance:g})"


def constant_paths(value: Array, valid: jax.Array, lacking: int) -> jax.Array:
    """A value that lacks the last axes of `valid`, spread over them; NaN where it is not valid."""
    value = jnp.expand_dims(jnp.asarray(value, float), range(valid.ndim - lacking, valid.ndim))
    return jnp.where(jnp.expand_dims(valid, range(valid.ndim, value.ndim)), value, jnp.nan)


_summarize = jax.jit(summarize, static_argnums=(2, 3))


@jax.jit(static_argnums=2)
def _mean_and_std(values: jax.Array, valid: jax.Array, ddof: int) -> tuple[jax.Array, jax.Array]:
    """Compiled apart, so that no time goes on the extremes."""
    return _summarize(values, valid, valid.ndim - 2, ddof)[:2]


def _with_spare_times(
    values: jax.Array, valid: jax.Array, ddof: int
) -> tuple[jax.Array, jax.Array]:
    """`_mean_and_std`. Small paths are padded, so that similar numbers of times share its code."""
    if values.size > _MOST_PADDED or valid.ndim != 2 or not all(map(is_on_host, (values, valid))):
        return _mean_and_std(values, valid, ddof)
    count = valid.shape[1]
    room = generously(
        count, _FEWEST_TIMES if _FEWEST_TIMES * values.size <= count * _MOST_PADDED else 1
    )
    found = _mean_and_std(*(padded(np.asarray(x), room, 1) for x in (values, valid)), ddof)
    return jax.tree.map(lambda each: by_numpy(lambda x: x[:count], each), found)


def _as_floats(values: Array) -> jax.Array:
    if isinstance(values, jax.Array):
        return jnp.asarray(values, float)
    return jax.device_put(np.asarray(values, jnp.result_type(float)))


def has_jumps(formula: Expression) -> bool:
    """Whether it is evaluated in double precision, since a rounding could change it by a step."""
    return not formula.operators.isdisjoint(JUMPS)


def along_paths(
    formula: Expression, read: Callable[[str], jax.Array], times: Array, dtype: DTypeLike
) -> jax.Array:
    """A formula at every output of every replicate. `read` gives the paths of a name."""
    if dtype != jnp.float64 and has_jumps(formula):
        with arithmetic("float64"):
            return along_paths(formula, read, times, jnp.float64).astype(dtype)
    time = jnp.asarray(times, dtype)[..., None, :]
    return evaluate(formula, {name: read(name) for name in formula.names}, time, jnp, dtype)
