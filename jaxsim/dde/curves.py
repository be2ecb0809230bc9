"""The arrays that a solve returns, read by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsim.dde import dense
from jaxsim.dde.mean_field import pending_state
from jaxsim.dde.problem import Inputs, Layout, Task
from jaxsim.dde.store import Store
from jaxsim.ensemble.outputs import constant_paths, recorded_outputs, static
from jaxsim.model.dde import DDE
from jaxsim.model.definition import find_channel
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.model.network import Network
from jaxsim.model.values import as_numbers

if TYPE_CHECKING:
    import pandas

_part = jax.jit(Layout.part, static_argnums=(0, 2))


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
