"""What `simulate` and `solve` return. All three are pytrees, and are read by name."""

import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxsim.model.dde import Layout
from jaxsim.model.errors import (
    Argument,
    ModelError,
    UnknownNameError,
    describe_unknown,
    require_one_name,
)
from jaxsim.model.lattice.definition import TOTALS
from jaxsim.model.values import Array, as_numbers
from jaxsim.results import agent_plots, grid_plots
from jaxsim.results.agents import agent_table
from jaxsim.results.atomic import check_destination, replacing
from jaxsim.results.base import Ensemble, Run, along_paths, constant_paths, static
from jaxsim.results.csv import write_csv
from jaxsim.results.host import require_one_run
from jaxsim.results.moments import Statistics
from jaxsim.results.names import CONCENTRATION, NEVER, STOPPED_AT, firing_names, pending_state
from jaxsim.results.netcdf import to_dataset, write_netcdf
from jaxsim.results.plots import plot_curves, plot_ensemble
from jaxsim.results.sizes import as_callers_floats, by_numpy, is_on_host
from jaxsim.results.state import State, numbered

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.figure import Figure

WRITERS = {".csv": write_csv, ".nc": write_netcdf}


def _part(columns: Layout, values: Array, name: str) -> jax.Array:
    """One quantity. On a card its place is not static, so that all of one shape share code."""
    span, shape = columns.span(name), dict(columns.shapes)[name]
    if not is_on_host(values):
        return _columns_from(values, np.int32(span.start), shape)
    found = by_numpy(lambda x: x[..., span].reshape(x.shape[:-1] + shape), values)
    return as_callers_floats(found)


@jax.jit(static_argnums=2)
def _columns_from(values: Array, start: Array, shape: tuple[int, ...]) -> jax.Array:
    found = jax.lax.dynamic_slice_in_dim(values, start, math.prod(shape), -1)
    return found.reshape(values.shape[:-1] + shape)


class _Savable(Run):
    def to_xarray(self) -> "xarray.Dataset":
        """All that was kept, as a labelled dataset, with the model, settings and versions."""
        return to_dataset(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.csv` table or a `.nc` NetCDF file. It appears whole or not at all."""
        require_one_run(self)
        write = WRITERS[check_destination(path, WRITERS)]
        with replacing(path) as draft:
            write(self, draft)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Ensemble, _Savable):
    """An ensemble of a network, read by name: `run["X"]` has the shape `(replicates, times)`.

    Attributes:
        times: The output times.
        status: A `Status` for each replicate; 0 is success.
        events: How many reactions, initiations and completions each replicate carried out.
        params: Each parameter's value at `t0`, with a leading axis if it differs by replicate.
        replicates: The replicates' numbers.
        key: The key of the run.
        t0: The start time.
        precision: "single" or "double".
        algorithm: "unrolled" or "table", which are exact, or "leap".
        tolerance: That of a run that leapt; otherwise None.

    Examples:
        >>> decay = js.Network({"X": 50}, [js.Reaction("X ->", rate=1)])
        >>> run = js.simulate(decay, [0, 99], replicates=3, key=jax.random.key(0))
        >>> run["X"].tolist()
        [[50, 0], [50, 0], [50, 0]]
        >>> run.mean("X").tolist(), run.events.tolist()
        ([50.0, 0.0], [50, 50, 50])
    """

    algorithm: str = static()
    tolerance: float | None = static()
    _stopped_at: Array | None = None
    _state: State | None = None

    @property
    def approximate(self) -> bool:
        """Whether the run was made by tau-leaping."""
        return self.tolerance is not None

    @property
    def stopped_at(self) -> jax.Array:
        """When an event with `stop=True` ended each replicate; infinite if none did."""
        if self._stopped_at is None:
            return jnp.where(self.status == 0, jnp.inf, jnp.nan)
        return jnp.asarray(self._stopped_at, float)

    @property
    def state(self) -> State:
        """The replicates at the last output time, for `simulate` to go on from."""
        if self._state is None:
            raise ModelError("the state was not kept; run with ", Argument("save_state", True))
        return numbered(self._state, self.replicates.start)

    @property
    def initial(self) -> Mapping[str, Array]:
        """Each species' count at `t0`, with a leading axis if it differs by replicate."""
        return self._initial

    @property
    def species(self) -> tuple[str, ...]:
        """The species that were kept."""
        return tuple(name for name in self._model.species if name in self._kept)

    @property
    def names(self) -> tuple[str, ...]:
        """All that can change and be read: species, rules, and parameters that events set."""
        return (*self.species, *filter(self._can_read, self._model.rules), *self._model.variables)

    def pending(self, name: str) -> jax.Array:
        """How many completions of a delayed reaction are still to come: `(replicates, times)`."""
        return self[self._model.pending[self._model.delayed_index(name)]]

    def concentration(self, name: str) -> jax.Array:
        """A species' amount divided by the size of its compartment."""
        require_one_name(name)
        if self._save == "moments":
            return self[CONCENTRATION + name]
        amount, volume = self[name], self[self._model.volume_of(name)]
        return jnp.where(self._valid(), amount.astype(float) / volume, jnp.nan)

    def plot(self, names: str | Sequence[str] | None = None) -> "Figure":
        """Draw the mean, the 5th to 95th percentile and a few paths, and return the figure.

        For moments, it draws the mean, a standard deviation either side, and the extremes.

        Args:
            names: The quantities to draw, a panel each; `pending.NAME` for a delayed reaction.
                By default all of them, up to twelve.
        """
        return plot_ensemble(self, names)

    def _can_read(self, rule: str) -> bool:
        """Whether the rule's values were kept, or else all that its formula reads."""
        formula = self._model.rules[rule]
        if rule in self._kept or formula is None:
            return rule in self._kept
        return all(name in self._kept or name in self.params for name in formula.names)

    def _derived(self, name: str) -> jax.Array:
        if (formula := self._model.rules.get(name)) is not None and self._can_read(name):
            values = along_paths(formula, self.__getitem__, self.times, jnp.result_type(float))
            return jnp.where(self._valid(), values, jnp.nan)
        if str(name).startswith(CONCENTRATION):
            return self.concentration(name.removeprefix(CONCENTRATION))
        raise self._missing(name)

    def _missing(self, name: str) -> ModelError:
        if name not in self._model.declared:
            return super()._missing(name)
        reads = "reads a species that " if name in self._model.rules else ""
        return UnknownNameError(f"{name!r} {reads}was not kept; add {name!r} to species=")

    def _statistics(self, name: str, ddof: int = 0) -> Statistics:
        require_one_name(name)
        if name in self._kept or not str(name).startswith(CONCENTRATION):
            return super()._statistics(name, ddof)
        inside = name.removeprefix(CONCENTRATION)
        amount = super()._statistics(inside, ddof)
        size = as_numbers(self.params[self._model.volume_of(inside)], "a volume")
        return Statistics(*(each / size[..., None] for each in amount))

    def _by_row(self) -> dict[str, Array]:
        stops = {} if self._stopped_at is None else {"stopped_at": self._stopped_at}
        return super()._by_row() | stops

    def _settings(self) -> dict[str, object]:
        leapt = {"approximate": 1, "tolerance": self.tolerance} if self.approximate else {}
        return super()._settings() | {"algorithm": self.algorithm, **leapt}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LatticeResult(Ensemble, _Savable):
    """An ensemble of lattices, read by name: `run["tumor"]` is `(replicates, times)` counts.

    It has the attributes of a `Result`, but for those of its algorithm, `state` and `stopped_at`.

    Examples:
        >>> death = lt.Phase([lt.Die("cell", prob=1)])
        >>> dying = lt.Model(lt.Grid((3,)), {"cell": [0]}, phases=[death])
        >>> run = js.simulate(dying, [0, 1], key=jax.random.key(0), save="grids")
        >>> run.grids[0].tolist(), run["deaths"].tolist()
        ([[1, 0, 0], [0, 0, 0]], [[0, 1]])
    """

    @property
    def kinds(self) -> tuple[str, ...]:
        """All the kinds of agent, in the order in which `grids` numbers them."""
        return self._model.species

    @property
    def names(self) -> tuple[str, ...]:
        """The kinds, state, fields and summaries that were kept, and the totals."""
        model = self._model
        every = (*self.kinds, *model.variables, *model.fields, *model.observed, *TOTALS)
        return tuple(name for name in every if name in self._kept)

    @property
    def grids(self) -> jax.Array:
        """`(replicates, times, *shape)`: 0 is empty or an obstacle, and kinds count from 1."""
        return grid_plots.grids_of(self)

    @property
    def agents(self) -> "pandas.DataFrame":
        """A row for each agent at each output of each replicate. It needs `save="agents"`.

        The columns are `replicate`, `time`, `id`, `parent`, `kind`, the site's coordinates `x`, `y`
        and `z` as far as the grid has them, and the attributes. It is made anew at each call.
        """
        return agent_table(self)

    def tracks(self, unwrap: bool = True) -> "pandas.DataFrame":
        """`agents`, with positions from which distances can be measured.

        On a hexagonal grid they are the `centers` of the sites.

        Args:
            unwrap: Whether they run on across periodic edges. Every crossing counts, however far
                apart the outputs are, and a daughter starts beside her parent.
        """
        return agent_table(self, unwrap, in_space=True)

    def firings(self, rule: str) -> jax.Array:
        """How often the rules with this name have been followed so far: `(replicates, times)`."""
        if rule not in (labels := self._model.lattice_rules):
            raise UnknownNameError(describe_unknown("rule", rule, labels))
        return self[firing_names(labels)[rule]]

    def plot(self, names: str | Sequence[str] | None = None) -> "Figure":
        """Draw the mean, the 5th to 95th percentile and a few paths, and return the figure.

        Args:
            names: The quantities to draw, a panel each. By default the kinds and the state.
        """
        return plot_ensemble(self, names)

    def plot_snapshots(
        self, times: ArrayLike | None = None, replicate: int | None = None, field: str | None = None
    ) -> "Figure":
        """Draw one replicate's grid; in three dimensions, the middle of the last axis.

        Args:
            times: Some of the output times. By default up to six, from the first to the last.
            replicate: Its number. By default the first.
            field: One to draw beside each grid.
        """
        return grid_plots.plot_snapshots(self, times, self._or_first(replicate), field)

    def plot_tracks(
        self,
        kind: str | None = None,
        *,
        ids: ArrayLike | None = None,
        unwrap: bool = False,
        replicate: int | None = None,
    ) -> "Figure":
        """Draw the paths of one replicate's agents in x and y, or on a line against time.

        Args:
            kind: By default all.
            ids: The agents to draw; by default all.
            unwrap: Whether paths run on across periodic edges.
        """
        return agent_plots.plot_tracks(self, kind, ids, unwrap, self._or_first(replicate))

    def plot_lineage(self, ids: ArrayLike | None = None, replicate: int | None = None) -> "Figure":
        """Draw a line for each agent's life, joined to its parent's when it is first seen.

        Args:
            ids: The agents whose descendants to draw; by default all.
        """
        return agent_plots.plot_lineage(self, ids, self._or_first(replicate))

    def plot_occupancy(self, kind: str | None = None, time: float | None = None) -> "Figure":
        """Draw the share of replicates that have an agent on each site.

        In three dimensions it is averaged along the last axis, obstacles aside.

        Args:
            kind: By default any.
            time: One of the output times. By default the last.
        """
        return grid_plots.plot_occupancy(self, kind, time)

    def animate(
        self, path: str | os.PathLike[str], replicate: int | None = None, field: str | None = None
    ) -> None:
        """Write a `.gif` of one replicate's snapshots. It appears whole or not at all."""
        grid_plots.animate(self, path, self._or_first(replicate), field)

    def _or_first(self, replicate: int | None) -> int:
        return self.replicates.start if replicate is None else replicate

    def _missing(self, name: str) -> ModelError:
        if name in self._model.fields:
            return UnknownNameError(f'the field {name!r} was not kept; simulate with save="grids"')
        if name in self.kinds:
            return UnknownNameError(f"{name!r} was not kept; add {name!r} to species=")
        return super()._missing(name)

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {"rules": json.dumps(self._model.lattice_rules)}


class DenseOutput(Protocol):
    """The solver's record of every step, which is a pytree."""

    def at(self, time: Array, dtype: DTypeLike) -> dict[str, jax.Array]: ...
    def table(self, member: int, names: Collection[str]) -> "pandas.DataFrame": ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Solution(_Savable):
    """A solution, read by name: `sol["x"]` has the shape `(times,)`, or `(members, times)`.

    Attributes:
        times: The output times.
        status: A `Status` for each member; 0 is success.
        steps: How many steps each member took.
        params: Each parameter's value at `t0`, with a leading axis if it differs by member.
        t0: The start time.

    Examples:
        >>> decay = js.Network({"X": 50}, [js.Reaction("X ->", rate=1)])
        >>> sol = js.solve(decay, [0, 1])
        >>> sol.names, round(float(sol["X"][1]), 3)
        (('X',), 18.394)
    """

    steps: jax.Array
    _values: Array  # (members, times, states and then derived outputs)
    _tolerances: Sequence[Array]  # rtol, atol and max_step
    _dense: DenseOutput | None
    _began: Array | None = None  # when each member's run-in did, if it has steady doses
    _columns: Layout = static()
    _internal: frozenset[str] = static()  # the columns that the solver has added
    _observed: tuple[str, ...] = static()  # the derived outputs
    _method: str = static()
    _is_batch: bool = static()

    @property
    def names(self) -> tuple[str, ...]:
        """Everything that can change: the states, and the derived outputs or rules."""
        return tuple(name for name in self._columns.names if name not in self._internal)

    @property
    def stopped_at(self) -> jax.Array:
        """When an event with `stop=True` ended each member; infinite if none did."""
        if STOPPED_AT not in self._internal:
            return jnp.where(self.status == 0, jnp.inf, jnp.nan).astype(self._values.dtype)
        time = _part(self._columns, self._values, STOPPED_AT)[..., -1]
        return jnp.where(time > NEVER / 2, jnp.inf, time)

    def __getitem__(self, name: str) -> jax.Array:
        """One quantity, as `(times,)` or `(members, times)`, and then any axes of its own."""
        require_one_name(name)
        if name in self.names:
            return _part(self._columns, self._values, name)
        if name not in self.params:
            raise UnknownNameError(describe_unknown("name", name, [*self.names, *self.params]))
        shared = name not in self._batched and self._is_batch
        return constant_paths(self.params[name], self._valid(), 2 if shared else 1)

    def pending(self, name: str) -> jax.Array:
        """The amount of a network's delayed reaction that is initiated and not yet complete."""
        return _part(self._columns, self._values, pending_state(self._model.delayed_index(name)))

    def concentration(self, name: str) -> jax.Array:
        """A species' amount divided by the size of its compartment."""
        return self[name] / self[self._model.volume_of(name)]

    def at(self, time: ArrayLike) -> dict[str, jax.Array]:
        """The state at a time or an array of times, as `past` reads it. It needs `dense=True`.

        Before `t0` that is the history, and from `t0` on the polynomial of the step that covers
        the time. At a jump it is the value after the jump. Past the last output it is NaN.
        """
        states = self._steps().at(as_numbers(time, "time"), self._values.dtype)
        return {name: values for name, values in states.items() if name in self.names}

    def trace(self, member: int = 0) -> "pandas.DataFrame":
        """A row for each step: its start, size and state, and what each lag read at its start.

        It needs `dense=True`.
        """
        return self._steps().table(member, self.names)

    def plot(self, names: str | Sequence[str] | None = None) -> "Figure":
        """Draw a curve for each member, or each element of an array, and return the figure.

        Args:
            names: The quantities to draw, a panel each; `pending.NAME` for a delayed reaction.
                By default all of them, up to twelve.
        """
        return plot_curves(self, names)

    def __repr__(self) -> str:
        members = f"{self.status.shape[-1]} members, " if self.status.ndim else ""
        return f"<Solution of {self._model.title!r}: {members}{self._values.shape[-2]} times>"

    def _steps(self) -> DenseOutput:
        if self._dense is None:
            raise ModelError("the steps were not kept; solve with dense=True")
        return self._dense

    @property
    def _has_rows(self) -> bool:
        return self._is_batch

    @property
    def _derived_outputs(self) -> Sequence[str]:
        return self._observed

    def _by_row(self) -> dict[str, Array]:
        if STOPPED_AT not in self._internal:
            return {"steps": self.steps}
        time = np.asarray(self._values)[..., -1, self._columns.span(STOPPED_AT).start]
        return {"steps": self.steps, "stopped_at": np.where(time > NEVER / 2, np.inf, time)}

    def _settings(self) -> dict[str, object]:
        tolerances = zip(("rtol", "atol", "max_step"), self._tolerances, strict=True)
        return {
            "method": self._method,
            **{name: as_numbers(value, name).tolist() for name, value in tolerances},
            "precision": "double" if self._values.dtype == np.float64 else "single",
        }

    def _host_paths(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        values, shapes, found = np.asarray(self._values), dict(self._columns.shapes), {}
        columns = {name: name for name in self.names}
        columns |= {name: pending_state(index) for index, name in enumerate(self._model.pending)}
        for name in names:
            if name in columns:
                part = values[..., self._columns.span(columns[name])]
                paths = part.reshape(values.shape[:-1] + shapes[columns[name]])
            else:
                paths = np.asarray(self[name])
            found[name] = paths if self._is_batch else paths[None]
        return found
