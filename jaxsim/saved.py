"""Results that were made earlier or elsewhere: loading them, and putting them together."""

import os
from collections.abc import Iterable
from typing import Any

from jaxsim.formats import host
from jaxsim.formats.loading import read_run
from jaxsim.formats.merging import merge_runs
from jaxsim.lattice.census import Census
from jaxsim.lattice_result import LatticeResult
from jaxsim.model.errors import ModelError
from jaxsim.result import Result
from jaxsim.solution import Solution
from jaxsim.ssa.trajectories import Trajectories


def load_result(path: str | os.PathLike[str]) -> Any:
    """The `Result`, `LatticeResult` or `Solution` that was saved in a `.nc` file.

    The model is not needed, and nothing in the file is run.
    """
    return _public(read_run(path))


def merge(results: Iterable[Result | LatticeResult]) -> Any:
    """What one call of `simulate` would give, from calls with adjoining ranges of replicates.

    They may come in any order. An overlap, a gap or any other difference is refused.
    """
    if not isinstance(results, Iterable) or isinstance(results, str):
        raise ModelError(f"merge takes a list of results, not {type(results).__name__}")
    runs = list(results)
    if not runs:
        raise ModelError("there are no results to merge")
    for run in runs:
        if not isinstance(run, Result | LatticeResult):
            hint = "; read it with load_result first" * isinstance(run, str | os.PathLike)
            raise ModelError(f"merge takes results of simulate, not {type(run).__name__}{hint}")
    return _public(merge_runs(runs))


def _public(run: host.Run) -> Result | LatticeResult | Solution:
    kinds: dict[type, Any] = {Trajectories: Result, Census: LatticeResult}
    return kinds.get(type(run), Solution)(**vars(run))
