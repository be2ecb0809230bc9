"""Validation of the arguments of `simulate` for a network."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.ensemble.draws import starting_draws
from jaxsim.ensemble.keys import typed_key
from jaxsim.ensemble.options import MAX_EVENTS, RunOptions
from jaxsim.model.arguments import DTYPES, one_of, output_times, positive_count, read_replicates
from jaxsim.model.definition import Definition, find_channel
from jaxsim.model.doses import count_lists
from jaxsim.model.draws import is_random, requirements
from jaxsim.model.errors import Argument, Message, ModelError, Phrase, ReplicateNumber
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network
from jaxsim.model.values import Array, Values, as_numbers, is_traced, read_overrides, resolve
from jaxsim.network.continuing import Earlier, read_earlier
from jaxsim.network.doses import Boluses, read_boluses
from jaxsim.network.table import choose_algorithm
from jaxsim.network.timed_events import for_reactions
from jaxsim.results.state import first_number

LARGEST_CAPACITY = 2**25


@dataclass(frozen=True)
class Request:
    """The arguments of a stochastic run, checked.

    Attributes:
        declared: The model as the user wrote it.
        definition: The same with its doses and delayed events built in, as they are in `values`.
        t0: What the clock counts from. For a run that continues, it is that of the first.
        began: With steady doses, when each replicate starts. Its clock is negative until `t0`.
        replay_arguments: The spelling of each argument that a replay needs, for error messages.
    """

    declared: Definition
    definition: Definition
    times: Array
    t0: Array
    key: jax.Array
    values: Values
    first: int  # the first replicate's number
    pending: Mapping[str, Array]
    doses: Boluses | None
    dtype: str
    algorithm: str
    max_events: int
    capacity: int | None
    replay_arguments: Mapping[str, str]
    earlier: Earlier | None = None
    save_state: bool = False
    tolerance: float | None = None  # of a run that leaps
    began: Array | None = None

    @property
    def replicates(self) -> range:
        return range(self.first, self.first + (self.values.size or 1))

    @property
    def traced(self) -> bool:
        return is_traced(self.times, self.t0, self.key, self.values.by_name, self.pending)

    @property
    def start_time(self) -> Array:
        """When the first replicate to start does so."""
        if self.began is not None:
            return self.began.min()
        return self.earlier.time if self.earlier else self.t0


def check_network(model: Network, stacklevel: int = 3) -> None:
    """Refuse a model that has no stochastic form, and warn if its amounts are not molecules."""
    require_network(model)
    definition = model._definition
    refuse_deterministic(definition)
    if definition.in_concentrations:
        warnings.warn(
            Message(
                f"the units of {definition.name!r} are concentrations, and each unit of amount is "
                "read as one molecule; give the molecules in a unit by ",
                Phrase.WITH_SIZE,
                ", or load it with ",
                Argument("to_molecules", True),
            ),
            stacklevel=stacklevel,
        )


def read_request(
    model: Network,
    times: ArrayLike,
    options: RunOptions,
    run_in: Callable[[Request], Array] | None = None,
) -> Request:
    """Check the numbers of a run, for a model that has passed `check_network`.

    If any dose is steady, `run_in` gives the earlier time at which each replicate starts.
    """
    definition, doses, capacity = model._definition, options.doses, options.capacity
    overrides = read_overrides(
        options.params, options.initial, definition.parameters, definition.species, definition.rules
    )
    first, size = read_replicates(options.replicates)
    if (lists := count_lists(doses)) and size not in (None, lists):
        raise ModelError(f"doses has {lists} lists, but there are {size} replicates")
    size = lists or size
    completions, size = _read_pending(definition, options.pending, size)
    if capacity is not None:
        capacity = positive_count(capacity, "capacity", LARGEST_CAPACITY)
    dtype = DTYPES[one_of(options.precision, "precision", DTYPES)]
    timed, earlier = for_reactions(definition), None
    if options.state is None:
        times, t0 = output_times(times, options.t0)
    else:
        if options.initial or options.pending:
            name = "initial" if options.initial else "pending"
            raise ModelError(
                Argument("state="), " says how the run starts; leave out ", Argument(name)
            )
        size, leaps = _size(timed, overrides, size), options.algorithm == "leap"
        earlier = read_earlier(
            options.state,
            definition,
            options.params,
            doses,
            size,
            options.t0,
            leaps,
        )
        times, t0, size = output_times(times, earlier.time)[0], earlier.t0, earlier.size
        if not isinstance(options.replicates, range):
            # Or the parts of one ensemble would all go on with the same random numbers.
            first = first_number(options.state)
        overrides, dtype = earlier.values | overrides, max(dtype, earlier.dtype)
    key, draw_for = typed_key(options.key), None
    if any(is_random(value) and name not in overrides for name, value in timed.start.items()):
        size = _size(timed, overrides, size) or 1
        draw_for = functools.partial(starting_draws, key, range(first, first + size))
    values = resolve(timed.start, overrides, t0, size, draw_for)
    _check_draws(definition, values)
    boluses = read_boluses(doses, definition, values, t0)
    has_rows = lists or values.batched or any(each.ndim > 1 for each in completions.values())
    request = Request(
        declared=definition,
        definition=boluses.with_events(timed) if boluses else timed,
        times=times,
        t0=t0,
        key=key,
        values=boluses.added_to(values) if boluses else values,
        first=first,
        pending=completions,
        doses=boluses,
        dtype=dtype,
        algorithm=choose_algorithm(definition, options.algorithm),
        max_events=positive_count(options.max_events, "max_events", MAX_EVENTS),
        capacity=capacity,
        replay_arguments=_spelled(options, with_range=bool(first and has_rows)),
        earlier=earlier,
        save_state=bool(options.save_state),
        tolerance=options.tolerance,
    )
    if earlier or not (boluses and boluses.table.steady):
        return request
    if run_in is None or completions:
        raise ModelError("a steady dose needs a run-in, which pending= and a Stepper cannot have")
    began = run_in(request)
    boluses = dataclasses.replace(boluses, began=began)
    return dataclasses.replace(request, began=began, doses=boluses, values=boluses.added_to(values))


def _spelled(options: RunOptions, with_range: bool) -> dict[str, str]:
    """The options that `trace` needs, as they are written. Long ones stand as their own names."""
    spelled = {"replicates": repr(options.replicates)} if with_range else {}
    for name in ("params", "initial", "pending", "doses"):
        if getattr(options, name):
            spelled[name] = name
    if options.state is not None:
        spelled["state"] = "state"
    elif not is_traced(options.t0) and (t0 := float(as_numbers(options.t0, "t0"))):
        spelled["t0"] = repr(t0)
    for name in ("precision", "algorithm", "max_events", "capacity"):
        if (value := getattr(options, name)) != getattr(RunOptions, name):
            spelled[name] = f'"{value}"' if isinstance(value, str) else str(value)
    return spelled


def _size(definition: Definition, overrides: Mapping[str, Array], size: int | None) -> int | None:
    """The number of replicates, if it was given or the overrides settle it."""
    return resolve({name: definition.start[name] for name in overrides}, overrides, 0, size).size


def _check_draws(definition: Definition, values: Values) -> None:
    for name, formula in definition.start.items():
        value = values.by_name[name]
        if not isinstance(formula, Expression) or name in values.overridden or is_traced(value):
            continue
        if is_random(formula) and np.isnan(value).any():
            row = np.flatnonzero(np.isnan(value))[0]
            raise ModelError(
                f"the value of {name!r}, {formula!r}, is NaN in ",
                ReplicateNumber(row),
                ".",
                requirements(formula),
            )


def require_network(model: object) -> None:
    """Refuse anything else, such as the name of a file that has yet to be loaded."""
    if not isinstance(model, Network):
        hint = "; read it with jaxsim.load first" if isinstance(model, str | os.PathLike) else ""
        raise ModelError(f"a model is needed, not {type(model).__name__}{hint}")


def refuse_deterministic(definition: Definition) -> None:
    """Refuse rate rules and `delay()`, which have a meaning only in equations."""
    if definition.rate_rules:
        name = next(iter(definition.rate_rules))
        raise ModelError(
            f"the rate rule for {name!r} has no stochastic form: it changes a value "
            "continuously, and a stochastic run changes only at reactions and events. "
            "Use ",
            Phrase.SOLVE,
            ", or write the change as reactions",
        )
    formulas = [(f"the formula for {name!r}", value) for name, value in definition.start.items()]
    formulas += [
        (f"reaction {each.label!r}", formula)
        for each in definition.channels
        for formula in (each.law, *each.at_initiation)
    ]
    for trigger in definition.triggers:
        formulas += [(f"event {trigger.label!r}", formula) for formula in trigger.formulas]
    for where, formula in formulas:
        if isinstance(formula, Expression) and "delay" in formula.operators:
            raise ModelError(
                f"delay() in {where} has no stochastic form: it reads a past value, but does "
                "not say which molecules are on their way. Use ",
                Phrase.SOLVE,
                ", or delay a reaction's products with ",
                Phrase.WITH_DELAY,
            )


def _read_pending(
    definition: Definition, pending: Mapping[str, ArrayLike] | None, size: int | None
) -> tuple[dict[str, Array], int | None]:
    """The completion times by reaction, and the number of replicates if they settle it."""
    if not isinstance(pending, Mapping | None):
        raise ModelError("pending must map the names of delayed reactions to completion times")
    found = {}
    for name, given in (pending or {}).items():
        if definition.delayed[find_channel(definition.delayed, name, "delayed reaction")].burst:
            raise ModelError(
                f"pending[{name!r}] does not say how large its bursts are; run the model up to "
                "the start with save_state=True, and go on from there"
            )
        times = as_numbers(given, f"pending[{name!r}]")
        found[name] = times = times if times.ndim else times[None]
        if times.ndim > 2 or times.ndim == 2 and (size not in (None, len(times)) or not len(times)):
            raise ModelError(
                f"pending[{name!r}] has shape {times.shape}; expected a list of times, "
                "or one row of times per replicate"
            )
        size = len(times) if times.ndim == 2 else size
    return found, size
