"""A model's function, traced once and then evaluated with the solver's own past and switches.

A switch is an operation whose result jumps: a comparison, a floor, a search in a table. The solver
holds each at one value during a step and stops where it would change, so that no step spans a jump
and a gradient follows the jump's time.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxsim.backend import jaxprs
from jaxsim.model.errors import ModelError
from jaxsim.model.values import Array, PyTree

ROOTS = ("pow", "sqrt")


class Reads(enum.IntEnum):
    """The most changeable thing that a value depends on."""

    PARAMETERS = 0
    TIME = 1
    STATE = 2


class Switch(NamedTuple):
    value: jax.Array  # what the operation gives if it is not held
    signal: jax.Array  # what it is a function of
    gap: jax.Array  # zero where it changes


class Host(Protocol):
    def past(
        self, lag: jax.Array, reads: Reads, derivative: bool = False
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The stored state or derivative, whether the history is meant instead, and its time."""

    def hold(self, switch: Switch, reads: Reads) -> jax.Array: ...


@jax.custom_jvp
def _without_derivative(lag: jax.Array) -> jax.Array:
    return lag


@_without_derivative.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> NoReturn:
    raise ModelError(
        "past cannot be differentiated inside the equations; past.derivative(lag) is the "
        "derivative of the state at t - lag"
    )


@jax.jit(static_argnums=1)
def jaxsim_past(lag: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Stands for `Host.past` in a trace. Only its name and shapes matter."""
    lag = _without_derivative(lag)
    return jnp.broadcast_to(lag[..., None], (*lag.shape, size)), lag != 0, lag + 0


@jax.jit(static_argnums=1)
def jaxsim_past_derivative(lag: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    return jaxsim_past(lag, size)


def is_past(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"].startswith("jaxsim_past")


class _Value(NamedTuple):
    array: Any
    reads: Reads


@dataclass(frozen=True, eq=False)
class Recording:
    """A function of the time, the state and the parameters. What it closed over is passed in.

    What depends on neither the time nor the state is computed once for a solve, by `constants`.
    """

    jaxpr: Any
    result: Any  # a tree of shapes
    holds_kinks: bool = False  # whether `min`, `max` and `abs` are switches too

    @functools.cached_property
    def _parts(self) -> tuple[jaxprs.Part, jaxprs.Part]:
        return jaxprs.split(self.jaxpr, 2, lambda each: any(map(is_past, jaxprs.nested([each]))))

    def constants(self, closed: Sequence[Any], params: PyTree) -> list[jax.Array]:
        def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            results = jaxprs.bind(equation, *operands)
            return results if equation.primitive.multiple_results else [results]

        return jaxprs.interpret(self._parts[0], jax.tree.leaves(params), rule, closed)

    def __call__(self, host: Host, constants: Sequence[Any], time: Array, state: Array) -> Any:
        def rule(equation: JaxprEqn, given: list[Any]) -> list[_Value]:
            values = [v if isinstance(v, _Value) else _Value(v, Reads.PARAMETERS) for v in given]
            operands = [value.array for value in values]
            reads = max((value.reads for value in values), default=Reads.PARAMETERS)
            if is_past(equation):
                derivative = equation.params["name"] == "jaxsim_past_derivative"
                stored, before, when = host.past(jnp.asarray(operands[0]), reads, derivative)
                timed = max(reads, Reads.TIME)
                return [_Value(stored, Reads.STATE), _Value(before, timed), _Value(when, timed)]
            if reads and (held := _held(equation, operands, lambda s: host.hold(s, reads))):
                return [_Value(held[0].astype(equation.outvars[0].aval.dtype), reads)]  # type: ignore[attr-defined]
            if reads and self.holds_kinks and _is_kink(equation):
                return [_Value(_one_side(equation, operands, lambda s: host.hold(s, reads)), reads)]
            if reads and equation.primitive.name in ("min", "max"):
                operands = [
                    _flat_where(jnp.isinf(x), x) if jnp.result_type(x).kind == "f" else x
                    for x in operands
                ]
            if equation.primitive.name in ROOTS and values[0].reads:
                return [
                    _Value(_flat_where(jnp.isinf(operands[0]), _root(equation, *operands)), reads)
                ]
            if values[-1:] and values[-1].reads and _levels_off(equation):
                result = jaxprs.bind(equation, *operands)
                return [_Value(_flat_where(jnp.isinf(operands[-1]), result), reads)]
            if equation.primitive.name in ("jit", "closed_call", "checkpoint", "remat2"):
                inner = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
                return jaxprs.interpret(inner, values, rule)
            if any(map(is_past, jaxprs.nested([equation]))):
                raise ModelError(
                    f"past() is called inside {equation.primitive.name!r}; call it before that, "
                    "with an array of lags if you need several"
                )
            results = jaxprs.bind(equation, *operands)
            several = equation.primitive.multiple_results
            return [_Value(result, reads) for result in (results if several else [results])]

        arguments = [_Value(time, Reads.TIME), _Value(state, Reads.STATE)]
        results = jaxprs.interpret(self._parts[1], arguments, rule, constants)
        arrays = [jnp.asarray(r.array if isinstance(r, _Value) else r) for r in results]
        return jax.tree.unflatten(jax.tree.structure(self.result), arrays)

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for two traces that compute the same thing from the same inputs."""
        equations = list(jaxprs.nested(self.jaxpr.eqns))
        atoms = [*(atom for each in equations for atom in each.invars), *self.jaxpr.outvars]
        tables = [atom.val for atom in atoms if isinstance(atom, Literal)]
        for equation in equations:
            tables += [c for each in equation.params.values() for c in getattr(each, "consts", ())]
        return str(self.jaxpr), *(np.asarray(table).tobytes() for table in tables)


def record(function: Callable[..., Any], *examples: PyTree) -> tuple[Recording, list[Any]]:
    """The trace, and the arrays that it closed over."""
    jaxpr, closed, result = jaxprs.trace(function, *examples)
    return Recording(jaxpr, result), closed


def _levels_off(equation: Any) -> bool:
    """Whether it can be finite where its last operand is not."""
    names = ("div", "exp", "expm1", "integer_pow", "pow", "tanh", "logistic", "atan", "erf")
    return equation.primitive.name in names and equation.outvars[0].aval.dtype.kind == "f"


def _flat_where(infinite: jax.Array, value: jax.Array) -> jax.Array:
    """The same value. 1 / (1 + (K / A)^n) is 0 at A = 0, but the chain rule there gives NaN."""
    return jnp.where(infinite, jax.lax.stop_gradient(value), value)


def _root(equation: JaxprEqn, base: jax.Array, *exponent: Any) -> jax.Array:
    """An infinite slope at zero is taken as none, or every derivative would be NaN from there."""
    power = exponent[0] if exponent else 0.5
    steep = (base == 0) & (power > 0) & (power < 1)
    return jnp.where(steep, 0, jaxprs.bind(equation, jnp.where(steep, 1, base), *exponent))


def _held(
    equation: JaxprEqn, operands: list[Any], hold: Callable[[Switch], jax.Array]
) -> list[jax.Array]:
    """The equation's result with its switch held, or nothing if it is no switch."""
    name = jaxprs.name_of(equation)
    if not jnp.issubdtype(jnp.result_type(operands[0]), jnp.floating):
        return []
    x = jnp.asarray(operands[0])
    if name in ("lt", "le", "gt", "ge"):
        difference = x - operands[1]
        return [hold(Switch(jaxprs.bind(equation, *operands), difference, difference))]
    if name == "sign":
        return [hold(Switch(jnp.sign(x), x, x))]
    if name == "round":
        return [hold(Switch(jaxprs.bind(equation, x), x, x - jnp.floor(x) - 0.5))]
    to_integer = name == "convert_element_type" and equation.params["new_dtype"].kind in "iu"
    if to_integer or name in ("floor", "ceil"):
        return [hold(Switch(jaxprs.bind(equation, x), x, x - jnp.round(x)))]
    if name == "rem":
        turns = x / operands[1]
        return [x - operands[1] * hold(Switch(jnp.trunc(turns), turns, turns - jnp.round(turns)))]
    if name == "jnp.searchsorted" and x.ndim == 1 and x.size:
        query = operands[1]
        (index,) = jaxprs.bind(equation, *operands)
        below, above = (
            query - x.at[jnp.maximum(i, 0)].get(mode="clip") for i in (index - 1, index)
        )
        return [hold(Switch(index, query, jnp.where(below < -above, below, above)))]
    return []


def _is_kink(equation: Any) -> bool:
    named = equation.primitive.name in ("min", "max", "abs")
    return named and equation.outvars[0].aval.dtype.kind == "f"


def _one_side(
    equation: JaxprEqn, operands: list[Any], hold: Callable[[Switch], jax.Array]
) -> jax.Array:
    """A kink's result, from the side that is held. A second derivative jumps where it moves."""
    first, second = operands if len(operands) == 2 else (operands[0], -operands[0])
    lead = second - first if equation.primitive.name == "min" else first - second
    return jnp.where(hold(Switch(lead >= 0, lead, lead)) != 0, first, second)
