"""The entry point of population fits."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxsim.api import continuous
from jaxsim.backend.devices import arithmetic
from jaxsim.dde.solving import system_for
from jaxsim.dosing.routes import Dosed
from jaxsim.ensemble.progress import Progress, shown_progress
from jaxsim.fitting.api import refuse_predicted_zeros
from jaxsim.fitting.bounds import read_bounds
from jaxsim.fitting.saving import Origin
from jaxsim.model.arguments import positive_count
from jaxsim.model.dde import DDE
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.population.conditional import own_values
from jaxsim.population.effects import Correlated, Random, read_effects
from jaxsim.population.parameters import lay_out
from jaxsim.population.record import make_record
from jaxsim.population.result import PopulationFit
from jaxsim.population.search import Search
from jaxsim.population.study import RTOL, Study, generator_for
from jaxsim.subjects.options import FIT_MAX_STEPS, SubjectDoses, TableOptions, TableSource
from jaxsim.subjects.prediction import is_being_traced


def fit_population(
    model: Network | DDE,
    table: TableSource,
    *,
    free: Mapping[str, tuple[float, float]],
    random: Random,
    key: jax.Array,
    correlated: Correlated = (),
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
    iterations: int = 300,
    progress: Progress | bool | None = None,
    method: str = "auto",
    rtol: float = RTOL,
    atol: float | Mapping[str, float] | None = None,
    max_step: float | None = None,
    max_steps: int = FIT_MAX_STEPS,
) -> PopulationFit:
    """Estimate typical values and their spread among subjects, by maximum likelihood.

    Args:
        model: A `DDE`, or a `Network`, whose mean field is fitted. Its values are the start.
        table: The path of a CSV, TSV or xlsx file, or a pandas DataFrame, with several subjects.
        free: Bounds for each typical value, or other parameter, to estimate.
        random: The parameters and initial values that differ among subjects. They are log-normal,
            or in a mapping each is "lognormal", "logit" or "normal". One that is not free keeps its
            value or its formula as the typical one.
        key: A JAX key, which places the draws.
        correlated: The blocks of random effects that are correlated, as in `[("CL", "V")]`.
        columns: As for `fit`, like the other arguments.
        iterations: The most steps of the search.

    Examples:
        >>> import pandas
        >>> decay = js.Network({"X": 8}, [js.Reaction("X ->", rate="k")], {"k": 1})
        >>> data = pandas.DataFrame({"id": [1, 2], "time": 1, "X": [4, 0.5], "X_sd": 0.001})
        >>> free, key = {"k": (0.1, 10)}, jax.random.key(0)
        >>> found = js.fit_population(decay, data, free=free, random=["k"], key=key)
        >>> round(found.params["k"], 1), round(found.omega["k"], 1)  # From ln 2 and 4 ln 2.
        (1.4, 0.7)
    """
    options, generator = TableOptions.among(locals()), generator_for(key)
    iterations = positive_count(iterations, "iterations")
    with arithmetic("float64"), shown_progress(progress, getattr(model, "name", "")) as show:
        if is_being_traced(model, free, key, vars(options)):
            raise ModelError("fit_population cannot run under jit, grad or vmap")
        system = system_for(continuous(model))
        declared = {name: system.declared[name] for name in (*system.parameters, *system.species)}
        effects = read_effects(
            model, random, correlated, read_bounds(free, declared).names, options
        )
        study = Study(model, table, effects, options)
        bounds = read_bounds(free, declared, study.objective.cohort.fixed)
        own = own_values(study.objective.cohort, {}, bounds.names) | study.conditional.fixed
        parameters, start, notes = lay_out(bounds, effects, own, study.objective)

        first = parameters.at(start)
        drawn = study.values(first, first.draw((32, len(study.conditional.subjects)), generator))
        predicted = study.conditional.rows(drawn, first.sizes).predicted
        refuse_predicted_zeros(study.objective, study.seen, np.fmax.reduce(predicted), "the model")

        found = Search(study, parameters, generator).run(start, iterations, show)
        origin = Origin.of(model.name, table, free, key)
        fitted = PopulationFit(make_record(origin, study, found, notes, generator), study)
        if show is not None:
            show(1.0)
        return fitted
