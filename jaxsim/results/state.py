"""Where a run's replicates ended, in a form that can be indexed, traced and saved."""

import dataclasses
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.model.values import Array, array_module, is_traced
from jaxsim.results.base import static

UNUSED: Array = np.zeros((0, 0), np.int32)  # a field that the model has no use for
_PARAMS = "params."
_BY_SLOT = ("due", "completion", "size", "span")


class StateFields(NamedTuple):
    """All that replicates need in order to go on. Every array has a first axis of replicates.

    A clock is the time since `t0` as two floats, on a last axis. Files hold these fields by name,
    so a change to them needs a new format version and a step in `migration.py`.
    """

    status: Array
    steps: Array  # also the index of the next draw
    signature: Array  # a hash of the key, the parameters and the model
    t0: Array  # of the first run, in three parts
    time: Array  # the last output time, in three parts
    clock: Array  # at the last event
    end: Array  # the clock at the last output time
    window: Array  # how far ahead propensities that read the time are bounded
    dosed_at_end: Array
    doses_to_come: Array
    params: Mapping[str, Array]  # the values that came from `params=`
    params_not_kept: Array  # flags for those that a traced state had no leaf for

    # These have a column for each of their `StateNames`.
    counts: Array = UNUSED
    pending: Array = UNUSED  # the count of each delayed reaction
    variables: Array = UNUSED
    variable_starts: Array = UNUSED
    parameters: Array = UNUSED
    was_true: Array = UNUSED  # each event's trigger

    # How many entries each queue has, and then the entries' fields, by queue and slot.
    lengths: Array = UNUSED
    due: Array = UNUSED
    completion: Array = UNUSED
    size: Array = UNUSED
    span: Array = UNUSED

    # The fields of a run that leaps, and then those of each of its batched reactions.
    exact_steps: Array = UNUSED
    outstanding: Array = UNUSED
    batch_count: Array = UNUSED
    batch_due: Array = UNUSED
    batch_span: Array = UNUSED
    batch_rate: Array = UNUSED
    batch_flowing: Array = UNUSED
    batch_until: Array = UNUSED
    batch_ends: Array = UNUSED  # when the last initiation so far could complete


class _BadRowsError(ModelError, IndexError):
    """Both, so that a state behaves like a sequence."""


class StateNames(NamedTuple):
    """What the columns of a state stand for. A model must have the same, to go on from it."""

    species: tuple[str, ...]
    delayed: tuple[str, ...]
    variables: tuple[str, ...]
    parameters: tuple[str, ...]  # those that were drawn, or computed from the initial counts
    events: tuple[str, ...]
    queues: tuple[int, ...]  # of each delayed reaction


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class State:
    """The replicates of a run at its last output time, for `simulate` to go on from.

    It is a pytree, and each leaf has a row for each replicate. `state[rows]` picks some, in any
    order and with repeats. `state[name]` is each replicate's count of a species, or its value of a
    parameter that was drawn or that events set.

    Examples:
        >>> births = js.Network({"X": 0}, [js.Reaction("-> X", rate=5, delay=1)])
        >>> run = js.simulate(births, [2], replicates=4, key=jax.random.key(0), save_state=True)
        >>> run.state[np.array([3, 3, 0])]
        <State of 3 replicates at t = 2>
    """

    # The leaves of its `StateFields`, by name. Floats are held as their bits, since `jit` would
    # round those in double precision; no other leaf has the type uint32.
    _arrays: Mapping[str, Array]
    _names: StateNames = static()
    _first: int = dataclasses.field(default=0, metadata={"static": True})  # replicate's number
    _same_delays: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def time(self) -> Array:
        """The time at which the run ended."""
        return _sum_of_parts(self._in_rows()._arrays["time"])[0]

    def __len__(self) -> int:
        return len(self._in_rows()._arrays["steps"])

    def __iter__(self) -> Iterator["State"]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, name: str) -> bool:
        return name in self._readable

    @overload
    def __getitem__(self, rows: str) -> jax.Array: ...

    @overload
    def __getitem__(self, rows: ArrayLike | Sequence[int] | slice) -> "State": ...

    def __getitem__(self, rows: ArrayLike | Sequence[int] | slice | str) -> "State | jax.Array":
        if isinstance(rows, str):
            return self._column(rows)
        whole = self._in_rows()
        try:
            if isinstance(rows, slice):
                index: jax.Array | slice = rows
            elif is_traced(rows):
                index = jnp.atleast_1d(jnp.asarray(rows))
            else:  # NumPy refuses a row that is out of range, which JAX would clip.
                index = jnp.atleast_1d(np.arange(len(self))[np.asarray(rows)])
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], whole)
        except (IndexError, TypeError, ValueError):
            raise _BadRowsError(
                f"a state of {len(self)} replicates takes one name, or rows as whole numbers, a "
                f"slice or a mask; not {reprlib.repr(rows)}"
            ) from None

    @property
    def _readable(self) -> list[str]:
        """The names that engines add have a space, and are left out."""
        names = self._names
        return [x for x in (*names.species, *names.variables, *names.parameters) if " " not in x]

    def _column(self, name: str) -> jax.Array:
        """As in a result, a replicate that failed has -1 for a count, and otherwise NaN."""
        if name not in self:
            raise UnknownNameError(describe_unknown("name", name, self._readable))
        names, arrays = self._names, self._in_rows()._arrays
        sound = arrays["status"] == 0
        if name in names.species:
            return jnp.where(sound, arrays["counts"][:, names.species.index(name)], -1)
        if name in names.variables:
            words = arrays["variables"][:, names.variables.index(name)]
        else:
            words = arrays["parameters"][:, names.parameters.index(name)]
        return jnp.where(sound, from_bits(words, jnp.result_type(float)), jnp.nan)

    def __repr__(self) -> str:
        time = "" if is_traced(self) or not len(self) else f" at t = {float(self.time):g}"
        return f"<State of {len(self)} replicates{time}>"

    def _in_rows(self) -> "State":
        """One that `vmap` or `jax.tree.map` has cut down to a replicate gains its axis again."""
        axes = np.ndim(self._arrays["steps"])
        if axes > 1:
            raise ModelError("this state has extra leading axes from vmap; pick one of its runs")
        return self if axes else jax.tree.map(lambda leaf: leaf[None], self)


def pack(saved: StateFields, names: StateNames) -> State:
    """The `State` that holds these fields."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(saved):
        if leaf.size:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            with jax.enable_x64(True):
                arrays[name] = to_bits(leaf) if leaf.dtype.kind == "f" else leaf
    return State(jax.device_put(arrays), names)


def unpack(state: State, dtype: DTypeLike = np.float32) -> StateFields:
    """The fields that a state holds. No float is rounded, and none is narrower than `dtype`."""

    def read(leaf: Array) -> Array:
        if leaf.dtype != np.uint32:
            return leaf if is_traced(leaf) else np.asarray(leaf)
        return from_bits(leaf, np.float64 if leaf.shape[-1] == 2 else dtype)

    leaves = {name: read(leaf) for name, leaf in state._in_rows()._arrays.items()}
    fields = {name: leaf for name, leaf in leaves.items() if not name.startswith(_PARAMS)}
    return StateFields(**fields, params=_by_parameter(leaves))


def numbered(state: State, first: int) -> State:
    """The state of the replicates from this number, which a run that goes on from it keeps."""
    return dataclasses.replace(state, _first=first)


def first_number(state: State) -> int:
    """See `numbered`."""
    return state._first


def names_in(state: State) -> StateNames:
    """What the columns of a state stand for."""
    return state._names


def given_parameters(state: State) -> dict[str, Array]:
    """The bits of each value that a state keeps from `params=`, by name."""
    return _by_parameter(state._arrays)


def _by_parameter(leaves: Mapping[str, Array]) -> dict[str, Array]:
    return {k.removeprefix(_PARAMS): v for k, v in leaves.items() if k.startswith(_PARAMS)}


def with_unchanged_delays(state: State) -> State:
    """The state, with a promise that the next run has the delays of every run that led to it.

    New completions then cannot overtake pending ones. A traced run has no other way to know that,
    and would keep its queues as heaps, which is several times slower.
    """
    return dataclasses.replace(state, _same_delays=True)


def has_unchanged_delays(state: State) -> bool:
    """Whether it has the promise of `with_unchanged_delays`."""
    return state._same_delays


def slots_in(state: State) -> int:
    """How many entries each of its queues has room for."""
    return state._in_rows()._arrays["due"].shape[2]


def longest_queue(state: State) -> int:
    """The most entries that any replicate has in one queue."""
    return int(np.max(state._arrays.get("lengths", 0), initial=0))


def with_slots(state: State, slots: int) -> State:
    """The state on the host, with room for so many entries in each queue."""
    arrays = {name: np.asarray(leaf) for name, leaf in state._in_rows()._arrays.items()}
    for name in arrays.keys() & _BY_SLOT:
        kept = arrays[name][:, :, :slots]
        padding = [(0, 0)] * kept.ndim
        padding[2] = (0, slots - kept.shape[2])
        arrays[name] = np.pad(kept, padding)
    return State(arrays, state._names)


def with_rows(state: State, rows: int) -> State:
    """The state with its one replicate repeated, unless it has so many already."""
    xp = array_module(state)
    return jax.tree.map(lambda x: xp.broadcast_to(x, (rows, *x.shape[1:])), state._in_rows())


def as_flags(names: Sequence[str], chosen: Collection[str]) -> np.ndarray:
    """A bit for each name, set if it is chosen, in at least one byte."""
    return np.packbits([*(name in chosen for name in names), False])


def in_three_parts(time: Array) -> list[Array]:
    """Three single floats that add up to a double, so that it can be read in either precision."""
    parts: list[Array] = []
    for _ in range(3):
        parts.append(time.astype(np.float32))
        time = time - parts[-1]
    return parts


def run_times(state: State) -> tuple[Array, Array]:
    """When each replicate's first run began, and when its last one ended."""
    arrays = state._in_rows()._arrays
    return _sum_of_parts(arrays["t0"]), _sum_of_parts(arrays["time"])


def _sum_of_parts(words: Array) -> Array:
    parts = from_bits(words, jnp.result_type(float) if is_traced(words) else np.float64)
    return parts[:, 2] + parts[:, 1] + parts[:, 0]


def to_bits(values: Array) -> Array:
    """Floats as 32-bit words, on a new last axis of one or two."""
    if not is_traced(values):
        return np.ascontiguousarray(np.asarray(values)[..., None]).view(np.uint32)
    words = jax.lax.bitcast_convert_type(values, jnp.uint32)
    return words.reshape(*values.shape, values.dtype.itemsize // 4)


def from_bits(words: Array, dtype: DTypeLike) -> Array:
    """The floats whose words `to_bits` gave, converted to `dtype`."""
    double = words.shape[-1] == 2
    if not is_traced(words):
        floats = np.ascontiguousarray(words).view("f8" if double else "f4")
        return floats[..., 0].astype(dtype, copy=False)
    with jax.enable_x64(double or np.dtype(dtype) == np.float64):
        found = jax.lax.bitcast_convert_type(words, jnp.float64 if double else jnp.float32)
        return found.reshape(words.shape[:-1]).astype(dtype)
