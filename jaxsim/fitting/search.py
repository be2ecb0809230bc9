"""Runs an optimiser from many starts.

Each start is a generator, which yields the points that it wants and is sent the loss at each. So a
core can evaluate the points of several starts in one call, and take on another start as one ends.
"""

import collections
import functools
import threading
from collections.abc import Callable, Generator
from concurrent import futures
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.devices import away_from_tpu, cores, with_callers_settings
from jaxsim.ensemble.progress import Progress, part_of
from jaxsim.fitting.result import Ends
from jaxsim.fitting.surface import Local, Surface
from jaxsim.fitting.trust_region import TrustRegion, promised_gain
from jaxsim.results.status import Status

if TYPE_CHECKING:
    import optax

_NOTHING_TO_GAIN, _LITTLE_TO_GAIN = 1e-5, 0.01  # of the loss, on which 1 is a standard error
_PATIENCE = 8
_PACE_OVER, _FAR_BEHIND = 25, 20  # iterations; and of the loss, more than any interval spans
# Curvatures in the unit cube: of a parameter free to cross much of it, and of one that is idle.
_FLAT, _NO_EFFECT = 100, 0.1
_PROBES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])


class Outcome(NamedTuple):
    """How one start ended."""

    best: Local
    converged: bool
    iterations: int
    at_a_kink: bool = False


Start = Generator[np.ndarray, Local, Outcome]
# From the point at which to begin, the parameters that are held, and the most iterations.
Method = Callable[[np.ndarray, np.ndarray, int], Start]


def _has_converged(best: Local, fixed: np.ndarray, idle: int) -> bool:
    """`idle` counts the iterations since the loss last fell by more than its own noise."""
    return promised_gain(best, fixed) < (_LITTLE_TO_GAIN if idle >= _PATIENCE else _NOTHING_TO_GAIN)


def _approaching(point: np.ndarray, held: np.ndarray, limit: int) -> Start:
    """Descend for as long as the gains are large beside the noise of a rough loss."""
    region, losses = TrustRegion((yield point), held), list[float]()
    while region.base.value < np.inf and len(losses) + 1 < limit and not region.is_stuck:
        losses.append(region.base.value)
        stalls = len(losses) > _PACE_OVER and losses[-_PACE_OVER] - losses[-1] < _LITTLE_TO_GAIN
        if stalls or promised_gain(region.base, region.fixed) < _LITTLE_TO_GAIN:
            break
        region.learn((yield region.propose()))
    return Outcome(region.base, False, len(losses))


def by_trust_region(
    point: np.ndarray, held: np.ndarray, limit: int, rival: float = np.inf
) -> Start:
    """Descend, and wherever the loss is flat look further afield before calling that a minimum.

    A start gives up if it is far above the loss `rival`, and at its pace would stay there.
    """
    region, iterations, idle = TrustRegion((yield point), held), 1, 0
    losses = collections.deque([np.inf], _PACE_OVER)
    while region.base.value < np.inf:
        if _has_converged(region.base, region.fixed, idle):
            # A profile stays in its own valley.
            better = None if held.any() else (yield from _off_the_plateau(region.base))
            if better is None:
                best = yield from _onto_bounds(region.base, region.fixed)
                return Outcome(best, True, iterations, bool((region.fixed & ~held).any()))
            region, idle = TrustRegion(better, held), 0
        losses.append(before := region.base.value)
        reach = (losses[0] - before) * (limit - iterations + 1) / _PACE_OVER
        if iterations >= limit or region.is_stuck or before - reach > rival + _FAR_BEHIND:
            break
        region.learn((yield region.propose()))
        iterations += 1
        idle = 0 if region.base.value < before - _NOTHING_TO_GAIN / 10 else idle + 1
    return Outcome(region.base, False, iterations)


def _off_the_plateau(base: Local) -> Generator[np.ndarray, Local, Local | None]:
    """A better point that differs in one parameter, if there is one.

    A rate that is too fast or too slow to matter has no gradient, though another value is better.
    """
    for index in np.flatnonzero(np.diag(base.curvature) < _FLAT):
        tried = []
        for place in _PROBES:
            tried.append((yield np.where(np.arange(len(base.point)) == index, place, base.point)))
        best = min(tried, key=lambda each: each.value)
        if best.value < base.value - _LITTLE_TO_GAIN:
            return best
    return None


def _onto_bounds(base: Local, fixed: np.ndarray) -> Generator[np.ndarray, Local, Local]:
    """An interior method only nears a bound, so each parameter that is heading for one tries it."""
    for index in np.flatnonzero(~fixed):
        slope, place = base.gradient[index], base.point[index]
        bound = float(slope < 0)
        if place != bound and abs(slope) > base.curvature[index, index] * abs(bound - place):
            trial = yield np.where(np.arange(len(fixed)) == index, bound, base.point)
            base = trial if trial.value <= base.value + _NOTHING_TO_GAIN / 10 else base
    return base


def by_optax(optimizer: "optax.GradientTransformation", loss: Callable[..., jax.Array]) -> Method:
    """One of optax's optimisers. Those that search along a line call `loss` themselves."""
    import optax

    def within_bounds(point: jax.Array) -> jax.Array:
        value = loss(jnp.clip(point, 0, 1))
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    @jax.jit
    def update(here: Local, state: optax.OptState) -> tuple[jax.Array, optax.OptState]:
        extras = {"value": here.value, "grad": here.gradient, "value_fn": within_bounds}
        each = optax.with_extra_args_support(optimizer)
        change, state = each.update(here.gradient, state, here.point, **extras)
        return jnp.clip(here.point + change, 0, 1), state

    def start(point: np.ndarray, held: np.ndarray, limit: int) -> Start:
        best = here = yield point
        state, idle = optimizer.init(jnp.asarray(point)), 0
        for iterations in range(1, limit + 1):
            converged = best.value < np.inf and _has_converged(best, held, idle)
            if converged or best.value == np.inf or iterations == limit:
                break
            gradient = np.where(here.value < np.inf, here.gradient, 0)
            moved, state = update(here._replace(gradient=gradient, details=None), state)
            if np.isnan(moved).any():
                break
            here = yield np.asarray(moved)
            idle = 0 if here.value < best.value - _NOTHING_TO_GAIN / 10 else idle + 1
            best = here if here.value < best.value else best
        return Outcome(best, converged, iterations)

    return start


def search(
    surface: Surface, points: np.ndarray, iterations: int, progress: Progress | None = None
) -> list[Outcome]:
    """Each start's outcome, by the trust-region method.

    Most of a descent needs few digits, so each start first nears its minimum with a loose
    tolerance, in under half the solver's steps. All that is reported is from the second descent.
    """
    first, second = (part_of(progress, half, 1, 2) for half in range(2))
    near = descend(surface, points, iterations, _approaching, progress=first, roughly=True)
    ends = np.array([each.best.point for each in near])
    losses = np.array([each.value for each in surface.at(ends)])
    # One that cannot be solved well where it has got to begins again.
    used = np.where(losses < np.inf, [each.iterations for each in near], 0)
    points = np.where(losses[:, None] < np.inf, ends, points)
    method = functools.partial(by_trust_region, rival=losses.min())
    found = descend(surface, points, iterations - used, method, progress=second)
    return [x._replace(iterations=x.iterations + int(y)) for x, y in zip(found, used, strict=True)]


def best_of(outcomes: list[Outcome]) -> Local:
    return min((each.best for each in outcomes), key=lambda each: each.value)


def descend(
    surface: Surface,
    points: np.ndarray,
    iterations: int | np.ndarray,
    method: Method = by_trust_region,
    held: int | None = None,
    progress: Progress | None = None,
    roughly: bool = False,
) -> list[Outcome]:
    """Each start's outcome. The parameter `held` stays where it starts."""
    limits = np.broadcast_to(iterations, len(points)).tolist()
    waiting, is_held = collections.deque(enumerate(points)), np.arange(points.shape[1]) == held
    outcomes: dict[int, Outcome] = {}
    abandoned, taking = threading.Event(), threading.Lock()
    workers = min(cores(), len(points)) if surface.on_cpu else 1
    share = min(surface.width, -(-len(points) // workers))

    def work() -> None:
        running: dict[int, tuple[Start, np.ndarray]] = {}
        while not abandoned.is_set():
            with taking:
                while waiting and len(running) < share:
                    number, point = waiting.popleft()
                    start = method(point, is_held, limits[number])
                    running[number] = start, next(start)
            if not running:
                return
            found = surface.at(np.array([point for _, point in running.values()]), roughly)
            for (number, (start, _)), local in zip(list(running.items()), found, strict=True):
                try:
                    running[number] = start, start.send(local)
                except StopIteration as end:
                    outcomes[number] = end.value
                    del running[number]

    with (
        away_from_tpu("fit"),
        jax.enable_x64(True),
        surface.device(),
        futures.ThreadPoolExecutor(workers, "jaxsim") as pool,
    ):
        try:
            left = {pool.submit(with_callers_settings(work)) for _ in range(workers)}
            while left:
                if progress is not None:
                    progress(len(outcomes) / len(points))
                ended, left = futures.wait(left, 0.1, futures.FIRST_EXCEPTION)
                for each in ended:
                    each.result()
        finally:
            abandoned.set()
    if progress is not None:
        progress(1.0)
    return [outcomes[number] for number in range(len(points))]


def ends_of(outcomes: list[Outcome]) -> Ends:
    """With each outcome in words."""
    losses = np.array([each.best.value for each in outcomes])
    idle = np.array([np.diag(each.best.curvature) < _NO_EFFECT for each in outcomes])
    best = np.argmin(losses)
    finite = [np.nan_to_num(each.best.curvature, posinf=0, neginf=0) for each in outcomes]
    directions = (np.linalg.eigvalsh(finite) < _NO_EFFECT).sum(1)
    # There most parameters have no effect, or some have lost one that they have in the best fit.
    lost_one = (idle & ~idle[best]).any(1) | (directions > directions[best])
    lost_one &= losses > losses[best] + 2 * _LITTLE_TO_GAIN
    on_plateau = lost_one | (idle.mean(1) > 0.5)

    def in_words(outcome: Outcome, on_plateau: bool) -> str:
        if outcome.converged:
            return "stopped on a plateau" if on_plateau else "converged"
        if outcome.best.value < np.inf:
            return "stopped"
        status = outcome.best.status
        return f"failed: {Status(status).name if status else 'the loss is not finite'}"

    points, iterations = zip(*((x.best.point, x.iterations) for x in outcomes), strict=True)
    return Ends(
        np.array(points), losses, [*map(in_words, outcomes, on_plateau)], np.array(iterations)
    )
