"""Draws of each subject's coordinates, for importance sampling.

They come from a mixture. Parts of it have heavy tails, and one is the population itself, which
bounds the weights (Hesterberg 1995, Technometrics 37, 185). The points are Sobol's, randomised
apart for each subject and for each of a few replicates, whose spread gives the Monte Carlo error
(L'Ecuyer and Lemieux 2002, Recent Advances in Randomized Quasi-Monte Carlo Methods).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

REPLICATES = 4
_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 8)  # of the draws, from each part of a mixture
_HEAVY = (False, True, True, False)  # which have Student's t, of two degrees, along each axis
_REACH = 6  # at which that is cut off, since the farthest draws would be slow to solve
_KEPT = _REACH / np.sqrt(2 + _REACH**2)
_BITS = 30


class Normal(NamedTuple):
    """A distribution for each subject."""

    mean: np.ndarray
    covariance: np.ndarray


class Draws(NamedTuple):
    """As `(draws, subjects, ...)`, with one replicate's after another's."""

    coordinates: np.ndarray
    log_density: np.ndarray  # of the mixture


def _log_density(
    coordinates: np.ndarray, mean: np.ndarray, root: np.ndarray, heavy: bool
) -> np.ndarray:
    """Times (2 pi)^(d / 2), for d effects."""
    white = (coordinates - mean).swapaxes(0, 1) @ np.linalg.inv(root).swapaxes(1, 2)
    determinant = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
    if heavy:
        found = -1.5 * np.log(((2 + white**2) * np.cbrt(_KEPT**2 / (2 * np.pi))).prod(-1)).T
        return np.where(
            (np.abs(white) <= _REACH * 1.000001).all(-1).T, found - determinant, -np.inf
        )
    return -np.einsum("nkd,nkd->kn", white, white) / 2 - determinant


def draw(mixture: Sequence[Normal], count: int, generator: np.random.Generator) -> Draws:
    """`count` is a power of two, and at least 32."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    subjects, size = mixture[0].mean.shape
    if not size:
        return Draws(np.zeros((REPLICATES, subjects, 0)), np.zeros((REPLICATES, subjects)))
    # The diagonal is raised by more than its rounding.
    roots = [np.linalg.cholesky(x.covariance * (1 + 1e-9 * np.eye(size))) for x in mixture]
    parts = list(zip(mixture, roots, _SHARES, _HEAVY, strict=True))
    sobol = qmc.Sobol(size, bits=_BITS, seed=generator).random(count // REPLICATES)
    digits, drawn = (sobol * 2**_BITS).astype(np.int64), []
    for each, root, share, heavy in parts:
        masks = generator.integers(2**_BITS, size=(REPLICATES, subjects, 1, size))
        uniform = ((digits[: int(share * len(digits))] ^ masks) + 0.5) / 2**_BITS
        signed = _KEPT * (2 * uniform - 1)
        white = signed * np.sqrt(2 / (1 - signed**2)) if heavy else ndtri(uniform)
        drawn.append((white @ root.swapaxes(1, 2)).swapaxes(1, 2) + each.mean)
    coordinates = np.concatenate(drawn, 1).reshape(count, subjects, size)
    densities = np.array([
        np.log(share) + _log_density(coordinates, each.mean, root, heavy)
        for each, root, share, heavy in parts
    ])  # fmt: skip
    top = densities.max(0)
    return Draws(coordinates, top + np.log(np.exp(densities - top).sum(0)))


def moments(coordinates: np.ndarray, weights: np.ndarray) -> Normal:
    """Each subject's weighted mean and covariance."""
    mean = np.einsum("kn,knd->nd", weights, coordinates)
    centred = (coordinates - mean).swapaxes(0, 1)
    return Normal(mean, (centred * weights.T[..., None]).swapaxes(1, 2) @ centred)


def effective_size(weights: np.ndarray) -> np.ndarray:
    """How many draws of equal weight would be as good, for each subject."""
    return weights.any(0) / np.maximum((weights**2).sum(0), 1e-300)


def matched(
    coordinates: np.ndarray, weights: np.ndarray, guess: Normal, worth: np.ndarray
) -> Normal:
    """The `moments`, pooled with a `guess` that is `worth` so many draws."""
    found, effective = moments(coordinates, weights), effective_size(weights)
    trust = (effective / (effective + worth))[:, None]
    gap = found.mean - guess.mean
    between = (1 - trust[..., None]) * gap[:, None] * gap[..., None]
    change = trust[..., None] * (found.covariance + between - guess.covariance)
    return Normal(guess.mean + trust * gap, guess.covariance + change)
