"""What reactions and steps are called in traces."""

import collections

from jaxsim.model.definition import Definition
from jaxsim.ssa.state import EVENTS


def reaction_names(definition: Definition) -> list[str]:
    """Unnamed reactions with one equation are told apart by their position."""
    labels = [channel.label for channel in definition.channels]
    uses = collections.Counter(labels)
    return [
        label if uses[label] == 1 else f"{label} #{index}" for index, label in enumerate(labels)
    ]


def event_label(definition: Definition, number: int) -> str:
    events = definition.triggers
    return events[number].label if number < len(events) else f"dose {number - len(events)}"


def kind_of(definition: Definition, action: int) -> str:
    if action < 0:
        return "event" if action == EVENTS else "none"
    if action >= len(definition.channels):
        return "completion"
    return "reaction" if definition.channels[action].delay is None else "initiation"
