"""The Hessian of a loss at its minimum, from differences of its gradient.

Fisher's information leaves out the residuals times the predictions' second derivatives. Where the
first derivatives nearly cancel, that part is most of the curvature. The information still gives the
directions and the lengths of the steps, so each direction is found to its own accuracy.
"""

import numpy as np

from jaxsim.fitting.search import Outcome
from jaxsim.fitting.surface import Surface
from jaxsim.fitting.uncertainty import covariance, principal_axes

_STEP, _LONGEST_STEP = 0.02, 1e-4  # in standard errors, and in the unit cube


def hessian(surface: Surface, outcome: Outcome) -> np.ndarray:
    """In the unit cube. It is singular in each direction in which the loss does not curve up.

    The loss has no Hessian at a kink, nor need it curve up off a minimum or across a bound. There
    the information stands in, and a parameter on a bound is held for the others.
    """
    base = outcome.best
    free = np.abs(base.point - 0.5) < 0.5 - _LONGEST_STEP
    if outcome.at_a_kink or not outcome.converged or not free.any():
        return base.curvature
    sizes, strengths, directions = principal_axes(base.curvature[np.ix_(free, free)])
    seen = strengths > 0
    # A step of one standard error along each axis, and what takes a move back to those steps.
    axes = np.zeros((seen.sum(), len(free)))
    axes[:, free] = (directions[:, seen] / np.sqrt(strengths[seen]) / sizes[:, None]).T
    back = directions[:, seen] * np.sqrt(strengths[seen]) * np.nan_to_num(sizes, posinf=0)[:, None]
    found = base.curvature.copy()
    if len(axes):
        found[np.ix_(free, free)] = back @ _along(surface, outcome, axes) @ back.T
    spread, null = covariance(base.curvature)
    found[~free], found[:, ~free] = 0, 0
    found[~free, ~free] = 2 / np.where(null, np.inf, np.diag(spread))[~free]
    return found


def _along(surface: Surface, outcome: Outcome, axes: np.ndarray) -> np.ndarray:
    """The Hessian in steps along the `axes`, in which the information's is twice the identity."""
    base = outcome.best
    steps = np.minimum(_STEP, _LONGEST_STEP / np.abs(axes).max(1))[:, None]
    moved = surface.at(base.point + np.concatenate([steps * axes, -steps * axes]))
    changes = np.array(
        [x.gradient - base.gradient if x.value < np.inf else 0 * base.point for x in moved]
    )
    ahead, behind = np.split(changes @ axes.T / np.concatenate([steps, -steps]), 2)
    found = (ahead + behind) / 2
    # Of an entry's two estimates, that from the longer step has less of the solver's noise.
    found = (found * steps**2 + found.T * steps.T**2) / (steps**2 + steps.T**2)
    failed = np.isinf([x.value for x in moved]).reshape(2, -1).any(0)
    uneven = failed | (
        np.abs(np.diag(ahead - behind)) > 2 + np.abs(np.diag(found))
    )  # A kink is near.
    found = np.where(uneven[:, None] | uneven[None], 2 * np.eye(len(axes)), found)
    strengths, directions = np.linalg.eigh(found)
    return directions * np.maximum(strengths, 0) @ directions.T
