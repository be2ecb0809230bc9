"""Evaluating a jaxpr one equation at a time, for engines that look inside users' functions."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params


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
