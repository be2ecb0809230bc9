"""The population's likelihood, with its gradient and its Hessian, by importance sampling.

With draws x_k from a density q, the likelihood of a subject's data y is

    L = mean over k of p(y | x_k) p(x_k) / q(x_k).

The same draws serve at nearby estimates, so L is smooth in those, and its derivatives are central
differences. Only an estimate that has no random effect needs new solves. For it the draws move as
the subject's mode does, which leaves L unbiased and takes most of the noise out of its differences.
Nothing is assumed of how p(y | x) depends on x, so a lag may put kinks or jumps in it.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxsim.population import sampling
from jaxsim.population.distribution import Population
from jaxsim.population.modes import Individuals, Linear
from jaxsim.population.sampling import REPLICATES, Normal

_STEP, _LONGEST_STEP = 0.2, 0.005  # of a difference: in standard errors, and in the unit cube
_FIRST_CANDIDATES, _TRIAL_DRAWS = 32, (64, 1024)
_LONGER_IF_SOLVED = 3  # since a draw that moves across a jump adds noise
_AT_ONCE = 2**19  # draws times subjects times moves, which then stay in the cache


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
    linear: Linear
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
            candidates = population.draw((_FIRST_CANDIDATES, subjects), generator)
        else:
            # Any effect that has collapsed since is left out.
            kept = [before.individuals.population.varies.index(x) for x in population.varies]
            earlier = [before.modes, before.best_draws(), before.posterior.mean]
            candidates = np.stack(earlier)[..., kept]
        self.modes = individuals.modes(np.concatenate([candidates, prior.mean[None]]))
        self.linear = individuals.linear(self.modes, before.linear if before else None)
        guess = laplace = Normal(self.modes, self.linear.covariance)
        worth = np.full(subjects, 2.0 * len(population.varies) + 2)
        if before is not None and order != 1:  # Near the maximum, little changes in a step.
            guess = Normal(candidates[2], before.posterior.covariance[:, kept][..., kept])
            worth += sampling.effective_size(before.weights) / 2
        trials = int(np.clip(count // 4, *_TRIAL_DRAWS))
        self.draws = sampling.draw([guess, guess, laplace, prior], trials, generator)
        self._weigh(still)
        fitted = sampling.matched(self.draws.coordinates, self.weights, guess, worth)
        self.draws = sampling.draw([fitted, fitted, laplace, prior], count, generator)
        stencil = _Stencil(individuals, self.linear.information, order)
        losses, shares = self._weigh(np.concatenate([still, stencil.moves]))
        self.posterior = sampling.matched(self.draws.coordinates, self.weights, fitted, worth)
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
        totals = np.zeros((len(moves), REPLICATES, len(self.modes)))
        sharing_solves = collections.defaultdict(list)
        for index, move in enumerate(moves):
            sharing_solves[tuple(move * parameters.solved)].append(index)
        for solved, members in sharing_solves.items():
            own = [populations[index] for index in members]
            coordinates = self.draws.coordinates + self.linear.shifts @ np.array(solved)
            sizes = {tuple(each.sizes.values()): each.sizes for each in own}
            found = individuals.conditional.deviances(
                individuals.values(coordinates, own[0]), list(sizes.values())
            )
            if members[0] == 0:
                top = self._keep(found[0])
            rest = np.moveaxis(-found / 2 - (self.draws.log_density + top)[None], 0, -1)
            which = [list(sizes).index(tuple(each.sizes.values())) for each in own]
            totals[members] = _summed(coordinates, own, rest, which)
        with np.errstate(all="ignore"):
            logliks = top + np.log(totals.sum(1) / len(self.weights))
            return -2 * logliks.sum(1), totals / totals.sum(1, keepdims=True)

    def _keep(self, deviances: np.ndarray) -> np.ndarray:
        """Give the logarithm of each subject's largest weight, by which all are then divided."""
        individuals = self.individuals
        joint = -(deviances + individuals.penalty(self.draws.coordinates)) / 2
        logs = joint - np.log(np.diag(individuals.population.root)).sum() - self.draws.log_density
        weights = np.exp(logs - (top := np.maximum(logs.max(0), -1e300)))
        self.deviances, self._best = deviances, joint.argmax(0)
        self.weights = weights / np.maximum(weights.sum(0), 1)
        return top

    def best_draws(self) -> np.ndarray:
        return self.draws.coordinates[self._best, np.arange(len(self.modes))]

    def strengths(self) -> np.ndarray:
        """Over its standard error: each effect's variance, and what earlier ones leave of that.

        For a variance along v it is sqrt(sum of (v' B v)^2 / 2); `Individuals.linear` has B.
        The square is a product of two halves of the draws, whose errors then do not add to it.
        """
        precision, root, halves = self.individuals.precision, self.individuals.population.root, []
        axes = np.stack([np.diag(np.linalg.norm(root, axis=1)), root])
        for draws, weights in zip(
            np.split(self.draws[0], 2), np.split(self.weights, 2), strict=True
        ):
            own = sampling.moments(draws, weights / np.maximum(weights.sum(0), 1e-300)).covariance
            halves.append(
                np.einsum("aij,nik,akj->naj", axes, precision - precision @ own @ precision, axes)
            )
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


def _summed(
    coordinates: np.ndarray, populations: Sequence[Population], rest: np.ndarray, which: list[int]
) -> np.ndarray:
    """Each population's density times exp(rest[..., which]), summed over each replicate's draws.

    A log-density is linear in the products of two coordinates, so one matrix product gives all.
    """
    centre, (i, j) = populations[0].mean, np.triu_indices(coordinates.shape[-1] + 1)

    def coefficients(population: Population) -> np.ndarray:
        white = np.linalg.solve(
            population.root, np.c_[np.eye(len(centre)), centre - population.mean]
        )
        form = -white.T @ white / 2
        form[-1, -1] -= np.log(np.diag(population.root)).sum()
        return form[i, j] * (1 + (i != j))

    matrix, (count, subjects, _) = np.array([*map(coefficients, populations)]).T, rest.shape
    totals, each = np.zeros((REPLICATES, subjects, len(which))), count // REPLICATES
    stride = min(1 << (_AT_ONCE // (subjects * max(matrix.shape)) + 1).bit_length() - 1, each)
    for start in range(0, count, stride):
        part = slice(start, start + stride)
        centred = np.pad(coordinates[part] - centre, [(0, 0), (0, 0), (0, 1)], constant_values=1)
        logs = np.tensordot(centred[..., i] * centred[..., j], matrix, 1) + rest[part][..., which]
        with np.errstate(over="ignore"):
            totals[start // each] += np.exp(logs).sum(0)
    return np.moveaxis(totals, -1, 0)


def _noise(deviations: np.ndarray) -> np.ndarray:
    """The covariance of sums over the subjects, from each replicate's part in their errors."""
    flat = deviations.reshape(len(deviations), -1)
    return flat @ flat.T * REPLICATES / (REPLICATES - 1)
