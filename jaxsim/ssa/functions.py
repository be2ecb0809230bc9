"""Propensities that users give as JAX functions."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxsim.model.definition import Channel, Definition
from jaxsim.model.errors import ModelError
from jaxsim.model.values import Named


def call(
    function: Callable[..., Any], time: Any, counts: Mapping[str, Any], params: Mapping[str, Any]
) -> Any:
    return function(time, Named("species", counts), Named("parameter", params))


def reads_time(channel: Channel, definition: Definition) -> bool:
    """Trace a reaction's function, if it has one, and refuse it unless it gives one number."""
    if channel.law.operator != "function":
        return False
    where = f"the propensity function of reaction {channel.label!r}"

    def placeholders(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: np.zeros(np.shape(definition.start[name]), np.float32) for name in names}

    try:
        traced = jax.make_jaxpr(lambda *given: jnp.asarray(call(channel.law.value, *given)))(
            np.float32(0), placeholders(definition.species), placeholders(definition.parameters)
        )
    except (ModelError, TypeError, ValueError, jax.errors.JAXIndexError) as error:
        traceable = isinstance(error, jax.errors.JAXTypeError)
        hint = " Use jax.numpy, and jnp.where in place of if." if traceable else ""
        raise ModelError(f"{where} failed: {str(error).splitlines()[0]}{hint}") from error
    if traced.out_avals[0].shape != ():
        raise ModelError(f"{where} returns the shape {traced.out_avals[0].shape}, not one number")
    return dce_jaxpr(traced.jaxpr, [True])[1][0]
