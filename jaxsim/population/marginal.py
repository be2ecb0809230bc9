"""The population's likelihood, with its gradient and its Hessian, by importance sampling.

With draws x_k from a density q, the likelihood of a subject's data y is

    L = mean over k of p(y | x_k) p(x_k) / q(x_k).

The same draws serve at nearby estimates, so L is smooth in those, and its derivatives are central
differences. Only an estimate that has no random effect needs new solves. For it the draws move as
the subject's mode does, which leaves L unbiased and takes most of the noise out of its differences.
Nothing is assumed of how p(y | x) depends on x, so a lag may put kinks or jumps in it.
"""

import collections
from typing import NamedTuple

import numpy as np

from jaxsim.population import sampling
from jaxsim.population.modes import Individuals
from jaxsim.population.sampling import REPLICATES, Normal

_STEP, _LONGEST_STEP = 0.2, 0.005  # of a difference: in standard errors, and in the unit cube
_FIRST_CANDIDATES, _TRIAL_DRAWS = 128, (64, 1024)
_LONGER_IF_SOLVED = 3  # since a draw that moves across a jump adds noise
_WIDER = 2


class Derivatives(NamedTuple):
    """Of the loss, in the unit cube."""

    gradient: np.ndarray
    noise: np.ndarray  # the covariance of the gradient's Monte Carlo error
    hessian: np.ndarray | None
    hessian_errors: np.ndarray  # the Monte Carlo error of each entry of its diagonal


class Sample:
    """Weighted draws for each subject, at one point.

    Attributes:
        loss: Minus twice the log-likelihood, less a constant; `loss_stderr` is its error.
        derivatives: Those of the loss, up to the `order` that was asked for.
        modes: Each subject's most likely coordinates.
        posterior: The normal distribution that is nearest to that of each subject's coordinates.
    """

    modes: np.ndarray
    posterior: Normal
    weights: np.ndarray  # of each draw, like its `deviances`

    def __init__(
        self,
        individuals: Individuals,
        before: "Sample | None",
        count: int,
        order: int,
        generator: np.random.Generator,
    ) -> None:
        """A few trial draws show where to make the `count` that are kept."""
        self.individuals, population = individuals, individuals.population
        subjects, still = len(individuals.conditional.subjects), 0 * individuals.point[None]
        prior = Normal(
            np.tile(population.mean, (subjects, 1)),
            np.tile(population.covariance, (subjects, 1, 1)),
        )
        if before is None:
            candidates = sampling.draw([prior] * 4, _FIRST_CANDIDATES, generator).coordinates
        else:
            candidates = np.stack([before.modes, before.best_draws(), before.posterior.mean])
        self.modes = individuals.modes(np.concatenate([candidates, prior.mean[None]]))
        self.linear = individuals.linear(self.modes)
        laplace = earlier = Normal(self.modes, self.linear.covariance)
        if before is not None:
            moved = before.posterior.mean + self.modes - before.modes
            earlier = Normal(moved, before.posterior.covariance)
        mixture = [laplace, earlier, laplace.widened(_WIDER), prior]
        self.draws = sampling.draw(mixture, int(np.clip(count // 4, *_TRIAL_DRAWS)), generator)
        self._weigh(still)
        fitted = sampling.matched(self.draws.coordinates, self.weights, laplace)
        self.draws = sampling.draw(
            [fitted, fitted.widened(_WIDER), laplace, prior], count, generator
        )
        stencil = _Stencil(individuals, self.linear.information, order)
        losses, shares = self._weigh(np.concatenate([still, stencil.moves]))
        self.posterior = sampling.matched(self.draws.coordinates, self.weights, fitted)
        self.loss = float(losses[0])
        self.loss_stderr = 2 * float(np.sqrt(_noise(shares[:1] - 1 / REPLICATES)[0, 0]))
        with np.errstate(invalid="ignore"):
            self.derivatives = stencil.derivatives(losses[1:] - self.loss, shares[1:] - shares[0])

    def _weigh(self, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss after each move, and each replicate's share of each subject's weight.

        The first move is none, and its `deviances` and `weights` are kept.
        """
        individuals, parameters = self.individuals, self.individuals.parameters
        populations = [parameters.at(individuals.point + move) for move in moves]
        losses, shares = np.zeros(len(moves)), np.zeros((len(moves), REPLICATES, len(self.modes)))
        sharing_solves = collections.defaultdict(list)
        for index, move in enumerate(moves):
            sharing_solves[tuple(move * parameters.solved)].append(index)
        for solved, members in sharing_solves.items():
            coordinates = self.draws.coordinates + self.linear.shifts @ np.array(solved)
            sizes = {tuple(populations[x].sizes.values()): populations[x].sizes for x in members}
            values = individuals.values(coordinates, populations[members[0]])
            found = individuals.conditional.deviances(values, list(sizes.values()))
            for index in members:
                own = populations[index]
                deviances = found[list(sizes).index(tuple(own.sizes.values()))]
                joint = sampling.log_normal(coordinates, own.mean, own.root) - deviances / 2
                weights, logliks = sampling.normalised(joint - self.draws.log_density)
                losses[index] = -2 * logliks.sum()
                shares[index] = weights.reshape(REPLICATES, -1, len(logliks)).sum(1)
                if index == 0:
                    self.deviances, self.weights, self._best = deviances, weights, joint.argmax(0)
        return losses, shares

    def best_draws(self) -> np.ndarray:
        return self.draws.coordinates[self._best, np.arange(len(self.modes))]

    def strengths(self) -> np.ndarray:
        """Each variance over its own standard error, which is sqrt(sum of (B_jj W_jj)^2 / 2).

        B and W are as in `Individuals.linear`. The square is a product of two halves of the draws,
        whose errors then do not add to it.
        """
        precision, root, halves = self.individuals.precision, self.individuals.population.root, []
        for draws, weights in zip(
            *(np.split(x, 2) for x in (self.draws[0], self.weights)), strict=True
        ):
            own = sampling.moments(draws, weights / np.maximum(weights.sum(0), 1e-300)).covariance
            about_mean = precision - precision @ own @ precision
            halves.append(np.diagonal(about_mean, axis1=1, axis2=2) * (root**2).sum(1))
        return np.sqrt(np.maximum((halves[0] * halves[1]).sum(0) / 2, 0))


class _Stencil:
    """The moves that give derivatives of the first or second `order`, and none for the order 0.

    Each estimate moves by a and by b: up and down, or near a bound twice one way. So do pairs.
    """

    def __init__(self, individuals: Individuals, information: np.ndarray, order: int) -> None:
        point = individuals.point
        step = _STEP / np.sqrt(np.maximum(np.diag(information), (_STEP / _LONGEST_STEP) ** 2))
        step *= np.where(individuals.parameters.solved, _LONGER_IF_SOLVED, 1)
        a = np.where(point + step > 1, -step, step)
        b = np.where((point - a < 0) | (point - a > 1), 2 * a, -a)
        self._order, self._steps = order, (a, b)
        self._pairs = i, j = np.triu_indices(len(point) * (order == 2), 1)
        moves = np.concatenate([y for x in map(np.diag, (a, b)) for y in (x, x[i] + x[j])])
        self.moves = moves if order else moves[:0]

    def derivatives(self, rises: np.ndarray, shares: np.ndarray) -> Derivatives | None:
        """From the change, after each move, in what `Sample._weigh` finds."""
        if not self._order:
            return None
        (a, b), (i, j), size = self._steps, self._pairs, self.moves.shape[1]
        first, second = np.split(rises, 2)
        gradient = (first[:size] * b / a - second[:size] * a / b) / (b - a)
        ahead, behind = shares[:size].T, shares[len(first) :][:size].T
        noise = 4 * _noise(((ahead - behind) / (a - b)).T)
        errors = 4 * np.sqrt(np.diag(_noise(((ahead / a - behind / b) / (a - b)).T)))
        hessian = np.diag(2 * (first[:size] / a - second[:size] / b) / (a - b))
        hessian[i, j] = hessian[j, i] = sum(
            (rise[size:] - rise[i] - rise[j]) / (2 * step[i] * step[j])
            for rise, step in ((first, a), (second, b))
        )
        return Derivatives(gradient, noise, hessian if self._order == 2 else None, errors)


def _noise(deviations: np.ndarray) -> np.ndarray:
    """The covariance of sums over the subjects, from each replicate's part in their errors."""
    flat = deviations.reshape(len(deviations), -1)
    return flat @ flat.T * REPLICATES / (REPLICATES - 1)
