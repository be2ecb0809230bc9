"""The peak and the profiles of a log-likelihood that can only be estimated, with noise.

Near its peak a log-likelihood is nearly quadratic, so a regression on many noisy values gives the
peak, the information, and the Monte Carlo error of both (Ionides et al. 2017). Points lie in the
unit cube, and z is a point's distance from a centre in standard errors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The log-likelihood at each point, estimated independently. It is not finite where there is none.
Estimate = Callable[[np.ndarray], np.ndarray]

_SPREAD = 1.2  # of the points about the centre, in standard errors
_WIDEST = 0.25  # standard error, in the cube, by which points are spread
_MOST_ROUNDS = 12
_MOST_PLACES = 10  # on each side of a profile


class Peak(NamedTuple):
    """Where a quadratic has its maximum in the cube."""

    point: np.ndarray
    information: np.ndarray  # minus the Hessian
    error: np.ndarray  # the Monte Carlo error of the point
    converged: bool


def _axes(covariance: np.ndarray, widest: float = _WIDEST) -> np.ndarray:
    """A matrix that turns z into a displacement."""
    variances, directions = np.linalg.eigh(covariance)
    return directions * np.sqrt(variances.clip(1e-14, widest**2))


def _scatter(
    centre: np.ndarray, axes: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Opposite pairs of points about the centre, reflected into the cube."""
    z = rng.standard_normal((count // 2, axes.shape[1]))
    points = centre + np.concatenate([z, -z]) @ axes.T
    return (1 - np.abs(1 - np.abs(points))).clip(0, 1)


def _highest(centre: np.ndarray, slope: np.ndarray, information: np.ndarray) -> np.ndarray:
    """The maximum in the cube of a quadratic, given at the centre."""
    from scipy.optimize import lsq_linear

    root = np.linalg.cholesky(information)
    step = lsq_linear(root.T, np.linalg.solve(root, slope), (-centre, 1 - centre), "bvls").x
    return (centre + step).clip(0, 1)


def climb(
    estimate: Estimate, point: np.ndarray, covariance: np.ndarray, rng: np.random.Generator
) -> Peak:
    """Newton's method with a regression for the derivatives, from a guess at the peak's shape.

    It has converged when, twice running, the points were spread as the curvature asks and the
    step was under half a standard error in each direction.
    """
    size = len(point)
    rows, columns = np.triu_indices(size)
    count = 8 * max(-(-3 * (1 + size + len(rows)) // 8), 3)
    points, values = np.zeros((0, size)), np.zeros(0)
    axes, settled = _axes(covariance), 0
    peak = Peak(point, np.linalg.inv(axes @ axes.T), np.zeros(size), False)
    for _ in range(_MOST_ROUNDS):
        new = _scatter(point, _SPREAD * axes, count, rng)
        found = estimate(new)
        finite = np.isfinite(found)
        if finite.mean() < 0.75:
            axes, settled = axes / 2, 0
            continue
        points, values = np.r_[points, new[finite]], np.r_[values, found[finite]]
        inverse = np.linalg.inv(axes)
        z = (points - point) @ inverse.T
        # Far points count for less, since there the surface is neither quadratic nor as exact.
        weights = 1 / (1 + ((z**2).sum(1) / (2 * _SPREAD**2 * (size + 1))) ** 3)
        terms = np.c_[np.ones(len(z)), z, z[:, rows] * z[:, columns]]
        solver = np.linalg.pinv(terms * weights[:, None]) * weights
        coefficients = solver @ values
        second = np.zeros((size, size))
        second[rows, columns] = coefficients[1 + size :]
        strengths, directions = np.linalg.eigh(-second - second.T)

        # The step and the change of scale are limited to where the regression can be trusted.
        cautious = inverse.T @ (directions * np.maximum(strengths, 0.25)) @ directions.T @ inverse
        step = _highest(point, inverse.T @ coefficients[1 : 1 + size], cautious) - point
        length = np.linalg.norm(inverse @ step) / np.sqrt(size)
        point = point + step / max(length / 1.5, 1)
        wanted = axes @ directions / np.sqrt(strengths.clip(0.15, 25))
        axes = _axes(wanted @ wanted.T)
        rescaled = np.linalg.svd(inverse @ axes, compute_uv=False)
        settled = settled + 1 if length < 0.5 and np.abs(np.log(rescaled)).max() < 0.5 else 0

        # A direction with no curvature that can be seen has an error as wide as the cube.
        flat = inverse.T @ (directions * np.maximum(strengths, 0.02)) @ directions.T @ inverse
        residuals = values - terms @ coefficients
        influence = np.linalg.solve(cautious, inverse.T @ (solver[1 : 1 + size] * residuals))
        peak = Peak(point, flat, np.linalg.norm(influence, axis=1), settled >= 2)
        if peak.converged:
            break
    return peak


def refit(
    estimate: Estimate, peak: Peak, point: np.ndarray, held: int, rng: np.random.Generator
) -> np.ndarray:
    """The highest point with one coordinate held, by Newton steps with the peak's curvature."""
    others = np.delete(np.arange(len(point)), held)
    if not others.size:
        return point
    own = _axes(np.linalg.inv(peak.information[np.ix_(others, others)]))
    inverse, point = np.linalg.inv(own), point.copy()
    for _ in range(4):
        points = _scatter(point, np.insert(own, held, 0, 0), 8 * (1 + len(point) // 2), rng)
        values, z = estimate(points), (points - point)[:, others] @ inverse.T
        finite = np.isfinite(values)
        if finite.mean() < 0.75:
            break
        terms, level = np.c_[np.ones(len(z)), z], values + (z**2).sum(1) / 2
        slope = inverse.T @ np.linalg.lstsq(terms[finite], level[finite])[0][1:]
        step = _highest(point[others], slope, inverse.T @ inverse) - point[others]
        length = np.linalg.norm(inverse @ step) / np.sqrt(len(others))
        point[others] += step / max(length / 1.5, 1)
        if length < 0.7:
            break
    return point


def smooth_profile(
    peak: Peak,
    loss: float,
    index: int,
    top: float,
    refitted: Callable[[np.ndarray], tuple[np.ndarray, float]],
) -> list[tuple[float, float]]:
    """Places along one coordinate, with the rise of the loss there, out past `top`.

    This is the Monte Carlo adjusted profile of Ionides et al. (2017): noisy losses are smoothed by
    local quadratic regression, and the cutoff grows by 1 + (Monte Carlo error / standard error)^2.
    The rises are divided by that instead. `refitted` gives the best point, and its loss.
    """
    covariance = np.linalg.inv(peak.information)
    error, ridge = np.sqrt(covariance[index, index]), covariance[index] / covariance[index, index]
    inflation = 1 + (peak.error[index] / error) ** 2
    found, walls = {peak.point[index]: loss}, []
    for direction in (-1, 1):
        point, root, stride = peak.point, 0.0, min(0.7 * error, 0.1)
        for _ in range(_MOST_PLACES):
            move = np.clip(point[index] + direction * stride, 0, 1) - point[index]
            if abs(move) < 1e-12 or root**2 > 1.5 * inflation * top:
                break
            reached, there = refitted((point + move * ridge).clip(0, 1))
            rise = max(there - loss, 0) if np.isfinite(there) else np.inf
            if rise > 4 * inflation * top:  # Too steep to smooth over.
                walls.append((reached[index], min(rise, 1e6)))
                stride /= 2.5
                continue
            stride *= 1.6 if np.sqrt(rise) - root < 0.35 else 1
            point, root, found[reached[index]] = reached, np.sqrt(rise), there
    places, losses = np.array(sorted(found.items())).T
    grid = np.interp(np.arange(4 * len(places) - 3) / 4, np.arange(len(places)), places)
    smooth = np.array([_local_quadratic(places - at, losses) for at in grid])
    beyond = [wall for wall in walls if not places[0] <= wall[0] <= places[-1]]
    rises = (smooth - smooth.min()) / inflation
    return sorted([*zip(grid.tolist(), rises.tolist(), strict=True), *beyond])


def _local_quadratic(offsets: np.ndarray, values: np.ndarray) -> float:
    """Loess at the offset zero, with tricube weights on the six nearest."""
    reach = 1.2 * np.sort(np.abs(offsets))[:6][-1] + 1e-300
    roots = np.maximum(1 - np.abs(offsets / reach) ** 3, 0) ** 1.5
    terms = np.vander(offsets / reach, min(len(values), 3))
    return float(np.linalg.lstsq(terms * roots[:, None], values * roots)[0][-1])
