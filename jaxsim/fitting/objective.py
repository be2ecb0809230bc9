"""A model and its data as a function of the parameters."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import api
from jaxsim.dde.solving import system_for
from jaxsim.dde.systems import problem_for
from jaxsim.ensemble.clock import AFTER_EVERYTHING
from jaxsim.fitting import noise
from jaxsim.fitting.observations import Observations
from jaxsim.fitting.subjects import Group, Regimen, pack
from jaxsim.fitting.tables import read_observations
from jaxsim.model.dde import DDE
from jaxsim.model.definition import require_known
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.model.values import as_numbers, read_overrides
from jaxsim.solution import Solution


@dataclass(frozen=True)
class Design:
    """All that is static, so that a fit of like data reuses compiled code."""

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
    place: Any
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
        times = member.times + member.late_times * _moment(member.times, design.t0)
        lags = lag + member.late_doses * _moment(member.doses[:, 0], design.t0)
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
        return _loss(self, dict(values))

    def with_solver(self, **options: Any) -> "Objective":
        solver = tuple((dict(self.design.solver) | options).items())
        return dataclasses.replace(self, design=dataclasses.replace(self.design, solver=solver))


def _moment(time: Any, t0: float) -> jax.Array:
    """Just long enough for the solver to tell two times apart, in the present precision."""
    tie = max(float(jnp.finfo(jnp.result_type(float)).eps), AFTER_EVERYTHING)
    return 16 * tie * (jnp.abs(jnp.nan_to_num(time)) + 2 * abs(t0)) + 1e-20


@jax.jit
def _loss(objective: Objective, values: dict[str, Any]) -> jax.Array:
    found, _ = objective.residuals(values)
    return noise.deviance(objective.design.kinds, objective.measured, found)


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
    method: str = "explicit",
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
        raise ModelError(f"{where} is at time {time:g}, before t0 = {t0:g}; pass an earlier t0=")
    names = tuple(dict.fromkeys(seen.output.tolist()))
    kinds = noise.choose_kinds(error, seen, names)
    blank = [given and dict.fromkeys(given, 0) for given in (params, initial)]
    read_overrides(blank[0], blank[1], system.parameters, system.species, system.rules)
    if dose_lag is not None:
        require_known([dose_lag], system.parameters, "parameter", "dose_lag")
        if dosed is None or not isinstance(system.declared[dose_lag], np.ndarray):
            raise ModelError("dose_lag names a plain parameter that delays the doses in the table")
    packed = pack(
        seen, {**(params or {}), **(initial or {})}, doses, dosed, system.species, system.parameters
    )
    scale = [np.abs(seen.value[seen.output == name]).mean() or 1.0 for name in names]
    index = np.array([names.index(name) for name in seen.output], np.int32)
    solver = {
        "method": method,
        "rtol": rtol,
        "atol": tuple(atol.items()) if isinstance(atol, Mapping) else atol,
        "max_step": max_step,
        "max_steps": max_steps,
    }
    design = Design(model, names, kinds, packed.regimens, dose_lag, t0, tuple(solver.items()))
    measured = noise.Measured(seen.value, seen.sigma, index, np.array(scale))
    return Objective(packed.groups, packed.place, measured, design), seen, packed.subjects
