"""Solves every experiment of a problem, in as few batches as can be.

A leg is one solve: a period, or a search for a steady state. Experiments that begin alike share
their first legs. Legs of one kind that have equally many before them are one batch.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import api
from jaxsim.dde.rest.search import MAX_STEPS_TO_REST
from jaxsim.dde.solving import Options, solve_model
from jaxsim.model.errors import SimulationError
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array, array_module, compute, without_delays
from jaxsim.petab.tables import Changes, Measurement, Tables
from jaxsim.results.result import Solution
from jaxsim.results.steady_state import SteadyState

Read = Callable[[str], Array]  # the value of a name, as PEtab means it
TIME = "the time"  # No model's name has a space.


class Leg(NamedTuple):
    """One solve. It has an `end` if a later leg goes on from there."""

    before: "Leg | None"
    start: float
    changes: Changes
    to_rest: bool
    end: float | None = None

    @property
    def last_time(self) -> float:
        """The time that it must reach, whatever is measured."""
        return math.inf if self.to_rest else self.start if self.end is None else self.end

    @property
    def kind(self) -> tuple[int, bool, float]:
        """What the legs of a batch share: how many come before, and a steady state's start."""
        depth = 0 if self.before is None else self.before.kind[0] + 1
        return depth, self.to_rest, self.start * self.to_rest


def _leg_of(tables: Tables, each: Measurement) -> Leg:
    """The leg in which a measurement is made. One at the start of a period follows its changes."""
    periods, leg = tables.experiments[each.experiment], None
    for period, end in zip(periods, [*(x.start for x in periods[1:]), None], strict=True):
        if period.start == -math.inf:
            leg = Leg(None, 0, period.changes, True)
            continue
        leg = Leg(leg, period.start, period.changes, False, end)
        if end is not None and each.time < end:
            return leg
    assert leg is not None
    return leg._replace(to_rest=True) if each.time == math.inf else leg


class Experiments:
    """The legs of a problem, and where in them each measurement is made."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.model = tables, tables.model
        legs = [_leg_of(tables, each) for each in tables.measurements]
        times: dict[Leg, set[float]] = {}
        self._names: dict[Leg, str] = {}
        for leg, each in zip(legs, tables.measurements, strict=True):
            times.setdefault(leg, set()).add(each.time)
        for last, each in dict(zip(legs, tables.measurements, strict=True)).items():
            earlier: Leg | None = last
            while earlier is not None:
                times.setdefault(earlier, set()).add(earlier.last_time)
                self._names.setdefault(earlier, each.experiment)
                earlier = earlier.before
        kinds = sorted({leg.kind for leg in times})
        self.batches = [[leg for leg in times if leg.kind == kind] for kind in kinds]
        self._times: list[np.ndarray] = []
        places: dict[tuple[Leg, float], int] = {}
        self._ends: dict[Leg, int] = {}
        for batch in self.batches:
            first, width = sum(x.size for x in self._times), max(len(times[leg]) for leg in batch)
            own = [sorted(times[leg]) for leg in batch]
            self._times.append(np.array([x + x[-1:] * (width - len(x)) for x in own]))
            for row, (leg, listed) in enumerate(zip(batch, own, strict=True)):
                places |= {(leg, t): first + row * width + i for i, t in enumerate(listed)}
                self._ends[leg] = places[leg, listed[-1]]
        self.places = np.array(
            [places[x, y.time] for x, y in zip(legs, tables.measurements, strict=True)]
        )
        if kinds[-1][0]:
            self.model.remember_triggers()

    def solve(self, values: Mapping[str, Array], options: Options) -> tuple[Read, jax.Array]:
        """What gives any name at all `places`, end to end, and each leg's status."""
        done: list[_Batch] = []
        for legs, times in zip(self.batches, self._times, strict=True):
            ends = np.array([self._ends[leg.before] for leg in legs if leg.before])
            before = _joined(tuple(done), ends) if ends.size else None
            try:
                done.append(_Batch(self.tables, legs, times, values, before, options))
            except SimulationError as error:
                name = self._names[legs[error.replicate or 0]]
                raise SimulationError(f"in {name!r}, " if name else "", error) from None
        return _joined(tuple(done), slice(None)), jnp.concatenate([each.status for each in done])


def _joined(batches: Sequence["_Batch"], places: np.ndarray | slice) -> Read:
    @functools.cache
    def read(name: str) -> Array:
        parts = [each.read(name) for each in batches]
        return array_module(parts).concatenate([each.ravel() for each in parts])[places]

    return read


class _Batch:
    """Legs that are solved together. `before` reads the state at the end of the leg before each."""

    def __init__(
        self,
        tables: Tables,
        legs: Sequence[Leg],
        times: np.ndarray,
        values: Mapping[str, Array],
        before: Read | None,
        options: Options,
    ) -> None:
        self.model, self.legs, self.times = tables.model, legs, times
        self.starts = np.array([leg.start for leg in legs], float)
        self.definition = definition = self.model.network._definition
        self.given, self.before = dict(values), before
        self.changes: dict[str, list[tuple[np.ndarray, Array]]] = {}
        self.amounts: dict[str, Array] = {}
        if before is not None:
            self.given |= {name: before(name) for name in self._carried(tables)}
            for name, trigger in self.model.triggers.items():
                self.given[name] = compute(trigger, self._in_amounts(before, trigger), before(TIME))
        self.changes, self.amounts = self._changes(), {}
        names = [x for x in definition.start if x in self.given or x in self.changes]
        params = {name: self._amount(name) for name in names}
        initial = {name: params.pop(name) for name in definition.species if name in params}
        self.found: Solution | SteadyState
        if legs[0].to_rest:
            self.found = self._at_rest(params, initial, options)
        else:
            own = replace(options, params=params, initial=initial, t0=self.starts, own_times=True)
            self.found = solve_model(self.model.network, times, own)
        self.status = jnp.broadcast_to(self.found.status, len(legs))

    def _at_rest(
        self, params: dict[str, Array], initial: dict[str, Array], how: Options
    ) -> SteadyState:
        return api.steady_state(
            self.model.network,
            params=params,
            initial=initial,
            t0=self.starts[0],
            rtol=how.rtol,
            gradient=how.gradient,
            throw=how.throw,
            max_steps=min(how.max_steps, MAX_STEPS_TO_REST),
        )

    def _carried(self, tables: Tables) -> list[str]:
        """In version 1 only the state outlasts a pre-equilibration. Later all that is set does."""
        definition = self.definition
        names = [*definition.species, *definition.variables]
        if tables.version > 1:
            formulas = [
                x for x in definition.parameters if isinstance(definition.start[x], Expression)
            ]
            names += [*formulas, *tables.targets]
        return [name for name in names if name not in self.model.triggers]

    def _in_amounts(self, read: Read, formula: Expression) -> dict[str, Array]:
        volumes = self.model.volumes
        return {x: read(x) * read(volumes[x]) if x in volumes else read(x) for x in formula.names}

    def _changes(self) -> dict[str, list[tuple[np.ndarray, Array]]]:
        """For each target, which legs have each new value. All read the state before any change."""
        masks: dict[tuple[str, Expression], np.ndarray] = {}
        for row, leg in enumerate(self.legs):
            for change in leg.changes:
                masks.setdefault(change, np.zeros(len(self.legs), bool))[row] = True
        found: dict[str, list[tuple[np.ndarray, Array]]] = {}
        for (target, formula), mask in masks.items():
            read = {x: self._earlier(x) for x in formula.names}
            found.setdefault(target, []).append((mask, compute(formula, read, self.starts)))
        return found

    def _earlier(self, name: str) -> Array:
        if name in self.given:
            return self.given[name]
        return self.before(name) if self.before else self._symbol(self._amount, name)

    def _symbol(self, amount: Read, name: str) -> Array:
        volume = self.model.volumes.get(name)
        return amount(name) / amount(volume) if volume else amount(name)

    def _amount(self, name: str) -> Array:
        """What the network holds for a name at the start, after the changes."""
        if name not in self.amounts:
            volume, changes = self.model.volumes.get(name), self.changes.get(name, [])
            size = self._amount(volume) if volume and (changes or name in self.given) else 1
            value: Array = np.asarray(np.nan)
            if name in self.given:
                value = self.given[name] * size
            elif not np.any([mask for mask, _ in changes], 0).all():
                value = self._declared(name)
            for mask, new in changes:
                value = array_module(value, new, size).where(mask, new * size, value)
            self.amounts[name] = value
        return self.amounts[name]

    def _declared(self, name: str) -> Array:
        declared = self.definition.start.get(name, np.asarray(np.nan))
        if not isinstance(declared, Expression):
            return declared
        formula = without_delays(declared, {})
        return compute(formula, {x: self._amount(x) for x in formula.names}, self.starts)

    def read(self, name: str) -> Array:
        """With the shape of the `times`."""

        def amount(name: str) -> Array:
            if name not in self.found.names:
                value = self._amount(name)
                value = array_module(value).reshape(value, (-1, 1))
            else:
                value = self.found[name].reshape(-1, self.times.shape[1])
            return array_module(value).broadcast_to(value, self.times.shape)

        return self.times if name == TIME else self._symbol(amount, name)
