"""Doses within the solver: when the next one comes, and what it changes.

A bolus is a jump of the state, and an infusion adds to its derivative.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.dde.covariates import infusion_state
from jaxsim.dde.past import tie
from jaxsim.dde.problem import Inputs, Problem
from jaxsim.dde.regimen import COVARIATES, NO_FORM, Regimen, Table, covariate_column, moment


class Given(NamedTuple):
    repeats: jax.Array  # how often each repeating dose has started, and how often it has ended
    row: jax.Array | None  # the next of the list


class Jump(NamedTuple):
    """The state is multiplied by `kept`, which is 0 or 1, and then gains `bolus`."""

    bolus: Any = 0.0
    kept: Any = None

    def of(self, state: jax.Array) -> jax.Array:
        return (state if self.kept is None else jnp.where(self.kept, state, 0)) + self.bolus


class Next(NamedTuple):
    time: jax.Array
    order: jax.Array  # of the derivative that jumps
    given: Given
    jump: Jump


def none_given(regimen: Regimen) -> Given:
    size = len(regimen.repeating.columns["form"]) if regimen.repeating else 0
    return Given(jnp.zeros((2, size), jnp.int32), jnp.int32(0) if regimen.listed else None)


def earliest(times: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least of them, and a mask of its place."""
    flat = times.ravel()
    first = lax.argmin(lax.stop_gradient(flat), 0, jnp.int32) if flat.size > 1 else 0
    chosen = jnp.asarray(np.arange(flat.size, dtype=np.int32) == first)
    return flat[first], chosen.reshape(times.shape)


def _components(problem: Problem, table: Table, names: list[str | None]) -> jax.Array:
    """For each row, the place in the state of its form's name, or -1."""
    found = jnp.full(jnp.shape(table.columns["form"]), -1, jnp.int32)
    for index, name in enumerate(names):
        if name is not None:
            here = table.columns["form"] == index
            found = jnp.where(here, problem.states.span(name).start, found)
    return found


class _Repeating:
    def __init__(self, problem: Problem, inputs: Inputs, table: Table, end: jax.Array) -> None:
        self.t0, self.end = inputs.t0, end
        self.doses = table.fields(inputs.params | inputs.doses.numbers, problem.dtype)
        if inputs.doses.steady:
            self.doses |= self._from_the_start()
        places = _components(problem, table, [form.species for form in table.forms])
        self.targets = np.arange(problem.states.size, dtype=np.int32)[:, None] == places[None]

    def _from_the_start(self) -> dict[str, jax.Array]:
        """Steady doses reach back to `t0`, which is then that of the run-in."""
        doses, steady = self.doses, self.doses["steady"] != 0
        gone, every = jnp.where(steady, doses["time"] - self.t0, 0), doses["every"]
        earlier = jnp.where(every > 0, jnp.floor(gone / jnp.where(every > 0, every, 1)), 0)
        longer = jnp.where(every > 0, 0, gone)
        return {
            "time": doses["time"] - (earlier * every + longer),
            "count": doses["count"] + earlier,
            "amount": doses["amount"] * (1 + longer / jnp.where(longer != 0, doses["duration"], 1)),
            "duration": doses["duration"] + longer,
        }

    def _spread(self, amounts: jax.Array) -> jax.Array:
        return jnp.where(self.targets, amounts[None], 0).sum(1)

    def infusion(self, given: jax.Array) -> jax.Array:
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

    def _jump(self, chosen: jax.Array) -> Jump:
        return Jump(self._spread(jnp.where(chosen[0] & ~self._slow(), self.doses["amount"], 0)))

    def next(self, given: Given) -> Next:
        slow, counts = self._slow(), given.repeats.astype(self.end.dtype)
        left = (counts < self.doses["count"][None]) & jnp.stack([jnp.ones_like(slow), slow])
        time, chosen = earliest(jnp.where(left, self._times(given.repeats), jnp.inf))
        order = jnp.any(chosen & slow[None]).astype(jnp.int32)
        return Next(time, order, given._replace(repeats=given.repeats + chosen), self._jump(chosen))

    def between(self, before: Given, after: Given) -> tuple[jax.Array, Jump]:
        chosen = after.repeats != before.repeats
        return jnp.where(chosen, self._times(before.repeats), 0).sum(), self._jump(chosen)


def _next_listed(problem: Problem, inputs: Inputs, table: Table, given: Given) -> Next:
    """An infusion's rate is a state, which rises at its start and falls at its end."""
    assert given.row is not None
    index, regimen = given.row.astype(jnp.uint32), inputs.doses
    table = jax.tree.map(lambda each: lax.dynamic_index_in_dim(each, index, 0, False), table)
    dose = table.fields(inputs.params | regimen.numbers, problem.dtype)
    shift = dose["rank"] * lax.stop_gradient(moment(dose["time"], inputs.t0))
    time = jnp.where(dose["form"] == NO_FORM, 0, dose["time"] + shift - inputs.t0)
    places = np.arange(problem.states.size, dtype=np.int32)
    target = _components(problem, table, [form.species for form in table.forms])
    amount, order, cleared = dose["amount"], jnp.int32(0), jnp.zeros(len(places), bool)
    if regimen.infused:
        ends, finish = dose["ends"] > 0, time + dose["duration"]
        slow = dose["duration"] > 8 * tie(time, 0)
        rates = [infusion_state(x.species) if x.infuses else None for x in table.forms]
        rate, state = amount / jnp.where(slow, finish - time, 1), _components(problem, table, rates)
        # The last to end sets the rate to zero, which a difference would miss by its rounding.
        cleared = (dose["ends"] == 2) & (places == state)
        amount = jnp.where(
            ends, jnp.where(slow & (dose["ends"] == 1), -rate, 0), jnp.where(slow, rate, amount)
        )
        time, target = jnp.where(ends, finish, time), jnp.where(slow, state, target)
        order = slow.astype(jnp.int32)
    bolus = jnp.where(places == target, amount, 0)
    for name in regimen.varying:
        here = (dose["form"] == COVARIATES) & (places == problem.states.span(name).start)
        bolus, cleared = jnp.where(here, dose[covariate_column(name)], bolus), cleared | here
    time = jnp.where(dose["form"] == NO_FORM, jnp.inf, time)
    return Next(time, order, given._replace(row=given.row + 1), Jump(bolus, ~cleared))


@dataclasses.dataclass
class Dosing:
    """A member's regimen, with times that count from `t0` and run up to `end`."""

    problem: Problem
    inputs: Inputs
    end: jax.Array

    def __post_init__(self) -> None:
        table, self.listed = self.inputs.doses.repeating, self.inputs.doses.listed
        self.repeating = table and _Repeating(self.problem, self.inputs, table, self.end)
        size = self.problem.states.size
        self.nothing = Jump(
            jnp.zeros(size, self.end.dtype) if table or self.listed else 0.0,
            self.listed and jnp.ones(size, bool),
        )

    def infusion(self, given: Given) -> Any:
        return self.repeating.infusion(given.repeats) if self.repeating else 0

    def next(self, given: Given) -> list[Next]:
        """That of each table."""
        found = []
        if self.repeating:
            first = self.repeating.next(given)
            found.append(first._replace(jump=first.jump._replace(kept=self.nothing.kept)))
        if self.listed:
            found.append(_next_listed(self.problem, self.inputs, self.listed, given))
        return found

    def between(self, before: Given, after: Given) -> tuple[Any, Jump]:
        """The time and the jump of the stop that led from one to the other, or zero and none."""
        time, jump = self.repeating.between(before, after) if self.repeating else (0, self.nothing)
        if self.listed:
            own = _next_listed(self.problem, self.inputs, self.listed, before)
            other = jnp.asarray(time, own.time.dtype), jump._replace(kept=self.nothing.kept)
            time, jump = choose(jnp.asarray(after.row != before.row), (own.time, own.jump), other)
        return time, jump
