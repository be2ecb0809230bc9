"""Draws of each subject's coordinates, for importance sampling.

They come from a mixture of normal distributions. One of those is the population's own, which bounds
the weights (Hesterberg 1995, Technometrics 37, 185). The points are Sobol's, randomised apart for
each subject and for each of a few replicates, whose spread gives the Monte Carlo error (L'Ecuyer
and Lemieux 2002, Recent Advances in Randomized Quasi-Monte Carlo Methods).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

REPLICATES = 4
_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 8)  # of the draws, from each part of a mixture
_BITS = 30


class Normal(NamedTuple):
    """A distribution for each subject."""

    mean: np.ndarray
    covariance: np.ndarray

    def widened(self, factor: float) -> "Normal":
        return Normal(self.mean, factor**2 * self.covariance)


class Draws(NamedTuple):
    """As `(draws, subjects, ...)`, with one replicate's after another's."""

    coordinates: np.ndarray
    log_density: np.ndarray  # of the mixture


def log_normal(coordinates: np.ndarray, mean: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The log-density, less a constant. The `mean` and Cholesky factor are one, or by subject."""
    inverse, centred = np.linalg.inv(root).swapaxes(-1, -2), coordinates - mean
    if root.ndim == 2:
        white = (centred.reshape(len(centred) * centred.shape[1], -1) @ inverse).reshape(
            centred.shape
        )
    else:
        white = (centred.swapaxes(0, 1) @ inverse).swapaxes(0, 1)
    determinant = np.log(np.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
    return -np.einsum("knd,knd->kn", white, white) / 2 - determinant


def draw(mixture: Sequence[Normal], count: int, generator: np.random.Generator) -> Draws:
    """`count` is a power of two, and at least 32."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    subjects, size = mixture[0].mean.shape
    if not size:
        return Draws(np.zeros((REPLICATES, subjects, 0)), np.zeros((REPLICATES, subjects)))
    # The diagonal is raised by more than its rounding.
    roots = [np.linalg.cholesky(x.covariance * (1 + 1e-9 * np.eye(size))) for x in mixture]
    sobol = qmc.Sobol(size, bits=_BITS, seed=generator).random(count // REPLICATES)
    digits, parts = (sobol * 2**_BITS).astype(np.int64), []
    for each, root, share in zip(mixture, roots, _SHARES, strict=True):
        masks = generator.integers(2**_BITS, size=(REPLICATES, subjects, 1, size))
        white = ndtri(((digits[: int(share * len(digits))] ^ masks) + 0.5) / 2**_BITS)
        parts.append((white @ root.swapaxes(-1, -2)).swapaxes(1, 2) + each.mean)
    coordinates = np.concatenate(parts, 1).reshape(count, subjects, size)
    densities = np.array([
        np.log(share) + log_normal(coordinates, each.mean, root)
        for each, root, share in zip(mixture, roots, _SHARES, strict=True)
    ])  # fmt: skip
    top = densities.max(0)
    return Draws(coordinates, top + np.log(np.exp(densities - top).sum(0)))


def normalised(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights that add up to 1 for each subject, and the logarithm of their mean before."""
    top = np.maximum(log_weights.max(0), -1e300)
    weights = np.exp(log_weights - top)
    with np.errstate(all="ignore"):
        return np.nan_to_num(weights / weights.sum(0)), top + np.log(weights.mean(0))


def moments(coordinates: np.ndarray, weights: np.ndarray) -> Normal:
    """Each subject's weighted mean and covariance."""
    mean = np.einsum("kn,knd->nd", weights, coordinates)
    centred = (coordinates - mean).swapaxes(0, 1)
    return Normal(mean, (centred * weights.T[..., None]).swapaxes(1, 2) @ centred)


def matched(coordinates: np.ndarray, weights: np.ndarray, guess: Normal) -> Normal:
    """The `moments`, drawn towards a `guess` as far as few of the draws have any weight."""
    found, effective = moments(coordinates, weights), 1 / np.maximum((weights**2).sum(0), 1e-9)
    trust = (effective / (effective + 2 * guess.mean.shape[1] + 2) * weights.any(0))[:, None]
    gap = found.mean - guess.mean
    between = (1 - trust[..., None]) * gap[:, None] * gap[..., None]
    change = trust[..., None] * (found.covariance + between - guess.covariance)
    return Normal(guess.mean + trust * gap, guess.covariance + change)
