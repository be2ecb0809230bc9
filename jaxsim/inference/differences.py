"""The derivative of a mean by one name, from coupled differences whose bias has been measured.

Let D_i be the slope of the mean over i steps to each side of the value. Then

    (4 D_1 - D_2) / 3

has no error below the fourth power of the step (Richardson's extrapolation), and D_3 measures that
error. The step narrows until it is below the standard error. Beside a kink, or a value that the
model refuses, the steps all go to one side.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsim.inference.coupling import coupled_paths
from jaxsim.inference.kinks import room_around
from jaxsim.inference.quantity import Quantity, typical
from jaxsim.model.draws import DRAWS
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.evaluation import JUMPS, evaluate
from jaxsim.model.expression import walk
from jaxsim.model.values import shape_of

_FIRST_STEP = 0.1  # of the value
_LEVELS = 10  # each with a third of the last one's step, so that it reuses a slope
_SIGNIFICANT = 4  # standard errors
_CLEAR = 10  # standard errors
_CURVED = 0.25  # If D_3 differs from D_1 by this share, a series in the step is not to be trusted.
_FEW = 10  # differences that are not zero
_ROUNDINGS = ("floor", "ceil", "rem", "quotient")


class Stencil(NamedTuple):
    """The ends of one step, and the weights of D_1 to D_3 in the estimate and in its bias."""

    low: int
    high: int
    estimate: tuple[float, ...]
    bias: tuple[float, ...]


# To one side the estimate is of third order, and the bias is that of the second order.
_STENCILS = (
    Stencil(-1, 1, (4 / 3, -1 / 3, 0), (1 / 6, -4 / 15, 1 / 10)),
    Stencil(0, 1, (3, -3, 1), (1, -2, 1)),
    Stencil(-1, 0, (3, -3, 1), (1, -2, 1)),
)


class Slope(NamedTuple):
    """A derivative and its standard error, at each output."""

    derivative: np.ndarray
    stderr: np.ndarray


def coupled_slope(quantity: Quantity, name: str, moved: frozenset[str]) -> Slope:
    """The derivative by a parameter or an initial count.

    `moved` has the names that any call for this quantity will change, so that all share code.
    """
    request = quantity.request()
    value = request.values.by_name[name]
    if shape_of(quantity.definition.start[name]):
        raise ModelError(f"{name!r} is an array, and a difference needs a single number")

    @functools.cache
    def secant(low: float, high: float) -> np.ndarray:
        sides = (quantity.with_values({name: value + shift}) for shift in (low, high))
        first, second = coupled_paths(next(sides), next(sides), moved)
        if not np.isfinite([first, second]).all():
            raise ModelError(f"of is not finite on every path: it is {quantity.of!r}")
        return np.asarray(second - first) / (high - low)

    started = np.asarray(request.times) > request.t0
    if molecule := _one_molecule(quantity, name):
        try:
            slopes = secant(0, molecule)
        except (ModelError, SimulationError) as error:
            raise _refusal(quantity, name, error) from error
        return Slope(slopes.mean(0), _stderr(slopes, molecule, started))

    span = float(request.times[-1] - request.t0) or 1.0
    # A step of a time, or else of a rate, that would matter if the value were zero.
    from_zero = span / 100 if np.isfinite(room_around(quantity, name, span)).any() else 1 / span
    step = _FIRST_STEP * float(np.abs(value).mean()) or from_zero
    found = _narrowed(quantity, name, secant, step)
    if step < from_zero / 100 and not (np.abs(found.derivative) > _CLEAR * found.stderr).any():
        # A share of so small a value has done too little to be seen.
        wider = _narrowed(quantity, name, secant, from_zero)
        found = Slope(*np.where(wider.stderr < found.stderr, wider, found))
    return found


def _narrowed(
    quantity: Quantity, name: str, secant: Callable[[float, float], np.ndarray], step: float
) -> Slope:
    """At each output, the estimate from the widest step that meets no kink and shows no bias."""
    request = quantity.request()
    started = np.asarray(request.times) > request.t0
    below, above = room_around(quantity, name, step)
    found = Slope(*np.full((2, len(below)), np.nan))
    pending, failure = np.ones(len(below), bool), None
    for level in range(_LEVELS):
        left = pending.copy()
        for stencil in _STENCILS:
            widths = [step * (turns / 3**level) for turns in (1, 2, 3)]
            fits = left & (-stencil.low * widths[2] <= below) & (stencil.high * widths[2] <= above)
            if not fits.any():
                continue
            try:
                secants = [secant(stencil.low * x, stencil.high * x) for x in widths]
            except (ModelError, SimulationError) as error:
                if failure is None:  # A model that fails as it stands need not be tried further.
                    quantity.run()
                failure = error
                continue
            width = (stencil.high - stencil.low) * widths[0]
            slope, biased = _extrapolated(stencil, np.stack(secants), width, started)
            for whole, part in zip(found, slope, strict=True):
                whole[fits] = part[fits]
            left &= ~fits
            if not biased[fits].any():  # One output can pass by chance where its neighbours fail.
                pending &= ~fits
    if failure is not None and np.isnan(found.derivative).all():
        raise _refusal(quantity, name, failure) from failure
    return found


def _refusal(quantity: Quantity, name: str, failure: Exception) -> ModelError:
    quantity.run()  # If the fault is not the step's, the plain run words it best.
    return ModelError(f"there is no derivative by {name!r}, since a step in it fails: {failure}")


def _extrapolated(
    stencil: Stencil, secants: np.ndarray, width: float, started: np.ndarray
) -> tuple[Slope, np.ndarray]:
    """The estimate, with its bias in its error, and the outputs that need a narrower step."""

    def mean(weights: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Its size, and whether that is more than noise or rounding."""
        samples = np.tensordot(weights, secants, 1)
        size, noise = np.abs(samples.mean(0)), samples.std(0, ddof=1) / np.sqrt(len(samples))
        return size, size > _SIGNIFICANT * noise + 1e-6 * np.abs(secants[0].mean(0))

    slopes = np.tensordot(stencil.estimate, secants, 1)
    derivative, stderr = slopes.mean(0), _stderr(slopes, width, started)
    (bias, is_real), (spread, differs) = mean(stencil.bias), mean((1, 0, -1))
    curved = differs & (spread > _CURVED * np.abs(derivative))
    error = np.hypot(stderr, np.where(curved, spread, bias))
    return Slope(derivative, error), curved | is_real & (bias > stderr / 2)


def _stderr(slopes: np.ndarray, width: float, started: np.ndarray) -> np.ndarray:
    """That of the mean. Where hardly any pairs differ, it allows for one more that does.

    Otherwise an effect that is too rare to have been seen would be reported as exactly zero.
    """
    count, sizes = len(slopes), np.abs(slopes[slopes != 0])
    unit = np.median(sizes) if sizes.size else 1 / abs(width)
    rare = started & ((slopes != 0).sum(0) < min(_FEW, count))
    return np.sqrt(slopes.var(0, ddof=1) / count + rare * (unit / count) ** 2)


def _one_molecule(quantity: Quantity, name: str) -> float:
    """The change in `name` that moves a number which has to be whole by one; or 0 if none does."""
    definition, request = quantity.definition, quantity.request()
    if name in definition.species:
        return 1.0
    counts = quantity.in_doses(["amount", "count"])
    counts += [x for each, x in quantity.formulas_at_start().items() if each in definition.species]
    counts += [channel.burst.size for channel in definition.channels if channel.burst]
    for event in definition.triggers:
        counts += [x for target, x in event.assignments if target in definition.species]
    counts += [x.operands[0] for each in counts for x in walk(each) if x.operator == "binomial"]
    after = quantity.with_values({name: request.values.by_name[name] + 1}).request()
    sides = typical(request.values), typical(after.values)
    changed = {each for each in sides[0] if np.any(sides[0][each] != sides[1][each])}
    for node in (x for each in counts for x in walk(each) if x.operator in _ROUNDINGS):
        if not node.names.isdisjoint(changed):
            raise ModelError(
                f"there is no derivative by {name!r}, since the count {node!r} moves in jumps; "
                "draw it, as with poisson or binomial, or give it a fixed value"
            )
    gains = [
        abs(float(evaluate(x, sides[1], request.t0) - evaluate(x, sides[0], request.t0)))
        for x in counts
        if x.operators.isdisjoint(JUMPS | DRAWS)
    ]
    return max((1 / gain for gain in gains if gain > 1e-9), default=0.0)
