"""Models as saved files record them. Keys are spelled out, so that no renaming changes a file."""

from collections.abc import Mapping
from typing import Any

from jaxsim.model.dde import DDE
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.history import History


def describe(model: Definition | DDE) -> dict[str, Any]:
    """The model as declared. A Python function is recorded by its name."""
    return _describe_equations(model) if isinstance(model, DDE) else _describe_network(model)


def _describe_equations(model: DDE) -> dict[str, Any]:
    def named(function: Any) -> str:
        return getattr(function, "__name__", type(function).__name__)

    history: Any = model.history
    if isinstance(history, History):
        history = {"sampled_times": history._times, "sampled_values": history._values}
    return {
        "name": model.name,
        "rhs": named(model.rhs),
        "history": dict(history) if isinstance(history, Mapping) else named(history),
        "initial": dict(model.initial),
        "parameters": dict(model.params),
        "observe": None if model.observe is None else named(model.observe),
    }


def _describe_network(definition: Definition) -> dict[str, Any]:
    return {
        "name": definition.name,
        "species": {name: definition.start[name] for name in definition.species},
        "parameters": {name: definition.start[name] for name in definition.parameters},
        "rules": {name: definition.start[name] for name in definition.rules},
        **({"rate_rules": dict(definition.rate_rules)} if definition.rate_rules else {}),
        "reactions": [_describe_reaction(channel) for channel in definition.channels],
        "events": [
            {
                "name": trigger.label,
                "trigger": trigger.condition,
                "assign": dict(trigger.assignments),
                "fires_at_start": trigger.fires_at_start,
                "persistent": trigger.persistent,
                "values_from_trigger": trigger.values_from_trigger,
            }
            for trigger in definition.triggers
        ],
        "compartments": dict(definition.compartments),
        "discrete_mass_action": definition.discrete_mass_action,
    }


def _describe_reaction(channel: Channel) -> dict[str, Any]:
    description: dict[str, Any] = {
        "name": channel.label,
        "reactants": dict(channel.reactants),
        "change": dict(channel.change),
        "rate" if channel.mass_action else "propensity": channel.law,
    }
    if channel.delay is not None:
        description |= {"delay": channel.delay, "completion": dict(channel.completion)}
    if channel.cancels is not None:
        description["cancels"] = channel.cancels
    return description
