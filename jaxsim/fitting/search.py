"""Runs an optimiser from many starts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsim.backend.control import choose
from jaxsim.backend.devices import (
    away_from_tpu,
    on_cpu_if,
)
from jaxsim.dde.batches import FEWEST_FOR_A_CARD
from jaxsim.dde.solver.stiffness import TURNED_STIFF
from jaxsim.ensemble.chunks import Chunk, JobReport, Workload
from jaxsim.ensemble.driver import run_job, with_growing_buffer
from jaxsim.ensemble.progress import Progress
from jaxsim.fitting import marquardt, noise
from jaxsim.fitting.bounds import Bounds
from jaxsim.fitting.marquardt import LossAtPoint
from jaxsim.fitting.objective import Fitted, Objective
from jaxsim.model.values import Array, PyTree
from jaxsim.results.status import Status

_ROUND = 10  # iterations between looks at progress and at Ctrl-C
_NOTHING_TO_GAIN, _LITTLE_TO_GAIN = 1e-5, 0.01  # of the loss, on which 1 is a standard error
_PATIENCE = 8
_FIRST_CAPACITY, _LARGEST_CAPACITY = 256, 2**17
_ACCELERATOR_LANES = 64
_FULL = Status.BUFFER_FULL.value


class Descent(NamedTuple):
    """The optimiser's progress from one start."""

    best: LossAtPoint
    residuals: noise.Residuals  # at the best point, like `fitted`
    fitted: Fitted
    point: jax.Array
    state: PyTree
    iterations: jax.Array
    idle: jax.Array  # iterations since the loss last fell by much
    status: jax.Array  # of the last solve
    converged: jax.Array
    done: jax.Array


def _iterate(
    objective: Objective,
    bounds: Bounds,
    optimizer: optax.GradientTransformation,
    held: jax.Array,
    limit: Array,
    start: Descent,
) -> Descent:
    kinds, data = objective.design.kinds, objective.measured

    def residuals(
        point: jax.Array,
    ) -> tuple[noise.Residuals, tuple[noise.Residuals, Fitted, jax.Array]]:
        found, fitted, statuses = objective.residuals(
            bounds.named(jnp.where(held, start.point, point))
        )
        return found, (found, fitted, statuses)

    slopes, (found, fitted, statuses) = jax.jacfwd(residuals, has_aux=True)(start.point)
    value, by_residual = jax.value_and_grad(functools.partial(noise.deviance, kinds, data))(found)
    gradient = by_residual.misfit @ slopes.misfit + by_residual.sd @ slopes.sd
    curvature = 2 * noise.information(kinds, data, found, slopes)
    sound = jnp.isfinite(value) & jnp.isfinite(curvature).all()
    here = LossAtPoint(start.point, value, gradient, curvature)
    here = choose(
        sound,
        here,
        LossAtPoint(
            start.point, jnp.inf + start.point[0], 0 * start.point, jnp.zeros_like(curvature)
        ),
    )

    def loss(point: jax.Array) -> jax.Array:
        value = noise.deviance(kinds, data, residuals(jnp.clip(point, 0, 1))[0])
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    extras = {"curvature": here.curvature} if optimizer is marquardt.OPTIMIZER else {}
    change, state = optax.with_extra_args_support(optimizer).update(
        here.gradient,
        start.state,
        start.point,
        value=here.value,
        grad=here.gradient,
        value_fn=loss,
        **extras,
    )
    point = jnp.where(held, start.point, jnp.clip(start.point + change, 0, 1))
    best, found, fitted = choose(here.value < start.best.value, (here, found, fitted), start[:3])
    status = jnp.where((statuses == _FULL).any(), _FULL, statuses.max())
    idle = jnp.where(best.value < start.best.value - _NOTHING_TO_GAIN / 10, 0, start.idle + 1)
    # Damped, so that a direction in which the loss is flat promises no gain from a long way off.
    gain = -best.gradient @ marquardt.newton_step(best, 1.0, getattr(state, "pinned", False)) / 2
    stalled = (idle >= _PATIENCE) & (gain < _LITTLE_TO_GAIN)
    converged = (best.value < jnp.inf) & ((gain < _NOTHING_TO_GAIN) | stalled)
    lost = (
        (best.value == jnp.inf)
        | (status == _FULL)
        | (status == TURNED_STIFF)
        | jnp.isnan(point).any()
    )
    done = converged | lost | (start.iterations + 1 >= limit)
    return Descent(
        best, found, fitted, point, state, start.iterations + 1, idle, status, converged, done
    )


def _first(
    objective: Objective, bounds: Bounds, optimizer: optax.GradientTransformation, point: jax.Array
) -> Descent:
    design, none, no = objective.design, jnp.int32(0), jnp.bool_(False)
    nothing = jnp.full_like(objective.measured.value, jnp.nan)
    found, sizes = noise.residuals(
        design.outputs, design.kinds, objective.measured, nothing, bounds.named(point)
    )
    best = marquardt.unevaluated(point)
    return Descent(
        best, found, Fitted(nothing, sizes), point, optimizer.init(point), none, none, none, no, no
    )


@dataclass(frozen=True)
class _Starts:
    """The driver's job: a round of iterations for each start, between looks at Ctrl-C."""

    optimizer: optax.GradientTransformation
    chunk_size: int

    def begin(self, chunk: Chunk) -> Descent:
        objective, bounds, *_ = chunk.shared
        starts = jax.vmap(functools.partial(_first, objective, bounds, self.optimizer))(
            chunk.per_replicate
        )
        starts = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), starts)
        return starts._replace(done=jnp.arange(self.chunk_size) >= chunk.count)

    def resume(self, chunk: Chunk, starts: Descent, budget: jax.Array) -> tuple[Descent, JobReport]:
        objective, bounds, held, limit = chunk.shared

        def one(start: Descent) -> Descent:
            until = start.iterations + _ROUND
            return jax.lax.while_loop(
                lambda each: ~each.done & (each.iterations < until),
                functools.partial(_iterate, objective, bounds, self.optimizer, held, limit),
                start,
            )

        starts = jax.vmap(one)(starts)
        return starts, JobReport(~starts.done, chunk.count - (~starts.done).sum(), starts.status)

    def finish(self, starts: Descent) -> Descent:
        return starts._replace(state=None)


def _make_job(optimizer: optax.GradientTransformation, on_cpu: bool, _: int) -> _Starts:
    # On a CPU, a start that shared its loop would wait for the slowest.
    return _Starts(optimizer, 1 if on_cpu else _ACCELERATOR_LANES)


def descend(
    objective: Objective,
    bounds: Bounds,
    points: np.ndarray,
    iterations: int,
    optimizer: optax.GradientTransformation | None = None,
    held: int | None = None,
    progress: Progress | None = None,
) -> Descent:
    """Each start's outcome, on the host. The parameter `held` stays where it starts."""
    work = Workload(
        _make_job,
        (optimizer or marquardt.OPTIMIZER,),
        row_bytes=1,
        cpu_lanes=1,
        fewest_for_a_core=1,
        most_rows=(1, _ACCELERATOR_LANES),
        collective=False,
    )
    is_held = np.arange(len(bounds.names)) == held
    outcomes: Descent | None = None
    solves = min(len(points), _ACCELERATOR_LANES) * len(objective.cohort.subject)
    measurements, objective = len(objective.measured.value), objective.rounded_up()

    def run(objective: Objective) -> tuple[Descent, jax.Array]:
        """Run the starts that need it. Gives all the outcomes, and whether any turned stiff."""
        nonlocal outcomes
        rows = np.arange(len(points)) if outcomes is None else _to_run_again(outcomes)
        shared = objective, bounds, is_held, np.int32(iterations)
        chunk = Chunk(shared, points[rows], np.int32(0), np.int32(len(rows)), (True,))
        if outcomes is None:
            outcomes = jax.tree.map(np.array, run_job(work, chunk, progress=progress))
        else:
            found = run_job(work, chunk, progress=None)
            for old, new in zip(jax.tree.leaves(outcomes), jax.tree.leaves(found), strict=True):
                old[rows] = new
        return outcomes, (outcomes.status == TURNED_STIFF).any()

    def attempt(capacity: int, _: Sequence[Status]) -> tuple[Descent, jax.Array]:
        # The curvature needs every residual's derivatives, which forward mode gives.
        forward = objective.with_solver(gradient="forward", capacity=capacity)
        found = forward.trying_explicit_first(run)
        return found, found.status

    if progress is not None:
        progress(0.0)
    with away_from_tpu("fit"), on_cpu_if(solves < FEWEST_FOR_A_CARD), jax.enable_x64(True):
        found = with_growing_buffer(attempt, _FIRST_CAPACITY, _LARGEST_CAPACITY, throw=False)[0]
    residuals, predicted = jax.tree.map(
        lambda each: each[:, :measurements], (found.residuals, found.fitted.predicted)
    )
    return found._replace(residuals=residuals, fitted=found.fitted._replace(predicted=predicted))


def _to_run_again(outcomes: Descent) -> np.ndarray:
    """The starts that need the stiff method or, once none does, more room for the past."""
    stiff = outcomes.status == TURNED_STIFF
    return np.flatnonzero(stiff if stiff.any() else outcomes.status == _FULL)
