"""The arrays that a run of a lattice model returns, read by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim.ensemble.arguments import LARGEST_COUNT
from jaxsim.ensemble.outputs import constant_paths, moments, recorded_outputs, static
from jaxsim.lattice.model import Model
from jaxsim.lattice.program import TALLIES
from jaxsim.lattice.rules import label
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown


@dataclass(frozen=True, eq=False, repr=False)
class Census:
    """The paths of an ensemble of lattices.

    Attributes:
        times: The output times.
        status: A `Status` for each replicate; 0 is success.
        key: The key of the run.
        t0: The start time.
        params: Each parameter's value, with a leading axis if it differs by replicate.
        precision: "single" or "double".
    """

    times: Any
    status: jax.Array
    key: jax.Array
    t0: Any
    params: Mapping[str, Any]
    _initial: Mapping[str, Any]
    _outputs: Mapping[str, Any]
    _recorded: jax.Array
    precision: str = static()
    _model: Model = static()
    _batched: frozenset[str] = static()

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(self._model.initial)

    @property
    def names(self) -> tuple[str, ...]:
        """The kinds, the state, any fields that were saved, and the totals of births and so on."""
        reals = [
            name
            for name in (*self._model.state, *self._model.fields)
            if name in self._outputs["reals"]
        ]
        return (*self.kinds, *reals, *TALLIES)

    def __contains__(self, name: str) -> bool:
        return name in self.names or name in self.params

    def __getitem__(self, name: str) -> jax.Array:
        """One quantity, as `(replicates, times)` and then any axes of its own."""
        if name in self.kinds:
            return self._outputs["counts"][..., self.kinds.index(name)]
        if name in TALLIES:
            return self._outputs["tallies"][..., TALLIES.index(name)]
        if name in self.names:
            return self._outputs["reals"][name]
        if name in self._model.fields:
            raise UnknownNameError(f'the field {name!r} was not kept; simulate with save="grids"')
        if name not in self.params:
            raise UnknownNameError(describe_unknown("name", name, [*self.names, *self.params]))
        return constant_paths(self.params[name], self._valid(), 1 if name in self._batched else 2)

    def _valid(self) -> jax.Array:
        return recorded_outputs(self._recorded, self._outputs["counts"].shape[-2])

    @property
    def grids(self) -> jax.Array:
        """`(replicates, times, *shape)`: 0 is empty or an obstacle, and kinds count from 1."""
        if "grids" not in self._outputs:
            raise ModelError('the grids were not kept; simulate with save="grids"')
        return self._outputs["grids"]

    def firings(self, rule: str) -> jax.Array:
        """How often the rules with this name have been followed so far: `(replicates, times)`."""
        labels = [label(each) for each in self._model._program.rules]
        if rule not in labels:
            raise UnknownNameError(describe_unknown("rule", rule, labels))
        return self._total([index for index, each in enumerate(labels) if each == rule])

    @property
    def events(self) -> jax.Array:
        """How many rules each replicate followed in all."""
        return self._total(list(range(len(self._model._program.rules))))[..., -1]

    def _total(self, rules: list[int]) -> jax.Array:
        total = jnp.zeros(self._valid().shape, jnp.int32)
        for index in rules:
            total += jnp.minimum(
                self._outputs["tallies"][..., len(TALLIES) + index],
                LARGEST_COUNT - jnp.maximum(total, 0),
            )
        return jnp.where(self._valid(), total, -1)

    def mean(self, name: str) -> jax.Array:
        """The mean over replicates at each time; NaN once any replicate has failed."""
        return moments(self[name], self._valid(), 0)[0]

    def std(self, name: str, ddof: int = 0) -> jax.Array:
        """The standard deviation over replicates at each time; NaN once any has failed."""
        return moments(self[name], self._valid(), ddof)[1]

    def __repr__(self) -> str:
        replicates, times = self._outputs["counts"].shape[-3:-1]
        name = self._model.name
        return f"<{type(self).__name__} of {name!r}: {replicates} replicates, {times} times>"
