"""Discontinuities whose times are known ahead: doses, and what fixed lags carry forward."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.dde.problem import Inputs, Task
from jaxsim.dde.store import Mark, Store, tie
from jaxsim.model.dose import requirements
from jaxsim.model.evaluation import evaluate

SMOOTH = 99  # the order of what is no discontinuity


class Stop(NamedTuple):
    """The next such moment, and what holds after it."""

    time: jax.Array
    order: jax.Array
    cursors: jax.Array
    given: jax.Array
    bolus: Any


class Schedule:
    """`given` counts, for each dose, how often it has started and how often it has ended."""

    def __init__(self, task: Task, inputs: Inputs, lags: jax.Array, end: jax.Array) -> None:
        self.task, self.lags, self.end, self.t0 = task, lags, end, inputs.t0
        self.doses = dict(inputs.doses)
        for field, index, formula in task.dose_formulas:
            value = evaluate(
                formula, inputs.params | inputs.dose_numbers, None, jnp, task.problem.dtype
            )
            here = np.arange(len(task.dosed)) == index
            self.doses[field] = jnp.where(here, value, self.doses[field])
        # A stop for every sum of lags would be too many when there are many lags.
        self.highest_order = 5 if len(lags) <= 5 else 3 if len(lags) <= 16 else 2

    def is_valid(self) -> jax.Array:
        if not self.task.dosed:
            return jnp.bool_(True)
        checks = requirements(self.doses, self.t0 - tie(0, self.t0), jnp).values()
        return jnp.stack([valid for valid, _ in checks]).all()

    def _spread(self, amounts: jax.Array) -> jax.Array:
        components = np.arange(self.task.problem.states.size)[:, None]
        return jnp.where(components == np.array([self.task.dosed]), amounts[None], 0).sum(1)

    def infusion(self, given: jax.Array) -> Any:
        if not self.task.dosed:
            return 0
        # Over the length that the clock gives it, so that rounding does not change the amount.
        start, finish = self._times(jnp.stack([given[1], given[1]]))
        running = jnp.where(self._slow(), given[0] - given[1], 0).astype(start.dtype)
        rates = self.doses["amount"] / jnp.where(running > 0, finish - start, 1)
        return self._spread(rates * running)

    def _slow(self) -> jax.Array:
        """An infusion that is too brief for the clock is a bolus at its middle."""
        doses = self.doses
        repeats = jnp.where(doses["count"] > 1, (doses["count"] - 1) * doses["every"], 0)
        return doses["duration"] > 8 * tie(
            jnp.minimum(doses["time"] - self.t0 + repeats, self.end), 0
        )

    def _times(self, given: jax.Array) -> jax.Array:
        """When each dose next starts, and when it next ends."""
        first, duration = self.doses["time"] - self.t0, self.doses["duration"]
        offsets = jnp.stack([jnp.where(self._slow(), 0, duration / 2), duration])
        return (first[None] + given.astype(first.dtype) * self.doses["every"][None]) + offsets

    def next_stop(self, store: Store, cursors: jax.Array, given: jax.Array) -> Stop:
        stop = Stop(self.end, jnp.int32(SMOOTH), cursors, given, 0.0)
        if self.task.dosed:
            doses, count = self.doses, given.astype(self.end.dtype)
            slow, times = self._slow(), self._times(given)
            open_ = (count < doses["count"][None]) & jnp.stack([jnp.ones_like(slow), slow])
            time, chosen = _earliest(jnp.where(open_, times, jnp.inf))
            bolus = self._spread(jnp.where(chosen[0] & ~slow, doses["amount"], 0))
            order = jnp.any(chosen & slow[None]).astype(jnp.int32)
            stop = stop._replace(bolus=jnp.zeros_like(bolus))
            stop = choose(time < stop.time, Stop(time, order, cursors, given + chosen, bolus), stop)
        if self.task.problem.fixed_lags.any():
            marks = store.mark(cursors)
            ahead = self.task.problem.fixed_lags & (cursors < store.marked)
            time, chosen = _earliest(jnp.where(ahead, marks.time + self.lags, jnp.inf))
            order = 1 + jnp.where(chosen, marks.order, 0).sum(dtype=jnp.int32)
            stop = choose(
                time < stop.time, Stop(time, order, cursors + chosen, given, 0 * stop.bolus), stop
            )
        return stop

    def worth_marking(self, new: Mark, newest: Mark) -> jax.Array:
        """Jumps of the state stay apart even at one time, since parameters may part them."""
        same = (new.time - newest.time <= 4 * tie(new.time, self.t0)) & (new.order >= newest.order)
        return (new.order <= self.highest_order) & ((new.order == 0) | ~same)


def _earliest(times: jax.Array) -> tuple[jax.Array, jax.Array]:
    flat = times.ravel()
    first = lax.argmin(lax.stop_gradient(flat), 0, jnp.int32) if flat.size > 1 else 0
    return flat[first], jnp.asarray(np.arange(flat.size, dtype=np.int32) == first).reshape(
        times.shape
    )
