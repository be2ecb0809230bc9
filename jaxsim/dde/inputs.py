"""A call of `solve`, checked against its model and turned into the solver's `Inputs`."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.backend.devices import require_memory, tracing
from jaxsim.dde.equations.covariates import with_listed_states
from jaxsim.dde.equations.formulas import with_events
from jaxsim.dde.equations.mean_field import system_of_network
from jaxsim.dde.equations.problem import Accuracy, Constants, Inputs, Problem, Rows
from jaxsim.dde.equations.systems import System, problem_for, system_of_dde
from jaxsim.dde.options import Options
from jaxsim.dde.rounding import with_gradient_watched
from jaxsim.dde.solver.error_control import LEAST_ATOL, smallest_rtol
from jaxsim.dosing.checks import Checked, check
from jaxsim.dosing.lists import ParsedDose, read_doses, table_of
from jaxsim.dosing.order import in_order
from jaxsim.dosing.table import DoseTable
from jaxsim.model.arguments import output_times, padded_outputs
from jaxsim.model.caching import cached_per_model
from jaxsim.model.dde import DDE
from jaxsim.model.doses import count_lists
from jaxsim.model.errors import Argument, MemberNumber, Message, ModelError, Phrase, require_known
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network
from jaxsim.model.values import (
    Array,
    Values,
    array_module,
    as_numbers,
    as_written,
    compute,
    is_traced,
    read_overrides,
    resolve,
)
from jaxsim.results.sizes import rounded_up

_FEWEST_DOSES = 16  # rows of a table, so that short ones share compiled code


def system_for(model: object, overridden: Iterable[str] = ()) -> System:
    """A model's equations, for a solve in which these names are given values. They are cached."""
    if not isinstance(model, Network | DDE):
        hint = "; read it with jaxsim.load first" if isinstance(model, str | os.PathLike) else ""
        raise ModelError(f"a Network or a DDE is needed, not {type(model).__name__}{hint}")
    if isinstance(model, DDE):
        return _system_of_dde(model)
    # A start that is a formula of the time is also the history, unless it is overridden.
    start = model._definition.start
    fixed = frozenset(name for name in overridden if isinstance(start[name], Expression))
    return _system_of_network(model, fixed)


@cached_per_model
def _system_of_dde(model: DDE) -> System:
    copy = dataclasses.replace(model)  # A result that held its model would never be freed.
    return with_events(system_of_dde(copy), copy)


@cached_per_model
def _system_of_network(model: Network, overridden: frozenset[str]) -> System:
    return system_of_network(model._definition, overridden)


def calls_functions(model: Network | DDE) -> bool:
    """Whether any of its equations is a Python function, and not a formula."""
    if isinstance(model, DDE):
        return True
    return any("function" in each.law.operators for each in model._definition.channels)


class SolveCall(NamedTuple):
    """A call of `solve`, with its names looked up in the model and its formulas evaluated."""

    model: Network | DDE
    options: Options
    system: System
    problem: Problem
    closed: Constants
    times: Array
    t0: Array
    values: Values
    overrides: Mapping[str, Array]
    listed_doses: Sequence[ParsedDose]  # none if they were given as a table
    doses: Checked | None

    @property
    def members(self) -> int:
        return self.values.size or 1

    @property
    def steady(self) -> bool:
        """Whether it starts from the steady state of its doses."""
        return bool(self.doses and self.doses.table.steady)

    def params(self) -> dict[str, Array]:
        """The values that the model's functions can read."""
        hidden = self.system.hidden_from_functions
        return {name: x for name, x in self.values.by_name.items() if name not in hidden}

    def initial(self) -> dict[str, Array]:
        """The values that replace the history's at `t0`."""
        names = self.system.starts | self.system.hidden_from_functions & self.values.overridden
        return {name: self.values.by_name[name] for name in names}


def read_call(
    model: Network | DDE, asked: ArrayLike, options: Options, dtype: np.dtype, returned: np.dtype
) -> SolveCall:
    """Check the times, values and doses of a solve in `dtype`, whose result is `returned`."""
    system, table, listed = system_for(model), options.doses, []
    if not isinstance(table, DoseTable):
        listed = read_doses(table, system.species, system.constants)
        table = table_of(listed)
    if options.own_times:
        times, t0 = (x if isinstance(x, jax.Array) else np.asarray(x) for x in (asked, options.t0))
    else:
        times, t0 = output_times(asked, options.t0)
    overrides = read_overrides(
        options.params, options.initial, system.parameters, system.species, system.rules
    )
    if returned != dtype:
        overrides = {name: with_gradient_watched(x) for name, x in overrides.items()}
    system = system_for(model, overrides)
    if table:
        _check_targets(system, table)
        system = with_listed_states(system, table.infused, table.varying, overrides)
    problem, closed = problem_for(system, dtype)
    members = len(times) if options.own_times else count_lists(options.doses)
    values = resolve(system.declared, overrides, t0, members, defaults=system.defaults)
    for condition, fault in system.conditions:
        holds = compute(condition, values.by_name, t0)
        if not is_traced(holds) and not holds.all():
            whose = Message("in ", MemberNumber(holds.argmin().item()), ", ")
            raise ModelError(whose if holds.ndim and members is None else "", fault)
    doses = check(table, values.by_name, t0, name_members=members is None) if table else None
    return SolveCall(
        model, options, system, problem, closed, times, t0, values, overrides, listed, doses
    )


def _check_targets(system: System, table: DoseTable) -> None:
    shapes = dict(system.states.shapes)
    for form in table.forms:
        if shapes[form.species]:
            raise ModelError(f"a dose goes to {form.species!r}, which is an array")


def inputs_for(call: SolveCall, usual_rtol: float, may_switch: bool) -> tuple[Inputs, Rows, bool]:
    """The solver's numbers, which of them have a row for each member, and whether any is traced."""
    dtype, count = call.problem.dtype, call.times.shape[-1]
    output_bytes = call.members * call.problem.columns.size * dtype.itemsize
    require_memory(count * output_bytes, "ask for fewer members or times")
    doses = call.doses and in_order(call.doses, _FEWEST_DOSES)
    given = (call.params(), call.initial(), doses, call.t0, _accuracy(call, usual_rtol))
    outputs = call.times - call.t0[..., None]
    traced = tracing() or is_traced(given, outputs, call.closed)
    if not (call.options.own_times or is_traced(outputs) or traced and tracing()):
        room = padded_outputs(call.times, output_bytes)
        if traced:  # Under `vmap` the members cannot be counted.
            room = min(room, rounded_up(count))
        outputs = np.concatenate([outputs, outputs[-1:].repeat(room - count)])
    cast = functools.partial(_cast if traced else np.asarray, dtype=dtype)
    params, initial, doses, t0, accuracy, outputs = jax.tree.map(cast, (*given, outputs))
    inputs = Inputs(
        params=params,
        initial=initial,
        closed=call.closed,
        doses=doses,
        t0=t0,
        outputs=outputs,
        accuracy=accuracy,
        max_steps=np.asarray(call.options.max_steps, np.int32),
        may_switch=np.asarray(may_switch),
        least_atol=_least_atol(call) if dtype == np.float64 else None,
    )
    return *_with_rows(call, inputs), traced


def _cast(value: Array, dtype: np.dtype) -> Array:
    # A copy, since JAX 0.10 fails on a mapped NumPy array that reaches a custom derivative.
    return jnp.array(as_written(value), dtype) if is_traced(value) else np.asarray(value, dtype)


def _with_rows(call: SolveCall, inputs: Inputs) -> tuple[Inputs, Rows]:
    """Members have times of their own if they need them, or if nothing else would count them."""
    members, batched = call.values.size, call.values.batched
    if not (members or call.doses):
        return inputs, (False,) * len(jax.tree.leaves(inputs))
    rows = jax.tree.map(lambda _: False, inputs)._replace(
        params={name: name in batched for name in inputs.params},
        initial={name: name in batched for name in inputs.initial},
        doses=inputs.doses and inputs.doses.by_member(),
    )
    if members and (call.options.own_times or call.steady or not any(jax.tree.leaves(rows))):

        def spread(value: Array, *shape: int) -> jax.Array:
            xp = array_module(value)
            return xp.array(xp.broadcast_to(value, (members, *shape)))

        rows = rows._replace(t0=True, outputs=True, max_steps=True)
        inputs = inputs._replace(
            t0=spread(inputs.t0),
            outputs=spread(inputs.outputs, inputs.outputs.shape[-1]),
            max_steps=spread(inputs.max_steps),
        )
    return inputs, tuple(jax.tree.leaves(rows))


def _accuracy(call: SolveCall, usual_rtol: float) -> Accuracy:
    """The tolerances and the longest step, checked, and with no derivatives."""
    options, span = call.options, (call.times[..., -1] - call.t0).max()
    max_step = np.inf if options.max_step is None else options.max_step
    if options.max_step is None and _may_hide_an_input(call):
        # For an input from a function that has no signal, such as a Bessel function.
        period = call.doses.steady_periods()[0] if call.doses and call.steady else 0
        xp = array_module(span, period)
        max_step = xp.maximum(span, xp.max(period)) / 100 + 1e-30
    rtol = _positive(usual_rtol if options.rtol is None else options.rtol, "rtol")
    if isinstance(rtol, np.ndarray):
        _require_attainable(float(rtol), call.problem.dtype, call.t0, span)
    numbers = (rtol, _absolute(call.problem, options.atol), _positive(max_step, "max_step"))
    return Accuracy._make(jax.lax.stop_gradient(x) if is_traced(x) else x for x in numbers)


def _may_hide_an_input(call: SolveCall) -> bool:
    """Whether it reads the time other than in the conditions of formulas, which are followed."""
    if call.problem.varies_with_time or not call.problem.reads_time:
        return call.problem.varies_with_time
    return calls_functions(call.model)


def _positive(given: object, name: str) -> Array:
    value = as_numbers(given, name)
    if value.ndim or not (is_traced(value) or float(value) > 0):
        raise ModelError(Argument(name), f" must be one number above zero, not {given!r}")
    return value


def _require_attainable(rtol: float, dtype: np.dtype, t0: Array, span: Array) -> None:
    """Refuse a tolerance that the rounding of the states, or of the times, would exceed."""
    double = dtype == np.float64
    advice = "" if double else Message("; for double precision, ", Phrase.ENABLE_X64)
    if rtol < smallest_rtol(dtype):
        raise ModelError(
            "the tolerance ",
            Argument("rtol", rtol),
            f" cannot be met in {'double' if double else 'single'} precision, whose "
            f"smallest is {smallest_rtol(dtype):.1e}",
            advice,
        )
    if is_traced(span):
        return
    start = float(np.abs(t0).min())
    if 0 < 100 * rtol * span < np.finfo(dtype).eps * start:
        raise ModelError(
            f"times near {start:g} are too coarse in this precision for a span of {span:g} and ",
            Argument("rtol", rtol),
            "; count them from nearer the start",
            advice,
        )


def _absolute(problem: Problem, atol: object, what: str = "atol") -> Array:
    """One number, or one for each component of the state. NaN leaves it to the solver."""
    if atol is None:
        return np.asarray(np.nan)
    if isinstance(atol, Mapping) and what == "atol":
        states = problem.states
        require_known(atol, [name for name in states.names if " " not in name], "state", what)
        given = [_absolute(problem, atol.get(name), f"atol[{name!r}]") for name in states.names]
        sizes, xp = [math.prod(shape) for _, shape in states.shapes], array_module(given)
        return xp.repeat(xp.stack(given), np.array(sizes))
    value = as_numbers(atol, what)
    if value.ndim or not (is_traced(value) or value >= 0):
        raise ModelError(Argument(what), f" must be one number above zero, not {atol!r}")
    return value


def _least_atol(call: SolveCall) -> np.ndarray | None:
    """A floor for the default `atol` that is well below the model's least number, if it needs one.

    A traced value is judged by its default.
    """
    model, values = call.model, call.values
    history = model.history if isinstance(model, DDE) and not callable(model.history) else {}
    singles, arrays = [1.0], list[np.ndarray]()
    for name, given in (*history.items(), *values.by_name.items()):
        value = call.system.declared.get(name) if is_traced(given) else given
        if isinstance(value, float) or isinstance(value, np.ndarray) and not value.ndim:
            singles.append(float(value))
        elif isinstance(value, np.ndarray):  # The elements of one array share a scale.
            has_rows = value is values.by_name.get(name) and name in values.batched
            arrays.append(np.abs(value).max(tuple(range(has_rows, value.ndim)), initial=0).ravel())
    sizes = np.abs(np.concatenate([singles, *arrays]))
    least = 1e-12 * np.min(sizes, initial=1, where=sizes > 0)
    return np.asarray(max(least, 1e-300)) if least < LEAST_ATOL else None
