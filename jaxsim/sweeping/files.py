"""A sweep's rows as NetCDF or as a long CSV table."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.ensemble.names import FIRINGS
from jaxsim.formats import host
from jaxsim.formats.atomic import check_destination, replacing
from jaxsim.formats.netcdf import write_dataset
from jaxsim.formats.saving import WRITERS
from jaxsim.formats.tables import as_text
from jaxsim.sweeping.datasets import STATISTICS, as_grid, swept_titles
from jaxsim.sweeping.sets import Sets

if TYPE_CHECKING:
    import xarray

_CELLS_AT_ONCE = 1_000_000
_TABLED = ("path", "pending", "moments")


def save_sweep(data: "xarray.Dataset", sets: Sets, path: str | os.PathLike[str]) -> None:
    suffix = check_destination(path, WRITERS)
    with replacing(path) as draft:
        if suffix == ".nc":
            write_dataset(as_grid(data, sets), draft)
        else:
            _write_csv(data, sets, draft)


def _write_csv(data: "xarray.Dataset", sets: Sets, path: Path) -> None:
    import pandas

    # Formatting floats is slow, so each value of a set and each time is formatted once.
    labels = [name for name, each in data.coords.items() if each.attrs.get("role") == "label"]
    titles = ["set", *swept_titles(data, sets).values()]
    by_set = {title: data[title].values.astype(str).astype(object) for title in titles}
    by_set |= {
        str(name): np.array(list(map(as_text, data[name].values)), object) for name in labels
    }
    times = data["time"].values.astype(str).astype(object)
    columns, has_paths = _columns(data), data.attrs["save"] != "moments"
    rows_of_a_set = data.sizes["replicate"] if has_paths else 1
    total = len(sets) * rows_of_a_set
    step = max(1, _CELLS_AT_ONCE // (len(times) * (len(columns) + len(by_set))))
    with path.open("w", encoding="utf-8", newline="") as file:
        for first in range(0, total, step):
            rows = np.arange(first, min(first + step, total))
            index, replicate = np.divmod(np.repeat(rows, len(times)), rows_of_a_set)
            table = {
                **{title: values[index] for title, values in by_set.items()},
                **({"replicate": replicate} if has_paths else {}),
                "time": np.tile(times, len(rows)),
                **{title: each[first : first + step].ravel() for title, each in columns.items()},
            }
            pandas.DataFrame(table).to_csv(file, header=first == 0, index=False)


def _columns(data: "xarray.Dataset") -> dict[str, np.ndarray]:
    """Each as `(rows, times)`."""
    columns = {}
    for name, variable in data.data_vars.items():
        role, values = variable.attrs.get("role"), variable.values
        if role not in _TABLED or str(name).startswith(FIRINGS):
            continue
        if role == "moments":
            for index, statistic in enumerate(STATISTICS):
                for title, column in host.elements(str(name), values[:, index]).items():
                    columns[f"{title}.{statistic}"] = column
        else:
            columns |= host.elements(str(name), values.reshape(-1, *values.shape[2:]))
    return columns
