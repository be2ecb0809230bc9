"""An interior trust-region method in the unit cube, for one start.

With the gradient g, let v be each parameter's distance to the bound that g points it at. In the
variables d = step / sqrt(v), the step minimises

    (sqrt(v) g) . d + d . (sqrt(v) B sqrt(v) + diag |g|) d / 2,    for |d| <= radius,

so a parameter slows down as it nears a bound, and is not thrown against it early (Coleman and Li
1996, SIAM J. Optim. 6, 418; Fröhlich and Sorger 2022, PLoS Comput. Biol. 18, e1010322). B is the
Gauss-Newton curvature, with a secant estimate of what that leaves out whenever this predicts the
loss better (Dennis, Gay and Welsch 1981, ACM Trans. Math. Softw. 7, 348).
"""

import numpy as np

from jaxsim.fitting.surface import Local

_FIRST_RADIUS, _LARGEST_RADIUS, _SMALLEST_RADIUS = 0.15, 2.0, 1e-9
_AT_A_KINK = 1e-5  # a radius
_NEAREST = 1e-9  # to a bound, without being on it


def scaled(base: Local, curvature: np.ndarray, fixed: np.ndarray) -> tuple[np.ndarray, ...]:
    """sqrt(v), and the gradient and the curvature in the variables d."""
    root = np.sqrt(np.where(base.gradient < 0, 1 - base.point, base.point)) * ~fixed
    matrix = curvature * np.outer(root, root) + np.diag(np.abs(base.gradient))
    return root, root * base.gradient, matrix


def promised_gain(base: Local, fixed: np.ndarray) -> float:
    """What Newton's step would gain. It is damped, or a flat direction would promise much."""
    _, gradient, matrix = scaled(base, base.curvature, fixed)
    damping = np.diag(1 + 1e-13 * np.diag(matrix))
    return float(gradient @ np.linalg.solve(matrix + damping, gradient)) / 2


class TrustRegion:
    """Proposes points, and learns from the loss at each.

    Attributes:
        fixed: The parameters that are held, and those at a kink of the loss, such as a lag at a
            sampling time.
    """

    def __init__(self, base: Local, held: np.ndarray) -> None:
        self.base, self.fixed, self.radius = base, held.copy(), _FIRST_RADIUS
        self._left_out, self._uses_secant, self._length = np.zeros_like(base.curvature), False, 0.0

    @property
    def is_stuck(self) -> bool:
        return self.radius < _SMALLEST_RADIUS

    def propose(self) -> np.ndarray:
        """The next point to try."""
        base = self.base
        curvature = base.curvature + self._uses_secant * self._left_out
        root, gradient, matrix = scaled(base, curvature, self.fixed)
        share = max(0.95, 1 - float(np.abs(root * gradient).max()))
        low, high = -share * base.point, share * (1 - base.point)
        step = root * _within_ball(gradient, matrix, self.radius)
        choices = np.array([step] if ((low <= step) & (step <= high)).all() else [
            np.clip(step, low, high),
            step * _room(step, low, high),
            self._steepest(root, gradient, matrix, low, high),
        ])  # fmt: skip
        own = choices / np.where(root > 0, root, 1)
        best = np.argmin(own @ gradient + ((own @ matrix) * own).sum(1) / 2)
        self._length, point = float(np.linalg.norm(own[best])), base.point + choices[best]
        return np.where(np.abs(point - point.round()) < _NEAREST, point.round(), point)

    def _steepest(self, root: np.ndarray, gradient: np.ndarray, *others: np.ndarray) -> np.ndarray:
        matrix, low, high = others
        size = float(np.linalg.norm(gradient)) + 1e-300
        length = min(self.radius / size, size**2 / max(gradient @ matrix @ gradient, 1e-300))
        step = -length * root * gradient
        return step * _room(step, low, high)

    def learn(self, trial: Local) -> None:
        """Move to the trial if it is better, and size the radius by how well that was foreseen."""
        base, step = self.base, trial.point - self.base.point
        plain = -(base.gradient + base.curvature @ step / 2) @ step
        foreseen, gain = (plain, plain - step @ self._left_out @ step / 2), base.value - trial.value
        ratio = gain / max(foreseen[self._uses_secant], 1e-300) if np.isfinite(gain) else -1
        if ratio < 0.25:
            self.radius = min(self.radius / 2, self._length / 4) if gain <= 0 else self._length / 2
        elif ratio > 0.75:
            self.radius = min(max(self.radius, 2 * self._length), _LARGEST_RADIUS)
        if not np.isfinite(gain):
            return
        self._uses_secant = bool(abs(foreseen[1] - gain) < abs(foreseen[0] - gain) / 2)
        if gain > 0:
            self._improve_secant(step, trial)
            self.base = trial
        elif self.radius < _AT_A_KINK:
            self._look_for_a_kink(trial)

    def _improve_secant(self, step: np.ndarray, trial: Local) -> None:
        change = trial.gradient - self.base.gradient
        missed, along = change - trial.curvature @ step, change @ step
        if (held := abs(step @ self._left_out @ step)) > abs(step @ missed):
            self._left_out *= abs(step @ missed) / held
        if along > 1e-8 * np.linalg.norm(change) * np.linalg.norm(step):
            wrong, unit = missed - self._left_out @ step, change / along
            half = np.outer(wrong - unit * (wrong @ step) / 2, unit)
            self._left_out += half + half.T

    def _look_for_a_kink(self, trial: Local) -> None:
        """A gradient that turns round over the shortest of moves marks one."""
        base = self.base
        jumps = trial.gradient - base.gradient - base.curvature @ (trial.point - base.point)
        turned = ~self.fixed & (trial.gradient * base.gradient <= 0)
        jumps = turned * np.abs(jumps) / np.sqrt(np.diag(base.curvature) + 100)
        if jumps.max() > 0.003:
            self.fixed[jumps.argmax()], self.radius = True, _FIRST_RADIUS / 10
            self._left_out[:] = 0


def _room(step: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    """The share of a step that stays within limits."""
    outside = (step < low) | (step > high)
    return float((np.where(step < 0, low, high)[outside] / step[outside]).min(initial=1))


def _within_ball(gradient: np.ndarray, matrix: np.ndarray, radius: float) -> np.ndarray:
    """The minimum of a quadratic, by Newton's method on 1 / |d| (Moré and Sorensen 1983)."""
    strengths, directions = np.linalg.eigh(matrix)
    along = directions.T @ gradient
    strengths = strengths - min(strengths[0], 0) + 1e-15 * np.abs(strengths).max() + 1e-30
    for _ in range(50):
        step = -along / strengths
        length = np.linalg.norm(step)
        if length <= 1.02 * radius:
            break
        strengths = strengths + (length / radius - 1) * length**2 / (step @ (step / strengths))
    return directions @ step
