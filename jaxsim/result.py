"""What `simulate` returns."""

from dataclasses import dataclass

import jax

from jaxsim.ensemble.outputs import Outputs


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Result(Outputs):
    """An ensemble's paths, read by name: `run["X"]` has the shape `(replicates, times)`."""
