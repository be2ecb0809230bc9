"""Guards for laws whose powers can leave the range of single precision, as a Hill law's do.

A term that overflows or underflows is harmless in `1 / (1 + x^n)`. It is not harmless beside
another number of extreme size, and there the law gives NaN, which stops the run.
"""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp

from jaxsim.model.expression import Expression, name, rewrite, substitute

_EXTREME = 1e30
_STEEP = frozenset(["power", "exp"])


def guarded(law: Expression, sums: Collection[str] = ()) -> Expression:
    """`sums` name a table's branches, which hold the fixed factors of their reactions."""
    if law.operators.isdisjoint(_STEEP):
        return law
    checked = {each: Expression("guarded multiply", (name(each),)) for each in sums}
    return substitute(_guarded(law), checked)


def _guarded(law: Expression) -> Expression:
    def rule(node: Expression) -> Expression | None:
        if node.operators.isdisjoint(_STEEP):
            return node
        if f"guarded {node.operator}" in GUARDS:
            return Expression(f"guarded {node.operator}", tuple(map(_guarded, node.operands)))
        return None

    return rewrite(law, rule)


def _divide(above: jax.Array, below: jax.Array) -> jax.Array:
    if above.dtype != jnp.float32:
        return above / below
    lost = (jnp.abs(below) < 1 / _EXTREME) | (jnp.abs(above) > _EXTREME) & jnp.isinf(below)
    return jnp.where(lost & (below != 0), jnp.nan, above / below)


def _multiply(first: jax.Array, *others: jax.Array) -> jax.Array:
    """A product's fixed factors are gathered in the first."""
    if first.dtype == jnp.float32:
        first = jnp.where(jnp.abs(first) > _EXTREME, jnp.nan, first)
    for factor in others:
        first = first * factor
    return first


GUARDS: dict[str, Callable[..., jax.Array]] = {
    "guarded divide": _divide,
    "guarded multiply": _multiply,
}
