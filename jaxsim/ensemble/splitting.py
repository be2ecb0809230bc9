"""Under a caller's `jit`, gives each device its own rows of a batch that is sharded over several.

XLA cannot tell that the members in a job's loops and kernels are independent. Left to itself, it
would gather the whole batch onto every device, and have each do all of the work.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsim.backend.devices import tracing
from jaxsim.model.values import PyTree

Found = TypeVar("Found")
_Flat = Callable[..., list[jax.Array]]


def split_by_rows(function: Callable[..., Found], mapped: PyTree, *arguments: PyTree) -> Found:
    """`function(rows, *arguments)`, where `rows` is how many the `mapped` leaves have on a device.

    Every result has as many rows, and each depends on the same row of those leaves alone.
    """
    (leaves, structure), flags = jax.tree.flatten(arguments), jax.tree.leaves(mapped)
    size, x64 = len(leaves[flags.index(True)]), jax.config.read("jax_enable_x64")
    may_be_sharded = jax.device_count() > 1 or jax.sharding.get_abstract_mesh().explicit_axes
    if not (may_be_sharded and size and tracing()):
        return function(size, *arguments)
    returned = []

    def on_a_device(*leaves: jax.Array) -> list[jax.Array]:
        with jax.enable_x64(x64):  # XLA asks for this while it compiles.
            rows = len(leaves[flags.index(True)])
            found = function(rows, *jax.tree.unflatten(structure, leaves))
        returned.append(jax.tree.structure(found))
        return jax.tree.leaves(found)

    found = _split(on_a_device, flags, leaves)
    return jax.tree.unflatten(returned[0], found)


def in_callers_mesh(found: Found) -> Found:
    """A kernel's results name no mesh in their types, and `vmap` over explicit axes needs one."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.reshard(found, PartitionSpec()) if explicit else found


def _split(function: _Flat, flags: Sequence[bool], leaves: Sequence[jax.Array]) -> list[jax.Array]:
    """A mesh with explicit axes shows the sharding in an array's type. Otherwise XLA chooses it."""
    shardings = [jax.typeof(leaf).sharding for leaf in itertools.compress(leaves, flags)]
    if explicit := next((each for each in shardings if each.spec[0] is not None), None):
        rows = PartitionSpec(explicit.spec[0])
        specs = tuple(rows if flag else PartitionSpec() for flag in flags)
        placed = [
            jax.reshard(x, explicit.update(spec=y)) for x, y in zip(leaves, specs, strict=True)
        ]
        options = {"mesh": explicit.mesh, "in_specs": specs, "out_specs": rows}
        return jax.shard_map(function, **options, check_vma=False)(*placed)

    # Jitted, since a partitioned function may not close over arrays.
    jitted = jax.jit(function)
    partitioned = custom_partitioning(lambda *leaves: jitted(*leaves))
    partitioned.def_partition(
        functools.partial(_partition, jitted, flags), sharding_rule=functools.partial(_rule, flags)
    )
    split = jax.custom_batching.custom_vmap(lambda *leaves: partitioned(*leaves))

    @split.def_vmap
    def by_outer_rows(size: int, outer: Sequence[bool], *leaves: jax.Array) -> PyTree:
        mapped = jax.vmap(function, tuple(0 if flag else None for flag in outer))
        found = _split(mapped, outer, leaves) if size else mapped(*leaves)
        return found, [True] * len(found)

    return split(*leaves)


def _rule(flags: Sequence[bool], mesh: Mesh, operands: PyTree, results: PyTree) -> PyTree:
    """In the notation of `einsum`: the rows are one axis, and no other may be sharded."""
    others: list[str] = []

    def axes(rank: int, has_rows: bool) -> str:
        names = [f"a{len(others) + axis}" for axis in range(rank - has_rows)]
        others.extend(names)
        return " ".join(["rows"] * has_rows + names)

    given = ", ".join(axes(x.rank, flag) for x, flag in zip(operands, flags, strict=True))
    made = ", ".join(axes(x.rank, True) for x in results)
    return f"{given} -> {made}", {"need_replication_factors": tuple(others)}


def _partition(
    function: _Flat, flags: Sequence[bool], mesh: Mesh, operands: PyTree, results: PyTree
) -> PyTree:
    """The function of a device, and the shardings of its results and its operands."""
    own = list(itertools.compress(operands, flags))
    axes = (x.sharding.spec[0] for x in own if isinstance(x.sharding, NamedSharding))
    whole = NamedSharding(mesh, PartitionSpec())
    rows = NamedSharding(mesh, PartitionSpec(next(filter(None, axes), None)))
    return mesh, function, [rows] * len(results), tuple(rows if x else whole for x in flags)
