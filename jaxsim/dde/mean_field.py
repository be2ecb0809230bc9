"""A network as the equations that its mean follows when counts are large.

Reaction j has the flux r_j, which under mass action is k x^n / n! for each reactant n X. If it
changes the state by v_j as it starts, and by w_j as it completes a time tau_j later, then

    x'(t) = sum_j [v_j r_j(t) + w_j r_j(t - tau_j)],

where r_j is zero before `t0`.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxsim.dde.fluxes import Term, rates_of
from jaxsim.dde.formulas import EventFormulas, FormulaView
from jaxsim.dde.systems import State, System
from jaxsim.model import expression as ex
from jaxsim.model.dde import Layout
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.errors import ModelError, Phrase
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array, before_start
from jaxsim.network.timed_events import for_equations
from jaxsim.results.names import pending_state

# One from `t0` on and zero before, when nothing was initiated. No model's name has a space.
_STARTED = "has started"
_MOST_APART = 20  # More fluxes than this are computed together.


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
                Phrase("simulate"),
                ", or write a DDE with the chance of surviving the delay as a factor",
            )


def system_of_network(definition: Definition, overridden: frozenset[str]) -> System:
    _refuse_what_has_no_mean_field(definition)
    declared, definition = definition.start, for_equations(definition)
    formulas = EventFormulas(definition)
    own = (*definition.species, *definition.variables)
    extra = [pending_state(index) for index in range(len(definition.delayed))]
    # A model in which nothing changes still needs a state to step.
    extra += [_STARTED] * bool(extra or not own)

    moving = before_start(definition.start, overridden)

    def history(time: Array, params: Mapping[str, Any]) -> dict[str, Any]:
        before = FormulaView(definition, time, {}, lambda lag: {}, params)
        starts = {name: before(moving[name]) if name in moving else params[name] for name in own}
        return starts | dict.fromkeys(extra, 0.0)

    def dynamics(time: jax.Array, state: State, *others: Any) -> tuple[Any, list[Any]]:
        now = FormulaView(definition, time, state, *others)
        terms: list[Term] = [(law, {name: 1}) for name, law in definition.rate_rules.items()]
        waiting = iter(extra)
        for channel in definition.channels:
            if channel.delay is None:
                terms.append((_flux(channel), channel.change))
                continue
            then, pending = now.before(channel.delay), next(waiting)
            done = jnp.where(then.state[_STARTED] != 0, then(_flux(channel)), 0)
            terms.append((_flux(channel), {**channel.change, pending: 1}))
            terms.append((done, {**channel.completion, pending: -1}))
        if len(terms) > _MOST_APART:
            return rates_of(terms, (*own, *extra), state.flat, time, now), formulas.truths(now)
        rates: dict[str, Any] = dict.fromkeys((*own, *extra), 0.0)
        for flux, gains in terms:
            flux = now(flux) if isinstance(flux, Expression) else flux
            for name, gain in gains.items():
                rates[name] += gain * flux
        return rates, formulas.truths(now)

    def observe(*arguments: Any) -> dict[str, Any]:
        now = FormulaView(definition, *arguments)
        return {name: now(formula) for name, formula in definition.rules.items()}

    started = {name: 1.0 for name in extra if name == _STARTED}
    return System(
        name=definition.name,
        states=Layout(tuple((name, ()) for name in (*own, *extra))),
        parameters=definition.parameters,
        species=definition.species,
        declared={**definition.start, **started, **formulas.declared},
        starts=frozenset(started),
        history=history,
        dynamics=dynamics,
        observe=observe,
        events=formulas.assignments,
        internal=frozenset((*own, *extra)).difference(declared),
        triggers=definition.triggers,
        rules=tuple(definition.rules),
        unscaled=(
            *started,
            *(name for name in definition.variables if name not in definition.rate_rules),
        ),
        hidden_from_functions=frozenset([*started, *definition.rules]),
    )
