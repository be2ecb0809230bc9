"""A function of one replicate, traced for a kernel that takes its single numbers as few arrays.

A model may have hundreds of parameters. One buffer for each would be slow to pass, and a card's
kernel cannot take so many.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxsim.backend import jaxprs
from jaxsim.backend.compilers import CompilerError
from jaxsim.backend.hints import without_hints
from jaxsim.backend.operations import Untranslatable
from jaxsim.backend.statements import ThreadCode
from jaxsim.backend.translation import translate
from jaxsim.backend.writer import Unrolling
from jaxsim.model.values import Array

Row = tuple[tuple[int, ...], np.dtype, bool]  # a leaf's shape, type, and whether it is mapped
_FEWEST_JOINED = 8


def rows_of(leaves: Sequence[Array], mapped: Sequence[bool]) -> tuple[Row, ...]:
    """What one replicate sees of each leaf."""
    return tuple([(x.shape[own:], x.dtype, own) for x, own in zip(leaves, mapped, strict=True)])


@dataclass(frozen=True)
class Packing:
    """How a kernel takes the leaves of a function's arguments, and the types of its results."""

    apart: list[int]  # the leaves that have a buffer each
    joined: list[list[int]]  # those that share one
    results: list[jax.ShapeDtypeStruct]
    returned: PyTreeDef

    def buffers(self, leaves: Sequence[Array], xp: ModuleType) -> list[Array]:
        """The kernel's arguments, with NumPy or `jax.numpy`. Empty arrays are left out."""
        stack = np.array if xp is np else jnp.stack
        joined = [stack([leaves[i] for i in each]).T for each in self.joined]
        return [x for x in [leaves[i] for i in self.apart] + joined if x.size]

    def call(
        self,
        launch: Callable[[list[jax.ShapeDtypeStruct]], Callable[..., Sequence[jax.Array]]],
        count: int,
        leaves: Sequence[Array],
    ) -> object:
        """The results of so many replicates. `launch` makes XLA's call from their types."""
        results = [jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x in self.results]
        call = launch([each for each in results if each.size])
        found = iter(call(np.int32(count), *self.buffers(leaves, jnp)))
        return jax.tree.unflatten(
            self.returned, [next(found) if x.size else jnp.zeros_like(x) for x in results]
        )


def packed(
    function: Callable[..., object],
    structure: PyTreeDef,
    rows: Sequence[Row],
    in_place: int,
    unrolling: Unrolling,
) -> tuple[Packing, ThreadCode]:
    """The code of a function whose arguments have this structure, and how to call it.

    The first `in_place` leaves are a state, which the first results replace.
    """
    alike = collections.defaultdict(list)
    for index, row in enumerate(rows):
        if index >= in_place and row[0] == ():
            alike[row].append(index)
    joined = [each for each in alike.values() if len(each) >= _FEWEST_JOINED]
    apart = sorted(set(range(len(rows))).difference(*joined))
    buffers = [rows[i] for i in apart] + [((len(each),), *rows[each[0]][1:]) for each in joined]

    def unpacked(*given: jax.Array) -> object:
        leaves = dict(zip(apart, given, strict=False))
        for indexes, whole in zip(joined, given[len(apart) :], strict=True):
            leaves |= zip(indexes, jnp.unstack(whole), strict=True)
        return function(*jax.tree.unflatten(structure, [leaves[i] for i in range(len(rows))]))

    examples = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, _ in buffers]
    with without_hints(), jaxprs.quickly():
        jaxpr, shapes = jaxprs.trace_plainly(unpacked, *examples)
        try:
            code = translate(jaxpr, [x[2] for x in buffers], in_place, unrolling)
        except Untranslatable:
            raise
        except Exception as error:  # JAX changes its primitives, and XLA's form still works.
            raise CompilerError(f"a kernel could not be written ({error!r})") from error
    results, returned = jax.tree.flatten(shapes)
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    return Packing(apart, joined, types, returned), code
