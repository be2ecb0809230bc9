"""The entry points of fitting."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsim.backend.devices import away_from_tpu
from jaxsim.dde.solving import system_for
from jaxsim.dosing.routes import Dosed
from jaxsim.ensemble.progress import Progress, shown_progress
from jaxsim.fitting.bounds import Bounds, read_bounds, starting_points
from jaxsim.fitting.curves import CurveFit
from jaxsim.fitting.noise import BALANCE_BOUNDS, COMBINED, NEGLIGIBLE, NO_ZEROS
from jaxsim.fitting.objective import Loss, Objective, prepare_objective
from jaxsim.fitting.saving import Origin
from jaxsim.fitting.search import best_of, by_optax, descend, search
from jaxsim.fitting.surface import Surface
from jaxsim.model.arguments import positive_count
from jaxsim.model.dde import DDE
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.network import Network
from jaxsim.readers.tables.measurements import Observations
from jaxsim.subjects.options import FIT_MAX_STEPS, SubjectDoses, TableOptions, TableSource
from jaxsim.subjects.prediction import is_being_traced

if TYPE_CHECKING:
    import optax


def fit(
    model: Network | DDE,
    data: TableSource,
    *,
    free: Mapping[str, tuple[float, float]],
    key: jax.Array,
    starts: int = 16,
    columns: Mapping[str, str] | None = None,
    outputs: Sequence[str] | Mapping[str, str] | None = None,
    rows: Mapping[str, object] | None = None,
    error: str | Mapping[str, str] | None = None,
    params: Mapping[str, object] | None = None,
    initial: Mapping[str, object] | None = None,
    doses: SubjectDoses | None = None,
    dosed: Dosed | None = None,
    covariates: Sequence[str] | Mapping[str, str] | None = None,
    covariate_rule: str | None = None,
    t0: float | None = 0,
    optimizer: "optax.GradientTransformation | None" = None,
    iterations: int = 500,
    progress: Progress | bool | None = None,
    method: str = "auto",
    rtol: float = 1e-7,
    atol: float | Mapping[str, float] | None = None,
    max_step: float | None = None,
    max_steps: int = FIT_MAX_STEPS,
) -> CurveFit:
    """Estimate parameters by maximum likelihood, in double precision.

    Args:
        model: A `DDE`, or a `Network`, whose mean field is fitted.
        data: The path of a CSV, TSV or xlsx file, or a pandas DataFrame.
        free: Bounds for each parameter or initial value to estimate. Bounds above zero are
            searched on a log scale.
        key: A JAX key, which places the starts.
        starts: How many. The first has the model's own values.
        columns: The column that has each role, where its title does not say.
        outputs: Which of the table's quantities to fit, or the model's name for each, or a
            formula of its names.
        rows: For some columns, the value, list of values or `(low, high)` range to keep.
        error: "known", "additive", "proportional", "combined", "combined1" or "lognormal", for
            all outputs or by name. By default SDs are known where the table has them, and otherwise
            additive.
        params: Fixed values: one for all subjects, or a mapping by subject.
        initial: Fixed initial values, likewise.
        doses: A list of `Dose` for all subjects, or a mapping of lists by subject.
        dosed: Where the table's own doses go: a species, a `Route`, or a mapping from each `CMT`.
        covariates: As for `predict`, like `covariate_rule`.
        t0: The start time. With None, each subject starts at its first row.
        optimizer: An optax optimiser, which sees each parameter as running from 0 to 1.
            By default, a trust-region method.
        iterations: The most for each start.
        progress: Whether to show a bar, or a function of the fraction done. By default a bar is
            shown on a terminal or in a notebook.
        method: As for `solve`, like `rtol`, `atol`, `max_step` and `max_steps`.

    Examples:
        >>> import pandas
        >>> decay = js.Network({"X": 8}, [js.Reaction("X ->", rate="k")], {"k": 1})
        >>> data = pandas.DataFrame({"time": [1, 2, 3], "X": [4, 2, 1], "X_sd": 0.1})
        >>> found = js.fit(decay, data, free={"k": (0.1, 10)}, starts=2, key=jax.random.key(0))
        >>> round(found.params["k"], 3)
        0.693
    """
    options = TableOptions.among(locals())
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ModelError(
            f"optimizer must be one of optax's, such as optax.adam(0.01), not {optimizer!r}"
        )
    iterations = positive_count(iterations, "iterations")
    with away_from_tpu("fit"), jax.enable_x64(True):
        if is_being_traced(model, free, key, vars(options)):
            raise ModelError("fit cannot run under jit, grad or vmap; loss_function can")
        objective, seen = prepare_objective(model, data, options)
        system, design = system_for(model), objective.design
        declared = {name: system.declared[name] for name in (*system.parameters, *system.species)}
        bounds = read_bounds(free, declared, objective.cohort.fixed)
        errors = zip(design.outputs, design.kinds, strict=True)
        bounds = bounds.extended(
            {f"balance.{x}": BALANCE_BOUNDS for x, y in errors if y in COMBINED}
        )
        points = starting_points(bounds, declared, key, starts)
        surface = Surface(objective.rounded_up(), bounds, len(points))
        with shown_progress(progress, model.name) as show:
            if optimizer is None:
                found = search(surface, points, iterations, show)
            else:
                stepping = by_optax(optimizer, lambda point: objective.at(bounds.named(point)))
                found = descend(surface, points, iterations, stepping, progress=show)
        best = best_of(found)
        if best.value == np.inf:
            _explain_failure(objective, bounds, points[0], seen.records.subjects)
        predicted = best.details[1].predicted[: len(seen.time)]
        refuse_predicted_zeros(objective, seen, predicted, "the best fit")
        return CurveFit(objective, surface, seen, found, Origin.of(model.name, data, free, key))


def refuse_predicted_zeros(
    objective: Objective, seen: Observations, predicted: np.ndarray, who: str
) -> None:
    """An error in proportion to the prediction would be zero there."""
    kinds = objective.error_kinds
    size = np.where(kinds == "lognormal", predicted, np.abs(predicted))
    relative = np.isin(kinds, ["proportional", "lognormal"]) & (seen.censored == 0)
    vanishes = relative & (size <= NEGLIGIBLE * seen.value)
    if vanishes.any():
        raise ModelError(f"{seen.where[vanishes][0]}: {who} predicts zero, {NO_ZEROS}")


def _explain_failure(
    objective: Objective, bounds: Bounds, point: np.ndarray, subjects: Sequence[str]
) -> None:
    """Solve the first start outside tracing, where a failure has a message."""
    values = dict(zip(bounds.names, bounds.values(point), strict=True))
    opening = "every start failed. The first, at " + ", ".join(
        f"{k} = {v:.4g}" for k, v in values.items()
    )
    try:
        objective.solve(values, throw=True)
    except SimulationError as error:
        subject, cause = objective.cohort.cause(error, subjects)
        raise SimulationError(opening, subject and f", for subject {subject}", ",", cause) from None
    raise SimulationError(f"{opening}, has an output, or a derivative of one, that is not finite")


def loss_function(model: Network | DDE, data: TableSource, **options: Any) -> Loss:
    """The loss that `fit` minimises, as a JAX function of a mapping of parameters.

    The loss is minus twice the log-likelihood, less a constant; with known SDs it is chi-square.
    It has the caller's precision, and is NaN where the solve fails. An error's size takes its best
    value unless the mapping has it, as `sd.NAME` or `cv.NAME`. A parameter may have a value for
    each subject, in the order of the function's attribute `subjects`, which is that of the table.

    Args:
        options: Those of `fit` that describe the data, the doses and the solver; and `gradient`,
            as for `solve`.

    Examples:
        >>> import pandas
        >>> decay = js.Network({"X": 8}, [js.Reaction("X ->", rate="k")], {"k": 1})
        >>> data = pandas.DataFrame({"time": [1], "X": [6], "X_sd": [1]})
        >>> float(js.loss_function(decay, data)({"k": 0.0}))  # It is two SDs off.
        4.0
    """
    objective, seen = prepare_objective(model, data, TableOptions(**options))
    return Loss(objective, seen.records.subjects)
