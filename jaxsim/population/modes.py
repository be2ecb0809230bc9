"""Each subject's most likely random effects, and the model made linear about them.

The slopes are central differences, which need no second compiled program. They only place the
draws and shape the optimiser's steps, so their error does not reach the estimates.
"""

from typing import NamedTuple

import numpy as np

from jaxsim.population.conditional import Conditional, Rows
from jaxsim.population.distribution import Population, Values
from jaxsim.population.parameters import Parameters

_NUDGE, _NUDGE_IN_THE_CUBE = 2e-3, 1e-5  # the first as a share of an effect's SD
_LONGEST_STEP = 1.5  # in those SDs
_SHARES_OF_A_STEP = np.array([2, 1, 0.4, 0.1])
_MOST_STEPS = 30


class Linear(NamedTuple):
    """What the linear model says at the modes.

    Attributes:
        covariance: Of each subject's coordinates, given its data.
        shifts: How each subject's mode moves with each estimate that is `solved`.
        information: Fisher's, about the estimates in the unit cube.
    """

    covariance: np.ndarray
    shifts: np.ndarray
    information: np.ndarray


class Individuals:
    """The subjects, with the population held at one point of the unit cube."""

    def __init__(self, conditional: Conditional, parameters: Parameters, point: np.ndarray) -> None:
        self.conditional, self.parameters, self.point = conditional, parameters, point
        self.population = parameters.at(point)
        self.precision = np.linalg.inv(self.population.covariance)
        self._nudges = _NUDGE * np.sqrt(np.diag(self.population.covariance))

    def values(self, coordinates: np.ndarray, population: Population | None = None) -> Values:
        return (population or self.population).values(self.conditional.fixed, coordinates)

    def deviances(self, coordinates: np.ndarray) -> np.ndarray:
        return self.conditional.deviances(self.values(coordinates), [self.population.sizes])[0]

    def penalty(self, coordinates: np.ndarray) -> np.ndarray:
        """Minus twice the log-density of the coordinates, less a constant."""
        etas = coordinates - self.population.mean
        return ((etas @ self.precision) * etas).sum(-1)

    def best_of(self, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each subject's most likely candidate, with its loss and its index."""
        losses = self.deviances(candidates) + self.penalty(candidates)
        index, each = losses.argmin(0), np.arange(losses.shape[1])
        return candidates[index, each], losses[index, each], index

    def modes(
        self, candidates: np.ndarray, tolerance: float = 0.05, steps: int = _MOST_STEPS
    ) -> np.ndarray:
        """By Gauss-Newton steps from each subject's best candidate, until none gains much."""
        here, loss, _ = self.best_of(candidates)
        reach = np.ones((len(here), 1))
        for _ in range(steps if here.size else 0):
            rows = self.conditional.rows(self.values(self._around(here)), self.population.sizes)
            information = self._products(rows, self._nudges) + self.precision
            slope = _slopes(rows.deviance, self._nudges).T / 2
            slope += (here - self.population.mean) @ self.precision
            step = -_solved(information, slope[..., None])[..., 0]
            promised = -(slope * step).sum(1, keepdims=True) * reach
            if (promised < tolerance).all():
                break
            length = np.sqrt(self.penalty(step + self.population.mean))[:, None]
            step *= reach * _LONGEST_STEP / np.maximum(length, _LONGEST_STEP)
            found, lower, _ = self.best_of(here + _SHARES_OF_A_STEP[:, None, None] * step)
            gains = lower < loss - tolerance / 100
            reach = np.where(gains[:, None], np.minimum(4 * reach, 1), reach / 30)
            here, loss = np.where(gains[:, None], found, here), np.where(gains, lower, loss)
        return here

    def linearised_loss(self, modes: np.ndarray) -> float:
        """The loss of the model that is linear about the modes, with its errors' SDs held there.

        Completing the square gives, for each subject, its loss at the mode - g' S g - ln |S P|,
        where g is half the gradient of that loss; S and P are as in `linear`.
        """
        coordinates = np.concatenate([modes[None], self._around(modes)])
        rows = self.conditional.rows(self.values(coordinates), self.population.sizes)
        slopes = (_slopes(rows.misfit[1:], self._nudges) / rows.sd[0]).T
        matrix = np.tile(self.precision, (len(modes), 1, 1))
        slope = (modes - self.population.mean) @ self.precision
        np.add.at(matrix, self.conditional.owner, slopes[:, None] * slopes[..., None])
        np.add.at(slope, self.conditional.owner, slopes * (rows.misfit[0] / rows.sd[0])[:, None])
        gains = (slope * _solved(matrix, slope[..., None])[..., 0]).sum(1)
        sizes = np.linalg.slogdet(matrix)[1] - np.linalg.slogdet(self.precision)[1]
        return float((rows.deviance[0] + self.penalty(modes) - gains + sizes).sum())

    def _around(self, coordinates: np.ndarray) -> np.ndarray:
        """With each effect in turn nudged up and down."""
        nudges = np.stack([np.diag(self._nudges), -np.diag(self._nudges)], 1)
        return coordinates + nudges.reshape(2 * len(nudges), 1, len(nudges))

    def _products(self, rows: Rows, nudges: np.ndarray) -> np.ndarray:
        """Each subject's Fisher information, (f' f'^T + 2 sd' sd'^T) / sd^2 over its rows."""
        from scipy.special import ndtr

        side, subjects = self.conditional.seen.censored, len(self.conditional.subjects)
        sd, misfit = rows.sd[:2].mean(0), rows.misfit[:2].mean(0)
        with np.errstate(all="ignore"):
            # A censored value tells little once its prediction is well beyond the limit.
            weight = np.nan_to_num(np.where(side, ndtr(-side * misfit / sd), 1) ** 0.5 / sd)
        found = np.zeros((subjects, len(nudges), len(nudges)))
        for part, factor in ((rows.misfit, 1), (rows.sd, 2 * (side == 0))):
            slopes = (_slopes(part, nudges) * weight * np.sqrt(factor)).clip(-1e12, 1e12)
            for i, j in zip(*np.tril_indices(len(nudges)), strict=True):
                found[:, i, j] += np.bincount(
                    self.conditional.owner, slopes[i] * slopes[j], subjects
                )
        return found + np.tril(found, -1).swapaxes(1, 2)

    def linear(self, modes: np.ndarray, before: Linear | None) -> Linear:
        """As in the first-order conditional method (Lindstrom and Bates 1990, Biometrics 46, 673).

        Let M be a subject's information about its coordinates and the other estimates, and P the
        population's precision. Then its covariance is S = (M_11 + P)^-1, and its information about
        the population's mean is B = P - P S P, and about its covariance W, tr(B W' B W') / 2.
        """
        parameters, size, precision = self.parameters, modes.shape[1], self.precision
        others = np.flatnonzero(parameters.solved | parameters.of_errors)
        nudges = np.full(len(self.point), _NUDGE_IN_THE_CUBE)
        # Between very wide bounds, even that is a long way.
        if before is not None and len(before.information) == len(nudges):
            nudges /= np.sqrt(np.diag(before.information).clip(0) * nudges**2 / 0.01).clip(1, 1e7)
        moves, centre = np.diag(nudges), self.point.clip(nudges, 1 - nudges)
        pairs = [[parameters.at(centre + move), parameters.at(centre - move)] for move in moves]
        moved = [each for index in others for each in pairs[index]]
        parts = [self.values(self._around(modes)), *(self.values(modes[None], x) for x in moved)]
        every = [self.population] * 2 * size + moved
        rows = self.conditional.rows(
            {name: np.concatenate([each[name] for each in parts]) for name in parts[0]},
            {name: np.array([each.sizes[name] for each in every]) for name in parameters.sizes},
        )
        own = self._products(rows, np.r_[self._nudges, nudges[others]])
        covariance = _solved(own[:, :size, :size] + precision, np.eye(size)[None])
        shifts = np.zeros((*modes.shape, len(moves)))
        shifts[..., others] = -covariance @ own[:, :size, size:]
        means = np.array([up.mean - down.mean for up, down in pairs]).T / (2 * nudges)
        spreads = np.array([up.covariance - down.covariance for up, down in pairs])
        spreads /= 2 * nudges[:, None, None]
        about_mean = precision - precision @ covariance @ precision
        crossed = -means.T @ precision @ shifts.sum(0)
        information = means.T @ about_mean.sum(0) @ means + crossed + crossed.T
        left = own[:, size:, size:] + own[:, size:, :size] @ shifts[..., others]
        information[np.ix_(others, others)] += left.sum(0)
        turned = about_mean[:, None] @ spreads[None]
        information += np.einsum("naij,nbji->ab", turned, turned, optimize=True) / 2
        return Linear(covariance, shifts * parameters.solved, information)


def _slopes(values: np.ndarray, nudges: np.ndarray) -> np.ndarray:
    """From values that alternate between a nudge up and one down. A failed solve gives none."""
    with np.errstate(all="ignore"):
        found = (values[::2] - values[1::2]) / (2 * nudges[:, None])
    return np.where(np.isfinite(found), found, 0).clip(-1e100, 1e100)


def _solved(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The diagonal is raised by more than its rounding, so that no matrix is singular."""
    return np.linalg.solve(matrices * (1 + 1e-10 * np.eye(matrices.shape[-1])), right)
