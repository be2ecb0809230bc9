"""The numbers of a run, checked and put in the form that the tile reads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import clock
from jaxsim.ensemble.arguments import LARGEST_COUNT
from jaxsim.model.errors import ModelError
from jaxsim.model.values import Values, compute, is_traced
from jaxsim.ssa.plan import Lifted, Plan
from jaxsim.ssa.program import Numbers
from jaxsim.ssa.tile import Own


def gather(plan: Plan, values: Values, t0: Any, step_limit: Any) -> tuple[Own, tuple[bool, ...]]:
    """Every replicate's inputs, and which leaves of them have a row for each."""
    program, dtype = plan.program, plan.program.dtype

    def value_of(lifted: Lifted) -> Any:
        return compute(lifted.formula, values.by_name, t0)

    def varies(lifted: Lifted) -> bool:
        return not lifted.formula.names.isdisjoint(values.batched)

    for name, value in values.by_name.items():
        if name in values.overridden and not is_traced(value) and np.isnan(value).any():
            raise ModelError(f"{name!r} is NaN{_where(np.isnan(value), name in values.batched)}")
    constants = {key: _real(value_of(c), dtype, c.source) for key, c in plan.constants.items()}
    times = {key: clock.elapsed(value_of(t), t0, dtype, t.margin) for key, t in plan.times.items()}
    own = Own(
        Numbers(constants, times, clock.split(t0, dtype), step_limit),
        tuple(whole_count(values.by_name[name], name) for name in program.species),
        tuple(_real(values.by_name[name], dtype, repr(name)) for name in program.variables),
    )
    batched = Own(
        Numbers(
            {key: varies(lifted) for key, lifted in plan.constants.items()},
            {key: clock.Clock(*[varies(lifted)] * 2) for key, lifted in plan.times.items()},
            clock.Clock(False, False),
            False,
        ),
        tuple(name in values.batched for name in program.species),
        tuple(name in values.batched for name in program.variables),
    )
    return own, tuple(jax.tree.leaves(batched))


def _where(faulty: np.ndarray, batched: bool) -> str:
    return f" in replicate {np.argwhere(faulty)[0][0]}" if batched else ""


def _real(value: Any, dtype: str, source: str) -> Any:
    if is_traced(value):
        return value.astype(dtype)
    limits, size = np.finfo(dtype), np.abs(value)
    lost = (size > 0) & (size < limits.tiny) | (size > limits.max) & np.isfinite(size)
    if dtype == "float32" and lost.any():
        raise ModelError(
            f"{source} uses the number {value[lost].flat[0]:g}, which single precision cannot "
            'hold; pass precision="double"'
        )
    return value.astype(dtype)


def whole_count(value: Any, species: str) -> Any:
    """An initial count as int32. A traced one that is not a count becomes -1, and so fails."""
    module = jnp if is_traced(value) else np
    if module is jnp and jnp.issubdtype(value.dtype, jnp.integer):
        return jnp.where(value <= LARGEST_COUNT, value, -1).astype(jnp.int32)
    value = module.asarray(value, float)
    whole = module.round(value)
    with np.errstate(invalid="ignore"):
        rounding = 2.0**-22 if value.dtype == np.float32 else 1e-12
        is_whole = module.abs(value - whole) <= rounding * module.abs(whole)
    valid = is_whole & (whole >= 0) & (whole < (2.0**24 if rounding > 1e-12 else 2.0**31))
    if module is np and not valid.all():
        found = np.asarray(value)[~valid].flat[0]
        hint = ""
        if 0 < found < LARGEST_COUNT:
            hint = (
                " If the amounts of an imported model are in moles, load it with to_molecules=True."
            )
        raise ModelError(
            f"species {species!r} starts at {found:.15g}{_where(~valid, value.ndim > 0)}, but "
            f"a count must be a whole number from 0 to {LARGEST_COUNT:,}.{hint}"
        )
    return module.where(valid, whole, -1).astype(np.int32)
