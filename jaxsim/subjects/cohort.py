"""A table's subjects as the members of a batch of solves.

A reset, or a steady-state dose, starts the model again, so what follows it is an occasion, and each
occasion is a member of the batch. A steady state that is added to what is there (SS = 2) starts a
member too, which has the doses since the last reset as well.

Members of very unlike sizes are solved in several `groups`, which a caller need not know of.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsim.backend.devices import require_memory
from jaxsim.dde.equations.covariates import dependents
from jaxsim.dde.solving import system_for
from jaxsim.dosing.lists import read_doses, table_of
from jaxsim.dosing.records import Changes, Pairs, counting, rows_of_records
from jaxsim.dosing.routes import read_forms
from jaxsim.dosing.table import DoseTable
from jaxsim.ensemble.progress import Progress, part_of
from jaxsim.model import expression as ex
from jaxsim.model.dde import DDE
from jaxsim.model.doses import Doses, count_lists, every_dose
from jaxsim.model.errors import (
    Argument,
    MemberNumber,
    Message,
    ModelError,
    SimulationError,
    ThrowAdvice,
    describe_unknown,
    require_known,
)
from jaxsim.model.network import Network
from jaxsim.model.values import Array, array_module, as_numbers, read_overrides, shape_of
from jaxsim.readers.tables import cells
from jaxsim.readers.tables.nonmem import Records
from jaxsim.results.base import static
from jaxsim.results.result import Solution
from jaxsim.results.sizes import padded
from jaxsim.subjects.covariates import covariate_changes, refuse_changes_before_a_sum
from jaxsim.subjects.groups import Group, of_like_size
from jaxsim.subjects.options import SolverOptions, TableOptions
from jaxsim.subjects.outputs import Output, read_at

Key = TypeVar("Key")
Value = TypeVar("Value")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cohort:
    """The members of a table, numbered through one group after another.

    Attributes:
        place: Of each row that is to be predicted, among the members' times laid end to end.
    """

    groups: tuple[Group, ...]
    place: np.ndarray
    model: Network | DDE = static()

    @property
    def subject(self) -> np.ndarray:
        """Each member's, as an index."""
        return np.concatenate([group.subject for group in self.groups])

    @property
    def fixed(self) -> frozenset[str]:
        """The parameters and initial values that the table or the caller has set."""
        return frozenset(self.groups[0].fixed)

    @property
    def times(self) -> np.ndarray:
        """A row for each member, all as long as the longest. It is for use after `densely`."""
        width = max(group.times.shape[1] for group in self.groups)
        return np.concatenate([padded(group.times, width, 1) for group in self.groups])

    def predict(
        self,
        outputs: Sequence[Output],
        values: Mapping[str, Array],
        solver: SolverOptions,
        throw: bool = True,
        progress: Progress | None = None,
    ) -> tuple[Array, Array]:
        """The outputs as `(places, outputs)`, and each member's status.

        Each of `values` is for all, or has an axis of subjects. For several samples of those use
        `jax.vmap`, which solves subjects times samples as one batch.
        """
        solutions = self.solve(values, solver, throw, progress)
        xp = array_module(solutions, self.groups)
        pairs = zip(self.groups, solutions, strict=True)
        status = [group.real * xp.asarray(solution.status) for group, solution in pairs]
        return read_at(solutions, outputs, self.place), xp.concatenate(status)

    def solve(
        self,
        values: Mapping[str, Array],
        solver: SolverOptions,
        throw: bool = True,
        progress: Progress | None = None,
    ) -> list[Solution]:
        """A solution for each group."""
        solutions: list[Solution] = []
        first, members = 0, sum(len(group.t0) for group in self.groups)
        for group in self.groups:
            report = part_of(progress, first, len(group.t0), members)
            try:
                solutions.append(group.solve(self.model, values, solver, throw, report))
            except SimulationError as error:
                error.replicate = first + (error.replicate or 0)
                raise
            first += len(group.t0)
        return solutions

    def at(self, places: np.ndarray) -> "Cohort":
        """With only these of its places, in this order."""
        return dataclasses.replace(self, place=self.place[places])

    def densely(self, points: int) -> "Cohort":
        """With evenly spaced times, each of which is a place, for drawing curves."""
        groups = tuple(group.densely(points) for group in self.groups)
        return Cohort(groups, np.arange(len(self.subject) * points, dtype=np.int32), self.model)

    def padded(self, pad: Callable[[Group], Group]) -> "Cohort":
        """With each group given spare times or members by `pad`. It predicts the same."""
        groups, moved, start = tuple(map(pad, self.groups)), [], 0
        for old, new in zip(self.groups, groups, strict=True):
            places = np.arange(start, start + new.times.size, dtype=np.int32)
            moved.append(places.reshape(new.times.shape)[: len(old.t0), : old.times.shape[1]])
            start += new.times.size
        return Cohort(groups, np.concatenate(moved, None)[self.place], self.model)

    def cause(self, error: SimulationError, subjects: Sequence[str]) -> tuple[str, Message]:
        """The subject whose solve failed, and the message for a caller that has no members."""
        return subjects[self.subject[error.replicate or 0]], error.message.without(
            MemberNumber, ThrowAdvice
        )


def _by_subject(given: Mapping[Key, Value], subjects: Sequence[str], what: str) -> list[Value]:
    by_text = {cells.label(key): value for key, value in given.items()}
    for subject in subjects:
        if subject not in by_text:
            if strays := by_text.keys() - set(subjects):
                raise ModelError(f"{what}: {describe_unknown('subject', min(strays), subjects)}")
            raise ModelError(f"{what} has nothing for subject {subject!r}")
    return [by_text[subject] for subject in subjects]


def read_value(name: str, given: Any, shape: tuple[int, ...], subjects: Sequence[str]) -> Array:
    """A value for all, or with an axis of subjects. A mapping or a Series is read by subject."""
    if hasattr(given, "keys"):
        given = _by_subject(given, subjects, repr(name))
    value = as_numbers(given, repr(name))
    if value.shape not in (shape, (len(subjects), *shape)):
        raise ModelError(
            f"{name!r} has the shape {value.shape}; it must have {shape}, or "
            f"{(len(subjects), *shape)} for a value for each subject; for a batch, use jax.vmap"
        )
    return value


def assemble(model: Network | DDE, records: Records, options: TableOptions) -> Cohort:
    """The cohort of a table, with a place for each record. Those of unwanted ones mean nothing."""
    params, initial, t0 = options.params, options.initial, options.t0
    system, time, steady = system_for(model), records.time, records.doses["ss"]
    blank = [given and dict.fromkeys(given, 0) for given in (params, initial)]
    read_overrides(blank[0], blank[1], system.parameters, system.species, system.rules)
    settings = {**(params or {}), **(initial or {})}
    _check_covariates(records, model, settings)

    begins = np.append(True, np.diff(records.subject) != 0)
    restarts = records.resets | (steady == 1)
    held, held_from = covariate_changes(records, system, begins | restarts, settings)
    refuse_changes_before_a_sum(records, system, begins | restarts, settings)
    opens = begins | restarts | (steady == 2)
    occasion, member = np.cumsum(begins | restarts) - 1, np.cumsum(opens) - 1
    first = np.flatnonzero(begins | restarts)[occasion[opens]]  # the record that each starts from
    start = time[first] if t0 is None else np.where(restarts[first], time[first], t0)
    early = (records.wanted | records.dosed) & (time < start[member])
    if early.any():
        index = early.argmax()
        raise ModelError(
            f"row {records.sheet.row_numbers[records.row[index]]} is at time {time[index]:g}, ",
            "before ",
            Argument("t0"),
            f" = {t0:g}, in column {records.roles['time']!r}; pass an earlier ",
            Argument("t0="),
        )
    # Only those with something to predict are solved.
    kept = np.unique(member[records.wanted])
    number = np.full(len(first), -1)
    number[kept] = np.arange(len(kept))

    wanted = np.flatnonzero(records.wanted)
    owner = number[member[wanted]]
    subject = records.subject[first[kept]]
    own: dict[str, Array] = {name: values[first[kept]] for name, values in held.items()}
    shared = {}
    for name, given in settings.items():
        shape = shape_of(system.declared[name])
        value = read_value(name, given, shape, records.subjects)
        if value.shape == shape:
            shared[name] = value
        else:
            own[name] = value[subject]
    changes = records.changes & ~restarts
    varying = {name: x for name, x in held.items() if (changes[1:] & (np.diff(x) != 0)).any()}
    derived = dependents(system, varying, own | shared)
    for name, rule in model._definition.rules.items() if isinstance(model, Network) else ():
        if rule.names <= {*system.constants, *varying}:
            derived[name] = ex.substitute(rule, derived)
    forms = read_forms(records, options.dosed, system.species, system.constants, varying, derived)

    # A record acts on its own member, and on the later ones of its occasion.
    acting = np.flatnonzero(records.dosed | changes)
    reach = np.searchsorted(occasion[opens], occasion[acting], "right") - member[acting]
    target = number[np.repeat(member[acting], reach) + counting(reach)]
    pairs = Pairs(np.repeat(acting, reach)[target >= 0], target[target >= 0])
    rows = rows_of_records(
        records, pairs, Pairs(wanted, owner), *forms, Changes(varying, held_from, changes)
    )
    further = _further_doses(options.doses, records, restarts & ~begins)
    lengths = (
        np.array([len(_as_list(each)) for each in further])[subject] if count_lists(further) else 0
    )
    since = np.where(steady[opens] == 2, time[opens], start)[kept]
    adds = ((steady[opens] == 2) & (steady[first] != 1))[kept]

    counts = np.bincount(owner)
    offsets, groups, before = np.cumsum(counts) - counts, [], 0
    beginnings = np.zeros(len(kept), np.int32)  # of each member's times, once they are padded
    for chosen in of_like_size(counts, rows.counts(len(kept)) + lengths):
        size, width = int(chosen.sum()), int(counts[chosen].max())
        require_memory(32 * size * width, "solve fewer subjects at a time")
        looks = offsets[chosen, None] + np.minimum(np.arange(width)[None], counts[chosen, None] - 1)
        beginnings[chosen], before = before + width * np.arange(size), before + width * size
        group = Group(
            times=time[wanted[looks]],
            t0=start[kept][chosen],
            since=since[chosen],
            subject=subject[chosen],
            doses=_with_further_doses(rows.table(chosen), further, subject[chosen], model),
            fixed=shared | {name: value[chosen] for name, value in own.items()},
            adds=adds[chosen] if adds[chosen].any() else None,
            real=np.ones(size, bool),
        )
        groups.append(group)
    place = np.zeros(len(time), np.int32)
    place[wanted] = beginnings[owner] + counting(counts)
    return Cohort(tuple(groups), place, model)


def _check_covariates(
    records: Records, model: Network | DDE, settings: Mapping[str, object]
) -> None:
    system = system_for(model)
    single = [name for name in system.parameters if not shape_of(system.declared[name])]
    require_known(records.covariates, single, "parameter", Argument("covariates"))
    if both := records.covariates.keys() & settings.keys():
        raise ModelError(f"{min(both)!r} is both a covariate and given a fixed value")


def _further_doses(doses: Any, records: Records, restarts: np.ndarray) -> Doses:
    """The argument `doses`, as one list for all or a list for each subject."""
    if not doses:
        return []
    if restarts.any():
        raise ModelError(
            Argument("doses"),
            " cannot be given with a table that resets a subject; list them in the table",
        )
    if isinstance(doses, Mapping):
        doses = _by_subject(doses, records.subjects, "doses")
    elif not count_lists(doses):
        return every_dose(doses)
    if len(doses) != len(records.subjects):
        raise ModelError(f"doses has {len(doses)} lists for {len(records.subjects)} subjects")
    return [_as_list(own) for own in doses]


def _with_further_doses(
    table: DoseTable | None, doses: Any, subject: np.ndarray, model: Network | DDE
) -> DoseTable | None:
    system = system_for(model)
    if count_lists(doses):
        doses = [doses[index] for index in subject]
    own = table_of(read_doses(doses, system.species, system.constants))
    if table and own:
        return dataclasses.replace(table.joined(own), naming="dose or row {place}")
    return table or own and dataclasses.replace(own, naming="dose {place}")


def _as_list(own: Any) -> Sequence[Any]:
    if isinstance(own, list | tuple):
        return own
    return [own] if own else []
