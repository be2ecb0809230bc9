"""The state of one replicate, and how formulas read it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsim.ensemble import clock
from jaxsim.ensemble.clock import Clock
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.ssa.functions import call
from jaxsim.ssa.program import Numbers, Program

# What a step did, where it was not the reaction of that index. The last two halt the replicate.
NOTHING, EVENTS, AT_HORIZON, FAILED = -1, -2, -3, -4


class State(NamedTuple):
    """Scalars only, so that a tile holds each as one vector with the replicates side by side."""

    counts: tuple[jax.Array, ...]
    variables: tuple[jax.Array, ...]
    clock: Clock
    steps: jax.Array  # also the index of the next draw
    reactions: jax.Array
    action: jax.Array
    last_reaction: jax.Array
    watch: "Watch | None"


class Watch(NamedTuple):
    """What events need to remember."""

    was_true: tuple[jax.Array, ...]
    cascade: jax.Array  # rounds of events since anything else happened
    last_event: jax.Array
    status: jax.Array  # of the assignments
    subject: jax.Array  # the species that one of them could not set


def start(program: Program, counts: tuple[Any, ...], variables: tuple[Any, ...]) -> State:
    zero, nothing = jnp.zeros((), jnp.int32), jnp.int32(NOTHING)
    was_true = tuple(jnp.asarray(not rule.fires_at_start) for rule in program.events)
    watch = Watch(was_true, zero, nothing, zero, zero) if program.events else None
    time = jnp.zeros((), program.dtype)
    return State(counts, variables, Clock(time, time), zero, zero, nothing, nothing, watch)


class Reader:
    """Evaluates a program's formulas in one state."""

    def __init__(self, program: Program, numbers: Numbers, state: State) -> None:
        self.program, self.numbers, self.state = program, numbers, state
        self.time = clock.absolute(state.clock, numbers.t0)
        counts = [count.astype(program.dtype) for count in state.counts]
        self.counts = dict(zip(program.species, counts, strict=True))
        variables = dict(zip(program.variables, state.variables, strict=True))
        self.values = numbers.constants | variables | self.counts

    def __call__(self, formula: Expression) -> jax.Array:
        return evaluate(formula, self.values, self.time, jnp, self.program.dtype, self._special)

    def propensities(self) -> list[jax.Array]:
        return [self(law.propensity) for law in self.program.laws]

    def _special(self, node: Expression) -> Any:
        if node.operator == "reached":
            return clock.between(self.state.clock, self.moment(node)) <= 0
        params = {name: self.values[name] for name in self.program.parameters}
        return call(node.value, self.time, self.counts, params)

    def moment(self, reached: Expression) -> Clock:
        """When a `reached` node turns true, unless the state changes first."""
        if not reached.operands:
            return self.numbers.times[reached.value]
        time, t0 = self(reached.operands[0]), self.numbers.t0
        moment = clock.add(Clock(time, jnp.zeros_like(time)), Clock(-t0.high, -t0.low))
        return clock.nudge(moment, reached.value)
