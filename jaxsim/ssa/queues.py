"""Pending completions within a step. A fixed delay makes each queue first in, first out."""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxsim.backend.control import choose
from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.ssa.program import Numbers, Program
from jaxsim.ssa.state import Entry, Queue, State, Stop


def earliest(stops: Sequence[Stop]) -> Stop:
    """Of stops at one time, the first listed."""
    return functools.reduce(
        lambda first, other: choose(clock.between(other.moment, first.moment) > 0, other, first),
        stops,
    )


def next_completion(program: Program, fronts: Sequence[Entry]) -> Stop:
    return earliest(
        [
            Stop(front.due, len(program.laws) + (front.completion if held[1:] else held[0]))
            for front, held in zip(fronts, program.queues, strict=True)
        ]
    )


def is_due(now: Clock, due: Clock) -> jax.Array:
    return clock.between(now, due) <= clock.TIE * now.high


def must_pause(state: State) -> jax.Array:
    """Whether a queue's first entry is unknown until the ring has been written."""
    unknown = [(each.head >= each.stored) & (each.tail - each.head > 1) for each in state.queues]
    return _any(unknown if state.cancelling is None else [*unknown, state.cancelling >= 0])


def _any(conditions: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, conditions)


def update(program: Program, numbers: Numbers, state: State, action: jax.Array) -> State:
    """The queues after `action`. A zero delay has completed already, and joins none."""
    updated = []
    for queue, held, delay in zip(state.queues, program.queues, numbers.delays, strict=True):
        initiated = {index: action == program.completions[index].law for index in held}
        joins = _any(initiated.values()) & (delay.high != 0)
        leaves = _any(action == len(program.laws) + index for index in held)
        which = queue.latest.completion
        for index in held if which is not None else ():
            which = jnp.where(initiated[index], index, which)
        latest = choose(joins, Entry(clock.add(state.clock, delay), which), queue.latest)
        updated.append(Queue(queue.head + leaves, queue.tail + joins, queue.stored, latest))
    cancelling = state.cancelling
    for index, law in enumerate(program.laws):
        if law.cancels is not None and cancelling is not None:
            cancelling = jnp.where(action == index, law.cancels, cancelling)
    return state._replace(queues=tuple(updated), cancelling=cancelling)
