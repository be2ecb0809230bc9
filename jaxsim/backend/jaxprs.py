"""Evaluating a jaxpr one equation at a time, for engines that look inside users' functions."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params


def trace(function: Callable[..., Any], *examples: Any) -> tuple[Any, list[Any], Any]:
    """The jaxpr of a user's function, the arrays that it closed over, and its result's shapes."""
    # A new function each time, or JAX would reuse a trace that closed over other values.
    closed, result = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*examples)
    jaxpr = closed.jaxpr
    # While JAX's version of a NumPy array lives, it stands for that array in either precision.
    consts = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return jaxpr, consts, result


def interpret(
    closed: Any,
    arguments: Sequence[Any],
    rule: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    consts: Sequence[Any] | None = None,
) -> list[Any]:
    """`rule` gives an equation's results from its operands."""
    jaxpr = getattr(closed, "jaxpr", closed)
    given = [*(getattr(closed, "consts", ()) if consts is None else consts), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = rule(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def bind(equation: JaxprEqn, *operands: Any, **changes: Any) -> Any:
    params = equation.primitive.get_bind_params({**equation.params, **changes})
    with equation.ctx.manager:
        return equation.primitive.bind(*operands, **params)


def name_of(equation: JaxprEqn) -> str:
    """The primitive's name, or that of the function of JAX's own that it calls."""
    if equation.primitive.name == "jit":
        source = equation.params["jaxpr"].jaxpr.debug_info.func_filename
        if source and Path(source).is_relative_to(Path(jax.__file__).parent):
            return "jnp." + equation.params["name"].lstrip("_")
    return equation.primitive.name


def nested(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, and all those in the functions, loops and branches that they call."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)
