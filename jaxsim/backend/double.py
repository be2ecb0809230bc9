"""Double precision inside a program that JAX runs in single.

`jax.enable_x64` holds only while code is traced. JAX may differentiate, transpose, map or lower
that code later, and would then round its 64-bit numbers. So the code is put in a primitive, each of
whose rules turns double precision on again, and gives another call of the same primitive.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsim.backend.devices import lowered_with_devices, tracing
from jaxsim.model.values import PyTree, is_traced

Tree = TypeVar("Tree")
Old = TypeVar("Old")
New = TypeVar("New")
Flat = Callable[..., list[jax.Array]]

_double = lowered_with_devices(Primitive("jaxsim_double"))
_double.multiple_results = True


def in_double(compute: Callable[[], Tree]) -> Tree:
    """`compute()` in double precision, whatever JAX's setting is now or later.

    Outside `jit` it runs at once, so that it can look at its values. JAX then transposes its
    operations in the caller's setting, which suits arithmetic, but not a matrix product or a
    gather: those belong in a jitted function that calls this.
    """
    with jax.enable_x64(True):
        return _as_one_call(compute) if tracing() else compute()


def narrowed(tree: Tree) -> Tree:
    """With JAX's double-precision arrays in single. NumPy's are left as they are."""

    def narrow(leaf: object) -> object:
        if isinstance(leaf, jax.Array) and leaf.dtype == np.float64:
            return leaf.astype(np.float32)
        return leaf

    return jax.tree.map(narrow, tree)


def _merged(whole: Sequence[Old], places: Sequence[int], new: Sequence[New]) -> list[Old | New]:
    return list((dict(enumerate(whole)) | dict(zip(places, new, strict=True))).values())


def _traced_places(leaves: Sequence[object]) -> list[int]:
    return [place for place, leaf in enumerate(leaves) if is_traced(leaf)]


def _typed(operands: Sequence[jax.Array], kinds: Sequence[np.dtype]) -> list[jax.Array]:
    """A NumPy array is single precision to a caller of `vmap` or `jvp`, but arrives in double."""
    pairs = zip(operands, kinds, strict=True)
    return [x if x.dtype == kind else x.astype(kind) for x, kind in pairs]


def _as_one_call(compute: Callable[[], Tree]) -> Tree:
    """Only what is traced goes in or comes out, so that JAX has no constant to round."""
    results = []

    def traced_results() -> list[jax.Array]:
        results.append(compute())
        return [leaf for leaf in jax.tree.leaves(results) if is_traced(leaf)]

    closed = jax.make_jaxpr(traced_results)()
    jaxpr, places = closed.jaxpr, _traced_places(closed.consts)
    kinds = tuple(jaxpr.constvars[place].aval.dtype for place in places)
    constants = [None if is_traced(each) else each for each in closed.consts]

    def function(*operands: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr, _merged(constants, places, _typed(operands, kinds)))

    operands = [closed.consts[place] for place in places]
    found = _double.bind(*operands, function=function, kinds=kinds, types=tuple(closed.out_avals))
    leaves, structure = jax.tree.flatten(results.pop())
    return jax.tree.unflatten(structure, _merged(leaves, _traced_places(leaves), found))


def _apply(*operands: jax.Array, function: Flat, **_: object) -> list[jax.Array]:
    with jax.enable_x64(True):
        return function(*operands)


def _lower(context: mlir.LoweringRuleContext, *operands: object, **params: object) -> PyTree:
    with jax.enable_x64(True):
        return mlir.lower_fun(_apply)(context, *operands, **params)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    function: Flat,
    kinds: Sequence[np.dtype],
    types: Sequence[ShapedArray],
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    """Two calls, of which the second is linear in the tangents and so can be transposed."""
    moving = [place for place, each in enumerate(tangents) if not isinstance(each, ad.Zero)]
    real = [place for place, each in enumerate(types) if jnp.issubdtype(each.dtype, jnp.floating)]

    def of_moving(*given: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        found = function(*_merged(primals, moving, given))
        return [found[place] for place in real], found

    def moving_part(values: Sequence[jax.Array]) -> list[jax.Array]:
        return _typed([values[place] for place in moving], [kinds[place] for place in moving])

    def linearized() -> tuple[Flat, list[jax.Array]]:
        return jax.linearize(of_moving, *moving_part(primals), has_aux=True)[1:]

    derivative, found = in_double(linearized)
    changes = in_double(lambda: derivative(*moving_part(tangents)))
    return found, _merged([ad.Zero(each.to_tangent_aval()) for each in types], real, changes)


def _transpose(
    changes: Sequence[jax.Array | ad.Zero], *operands: Any, function: Flat, **_: object
) -> list[jax.Array | None]:
    linear = [place for place, each in enumerate(operands) if ad.is_undefined_primal(each)]
    given = [place for place, each in enumerate(changes) if not isinstance(each, ad.Zero)]

    def of_linear(*vectors: jax.Array) -> list[jax.Array]:
        found = function(*_merged(operands, linear, vectors))
        return [found[place] for place in given]

    def transposed() -> Sequence[jax.Array]:
        transpose = jax.linear_transpose(of_linear, *(operands[place].aval for place in linear))
        return transpose([changes[place] for place in given])

    return _merged([None] * len(operands), linear, in_double(transposed))


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], function: Flat, **_: object
) -> tuple[list[jax.Array], list[int]]:
    found = in_double(lambda: jax.vmap(function, tuple(axes))(*operands))
    return found, [0] * len(found)


_double.def_impl(_apply)
_double.def_abstract_eval(lambda *_, types, **others: types)
mlir.register_lowering(_double, _lower)
ad.primitive_jvps[_double] = _jvp
ad.primitive_transposes[_double] = _transpose
batching.primitive_batchers[_double] = _batch
