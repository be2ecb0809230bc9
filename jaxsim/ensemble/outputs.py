"""The arrays that a run returns, read by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim.model.definition import Definition, find_channel
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.model.evaluation import JUMPS, evaluate


def static() -> Any:
    return field(metadata={"static": True})


@dataclass(frozen=True, eq=False, repr=False)
class Outputs:
    """The paths of an ensemble.

    Attributes:
        times: The output times.
        events: How many reactions, initiations and completions each replicate carried out.
        status: A `Status` for each replicate; 0 is success.
        key: The key of the run.
        t0: The start time.
        params: Each parameter's value at `t0`, with a leading axis if it differs by replicate.
        initial: Each species' count at `t0`, likewise.
        precision: "single" or "double".
    """

    times: Any
    events: jax.Array
    status: jax.Array
    key: jax.Array
    t0: Any
    params: Mapping[str, Any]
    initial: Mapping[str, Any]
    _pending: Mapping[str, Any]  # completion times at `t0`, as they were given
    _doses: tuple[Mapping[str, Mapping[str, Any]], ...]  # each as {species: its numbers}
    _counts: jax.Array  # (replicates, times, species and then delayed reactions)
    _variables: jax.Array  # (replicates, times, variables)
    _recorded: jax.Array  # (replicates,): how many outputs came before a failure
    precision: str = static()
    _definition: Definition = static()
    _batched: frozenset[str] = static()

    @property
    def species(self) -> tuple[str, ...]:
        return self._definition.species

    @property
    def names(self) -> tuple[str, ...]:
        """Everything that can change in a run: species, rules, and parameters that events set."""
        return (*self.species, *self._definition.rules, *self._definition.variables)

    def __contains__(self, name: str) -> bool:
        return name in self._definition.start

    def __getitem__(self, name: str) -> jax.Array:
        """The paths of one quantity, as `(replicates, times)`."""
        definition = self._definition
        if name not in self:
            raise UnknownNameError(describe_unknown("name", name, definition.start))
        if name in definition.species:
            return self._counts[..., definition.species.index(name)]
        dtype = jnp.result_type(float)
        if name in definition.variables:
            values = jnp.asarray(self._variables, dtype)[..., definition.variables.index(name)]
        elif name in definition.rules:
            values = self._rule(name, dtype)
        else:
            return constant_paths(
                self.params[name], self._valid(), 1 if name in self._batched else 2
            )
        return jnp.where(self._valid(), values, jnp.nan)

    def pending(self, name: str) -> jax.Array:
        """How many completions of a delayed reaction are still to come: `(replicates, times)`."""
        index = find_channel(self._definition.delayed, name, "delayed reaction")
        return self._counts[..., len(self.species) + index]

    def _valid(self) -> jax.Array:
        return recorded_outputs(self._recorded, self._counts.shape[-2])

    def _rule(self, name: str, dtype: Any) -> jax.Array:
        rule = self._definition.rules[name]
        if dtype != jnp.float64 and not rule.operators.isdisjoint(JUMPS):
            with jax.enable_x64(True):
                return self._rule(name, jnp.float64).astype(dtype)
        time = jnp.asarray(self.times, dtype)[..., None, :]
        return evaluate(rule, {read: self[read] for read in rule.names}, time, jnp, dtype)

    def concentration(self, name: str) -> jax.Array:
        """A species' amount divided by the size of its compartment."""
        amount = self[name]
        if name not in self._definition.compartments:
            raise ModelError(f"{name!r} is in no compartment, so it has no concentration")
        volume = self[self._definition.compartments[name]]
        return jnp.where(self._valid(), amount.astype(volume.dtype) / volume, jnp.nan)

    def mean(self, name: str) -> jax.Array:
        """The mean over replicates at each time; NaN once any replicate has failed."""
        return moments(self[name], self._valid(), 0)[0]

    def std(self, name: str, ddof: int = 0) -> jax.Array:
        """The standard deviation over replicates at each time; NaN once any has failed."""
        return moments(self[name], self._valid(), ddof)[1]

    def __repr__(self) -> str:
        replicates, times = self._counts.shape[-3:-1]
        return (
            f"<{type(self).__name__} of {self._definition.name!r}: "
            f"{replicates} replicates, {times} times>"
        )


def recorded_outputs(recorded: jax.Array, outputs: int) -> jax.Array:
    """Which outputs came before a failure, given how many did."""
    numbers = jnp.arange(outputs, dtype=jnp.int32)
    return jnp.expand_dims(numbers, range(recorded.ndim)) < recorded[..., None]


def constant_paths(value: Any, valid: jax.Array, lacking: int) -> jax.Array:
    """A value that lacks the last axes of `valid`, spread over them; NaN where it is not valid."""
    value = jnp.expand_dims(jnp.asarray(value, float), range(valid.ndim - lacking, valid.ndim))
    return jnp.where(jnp.expand_dims(valid, range(valid.ndim, value.ndim)), value, jnp.nan)


@jax.jit(static_argnums=2)
def moments(values: jax.Array, valid: jax.Array, ddof: int) -> tuple[jax.Array, jax.Array]:
    axis, dtype = valid.ndim - 2, jnp.result_type(float)
    valid = jnp.expand_dims(valid, range(valid.ndim, values.ndim))
    # Counts are centred while they are integers, so that large ones keep their last digits.
    first = jax.lax.slice_in_dim(values, 0, 1, axis=axis)
    centred = jnp.where(valid, (values - first).astype(dtype), jnp.nan)
    return first.squeeze(axis).astype(dtype) + centred.mean(axis), centred.std(axis, ddof=ddof)
