"""Each subject's predictions and likelihood, for many draws of its random effects.

Draws times subjects are solved as one batch, in blocks of one size, so that all share one compiled
program. Coordinates, which `Population` defines, are arrays of `(draws, subjects, effects)`.
"""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.devices import cores, default_device, with_callers_settings
from jaxsim.dde.solving import system_for
from jaxsim.fitting import noise
from jaxsim.fitting.objective import Objective
from jaxsim.fitting.surface import ROUGH_RTOL, Effort
from jaxsim.model.errors import Message, SimulationError
from jaxsim.model.values import Array, resolve
from jaxsim.population.distribution import Values
from jaxsim.population.effects import Effect
from jaxsim.readers.tables.measurements import Observations
from jaxsim.results.sizes import padded
from jaxsim.subjects.cohort import Cohort

_SOLVES_ON_A_CPU, _SOLVES_ON_A_CARD = 256, 2**15  # in a block
_FEWEST_DRAWS, _MOST_DRAWS = 4, 512
_Found = TypeVar("_Found")


class Rows(NamedTuple):
    """For each draw: each measurement's prediction and `Residuals`, and each subject's deviance."""

    predicted: np.ndarray
    misfit: np.ndarray
    sd: np.ndarray
    deviance: np.ndarray


@jax.jit(static_argnums=1)
def _predict(
    objective: Objective, effort: Effort, least_rtol: Array, values: Values
) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(objective.with_effort(effort, least_rtol).predicted)(values)


@jax.jit(static_argnums=(0, 1))
def _score(
    subjects: int,
    with_rows: bool,
    objective: Objective,
    owner: Array,
    predicted: jax.Array,
    sizes: Values,
) -> Array | tuple[Array, ...]:
    design, data = objective.design, objective.measured

    def one(predicted: jax.Array, sizes: Values) -> tuple[noise.Residuals, jax.Array]:
        found, _ = noise.residuals(design.outputs, design.kinds, data, predicted, sizes)
        return found, noise.deviances(design.kinds, data, found)

    found, terms = jax.vmap(one)(predicted, sizes)
    totals = jax.ops.segment_sum(terms.T, owner, subjects).T
    totals = jnp.where(jnp.isnan(totals), jnp.inf, totals)
    return (predicted, *found, totals) if with_rows else totals


def own_values(cohort: Cohort, values: Mapping[str, np.ndarray], names: Sequence[str]) -> Values:
    """What these names are for each subject at its start, given `values` for each."""
    system, found = system_for(cohort.model), []
    for group in cohort.groups:
        given = group.fixed | {name: each[group.subject] for name, each in values.items()}
        own: dict[str, Any] = dict(resolve(system.declared, given, group.t0, len(group.t0)).by_name)
        if unset := set(names) & set(system.species) - system.starts - given.keys():
            first = jax.tree.map(lambda x: x[0] if x.ndim else x, own)
            history = system.history(jnp.asarray(group.t0[0]), first)
            own = own | {name: history.get(name, own[name]) for name in unset}
        found.append([np.broadcast_to(own[name], len(group.t0)) for name in names])
    order = np.lexsort((np.concatenate([x.since for x in cohort.groups]), cohort.subject))
    members = order[np.unique(cohort.subject[order], return_index=True)[1]]
    return dict(zip(names, np.concatenate(found, 1)[:, members], strict=True))


class Conditional:
    """The subjects of a table, to be solved for any coordinates.

    Attributes:
        owner: The subject of each measurement, as an index.
    """

    def __init__(self, objective: Objective, seen: Observations, effects: Sequence[Effect]) -> None:
        self.objective, self.seen, self.subjects = objective, seen, seen.records.subjects
        self.owner = seen.records.subject[seen.record]
        self.fixed = own_values(objective.cohort, {}, [each.name for each in effects])
        self._on_device, self._owner = jax.device_put((objective, self.owner))
        on_cpu = default_device().platform == "cpu"
        draws = -(-(_SOLVES_ON_A_CPU if on_cpu else _SOLVES_ON_A_CARD) // objective.members)
        self._block = int(np.clip(1 << (draws - 1).bit_length(), _FEWEST_DRAWS, _MOST_DRAWS))
        self._workers, self._effort = cores() if on_cpu else 1, Effort()
        self._compiled, self._lock = set[Effort](), threading.Lock()
        self._least_rtol, self._gives_up = 0.0, False

    def roughly(self, gives_up: bool = False) -> "Conditional":
        """With a loose tolerance. If it `gives_up`, a draw that needs more `Effort` just fails."""
        rough = copy.copy(self)
        rough._least_rtol, rough._gives_up = ROUGH_RTOL, gives_up
        return rough

    def deviances(self, values: Values, sizes: Sequence[Mapping[str, float]]) -> np.ndarray:
        """As `(sizes, draws, subjects)`, and infinite where a solve fails."""

        def score(predicted: jax.Array, draws: slice) -> np.ndarray:
            spread = [{name: np.full(self._block, x[name]) for name in x} for x in sizes]
            return np.stack([self._score(False, predicted, each) for each in spread], 1)

        return self._in_blocks(values, score).swapaxes(0, 1)

    def rows(self, values: Values, sizes: Mapping[str, float | np.ndarray]) -> Rows:
        """Each of the `sizes` is for all draws, or has a value for each."""
        count = len(next(iter(values.values())))
        each = {name: np.broadcast_to(size, count) for name, size in sizes.items()}

        def score(predicted: jax.Array, draws: slice) -> Rows:
            own = {name: self._filled(size[draws]) for name, size in each.items()}
            return Rows(*map(np.asarray, self._score(True, predicted, own)))

        return self._in_blocks(values, score)

    def _filled(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(padded(values, self._block))

    def _score(self, with_rows: bool, predicted: jax.Array, sizes: Values) -> np.ndarray:
        return _score(len(self.subjects), with_rows, self._on_device, self._owner, predicted, sizes)

    def _in_blocks(self, values: Values, score: Callable[[jax.Array, slice], _Found]) -> _Found:
        @with_callers_settings
        def work(start: int) -> _Found:
            draws = slice(start, start + self._block)
            own = {name: self._filled(each[draws]) for name, each in values.items()}
            return score(self._predicted(own), draws)

        count = len(next(iter(values.values())))
        with futures.ThreadPoolExecutor(self._workers, "jaxsim") as pool:
            parts = list(pool.map(work, range(0, count, self._block)))
        return jax.tree.map(lambda *each: np.concatenate(each)[:count], *parts)

    def _predicted(self, values: Values) -> jax.Array:
        least_rtol = np.array(self._least_rtol)
        while True:
            effort = self._effort
            if effort not in self._compiled:
                with self._lock:  # Or each thread would compile it.
                    _predict(self._on_device, effort, least_rtol, values)
                    self._compiled.add(effort)
            predicted, statuses = _predict(self._on_device, effort, least_rtol, values)
            if (needed := effort.needed_for(np.asarray(statuses))) == effort or self._gives_up:
                return predicted
            self._effort = Effort._make(map(max, needed, self._effort))

    def explain(self, subject: int, values: Values, draw: int, when: str) -> SimulationError:
        """Why a subject has no likelihood in a draw. It is solved outside tracing for a message."""
        own = {name: each[draw] for name, each in values.items()}
        listed = ", ".join(f"{name} = {each[subject]:.4g}" for name, each in own.items())
        opening = f"subject {self.subjects[subject]} cannot be solved {when}, such as {listed}"
        cohort = self.objective.cohort
        groups = [x.only_for(cohort.model, subject) for x in cohort.groups if subject in x.subject]
        alone = Cohort(tuple(groups), cohort.place, cohort.model)
        cause = Message(": an output is not finite")
        try:
            alone.solve(own, self.objective.design.solver)
        except SimulationError as error:
            cause = Message(",", alone.cause(error, self.subjects)[1])
        except ValueError as error:
            cause = Message(f": {error}")
        return SimulationError(opening, cause, replicate=subject)
