"""What each reaction of a table does when it fires, as indexes.

That is its stoichiometry, its burst, the completion that it starts, and the one that it cancels.
An *action* is a reaction or, numbered on from those, the completion of a delayed reaction.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxsim.model.definition import find_label
from jaxsim.model.expression import Expression
from jaxsim.network.forms import Rows, by_reaction
from jaxsim.network.program import Bursts, Change, Delays, Effects, Form


class PlannedEffects(NamedTuple):
    """The indexes, and the forms of the delays that vary and of the bursts."""

    effects: Effects
    delays: tuple[Form, ...]
    bursts: tuple[Form, ...]


def plan_effects(rows: Rows, unrolled: Collection[int]) -> PlannedEffects:
    """The effects of all reactions but the `unrolled` ones, whose own code has them."""
    planner, channels = rows.planner, rows.planner.definition.channels
    planner.add_completions()
    once, repeated, sizes = list[Change](), list[Change](), dict[int, Expression]()
    for index, channel in enumerate(channels):
        planner.source = f"reaction {channel.label!r}"
        once.append(() if index in unrolled else planner.change(channel.change))
        repeated.append(planner.change(channel.burst.change) if channel.burst else ())
        if channel.burst:
            planner.needs_last_digit |= channel.burst.size.names
            sizes[index] = planner.lift(channel.burst.size)
    # The last change of a completion is to its own pending count, which a table keeps apart.
    once += [each.change[:-1] for each in planner.completions]
    repeated += [each.repeated for each in planner.completions]
    changed, gain, further = _stoichiometry(once, repeated, rows.amounts[""])

    bursts, drawn = None, rows.tabulate(sizes)
    if sizes:
        largest = np.abs(further).max(0)
        for action, each in enumerate(planner.completions, len(channels)):
            largest[each.law] = max(largest[each.law], largest[action])
        places = by_reaction(drawn, len(once))
        bursts = Bursts(further, np.maximum(largest, 1), places, drawn.indexes)
    delays, forms = _delays(rows, len(once)) if planner.completions else (None, ())
    return PlannedEffects(Effects(changed, gain, bursts, delays), forms, drawn.forms)


def _stoichiometry(once: list[Change], repeated: list[Change], spare: int) -> Iterable[np.ndarray]:
    """For each action, the rows that change, their gains, and those from more of a burst."""
    merged = [{**dict.fromkeys(dict(b), 0), **dict(a)} for a, b in zip(once, repeated, strict=True)]
    shape = (max(1, *map(len, merged)), len(merged))
    changed, gain, further = (np.full(shape, value, np.int32) for value in (spare, 0, 0))
    for action, (gains, more) in enumerate(zip(merged, map(dict, repeated), strict=True)):
        for place, row in enumerate(gains):
            changed[place, action], gain[place, action] = row, gains[row]
            further[place, action] = more.get(row, 0)
    return changed, gain, further


def _delays(rows: Rows, actions: int) -> tuple[Delays, tuple[Form, ...]]:
    planner, channels = rows.planner, rows.planner.definition.channels
    completions = planner.completions

    def column(values: Mapping[int, int]) -> np.ndarray:
        return np.array([values.get(action, -1) for action in range(actions)], np.int32)

    labels = [channels[each.law].label for each in completions]
    cancels = {
        index: find_label(labels, channel.cancels, "reaction")
        for index, channel in enumerate(channels)
        if channel.cancels is not None
    }
    varying = {each.law: planner.varying_delays[each.queue] for each in completions}
    drawn = rows.tabulate({law: delay for law, delay in varying.items() if delay is not None})
    return Delays(
        starts=column({each.law: index for index, each in enumerate(completions)}),
        cancels=column(cancels) if cancels else None,
        queue=np.array([each.queue for each in completions], np.int32),
        places=by_reaction(drawn, actions),
        indexes=drawn.indexes,
    ), drawn.forms
