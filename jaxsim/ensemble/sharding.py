"""Several devices of one process running a job together, each on a chunk of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxsim.backend.hints import compile_for_cpu
from jaxsim.model.values import PyTree


@dataclass(frozen=True)
class DeviceGroup:
    """The devices that run a job, and how arrays and functions are placed on them.

    With several, every array has a leading axis that is sharded over them. With one there is no
    such axis, and functions are compiled as they are.
    """

    devices: tuple[Any, ...]

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def _leading(self) -> tuple[int, ...]:
        return (len(self.devices),) if self.devices[1:] else ()

    @property
    def _sharding(self) -> Any:
        if not self._leading:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(Mesh(np.array(self.devices), ("chunks",)), PartitionSpec("chunks"))

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        if not self._leading:
            return jax.jit(function, **options)

        def on_one(*arguments: Any) -> Any:
            found = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
            return jax.tree.map(lambda leaf: leaf[None], found)

        mesh, spec = self._sharding.mesh, self._sharding.spec
        mapped = jax.shard_map(on_one, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        return jax.jit(mapped, out_shardings=self._sharding, **options)

    def compile(self, function: Any, *examples: PyTree) -> Any:
        """Compile what `jit` gave, for what `examples` gave."""
        if self.on_cpu:
            return compile_for_cpu(function, *examples)
        return function.lower(*examples).compile()

    def examples(self, structure: Any, shapes: Sequence[tuple[Any, Any]]) -> Any:
        """What to compile for, given each leaf's shape and type on one device."""
        sharding = self._sharding
        return structure.unflatten(
            jax.ShapeDtypeStruct((*self._leading, *shape), dtype, sharding=sharding)
            for shape, dtype in shapes
        )

    def shapes_on_each(self, tree: PyTree) -> Any:
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[len(self._leading) :], leaf.dtype), tree
        )

    def stack(self, trees: Sequence[Any]) -> Any:
        """On the host, from a tree for each device."""
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees) if self._leading else trees[0]

    def unstack(self, tree: PyTree) -> list[Any]:
        if not self._leading:
            return [tree]
        return [jax.tree.map(lambda leaf, i=i: leaf[i], tree) for i in range(len(self.devices))]

    def place(self, trees: Sequence[Any]) -> Any:
        return jax.device_put(self.stack(trees), self._sharding)

    def share(self, tree: PyTree, index: int) -> Any:
        """One device's part. Of several, it is brought to the host."""
        if not self._leading:
            return tree
        return jax.tree.map(lambda leaf: np.asarray(self._shards(leaf)[index])[0], tree)

    def pick(self, wanted: Sequence[bool], new: Any, old: Any) -> Any:
        """`new` on the devices where it is wanted and `old` on the others, with nothing copied."""

        def assemble(first: jax.Array, second: jax.Array) -> jax.Array:
            choices = zip(wanted, self._shards(first), self._shards(second), strict=True)
            shards = [one if want else other for want, one, other in choices]
            return jax.make_array_from_single_device_arrays(first.shape, first.sharding, shards)

        return new if old is None else jax.tree.map(assemble, new, old)

    def _shards(self, array: jax.Array) -> list[jax.Array]:
        by_device = {shard.device: shard.data for shard in array.addressable_shards}
        return [by_device[device] for device in self.devices]
