"""The loss of a model against its measurements, as a JAX function of the parameters.

Each subject has its own times, doses and values. Subjects whose doses have the same structure are
solved together, as one batch.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import api
from jaxsim.backend.control import anywhere
from jaxsim.backend.devices import tracing
from jaxsim.dde.solving import UNTIL_STIFF, system_for
from jaxsim.dde.switching import TURNED_STIFF
from jaxsim.dde.systems import problem_for
from jaxsim.ensemble.clock import AFTER_EVERYTHING
from jaxsim.fitting import noise
from jaxsim.model.dde import DDE
from jaxsim.model.errors import Argument, Message, ModelError, describe_unknown, require_known
from jaxsim.model.events import FIELDS, Dose, read_doses
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network
from jaxsim.model.values import Array, as_numbers, is_traced, read_overrides
from jaxsim.readers.measurements import Observations, read_observations
from jaxsim.results.result import Solution


@dataclass(frozen=True)
class Regimen:
    """The structure of a list of doses: for each, its species and the fields that are formulas."""

    doses: tuple[tuple[str, tuple[Expression | None, ...]], ...]
    from_table: int  # how many of them, at the end

    def build(self, numbers: Any, lag: Any) -> list[Dose]:
        """`lag` has an entry for each dose."""
        built = []
        for index, (species, formulas) in enumerate(self.doses):
            own = {
                field: numbers[index, column] if formula is None else formula
                for column, (field, formula) in enumerate(zip(FIELDS, formulas, strict=True))
            }
            if index >= len(self.doses) - self.from_table:
                own["time"] = own["time"] + lag[index]
            built.append(Dose(species=species, **own))
        return built


class Group(NamedTuple):
    """Arrays with a row for each subject. Short rows of times repeat their last.

    Records at one time are kept in the order of their rows by putting each off by as many
    roundings as its rank.
    """

    times: Any
    doses: Any
    fixed: dict[str, Any]
    time_ranks: Any
    dose_ranks: Any


class Packed(NamedTuple):
    regimens: tuple[Regimen, ...]
    groups: tuple[Group, ...]
    subjects: tuple[str, ...]  # in the order of the groups' rows
    place: np.ndarray  # of each measurement, among all the groups' times laid end to end


def for_subject(given: Any, subject: str, subjects: Sequence[str], what: str) -> Any:
    """An argument that is either the same for all, or a mapping by subject."""
    if not isinstance(given, Mapping):
        return given
    by_text = {f"{key:g}" if isinstance(key, float) else str(key): v for key, v in given.items()}
    if subject not in by_text:
        for stray in by_text.keys() - set(subjects):
            raise ModelError(f"{what}: {describe_unknown('subject', stray, subjects)}")
        raise ModelError(f"{what} has nothing for subject {subject!r}")
    return by_text[subject]


def pack(
    data: Observations,
    fixed: Mapping[str, Any],
    doses: Any,
    dosed: str | None,
    species: Sequence[str],
    parameters: Sequence[str],
) -> Packed:
    subjects = list(dict.fromkeys(data.subject.tolist()))
    if bool(data.doses) != (dosed is not None):
        raise ModelError(
            Message("the table has doses; say which species they go to with ", Argument("dosed="))
            if data.doses
            else Message(
                Argument("dosed="),
                " is given, but the table has no doses; name their column in ",
                Argument("columns="),
            )
        )
    tabled = {subject: [d for d in data.doses if d.subject == subject] for subject in subjects}
    most = max(map(len, tabled.values()))
    members: dict[Regimen, list[tuple[str, Group]]] = {}
    places = {}
    for subject in subjects:
        rows = data.subject == subject
        moments, places[subject] = np.unique(
            [data.time[rows], data.rank[rows]], axis=1, return_inverse=True
        )
        times = moments[0]
        listed = [Dose(d.time, dosed or "", d.amount, duration=d.duration) for d in tabled[subject]]
        listed += [Dose(times[-1], dosed or "", 0, count=0) for _ in range(most - len(listed))]
        own = for_subject(doses, subject, subjects, "doses")
        read = read_doses(own, species, parameters) + read_doses(listed, species, parameters)
        fields = [[dose[field] for field in FIELDS] for _, dose in read]
        formulas = [tuple(v if isinstance(v, Expression) else None for v in row) for row in fields]
        numbers = [[0.0 if isinstance(v, Expression) else v for v in row] for row in fields]
        values = {
            name: as_numbers(for_subject(value, subject, subjects, repr(name)), repr(name))
            for name, value in fixed.items()
        }
        regimen = Regimen(tuple(zip((name for name, _ in read), formulas, strict=True)), most)
        table = np.reshape(numbers, (-1, len(FIELDS)))
        ranks = [dose.rank for dose in tabled[subject]]
        dose_ranks = np.pad(np.array(ranks, float), (len(read) - most, most - len(ranks)))
        member = Group(times, table, values, moments[1], dose_ranks)
        members.setdefault(regimen, []).append((subject, member))

    groups, place, first = [], np.zeros(len(data.time), np.int32), 0
    for alike in members.values():
        width, padded = max(len(member.times) for _, member in alike), []
        for subject, member in alike:
            place[data.subject == subject] = first + places[subject].ravel()
            times, padded_ranks = (
                np.pad(x, (0, width - len(x)), "edge") for x in (member.times, member.time_ranks)
            )
            padded.append(member._replace(times=times, time_ranks=padded_ranks))
            first += width
        groups.append(jax.tree.map(lambda *parts: np.stack(parts), *padded))
    order = tuple(subject for alike in members.values() for subject, _ in alike)
    return Packed(tuple(members), tuple(groups), order, place)


@dataclass(frozen=True)
class Design:
    """The static part of an objective, so that a fit of like data reuses compiled code."""

    model: Network | DDE
    outputs: tuple[str, ...]
    kinds: tuple[str, ...]
    regimens: tuple[Regimen, ...]
    dose_lag: str | None
    t0: float
    solver: tuple[tuple[str, Any], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    groups: tuple[Group, ...]
    place: Array
    measured: noise.Measured
    design: Design = field(metadata={"static": True})

    def solve(
        self, values: Mapping[str, Any], regimen: Regimen, member: Group, **options: Any
    ) -> Solution:
        """One subject's solution."""
        design, system = self.design, system_for(self.design.model)
        given = member.fixed | {
            name: v for name, v in values.items() if not is_error_size(name, design)
        }
        initial = {name: given.pop(name) for name in system.species if name in given}
        lag = (
            0
            if design.dose_lag is None
            else given.get(design.dose_lag, system.declared[design.dose_lag])
        )
        solver = dict[str, Any](design.solver, throw=False) | options
        if isinstance(solver["atol"], tuple):
            solver["atol"] = dict(solver["atol"])
        times = member.times + member.time_ranks * _moment(member.times, design.t0)
        lags = lag + member.dose_ranks * _moment(member.doses[:, 0], design.t0)
        return api.solve(
            design.model,
            jax.lax.cummax(times),
            params=given,
            initial=initial,
            t0=design.t0,
            doses=regimen.build(member.doses, lags),
            **solver,
        )

    def curves(self, values: Mapping[str, Any]) -> tuple[jax.Array, jax.Array]:
        """Each output at all the subjects' times laid end to end, and each subject's status."""

        def one(regimen: Regimen, member: Group) -> tuple[jax.Array, jax.Array]:
            sol = self.solve(values, regimen, member)
            read = [sol[n] if n in sol else sol.concentration(n[1:-1]) for n in self.design.outputs]
            return jnp.stack(read, -1), sol.status

        solved = [
            jax.vmap(lambda member, regimen=regimen: one(regimen, member))(group)
            for regimen, group in zip(self.design.regimens, self.groups, strict=True)
        ]
        curves = jnp.concatenate([each.reshape(-1, each.shape[-1]) for each, _ in solved])
        return curves, jnp.concatenate([statuses for _, statuses in solved])

    def residuals(self, values: Mapping[str, Any]) -> tuple[noise.Residuals, Any]:
        """The residuals; and the predictions, the errors' sizes and the statuses."""
        curves, statuses = self.curves(values)
        predicted, design = curves[self.place, self.measured.output], self.design
        found, sizes = noise.residuals(
            design.outputs, design.kinds, self.measured, predicted, values
        )
        return found, (predicted, sizes, statuses)

    def loss(self, values: Mapping[str, Any]) -> jax.Array:
        system, shapes = system_for(self.design.model), dict[str, tuple[int, ...]]()
        for output, kind in zip(self.design.outputs, self.design.kinds, strict=True):
            shapes |= {f"{size}.{output}": () for size in noise.SIZES[kind]}
        shapes |= {n: np.shape(system.declared[n]) for n in (*system.parameters, *system.species)}
        require_known(values, shapes, "name", "the loss")
        for name, value in values.items():
            if np.shape(value) != shapes[name]:
                raise ModelError(
                    f"{name!r} must have the shape {shapes[name]}; for a batch, use jax.vmap"
                )
        if self.switches and not tracing():
            loss, turned = _loss(self.with_solver(method=UNTIL_STIFF), dict(values))
            if not (is_traced(turned := anywhere(turned)) or turned):
                return loss
        return _loss(self, dict(values))[0]

    @property
    def switches(self) -> bool:
        """If so, compiled code first tries the explicit method alone, which compiles sooner."""
        return dict(self.design.solver)["method"] == "auto"

    def with_solver(self, **options: Any) -> "Objective":
        solver = tuple((dict(self.design.solver) | options).items())
        return dataclasses.replace(self, design=dataclasses.replace(self.design, solver=solver))


def _moment(time: Array, t0: float) -> jax.Array:
    """Just long enough for the solver to tell two times apart, in the present precision."""
    tie = max(float(jnp.finfo(jnp.result_type(float)).eps), AFTER_EVERYTHING)
    return 16 * tie * (jnp.abs(jnp.nan_to_num(time)) + 2 * abs(t0)) + 1e-20


@jax.jit
def _loss(objective: Objective, values: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    """The loss, and whether the explicit method gave up on any subject."""
    found, (*_, statuses) = objective.residuals(values)
    loss = noise.deviance(objective.design.kinds, objective.measured, found)
    return loss, (statuses == TURNED_STIFF).any()


def is_error_size(name: str, design: Design) -> bool:
    prefix, _, output = name.partition(".")
    return prefix in ("sd", "cv", "balance") and output in design.outputs


def prepare(
    model: Network | DDE,
    data: Any,
    *,
    columns: Mapping[str, str] | None = None,
    outputs: Any = None,
    rows: Mapping[str, Any] | None = None,
    error: Any = None,
    params: Mapping[str, Any] | None = None,
    initial: Mapping[str, Any] | None = None,
    doses: Any = None,
    dosed: str | None = None,
    dose_lag: str | None = None,
    t0: float = 0,
    method: str = "auto",
    gradient: str = "auto",
    rtol: float | None = None,
    atol: float | Mapping[str, float] | None = None,
    max_step: float | None = None,
    max_steps: int = 50_000,
) -> tuple[Objective, Observations, tuple[str, ...]]:
    """The objective, the measurements, and the subjects in the objective's order."""
    system, t0 = system_for(api.continuous(model)), float(as_numbers(t0, "t0"))
    problem = problem_for(system, jnp.result_type(float))[0]
    single = [
        name for name, shape in (*problem.states.shapes, *problem.observed.shapes) if not shape
    ]
    if isinstance(model, Network):
        single = [name for name in single if name in model._definition.start]
        single += [f"[{name}]" for name in model.compartments]
    seen = read_observations(data, single, columns=columns, outputs=outputs, rows=rows)
    for where, time in zip(seen.where[seen.time < t0], seen.time[seen.time < t0], strict=True):
        raise ModelError(
            f"{where} is at time {time:g}, before ",
            Argument("t0"),
            f" = {t0:g}; pass an earlier ",
            Argument("t0="),
        )
    names = tuple(dict.fromkeys(seen.output.tolist()))
    kinds = noise.choose_kinds(error, seen, names)
    blank = [given and dict.fromkeys(given, 0) for given in (params, initial)]
    read_overrides(blank[0], blank[1], system.parameters, system.species, system.rules)
    if dose_lag is not None:
        require_known([dose_lag], system.parameters, "parameter", Argument("dose_lag"))
        if dosed is None or not isinstance(system.declared[dose_lag], np.ndarray):
            raise ModelError(
                Argument("dose_lag"), " names a plain parameter that delays the doses in the table"
            )
    packed = pack(
        seen, {**(params or {}), **(initial or {})}, doses, dosed, system.species, system.parameters
    )
    scale = [np.abs(seen.value[seen.output == name]).mean() or 1.0 for name in names]
    index = np.array([names.index(name) for name in seen.output], np.int32)
    solver = {
        "method": method,
        "gradient": gradient,
        "rtol": rtol,
        "atol": tuple(atol.items()) if isinstance(atol, Mapping) else atol,
        "max_step": max_step,
        "max_steps": max_steps,
    }
    design = Design(model, names, kinds, packed.regimens, dose_lag, t0, tuple(solver.items()))
    measured = noise.Measured(seen.value, seen.sigma, index, np.array(scale))
    return Objective(packed.groups, packed.place, measured, design), seen, packed.subjects
