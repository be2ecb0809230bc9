"""A user's DDE as a system."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.dde.problem import Layout
from jaxsim.dde.systems import System
from jaxsim.model.dde import DDE
from jaxsim.model.definition import refuse_repeats, require_known
from jaxsim.model.errors import ModelError
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.functions import guarded
from jaxsim.model.parsing import parse
from jaxsim.model.values import Named, as_numbers


def system_of(model: DDE) -> System:
    params = {
        name: as_numbers(value, f"the value of {name!r}") for name, value in model.params.items()
    }

    def read(value: Any, where: str) -> Any:
        if not isinstance(value, str):
            return as_numbers(value, where)
        formula = parse(value, params, where)
        require_known(sorted(formula.names), params, "parameter", where)
        return formula

    listed = {} if callable(model.history) else model.history
    constants = {name: read(value, f"the history of {name!r}") for name, value in listed.items()}

    def history(time: jax.Array, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if callable(model.history):
            return _mapping("history", guarded("history", model.history, time, given))
        return {
            name: evaluate(value, given, time, jnp, time.dtype, forgiving=False)
            if isinstance(value, Expression)
            else value
            for name, value in constants.items()
        }

    shapes: dict[str, tuple[int, ...]] = {}
    jax.eval_shape(
        lambda t, p: shapes.update(
            {k: jnp.shape(v) for k, v in history(t, Named("parameter", p)).items()}
        ),
        jax.ShapeDtypeStruct((), jnp.result_type(float)),
        {k: jax.ShapeDtypeStruct(v.shape, jnp.result_type(float)) for k, v in params.items()},
    )
    if not shapes or not all(isinstance(name, str) for name in (*shapes, *params)):
        raise ModelError("the history must name at least one state, and names must be text")
    refuse_repeats([*shapes, *params], "name")
    require_known(model.initial, shapes, "state", "initial")
    starts = {name: np.zeros(shape) for name, shape in shapes.items()}
    for name, value in model.initial.items():
        starts[name] = read(value, f"the initial value of {name!r}")
        if np.shape(starts[name]) != shapes[name]:
            raise ModelError(
                f"the initial value of {name!r} must have its history's shape, {shapes[name]}"
            )

    def dynamics(*arguments: Any) -> tuple[Mapping[str, Any], list[Any]]:
        rates = _mapping("rhs", guarded("rhs", model.rhs, *arguments))
        require_known(rates, shapes, "state", "rhs")
        for name, shape in shapes.items():
            if name not in rates:
                raise ModelError(f"rhs gives no derivative for {name!r}")
            if jnp.shape(rates[name]) not in ((), shape):
                found = jnp.shape(rates[name])
                raise ModelError(f"rhs gives {name!r} a derivative of shape {found}, not {shape}")
        return rates, []

    def observe(*arguments: Any) -> Mapping[str, Any]:
        if model.observe is None:
            return {}
        found = _mapping("observe", guarded("observe", model.observe, *arguments))
        refuse_repeats([*shapes, *params, *found], "name")
        return found

    return System(
        name=model.name,
        states=Layout(tuple(shapes.items())),
        parameters=tuple(params),
        species=tuple(shapes),
        declared=params | starts,
        starts=frozenset(model.initial),
        history=history,
        dynamics=dynamics,
        observe=observe,
        hidden_from_functions=frozenset(shapes),
    )


def _mapping(what: str, found: Any) -> Mapping[str, Any]:
    if not isinstance(found, Mapping):
        raise ModelError(
            f"{what} must return a mapping from names to values, not {type(found).__name__}"
        )
    return found
