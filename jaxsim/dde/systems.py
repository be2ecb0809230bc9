"""From a user's functions of named values to a `Problem` on flat vectors."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import DTypeLike

from jaxsim.backend.jaxprs import nested
from jaxsim.dde.problem import Closed, Problem
from jaxsim.dde.recording import ROOTS, Reads, Recording, Switch, is_past, jaxsim_past, record
from jaxsim.model.dde import DDE, Layout
from jaxsim.model.definition import ParsedEvent
from jaxsim.model.errors import ModelError, refuse_repeats, require_known
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.parsing import parse
from jaxsim.model.values import Array, Named, PyTree, as_numbers, guarded, is_traced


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
    events: Callable[..., Any] = lambda t, y, past, p: ()
    triggers: tuple[ParsedEvent, ...] = ()
    rules: tuple[str, ...] = ()
    unscaled: tuple[str, ...] = ()
    hidden_from_functions: frozenset[str] = frozenset()
    problems: dict[Any, tuple[Problem, Closed]] = field(default_factory=dict)


def problem_for(system: System, dtype: DTypeLike) -> tuple[Problem, Closed]:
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

            def past(lag: Array) -> Mapping[str, Any]:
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
        record(named(system.events), *given),
    )
    functions, closed = Closed(*(t[0] for t in traces)), Closed(*(t[1] for t in traces))
    counts = [_Dependencies(states.size, *traces[index], *given) for index in (0, 2)]
    jaxpr, observed = functions.dynamics.jaxpr, Layout(tuple(shapes.items()))
    structure = (states, observed, tuple(params), system.unscaled, *map(_outline, system.triggers))
    equations = [each for function in functions for each in nested(function.jaxpr.eqns)]
    problem = Problem(
        identity=(structure, *(function.fingerprint() for function in functions)),
        dtype=dtype,
        states=states,
        observed=observed,
        functions=functions,
        lags=tuple(counts[0].lags),
        switches=tuple(counts[0].switches),
        events=system.triggers,
        reads_time=dce_jaxpr(jaxpr, True)[1][0],
        reads_past=any(map(is_past, equations)),
        rooted=np.any([_rooted(function.jaxpr, states.size) for function in functions], 0),
        unscaled=system.unscaled,
    )
    return problem, closed


def _outline(event: ParsedEvent) -> tuple[Any, ...]:
    """All of an event but its formulas, which the traces have."""
    flags = (value for value in vars(event).values() if isinstance(value, bool))
    return *flags, *dict(event.assignments)


def _rooted(jaxpr: Any, size: int) -> np.ndarray:
    """The components of the state on which the base of a root or a power may depend."""
    state, everything, found = jaxpr.invars[1], 2**size - 1, 0
    reads = {state: everything}  # with a bit for each component
    for equation in jaxpr.eqns:
        inside = list(nested([equation]))
        given = [reads.get(atom, 0) for atom in equation.invars if not isinstance(atom, Literal)]
        read = everything if any(map(is_past, inside)) else functools.reduce(operator.or_, given, 0)
        if equation.primitive.name == "slice" and equation.invars[0] is state:
            read = (
                2 ** equation.params["limit_indices"][0] - 2 ** equation.params["start_indices"][0]
            )
        if any(each.primitive.name in ROOTS for each in inside):
            found |= read
        reads |= dict.fromkeys(equation.outvars, read)
    return np.array([found >> component & 1 for component in range(size)], bool)


class _Dependencies:
    """Lists what each of a function's lags and switches depends on."""

    def __init__(self, size: int, recording: Recording, closed: Any, *examples: PyTree) -> None:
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


def system_of_dde(model: DDE) -> System:
    params = {
        name: as_numbers(value, f"the value of {name!r}") for name, value in model.params.items()
    }

    def read(value: Array, where: str) -> Any:
        if not isinstance(value, str):
            return as_numbers(value, where)
        formula = parse(value, params, where)
        require_known(sorted(formula.names), params, "parameter", where)
        return formula

    listed = {} if callable(model.history) else model.history
    constants = {name: read(value, f"the history of {name!r}") for name, value in listed.items()}

    def history(time: jax.Array, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if callable(model.history):
            return _mapping("history", guarded("history", model.history, time, given))
        return {
            name: evaluate(value, given, time, jnp, time.dtype, forgiving=False)
            if isinstance(value, Expression)
            else value
            for name, value in constants.items()
        }

    shapes: dict[str, tuple[int, ...]] = {}
    jax.eval_shape(
        lambda t, p: shapes.update(
            {k: jnp.shape(v) for k, v in history(t, Named("parameter", p)).items()}
        ),
        jax.ShapeDtypeStruct((), jnp.result_type(float)),
        {k: jax.ShapeDtypeStruct(v.shape, jnp.result_type(float)) for k, v in params.items()},
    )
    if not shapes or not all(isinstance(name, str) for name in (*shapes, *params)):
        raise ModelError("the history must name at least one state, and names must be text")
    refuse_repeats([*shapes, *params], "name")
    require_known(model.initial, shapes, "state", "initial")
    starts = {name: np.zeros(shape) for name, shape in shapes.items()}
    for name, value in model.initial.items():
        starts[name] = read(value, f"the initial value of {name!r}")
        if np.shape(starts[name]) != shapes[name]:
            raise ModelError(
                f"the initial value of {name!r} must have its history's shape, {shapes[name]}"
            )

    def dynamics(*arguments: Any) -> tuple[Mapping[str, Any], list[Any]]:
        rates = _mapping("rhs", guarded("rhs", model.rhs, *arguments))
        require_known(rates, shapes, "state", "rhs")
        for name, shape in shapes.items():
            if name not in rates:
                raise ModelError(f"rhs gives no derivative for {name!r}")
            if jnp.shape(rates[name]) not in ((), shape):
                found = jnp.shape(rates[name])
                raise ModelError(f"rhs gives {name!r} a derivative of shape {found}, not {shape}")
        return rates, []

    def observe(*arguments: Any) -> Mapping[str, Any]:
        if model.observe is None:
            return {}
        found = _mapping("observe", guarded("observe", model.observe, *arguments))
        refuse_repeats([*shapes, *params, *found], "name")
        return found

    return System(
        name=model.name,
        states=Layout(tuple(shapes.items())),
        parameters=tuple(params),
        species=tuple(shapes),
        declared=params | starts,
        starts=frozenset(model.initial),
        history=history,
        dynamics=dynamics,
        observe=observe,
        hidden_from_functions=frozenset(shapes),
    )


def _mapping(what: str, found: PyTree) -> Mapping[str, Any]:
    if not isinstance(found, Mapping):
        raise ModelError(
            f"{what} must return a mapping from names to values, not {type(found).__name__}"
        )
    return found
