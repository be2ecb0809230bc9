"""Diffusion, decay and secretion of a field over one step.

With the grid's Laplacian L, and the agents' secretion s held for the step,

    c' = D L c - k c + s.

In the eigenvectors of L each mode decays on its own, so this is solved exactly, for any step.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.lattice.state import Context, World, get
from jaxsim.model.lattice.grid import BEYOND

_ROUNDINGS = 2


@functools.lru_cache(maxsize=16)
def _modes(side: int, boundary: str) -> tuple[np.ndarray, np.ndarray]:
    """The rates at which the modes of one axis die away, and the modes as columns."""
    links = np.eye(side, k=1) + np.eye(side, k=-1)
    if boundary == "periodic":
        links[0, -1] = links[-1, 0] = 1
    rates, modes = np.linalg.eigh(
        np.diag(links.sum(1) if boundary == "wall" else np.full(side, 2)) - links
    )
    # Exactly zero for the uniform mode, so that no step is long enough to lose mass.
    return np.where(rates < 1e-12, 0, rates), modes


def kinds_at_sites(world: World) -> jax.Array:
    cells = world.tables["cells"][:-BEYOND]
    return jnp.where(cells > 0, get(world.tables["kind"], cells - 1), 0)


def spread(context: Context, world: World) -> dict[str, jax.Array]:
    program, dtype, grid = context.program, context.dtype, context.program.grid
    if not program.fields:
        return {}
    axes = [_modes(side, edge) for side, edge in zip(grid.shape, grid.boundary, strict=True)]
    stiffness = functools.reduce(np.add.outer, [rates for rates, _ in axes]).astype(dtype)

    def transform(values: jax.Array, back: bool = False) -> jax.Array:
        values = values.reshape(grid.shape)
        for _, modes in axes:
            values = jnp.tensordot(
                values, modes.astype(dtype), ((0,), (int(back),)), precision="highest"
            )
        return values

    kinds, dt, fields = kinds_at_sites(world), float(program.dt), {}
    for name, field in program.fields.items():
        diffusion, decay = context.fixed(field.diffusion), context.fixed(field.decay)
        loss = (diffusion * stiffness + decay) * dt
        kept = jnp.where(loss > 0, -jnp.expm1(-loss) / jnp.where(loss > 0, loss, 1), 1)
        source = context.by_kind(field.secretion, kinds)
        new = transform(
            jnp.exp(-loss) * transform(world.fields[name]) + dt * kept * transform(source), True
        )
        # What is left far from a source is rounding, whose false peaks would attract agents.
        noise = _ROUNDINGS * jnp.finfo(dtype).eps * jnp.abs(new).max()
        new = jnp.where(jnp.abs(new) < noise, 0, new).ravel()
        new = jnp.maximum(new, jnp.minimum(world.fields[name].min(), 0))
        fields[name] = jnp.where(
            (diffusion >= 0) & (decay >= 0) & (source >= 0).all(), new, jnp.nan
        )
    return fields
