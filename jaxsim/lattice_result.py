"""What `simulate` returns for a lattice model."""

from dataclasses import dataclass

import jax

from jaxsim.lattice.census import Census


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LatticeResult(Census):
    """An ensemble of lattices, read by name: `run["tumor"]` is `(replicates, times)` counts."""
