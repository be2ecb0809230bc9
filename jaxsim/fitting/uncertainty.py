"""Standard errors, what the data leave open, and profile likelihoods."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxsim.fitting.bounds import Bounds

_SINGULAR = 1e-11
_PROFILE_RISE = 0.45  # of the root of the loss, between neighbouring points
_MOST_PROFILE_POINTS = 40


@dataclass(frozen=True)
class Sample:
    """How many measurements there are, and whether any error's size came from them too."""

    size: int
    parameters: int
    estimated: bool

    @property
    def inflation(self) -> float:
        """An estimated variance is too small by what the parameters absorbed."""
        spare = self.size - self.parameters
        return 1.0 if not self.estimated else self.size / spare if spare > 0 else math.inf

    def threshold(self, level: float) -> float:
        """The rise of the loss at the ends of an interval."""
        from scipy import stats

        if not self.estimated:
            return float(stats.chi2.ppf(level, 1))
        spare = self.size - self.parameters
        return (
            self.size * math.log1p(stats.f.ppf(level, 1, spare) / spare) if spare > 0 else math.inf
        )


def principal_axes(curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each parameter's root of information, and the eigensystem of the information over those.

    The root is infinite for a parameter with no effect, and a negligible eigenvalue is zero.
    """
    sizes = np.sqrt(np.maximum(np.diag(curvature), 0) / 2)
    # On the unit cube's scale, a parameter with so little effect has none.
    sizes = np.where(sizes > 1e-6, sizes, np.inf)
    strengths, directions = np.linalg.eigh(curvature / 2 / np.outer(sizes, sizes))
    return sizes, np.where(strengths < _SINGULAR, 0, strengths), directions


def covariance(curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of the information, and which parameters have a share in its null space."""
    sizes, strengths, directions = principal_axes(curvature)
    null = strengths == 0
    inverse = (directions[:, ~null] / strengths[~null]) @ directions[:, ~null].T
    return inverse / np.outer(sizes, sizes), (directions[:, null] ** 2).sum(1) > 1e-6


def poorly_determined(bounds: Bounds, point: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Whether two standard errors, on the unit cube, span the value's size or the whole range."""
    relative = errors * bounds.slopes(point) / np.maximum(np.abs(bounds.values(point)), 1e-300)
    return np.where(bounds.logged(), 2 * relative > 1, 4 * errors > 1)


def walk_profile(
    best: np.ndarray,
    index: int,
    error: float,
    top: float,
    refit: Callable[[np.ndarray], tuple[np.ndarray, float]],
) -> list[tuple[float, float]]:
    """Points of the cube along one parameter, with the loss's rise there, out past `top`.

    `refit` optimises the others from a point, and gives where they end and the rise.
    """
    points = [(float(best[index]), 0.0)]
    for direction in (-1, 1):
        point, root, stride = best, 0.0, min(_PROFILE_RISE * error, 0.05)
        for _ in range(_MOST_PROFILE_POINTS):
            trial = point.copy()
            trial[index] = np.clip(point[index] + direction * stride, 0, 1)
            if trial[index] == point[index] or root**2 > top:
                break
            found, rise = refit(trial)
            change = abs(math.sqrt(max(rise, 0)) - root)
            if change > 3 * _PROFILE_RISE and stride > 1e-9:
                stride /= 3
                continue
            points.append((float(trial[index]), rise))
            point, root = found, math.sqrt(max(rise, 0))
            stride = min(stride * min(_PROFILE_RISE / max(change, 1e-9), 2), 0.1)
    return sorted(points)


def crossings(points: list[tuple[float, float]], top: float) -> tuple[float, float]:
    """The outermost places where the rise is `top`. It is infinite where none was found."""
    places, rises = np.array(points).T
    roots, inside = np.sqrt(np.maximum(rises, 0)), np.flatnonzero(rises <= top)
    ends = []
    for last, direction in ((inside[0], -1), (inside[-1], 1)):
        pair = [last, last + direction]
        beyond = 0 <= pair[1] < len(places)
        ends.append(
            np.interp(math.sqrt(top), roots[pair], places[pair]) if beyond else direction * np.inf
        )
    return float(ends[0]), float(ends[1])
