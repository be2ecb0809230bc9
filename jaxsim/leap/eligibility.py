"""Which networks can leap, and the `tolerance` argument."""

import numbers
from collections.abc import Collection

from jaxsim.model.caching import cached_per_model
from jaxsim.model.definition import Definition
from jaxsim.model.errors import Argument, ModelError
from jaxsim.model.evaluation import JUMPS
from jaxsim.model.expression import COMPARISONS, Expression, walk
from jaxsim.network.propensities import law_inputs

DEFAULT_TOLERANCE, _LEAST_TOLERANCE = 0.03, 1e-6
MOST_REACTIONS = 1000  # With a delay, a burst or a function, more would take minutes to compile.


def read_tolerance(tolerance: object, algorithm: str) -> float | None:
    """The `tolerance` argument, checked and with its default. It is None for an exact run."""
    if algorithm != "leap":
        if tolerance is not None:
            raise ModelError(
                Argument("tolerance"),
                " is for ",
                Argument("algorithm", "leap"),
                "; this run is exact",
            )
        return None
    tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
    if not (isinstance(tolerance, numbers.Real) and _LEAST_TOLERANCE <= float(tolerance) < 1):
        raise ModelError(
            Argument("tolerance"),
            f" must be a plain number from {_LEAST_TOLERANCE:g} to below 1, not {tolerance!r}",
        )
    return float(tolerance)


def require_leapable(definition: Definition) -> None:
    """Refuse a network that cannot leap, and say why."""
    if obstacle := obstacle_to_leaping(definition):
        raise ModelError(
            f"{definition.name!r} cannot leap: {obstacle}. Leave out ",
            Argument("algorithm", "leap"),
        )


@cached_per_model
def obstacle_to_leaping(definition: Definition) -> str | None:
    """Why a network cannot leap, or None if it can."""
    if len(definition.channels) > MOST_REACTIONS:
        return f"it has {len(definition.channels):,} reactions, and the most is {MOST_REACTIONS:,}"
    for channel in definition.channels:
        if law_inputs(channel, definition)[0]:
            return f"the propensity of reaction {channel.label!r} reads the time"
    for trigger in definition.triggers:
        for node in comparisons_of(trigger.condition, definition.species):
            if any(each.operators & {*JUMPS, "time"} for each in node.operands):
                return (
                    f"event {trigger.label!r} tests {node!r}, in which a count is rounded or "
                    "compared with the time, and a leap could pass over that"
                )
    return None


def comparisons_of(formula: Expression, species: Collection[str]) -> list[Expression]:
    """The comparisons within a formula that read a count."""
    nodes = walk(formula) if formula.operators & COMPARISONS else ()
    return [x for x in nodes if x.operator in COMPARISONS and not x.names.isdisjoint(species)]
