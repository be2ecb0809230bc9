"""A fit's files: a CSV table of its estimates, or a JSON record. See docs/formats.md."""

import importlib.metadata
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax

from jaxsim.ensemble.keys import typed_key
from jaxsim.results.atomic import check_destination, replacing
from jaxsim.results.csv import write_table
from jaxsim.version import __version__

if TYPE_CHECKING:
    from jaxsim.fitting.result import Fit

FIT_SUFFIXES = (".csv", ".json")
_FORMAT_VERSION = 2


class Origin(NamedTuple):
    """What a fit was made from, as its JSON file records it."""

    model: str
    data: str | None  # the table's path; a DataFrame has none
    seed: int | None  # if the key is `jax.random.key(seed)`, for a seed below 2**32
    bounds: dict[str, tuple[float, float]]

    @classmethod
    def of(
        cls, model: str, data: object, free: Mapping[str, tuple[float, float]], key: jax.Array
    ) -> "Origin":
        """From a model's name, and the arguments of a fit."""
        high, low = map(int, jax.random.key_data(typed_key(key)))
        return cls(
            model=model,
            data=os.fspath(data) if isinstance(data, str | os.PathLike) else None,
            seed=low if high == 0 else None,
            bounds={name: (float(lower), float(upper)) for name, (lower, upper) in free.items()},
        )


def save_fit(fit: "Fit", origin: Origin, path: str | os.PathLike[str], profiles: bool) -> None:
    """Write the file that `Fit.save` describes."""
    import pandas

    suffix = check_destination(path, FIT_SUFFIXES)
    estimates = {name: _estimate(fit, name, profiles) for name in fit.params}
    if suffix == ".csv":
        rows = estimates | {name: {"estimate": size} for name, size in fit.error_sizes.items()}
        table = pandas.DataFrame([{"name": name, **row} for name, row in rows.items()])
        with replacing(path) as draft:
            write_table(table.assign(converged=fit.converged), draft)
        return
    packages = {name: importlib.metadata.version(name) for name in ("jax", "optax")}
    record = {
        "format_version": _FORMAT_VERSION,
        "versions": {"jaxsim": __version__, **packages},
        **origin._asdict(),
        "converged": fit.converged,
        "points": fit._sample.size,
        "loglik": fit.loglik,
        "loglik_stderr": fit.loglik_stderr,
        "chi2": fit.chi2,
        "deviance": fit.deviance,
        "parameters": estimates,
        "error_sizes": fit.error_sizes,
        "correlation": fit.correlation.to_dict(),
        "minima": fit.minima.to_dict("records"),
        "notes": fit.notes,
    }
    with replacing(path) as draft:
        write_json(record, draft)


def write_json(record: Mapping[str, object], path: Path, indent: int | None = 2) -> None:
    """A number that is not finite becomes `null`."""
    path.write_text(json.dumps(_finite(record), indent=indent) + "\n", encoding="utf-8")


def _estimate(fit: "Fit", name: str, with_interval: bool) -> dict[str, float | bool]:
    row = {"estimate": fit.params[name], "stderr": fit.stderr[name]}
    if with_interval:
        row["low"], row["high"] = fit.interval(name)
    return row | {"at_bound": name in fit.at_bound, "unidentified": name in fit.unidentified}


def _finite(value: object) -> object:
    """JSON has no infinity or NaN."""
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
