"""A network as the equations that its mean follows when counts are large.

Reaction j has the flux r_j, which under mass action is k x^n / n! for each reactant n X. If it
changes the state by v_j as it starts, and by w_j as it completes a time tau_j later, then

    x'(t) = sum_j [v_j r_j(t) + w_j r_j(t - tau_j)],

where r_j is zero before `t0`. A burst counts at its mean size, and for a random delay see
`convolution`.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsim.dde.equations.convolution import RandomDelay, convolve, read_random_delay
from jaxsim.dde.equations.fluxes import (
    Term,
    Terms,
    can_be_grouped,
    earlier_fluxes,
    fluxes_of,
    rates_of,
)
from jaxsim.dde.equations.formulas import EventFormulas, FormulaView, with_mean_counts
from jaxsim.dde.equations.sparsity import take
from jaxsim.dde.equations.systems import Arguments, Arrays, Numbers, Rates, System
from jaxsim.model import expression as ex
from jaxsim.model.dde import Layout
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.draws import mean_of
from jaxsim.model.errors import ModelError, Phrase
from jaxsim.model.evaluation import whole_exponent
from jaxsim.model.expression import Expression
from jaxsim.model.values import before_start
from jaxsim.network.timed_events import for_equations
from jaxsim.results.names import pending_state

# One from `t0` on and zero before, when nothing was initiated. No model's name has a space.
_STARTED = "has started"
_MOST_APART = 20  # More fluxes than this are computed together.
_MOST_DELAYS_APART = 6  # More fixed delays than this read the past together.


def _flux(channel: Channel) -> Expression:
    if not channel.mass_action:
        return channel.law
    flux = channel.law
    for species, order in channel.reactants.items():
        power = (
            ex.name(species)
            if order == 1
            else ex.apply("power", ex.name(species), ex.number(order))
        )
        flux = flux * power / ex.number(math.gamma(order + 1))
    return flux


def _refuse_what_has_no_mean_field(definition: Definition) -> None:
    for channel in definition.channels:
        if channel.cancels is not None:
            raise ModelError(
                f"reaction {channel.label!r} has cancels=, which has no mean-field form here; use ",
                Phrase.SIMULATE,
                ", or write a DDE with the chance of surviving the delay as a factor",
            )


class _Flow(NamedTuple):
    """A flux, with what it changes at once and what after its delay."""

    flux: Expression
    change: Mapping[str, float]
    delay: Expression | RandomDelay | None
    completion: Mapping[str, float]


def _flows(definition: Definition) -> tuple[list[_Flow], list[tuple[Expression, str]]]:
    """With the conditions that the random delays must meet."""
    flows, conditions, waiting = [], [], 0
    for channel in definition.channels:
        delay: Expression | RandomDelay | None = channel.delay
        pending = {} if delay is None else {pending_state(waiting): 1}
        waiting += len(pending)
        if channel.delay is not None and definition.varies(channel.delay):
            delay, fault = read_random_delay(channel, definition)
            conditions.append((delay.valid, fault))
        completion = {**channel.completion, **dict.fromkeys(pending, -1)}
        flows.append(_Flow(_flux(channel), {**channel.change, **pending}, delay, completion))
        if channel.burst is not None:
            size, change, repeated = channel.burst
            if (mean := mean_of(size)) is None:
                raise ModelError(
                    f"the burst of reaction {channel.label!r}, {size!r}, is not linear in its "
                    "draws, so its mean is not known; use ",
                    Phrase.SIMULATE,
                )
            flows.append(_Flow(_flux(channel) * (mean - ex.ONE), change, delay, repeated))
    if conditions:
        flows = [each._replace(flux=_with_real_roots(each.flux, definition)) for each in flows]
    return flows, conditions


def terms_of(definition: Definition) -> list[Term]:
    """Each flux of the mean field, with what it has changed once any delay is over."""
    flows = _flows(definition)[0]
    return [(x.flux, gains) for x in flows for gains in (x.change, x.completion) if gains]


def _with_real_roots(flux: Expression, definition: Definition) -> Expression:
    """A convolution's error can leave an amount just below zero, where it has no root."""

    def rule(node: Expression) -> Expression | None:
        if node.operator not in ("power", "sqrt") or whole_exponent(node) is not None:
            return None
        amounts = node.names.intersection(definition.species)
        return ex.substitute(node, {x: ex.apply("max", ex.name(x), ex.ZERO) for x in amounts})

    return ex.rewrite(flux, rule)


def _read_together(flows: Sequence[_Flow]) -> dict[int, Expression]:
    """The fixed delays, by their flows' numbers, if there are too many to read one by one."""
    delays = {
        index: flow.delay
        for index, flow in enumerate(flows)
        if isinstance(flow.delay, Expression) and can_be_grouped(flow.flux)
    }
    return delays if len(delays) > _MOST_DELAYS_APART else {}


def _completions(
    flows: Sequence[_Flow], names: Sequence[str], given: Arguments, now: FormulaView
) -> Iterator[Terms]:
    """The fluxes one delay ago, from a single reading of the past with an array of lags."""
    if not flows:
        return
    rows: dict[Any, int] = {}
    own_rows = [rows.setdefault(flow.delay, len(rows)) for flow in flows]
    lags = jnp.stack([now(delay) for delay in rows])
    then, terms = given.past(lags), [(flow.flux, flow.completion) for flow in flows]
    # A covariate that changes is read from the past too.
    read = frozenset().union(*(flow.flux.names for flow in flows))
    others = sorted(read.intersection(then).difference(names))
    table = jnp.column_stack([then.flat[:, : len(names)], *(then[name] for name in others)])
    found = earlier_fluxes(terms, own_rows, (*names, *others), table, given.time - lags, now)
    for (fluxes, gains), own in found:
        yield jnp.where(take(then[_STARTED], own) != 0, fluxes, 0), gains


def system_of_network(definition: Definition, overridden: frozenset[str]) -> System:
    """A network's mean field. The start formulas of `overridden` names are no history."""
    _refuse_what_has_no_mean_field(definition)
    declared, definition = definition.start, for_equations(with_mean_counts(definition))
    flows, conditions = _flows(definition)
    filters = {
        f"filter {index}": flow.delay.shape
        for index, flow in enumerate(flows)
        if isinstance(flow.delay, RandomDelay)
    }
    formulas = EventFormulas(definition)
    own = (*definition.species, *definition.variables)
    extra = [pending_state(index) for index in range(len(definition.delayed))]
    # A model in which nothing changes still needs a state to step.
    if extra or not own:
        extra.append(_STARTED)
    moving = before_start(definition.start, overridden)
    together = _read_together(flows)

    def history(time: jax.Array, params: Arrays) -> Numbers:
        before = FormulaView(definition, time, {}, lambda lag: {}, params)
        starts = {name: before(moving[name]) if name in moving else params[name] for name in own}
        return starts | dict.fromkeys((*extra, *filters), 0.0)

    def dynamics(given: Arguments) -> Rates:
        now, time, state = FormulaView(definition, *given), given.time, given.state
        terms: list[Term] = [(law, {name: 1}) for name, law in definition.rate_rules.items()]
        slopes = {}

        def initiated(flux: Expression, lag: Expression | jax.Array | None) -> jax.Array:
            if lag is None:
                return now(flux)
            then = now.before(lag) if isinstance(lag, Expression) else now.back(lag)
            return jnp.where(then.state[_STARTED] != 0, then(flux), 0)

        for index, (flux, change, delay, completion) in enumerate(flows):
            terms.append((flux, change))
            if isinstance(delay, RandomDelay):
                name, source = f"filter {index}", functools.partial(initiated, flux)
                done, slopes[name] = convolve(delay, now, source, state[name])
                terms.append((done, completion))
            elif delay is not None and index not in together:
                terms.append((initiated(flux, delay), completion))
        if together or len(terms) > _MOST_APART:
            names = (*own, *extra)
            groups = list(fluxes_of(terms, names, state.flat, time, now))
            groups += _completions([flows[i] for i in together], names, given, now)
            flat = rates_of(groups, names)
            return jnp.concatenate([flat, *map(jnp.ravel, slopes.values())]), formulas.truths(now)
        rates: dict[str, ArrayLike] = dict.fromkeys((*own, *extra), 0.0)
        for term, gains in terms:
            value = now(term) if isinstance(term, Expression) else term
            for name, gain in gains.items():
                rates[name] += gain * value
        return rates | slopes, formulas.truths(now)

    def observe(given: Arguments) -> Numbers:
        now = FormulaView(definition, *given)
        return {name: now(formula) for name, formula in definition.rules.items()}

    started = {name: np.asarray(1.0) for name in extra if name == _STARTED}
    return System(
        name=definition.name,
        states=Layout((*((name, ()) for name in (*own, *extra)), *filters.items())),
        parameters=definition.parameters,
        species=definition.species,
        declared={**definition.start, **started, **formulas.declared},
        starts=frozenset(started),
        history=history,
        dynamics=dynamics,
        observe=observe,
        events=formulas.assignments,
        internal=frozenset((*own, *extra, *filters)).difference(declared),
        triggers=definition.triggers,
        rules=tuple(definition.rules),
        conditions=tuple(conditions),
        unscaled=(
            *started,
            *(name for name in definition.variables if name not in definition.rate_rules),
        ),
        hidden_from_functions=frozenset([*started, *definition.rules]),
    )
