"""The numbers of one run: declared values, the caller's overrides, and their batch axis.

Users' own functions are given these through `guarded`.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsim.model.draws import DRAWS, is_random
from jaxsim.model.errors import Argument, ModelError, Phrase, UnknownNameError, describe_unknown
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import TIME, ZERO, Expression, apply, rewrite, substitute
from jaxsim.model.parsing import check_size

# Numbers stay on the host, in double precision, unless they are being traced.
Array = np.ndarray | jax.Array
# Arrays in nested tuples and mappings, such as a loop's carry. JAX has no type for these.
PyTree = Any
# Gives the value of a random draw, from its node and the values of its arguments.
Draw = Callable[[Expression, list[Array]], ArrayLike]
# A short cut, since a small solve asks about dozens of values.
_NEVER_TRACED = frozenset([np.ndarray, np.float64, float, int])
_POWERS_OF_TEN = [float(10**power) for power in range(61)]
_Value = TypeVar("_Value")


class Named(dict[str, _Value]):
    """What a user's function is given: a mapping that suggests the nearest name."""

    def __init__(self, kind: str, values: Mapping[str, _Value]) -> None:
        super().__init__(values)
        self.kind = kind

    def __missing__(self, name: str) -> _Value:
        raise UnknownNameError(describe_unknown(self.kind, name, self))


def is_traced(*values: object) -> bool:
    """Whether JAX is tracing any of the values, or anything in them, so that it is not known."""
    if len(values) == 1 and type(values[0]) in _NEVER_TRACED:
        return False
    kinds = set(map(type, jax.tree.leaves(values))) - _NEVER_TRACED
    return any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def array_module(*values: object) -> ModuleType:
    """`jax.numpy` if any of the values is traced, and otherwise NumPy, which does not round."""
    return jnp if is_traced(*values) else np


def magnitude(value: Array) -> Array:
    """`abs`, whose result a type checker cannot name for either kind of array."""
    return value.__abs__()


@overload
def as_numbers(value: np.ndarray | float, what: str) -> np.ndarray: ...
@overload
def as_numbers(value: object, what: str) -> Array: ...
def as_numbers(value: object, what: str) -> Array:
    """A float64 NumPy array, so that nothing is rounded early, or the value as it is traced."""
    if is_traced(value):
        # A copy, since a mapped NumPy array would change its type if double precision began.
        with jax.enable_x64(jnp.result_type(*jax.tree.leaves(value)) == np.float64):
            value = jnp.array(value)
        return as_written(value)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ModelError(what, f" must be a number or an array of numbers, not {value!r}")
    if array.dtype == np.float32:
        # The decimal that the user wrote: 0.7 must tie with an event at 0.7, not fall short.
        array = array.astype(str)
    return array.astype(np.float64)


def as_written(value: Array) -> Array:
    """In double precision, a traced float32 as the shortest decimal that rounds to it.

    That is what `as_numbers` does on the host, so that 0.7 ties with an event at 0.7.
    """
    widens = value.dtype == np.float32 and jnp.result_type(float) == np.float64
    return _shortest_decimal(value) if widens else value


@jax.custom_jvp
@jax.jit
def _shortest_decimal(single: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        # XLA reads the smallest floats, the subnormal ones, as zero; their bits still count them.
        bits = jax.lax.bitcast_convert_type(single, jnp.int32)
        count = bits & 0x7FFFFFFF
        subnormal = jnp.where(bits < 0, -count, count).astype(float) * 2.0**-149
        exact = found = jnp.where(count < 2**23, subnormal, single.astype(float))
        exponent = jnp.floor(jnp.log10(jnp.abs(exact)))
        for digits in (8, 7, 6):
            places = jnp.clip(digits - 1 - exponent, -60, 60).astype(jnp.int32)
            # Not a gather, which JAX refuses for a batch that is sharded over explicit axes.
            powers = np.expand_dims(_POWERS_OF_TEN, tuple(range(1, 1 + single.ndim)))
            numbers = np.arange(len(powers), dtype=np.int32).reshape(powers.shape)
            power = jnp.where(numbers == jnp.abs(places)[None], powers, 0).sum(0)
            up, down = jnp.where(places > 0, power, 1), jnp.where(places > 0, 1, power)
            decimal = jnp.round(exact * up / down) * down / up
            found = jnp.where(
                (decimal.astype(np.float32) == single) & (single != 0), decimal, found
            )
        return found


@_shortest_decimal.defjvp
def _widened_tangent(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    with jax.enable_x64(True):
        return _shortest_decimal(*primals), jnp.asarray(tangents[0]).astype(float)


def fits_in(value: Array, dtype: str, source: str) -> Array:
    """Which numbers become neither zero nor infinite in `dtype`. If that is known, all must."""
    limits, size = np.finfo(dtype), array_module(value).abs(value)
    if dtype == "float64" or value.dtype != np.float64:
        return np.ones(value.shape, bool)
    lost = (size > 0) & (size < limits.tiny) | (size > limits.max) & (size < np.inf)
    if not is_traced(lost) and lost.any():
        raise ModelError(
            f"{source} uses the number {value[lost].ravel()[0]:g}, which single precision "
            "cannot hold; pass ",
            Argument("precision", "double"),
        )
    return ~lost


def compute(
    expression: Expression,
    values: Mapping[str, ArrayLike],
    time: ArrayLike | None,
    draw: Draw | None = None,
) -> Array:
    """Evaluate in double precision on the host, unless an input is being traced."""
    if draw is not None and is_random(expression):
        drawn = dict(values)

        def made(node: Expression) -> Expression | None:
            if node.operator not in DRAWS:
                return None
            arguments = [compute(operand, values, time, draw) for operand in node.operands]
            drawn[f"draw {node.value}"] = draw(node, arguments)
            return Expression("name", value=f"draw {node.value}")

        return compute(rewrite(expression, made), drawn, time)
    inputs = {name: values[name] for name in expression.names}
    if is_traced(inputs, time if "time" in expression.operators else None):
        return evaluate(expression, inputs, time, jnp, jnp.result_type(float))
    return evaluate(expression, inputs, time)


@dataclass(frozen=True)
class Values:
    """Every name's value at `t0`. Those in `batched` have a leading axis of length `size`."""

    by_name: Mapping[str, Array]
    batched: frozenset[str]
    overridden: frozenset[str]
    size: int | None


def read_overrides(
    params: Mapping[str, object] | None,
    initial: Mapping[str, object] | None,
    parameters: Collection[str],
    species: Collection[str],
    rules: Collection[str] = (),
) -> dict[str, Array]:
    """The arguments `params=` and `initial=`, checked against a model's names, as one mapping."""
    overrides = _read(params, "params", parameters, species, rules)
    return overrides | _read(initial, "initial", species, parameters, rules)


def _read(
    given: Mapping[str, object] | None,
    argument: str,
    known: Collection[str],
    others: Collection[str],
    rules: Collection[str],
) -> dict[str, Array]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ModelError(f"{argument} must map names to values, not {type(given).__name__}")
    kind, elsewhere = ("parameter", "initial") if argument == "params" else ("species", "params")
    for name in given:
        if name in rules:
            raise ModelError(f"{name!r} is given by a rule; set what the rule reads instead")
        if name in others:
            raise ModelError(f"{name!r} is not a {kind}; pass it in {elsewhere}=")
        if name not in known:
            raise ModelError(f"{argument}: {describe_unknown(kind, name, known)}")
    return {
        # Wording an error for each of hundreds of plain numbers would outlast a small solve.
        name: np.array(x) if isinstance(x, float) else as_numbers(x, Argument(argument, key=name))
        for name, x in given.items()
    }


def resolve(
    declared: Mapping[str, Expression | Array],
    overrides: Mapping[str, Array],
    t0: ArrayLike,
    size: int | None = None,
    draw_for: Callable[[str], Draw] | None = None,
    defaults: dict[str, Array] | None = None,
) -> Values:
    """Apply overrides, then evaluate the formulas in `declared`, in order.

    `draw_for` gives the draws in the formula of a name, for each of `size` replicates. `defaults`
    keeps, from one call to the next, the values of formulas that nothing given has a bearing on.
    """
    defaults, varied = {} if defaults is None else defaults, set(overrides)
    values: dict[str, Array] = {}
    batched: set[str] = set()
    formulas = [default for default in declared.values() if isinstance(default, Expression)]
    delayed = any("delay" in formula.operators for formula in formulas)
    earlier = before_start(declared, overrides) if delayed else {}
    for name, default in declared.items():
        if name in overrides:
            values[name] = overrides[name]
            if values[name].shape != getattr(default, "shape", ()):
                size = _batch_size(name, values[name].shape, shape_of(default), size)
                batched.add(name)
        elif not isinstance(default, Expression):
            values[name] = default
        elif name in defaults and varied.isdisjoint(default.names):
            values[name] = defaults[name]
        else:
            if is_random(default) and draw_for is None:
                raise ModelError(
                    f"{name!r} is drawn at random, as {default!r}, which only ",
                    Phrase.SIMULATE,
                    " does; give it a value in ",
                    Argument("params="),
                    " or, if it is a species, in ",
                    Argument("initial="),
                )
            draw = draw_for(name) if draw_for and is_random(default) else None
            values[name] = compute(without_delays(default, earlier), values, t0, draw)
            if default.names & batched or draw or np.ndim(t0) and "time" in default.operators:
                batched.add(name)
            if varied & default.names or draw or default.operators & {"time", "delay"}:
                varied.add(name)
            elif not is_traced(values[name]):
                defaults[name] = values[name]
    return Values(values, frozenset(batched), frozenset(overrides), size)


def shape_of(declared: Expression | ArrayLike) -> tuple[int, ...]:
    """The shape of a declared value. A formula is a single number."""
    return () if isinstance(declared, Expression) else np.shape(declared)


def _batch_size(name: str, found: tuple[int, ...], shape: tuple[int, ...], size: int | None) -> int:
    """The length of an override's leading axis, which must be `size` if that is known."""
    if not found or found[1:] != shape or size not in (None, found[0]) or not found[0]:
        wanted = str(("n" if size is None else size, *shape)).replace("'", "")
        raise ModelError(
            f"{name!r} has shape {found}; expected {shape}, or {wanted} for one value per replicate"
        )
    return found[0]


def before_start(
    declared: Mapping[str, Expression | Array], overridden: Collection[str] = ()
) -> dict[str, Expression]:
    """The names that vary before `t0`, each as a formula of the time and of names that do not.

    As in SBML, a start formula holds at all times up to `t0`, and not only there.
    """
    earlier: dict[str, Expression] = {}
    for name, default in declared.items():
        if isinstance(default, Expression) and name not in overridden:
            formula = substitute(without_delays(default, earlier), earlier)
            if "time" in formula.operators:
                earlier[name] = check_size(formula)
    return earlier


def without_delays(formula: Expression, earlier: Mapping[str, Expression]) -> Expression:
    """The same value at any time up to `t0`, given `before_start`. A negative lag gives NaN."""

    def rule(node: Expression) -> Expression | None:
        if "delay" not in node.operators:
            return node
        if node.operator != "delay":
            return None
        value, lag = (rewrite(operand, rule) for operand in node.operands)
        value = rewrite(substitute(value, earlier), {TIME: TIME - lag}.get)
        return check_size(apply("piecewise", value, apply("geq", lag, ZERO)))

    return rewrite(formula, rule)


def full_precision() -> contextlib.AbstractContextManager[object]:
    """For matrix products, which an accelerator by default rounds to about three digits."""
    return jax.default_matmul_precision("highest")


def guarded(what: str, function: Callable[..., _Value], *arguments: object) -> _Value:
    """Call a user's function, and say which it was if it fails."""
    try:
        with full_precision():
            return function(*arguments)
    except (ModelError, TypeError, ValueError, IndexError, AttributeError) as error:
        traceable = isinstance(error, jax.errors.JAXTypeError)
        hint = " Use jax.numpy, and jnp.where in place of if." if traceable else ""
        raise ModelError(f"{what} failed: {str(error).splitlines()[0]}{hint}") from error
