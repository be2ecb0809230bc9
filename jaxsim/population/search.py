"""Maximises the population's likelihood, and judges when that is done.

The steps are those of `TrustRegion`. At first they use few draws and the linear model's curvature.
Once that promises no more than noise, they use the likelihood's own Hessian, and the draws are
multiplied until the Monte Carlo error of each estimate is small beside its standard error.
"""

from typing import NamedTuple

import numpy as np

from jaxsim.ensemble.progress import Progress
from jaxsim.fitting.surface import Local
from jaxsim.fitting.trust_region import TrustRegion, promised_gain
from jaxsim.fitting.uncertainty import covariance
from jaxsim.population.marginal import Sample
from jaxsim.population.modes import Individuals
from jaxsim.population.parameters import Parameters
from jaxsim.population.study import REPLICATES, Study

_NEAR, _CONVERGED = 0.3, 0.02  # of the loss, that a step promises; 1 is a standard error's worth
_SMALL_ERROR, _LARGEST_ERROR = 0.04, 0.2  # of Monte Carlo, as a share of a standard error
_LOGLIK_ERROR = 0.08
_PATIENCE = 4  # steps in a row that fail
_MOST_DRAWS, _MOST_IN_ALL = 2**16, 2**22  # for a subject, and for all
# A variance over its standard error. Nearer to zero, its derivatives would be lost in the noise.
_WEAKEST, _WEAK, _TOO_WEAK = 0.3, 0.45, 0.15
_SINGULAR, _LEAST_CURVATURE = 1e-6, 0.1
_MOST_UNSOLVED = 0.01  # of a subject's plausible draws


class Judged(NamedTuple):
    """The details of a `Local`."""

    sample: Sample
    noise: np.ndarray  # the covariance of the gradient's error
    hessian: np.ndarray | None  # singular where the loss does not curve up
    strengths: np.ndarray


class Estimate(NamedTuple):
    """Where the search ended. `history` has the estimates and the loss at each step."""

    sample: Sample
    covariance: np.ndarray  # in the unit cube
    undetermined: np.ndarray
    at_bound: np.ndarray
    failure: str | None  # why it did not converge
    history: list[dict[str, float]]


class Search:
    """One run of the optimiser."""

    def __init__(
        self, study: Study, parameters: Parameters, generator: np.random.Generator
    ) -> None:
        self.study, self.conditional = study, study.conditional
        self.parameters, self.generator = parameters, generator
        self.draws, self.is_near = 128 if len(parameters.effects) <= 4 else 256, False
        allowed = min(_MOST_IN_ALL // len(self.conditional.subjects), _MOST_DRAWS)
        self.most_draws = max(1 << allowed.bit_length() - 1, 4 * self.draws)

    def _sample(self, point: np.ndarray, before: Sample | None, order: int | None = None) -> Sample:
        order = 1 + self.is_near if order is None else order
        individuals = Individuals(self.conditional, self.parameters, point)
        return Sample(individuals, before, self.draws, order, self.generator)

    def _local(self, sample: Sample) -> Local:
        point, curvature = sample.individuals.point, 2 * sample.linear.information
        unsolved = Local(point, np.inf, 0 * point, curvature, 0, None)
        assert sample.derivatives is not None
        gradient, noise, hessian, _ = sample.derivatives
        if not np.isfinite(gradient if hessian is None else hessian).all():
            return unsolved
        if hessian is not None:
            hessian, curvature = _tamed(hessian, curvature)
        details = Judged(sample, noise, hessian, sample.strengths())
        return Local(point, sample.loss, gradient, curvature, 0, details)

    def _restart(self, point: np.ndarray, before: Sample | None) -> TrustRegion:
        base = self._local(sample := self._sample(point, before))
        if base.value == np.inf:
            failures = np.isinf(sample.deviances)
            subject = int(failures.mean(0).argmax())
            values = sample.individuals.values(sample.draws.coordinates)
            when = "near the estimates" if before else "at the starting values"
            raise self.conditional.explain(subject, values, failures[:, subject].argmax(), when)
        return TrustRegion(base, np.zeros(len(point), bool))

    def run(self, start: np.ndarray, iterations: int, show: Progress | None) -> Estimate:
        region, failed, history = self._restart(start, None), 0, []
        failure: str | None = "it ran out of iterations"
        done = 0.0
        for _ in range(iterations):
            base, (sample, *_) = region.base, region.base.details
            history.append(self.parameters.reported(base.point) | {"fit.loss": base.value})
            done += ((0.95 if self.is_near else 0.5) - done) / 6  # It cannot be known.
            if show is not None:
                show(done)
            region.fixed = self._held(base)
            noise, error = _noise_in_a_step(base, region.fixed)
            promised = promised_gain(base, region.fixed)
            arrived = promised < (_CONVERGED if self.is_near else _NEAR) + 2 * noise
            if not arrived and failed < _PATIENCE:
                self._step(region)
                failed = failed + 1 if region.base is base else 0
                continue
            point, before = base.point, sample
            can_grow = self.draws < self.most_draws
            if (raised := self._strengthened(base)) is not None:
                point = raised
            elif not self.is_near:
                self.is_near, self.draws = True, 4 * self.draws
                point = self._proposal(region) if arrived else point
            elif arrived and region.fixed.any():
                weak = zip(self.parameters.varies, self.parameters.omegas, strict=True)
                named = self.parameters.named(point)
                self.parameters = self.parameters.without([x for x, i in weak if region.fixed[i]])
                point, before = self.parameters.point(named), None
            elif can_grow and (error > _SMALL_ERROR or not arrived):
                self._refuse_unsolved(sample)
                growth = 4 if error > 1.5 * _SMALL_ERROR else 2
                self.draws = min(growth * self.draws, self.most_draws)
            else:
                failure = None if arrived else "no step improves on it, though one should"
                if error > _LARGEST_ERROR:
                    failure = f"its Monte Carlo error is {error:.2g} of a standard error"
                break
            region, failed = self._restart(point, before), 0
        return self._finished(region, failure, history)

    def _held(self, base: Local) -> np.ndarray:
        """The SDs that are as near to zero as can be told, and are not plainly too small."""
        held, places = np.zeros(len(base.point), bool), self.parameters.omegas
        rises = -base.gradient > 2 * np.sqrt(np.diag(base.details.noise))
        held[places] = (base.details.strengths < _WEAK) & ~rises[places]
        return held

    def _strengthened(self, base: Local) -> np.ndarray | None:
        """With any SD doubled that is too small to be judged, up to its first value."""
        parameters, omegas = self.parameters, self._omegas(base.point)
        raised = (base.details.strengths < _TOO_WEAK) & (omegas < 0.9 * parameters.first_omegas)
        return parameters.with_omegas(base.point, omegas * (1 + raised)) if raised.any() else None

    def _omegas(self, point: np.ndarray) -> np.ndarray:
        return self.parameters.bounds.values(point)[self.parameters.omegas]

    def _proposal(self, region: TrustRegion) -> np.ndarray:
        """The optimiser's next point, with no variance taken much below `_WEAKEST`."""
        point, base = region.propose(), region.base
        factors = np.sqrt(_WEAKEST / np.maximum(base.details.strengths, _WEAKEST))
        least = factors * self._omegas(base.point)
        return self.parameters.with_omegas(point, np.maximum(self._omegas(point), least))

    def _step(self, region: TrustRegion) -> None:
        base = region.base
        trial = self._local(sample := self._sample(self._proposal(region), base.details.sample))
        # Over a short step, the gradients tell the change with less noise than the values do.
        change = (base.gradient + trial.gradient) @ (trial.point - base.point) / 2
        noise = np.hypot(sample.loss_stderr, base.details.sample.loss_stderr)
        agrees = abs(trial.value - base.value - change) < 4 * noise
        region.learn(trial._replace(value=base.value + change) if agrees else trial)
        if region.base is not base:
            region.base = trial

    def _finished(
        self, region: TrustRegion, failure: str | None, history: list[dict[str, float]]
    ) -> Estimate:
        """After one more step, with as many draws as the log-likelihood needs."""
        base, (sample, _, hessian, _) = region.base, region.base.details
        point = base.point if failure else self._proposal(region)
        while True:
            needed = self.draws * (sample.loss_stderr / 2 / _LOGLIK_ERROR) ** 1.5
            while self.draws < min(needed, self.most_draws):
                self.draws *= 2
            sample = self._sample(point, sample, order=0)
            if sample.loss_stderr / 2 < 1.5 * _LOGLIK_ERROR or self.draws >= self.most_draws:
                break
        self._refuse_unsolved(sample)
        history.append(self.parameters.reported(point) | {"fit.loss": sample.loss})
        spread, undetermined = _covariance(base, base.curvature if hessian is None else hessian)
        return Estimate(sample, spread, undetermined, _pinned(base), failure, history)

    def _refuse_unsolved(self, sample: Sample) -> None:
        """A failed solve counts as impossible, which is sound only where the data rule it out."""
        from scipy.stats import chi2

        centred = (sample.draws.coordinates - sample.posterior.mean).swapaxes(0, 1)
        distances = ((centred @ np.linalg.pinv(sample.posterior.covariance)) * centred).sum(-1).T
        plausible = distances <= chi2.ppf(0.999, max(centred.shape[-1], 1))
        failed = np.isinf(sample.deviances) & (plausible | ~sample.weights.any(0))
        shares = failed.sum(0) / np.maximum(plausible.sum(0), 1)
        if shares.max() > _MOST_UNSOLVED:
            subject = int(shares.argmax())
            values = sample.individuals.values(sample.draws.coordinates)
            when = "at some of its likely values"
            raise self.conditional.explain(subject, values, failed[:, subject].argmax(), when)
        if np.isinf(sample.deviances).mean() > _MOST_UNSOLVED:  # Too many replicates may fail too.
            self.study.replicates(sample.individuals.population, REPLICATES, self.generator)


def _tamed(hessian: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


def _pinned(base: Local) -> np.ndarray:
    """Which estimates are on a bound, or are pressing towards one."""
    room = np.where(base.gradient < 0, 1 - base.point, base.point)
    return np.abs(base.gradient) >= np.diag(base.curvature) * room


def _covariance(base: Local, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An estimate on a bound is held for the others, and has no error of its own."""
    inner = ~_pinned(base)
    spread, undetermined = np.zeros_like(hessian), ~inner
    spread[np.ix_(inner, inner)], undetermined[inner] = covariance(hessian[np.ix_(inner, inner)])
    return spread, undetermined


def _noise_in_a_step(base: Local, held: np.ndarray) -> tuple[float, float]:
    """The gain that noise alone would promise; and the largest Monte Carlo error.

    That is of an estimate over its standard error, or of a curvature over its size.
    """
    moves = ~(held | _pinned(base))
    moving = np.ix_(moves, moves)
    spread, noise = covariance(base.curvature[moving])[0], base.details.noise[moving] / 4
    errors = np.diag(spread @ noise @ spread) / np.maximum(np.diag(spread), 1e-300)
    curvatures = np.maximum(np.diag(base.curvature), 1)
    relative = (base.details.sample.derivatives.hessian_errors / curvatures)[moves]
    return float(np.trace(spread @ noise)), float(np.r_[np.sqrt(errors), relative].max(initial=0))
