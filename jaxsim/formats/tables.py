"""Results as CSV: a row for each replicate and time, and a column for each quantity."""

from pathlib import Path

import numpy as np

from jaxsim.ensemble.outputs import Outputs
from jaxsim.formats.host import host_paths, host_times, stored_names

_CELLS_AT_ONCE = 1_000_000


def write_csv(run: Outputs, path: Path) -> None:
    import pandas as pd

    stored = stored_names(run.names)
    columns = {stored[name]: paths for name, paths in host_paths(run, run.names).items()}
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
