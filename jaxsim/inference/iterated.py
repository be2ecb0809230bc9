"""`fit_stochastic`: maximum likelihood for a stochastic network, by iterated filtering.

In IF2 (Ionides et al. 2015) every particle has parameters of its own, which take random steps and
are resampled with it. Each pass starts from the last one's swarm, with smaller steps, so the swarm
gathers at a peak. Plain filters about that point then locate the peak and give its curvature.
"""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.ensemble.keys import typed_key
from jaxsim.fitting.bounds import Bounds, read_bounds, starting_points
from jaxsim.fitting.result import Ends, Fit
from jaxsim.fitting.saving import Origin
from jaxsim.fitting.uncertainty import Sample
from jaxsim.inference import surface
from jaxsim.inference.filtering import draw, filtered, read_given
from jaxsim.inference.observing import Observed, read_observe
from jaxsim.inference.particles import (
    FIRST_CAPACITY,
    Design,
    Pass,
    Swarm,
    filter_pass,
    raise_for_failure,
    with_room,
)
from jaxsim.inference.stops import Table, read_table
from jaxsim.inference.surface import Peak
from jaxsim.model.arguments import positive_count
from jaxsim.model.definition import Definition
from jaxsim.model.errors import Argument, Message, ModelError, SimulationError, require_known
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network
from jaxsim.model.values import Array
from jaxsim.network.request import check_network
from jaxsim.results.status import Status

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

_FIRST_STEP, _LAST_STEP = 0.2, 0.01  # the SD of the walk over a whole pass, in the unit cube
_PARTICLES = 500  # at first, by default
_QUIET, _TOO_NOISY = 1.0, 2.0  # SDs of one filter's log-likelihood
_RIVAL = 10  # A start whose log-likelihood is this far below the best is not refined.


def fit_stochastic(
    model: Network,
    data: object,
    *,
    observe: Mapping[str, str],
    free: Mapping[str, tuple[float, float]],
    key: jax.Array,
    starts: int = 4,
    iterations: int = 30,
    particles: int | None = None,
    params: Mapping[str, ArrayLike] | None = None,
    initial: Mapping[str, ArrayLike] | None = None,
    t0: float = 0,
    columns: Mapping[str, str] | None = None,
    rows: Mapping[str, object] | None = None,
    precision: str = "single",
    max_events: int = 100_000,
    capacity: int | None = None,
) -> Fit:
    """Fit a stochastic network to noisy observations by maximum likelihood, for a `Fit`.

    Its `loglik_stderr` is the Monte Carlo error of `loglik`. Its `interval` is a profile, adjusted
    for Monte Carlo error, and takes about as long as the fit. The other arguments are those of
    `particle_filter`.

    Args:
        free: The bounds of each parameter or initial count to estimate. A name that only `observe`
            reads need not be in the model. An initial count's estimate is a whole number.
        starts: How many searches run side by side. The first is from the model's own values.
        iterations: The passes of iterated filtering.
        particles: For each start. By default 500, and then up to 16,000 if the log-likelihood
            has an SD above 1.
        max_events: The most steps of a particle from one row to the next, so that parameters at
            which the model explodes are soon left.
    """
    check_network(model)
    names = [name for each in (free, params) if isinstance(each, Mapping) for name in each]
    observed = read_observe(model, observe, names)
    table, definition = read_table(observed, data, t0, columns, rows), observed.network._definition
    with jax.enable_x64(True):
        given, sets = read_given(observed, params, initial)
    if sets is not None:
        raise ModelError("a fit takes one value for each of params and initial, not several sets")
    declared = {name: x for name, x in definition.start.items() if name not in definition.rules}
    bounds = read_bounds(free, declared, given)
    iterations = positive_count(iterations, "iterations")
    to_start, to_filter, to_scatter = jax.random.split(typed_key(key), 3)
    first = starting_points(bounds, model._definition.start, to_start, starts)
    design = Design(
        observed,
        len(first),
        _PARTICLES if particles is None else positive_count(particles, "particles", smallest=2),
        FIRST_CAPACITY if capacity is None else capacity,
        max_events,
        precision,
        walking=_walking(observed, bounds),
        whole=_whole(definition, bounds),
    )
    rng = np.random.default_rng(np.asarray(jax.random.key_data(to_scatter)))
    likelihood = _Likelihood(design, table, given, bounds, to_filter, rng, capacity is None)
    swarms = likelihood.search(first, iterations)
    ends, peak, loglik, error, notes = _refine(likelihood, swarms, iterations, particles is None)
    origin = Origin.of(model.name, data, free, key)
    return StochasticFit(origin, likelihood, ends, peak, loglik, error, notes)


def _read_by(definition: Definition, formulas: Iterable[Expression | Array | None]) -> set[str]:
    """The parameters and species in these formulas, and in those of the parameters, and so on."""
    names = {name for x in formulas if isinstance(x, Expression) for name in x.names}
    for name, start in reversed(list(definition.start.items())):
        if name in names and name not in definition.species and isinstance(start, Expression):
            names |= start.names
    return names


def _walking(observed: Observed, bounds: Bounds) -> tuple[str, ...]:
    """The free parameters that can change in the middle of a series.

    The rest step only as a series starts: those that set its start, and those of delays, since a
    pending completion keeps the delay that it began with.
    """
    model = observed.network._definition
    formulas = [x for each in model.channels for x in (each.law, *each.at_initiation)]
    formulas += [x for each in model.triggers for x in each.formulas]
    formulas += [x for each in observed.columns for x in each.arguments]
    opaque = any("function" in formula.operators for formula in formulas)
    running = set(model.parameters) if opaque else _read_by(model, formulas)
    delays = _read_by(model, [each.delay for each in model.channels])
    fixed = {*delays, *model.species, *model.variables, *_whole(model, bounds)}
    return tuple(name for name in bounds.names if name in running - fixed)


def _whole(definition: Definition, bounds: Bounds) -> tuple[str, ...]:
    """The free names that are counts: species, and terms of a species' start such as `N - I0`."""
    names = set(definition.species)
    for name, start in reversed(list(definition.start.items())):
        if name in names and name not in bounds.names and isinstance(start, Expression):
            names |= (
                start.names if start.operators <= {"name", "number", "add", "negate"} else set()
            )
    return tuple(name for name in bounds.names if name in names)


class _Likelihood:
    """Runs the passes of one fit, each with a new key. Searches and filters share one program."""

    def __init__(
        self,
        design: Design,
        table: Table,
        given: Mapping[str, Array],
        bounds: Bounds,
        key: jax.Array,
        rng: np.random.Generator,
        queues_grow: bool,
    ) -> None:
        self.design, self.table, self.given, self.bounds = design, table, given, bounds
        self.key, self.rng, self.queues_grow, self.passes = key, rng, queues_grow, 0
        self.failures: dict[str, int] = {}

    def run(self, points: Array, walk: float = 0) -> tuple[Pass, Array]:
        """One pass, over which the parameters walk with an SD of `walk`."""
        self.passes += 1
        walks = np.isin(self.bounds.names, self.design.walking)
        series, stops = len(self.table.subjects), (self.table.where != "").sum()
        steps = np.where(walks, stops + series, series)
        swarm = Swarm(self.bounds, points, walk / np.sqrt(steps), walks * walk / np.sqrt(steps))
        key = jax.random.fold_in(self.key, self.passes)
        with jax.enable_x64(True):
            # A search can spare a few particles that stray to where the queues are very long.
            self.design, found, moved = with_room(
                self.design,
                lambda design: filter_pass(design, self.table.stops, self.given, swarm, key),
                spared=(0.5 if walk else 0) if self.queues_grow else 1,
            )
        for status in np.unique(found.status[found.failed > 0]):
            count = int(found.failed[found.status == status].sum())
            self.failures[Status(status).name] = self.failures.get(Status(status).name, 0) + count
        return found, np.asarray(moved)

    def search(self, starts: np.ndarray, iterations: int) -> np.ndarray:
        """IF2's last swarms, by start, particle and parameter."""
        points: Array = np.repeat(starts, self.design.particles, 0)
        for walk in np.geomspace(_FIRST_STEP, _LAST_STEP, iterations):
            points = self.run(points, walk)[1]
        return np.reshape(points, (len(starts), self.design.particles, -1))

    def filter(self, points: np.ndarray) -> Pass:
        """Plain filters at these points, which are repeated to fill the pass."""
        filled = np.resize(points, (self.design.filters, points.shape[-1]))
        return self.run(np.repeat(filled, self.design.particles, 0))[0]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """An estimate of the log-likelihood at each point; NaN where a particle failed."""
        values = []
        for first in range(0, len(points), self.design.filters):
            found = self.filter(points[first : first + self.design.filters])
            values.append(np.where(found.failed.any((0, 1)), np.nan, found.loglik.sum((0, 1))))
        return np.concatenate(values)[: len(points)]

    def repeated(self, point: np.ndarray, count: int) -> tuple[float, float, float]:
        """The log of so many filters' mean likelihood, its error, and the SD of their logs."""
        values = self(np.tile(point, (count, 1)))
        if not np.isfinite(values.max()):
            return -math.inf, math.inf, math.inf
        ratios = np.exp(values - values.max())
        error = ratios.std(ddof=1) / ratios.mean() / math.sqrt(count)
        spread = values.std(ddof=1) if np.isfinite(values).all() else math.inf
        return values.max() + math.log(ratios.mean()), error, spread

    def with_whole_counts(self, peak: Peak) -> np.ndarray:
        """The peak with its counts rounded, and the other parameters moved along the ridge."""
        whole, values = (
            np.isin(self.bounds.names, self.design.whole),
            self.bounds.values(peak.point),
        )
        rounded = np.round(values).clip(np.ceil(self.bounds.low), np.floor(self.bounds.high))
        shift = (self.bounds.point(np.where(whole, rounded, values)) - peak.point)[whole]
        covariance = np.linalg.inv(peak.information)[:, whole]
        return (peak.point + covariance @ np.linalg.solve(covariance[whole], shift)).clip(0, 1)


def _refine(
    likelihood: _Likelihood, swarms: np.ndarray, iterations: int, may_grow: bool
) -> tuple[Ends, Peak, float, float, list[str]]:
    """Climb from the best swarm, and from each rival that has not gathered at a known peak."""
    from scipy import stats

    points, size = swarms.mean(1), swarms.shape[2]
    logliks = np.array([likelihood.repeated(point, 4)[0] for point in points])
    best = points[logliks.argmax()]
    noise = likelihood.repeated(best, 16)[2]
    if may_grow and noise > _QUIET:
        # The variance falls as one over the particles, or more slowly while it is large.
        factor = 4 if noise < 1.5 * _QUIET else 32
        likelihood.design = likelihood.design._replace(particles=factor * _PARTICLES)
        logliks = np.array([likelihood.repeated(point, 4)[0] for point in points])
    if not np.isfinite(logliks.max()):
        _raise_for_no_likelihood(likelihood, best)

    outcomes = ["stopped" if np.isfinite(x) else "failed: no likelihood" for x in logliks]
    peaks: dict[int, tuple[Peak, float, float]] = {}
    for start in np.argsort(-logliks):
        for known, (peak, _, _) in peaks.items():
            offset = points[start] - peak.point
            if offset @ peak.information @ offset < stats.chi2.ppf(0.999, size):
                points[start], logliks[start] = points[known], logliks[known]
                outcomes[start] = outcomes[known]
                break
        else:
            if logliks[start] < logliks.max() - _RIVAL:
                continue
            shape = np.atleast_2d(np.cov(swarms[start].T)) + _LAST_STEP**2 * np.eye(size)
            peak = surface.climb(likelihood, points[start], 2 * shape, likelihood.rng)
            points[start] = likelihood.with_whole_counts(peak)
            logliks[start], error, noise = likelihood.repeated(points[start], 24)
            outcomes[start] = "converged" if peak.converged and noise < _TOO_NOISY else "stopped"
            peaks[start] = peak, error, noise
    winner = max(peaks, key=lambda start: logliks[start])
    if not np.isfinite(logliks[winner]):
        _raise_for_no_likelihood(likelihood, points[winner])
    peak, error, noise = peaks[winner]
    notes = [
        f"Particles that failed with {status} away from the estimates, and were left: {count:,}."
        for status, count in likelihood.failures.items()
    ]
    if noise >= _TOO_NOISY:
        notes.append(
            Message(
                f"The log-likelihood of {likelihood.design.particles:,} particles has an SD of "
                f"{noise:.2g}, too much to find its peak. Allow the observations more spread, or "
                "raise ",
                Argument("particles"),
                ".",
            )
        )
    ends = Ends(points, -2 * logliks, outcomes, np.full(len(points), iterations))
    return ends, peak, logliks[winner], error, notes


def _raise_for_no_likelihood(likelihood: _Likelihood, point: np.ndarray) -> None:
    found, bounds = likelihood.filter(point[None]), likelihood.bounds
    raise_for_failure(likelihood.design._replace(filters=1), likelihood.table, found)
    values = zip(bounds.names, bounds.values(point), strict=True)
    series, stop, _ = np.unravel_index(np.argmin(found.ess), found.ess.shape)
    raise SimulationError(
        f"no start found a likelihood: at {', '.join(f'{k} = {v:.4g}' for k, v in values)}, the "
        f"filter collapsed at {likelihood.table.place(int(series), int(stop))}. Check that row and "
        "the bounds, or raise ",
        Argument("particles"),
    )


class StochasticFit(Fit):
    """A `Fit` whose likelihood comes from particle filters."""

    def __init__(
        self,
        origin: Origin,
        likelihood: _Likelihood,
        ends: Ends,
        peak: Peak,
        loglik: float,
        error: float,
        notes: Iterable[str],
    ) -> None:
        self._likelihood, self._peak, self.loglik_stderr = likelihood, peak, float(error)
        table, bounds = likelihood.table, likelihood.bounds
        sample = Sample(int((~np.isnan(table.stops.seen)).sum()), len(bounds.names), False)
        curvature = 2 * peak.information
        super().__init__(origin, bounds, ends, curvature, sample, loglik, (*table.notes, *notes))
        self.params |= {name: float(round(self.params[name])) for name in likelihood.design.whole}

    def _refit(self, points: np.ndarray, held: int) -> Ends:
        likelihood = self._likelihood
        ends = np.array(
            [surface.refit(likelihood, self._peak, x, held, likelihood.rng) for x in points]
        )
        losses = np.array([-2 * likelihood.repeated(point, 8)[0] for point in ends])
        return Ends(ends, losses, ["converged"] * len(ends), np.ones(len(ends), int))

    def _profile(self, name: str, level: float) -> list[tuple[float, float]]:
        require_known([name], self.params, "free parameter", "profile")
        if not 0 < level < 1:
            raise ModelError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
        index, top = self._bounds.names.index(name), self._sample.threshold(level)

        def refitted(point: np.ndarray) -> tuple[np.ndarray, float]:
            found = self._refit(point[None], index)
            return found.points[0], float(found.losses[0])

        if self._profiles.get(name, (0, []))[0] < top:
            peak = self._peak._replace(point=self._point)
            points = surface.smooth_profile(peak, self.deviance, index, top, refitted)
            self._profiles[name] = top, points
        return self._profiles[name][1]

    def _panel_rows(self) -> int:
        return len(self._likelihood.design.observed.columns) + 1

    def _draw(self, figure: "SubFigure") -> None:
        likelihood = self._likelihood
        found, observed = likelihood.filter(self._point[None]), likelihood.design.observed
        draw(filtered(observed, likelihood.table, found, False, np.dtype(float)), figure)
