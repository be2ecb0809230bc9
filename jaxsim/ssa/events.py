"""Triggers and assignments within a step."""

import functools

import jax
import jax.numpy as jnp

from jaxsim.backend.control import choose
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.ensemble.status import Status
from jaxsim.ssa.state import Reader, State, Watch

MAX_CASCADE = 1000
WHOLE_IN_SINGLE = 2**24


def fire(read: Reader) -> tuple[jax.Array, State]:
    """Whether any event triggers now, and the state after all that do."""
    program, state = read.program, read.state
    assert state.watch is not None
    truths = [read(rule.condition) != 0 for rule in program.events]
    triggered = [now & ~before for now, before in zip(truths, state.watch.was_true, strict=True)]
    any_triggered = functools.reduce(jnp.logical_or, triggered)
    cascade = jnp.where(any_triggered, state.watch.cascade + 1, 0)
    state = state._replace(watch=state.watch._replace(was_true=tuple(truths), cascade=cascade))
    for index, (rule, fires) in enumerate(zip(program.events, triggered, strict=True)):
        current = Reader(program, read.numbers, state)
        if not rule.persistent:
            fires = fires & (current(rule.condition) != 0)
        source = read if rule.values_from_trigger else current
        changed = state
        for target, formula in rule.assignments:
            changed = _assign(read, changed, target, source(formula))
        assert changed.watch is not None and state.watch is not None
        changed = changed._replace(watch=changed.watch._replace(last_event=jnp.int32(index)))
        state = choose(fires & (state.watch.status == Status.OK.value), changed, state)
    return any_triggered, state


def _assign(read: Reader, state: State, target: str, value: jax.Array) -> State:
    program = read.program
    if target in program.variables:
        index = program.variables.index(target)
        return state._replace(variables=_replaced(state.variables, index, value))
    index, whole = program.species.index(target), jnp.round(value)
    single = value.dtype == jnp.float32
    is_whole = jnp.abs(value - whole) <= (2.0**-22 if single else 1e-12) * jnp.abs(whole)
    faults = {
        Status.NEGATIVE_COUNT: whole < 0,
        Status.COUNT_OVERFLOW: whole >= 2.0**31,
        Status.BAD_COUNT: ~is_whole,
        # Past 2^20 that allowance for rounding would pass half a molecule.
        Status.NEEDS_DOUBLE_PRECISION: single
        & ((whole >= WHOLE_IN_SINGLE) | (whole >= 2**20) & (value != whole)),
    }
    status = jnp.int32(0)
    for fault, found in reversed(faults.items()):
        status = jnp.where(found, fault.value, status)
    watch: Watch | None = state.watch
    assert watch is not None
    watch = choose(status != 0, watch._replace(status=status, subject=jnp.int32(index)), watch)
    counts = _replaced(state.counts, index, whole.astype(jnp.int32))
    return state._replace(counts=counts, watch=watch)


def _replaced(values: tuple[jax.Array, ...], index: int, value: jax.Array) -> tuple[jax.Array, ...]:
    return (*values[:index], value, *values[index + 1 :])


def next_deadline(read: Reader) -> Clock:
    """The next moment at which time alone can flip a trigger; infinite if there is none."""
    now = read.state.clock
    nearest = clock.never(now)
    for deadline in read.program.deadlines:
        moment = read.moment(deadline)
        is_nearer = (clock.between(now, moment) > 0) & (clock.between(moment, nearest) > 0)
        nearest = choose(is_nearer, moment, nearest)
    return nearest
