"""The values inside the equations that show where a pulse could hide.

A method sees the equations at a few stages only, so its error estimate is blind to a pulse between
two of them. But a pulse is made by a function that does all its work over a short stretch of its
argument: exp(-u^2) near u = 0, a Hill term near its threshold, max(0, u) at its corner. Those
arguments are the signals. They change smoothly where the pulse does not, so `resolution` can tell
from them that a step is too long.
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxsim.backend import jaxprs
from jaxsim.dde.equations.switches import kink_gaps
from jaxsim.model.values import is_traced

_SIGMOIDS = {"exp", "exp2", "expm1", "tanh", "logistic", "erf", "erfc", "atan", "cosh", "sinh"}
_SIGMOIDS |= {"asinh"}
_WAVES = {"sin", "cos", "tan"}
_DISTRIBUTIONS = {"igamma", "igammac", "regularized_incomplete_beta"}
_POWERS = {"pow", "integer_pow", "square", "abs", "sqrt"}
_COPIES = {"convert_element_type", "broadcast_in_dim", "neg", "reshape", "squeeze"}
_COMPONENTS = {"slice", "split", "unstack", "gather"}  # how a state is read from all of them
_STEEP_POWER = 8
_FADED = -230  # the exponent below which an envelope is under 1e-100


class Reads(enum.IntEnum):
    """The most changeable thing that a value depends on."""

    PARAMETERS = 0
    TIME = 1
    STATE = 2


@dataclass(eq=False)
class Value:
    """An array in the equations, with how it was made."""

    array: jax.Array
    reads: Reads = Reads.PARAMETERS
    moves: bool = False  # whether it can change within a step, when switches are held
    equation: JaxprEqn | None = None
    operands: Sequence["Value"] = ()

    @property
    def operation(self) -> str:
        return self.equation.primitive.name if self.equation else ""


class Kind(enum.IntEnum):
    """What a signal is the argument of."""

    SIGMOID = 0  # a function that is flat, or a plain exponential, far from zero
    WAVE = 1
    HILL = 2  # 1 / (1 + |signal|)
    KINK = 3


class Signal(NamedTuple):
    """Some signals, and the results that they bear on."""

    array: jax.Array
    kinds: Sequence[Kind]  # one for each entry
    results: Sequence[Value]


def signals_of(result: Value) -> Iterator[tuple[Kind, jax.Array]]:
    """The signals of the operation that made a real value that moves."""
    assert result.equation is not None
    name, operands = result.operation, result.operands
    if name in _SIGMOIDS or name in _WAVES:
        yield Kind.WAVE if name in _WAVES else Kind.SIGMOID, jnp.real(operands[0].array)
    if name == "exp" and jnp.iscomplexobj(result.array):
        phase = operands[0].array
        yield Kind.WAVE, jnp.where(phase.real > _FADED, phase.imag, jnp.nan)
    if name in _DISTRIBUTIONS:
        yield Kind.SIGMOID, _standard_score(*(jnp.asarray(each.array) for each in operands))
    if jnp.iscomplexobj(result.array):
        return
    for gap in kink_gaps(result.equation, [each.array for each in operands]):
        yield Kind.KINK, gap
    if name in ("div", "rsqrt", "sqrt", "cbrt", "log"):
        yield from _hill_terms(operands[-1])
    if name == "log1p":
        yield from _hill_signals(list(_summands(operands[0])), 1)
    if name == "pow" and operands[1].moves:
        yield Kind.SIGMOID, operands[1].array * jnp.log(jnp.abs(operands[0].array))
    elif name in ("pow", "integer_pow"):
        exponent = operands[1].array if name == "pow" else result.equation.params["y"]
        if name == "pow" or exponent < 0:
            yield from _hill_terms(operands[0])
        is_state = _unscaled(operands[0]).operation in _COMPONENTS
        if not is_state and (name == "pow" or exponent >= _STEEP_POWER):
            # Near 1, x^n is exp(n (x - 1)), as in the pulses sin(t)^100.
            steep = jnp.where(exponent >= _STEEP_POWER, exponent, 0)
            yield Kind.SIGMOID, steep * (jnp.abs(operands[0].array) - 1)


def _standard_score(shape: jax.Array, *others: jax.Array) -> jax.Array:
    """About how many standard deviations a gamma or a beta variable is above its mean.

    The square root of the one has the variance 1/4. The arcsine of that of the other has about
    1 / (4 (a + b)).
    """
    x = jnp.sqrt(jnp.maximum(others[-1], 0))
    if len(others) == 1:
        return 2 * (x - jnp.sqrt(shape))
    total = shape + others[0]
    return 2 * jnp.sqrt(total) * (jnp.arcsin(x) - jnp.arcsin(jnp.sqrt(shape / total)))


def _unscaled(value: Value) -> Value:
    """What a value is a constant multiple of."""
    moving = [each for each in value.operands if each.moves]
    scales = value.operation == "mul" or value.operation == "div" and value.operands[0].moves
    if len(moving) == 1 and (scales or value.operation in _COPIES):
        return _unscaled(moving[0])
    return value


def _hill_terms(divisor: Value) -> Iterator[tuple[Kind, jax.Array]]:
    """For each factor K + x^n or max(K, x^n) of a divisor, x^n / K with the sign of x.

    A root or a logarithm of such a factor bends as briefly as its reciprocal does.
    """
    if not divisor.moves:
        return
    if divisor.operation in ("mul", "select_n", *_POWERS - {"sqrt"}, *_COPIES):
        for factor in dict.fromkeys(divisor.operands):
            yield from _hill_terms(factor)
    terms = list(_summands(divisor))
    constants = [term.array for term in terms if not term.moves]
    if constants:
        yield from _hill_signals(terms, functools.reduce(operator.add, constants))


def _hill_signals(
    terms: Sequence[Value], constant: jax.Array | int
) -> list[tuple[Kind, jax.Array]]:
    """A signal for each power among some terms, also for those that an array's sum holds.

    One of n powers matters only beside the others, so their sum over n counts as part of K.
    Otherwise each component of a long vector would seem to make a pulse as it passed zero.
    """
    powers = [power for term in terms if term.moves and (power := _as_powers(term)) is not None]
    count = sum(power.shape[-1] for power in powers)
    signals = []
    # A single number among the terms gains an axis here, which the user's own sum did not have.
    with jax.numpy_rank_promotion("allow"):
        total = sum(jnp.abs(power).sum(-1, keepdims=True) for power in powers)
        for power in powers:
            scale = jnp.abs(jnp.asarray(constant))[..., None]
            others = jnp.nan_to_num(total - jnp.abs(power)) / count if count > 1 else 0
            signals.append((Kind.HILL, jnp.where(scale == 0, 0, power / (scale + others))))
    return signals


def _as_powers(term: Value) -> jax.Array | None:
    """The powers x^n whose sum is a term, along a new last axis and with the sign of x."""
    inner = _unscaled(term)
    if inner.equation is None or inner.operation != "reduce_sum":
        sign = _sign_of_base(term)
        return None if sign is None else (sign * jnp.abs(term.array))[..., None]
    sign, axes = _sign_of_base(inner.operands[0]), inner.equation.params["axes"]
    if sign is None or jnp.size(term.array) != jnp.size(inner.array) or not jnp.size(term.array):
        return None
    parts = jnp.moveaxis(sign * jnp.abs(inner.operands[0].array), axes, range(-len(axes), 0))
    parts = parts.reshape(*jnp.shape(term.array), -1)
    total = jnp.abs(parts).sum(-1, keepdims=True)
    return parts / jnp.where(total == 0, 1, total) * jnp.abs(term.array)[..., None]


def _summands(value: Value) -> Iterator[Value]:
    if value.moves and value.operation in ("add", "max"):
        for operand in value.operands:
            yield from _summands(operand)
    else:
        yield value


def _sign_of_base(term: Value) -> jax.Array | int | None:
    """The sign of x, for a term that is a multiple of x^n. None for any other term."""
    power = _unscaled(term)
    squares = power.operation == "mul" and power.operands[0] is power.operands[1]
    if not (squares or power.operation in _POWERS) or not power.operands[0].moves:
        return None
    assert power.equation is not None
    base = power.operands[0]
    # A reciprocal changes sign by way of infinity, where the term does nothing.
    if _unscaled(base).operation == "div" or power.equation.params.get("y", 2) < 0:
        return 1
    return jnp.sign(jnp.real(base.array)) if jnp.shape(base.array) == jnp.shape(term.array) else 1


def nearest_corner(values: Sequence[Value]) -> jax.Array | None:
    """The gap that is closest to zero, of the kinks that gave some values. None if none did."""
    gaps = [gap for value in values if value.moves for gap in _corners(value)]
    if not gaps:
        return None
    return functools.reduce(lambda a, b: jnp.where(jnp.abs(a) <= jnp.abs(b), a, b), gaps)


def _corners(value: Value) -> list[jax.Array]:
    if value.equation is None or jnp.iscomplexobj(value.array):
        return []
    name, arrays = value.operation, [each.array for each in value.operands]
    if name in _COPIES:
        gap = nearest_corner(value.operands)
        fits = gap is not None and gap.shape == jnp.shape(arrays[0])
        return [jaxprs.bind(value.equation, gap, *arrays[1:])] if fits else []
    if name in ("reduce_max", "reduce_min"):
        return kink_gaps(value.equation, arrays)
    if name in ("min", "max", "clamp"):
        inner = nearest_corner(value.operands)
        return kink_gaps(value.equation, arrays) + ([] if inner is None else [inner])
    within = jaxprs.nested([value.equation]) if name == "custom_jvp_call" else ()
    return arrays if [jaxprs.name_of(each) for each in within][1:] == ["jnp.relu", "max"] else []


def in_use(
    signals: Sequence[Signal], made: Sequence[Value], outputs: Sequence[Value]
) -> list[jax.Array]:
    """Each signal's array, or zeros while a held switch keeps its results from the `outputs`.

    A fast wave that has been switched off must not keep the steps short. Nor must one whose
    envelope has faded: that is NaN, which strains no step, not even the one in which it returns.
    """
    used = _used(_downstream(signals, made), made, outputs, _passes)
    arrays = [_while_used(signal, used, 0) for signal in signals]
    waving = _downstream([signal for signal in signals if Kind.WAVE in signal.kinds], made)

    def is_audible(value: Value, place: int) -> bool | jax.Array:
        if value.operation != "mul" or (envelope := value.operands[1 - place]) in waving:
            return True
        return _has_not_faded(envelope)

    heard = _used(waving, made, outputs, is_audible)
    for place, signal in enumerate(signals):
        if Kind.WAVE in signal.kinds:
            faded = _while_used(signal._replace(array=arrays[place]), heard, jnp.nan)
            is_wave = np.reshape(signal.kinds, jnp.shape(signal.array)) == Kind.WAVE
            arrays[place] = faded if is_wave.all() else jnp.where(is_wave, faded, arrays[place])
    return arrays


def _downstream(signals: Sequence[Signal], made: Sequence[Value]) -> set[Value]:
    """The values that some signals bear on."""
    watched = {result for signal in signals for result in signal.results}
    for value in made:
        if not watched.isdisjoint(value.operands):
            watched.add(value)
    return watched


def _used(
    watched: set[Value],
    made: Sequence[Value],
    outputs: Sequence[Value],
    passes: Callable[[Value, int], bool | jax.Array],
) -> dict[Value, bool | jax.Array]:
    """Whether each watched value reaches an output, by operations that all pass it on."""
    used: dict[Value, bool | jax.Array] = dict.fromkeys(outputs, True)
    for value in reversed(made):
        for place, operand in enumerate(value.operands if value in used else ()):
            if operand in watched and used.get(operand) is not True:
                flag = used[value] & passes(value, place)
                used[operand] = flag if flag is True else flag | used.get(operand, False)
    return used


def _while_used(signal: Signal, used: dict[Value, bool | jax.Array], idle: float) -> jax.Array:
    flag = functools.reduce(operator.or_, [used.get(each, False) for each in signal.results])
    return signal.array if flag is True else jnp.where(flag, signal.array, idle)


def _has_not_faded(factor: Value) -> bool | jax.Array:
    """False where a factor is next to nothing because an exponential in it is."""
    envelope = _unscaled(factor)
    if envelope.moves and envelope.operation == "exp":
        return jnp.any(jnp.real(envelope.operands[0].array) > _FADED)
    if envelope.moves and envelope.operation == "mul":
        return functools.reduce(
            operator.and_, map(_has_not_faded, dict.fromkeys(envelope.operands))
        )
    return True


def _passes(value: Value, place: int) -> bool | jax.Array:
    """Whether an operand has any effect on a value."""
    if value.operation == "select_n" and place:
        return jnp.any(value.operands[0].array == place - 1)
    return _is_on(value.operands[1 - place]) if value.operation == "mul" else True


def _is_on(factor: Value) -> bool | jax.Array:
    """False where switches make a factor zero. One that a parameter does still has a derivative."""
    if factor.moves or not factor.reads:
        return True
    if _is_of_switches_alone(factor):
        return jnp.any(factor.array != 0)
    if factor.operation in ("mul", *_COPIES):
        return functools.reduce(operator.and_, map(_is_on, factor.operands))
    return True


def _is_of_switches_alone(factor: Value) -> bool:
    """Whether a value that is held reads nothing but switches and numbers that are written out."""
    waiting, seen = [factor], {factor}
    while waiting:
        value = waiting.pop()
        if jnp.result_type(value.array) == jnp.bool_ or any(x.moves for x in value.operands):
            continue
        if value.equation is None and is_traced(value.array):
            return False
        waiting += set(value.operands) - seen
        seen.update(value.operands)
    return True
