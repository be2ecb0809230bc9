"""All that a population fit found, as the plain data of its JSON file. See docs/formats.md."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim.fitting.objective import left_out_of_the_loss
from jaxsim.fitting.saving import Origin
from jaxsim.model.errors import Argument, Message, ModelError
from jaxsim.population.diagnostics import residual_table
from jaxsim.population.parameters import omega_name
from jaxsim.population.search import Estimate
from jaxsim.population.study import Study
from jaxsim.version import __version__

KIND, FORMAT_VERSION = "population fit", 1
_NUDGE, _STRONG_CORRELATION, _MOST_NAMED = 1e-6, 0.95, 10

Record = dict[str, Any]


def make_record(
    origin: Origin,
    study: Study,
    found: Estimate,
    notes: Sequence[str],
    generator: np.random.Generator,
) -> Record:
    """With the individuals and the residuals, which take further solves."""
    sample, individuals = found.sample, found.sample.individuals
    population, subjects = individuals.population, study.conditional.subjects
    modes = individuals.modes(np.stack([sample.modes, sample.best_draws()]), tolerance=1e-4)
    etas = dict(zip(population.varies, (modes - population.mean).T, strict=True))
    own = study.individual_values(population, modes)
    own |= {f"eta.{x.name}": etas.get(x, np.zeros(len(modes))) for x in population.effects}
    residuals, unsolved = residual_table(study, sample, modes, generator)
    constant = left_out_of_the_loss(study.objective, study.seen)
    linearised = -(individuals.linearised_loss(modes) + constant) / 2
    estimates, correlation = _estimates(found)
    history = {name: [x.get(name, 0.0) for x in found.history] for name in estimates}
    history["loglik"] = [-(each["fit.loss"] + constant) / 2 for each in found.history]
    remarks = [*_cautions(found, correlation), *_unsolved(subjects, unsolved)]
    return {
        "kind": KIND,
        "format_version": FORMAT_VERSION,
        "versions": {"jaxsim": __version__},
        **origin._asdict(),
        "converged": found.failure is None,
        "loglik": history["loglik"][-1],
        "loglik_stderr": sample.loss_stderr / 2,
        "loglik_linearised": math.nan if study.seen.censored.any() else linearised,
        "effects": [each._asdict() for each in population.effects],
        "estimates": estimates,
        "errors": list(population.sizes),
        "notes": [*study.seen.notes, *notes, *remarks],
        "individuals": {"subject": list(subjects), **{x: y.tolist() for x, y in own.items()}},
        "residuals": residuals.to_dict("list"),
        "history": history,
        "vpc_seed": int(generator.integers(2**32)),
    }


def _estimates(found: Estimate) -> tuple[dict[str, Record], np.ndarray]:
    """Each with its error by the delta method; and the correlations of those that are searched."""
    parameters, point = found.sample.individuals.parameters, found.sample.individuals.point

    def reported(point: np.ndarray) -> np.ndarray:
        return np.array(list(parameters.reported(point).values()))

    nudges = _NUDGE * np.eye(len(point))
    slopes = np.array([reported(point + x) - reported(point - x) for x in nudges]).T / (2 * _NUDGE)
    spread = slopes @ found.covariance @ slopes.T
    errors = np.where(found.undetermined, np.inf, np.sqrt(np.diag(spread)))
    scales = np.where(parameters.bounds.logged(), "lognormal", "normal").tolist()
    by_name = dict(zip(parameters.bounds.names, scales, strict=True))
    by_name |= {x.name: x.distribution for x in parameters.effects if x.name in parameters.free}
    columns = zip(parameters.bounds.names, reported(point), errors, found.at_bound, strict=True)
    rows = {
        name: {
            "estimate": float(x),
            "stderr": float(y),
            "scale": by_name[name],
            "at_bound": bool(z),
        }
        for name, x, y, z in columns
    }
    for name in parameters.pairs:
        rows[name]["scale"] = "correlation"
    collapsed = {"estimate": 0.0, "stderr": math.inf, "scale": "lognormal", "at_bound": True}
    order = [*parameters.free, *map(omega_name, parameters.effects), *rows]
    with np.errstate(all="ignore"):
        return {name: rows.get(name, collapsed) for name in order}, spread / np.outer(
            errors, errors
        )


def _cautions(found: Estimate, correlation: np.ndarray) -> Iterator[str]:
    parameters = found.sample.individuals.parameters
    if found.failure:
        yield Message(
            f"The fit did not converge, so nothing here is reliable: {found.failure}. Try other "
            "starting values, fewer random effects, or more ",
            Argument("iterations"),
            ".",
        )
    for typical, gain in found.others:
        listed = ", ".join(f"{name} = {value:.3g}" for name, value in typical.items())
        yield (
            f"There is another maximum near {listed}, whose log-likelihood differs by about "
            f"{gain:+.1f}. To have that one, start there and bound this one out."
        )
    for each in parameters.effects:
        if each not in parameters.varies:
            yield (
                f"The variance of {each.name} collapsed to zero: the data show no difference in it "
                "among subjects. The other estimates are those without it."
            )
    names = parameters.bounds.names
    for name, at_bound, undetermined in zip(names, found.at_bound, found.undetermined, strict=True):
        if at_bound and name in parameters.pairs:
            yield f"{name} cannot be told from its limit, so one effect follows from the others."
        elif at_bound:
            yield f"{name} is on a bound, and was held there for the others' errors."
        elif undetermined:
            yield f"The data do not determine {name}."
    for i, j in zip(
        *np.nonzero(np.triu(np.abs(correlation) > _STRONG_CORRELATION, 1)), strict=True
    ):
        value = correlation[i, j]
        yield f"The estimates of {names[i]} and {names[j]} are strongly correlated ({value:+.3f})."


def _unsolved(subjects: Sequence[str], shares: np.ndarray) -> Iterator[str]:
    if shares.any():
        yield (
            f"Up to {shares.max():.1%} of the population's draws cannot be solved, for "
            f"{some_subjects(subjects, shares > 0)}. The likelihood counts those as impossible."
        )


def some_subjects(subjects: Sequence[str], chosen: np.ndarray) -> str:
    """The first few by name."""
    names = np.array(subjects)[chosen].tolist()
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return f"subject{'s' * bool(names[1:])} {', '.join(names[:_MOST_NAMED])}{more}"


def read_record(path: str | os.PathLike[str]) -> Record:
    """From a JSON file."""
    try:
        record = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or record.get("kind") != KIND:
        raise ModelError(f"{path} is not a whole population fit that was saved as .json")
    if record.get("format_version") != FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {record.get('format_version')}, and this jaxsim reads up "
            f"to {FORMAT_VERSION}; upgrade it"
        )
    return record
