"""What `solve` returns."""

from dataclasses import dataclass

import jax

from jaxsim.dde.curves import Curves


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Solution(Curves):
    """A solution, read by name: `sol["x"]` has the shape `(times,)`, or `(members, times)`."""
