"""The loss of a model against its measurements, as a JAX function of the parameters."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import api
from jaxsim.backend.control import anywhere
from jaxsim.backend.devices import away_from_tpu, tracing
from jaxsim.backend.double import in_double
from jaxsim.dde.rounding import can_work_in_double
from jaxsim.dde.solver.stiffness import TURNED_STIFF
from jaxsim.dde.solving import RTOL, UNTIL_STIFF, system_for
from jaxsim.fitting import noise
from jaxsim.fitting.surface import Effort, ValuesAt
from jaxsim.model.dde import DDE
from jaxsim.model.errors import ModelError, require_known
from jaxsim.model.network import Network
from jaxsim.model.values import Array, PyTree, as_numbers, is_traced, shape_of
from jaxsim.readers.tables import cells
from jaxsim.readers.tables.measurements import Observations, read_observations
from jaxsim.readers.tables.series import read_outputs
from jaxsim.results.result import Solution
from jaxsim.results.sizes import generously, padded
from jaxsim.subjects.cohort import Cohort, assemble, read_value
from jaxsim.subjects.options import SolverOptions, TableOptions, TableSource
from jaxsim.subjects.outputs import Output, output_names, read_output

_FEWEST_MEASUREMENTS = 256


class Fitted(NamedTuple):
    """The model's side of a fit at one point."""

    predicted: jax.Array  # for each measurement
    error_sizes: dict[str, Array]


@dataclass(frozen=True)
class Design:
    """The static part of an objective, so that a fit of like data reuses compiled code."""

    model: Network | DDE
    outputs: tuple[str, ...]
    formulas: tuple[Output, ...]  # what each output is in the model
    kinds: tuple[str, ...]
    solver: SolverOptions

    @property
    def size_names(self) -> list[str]:
        """Of the errors' sizes, such as `sd.X`."""
        pairs = zip(self.outputs, self.kinds, strict=True)
        return [f"{size}.{output}" for output, kind in pairs for size in noise.SIZES[kind]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """A model with its measurements, as a pytree that compiled code takes as an argument."""

    cohort: Cohort  # with a place for each measurement
    measured: noise.Measured
    design: Design = field(metadata={"static": True})

    def solve(self, values: Mapping[str, Array], throw: bool = False) -> list[Solution]:
        """Solve every member, with `values` for the parameters and initial values."""
        return self.cohort.solve(self._of_the_model(values), self.design.solver, throw)

    def curves(self, values: Mapping[str, Array]) -> tuple[jax.Array, jax.Array]:
        """Each output at each of the cohort's places, and each member's status."""
        own, design = self._of_the_model(values), self.design
        found, statuses = self.cohort.predict(design.formulas, own, design.solver, throw=False)
        return jnp.asarray(found), jnp.asarray(statuses)

    def _of_the_model(self, values: Mapping[str, Array]) -> dict[str, Array]:
        return {name: v for name, v in values.items() if not is_error_size(name, self.design)}

    def rounded_up(self) -> "Objective":
        """With spare members, times, doses and measurements, so that like tables share code.

        A spare measurement repeats the last but is of no output, so it has no part in the loss.
        """
        data, size = self.measured, generously(len(self.measured.value), _FEWEST_MEASUREMENTS)
        rows = np.minimum(np.arange(size), len(data.value) - 1)
        spare = data._replace(
            value=data.value[rows],
            sigma=data.sigma[rows],
            output=np.asarray(padded(data.output, size, blank=-1)),
            side=None if data.side is None else np.asarray(padded(data.side, size, blank=0)),
            width=None if data.width is None else data.width[rows],
        )
        model = self.design.model
        cohort = self.cohort.at(rows).padded(lambda group: group.with_every_size_rounded(model))
        return Objective(cohort, spare, self.design)

    def predicted(self, values: Mapping[str, Array]) -> tuple[jax.Array, jax.Array]:
        """The prediction of each measurement, and each member's status."""
        (solved, statuses), output = self.curves(values), self.measured.output
        return jnp.where(output < 0, 1, solved[np.arange(len(output)), output]), statuses

    def residuals(self, values: Mapping[str, Array]) -> tuple[noise.Residuals, Fitted, jax.Array]:
        """The residuals, what they were worked out from, and each member's status."""
        (predicted, statuses), design = self.predicted(values), self.design
        found, sizes = noise.residuals(
            design.outputs, design.kinds, self.measured, predicted, values
        )
        return found, Fitted(predicted, sizes), statuses

    @property
    def error_kinds(self) -> np.ndarray:
        """The error model of each measurement."""
        return np.array(self.design.kinds)[self.measured.output]

    @property
    def members(self) -> int:
        return len(self.cohort.subject)

    def local(
        self, values_at: ValuesAt, point: Array, effort: Effort, least_rtol: Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, tuple[noise.Residuals, Fitted]]:
        """See `surface.Differentiable`. The curvature needs every residual's derivatives."""
        kinds, data = self.design.kinds, self.measured
        forward = self.with_effort(effort, least_rtol).with_solver(gradient="forward")

        def residuals(point: jax.Array) -> tuple[noise.Residuals, PyTree]:
            found = forward.residuals(values_at(point))
            return found[0], found

        slopes, (found, fitted, statuses) = jax.jacfwd(residuals, has_aux=True)(point)
        value, by = jax.value_and_grad(functools.partial(noise.deviance, kinds, data))(found)
        gradient = by.misfit @ slopes.misfit + by.sd @ slopes.sd
        curvature = 2 * noise.information(kinds, data, found, slopes)
        return value, gradient, curvature, statuses, (found, fitted)

    def at(self, values: Mapping[str, Array]) -> jax.Array:
        """The loss, for values that need no checks."""
        return noise.deviance(self.design.kinds, self.measured, self.residuals(values)[0])

    def loss(self, values: Mapping[str, object], subjects: Sequence[str]) -> jax.Array:
        """The loss in the caller's precision, worked out in double where that can be done."""
        system = system_for(self.design.model)
        traced = tracing() or is_traced(dict(values))
        if jnp.result_type(float) == np.float64 or not can_work_in_double(system, traced):
            return self._checked_loss(values, subjects, rounded=False)
        with away_from_tpu("the loss"):
            return in_double(lambda: self._checked_loss(values, subjects, rounded=True))

    def _checked_loss(
        self, given: Mapping[str, object], subjects: Sequence[str], rounded: bool
    ) -> jax.Array:
        system, design = system_for(self.design.model), self.design
        sizes = design.size_names
        require_known(given, [*sizes, *system.parameters, *system.species], "name", "the loss")
        values = {}
        for name, value in given.items():
            if name not in sizes:
                values[name] = read_value(name, value, shape_of(system.declared[name]), subjects)
            elif (size := as_numbers(value, repr(name))).ndim:
                raise ModelError(f"{name!r} must have the shape (); for a batch, use jax.vmap")
            else:
                values[name] = size
        # The stiff method is compiled only if it is needed. Under jit there is no second chance.
        if design.solver.method == "auto" and not tracing():
            found, turned_stiff = _loss(self.with_solver(method=UNTIL_STIFF), values, rounded)
            if is_traced(turned_stiff):  # Under vmap, it is known for the batch as a whole.
                turned_stiff = anywhere(turned_stiff)
            if not (is_traced(turned_stiff) or turned_stiff):
                return found
        return _loss(self, values, rounded)[0]

    def with_effort(self, effort: Effort, least_rtol: Array) -> "Objective":
        """For compiled code, whose caller tries again with more if a solve's status asks for it."""
        method = self.design.solver.method
        method = UNTIL_STIFF if method == "auto" and not effort.may_be_stiff else method
        rtol = jnp.maximum(least_rtol, self.design.solver.rtol or RTOL)
        return self.with_solver(method=method, capacity=effort.capacity, rtol=rtol)

    def with_solver(self, **changes: Any) -> "Objective":
        """A copy with other values for some fields of `SolverOptions`."""
        solver = dataclasses.replace(self.design.solver, **changes)
        return dataclasses.replace(self, design=dataclasses.replace(self.design, solver=solver))


@jax.jit(static_argnums=2)
def _loss(
    objective: Objective, values: dict[str, Array], rounded: bool
) -> tuple[jax.Array, jax.Array]:
    """The loss, if `rounded` in single precision, and whether the explicit method gave up."""

    def compute() -> tuple[jax.Array, jax.Array]:
        found, _, statuses = objective.residuals(values)
        loss = noise.deviance(objective.design.kinds, objective.measured, found)
        return loss.astype(np.float32) if rounded else loss, (statuses == TURNED_STIFF).any()

    return in_double(compute) if rounded else compute()


def left_out_of_the_loss(objective: Objective, data: Observations) -> float:
    """What the loss lacks of minus twice the log-likelihood, which no parameter changes."""
    exact = data.censored == 0
    kinds = objective.error_kinds
    scales = np.select([kinds == "known", kinds == "lognormal"], [data.sigma, data.value], 1)
    return exact.sum() * math.log(2 * math.pi) + 2 * np.log(scales[exact]).sum()


def is_error_size(name: str, design: Design) -> bool:
    """Whether the name, such as `sd.X`, belongs to an error model and not to the model."""
    prefix, _, output = name.partition(".")
    return prefix in ("sd", "cv", "balance") and output in design.outputs


def prepare_objective(
    model: Network | DDE, data: TableSource, options: TableOptions
) -> tuple[Objective, Observations]:
    """Read the table, and check the options against it and the model."""
    system_for(api.continuous(model))
    known, asked = output_names(model), read_outputs(options.outputs)
    formulas = _formulas(model, known, asked)
    seen = read_observations(
        data,
        [*known, *formulas],
        columns=options.columns,
        outputs=options.outputs,
        rows=options.rows,
        covariates=options.covariate_columns,
    )
    texts = list(dict.fromkeys(seen.output.tolist()))
    titles = {
        text: title for title, text in asked.items() if text in formulas and title not in known
    }
    names = tuple(titles.get(text, text) for text in texts)
    index = np.array([texts.index(text) for text in seen.output], np.int32)
    seen = dataclasses.replace(seen, output=np.array(names)[index])
    error = options.error
    if isinstance(error, Mapping):
        # An output may be given by the table's name for it, or by the model's.
        labels = [cells.label(name) for name in error]
        labels = [x if x in names else titles.get(text := asked.get(x, x), text) for x in labels]
        error = dict(zip(labels, error.values(), strict=True))
    kinds = noise.choose_kinds(error, seen, names)
    cohort = assemble(model, seen.records, options)
    meanings = tuple(formulas.get(text, text) for text in texts)
    design = Design(model, names, meanings, kinds, options.solver)
    measured = noise.gather(seen, index, kinds)
    return Objective(cohort.at(seen.record), measured, design), seen


def _formulas(
    model: Network | DDE, known: Sequence[str], asked: Mapping[str, str]
) -> dict[str, Output]:
    """The outputs that are asked for, and are not simply names."""
    return {
        text: read_output(model, text)
        for text in asked.values()
        if re.search(r"[-+*/^(]", text)
        and not (cells.alike(text, known) or cells.alike(cells.without_unit(text), known))
    }


class Loss:
    """The loss as a function. `subjects` are in the order that a value for each of them has."""

    def __init__(self, objective: Objective, subjects: tuple[str, ...]) -> None:
        self._objective, self.subjects = objective, subjects

    def __call__(self, params: Mapping[str, object]) -> jax.Array:
        return self._objective.loss(params, self.subjects)
