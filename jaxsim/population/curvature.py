"""What a noisy gradient and Hessian say: how to step, what is on a bound, and how sure that is."""

import numpy as np

from jaxsim.fitting.surface import Local
from jaxsim.fitting.uncertainty import covariance

_SINGULAR, _LEAST_CURVATURE = 1e-6, 0.1
_NO_SLOPE = 1e-6


def tamed(hessian: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Hessian without what is flat or curves down; and one that is fit for taking steps.

    Both are flat where the `expected` Hessian is, since there the differences are only error.
    """
    sizes = np.sqrt(np.maximum(np.diag(expected), 1e-6))
    strengths, axes = np.linalg.eigh(expected / np.outer(sizes, sizes))
    axes, roots = axes[:, strengths > _SINGULAR], np.sqrt(strengths[strengths > _SINGULAR])
    whitening, back = axes / roots / sizes[:, None], axes * roots * sizes[:, None]
    ratios, turns = np.linalg.eigh(whitening.T @ hessian @ whitening)
    back = back @ turns
    for_steps = np.maximum(np.abs(ratios), _LEAST_CURVATURE)
    return back * np.maximum(ratios, 0) @ back.T, back * for_steps @ back.T


def pinned(base: Local) -> np.ndarray:
    """Which estimates are on a bound, or are pressing towards one."""
    room = np.where(base.gradient < 0, 1 - base.point, base.point)
    return np.abs(base.gradient) > np.diag(base.curvature) * room + _NO_SLOPE


def noise_in_a_step(base: Local, held: np.ndarray) -> tuple[float, float]:
    """The gain that noise alone would promise; and the largest Monte Carlo error.

    That is of an estimate over its standard error, or of a curvature over its size.
    """
    moves = ~(held | pinned(base))
    moving = np.ix_(moves, moves)
    spread, noise = covariance(base.curvature[moving])[0], base.details.noise[moving] / 4
    errors = np.diag(spread @ noise @ spread) / np.maximum(np.diag(spread), 1e-300)
    curvatures = np.maximum(np.diag(base.curvature), 1)
    relative = (base.details.sample.derivatives.hessian_errors / curvatures)[moves]
    return float(np.trace(spread @ noise)), float(np.r_[np.sqrt(errors), relative].max(initial=0))
