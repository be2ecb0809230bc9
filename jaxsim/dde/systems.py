"""From a model's functions of named values to a problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxsim.backend.jaxprs import nested
from jaxsim.dde.problem import Closed, Layout, Problem
from jaxsim.dde.recording import ROOTS, Reads, Recording, Switch, is_past, jaxsim_past, record
from jaxsim.model.values import Named, is_traced


@dataclass(frozen=True)
class System:
    """A DDE, or the mean field of a network.

    `declared` gives each parameter and start value, after those that it reads. Of those, `starts`
    override the history at `t0`, as does any state that the caller gives a value.
    """

    name: str
    states: Layout
    parameters: tuple[str, ...]
    species: tuple[str, ...]
    declared: Mapping[str, Any]
    starts: frozenset[str]
    history: Callable[..., Any]
    dynamics: Callable[..., Any]  # (t, y, past, p) to the derivatives and a list of truths
    observe: Callable[..., Any]
    fire: Callable[..., Any] = lambda t, y, past, p, triggered: y
    fires_at_start: tuple[bool, ...] = ()
    rules: tuple[str, ...] = ()
    unscaled: tuple[str, ...] = ()
    hidden_from_functions: frozenset[str] = frozenset()
    problems: dict[Any, tuple[Problem, Closed]] = field(default_factory=dict)


def problem_for(system: System, dtype: Any) -> tuple[Problem, Closed]:
    """The problem, and the arrays that its functions closed over."""
    if dtype in system.problems:
        return system.problems[dtype]
    made = _trace(system, np.dtype(dtype))
    if not is_traced(made[1]):
        system.problems[dtype] = made
    return made


def _trace(system: System, dtype: np.dtype) -> tuple[Problem, Closed]:
    states, shapes = system.states, {}

    def named(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(time: jax.Array, flat: jax.Array, params: Any, *more: Any) -> Any:
            given, now = Named("parameter", params), Named("state", states.split(flat))

            def past(lag: Any) -> Mapping[str, Any]:
                if isinstance(lag, int | float) and lag == 0:
                    return now
                stored, before, when = jaxsim_past(jnp.asarray(lag, dtype), states.size)

                def early(moment: jax.Array) -> jax.Array:
                    return states.join(system.history(moment, given), dtype)

                for _ in when.shape:
                    early = jax.vmap(early)
                return Named(
                    "state", states.split(jnp.where(before[..., None], early(when), stored))
                )

            return function(time, now, past, given, *more)

        return call

    def dynamics(*arguments: Any) -> tuple[jax.Array, jax.Array]:
        rates, truths = system.dynamics(*arguments)
        return states.join(rates, dtype), jnp.array(truths, bool)

    def observe(*arguments: Any) -> jax.Array:
        found = system.observe(*arguments)
        shapes.update({name: jnp.shape(value) for name, value in found.items()})
        return Layout(tuple(shapes.items())).join(found, dtype)

    def example(shape: tuple[int, ...] = (), kind: Any = dtype) -> Any:
        return jax.ShapeDtypeStruct(shape, kind)

    params = {
        name: example(np.shape(value))
        for name, value in system.declared.items()
        if name not in system.hidden_from_functions
    }
    given = (example(), example((states.size,)), params)
    traces = Closed(
        record(named(dynamics), *given),
        record(named(lambda t, y, past, p: states.join(system.history(t, p), dtype)), *given),
        record(named(observe), *given),
        record(
            named(lambda *arguments: states.join(system.fire(*arguments), dtype)),
            *given,
            example((len(system.fires_at_start),), bool),
        ),
    )
    functions, closed = Closed(*(t[0] for t in traces)), Closed(*(t[1] for t in traces))
    counts = [_Census(states.size, *traces[index], *given) for index in (0, 2)]
    jaxpr, observed = functions.dynamics.jaxpr, Layout(tuple(shapes.items()))
    structure = (states, observed, tuple(params), system.fires_at_start, system.unscaled)
    equations = [each for function in functions for each in nested(function.jaxpr.eqns)]
    problem = Problem(
        identity=(structure, *(function.fingerprint() for function in functions)),
        dtype=dtype,
        states=states,
        observed=observed,
        functions=functions,
        lags=tuple(counts[0].lags),
        switches=tuple(counts[0].switches),
        fires_at_start=system.fires_at_start,
        reads_time=dce_jaxpr(jaxpr, True)[1][0],
        reads_past=any(map(is_past, equations)),
        takes_roots=any(equation.primitive.name in ROOTS for equation in equations),
        unscaled=system.unscaled,
    )
    return problem, closed


class _Census:
    """Lists what each of a function's lags and switches depends on."""

    def __init__(self, size: int, recording: Recording, closed: Any, *examples: Any) -> None:
        self.size = size
        self.lags: list[Reads] = []
        self.switches: list[Reads] = []
        jax.eval_shape(lambda *given: recording(self, *given), closed, *examples)

    def past(self, lag: jax.Array, reads: Reads) -> tuple[jax.Array, jax.Array, jax.Array]:
        self.lags += [reads] * lag.size
        return jaxsim_past(lag, self.size)

    def hold(self, switch: Switch, reads: Reads) -> jax.Array:
        self.switches += [reads] * switch.value.size
        return switch.value
