"""From a user's functions of named values to a `Problem` on flat vectors."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike, DTypeLike

from jaxsim.backend.jaxprs import interpret, nested, quickly
from jaxsim.dde.equations.interpreter import Interpreter, is_past, types_of
from jaxsim.dde.equations.problem import Constants, PerFunction, Problem
from jaxsim.dde.equations.recording import Recording, jaxsim_past, jaxsim_past_derivative, record
from jaxsim.dde.equations.regrowth import may_regrow
from jaxsim.dde.equations.signals import Reads
from jaxsim.dde.equations.sparsity import Sparsity, as_flags, find_sparsity
from jaxsim.model.dde import DDE, Layout
from jaxsim.model.definition import ParsedEvent
from jaxsim.model.errors import ModelError, refuse_repeats, require_known
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.parsing import parse
from jaxsim.model.values import Array, Named, PyTree, as_numbers, guarded, is_traced, shape_of

Arrays = Mapping[str, jax.Array]  # by name
Numbers = Mapping[str, ArrayLike]
Rates = tuple[Numbers | jax.Array, list[jax.Array]]  # by name or flat, and each trigger's truth
# Each event's priority, the values that it assigns, and their compartments' sizes.
Assignments = tuple[list[jax.Array], list[list[jax.Array]], list[list[jax.Array]]]


class NamedState(Named[jax.Array]):
    """The states by name, and end to end in `flat`."""

    def __init__(self, layout: Layout, flat: jax.Array) -> None:
        super().__init__("state", layout.split(flat))
        self.flat = flat


class PastReader(Protocol):
    """Gives the state, or its derivative, at `t - lag`."""

    def __call__(self, lag: ArrayLike) -> NamedState: ...

    def derivative(self, lag: ArrayLike) -> NamedState: ...


class Arguments(NamedTuple):
    """What a model's function is called with: `t, y, past, p`."""

    time: jax.Array
    state: NamedState
    past: PastReader
    params: Named[jax.Array]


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
    declared: Mapping[str, Expression | Array]
    starts: frozenset[str]
    history: Callable[[jax.Array, Arrays], Numbers]  # from the time and the parameters
    dynamics: Callable[[Arguments], Rates]
    observe: Callable[[Arguments], Numbers]
    events: Callable[[Arguments], Assignments | tuple[()]] = lambda given: ()
    triggers: tuple[ParsedEvent, ...] = ()
    rules: tuple[str, ...] = ()
    unscaled: tuple[str, ...] = ()
    conditions: tuple[tuple[Expression, str], ...] = ()  # on parameters, each with its error
    hidden_from_functions: frozenset[str] = frozenset()
    internal: frozenset[str] = frozenset()  # the states that are no names of the model
    problems: dict[DTypeLike, tuple[Problem, Constants]] = field(default_factory=dict)
    variants: dict[Hashable, "System"] = field(default_factory=dict)  # see `covariates`

    @functools.cached_property
    def defaults(self) -> dict[str, Array]:
        """See `resolve`."""
        return {}

    @functools.cached_property
    def constants(self) -> list[str]:
        """The parameters that are single numbers, and stay as they are in a solve."""
        changing = set(self.states.names)
        return [n for n in self.parameters if n not in changing and not shape_of(self.declared[n])]

    def rates_by_name(self, given: Arguments) -> tuple[dict[str, ArrayLike], list[jax.Array]]:
        """What `dynamics` gives, with the derivatives by name even if they were flat."""
        rates, truths = self.dynamics(given)
        return {**(rates if isinstance(rates, Mapping) else self.states.split(rates))}, truths


class Past:
    """What the equations are given to read the past with."""

    def __init__(self, system: System, now: NamedState, params: Named, dtype: np.dtype) -> None:
        self._system, self._now, self._params, self._dtype = system, now, params, dtype

    def __call__(self, lag: ArrayLike) -> NamedState:
        """The state at `t - lag`."""
        if isinstance(lag, int | float) and lag == 0:
            return self._now
        return self._read(jaxsim_past, self._history, lag)

    def derivative(self, lag: ArrayLike) -> NamedState:
        """The state's derivative at `t - lag`, for a neutral equation."""
        if isinstance(lag, int | float) and lag == 0:
            raise ModelError("past.derivative needs a lag above zero")

        def slope(time: jax.Array) -> jax.Array:
            value, change = jax.jvp(self._history, (time,), (jnp.ones_like(time),))
            return change + 0 * value  # So that the solver stops where the history jumps.

        return self._read(jaxsim_past_derivative, slope, lag)

    def _history(self, time: jax.Array) -> jax.Array:
        return self._system.states.join(self._system.history(time, self._params), self._dtype)

    def _read(
        self, stand_in: Callable[..., PyTree], early: Callable[..., jax.Array], lag: ArrayLike
    ) -> NamedState:
        states = self._system.states
        stored, before, when = stand_in(jnp.asarray(lag, self._dtype), states.size)
        for _ in when.shape:
            early = jax.vmap(early)
        return NamedState(states, jnp.where(before[..., None], early(when), stored))


def problem_for(system: System, dtype: DTypeLike) -> tuple[Problem, Constants]:
    """The problem, and the arrays that its functions closed over."""
    if dtype in system.problems:
        return system.problems[dtype]
    made = _trace(system, np.dtype(dtype))
    if is_traced(made[1]):
        # A copy, since newer JAX lets a traced Python number through as one, which has no shape.
        return made[0], jax.tree.map(lambda x: jnp.array(x) if is_traced(x) else x, made[1])
    system.problems[dtype] = made
    return made


@quickly()
def _trace(system: System, dtype: np.dtype) -> tuple[Problem, Constants]:
    states, shapes = system.states, {}

    def named(function: Callable[[Arguments], PyTree]) -> Callable[..., PyTree]:
        def call(time: jax.Array, flat: jax.Array, params: Arrays) -> PyTree:
            given, now = Named("parameter", params), NamedState(states, flat)
            return function(Arguments(time, now, Past(system, now, given, dtype), given))

        return call

    def dynamics(given: Arguments) -> tuple[jax.Array, jax.Array]:
        rates, truths = system.dynamics(given)
        flat = states.join(rates, dtype) if isinstance(rates, Mapping) else rates
        return flat, jnp.array(truths, bool)

    def history(given: Arguments) -> jax.Array:
        return states.join(system.history(given.time, given.params), dtype)

    def observe(given: Arguments) -> jax.Array:
        found = system.observe(given)
        shapes.update({name: jnp.shape(value) for name, value in found.items()})
        return Layout(tuple(shapes.items())).join(found, dtype)

    def example(shape: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    params = {
        name: example(shape_of(value))
        for name, value in system.declared.items()
        if name not in system.hidden_from_functions
    }
    given = (example(), example((states.size,)), params)
    traces = PerFunction(
        *(record(named(x), *given) for x in (dynamics, history, observe, system.events))
    )
    functions, closed = PerFunction(*(t[0] for t in traces)), PerFunction(*(t[1] for t in traces))
    counts = PerFunction(*(_Dependencies(*x, *given, stepped=x is traces.dynamics) for x in traces))
    found = [find_sparsity(function.jaxpr, consts) for function, consts in traces]
    sparsity = Sparsity(found[0].rows, functools.reduce(operator.or_, (x.rooted for x in found)))
    jaxpr, observed = functions.dynamics.jaxpr, Layout(tuple(shapes.items()))
    structure = (states, observed, tuple(params), system.unscaled, *map(_outline, system.triggers))
    equations = [each for function in functions for each in nested(function.jaxpr.eqns)]
    problem = Problem(
        identity=(structure, sparsity, *(function.fingerprint() for function in functions)),
        dtype=dtype,
        states=states,
        observed=observed,
        functions=functions,
        lags=tuple(counts.dynamics.lags),
        neutral=np.array(counts.dynamics.neutral, bool),
        switches=counts.dynamics.switches,
        signals=counts.dynamics.signals,
        events=system.triggers,
        reads_time=dce_jaxpr(jaxpr, True)[1][0],
        varies_with_time=_varies_with_time(jaxpr),
        reads_past=any(map(is_past, equations)),
        past_reads=PerFunction(*(len(each.lags) for each in counts)),
        rooted=as_flags([sparsity.rooted], states.size)[0],
        sparsity=sparsity.rows,
        may_regrow=may_regrow(functions.dynamics, sparsity.rows),
        unscaled=system.unscaled,
    )
    return problem, closed


def _varies_with_time(dynamics: Jaxpr) -> bool:
    """Whether the time reaches the rates other than as a truth value."""

    def rule(equation: JaxprEqn, timed: list[bool]) -> list[bool]:
        if equation.primitive.name == "jit" and not is_past(equation):
            inner = equation.params["jaxpr"]
            return interpret(inner, timed, rule, [False] * len(inner.consts), lambda *_: False)
        return [any(timed) and getattr(x.aval, "dtype", None) != np.bool_ for x in equation.outvars]

    timed = [index == 0 for index in range(len(dynamics.invars))]
    found = interpret(dynamics, timed, rule, [False] * len(dynamics.constvars), lambda *_: False)
    return found[0]


@functools.lru_cache(maxsize=32)
def with_kinks_held(problem: Problem) -> Problem:
    """The same problem, in which the solver also stops where a `min`, `max` or `abs` turns."""
    recording = dataclasses.replace(problem.functions.dynamics, holds_kinks=True)
    closed, given = (
        types_of(atoms) for atoms in (recording.jaxpr.constvars, recording.jaxpr.invars)
    )
    counts = _Dependencies(recording, closed, *given[:2], given[2:], stepped=True)
    return dataclasses.replace(
        problem,
        identity=(problem.identity, "with kinks held"),
        functions=problem.functions._replace(dynamics=recording),
        switches=counts.switches,
        signals=counts.signals,
    )


def _outline(event: ParsedEvent) -> tuple[bool | str, ...]:
    """All of an event but its formulas, which the traces have."""
    flags = (value for value in vars(event).values() if isinstance(value, bool))
    return *flags, *dict(event.assignments)


class _Dependencies:
    """Lists a function's lags and, if it is `stepped` through, its switches and signals."""

    def __init__(
        self, recording: Recording, closed: Sequence[object], *examples: PyTree, stepped: bool
    ) -> None:
        self.size = examples[1].size
        self.lags: list[Reads] = []
        self.neutral: list[bool] = []
        interpreter = Interpreter(self.past, examples[1].dtype, follows=stepped, watches=stepped)

        def call(
            closed: list[jax.Array], time: jax.Array, state: jax.Array, params: PyTree
        ) -> None:
            recording(interpreter, recording.constants(closed, params), time, state)

        jax.eval_shape(call, closed, *examples)
        self.switches, self.signals = interpreter.switch_count, np.array(interpreter.kinds, int)

    def past(
        self, lag: jax.Array, reads: Reads, derivative: bool = False
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        self.lags += [reads] * lag.size
        self.neutral += [derivative] * lag.size
        return jaxsim_past(lag, self.size)


def system_of_dde(model: DDE) -> System:
    """The system of a user's `DDE`, without its events, with checks on what it returns."""
    params = {
        name: as_numbers(value, f"the value of {name!r}") for name, value in model.params.items()
    }

    def read(value: object, where: str) -> Expression | Array:
        if not isinstance(value, str):
            return as_numbers(value, where)
        formula = parse(value, params, where)
        require_known(sorted(formula.names), params, "parameter", where)
        return formula

    listed = {} if callable(model.history) else model.history
    constants = {name: read(value, f"the history of {name!r}") for name, value in listed.items()}

    def history(time: jax.Array, given: Arrays) -> Numbers:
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
    starts: dict[str, Expression | Array] = {
        name: np.zeros(shape) for name, shape in shapes.items()
    }
    for name, value in model.initial.items():
        starts[name] = read(value, f"the initial value of {name!r}")
        if shape_of(starts[name]) != shapes[name]:
            raise ModelError(
                f"the initial value of {name!r} must have its history's shape, {shapes[name]}"
            )

    def dynamics(given: Arguments) -> Rates:
        rates = _mapping("rhs", guarded("rhs", model.rhs, *given))
        require_known(rates, shapes, "state", "rhs")
        for name, shape in shapes.items():
            if name not in rates:
                raise ModelError(f"rhs gives no derivative for {name!r}")
            if jnp.shape(rates[name]) not in ((), shape):
                found = jnp.shape(rates[name])
                raise ModelError(f"rhs gives {name!r} a derivative of shape {found}, not {shape}")
        return rates, []

    def observe(given: Arguments) -> Numbers:
        if model.observe is None:
            return {}
        found = _mapping("observe", guarded("observe", model.observe, *given))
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


def _mapping(what: str, found: object) -> Numbers:
    if not isinstance(found, Mapping):
        raise ModelError(
            f"{what} must return a mapping from names to values, not {type(found).__name__}"
        )
    return found
