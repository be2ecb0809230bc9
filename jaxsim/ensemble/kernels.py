"""What XLA has to be told to make a loop fast, kept in one place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

Tree = TypeVar("Tree")

# Accepted only by an outermost `jit`. A CPU without such vectors uses the widest that it has.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def one_cpu_kernel(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Have XLA:CPU compile `function`, loops included, as one piece of machine code.

    Without the hint each operation of a loop body is dispatched alone. The attribute is internal
    to XLA: results never depend on it, and a test notices if it stops working. Keep scatter,
    sort and callbacks out of `function`.
    """

    @functools.wraps(function)
    def hinted(*arguments: Any) -> Tree:
        with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
            return jax.jit(function)(*arguments)

    return hinted


def choose(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """`where` over two trees, with `condition` along the leading axes of every leaf."""

    def pick(first: Any, second: Any) -> jax.Array:
        rank = max(jnp.ndim(first), jnp.ndim(second), jnp.ndim(condition))
        mask = jnp.expand_dims(condition, range(jnp.ndim(condition), rank))
        return first if first is second else jnp.where(mask, first, second)

    return jax.tree.map(pick, if_true, if_false)
