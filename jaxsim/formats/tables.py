"""Results as CSV: a row for each replicate and time, and a column for each quantity."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.ensemble.outputs import Outputs
from jaxsim.formats.host import host_paths, host_times, saved_names, stored_names

if TYPE_CHECKING:
    import pandas

_CELLS_AT_ONCE = 1_000_000
_FORMULA_SIGNS = ("=", "+", "-", "@")


def write_csv(run: Outputs, path: Path) -> None:
    import pandas as pd

    names = saved_names(run)
    stored = stored_names(names)
    columns = {stored[name]: paths for name, paths in host_paths(run, names).items()}
    # Formatting floats is slow, so each time is formatted once.
    times = host_times(run).astype(str).astype(object)
    status = np.asarray(run.status)
    if status.any():
        columns["status"] = np.broadcast_to(status[:, None], (len(status), len(times)))
    step = max(1, _CELLS_AT_ONCE // (len(times) * (len(columns) + 2)))
    with path.open("w", encoding="utf-8", newline="") as file:
        for first in range(0, len(status), step):
            replicates = np.arange(first, min(first + step, len(status)))
            table = {
                "replicate": np.repeat(replicates, len(times)),
                "time": np.tile(times, len(replicates)),
                **{name: paths[first : first + step].ravel() for name, paths in columns.items()},
            }
            pd.DataFrame(table).to_csv(file, header=first == 0, index=False)


def write_table(table: "pandas.DataFrame", path: Path) -> None:
    """A table that holds users' text. A spreadsheet would take `-> M` for a formula."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_SIGNS)
        return f"'{cell}" if is_formula else cell

    table = table.apply(lambda column: column.map(as_text) if column.dtype.kind == "O" else column)
    table.rename(columns=as_text).to_csv(path, index=False)
