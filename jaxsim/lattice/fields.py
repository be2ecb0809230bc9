"""The step of a lattice's fields while the agents stand still, and the choice of its solver.

A field whose loss is the same at every site may be solved in the modes of diffusion, at a cost
that does not grow with D dt as that of a series does. All other fields take `substeps`, each of
which sums a series.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsim.backend.hints import one_cpu_kernel
from jaxsim.lattice.coefficients import Coefficients
from jaxsim.lattice.diffusion import by_modes, sweeps_for, without_noise
from jaxsim.lattice.state import Context, World, kinds_at_sites
from jaxsim.lattice.substeps import Substeps, share_of
from jaxsim.model.lattice.definition import LatticeProgram, known_value

# Modes cost as much as one sweep of a series for so many sites along the grid's sides.
_SIDES_FOR_A_SWEEP = 30
_LONGEST_SIDE = 2048  # for modes, which are a dense matrix for each axis
_LONGEST_SIDE_IN_A_KERNEL = 256  # whose source lists that matrix


def _coupled(program: LatticeProgram) -> list[str]:
    """The fields whose laws read a field, and those that are read."""
    read = {name: each.reads & program.fields.keys() for name, each in program.fields.items()}
    return [name for name in read if read[name] or any(name in each for each in read.values())]


def _has_modes(program: LatticeProgram, name: str, in_kernel: bool = False) -> bool:
    """Whether the modes of diffusion can solve this field, and cost less than a series."""
    field, grid = program.fields[name], program.grid
    if not field.plain or name in _coupled(program) or grid.neighborhood == "hexagonal":
        return False
    diffusion = np.max(known_value(program.params, field.diffusion))
    sweeps = float(sweeps_for(4 * len(grid.shape) * diffusion * program.dt, np.float32))
    longest = _LONGEST_SIDE_IN_A_KERNEL if in_kernel else _LONGEST_SIDE
    return sum(grid.shape) < _SIDES_FOR_A_SWEEP * sweeps and max(grid.shape) <= longest


def spread(context: Context, world: World, dt: ArrayLike, audit: bool) -> tuple[World, jax.Array]:
    """The world with its fields advanced by `dt` and, if `audit`, whether their masses balance.

    A field is NaN if its rates are not valid.
    """
    program = context.program
    if not program.fields or not program.dt:
        return world, jnp.bool_(True)
    kinds, coupled = kinds_at_sites(world), _coupled(program)
    fields, taken, balanced = {}, dict(world.taken), jnp.bool_(True)
    groups = [coupled] if coupled else []
    for name, field in program.fields.items():
        if not _has_modes(program, name, context.form.thread):
            if name not in coupled:
                groups.append([name])
            continue
        diffusion, decay = context.fixed(field.diffusion), context.fixed(field.decay)
        source = context.by_kind(field.secretion, kinds)
        new = by_modes(program.grid, world.fields[name], diffusion, decay, source, dt)
        new = jnp.maximum(new, jnp.minimum(world.fields[name].min(), 0))
        valid = (diffusion >= 0) & (decay >= 0) & (source >= 0).all()
        fields[name] = jnp.where(valid, new, jnp.nan)
    for names in groups:
        run = functools.partial(Substeps(Coefficients(context, world, kinds, names), audit).run, dt)
        found = one_cpu_kernel(run, if_it_fits=True) if context.form.hinted else run()
        for name in names:
            new = found.values[name]
            new = without_noise(new) if program.fields[name].plain else new
            fields[name] = jnp.where(found.left > 0, jnp.nan, new).ravel()
        taken |= {name: taken[name] + amount for name, amount in found.taken.items()}
        balanced &= found.balanced
    return world._replace(fields=fields, taken=taken), balanced


def fastest_fading(context: Context, world: World) -> jax.Array:
    """The highest rate at which decay and uptake make a field forget where the agents were.

    Uptake counts for less where diffusion makes up for it.
    """
    names, rates = list(context.program.fields), []
    fields = Coefficients(context, world, kinds_at_sites(world), names)
    for name in names:
        equation, uptake, _ = fields.terms(name, fields.start)
        own = uptake.max() * share_of(uptake.max(), equation.norm(fields.grid))
        rates.append(context.fixed(fields.laws[name].decay) + own)
    return jnp.stack(rates).max()
