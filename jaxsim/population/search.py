"""Maximises the population's likelihood, and judges when that is done.

The steps are those of `TrustRegion`. At first they use few draws, a loose tolerance and the linear
model's curvature. Once that promises no more than noise, they use the likelihood's own Hessian, and
draws are added until each estimate's Monte Carlo error is small beside its standard error.
"""

import itertools
from typing import NamedTuple

import numpy as np

from jaxsim.ensemble.progress import Progress
from jaxsim.fitting.surface import Local
from jaxsim.fitting.trust_region import TrustRegion, promised_gain
from jaxsim.fitting.uncertainty import covariance
from jaxsim.population import starts
from jaxsim.population.curvature import noise_in_a_step, pinned, tamed
from jaxsim.population.marginal import Sample
from jaxsim.population.modes import Individuals
from jaxsim.population.parameters import Parameters
from jaxsim.population.study import STUDY_REPLICATES, Study

_NEAR, _CONVERGED = 0.3, 0.02  # of the loss, that a step promises; 1 is a standard error's worth
_MOST_NOISE, _CLEARLY_HIGHER = 0.5, 10  # of the loss too
# Of Monte Carlo, as a share of a standard error: the aim, that with many draws, and the limit.
_SMALL_ERROR, _FAIR_ERROR, _LARGEST_ERROR, _MANY_DRAWS = 0.04, 0.08, 0.2, 2048
_LOGLIK_ERROR = 0.08
_PATIENCE = 4  # steps in a row that fail
_MOST_DRAWS, _MOST_IN_ALL = 2**16, 2**22  # for a subject, and for all
# A variance over its standard error. Nearer to zero, its derivatives would be lost in the noise.
_WEAKEST, _WEAK, _TOO_WEAK = 0.3, 0.45, 0.15
_STRONG = 2  # a correlation of 0.96, on Fisher's scale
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
    others: list[tuple[dict[str, float], float]]  # maxima, each with its gain of log-likelihood
    history: list[dict[str, float]]


class Search:
    """One run of the optimiser."""

    def __init__(
        self, study: Study, parameters: Parameters, generator: np.random.Generator
    ) -> None:
        self.study, self.conditional = study, study.conditional.roughly()
        self.parameters, self.generator = parameters, generator
        self.draws, self.is_near = 128 if len(parameters.effects) <= 4 else 256, False
        allowed = min(_MOST_IN_ALL // len(self.conditional.subjects), _MOST_DRAWS)
        self.most_draws = max(1 << allowed.bit_length() - 1, 4 * self.draws)
        self.history: list[dict[str, float]] = []
        self.others: list[tuple[dict[str, float], float]] = []
        self._done = 0.0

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
            hessian, curvature = tamed(hessian, curvature)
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
        self._left, self._show = iterations, show
        start = starts.scanned(self.conditional, self.parameters, start, self.generator)
        region = self._climb(self._restart(start, None))
        sample = region.base.details.sample
        for point in starts.rivals(sample.individuals, sample.modes, self.generator):
            region = self._better_of(region, point)
        point = self._proposal(region) if self._has_arrived(region) else region.base.point
        self.is_near, self.draws, self.conditional = True, 4 * self.draws, self.study.conditional
        region = self._restart(point, region.base.details.sample)
        while (again := self._next_stage(region := self._climb(region))) is not None:
            region = self._restart(again, region.base.details.sample)
        return self._finished(region)

    def _climb(self, region: TrustRegion) -> TrustRegion:
        """Take steps until they promise no more than noise, or keep failing."""
        failed = 0
        while self._left:
            base, self._left = region.base, self._left - 1
            self.history.append(self.parameters.reported(base.point) | {"fit.loss": base.value})
            self._done += ((0.95 if self.is_near else 0.5) - self._done) / 8  # It cannot be known.
            if self._show is not None:
                self._show(self._done)
            region.fixed = self._held(base)
            if not self._has_arrived(region) and failed < _PATIENCE:
                self._step(region)
                failed = failed + 1 if region.base is base else 0
            elif (raised := self._strengthened(base)) is not None:
                region, failed = self._restart(raised, base.details.sample), 0
            else:
                break
        return region

    def _has_arrived(self, region: TrustRegion) -> bool:
        noise = min(noise_in_a_step(region.base, region.fixed)[0], _MOST_NOISE)
        enough = _CONVERGED if self.is_near else _NEAR
        return promised_gain(region.base, region.fixed) < enough + 2 * noise

    def _better_of(self, region: TrustRegion, point: np.ndarray) -> TrustRegion:
        """The start's maximum stands, unless the one reached from `point` is clearly higher."""
        base, steps = self._local(self._sample(point, None)), len(self.history)
        if base.value == np.inf:
            return region
        hope = base.value - 2 * promised_gain(base, np.zeros(len(point), bool))
        if hope > region.base.value + 3 * _CLEARLY_HIGHER:
            return region
        kept, other = region, self._climb(TrustRegion(base, np.zeros(len(point), bool)))
        if switches := other.base.value < kept.base.value - _CLEARLY_HIGHER:
            kept, other = other, kept
        else:
            del self.history[steps:]
        first, second = (self.parameters.at(each.base.point) for each in (kept, other))
        gap = other.base.value - kept.base.value
        is_apart = (np.abs(first.mean - second.mean) > self.parameters.first_omegas).any()
        if is_apart and (switches or gap < _CLEARLY_HIGHER):
            self.others.append((second.typical, -gap / 2))
        return kept

    def _next_stage(self, region: TrustRegion) -> np.ndarray | None:
        """Drop the variances that have collapsed, or add draws. Give the point, or None if done."""
        base, arrived = region.base, self._has_arrived(region)
        if self._left and arrived and (weak := region.fixed[self.parameters.omegas]).any():
            named = self.parameters.named(base.point)
            collapsed = itertools.compress(self.parameters.varies, weak)
            self.parameters = self.parameters.without(list(collapsed))
            return self.parameters.point(named)
        error = noise_in_a_step(base, region.fixed)[1]
        small = _SMALL_ERROR if self.draws < _MANY_DRAWS else _FAIR_ERROR
        if not self._left or self.draws >= self.most_draws or arrived and error <= small:
            return None
        self._refuse_unsolved(base.details.sample)
        self.draws = min((4 if error > 1.5 * small else 2) * self.draws, self.most_draws)
        return base.point

    def _failure(self, region: TrustRegion) -> str | None:
        """Why the search has not converged, if it has not."""
        base, parameters = region.base, self.parameters
        if not self._left:
            return "it ran out of iterations"
        if not self._has_arrived(region):
            return "no step improves on it, though one should"
        if (error := noise_in_a_step(base, region.fixed)[1]) > _LARGEST_ERROR:
            return f"its Monte Carlo error is {error:.2g} of a standard error"
        # The user has not set these bounds. Only an error's size may sensibly end on its lower one.
        stuck = pinned(base) & ~(parameters.of_errors & (base.point < 0.5))
        stuck[: len(parameters.free)] = False
        return (
            f"{parameters.bounds.names[stuck.argmax()]} ran out of range" if stuck.any() else None
        )

    def _held(self, base: Local) -> np.ndarray:
        """What leaves a variance as near to zero as can be told, and is not plainly too near.

        That is an SD, or a correlation close to -1 or 1.
        """
        parameters, (whole, own) = self.parameters, base.details.strengths
        held, doubt = np.zeros(len(base.point), bool), 2 * np.sqrt(np.diag(base.details.noise))
        held[parameters.omegas] = (whole < _WEAK) & (-base.gradient <= doubt)[parameters.omegas]
        for place, (_, later), value in parameters.correlations(base.point):
            loosens = base.gradient[place] * np.sign(value) > doubt[place]
            held[place] = own[later] < _WEAK and abs(value) > _STRONG and not loosens
        return held

    def _strengthened(self, base: Local) -> np.ndarray | None:
        """With any SD doubled that is too small to be judged, up to its first value."""
        parameters, omegas = self.parameters, self._omegas(base.point)
        raised = (base.details.strengths[0] < _TOO_WEAK) & (omegas < 0.9 * parameters.first_omegas)
        return parameters.with_omegas(base.point, omegas * (1 + raised)) if raised.any() else None

    def _omegas(self, point: np.ndarray) -> np.ndarray:
        return self.parameters.bounds.values(point)[self.parameters.omegas]

    def _proposal(self, region: TrustRegion) -> np.ndarray:
        """The optimiser's next point, with no variance taken much below `_WEAKEST`."""
        point, base, parameters = region.propose(), region.base, self.parameters
        whole, own = np.sqrt(_WEAKEST / np.maximum(base.details.strengths, _WEAKEST))
        for place, (_, later), value in parameters.correlations(base.point):
            most = max(np.arccosh(np.cosh(value) / own[later]), 1.1 * _STRONG)
            reach = most / (2 * parameters.bounds.high[place])
            point[place] = np.clip(point[place], 0.5 - reach, 0.5 + reach)
        least = whole * self._omegas(base.point)
        return parameters.with_omegas(point, np.maximum(self._omegas(point), least))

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

    def _last_step(self, region: TrustRegion) -> np.ndarray:
        """It takes each correlation that is held to its limit, and lets the others follow.

        The variance that is left falls as exp(-2 z), so losing it does what 1/2 more of z would.
        """
        base, outwards = region.base, np.zeros(len(region.fixed))
        for place, _, value in self.parameters.correlations(base.point):
            outwards[place] = np.sign(value) * region.fixed[place]
        bounds = self.parameters.bounds
        change = base.curvature @ (outwards / 2 / (bounds.high - bounds.low))
        moved = TrustRegion(base._replace(gradient=base.gradient + change), region.fixed)
        return np.where(outwards, 0.5 + 0.4 * outwards, self._proposal(moved))

    def _finished(self, region: TrustRegion) -> Estimate:
        """After one more step, with as many draws as the log-likelihood needs."""
        base, (sample, _, hessian, _) = region.base, region.base.details
        point = base.point if (failure := self._failure(region)) else self._last_step(region)
        most = self.draws if failure else self.most_draws
        while True:
            needed = self.draws * (sample.loss_stderr / 2 / _LOGLIK_ERROR) ** 1.5
            while self.draws < min(needed, most):
                self.draws *= 2
            sample = self._sample(point, sample, order=0)
            if sample.loss_stderr / 2 < 1.5 * _LOGLIK_ERROR or self.draws >= most:
                break
        self._refuse_unsolved(sample)
        self.history.append(self.parameters.reported(point) | {"fit.loss": sample.loss})
        # An estimate on a bound is held for the others, and has no error of its own.
        at_bound = pinned(base) | region.fixed
        spread, undetermined = np.zeros_like(hessian), at_bound.copy()
        inner = np.ix_(~at_bound, ~at_bound)
        spread[inner], undetermined[~at_bound] = covariance(hessian[inner])
        return Estimate(sample, spread, undetermined, at_bound, failure, self.others, self.history)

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
            self.study.replicates(sample.individuals.population, STUDY_REPLICATES, self.generator)
