"""A network as the equations that its mean follows when counts are large.

Reaction j has the flux r_j, which under mass action is k x^n / n! for each reactant n X. If it
changes the state by v_j as it starts, and by w_j as it completes a time tau_j later, then

    x'(t) = sum_j [v_j r_j(t) + w_j r_j(t - tau_j)],

where r_j is zero before `t0`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsim.dde.events import ROUNDING, START, findable_condition
from jaxsim.dde.systems import System
from jaxsim.model import expression as ex
from jaxsim.model.dde import Layout
from jaxsim.model.definition import Channel, Definition, value_and_size
from jaxsim.model.errors import ModelError, Phrase
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Array, Named, before_start, guarded
from jaxsim.network.timed_events import for_equations
from jaxsim.results.names import pending_state

# One from `t0` on and zero before, when nothing was initiated. No model's name has a space.
_STARTED = "has started"


class _View:
    """Evaluates formulas at one time, `ago` before the solver's."""

    def __init__(
        self,
        definition: Definition,
        time: Array,
        state: Mapping[str, Any],
        past: Callable[..., Any],
        params: Any,
        ago: Any = None,
    ) -> None:
        self.definition, self.time, self.state, self.past = definition, time, state, past
        self.params, self.ago = params, ago
        self.values = {**params, **state, ROUNDING: 8 * np.finfo(time.dtype).eps}
        self.earlier: dict[Expression, _View] = {}

    def __call__(self, formula: Expression) -> Any:
        return evaluate(formula, self.values, self.time, jnp, self.time.dtype, self._special, False)

    def before(self, lag: Expression) -> "_View":
        if lag not in self.earlier:
            size = self(lag)
            ago = size if self.ago is None else self.ago + size
            self.earlier[lag] = _View(
                self.definition, self.time - size, self.past(ago), self.past, self.params, ago
            )
        return self.earlier[lag]

    def _special(self, node: Expression) -> Any:
        if node.operator == "delay":
            return self.before(node.operands[1])(node.operands[0])
        counts, params = (
            {name: self.values[name] for name in names}
            for names in (self.definition.species, self.definition.parameters)
        )
        arguments = (self.time, Named("species", counts), Named("parameter", params))
        found = guarded("a propensity", node.value, *arguments)
        if jnp.shape(found):
            raise ModelError(f"a propensity returns the shape {jnp.shape(found)}, not one number")
        return found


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
    definition = for_equations(definition)
    conditions = [findable_condition(trigger, definition) for trigger in definition.triggers]
    timing = {START: ex.TIME} if any(START in each.names for each in conditions) else {}
    own = (*definition.species, *definition.variables)
    extra = [pending_state(index) for index in range(len(definition.delayed))]
    # A model in which nothing changes still needs a state to step.
    extra += [_STARTED] * bool(extra or not own)

    moving = before_start(definition.start, overridden)

    def history(time: Array, params: Mapping[str, Any]) -> dict[str, Any]:
        before = _View(definition, time, {}, lambda lag: {}, params)
        starts = {name: before(moving[name]) if name in moving else params[name] for name in own}
        return starts | dict.fromkeys(extra, 0.0)

    def dynamics(*arguments: Any) -> tuple[dict[str, Any], list[Any]]:
        now = _View(definition, *arguments)
        rates: dict[str, Any] = dict.fromkeys((*own, *extra), 0.0)
        rates |= {name: now(formula) for name, formula in definition.rate_rules.items()}
        waiting = iter(extra)
        for channel in definition.channels:
            flux = now(_flux(channel))
            for species, gain in channel.change.items():
                rates[species] += gain * flux
            if channel.delay is not None:
                then = now.before(channel.delay)
                done = jnp.where(then.state[_STARTED] != 0, then(_flux(channel)), 0)
                rates[next(waiting)] = flux - done
                for species, gain in channel.completion.items():
                    rates[species] += gain * done
        return rates, [now(condition) != 0 for condition in conditions]

    def observe(*arguments: Any) -> dict[str, Any]:
        now = _View(definition, *arguments)
        return {name: now(formula) for name, formula in definition.rules.items()}

    def events(*arguments: Any) -> tuple[Any, ...]:
        now, triggers = _View(definition, *arguments), definition.triggers
        parts = [[value_and_size(formula) for _, formula in each.assignments] for each in triggers]
        priorities = [now(each.priority or ex.number(-math.inf)) for each in triggers]
        return priorities, *([[now(pair[i]) for pair in own] for own in parts] for i in (0, 1))

    started = {name: 1.0 for name in extra if name == _STARTED}
    return System(
        name=definition.name,
        states=Layout(tuple((name, ()) for name in (*own, *extra))),
        parameters=definition.parameters,
        species=definition.species,
        declared={**definition.start, **started, **timing},
        starts=frozenset(started),
        history=history,
        dynamics=dynamics,
        observe=observe,
        events=events,
        triggers=definition.triggers,
        rules=tuple(definition.rules),
        unscaled=(
            *started,
            *(name for name in definition.variables if name not in definition.rate_rules),
        ),
        hidden_from_functions=frozenset([*started, *definition.rules]),
    )
