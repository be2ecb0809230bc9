"""What the layers above read of a result, beyond what its users can.

These are functions so that they stay out of a result's public interface.
"""

from collections.abc import Sequence

import numpy as np

from jaxsim.model.values import Array, array_module
from jaxsim.results.base import Run
from jaxsim.results.names import ModelNames
from jaxsim.results.result import Result, Solution


def model_names(run: Run) -> ModelNames:
    """What a result knows of its model, such as its title."""
    return run._model


def has_rows(run: Run) -> bool:
    """Whether its arrays have a leading axis of replicates or members."""
    return run._has_rows


def has_state(run: object) -> bool:
    """Whether it is a run that can be continued."""
    return isinstance(run, Result) and run._state is not None


def host_paths(run: Run, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each quantity in NumPy, as `(rows, times)` and then any axes of its own."""
    return run._host_paths(names)


def stop_times(run: Run) -> np.ndarray | None:
    """When an event stopped each row; None if the model has no event that stops it."""
    times = run._by_row().get("stopped_at")
    return None if times is None else np.atleast_1d(times)


def nan_after_failure(solution: Solution) -> Array:
    """Zero at each output of each member; from a failure on NaN, and so is its derivative."""
    return 0 * array_module(solution._values).asarray(solution._values)[..., :1]


def run_in_start(solution: Solution) -> Array:
    """When the run-in of each member of a solve with steady doses began."""
    assert solution._began is not None
    return solution._began
