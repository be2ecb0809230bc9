"""Maximises a snapshot likelihood in the unit cube, by the method of scoring.

The curvature is the spread of the cells' scores (Berndt, Hall, Hall and Hausman 1974), corrected
along the last step as in BFGS, and damped as in Marquardt's method. It runs in NumPy, since each
gene has a space of its own size, for which JAX would compile again.
"""

import numpy as np

from jaxsim.fitting import uncertainty
from jaxsim.fitting.result import Ends
from jaxsim.inference.snapshot_likelihood import Evaluated, Likelihood
from jaxsim.model.errors import ModelError

_LONGEST_MOVE = 0.2
_LEAST_DAMPING = 1e-3
_SETTLED = 2e-4  # the fall of the loss that one more step promises
_SAME_LOSS = 0.01
_VALLEY_WALL = 100
_DIFFERENCE = 1e-6


def search(
    likelihood: Likelihood,
    points: np.ndarray,
    iterations: int,
    held: int | None = None,
    until_two_agree: bool = False,
) -> Ends:
    """Descend from each point. The likelihood is left with limits that suit the best end."""
    ends, limits, least, hope = [], likelihood.limits, np.inf, np.inf
    for point in points:
        likelihood.limits, used, loss = limits, 0, np.inf
        try:
            widened = held is None
            while widened:
                point = _match_mean(likelihood, point)
                widened = likelihood.widen(point, unseen=True)
            widened = True
            while widened:
                found, converged, steps = _descend(likelihood, point, iterations, held)
                point, loss, used = found.point, found.loss, used + steps
                widened = likelihood.widen(point)
        except ModelError as error:
            if loss < hope or hope == np.inf:
                hope, cause = loss, error
            ends.append((point, np.inf, f"failed: {error}", used))
            continue
        ends.append((point, loss, "converged" if converged else "stopped", used))
        if loss < least:
            limits, least = likelihood.limits, loss
        best = [end for end in ends if end[2] == "converged" and end[1] < least + _SAME_LOSS]
        if until_two_agree and len(best) > 1:
            break
    likelihood.limits = limits
    # The best of the rest is no estimate, if a start that could not be checked did better.
    if least == np.inf or hope < least - 1:
        raise cause
    points, losses, outcomes, counts = zip(*ends, strict=True)  # type: ignore[assignment]
    return Ends(np.array(points), np.array(losses), outcomes, np.array(counts))


def _match_mean(likelihood: Likelihood, point: np.ndarray) -> np.ndarray:
    """Move to about the right mean count. Far from it, the cells' chances underflow."""
    for _ in range(10):
        gap, slopes = likelihood.mean_gap(point)
        slopes[_pressed(point, gap * slopes)] = 0
        if not (abs(gap) > 0.2 and slopes @ slopes > 0):
            break
        point = _moved(point, -gap * slopes / (slopes @ slopes))
    return point


def _pressed(point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    return (point <= 0) & (gradient > 0) | (point >= 1) & (gradient < 0)


def _moved(point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The step is shortened as a whole at a bound, since clipping it would leave a valley."""
    room = np.where(step > 0, 1 - point, point)
    room = np.where(room > 0, np.minimum(room + 1e-12, _LONGEST_MOVE), _LONGEST_MOVE)
    return (point + step / max((np.abs(step) / room).max(), 1)).clip(0, 1)


def _newton(base: Evaluated, curvature: np.ndarray, damping: float, held: int | None) -> np.ndarray:
    """The damped step, in which no parameter that is on a bound moves out."""
    fixed = np.arange(len(base.point)) == held
    fixed |= _pressed(base.point, base.gradient)
    while True:
        matrix = curvature * np.outer(~fixed, ~fixed)
        matrix.flat[:: len(matrix) + 1] += damping + 1e-13 * matrix.max()
        step = np.linalg.solve(matrix, -base.gradient * ~fixed)
        if not (leaving := _pressed(base.point, -step) & ~fixed).any():
            return step
        fixed |= leaving


def _descend(
    likelihood: Likelihood, point: np.ndarray, iterations: int, held: int | None
) -> tuple[Evaluated, bool, int]:
    def spread(at: Evaluated) -> np.ndarray:
        return at.information - np.outer(at.gradient, at.gradient) / (2 * likelihood.size)

    def attempt(start: Evaluated, step: np.ndarray) -> Evaluated:
        moved = _moved(start.point, step)
        try:
            return likelihood(moved)
        except ModelError:  # Such as a negative rate: a shorter step may have none.
            return start._replace(point=moved, loss=np.inf)

    def settled(step: np.ndarray) -> bool:
        return -base.gradient @ step < 2 * _SETTLED

    base, damping = likelihood(point), 1.0
    if not base.loss < np.inf:
        raise ModelError("the likelihood is not finite")
    curvature = spread(base)
    for iteration in range(iterations):
        step = _newton(base, curvature, damping, held)
        if settled(step) and settled(_newton(base, curvature, _LEAST_DAMPING, held)):
            return base, True, iteration
        trial = attempt(base, step)
        step = trial.point - base.point
        if base.loss < trial.loss < base.loss + _VALLEY_WALL:
            # A straight step climbs the wall of a curved valley, and this one comes down again.
            across = spread(trial)
            lower = attempt(trial, _newton(trial, across, damping + 1e-3 * across.max(), held))
            if lower.loss < base.loss:
                base, curvature, damping = lower, spread(lower), max(damping / 2, _LEAST_DAMPING)
                continue
        if better := trial.loss <= base.loss:
            curvature, damping = spread(trial), max(damping / 5, _LEAST_DAMPING)
        elif step @ step < 1e-20:
            break
        else:
            damping = max(4 * damping, -base.gradient @ step / (step @ step))
        change, pushed = trial.gradient - base.gradient, curvature @ step
        if trial.loss < base.loss + 10 and change @ step > 0 and pushed @ step > 0:
            curvature = curvature + np.outer(change, change) / (change @ step)
            curvature -= np.outer(pushed, pushed) / (pushed @ step)
        base = trial if better else base
    return base, False, iteration + 1


def curvature_at(likelihood: Likelihood, base: Evaluated) -> np.ndarray:
    """The loss's Hessian, by differences of its gradient; or the information, where that is none.

    The information is singular exactly where the data cannot tell parameters apart.
    """
    if uncertainty.covariance(base.information)[1].any():
        return base.information
    rows = []
    for move in np.diag(np.where(base.point < 0.5, _DIFFERENCE, -_DIFFERENCE)):
        rows.append((likelihood(base.point + move).gradient - base.gradient) / move.sum())
    hessian = (np.array(rows) + np.array(rows).T) / 2
    return hessian if np.linalg.eigvalsh(hessian).min() > 0 else base.information
