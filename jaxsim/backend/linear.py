"""A linear function with a transpose of its own, and how reverse mode is made safe and fast.

`jax.custom_vjp` would forbid forward mode, and `jax.custom_jvp` cannot say how to transpose a loop.
So the derivative of a solve is a primitive that does both.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxsim.backend import jaxprs
from jaxsim.backend.devices import lowered_with_devices

Tree = TypeVar("Tree")
Change = TypeVar("Change")
# A function of a list of fixed arrays and of one vector, in which it is linear.
Form = Callable[[list[jax.Array], jax.Array], jax.Array]
# Gives the form, from whether to transpose and for how many vectors it is about to be called.
# For None vectors, it gives one that JAX can differentiate by the fixed arrays too.
Forms = Callable[[bool, int | None], Form]

_linear = lowered_with_devices(Primitive("jaxsim_linear"))


def linear(
    forms: Forms, fixed: Sequence[jax.Array], vector: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """The function's value, which has this shape."""
    x64 = bool(jax.config.read("jax_enable_x64"))
    return _linear.bind(
        *fixed, vector, forms=forms, transposed=False, count=1, shape=shape, x64=x64
    )


def _apply(
    *operands: jax.Array, forms: Forms, transposed: bool, count: int | None, x64: bool, **_: object
) -> jax.Array:
    # This may be long after the call, when its precision is no longer in force.
    with jax.enable_x64(x64):
        return forms(transposed, count)(list(operands[:-1]), operands[-1])


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], **params: Any
) -> tuple[jax.Array, jax.Array]:
    moving = [index for index, each in enumerate(tangents) if not isinstance(each, ad.Zero)]
    if moving == [len(primals) - 1]:
        value = _linear.bind(*primals, **params)
        return value, _linear.bind(*primals[:-1], tangents[-1], **params)

    def apply(*given: jax.Array) -> jax.Array:
        operands = dict(enumerate(primals)) | dict(zip(moving, given, strict=True))
        return _apply(*operands.values(), **params)

    params["count"] = None
    return jax.jvp(apply, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(
    change: jax.Array | ad.Zero, *operands: Any, **params: object
) -> list[jax.Array | None]:
    *fixed, vector = operands
    params |= {"transposed": not params["transposed"], "shape": vector.aval.shape}
    found = None if isinstance(change, ad.Zero) else _linear.bind(*fixed, change, **params)
    return [*(None for _ in fixed), found]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    own, inner = list(axes[:-1]), params["forms"]
    # Vectors that share their fixed arrays may share the work too.
    sharing = size if all(axis is None for axis in own) else 1

    def forms(transposed: bool, count: int | None) -> Form:
        return jax.vmap(inner(transposed, count and count * sharing), (own, 0))

    vector = batching.bdim_at_front(operands[-1], axes[-1], size)
    params |= {"forms": forms, "shape": (size, *params["shape"])}
    return _linear.bind(*operands[:-1], vector, **params), 0


_linear.def_impl(_apply)
_linear.def_abstract_eval(lambda *given, shape, **_: jax.core.ShapedArray(shape, given[-1].dtype))
mlir.register_lowering(_linear, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _batch


@jax.jit
def _product(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.where((first == 0) | (second == 0), 0, first * second)


@jax.jit
def _quotient(above: jax.Array, below: jax.Array) -> jax.Array:
    return jnp.where(above == 0, 0, above / below)


def pulled_back(pullback: Callable[[Change], Tree], change: Change) -> Tree:
    """`pullback(change)`, in which zero times anything is zero.

    The branch that a `where` did not take may have an infinite slope. Forward mode drops that, and
    plain reverse mode makes it NaN.
    """

    def replacement(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
        found = {"mul": _product, "div": _quotient}.get(equation.primitive.name)
        return found if found and jaxprs.array_type(equation.outvars[0]).dtype.kind == "f" else None

    return jaxprs.with_replacements(lambda: pullback(change), replacement)
