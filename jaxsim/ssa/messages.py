"""What to tell the user about a replicate that failed."""

import math

import jax

from jaxsim.ensemble.clock import to_float
from jaxsim.ensemble.status import Status
from jaxsim.model.definition import Definition
from jaxsim.model.timed_events import BAD_DELAY, ENDLESS
from jaxsim.ssa.checks import Ending
from jaxsim.ssa.labels import event_label
from jaxsim.ssa.request import LARGEST_CAPACITY, Request


def describe_failure(request: Request, replicate: int, ending: Ending) -> str:
    return (
        f"replicate {replicate} failed {describe_fault(request, ending)} "
        f"To see its last steps, call {_replay(request, replicate)}. "
        "With throw=False the other replicates are kept, and `status` marks the failed ones."
    )


def describe_fault(request: Request, ending: Ending) -> str:
    time = float(request.t0) + float(to_float(ending.clock))
    return f"at t = {time:.9g}: {_cause(request.definition, ending, request.capacity)}"


def _replay(request: Request, replicate: int) -> str:
    """The call, with the run's own variables standing for what is too long to print."""
    high, low = map(int, jax.random.key_data(request.key))
    key = f"jax.random.key({low})" if high == 0 and low < 2**31 else "key"
    given = [f"{name}={value}" for name, value in request.given.items()]
    arguments = ["model", "times", f"key={key}", f"replicate={replicate}", *given, "last=20"]
    return f"jaxsim.trace({', '.join(arguments)})"


def _cause(definition: Definition, ending: Ending, capacity: int | None) -> str:
    status = Status(int(ending.status))
    species = (*definition.species, "")[min(int(ending.species), len(definition.species))]
    actions = (*definition.channels, *definition.delayed)
    channel = actions[ending.reaction] if ending.reaction >= 0 else None
    culprit = f"reaction {channel.label!r}" if channel else "the start"
    completing = channel is not None and ending.reaction >= len(definition.channels)
    if channel is not None and completing:
        # Counts are checked after a whole batch, whose last completion may be blameless.
        blameless = species and species not in channel.completion
        culprit = "a batch of completions" if blameless else f"the completion of {culprit}"
    if ending.event >= 0:
        label = event_label(definition, int(ending.event))
        culprit = label if ending.event >= len(definition.triggers) else f"event {label!r}"

    if status == Status.NEGATIVE_COUNT:
        advice = ""
        if completing:
            advice = " If another reaction removes what a completion needs, give that one cancels=."
        elif channel is not None:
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
        if math.isinf(value) and channel and channel.law.operators & {"time", "function"}:
            return (
                f"the propensity of {culprit} is infinite or, if it reads the time, no finite "
                "bound can be proved for it here, as for sin(t) / t. Check its law and parameters."
            )
        size = "NaN" if math.isnan(value) else "infinite" if math.isinf(value) else f"{value:g}"
        advice = ' If a term is beyond 1e30 or 1e-30, pass precision="double".' * (
            ending.propensity.itemsize == 4
        )
        return f"the propensity of {culprit} is {size}. Check its law and parameters.{advice}"
    if status == Status.BUFFER_FULL and capacity is not None:
        return (
            f"{culprit} has more pending completions than capacity={capacity} allows. Pass a "
            f"larger one, such as capacity={4 * capacity}, or leave it out to have it chosen."
        )
    return {
        Status.BUFFER_FULL: (
            f"{culprit} has more pending completions than the largest capacity, "
            f"{LARGEST_CAPACITY:,}. Check its rate and its delay."
        ),
        Status.NOTHING_TO_CANCEL: (
            f"{culprit} cancels a completion, but none is pending. Its propensity must be zero "
            "then; if what it removes is there at the start, give those completions in pending=."
        ),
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
        Status.EVENT_LOOP: f"{ENDLESS}, the last being {culprit}.",
        Status.BAD_EVENT_DELAY: f"{culprit} {BAD_DELAY}.",
        Status.NEEDS_DOUBLE_PRECISION: (
            f"a formula needs the last digit of {species!r}, which is too large for single "
            'precision. Pass precision="double".'
        ),
    }[status]
