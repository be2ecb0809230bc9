"""The split coupling: two copies of a network that fire together as often as they can.

A reaction with the propensities a and b in the two copies becomes three, which fire

    in both at min(a, b),    in the first at max(a - b, 0),    in the second at max(b - a, 0)

(Anderson 2012, SIAM J. Numer. Anal. 50, 2237). Each copy is an exact path of its own model, and
the variance of their difference is in proportion to the difference of their parameters.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike

from jaxsim.inference.quantity import Quantity, with_definition
from jaxsim.model import expression as ex
from jaxsim.model.caching import cached_per_model
from jaxsim.model.definition import Burst, Channel, Definition, ParsedEvent
from jaxsim.model.doses import Dose, as_list, count_lists, every_dose
from jaxsim.model.expression import ZERO, Expression, apply
from jaxsim.model.values import Array, Named, PyTree, shape_of
from jaxsim.network.planning import Planner
from jaxsim.network.propensities import law_factors

COPIES = ("first", "second")
_AT_ONCE = "rate of a token"
_TOKENS_IN_A_RUN = 1e14  # A token's mean life is this share of the run, which the clock just holds.


def _in(copy: str, name: str) -> str:
    return f"{name} ({copy} copy)"


def _renamed(formula: Expression, copy: str, definition: Definition) -> Expression:
    def rule(node: Expression) -> Expression | None:
        if node.operator == "function":
            return Expression("function", value=_function_in(copy, node.value, definition))
        return ex.name(_in(copy, node.value)) if node.operator == "name" else None

    return ex.rewrite(formula, rule)


def _function_in(
    copy: str, function: Callable[..., ArrayLike], definition: Definition
) -> Callable[..., ArrayLike]:
    species, parameters = definition.species, definition.parameters

    def law(time: Array, counts: Mapping[str, Array], params: Mapping[str, Array]) -> ArrayLike:
        return function(
            time,
            Named("species", {name: counts[_in(copy, name)] for name in species}),
            Named("parameter", {name: params[_in(copy, name)] for name in parameters}),
        )

    return law


def _reaction(
    channel: Channel, copies: Sequence[str], law: Expression, definition: Definition
) -> Channel:
    """A reaction that has its effects in these copies, with the first one's delay and burst."""

    def spread(change: Mapping[str, float]) -> dict[str, float]:
        return {_in(copy, name): gain for copy in copies for name, gain in change.items()}

    own, burst = copies[0], channel.burst
    return Channel(
        _in(" and ".join(copies), channel.label),
        {},
        spread(channel.change),
        law,
        False,
        channel.delay and _renamed(channel.delay, own, definition),
        spread(channel.completion),
        channel.cancels and _in(own, channel.cancels),
        burst and Burst(_renamed(burst.size, own, definition), *map(spread, burst[1:])),
    )


def _split(index: int, definition: Definition, apart: bool) -> Iterator[Channel]:
    """The three reactions of one. If it is `apart`, they make a token for each copy instead.

    A token starts the copy's own reaction at once, which can then have its own delay and burst.
    """
    channel = definition.channels[index]
    above, below, falling = law_factors(
        channel, definition.discrete_mass_action, Planner(definition).is_fixed
    )
    law = ex.multiply(*above, *falling) / ex.multiply(*below)
    a, b = (_renamed(law, copy, definition) for copy in COPIES)
    laws = apply("min", a, b), apply("max", a - b, ZERO), apply("max", b - a, ZERO)
    for copies, law in zip((COPIES, COPIES[:1], COPIES[1:]), laws, strict=True):
        if apart:
            tokens = {_in(copy, f"token {index}"): 1 for copy in copies}
            label = f"start of {_in(' and '.join(copies), channel.label)}"
            yield Channel(label, {}, tokens, law, False, None, {}, None)
        else:
            yield _reaction(channel, copies, law, definition)
    for copy in COPIES if apart else ():
        token = _in(copy, f"token {index}")
        own = _reaction(channel, [copy], ex.name(_AT_ONCE) * ex.name(token), definition)
        yield dataclasses.replace(own, change={**own.change, token: -1})


def _event(event: ParsedEvent, copy: str, definition: Definition) -> ParsedEvent:
    return dataclasses.replace(
        event,
        label=_in(copy, event.label),
        condition=_renamed(event.condition, copy, definition),
        assignments=tuple(
            (_in(copy, name), _renamed(value, copy, definition))
            for name, value in event.assignments
        ),
        priority=event.priority and _renamed(event.priority, copy, definition),
        delay=event.delay and _renamed(event.delay, copy, definition),
    )


@cached_per_model
def _doubled(definition: Definition, apart: tuple[int, ...]) -> Definition:
    """Both copies as one network. A run has to give it every value."""

    def both(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(_in(copy, name) for copy in COPIES for name in names)

    species = both([*definition.species, *(f"token {index}" for index in apart)])
    start = dict.fromkeys([*species, _AT_ONCE], np.zeros(()))
    for name in definition.parameters:
        start |= dict.fromkeys(both([name]), np.zeros(shape_of(definition.start[name])))
    splits = (_split(i, definition, i in apart) for i in range(len(definition.channels)))
    return Definition(
        name=definition.name,
        species=species,
        parameters=(*both(definition.parameters), _AT_ONCE),
        variables=both(definition.variables),
        start=start,
        rules={},
        rate_rules={},
        channels=tuple(channel for split in splits for channel in split),
        triggers=tuple(_event(x, copy, definition) for copy in COPIES for x in definition.triggers),
        compartments={},
        discrete_mass_action=False,
        in_concentrations=definition.in_concentrations,
    )


def coupled_paths(first: Quantity, second: Quantity, moved: frozenset[str]) -> list[Array]:
    """The paths of a quantity in two runs, whose values may differ for the names in `moved`.

    A stop would end both copies, and the run-in of a steady dose is found from one. Such runs have
    only their key in common, which is as right and has more variance.
    """
    definition, options, sides = first.definition, first.options, (first, second)
    stops = any(event.stop for event in definition.triggers)
    if stops or any(dose.steady for dose in every_dose(options.doses)):
        return [side.along(side.run()) for side in sides]
    differing = moved.union(definition.species, definition.variables)
    cancelled = {channel.cancels for channel in definition.channels}
    apart = tuple(
        index
        for index, channel in enumerate(definition.channels)
        if channel.cancels
        or channel.label in cancelled
        or any(formula.names & differing for formula in channel.at_initiation)
    )

    def in_both(doses: object) -> list[Dose]:
        found = []
        for copy in COPIES:
            for dose in as_list(doses):
                formulas = first.dose_formulas(dose).items()
                fields: PyTree = {field: _renamed(x, copy, definition) for field, x in formulas}
                found.append(dataclasses.replace(dose, species=_in(copy, dose.species), **fields))
        return found

    requests = [side.request() for side in sides]
    values = {
        _in(copy, name): request.values.by_name[name]
        for copy, request in zip(COPIES, requests, strict=True)
        for name in (*definition.species, *definition.parameters)
    }
    span = requests[0].times[-1] - requests[0].t0
    values[_AT_ONCE] = _TOKENS_IN_A_RUN / (span + (span == 0))
    lists = options.doses if count_lists(options.doses) else None
    options = dataclasses.replace(
        options,
        replicates=requests[0].replicates,
        params=None,
        initial=None,
        doses=[*map(in_both, lists)] if lists else in_both(options.doses),
    )
    formulas = [_renamed(first.of, copy, definition) for copy in COPIES]
    model = with_definition(first.model, _doubled(definition, apart))
    pair = Quantity(model, first.times, apply("add", *formulas), options).with_values(values)
    run = pair.run()
    return [dataclasses.replace(pair, of=formula).along(run) for formula in formulas]
