"""One pass of the bootstrap particle filter over a table, as one compiled program.

At each stop, every particle is simulated on to that time, weighted by the density w of what was
seen, and resampled in proportion to w. The product over the stops of the mean of w is an unbiased
estimate of the likelihood (Gordon et al. 1993; Del Moral 2004).

Several filters run side by side as one ensemble, each with its own parameters. For iterated
filtering every particle has parameters of its own, which take a random step before each stop.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.api import simulate
from jaxsim.fitting.bounds import Bounds
from jaxsim.inference.observing import FAMILIES, Density, Observed
from jaxsim.inference.stops import Stops, Table
from jaxsim.model import expression as ex
from jaxsim.model.errors import Argument, SimulationError
from jaxsim.model.evaluation import evaluate
from jaxsim.model.values import Array, shape_of
from jaxsim.results.result import Result
from jaxsim.results.state import State, with_unchanged_delays
from jaxsim.results.status import Status

FIRST_CAPACITY = 64
_MOST_SLOTS = 2**26  # that queues grow to by themselves, over all particles


class Design(NamedTuple):
    """What a pass is compiled for."""

    observed: Observed
    filters: int
    particles: int
    capacity: int
    max_events: int
    precision: str
    walking: tuple[str, ...] = ()  # free parameters that step within a series; never a delay's
    whole: tuple[str, ...] = ()  # free counts, which are rounded up or down at random


class Swarm(NamedTuple):
    """Each particle's free parameters in the unit cube, and the SDs of their steps."""

    bounds: Bounds
    points: Array  # (filters * particles, free)
    first_step: Array  # at the start of a series
    step: Array  # before each stop with a value


class Pass(NamedTuple):
    """What a pass found. The arrays are by series, stop and filter."""

    loglik: Array  # given the earlier stops; minus infinity if no particle could explain this one
    ess: Array
    failed: Array  # how many particles did; each has had no weight
    status: Array  # of one of those. BAD_DRAW stands for an observation's arguments too.
    mean: Array  # also by each name that is shown, and then each column
    std: Array


class _Particles(NamedTuple):
    state: State
    marks: jax.Array  # (particles, tallies)
    points: jax.Array | None


@jax.jit(static_argnums=0)
def filter_pass(
    design: Design, stops: Stops, given: Mapping[str, Array], swarm: Swarm | None, key: jax.Array
) -> tuple[Pass, jax.Array | None]:
    """Filter every series, and give the swarm's last points too. It needs double precision.

    A `given` value has its declared shape, or a leading axis of filters. The swarm goes through
    one series after another (Bretó et al. 2020).
    """
    observed, size = design.observed, design.filters * design.particles
    declared, species = observed.network._definition.start, observed.network.species
    given = {
        name: x if x.shape == shape_of(declared[name]) else jnp.repeat(x, design.particles, 0)
        for name, x in given.items()
    }

    def run(
        time: Array, key: jax.Array, values: Mapping[str, Array], state: State | None
    ) -> Result:
        return simulate(
            observed.network,
            time[None],
            key=key,
            replicates=size,
            params={name: x for name, x in values.items() if name not in species},
            initial={name: x for name, x in values.items() if name in species},
            t0=stops.t0 if state is None else 0,
            state=None if state is None else with_unchanged_delays(state),
            save_state=True,
            capacity=design.capacity,
            max_events=design.max_events,
            precision=design.precision,
        )

    def at_stop(particles: _Particles, stop: tuple[Array, ...]) -> tuple[_Particles, Pass]:
        time, seen, marked, key = map(jnp.asarray, stop)
        to_step, to_run, to_resample = jax.random.split(key, 3)
        points, values = particles.points, {}
        if swarm is not None and points is not None:
            points = _stepped(points, swarm.step * ~jnp.isnan(seen).all(), to_step)
            values = {
                name: x for name, x in _named(swarm, points).items() if name in design.walking
            }
        ran = run(time, to_run, values, particles.state)
        assert ran.state is not None
        counters = [ran.state[tally.counter] for tally in observed.tallies]
        counted = jnp.stack(counters, 1) if counters else particles.marks
        found, weights = _weigh(design, ran, counted - particles.marks, time, seen)
        moved = _Particles(ran.state, jnp.where(marked[None], counted, particles.marks), points)
        ancestors = _resample(weights, to_resample)
        return jax.tree.map(lambda x: x.at[ancestors].get(mode="clip"), moved), found

    def one_series(
        points: jax.Array | None, series: tuple[Array, Array, Array, jax.Array]
    ) -> tuple[jax.Array | None, Pass]:
        *own, key = series
        to_step, to_round, to_start, to_filter = jax.random.split(key, 4)
        values = dict(given)
        if swarm is not None and points is not None:
            points = _stepped(points, swarm.first_step, to_step)
            values |= _named(swarm, points)
            uniforms = jax.random.uniform(to_round, (len(design.whole), size))
            for name, uniform in zip(design.whole, uniforms, strict=True):
                values[name] = jnp.floor(values[name] + uniform)
        state = run(stops.t0, to_start, values, None).state
        assert state is not None
        first = _Particles(state, jnp.zeros((size, len(observed.tallies)), jnp.int32), points)
        last, found = jax.lax.scan(at_stop, first, (*own, jax.random.split(to_filter, len(own[0]))))
        return last.points, found

    series = (stops.time, stops.seen, stops.marks, jax.random.split(key, len(stops.time)))
    points, found = jax.lax.scan(one_series, swarm and jnp.asarray(swarm.points), series)
    return found, points


def _named(swarm: Swarm, points: jax.Array) -> dict[str, jax.Array]:
    return jax.vmap(swarm.bounds.named)(points)


def _stepped(points: jax.Array, sd: Array, key: jax.Array) -> jax.Array:
    """A normal step, reflected at the faces of the cube."""
    moved = points + sd[None] * jax.random.normal(key, points.shape, jnp.float32).astype(float)
    return (1 - jnp.abs(1 - jnp.abs(moved))).clip(0, 1)


def _weigh(
    design: Design, ran: Result, tallies: jax.Array, time: jax.Array, seen: jax.Array
) -> tuple[Pass, jax.Array]:
    """What one stop adds to a pass, and the weights by filter and particle."""
    observed, shape, state = design.observed, (design.filters, design.particles), ran.state
    assert state is not None
    definition = observed.network._definition
    counts = {tally.counter: tallies[:, index] for index, tally in enumerate(observed.tallies)}
    changing = {name: state[name] for name in (*definition.species, *definition.variables)}
    values = {**ran.params, **changing, **counts}

    def by_filter(x: Array) -> jax.Array:
        return jnp.broadcast_to(x, len(state)).reshape(shape)

    def value_of(formula: ex.Expression) -> jax.Array:
        return evaluate(formula, values, time, jnp, float)

    log, status = jnp.zeros(shape), by_filter(ran.status).astype(jnp.int32)
    means = [value_of(definition.rules.get(name, ex.name(name))) for name in observed.shown]
    variances = [jnp.zeros(())] * len(means)
    for column, value in zip(observed.columns, seen, strict=True):
        density: Density = FAMILIES[column.family].density(value, *map(value_of, column.arguments))
        own, missing = by_filter(density.log), jnp.isnan(value)
        sound = missing | by_filter(density.valid) & (own < jnp.inf)
        status = jnp.where((status == 0) & ~sound, Status.BAD_DRAW.value, status)
        log += jnp.where(missing, 0, own)
        means, variances = [*means, density.mean], [*variances, density.variance]

    log = jnp.where(status == 0, log, -jnp.inf)
    top = log.max(1, keepdims=True)
    lives = top > -jnp.inf
    weights = jnp.where(lives, jnp.exp(log - top), 1)  # A filter that collapses goes on unweighted.
    total = weights.sum(1)

    def average(x: jax.Array) -> jax.Array:
        weighted = jnp.where(weights[None] > 0, weights[None] * x, 0)
        return jnp.where(lives.T, weighted.sum(2) / total[None], jnp.nan)

    each, spread = (jnp.stack([*map(by_filter, x)]) for x in (means, variances))
    mean = average(each)
    # A full queue is reported first, since a longer one may be all that is needed.
    full = (status == Status.BUFFER_FULL.value).any(1)
    found = Pass(
        loglik=top[:, 0] + jnp.log(total / design.particles),
        ess=jnp.where(lives[:, 0], total**2 / (weights**2).sum(1), 0),
        failed=(status != 0).sum(1, dtype=jnp.int32),
        status=jnp.where(full, Status.BUFFER_FULL.value, status.max(1)),
        mean=mean.T,
        std=jnp.sqrt(average((each - mean[..., None]) ** 2 + spread)).T,
    )
    return found, weights


def _resample(weights: jax.Array, key: jax.Array) -> jax.Array:
    """Each new particle's ancestor, by systematic resampling within its filter (Kitagawa 1996)."""
    filters, particles = weights.shape
    sums = jnp.cumsum(weights, 1)
    # The copies of particle i end at floor(N (w_1 + ... + w_i) + u), for one uniform u.
    ends = jnp.floor(sums / sums[:, -1:] * particles + jax.random.uniform(key, (filters, 1)))
    ends = ends.clip(0, particles).astype(jnp.int32) + particles * jnp.arange(filters)[:, None]
    passed = jnp.zeros(weights.size, jnp.int32).at[ends.ravel()].add(1, mode="drop")
    return jnp.cumsum(passed)


def with_room(
    design: Design, attempt: Callable[[Design], tuple[Pass, Array | None]], spared: float = 0
) -> tuple[Design, Pass, Array | None]:
    """A pass on the host, run again with longer queues while over a `spared` share overflow.

    Resampling copies every slot of a queue, so they start short. The paths do not depend on that.
    """
    while True:
        found, points = attempt(design)
        found = jax.device_get(found)
        full = np.where(found.status == Status.BUFFER_FULL, found.failed, 0)
        # Each length is compiled anew, which matters more than copying while queues are short.
        longer = design.capacity * (4 if design.capacity == FIRST_CAPACITY else 2)
        too_long = longer * design.filters * design.particles > _MOST_SLOTS
        if full.max() <= spared * design.particles or too_long:
            return design, found, points
        design = design._replace(capacity=longer)


def raise_for_failure(design: Design, table: Table, found: Pass) -> None:
    """Leaving a failed particle out would bias the likelihood, so the first is an error."""
    if not found.failed.any():
        return
    series, stop, member = first = tuple(np.argwhere(found.failed)[0])
    status = Status(int(found.status[first]))
    families = dict.fromkeys(column.family for column in design.observed.columns)
    needs = "; ".join(f"{name} needs {FAMILIES[name].requires}" for name in families)
    advice = {
        Status.BAD_DRAW: [f"A distribution's arguments are out of range: {needs}"],
        Status.BUFFER_FULL: ["Too many completions are pending; raise ", Argument("capacity")],
        Status.EVENT_LIMIT: ["If the model does not explode, raise ", Argument("max_events")],
        Status.NEEDS_DOUBLE_PRECISION: ["Pass ", Argument("precision", "double")],
    }.get(status, ["Simulate the model with these parameters to see the cause"])
    of_set = f" of parameter set {member}" if design.filters > 1 and not design.walking else ""
    raise SimulationError(
        f"{found.failed[first]:,} of {design.particles:,} particles{of_set} failed with "
        f"{status.name} by {table.place(series, stop)}. ",
        *advice,
    )
