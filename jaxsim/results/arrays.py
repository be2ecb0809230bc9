"""What a stochastic run of a network keeps, and how that is read by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.devices import arithmetic
from jaxsim.dde import dense
from jaxsim.dde.past import Store
from jaxsim.dde.problem import Inputs, Task
from jaxsim.model.dde import DDE, Layout
from jaxsim.model.definition import Definition, find_channel
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.model.evaluation import JUMPS, evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.lattice.definition import TALLIES
from jaxsim.model.lattice.model import Model
from jaxsim.model.network import Network
from jaxsim.model.values import as_numbers
from jaxsim.results.base import Outputs, constant_paths, recorded_outputs, static
from jaxsim.results.names import CONCENTRATION, PENDING, dotted_names, firing_names, pending_state
from jaxsim.results.sums import Statistics

if TYPE_CHECKING:
    import pandas

# The state and the fields are arrays under their own names, which have no dot.
GRIDS = "lattice.grids"

_part = jax.jit(Layout.part, static_argnums=(0, 2))


def pending_names(definition: Definition) -> list[str]:
    return dotted_names(PENDING, [channel.label for channel in definition.delayed])


def has_jumps(formula: Expression) -> bool:
    """Whether it is evaluated in double precision, since a rounding could change it by a step."""
    return not formula.operators.isdisjoint(JUMPS)


def _evaluated(formula: Expression, read: Callable[[str], Any], times: Any, dtype: Any) -> Any:
    if dtype != jnp.float64 and has_jumps(formula):
        with arithmetic("float64"):
            return _evaluated(formula, read, times, jnp.float64).astype(dtype)
    time = jnp.asarray(times, dtype)[..., None, :]
    return evaluate(formula, {name: read(name) for name in formula.names}, time, jnp, dtype)


def _volume(definition: Definition, name: str) -> str:
    if name not in definition.compartments:
        raise ModelError(f"{name!r} is in no compartment, so it has no concentration")
    return definition.compartments[name]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trajectories(Outputs):
    """The outputs of a network.

    Attributes:
        initial: Each species' count at `t0`, with a leading axis if it differs by replicate.
        algorithm: "unrolled" or "table".
    """

    initial: Mapping[str, Any]
    _pending: Mapping[str, Any]  # completion times at `t0`, as they were given
    _doses: tuple[Mapping[str, Mapping[str, Any]], ...]  # each as {species: its numbers}
    algorithm: str = static()
    _definition: Definition = static()

    @property
    def species(self) -> tuple[str, ...]:
        """Those that were kept."""
        return tuple(name for name in self._definition.species if name in self._kept)

    @property
    def names(self) -> tuple[str, ...]:
        """All that can change and be read: species, rules, and parameters that events set."""
        rules = filter(self._can_read, self._definition.rules)
        return (*self.species, *rules, *self._definition.variables)

    @property
    def _model_name(self) -> str:
        return self._definition.name

    def _can_read(self, rule: str) -> bool:
        reads = self._definition.rules[rule].names
        return rule in self._kept or all(r in self._kept or r in self.params for r in reads)

    def _derived(self, name: str) -> jax.Array:
        if name in self._definition.rules and self._can_read(name):
            rule = self._definition.rules[name]
            values = _evaluated(rule, self.__getitem__, self.times, jnp.result_type(float))
            return jnp.where(self._valid(), values, jnp.nan)
        if str(name).startswith(CONCENTRATION):
            return self.concentration(name.removeprefix(CONCENTRATION))
        raise self._missing(name)

    def _missing(self, name: str) -> ModelError:
        if name not in self._definition.start:
            return super()._missing(name)
        reads = "reads a species that " * (name in self._definition.rules)
        return UnknownNameError(f"{name!r} {reads}was not kept; add {name!r} to species=")

    def _statistics(self, name: str, ddof: int = 0) -> Statistics:
        if name in self._kept or not str(name).startswith(CONCENTRATION):
            return super()._statistics(name, ddof)
        inside = name.removeprefix(CONCENTRATION)
        amount = super()._statistics(inside, ddof)
        size = as_numbers(self.params[_volume(self._definition, inside)], "a volume")
        return Statistics(*(each / size[..., None] for each in amount))

    def pending(self, name: str) -> jax.Array:
        """How many completions of a delayed reaction are still to come: `(replicates, times)`."""
        index = find_channel(self._definition.delayed, name, "delayed reaction")
        return self[pending_names(self._definition)[index]]

    def concentration(self, name: str) -> jax.Array:
        """A species' amount divided by the size of its compartment."""
        if self._save == "moments":
            return self[CONCENTRATION + name]
        amount, volume = self[name], self[_volume(self._definition, name)]
        return jnp.where(self._valid(), amount.astype(float) / volume, jnp.nan)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Census(Outputs):
    """The outputs of a lattice model."""

    _initial: Mapping[str, Any]
    _rules: tuple[str, ...] = static()  # the label of each
    _model: Model = static()

    @property
    def kinds(self) -> tuple[str, ...]:
        """All of them, in the order in which `grids` numbers them."""
        return tuple(self._model.initial)

    @property
    def names(self) -> tuple[str, ...]:
        """The kinds, state and fields that were kept, and the totals of births and so on."""
        every = (*self.kinds, *self._model.state, *self._model.fields, *TALLIES)
        return tuple(name for name in every if name in self._kept)

    @property
    def _model_name(self) -> str:
        return self._model.name

    def _derived(self, name: str) -> jax.Array:
        raise self._missing(name)

    def _missing(self, name: str) -> ModelError:
        if name in self._model.fields:
            return UnknownNameError(f'the field {name!r} was not kept; simulate with save="grids"')
        if name in self.kinds:
            return UnknownNameError(f"{name!r} was not kept; add {name!r} to species=")
        return super()._missing(name)

    @property
    def grids(self) -> jax.Array:
        """`(replicates, times, *shape)`: 0 is empty or an obstacle, and kinds count from 1."""
        if GRIDS not in self._kept:
            raise ModelError('the grids were not kept; simulate with save="grids"')
        return self[GRIDS]

    def firings(self, rule: str) -> jax.Array:
        """How often the rules with this name have been followed so far: `(replicates, times)`."""
        if rule not in self._rules:
            raise UnknownNameError(describe_unknown("rule", rule, self._rules))
        return self[firing_names(self._rules)[rule]]


@dataclass(frozen=True, eq=False, repr=False)
class Curves:
    """The solution of each member.

    Attributes:
        times: The output times.
        status: A `Status` for each member; 0 is success.
        steps: How many steps each member took.
        t0: The start time.
        params: Each parameter's value at `t0`, with a leading axis if it differs by member.
    """

    times: Any
    status: jax.Array
    steps: jax.Array
    t0: Any
    params: Mapping[str, Any]
    _initial: Mapping[str, Any]  # at `t0`; of a DDE, those states that leave their history there
    _doses: tuple[Mapping[str, Mapping[str, Any]], ...]  # each as {species: its numbers}
    _values: jax.Array  # (members, times, states and then derived outputs)
    _recorded: jax.Array
    _reached: jax.Array
    _store: Store | None
    _inputs: Inputs
    _task: Task = static()
    _rows: tuple[bool, ...] = static()
    _batched: frozenset[str] = static()
    _model: Network | DDE = static()

    @property
    def _columns(self) -> Layout:
        return Layout(self._task.problem.states.shapes + self._task.problem.observed.shapes)

    @property
    def names(self) -> tuple[str, ...]:
        """Everything that can change: the states, and the derived outputs or rules."""
        if isinstance(self._model, DDE):
            return self._columns.names
        return tuple(name for name in self._columns.names if name in self._model._definition.start)

    def __contains__(self, name: str) -> bool:
        return name in self.names or name in self.params

    def __getitem__(self, name: str) -> jax.Array:
        """One quantity, as `(times,)` or `(members, times)`, and then any axes of its own."""
        if name in self.names:
            return _part(self._columns, self._values, name)
        if name not in self.params:
            raise UnknownNameError(describe_unknown("name", name, [*self.names, *self.params]))
        shared = name not in self._batched and any(self._rows)
        return constant_paths(self.params[name], self._valid(), 2 if shared else 1)

    def _valid(self) -> jax.Array:
        return recorded_outputs(self._recorded, self._values.shape[-2])

    def pending(self, name: str) -> jax.Array:
        """The amount of a network's delayed reaction that is initiated and not yet complete."""
        delayed = self._model._definition.delayed if isinstance(self._model, Network) else ()
        index = find_channel(delayed, name, "delayed reaction")
        return _part(self._columns, self._values, pending_state(index))

    def concentration(self, name: str) -> jax.Array:
        """A species' amount divided by the size of its compartment."""
        amount, compartments = self[name], getattr(self._model, "compartments", {})
        if name not in compartments:
            raise ModelError(f"{name!r} is in no compartment, so it has no concentration")
        return amount / self[compartments[name]]

    def at(self, time: Any) -> dict[str, jax.Array]:
        """The state at a time or an array of times, as `past` reads it. It needs `dense=True`.

        Before `t0` that is the history, and from `t0` on the polynomial of the step that covers
        the time. At a jump it is the value after the jump. Past the last output it is NaN.
        """
        store, time = self._stored(), as_numbers(time, "time")
        with jax.enable_x64(self._task.problem.dtype == np.float64):
            flat = dense.states_at(self._task, self._rows, self._inputs, store, self._reached, time)
            flat = flat.astype(self._values.dtype)
        states = self._task.problem.states
        return {name: states.part(flat, name) for name in states.names if name in self.names}

    def trace(self, member: int = 0) -> "pandas.DataFrame":
        """A row for each step: its start, size and state, and what each lag read at its start.

        It needs `dense=True`.
        """
        return dense.steps_table(
            self._task, self._rows, self._inputs, self._stored(), member, self.names
        )

    def _stored(self) -> Store:
        if self._store is None:
            raise ModelError("the steps were not kept; solve with dense=True")
        return self._store

    def __repr__(self) -> str:
        members = f"{self.status.shape[-1]} members, " if self.status.ndim else ""
        times = self._values.shape[-2]
        return f"<{type(self).__name__} of {self._model.name!r}: {members}{times} times>"
