"""A new virtual trial: a table's subjects drawn afresh from the fitted population."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxsim.fitting import noise
from jaxsim.model.errors import Argument, ModelError, require_known
from jaxsim.population.conditional import own_values
from jaxsim.population.distribution import Population
from jaxsim.population.study import Study
from jaxsim.readers.tables import cells
from jaxsim.subjects.options import TableSource
from jaxsim.subjects.prediction import prepare_prediction

if TYPE_CHECKING:
    import pandas

_OF_MEASUREMENTS = (
    "name",
    "value",
    "sigma",
    "censored",
    "mdv",
)  # roles that a design need not have
_CHANGEABLE = """columns params initial doses dosed covariates covariate_rule t0 method rtol atol
max_step max_steps""".split()  # noqa: SIM905


def new_trial(
    study: Study,
    population: Population,
    table: TableSource,
    changes: Mapping[str, Any],
    errors: bool,
    generator: np.random.Generator,
) -> "pandas.DataFrame":
    """See `PopulationFit.simulate`."""
    require_known(changes, _CHANGEABLE, "option", "simulate")
    design, options = study.objective.design, dataclasses.replace(study.options, **changes)
    if errors and "known" in design.kinds:
        raise ModelError(
            "the errors' SDs were the table's own, so none can be drawn for another; pass ",
            Argument("errors", False),
        )
    columns = {x: y for x, y in (options.columns or {}).items() if x not in _OF_MEASUREMENTS}
    options = dataclasses.replace(options, columns=columns, outputs=None)
    prediction = prepare_prediction(study.model, table, options)
    if both := population.typical.keys() & prediction.cohort.fixed:
        raise ModelError(f"{min(both)!r} was estimated, so it cannot be given a value")
    records, names = prediction.records, [each.name for each in population.effects]
    drawn = population.draw((len(records.subjects),), generator)
    prediction = dataclasses.replace(
        prediction,
        outputs=dict(zip(design.outputs, design.formulas, strict=True)),
        values=population.values(own_values(prediction.cohort, {}, names), drawn),
    )
    found = prediction.curves(prediction.cohort)
    if errors:
        found = _with_errors(study, population, found, generator)
    found = np.where((records.dosed | records.resets)[:, None], np.nan, found)
    return _in_place_of_measurements(study, *prediction.placed(table, found))


def _with_errors(
    study: Study, population: Population, found: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """`found` has a column for each output."""
    design, flat = study.objective.design, found.ravel()
    output = np.tile(np.arange(found.shape[1]), len(found))
    exact = noise.Measured(flat, flat, output, study.objective.measured.scale)
    sizes = {name: np.asarray(size) for name, size in population.sizes.items()}
    sd = noise.residuals(design.outputs, design.kinds, exact, jnp.array(flat), sizes)[0].sd
    error = np.reshape(np.asarray(sd), found.shape) * generator.standard_normal(found.shape)
    return noise.moved(found, error, np.array(design.kinds) == "lognormal")


def _in_place_of_measurements(
    study: Study, frame: "pandas.DataFrame", found: np.ndarray
) -> "pandas.DataFrame":
    """In the fitted table's layout, or else with a column for each output."""
    seen, outputs = study.seen, study.objective.design.outputs
    sheet, roles = seen.records.sheet, seen.records.roles

    def own_title(title: str | None) -> str | None:
        return next(iter(cells.alike(title or "", list(map(str, frame.columns)))), None)

    titles = [str(seen.column[seen.output == name][0]) for name in outputs]
    if naming := own_title(roles.get("name")):
        labels = sheet.labels(roles["name"])[seen.records.row[seen.record]]
        meaning = dict(zip(np.char.lower(labels), study.objective.measured.output, strict=True))
        output = np.array([meaning.get(cells.label(x).lower(), -1) for x in frame[naming]])
        found = np.where(output < 0, np.nan, found[np.arange(len(found)), output])[:, None]
        titles = titles[:1]
    elif len(set(titles)) < len(titles):
        titles = list(outputs)
    columns = {own_title(title) or title: x for title, x in zip(titles, found.T, strict=True)}
    flags = own_title(roles.get("censored"))
    return frame.assign(**columns, **({flags: 0} if flags else {}))
