"""What reactions and steps are called in traces."""

from jaxsim.model.definition import Definition
from jaxsim.ssa.program import Program
from jaxsim.ssa.state import EVENTS


def reaction_names(definition: Definition) -> list[str]:
    """Unnamed reactions with one equation are told apart by their position."""
    labels = [channel.label for channel in definition.channels]
    return [
        label if labels.count(label) == 1 else f"{label} #{index}"
        for index, label in enumerate(labels)
    ]


def kind_of(program: Program, action: int) -> str:
    if action < 0:
        return "event" if action == EVENTS else "none"
    if action >= len(program.laws):
        return "completion"
    delayed = any(completion.law == action for completion in program.completions)
    return "initiation" if delayed else "reaction"
