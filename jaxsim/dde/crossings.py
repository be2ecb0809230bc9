"""Discontinuities whose times are not known ahead: switches, and lags that vary.

A step is cut just past the first of them. The next step has no length, and flips it. That step's
length has a derivative, though: by how much the parameters move the crossing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.dde.reading import Dynamics, Evaluation, Notes
from jaxsim.dde.recording import Reads
from jaxsim.dde.store import Segment, line, tie

_SAMPLES = 4
_MOST_HALVINGS = 70


class Flip(NamedTuple):
    """The first crossing that is overdue, if `due`, and the modes and cursors after it."""

    due: jax.Array
    size: jax.Array
    modes: jax.Array
    cursors: jax.Array
    order: jax.Array


class _Standing(NamedTuple):
    """An entry for each switch, and then for each lag."""

    overdue: jax.Array
    gaps: jax.Array
    cursors: jax.Array


def _standing(dynamics: Dynamics, offset: Any, found: Evaluation) -> _Standing:
    store, cursors, varying = dynamics.store, dynamics.cursors, ~dynamics.problem.fixed_lags
    reached = (dynamics.time + offset) - found.notes.lags
    behind, ahead = store.mark(cursors - 1).time, store.mark(cursors).time
    forward = varying & (cursors < store.marked) & (reached >= ahead)
    backward = varying & (cursors > 0) & (reached < behind)
    value = found.switches.value
    flipped = (value != dynamics.modes) & ~jnp.isnan(value)
    return _Standing(
        jnp.concatenate([flipped, forward | backward]),
        jnp.concatenate([found.switches.gap, reached - jnp.where(forward, ahead, behind)]),
        cursors + forward - backward,
    )


def next_flip(dynamics: Dynamics, state: jax.Array, notes: Notes) -> tuple[Flip, jax.Array]:
    """What has to be flipped before a step can begin, and the truth of each trigger."""
    time, zero = dynamics.time, jnp.zeros_like(dynamics.time)
    still = line(time, zero + 1, state, 0 * state)
    found = dynamics(zero, state, still, notes)
    if not dynamics.problem.has_crossings:
        return no_flip(dynamics), found.truths
    standing = _standing(dynamics, zero, found)
    first = lax.argmax(standing.overdue, 0, jnp.int32)

    def gap(offset: jax.Array) -> jax.Array:
        flow = line(time, zero + 1, state, found.rates)
        there = dynamics(offset, state + offset * found.rates, flow, notes)
        return _standing(dynamics, offset, there).gaps[first]

    slope = lax.stop_gradient(jax.jvp(gap, (zero,), (zero + 1,))[1])
    late = standing.gaps[first] / jnp.where(slope == 0, 1, slope)
    # A gap that did not just close was jumped over, and the flip has the time of that jump.
    window = jnp.sqrt(jnp.finfo(time.dtype).eps) * (time + dynamics.inputs.outputs[-1] / 100)
    closed = (slope != 0) & (jnp.abs(late) <= window + tie(time, dynamics.inputs.t0))
    size = jnp.where(closed, lax.stop_gradient(late) - late, 0)

    chosen = (np.arange(len(standing.overdue)) == first) & standing.overdue
    switch, lag = jnp.split(chosen, [len(dynamics.modes)])
    crossed = dynamics.store.mark(jnp.minimum(dynamics.cursors, standing.cursors))
    flip = Flip(
        chosen.any(),
        size,
        jnp.where(switch, lax.stop_gradient(found.switches.value), dynamics.modes),
        jnp.where(lag, standing.cursors, dynamics.cursors),
        1 + jnp.where(lag, crossed.order, 0).sum(dtype=jnp.int32),
    )
    return flip, found.truths


def no_flip(dynamics: Dynamics) -> Flip:
    zero = jnp.zeros_like(dynamics.time)
    return Flip(jnp.bool_(False), zero, dynamics.modes, dynamics.cursors, jnp.int32(1))


class Cut(NamedTuple):
    found: jax.Array
    time: jax.Array  # just past the crossing
    coarse: jax.Array  # whether a function of time bent so much that a crossing could hide


def first_crossing(
    dynamics: Dynamics, segment: Segment, end: jax.Array, notes: Notes, wanted: jax.Array
) -> Cut:
    """Sample the step, and bisect between the last sample without a crossing and the next."""
    start, end = lax.stop_gradient((dynamics.time, end))
    timed = np.flatnonzero([reads == Reads.TIME for reads in dynamics.problem.switches])

    def probe(loop: Any) -> Any:
        count, low, high, found, signals, _ = loop
        sample = jnp.where(
            count == _SAMPLES - 1, end, start + (end - start) * (count + 1) / _SAMPLES
        )
        time = jnp.where(count < _SAMPLES, sample, low + (high - low) / 2)
        there = dynamics(time - start, segment.at(start, time - start), segment, notes)
        crossed = _standing(dynamics, time - start, there).overdue.any()
        signal = lax.stop_gradient(there.switches.signal[timed])
        signals = jnp.where((np.arange(_SAMPLES) == count)[:, None], signal[None], signals)
        within = time <= high
        low, high = jnp.where(within & ~crossed, time, low), jnp.where(within & crossed, time, high)
        middle, found = low + (high - low) / 2, found | crossed
        more = (count < _SAMPLES - 1) | found & (low < middle) & (middle < high)
        return count + 1, low, high, found, signals, more & (count < _MOST_HALVINGS)

    signals = jnp.zeros((_SAMPLES, len(timed)), start.dtype)
    first = (jnp.int32(0), start, end, jnp.bool_(False), signals, wanted)
    _, _, time, found, signals, _ = lax.while_loop(lambda loop: loop[-1], probe, first)
    bend = jnp.abs(jnp.diff(signals, 2, axis=0)).max(0)
    rise = signals.max(0) - signals.min(0)
    noise = 1e-4 * jnp.abs(signals).max(0)
    return Cut(found, time, jnp.any(bend > 0.2 * rise + noise))
