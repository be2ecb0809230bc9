"""Members of like size, as one batch of solves.

A batch has as many times and doses for each member as its largest has. So where a few members are
far larger than the rest they are a batch of their own, and memory follows the rows of the table.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from jaxsim.dde.solving import Options, solve_model, system_for
from jaxsim.dosing.table import ABSENT, DoseTable
from jaxsim.ensemble.progress import Progress
from jaxsim.model.dde import DDE
from jaxsim.model.network import Network
from jaxsim.model.values import Array, array_module, shape_of
from jaxsim.results.result import Solution
from jaxsim.results.sizes import generously, padded
from jaxsim.subjects.options import SolverOptions
from jaxsim.subjects.superposition import keeping_initial_values

# Each group is compiled apart, so only padding that is large, and most of the batch, is worth it.
_HARMLESS_SIZE, _MOST_PADDING = 2**20, 8
_SIZE_OF_A_DOSE = 4  # in the memory of an output time
_FEWEST_TIMES, _FEWEST_DOSES, _FEWEST_MEMBERS = 16, 16, 16
_FEW_MEMBERS, _TIMES_OF_A_FEW = 1024, 64  # for a group that is solved only once


def of_like_size(times: np.ndarray, doses: np.ndarray) -> list[np.ndarray]:
    """A mask for each group, given how many times and doses each member has. Most have one."""
    size, left, groups = times + _SIZE_OF_A_DOSE * doses, np.ones(len(times), bool), []
    while left.any():
        largest = size[left].max()
        wasteful = largest * left.sum() > max(_HARMLESS_SIZE, _MOST_PADDING * size[left].sum())
        groups.append(left & (_MOST_PADDING * size > largest) if wasteful else left)
        left = left & ~groups[-1]
    return groups


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Group:
    """Arrays have a row for each member. Short rows of times repeat their last.

    Attributes:
        since: When each member's own records begin.
        subject: Each member's, as an index.
        fixed: Parameters and initial values, for all or for each member.
        adds: Which members add a steady state to their initial values, if any does.
        real: Which members are not padding.
    """

    times: np.ndarray
    t0: np.ndarray
    since: np.ndarray
    subject: np.ndarray
    doses: DoseTable | None
    fixed: dict[str, Array]
    adds: np.ndarray | None
    real: np.ndarray

    def solve(
        self,
        model: Network | DDE,
        values: Mapping[str, Array],
        solver: SolverOptions,
        throw: bool,
        progress: Progress | None,
    ) -> Solution:
        """Solve every member. Each of `values` is for all, or has an axis of subjects."""
        system, given = system_for(model), dict(self.fixed)
        for name, value in values.items():
            own = _has_rows(model, name, value)
            given[name] = (
                array_module(value, self.subject).asarray(value)[self.subject] if own else value
            )
        initial = {name: given.pop(name) for name in system.species if name in given}
        options = Options(
            params=given,
            initial=initial,
            t0=self.t0,
            doses=self.doses,
            own_times=True,
            method=solver.method,
            gradient=solver.gradient,
            rtol=solver.rtol,
            atol=dict(solver.atol) if isinstance(solver.atol, tuple) else solver.atol,
            max_step=solver.max_step,
            max_steps=solver.max_steps,
            capacity=solver.capacity,
            throw=throw,
            progress=progress,
        )
        if self.adds is not None:
            table = keeping_initial_values(model, options, self.adds)
            options = dataclasses.replace(options, doses=table)
        return solve_model(model, self.times, options)

    def densely(self, points: int) -> "Group":
        """With evenly spaced times, for drawing curves."""
        times = np.linspace(self.since, self.times[:, -1], points, axis=1)
        if self.doses is None:
            return dataclasses.replace(self, times=times)
        columns = self.doses.columns | {"outputs_before": 0 * self.doses.columns["outputs_before"]}
        doses = dataclasses.replace(self.doses, columns=columns)
        return dataclasses.replace(self, times=times, doses=doses)

    def only_for(self, model: Network | DDE, subject: int) -> "Group":
        """With only the members of one subject."""
        own = self.subject == subject
        doses = self.doses and dataclasses.replace(
            self.doses,
            columns={title: x[own] if x.ndim > 1 else x for title, x in self.doses.columns.items()},
        )
        return Group(
            self.times[own],
            self.t0[own],
            self.since[own],
            self.subject[own],
            doses,
            {name: x[own] if _has_rows(model, name, x) else x for name, x in self.fixed.items()},
            None if self.adds is None else self.adds[own],
            self.real[own],
        )

    def with_spare_times(self) -> "Group":
        """With the number of times rounded up. That is all that a solve outside `jit` needs."""
        members, count = self.times.shape
        width = generously(count, _TIMES_OF_A_FEW if members <= _FEW_MEMBERS else _FEWEST_TIMES)
        return dataclasses.replace(self, times=np.asarray(padded(self.times, width, 1)))

    def with_every_size_rounded(self, model: Network | DDE) -> "Group":
        """With spare times, doses and members. Those members end where they start, undosed."""
        members = len(self.t0)
        members = generously(members, _FEWEST_MEMBERS) if members > 1 else 1

        def more(values: Array, blank: float | None = None) -> np.ndarray:
            return np.asarray(padded(values, members, 0, blank))

        times = padded(self.times, generously(self.times.shape[1], _FEWEST_TIMES), 1)
        t0, real = more(self.t0), more(self.real, False)
        return Group(
            np.where(real[:, None], more(times), t0[:, None]),
            t0,
            more(self.since),
            more(self.subject),
            self.doses and _with_spare_doses(self.doses, members),
            {name: more(x) if _has_rows(model, name, x) else x for name, x in self.fixed.items()},
            None if self.adds is None else more(self.adds, False),
            real,
        )


def _has_rows(model: Network | DDE, name: str, value: Array) -> bool:
    return np.ndim(value) > len(shape_of(system_for(model).declared[name]))


def _with_spare_doses(table: DoseTable, members: int) -> DoseTable:
    """One short of a round number, since `in_order` ends the list with a row that never comes."""
    listed = table.length - table.repeating
    length = table.repeating + (listed and generously(listed + 1, _FEWEST_DOSES) - 1)

    def spare(values: Array, blank: float) -> Array:
        values = padded(values, length, -1, blank)
        return padded(values, members, 0, blank) if values.ndim > 1 else values

    columns = {title: spare(x, ABSENT.get(title, 0)) for title, x in table.columns.items()}
    return dataclasses.replace(table, columns=columns)
