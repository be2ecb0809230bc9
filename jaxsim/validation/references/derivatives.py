"""Derivatives of exact answers, which are computed on the host and then handed to JAX."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.model.errors import ModelError
from jaxsim.model.values import Array, as_numbers, is_traced
from jaxsim.validation.references.chain import Chain, Nearby


class Slopes(NamedTuple):
    """The chances and their derivatives, as `(times, 1 + parameters, states)`.

    The methods give derivatives as `(parameters, times, ...)`.
    """

    chain: Chain
    near: Nearby
    times: np.ndarray
    states: np.ndarray
    chances: np.ndarray

    def moments(self, name: str) -> np.ndarray:
        """Of the mean, and of the SD. That of a value which is certain is taken as zero."""
        found = np.zeros((2, len(self.near.steps), len(self.times)))
        for index, (time, rows) in enumerate(zip(self.times, self.chances, strict=True)):
            likely = rows.any(0)
            chances, slopes = rows[0, likely], rows[1:, likely]
            formulas = [self.chain.quantities[name]]
            read = self.chain.read_nearby(formulas, self.states[likely], self.near, time)
            values = self.near.with_slopes(read[:, 0])
            offsets = values[0] - values[0, chances.argmax()]
            offsets -= chances @ offsets
            found[0, :, index] = slopes @ offsets + values[1:] @ chances
            if sd := np.sqrt(chances @ offsets**2):
                found[1, :, index] = (
                    slopes @ offsets**2 / 2 + values[1:] @ (chances * offsets)
                ) / sd
        return found

    def distribution(self, names: Sequence[str], counts: Sequence[np.ndarray]) -> np.ndarray:
        """Of the joint chances of these ranges of counts."""
        shape = tuple(map(len, counts))
        columns = [self.chain.species.index(name) for name in names]
        places = self.states[:, columns] - [each[0] for each in counts]
        inside = ((places >= 0) & (places < shape)).all(1)
        found = np.zeros((*shape, len(self.near.steps), len(self.times)))
        np.add.at(found, tuple(places[inside].T), self.chances[:, 1:, inside].T)
        return np.moveaxis(found, (-2, -1), (0, 1))


def known_value(value: Array) -> Array:
    """The number at which `jax.grad` is differentiating."""
    known = jax.lax.stop_gradient(value)
    if is_traced(known):
        raise ModelError(
            "exact does not run under jit or vmap, since its states depend on the values; it "
            "takes arrays of parameters, and jax.grad"
        )
    return as_numbers(known, "a parameter")


def with_derivatives(found: np.ndarray, slopes: np.ndarray, traced: Sequence[Array]) -> jax.Array:
    """`found[member]`, whose derivative by `traced[i]` is `slopes[member, i]`."""
    result = jnp.asarray(found)
    for index, value in enumerate(traced):
        move = _displacement(value).reshape(-1, *[1] * (found.ndim - 1))
        result += move.astype(result.dtype) * jnp.asarray(slopes[:, index])
    return result


@jax.custom_jvp
def _displacement(value: Array) -> jax.Array:
    """Zero, with a derivative of one."""
    return jnp.zeros_like(value)


@_displacement.defjvp
def _tangent(primals: tuple[Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    if is_traced(primals):
        raise ModelError("exact has first derivatives, but no second ones")
    return jnp.zeros_like(primals[0]), tangents[0]
