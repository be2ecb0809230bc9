"""What `jaxsim fit` saves."""

import importlib.metadata
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsim.fitting.estimates import Fit
from jaxsim.formats.atomic import replacing
from jaxsim.formats.tables import write_table
from jaxsim.version import __version__

SUFFIXES = (".csv", ".json")
_FORMAT_VERSION = 1


def save_fit(
    fit: Fit, intervals: Mapping[str, tuple[float, float]], about: Mapping[str, Any], path: Path
) -> None:
    """`about` says how the fit was made."""
    import pandas

    estimates = {
        name: {
            "estimate": value,
            "stderr": fit.stderr[name],
            **dict(zip(("low", "high"), intervals.get(name, ()), strict=False)),
            "at_bound": name in fit.at_bound,
            "unidentified": name in fit.unidentified,
        }
        for name, value in fit.params.items()
    }
    with replacing(path) as draft:
        if path.suffix.lower() == ".csv":
            rows = estimates | {name: {"estimate": size} for name, size in fit.error_sizes.items()}
            table = pandas.DataFrame([{"name": name, **row} for name, row in rows.items()])
            write_table(table.assign(converged=fit.converged), draft)
            return
        packages = {name: importlib.metadata.version(name) for name in ("jax", "optax")}
        record = {
            "format_version": _FORMAT_VERSION,
            "versions": {"jaxsim": __version__, **packages},
            **about,
            "converged": fit.converged,
            "points": len(fit.residuals),
            "chi2": fit.chi2,
            "deviance": fit.deviance,
            "parameters": estimates,
            "error_sizes": fit.error_sizes,
            "correlation": fit.correlation.to_dict(),
            "minima": fit.minima.to_dict("records"),
            "notes": fit.notes,
        }
        draft.write_text(json.dumps(_finite(record), indent=2) + "\n", encoding="utf-8")


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
