"""Propensities as JAX functions: those that users give, and those that read the time."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxsim.backend import jaxprs
from jaxsim.backend.intervals import enclose
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.errors import ModelError
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Named


def call(
    function: Callable[..., Any], time: Any, counts: Mapping[str, Any], params: Mapping[str, Any]
) -> Any:
    def named(t: Any, x: Any, p: Any) -> Any:
        return jnp.asarray(function(t, Named("species", x), Named("parameter", p)))

    arguments = (time, dict(counts), dict(params))
    jaxpr, consts, _ = jaxprs.trace(named, *arguments)
    return jax.core.eval_jaxpr(jaxpr, consts, *jax.tree.leaves(arguments))[0]


def law_inputs(channel: Channel, definition: Definition) -> tuple[bool, frozenset[str]]:
    """Whether a law reads the time, and the names that it reads.

    A law that needs it is traced, and refused unless it gives one number that can be bounded.
    """
    if channel.law.operators.isdisjoint({"function", "time"}):
        return False, channel.law.names
    where = f"the propensity of reaction {channel.label!r}"
    species, parameters = definition.species, definition.parameters
    if "function" not in channel.law.operators:
        species, parameters = tuple(channel.law.names), ()

    def law(time: Any, counts: dict[str, Any], params: dict[str, Any]) -> jax.Array:
        def special(node: Expression) -> Any:
            return call(node.value, time, counts, params)

        return evaluate(channel.law, counts | params, time, jnp, time.dtype, special)

    def bounds(time: Any, *given: dict[str, Any]) -> Any:
        return enclose(lambda moment: law(moment, *given), time, time)

    def trace(function: Callable[..., Any], dtype: Any) -> Any:
        counts, params = (
            {name: np.zeros(np.shape(definition.start.get(name, 0)), dtype) for name in names}
            for names in (species, parameters)
        )
        return jax.make_jaxpr(function)(dtype(0), counts, params)

    try:
        traced = trace(law, np.float32)
    except (ModelError, TypeError, ValueError, jax.errors.JAXIndexError) as error:
        traceable = isinstance(error, jax.errors.JAXTypeError)
        hint = " Use jax.numpy, and jnp.where in place of if." if traceable else ""
        raise ModelError(f"{where} failed: {str(error).splitlines()[0]}{hint}") from error
    if traced.out_avals[0].shape != ():
        raise ModelError(f"{where} returns the shape {traced.out_avals[0].shape}, not one number")
    timed, *used = dce_jaxpr(jaxprs.opened(traced), [True])[1]
    names = channel.law.names.union(itertools.compress(sorted(species), used))
    if timed:
        try:
            with jax.enable_x64(True):
                trace(bounds, np.float64)
        except ModelError as error:
            raise ModelError(f"{where} cannot be simulated exactly: {error}") from None
    return timed, names
