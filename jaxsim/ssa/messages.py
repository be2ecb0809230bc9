"""What to tell the user about a replicate that failed."""

import math

from jaxsim.ensemble.clock import to_float
from jaxsim.ensemble.status import Status
from jaxsim.model.definition import Definition
from jaxsim.ssa.checks import Ending
from jaxsim.ssa.events import MAX_CASCADE


def describe_failure(definition: Definition, replicate: int, t0: float, ending: Ending) -> str:
    time = t0 + float(to_float(ending.clock))
    return (
        f"replicate {replicate} failed at t = {time:.9g}: {_cause(definition, ending)} "
        "With throw=False the other replicates are kept, and `status` marks the failed ones."
    )


def _cause(definition: Definition, ending: Ending) -> str:
    status = Status(int(ending.status))
    species = definition.species[ending.species] if ending.species >= 0 else ""
    channel = definition.channels[ending.reaction] if ending.reaction >= 0 else None
    culprit = f"reaction {channel.label!r}" if channel else "the start"
    if ending.event >= 0:
        culprit = f"event {definition.triggers[ending.event].label!r}"

    if status == Status.NEGATIVE_COUNT:
        advice = ""
        if channel is not None:
            advice = " Its propensity must be zero whenever it lacks what it takes away."
            if channel.reactants.get(species, 0) > 1 and not definition.discrete_mass_action:
                advice += (
                    f" If its law is k*{species}*{species} and means k*{species}*({species} - 1), "
                    "load the model with discrete_mass_action=True."
                )
        return f"{culprit} would make the count of {species!r} negative.{advice}"
    if status == Status.BAD_PROPENSITY:
        value = float(ending.propensity)
        if value < 0:
            return (
                f"the propensity of {culprit} is negative ({value:g}). Check its law and "
                "parameters; a net rate must be written as a forward and a reverse reaction."
            )
        size = "NaN" if math.isnan(value) else "infinite" if math.isinf(value) else f"{value:g}"
        advice = ' If a term overflows, pass precision="double".' * (
            ending.propensity.itemsize == 4
        )
        return f"the propensity of {culprit} is {size}. Check its law and parameters.{advice}"
    return {
        Status.COUNT_OVERFLOW: (
            f"{culprit} makes the count of {species!r} overflow the largest, 2^31 - 1. "
            "End the run earlier, or check the rates."
        ),
        Status.EVENT_LIMIT: (
            f"it reached the event limit after {int(ending.reactions):,} reactions. "
            "Raise max_events, end the run earlier, or check the rates."
        ),
        Status.BAD_COUNT: (
            f"{culprit} sets {species!r} to a value that is not a whole number. "
            "Round it, for example with floor()."
        ),
        Status.EVENT_LOOP: (
            f"events triggered one another {MAX_CASCADE} times without time passing, "
            f"the last being {culprit}."
        ),
        Status.NEEDS_DOUBLE_PRECISION: (
            f"a formula needs the last digit of {species!r}, which is too large for single "
            'precision. Pass precision="double".'
        ),
    }[status]
