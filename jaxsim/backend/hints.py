"""What XLA has to be told to make a loop fast on a CPU."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsim.backend import jaxprs

Tree = TypeVar("Tree")
Stage = Callable[[Callable[[], Any]], Any]

# Accepted only by an outermost `jit`. A CPU without such vectors uses the widest that it has.
# Chunks already use every core, and an operation split over threads cannot be part of one kernel.
CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


# What XLA:CPU turns into plain loops, with no call to a library or to its own runtime.
_PLAIN = frozenset(
    """abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh broadcast_in_dim
    cbrt ceil clamp closed_call concatenate cond convert_element_type copy cos cosh custom_jvp_call
    div dynamic_slice dynamic_update_slice eq erf erfc exp exp2 expm1 floor gather ge gt integer_pow
    iota is_finite jit le le_to lgamma log log1p logistic lt lt_to max min mul ne neg not or pad pow
    reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt
    scan select_n sign sin sinh slice split sqrt square squeeze stack stop_gradient sub tan tanh
    transpose unstack while xor bitcast_convert_type complex imag real shift_left
    shift_right_arithmetic shift_right_logical optimization_barrier xla_metadata_value""".split()  # noqa: SIM905
)


def fits_one_kernel(equations: Iterable[Any]) -> bool:
    return all(equation.primitive.name in _PLAIN for equation in equations)


def unsplit_lanes(operations: int, bytes_read: int) -> int:
    """The most lanes of such work that XLA leaves whole where `CPU_OPTIONS` cannot be given."""
    lanes = 200_000 // (operations + 10 * bytes_read)
    return 1 << max(lanes.bit_length() - 1, 0)


def one_cpu_kernel(compute: Callable[[], Tree], if_it_fits: bool = False) -> Tree:
    """Have XLA:CPU compile `compute`, loops included, as one piece of machine code.

    Without the hint each operation of a loop body is dispatched alone. The attribute is internal
    to XLA: results never depend on it, and a test notices if it stops working. Keep scatter,
    sort and callbacks out of `compute`.
    """
    jaxpr, inputs, shapes = jaxprs.trace(compute)
    # Hidden, or XLA would move a constant into the kernel and leave its input unread.
    inputs = [jax.lax.optimization_barrier(x) if x.size else jnp.asarray(x) for x in inputs]

    def with_witness() -> tuple[Tree, Any]:
        # JAX 0.10 aborts the process if optimisation leaves an input of the kernel unread.
        firsts = [jnp.real(x[(0,) * x.ndim]).astype(jnp.float32) for x in inputs if x.size]
        results = jax.core.eval_jaxpr(jaxpr, inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results), sum(firsts)

    if if_it_fits and not fits_one_kernel(jaxprs.nested(jaxpr.eqns)):
        return with_witness()[0]
    return jax.lax.optimization_barrier(stored_once(with_witness))[0]


def stored_once(compute: Callable[[], Tree]) -> Tree:
    """Within `one_cpu_kernel`, keep a costly value that XLA would compute again for each reader."""
    # Tagging the result marks this call alone; as a context, the hint would also stop every
    # `jnp.where` inside from being fused.
    return set_xla_metadata(jax.jit(compute)(), xla_cpu_small_call="true", inlineable="false")


def inline(compute: Callable[[], Tree]) -> Tree:
    """What stands for `stored_once` on an accelerator, which fuses best when left alone."""
    return compute()
