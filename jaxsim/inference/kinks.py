"""Where the mean at an output is not smooth in a parameter, so that a difference must not cross.

That is where a moment of the model passes the output. A moment is the start, a dose or the time of
a trigger, with any fixed delays after it. Sampling noise can hide such a kink, so it is worked out.
"""

from collections.abc import Mapping

import numpy as np

from jaxsim.inference.quantity import Quantity, typical
from jaxsim.model import expression as ex
from jaxsim.model.algebra import linear_in_time
from jaxsim.model.doses import every_dose
from jaxsim.model.draws import is_random
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression

_DELAYS_IN_A_ROW = 3  # The mean gains a derivative with each.
_MOST_MOMENTS = 2**14  # to which further delays are added
_MOST_REPEATS = 2**12
_NUDGE = 1e-3  # of the step
_TIE = 1e-9


def room_around(quantity: Quantity, name: str, step: float) -> tuple[np.ndarray, np.ndarray]:
    """For each output, how far `name` can fall and how far it can rise before it meets a kink."""
    request, nudge = quantity.request(), _NUDGE * step
    nudged = quantity.with_values({name: request.values.by_name[name] + nudge}).request()
    before, after = typical(request.values), typical(nudged.values)
    values = {each: np.stack([before[each], after[each]]) for each in before}
    times = np.asarray(request.times)
    moments = _moments(quantity, values, float(request.t0), times[-1])
    speeds = (moments[:, 1] - moments[:, 0]) / nudge
    moments, speeds = moments[speeds != 0, 0], speeds[speeds != 0]
    below, above = np.empty((2, len(times)))
    for index, time in enumerate(times):
        # An output includes what happens at its time, so a moment that ties is just before it.
        tie = np.abs(time - moments) <= _TIE * abs(time)
        distances = np.where(tie, _TIE * nudge * np.abs(speeds), time - moments) / speeds
        below[index] = np.min(-distances[distances < 0], initial=np.inf)
        above[index] = np.min(distances[distances > 0], initial=np.inf)
    return below, above


def _moments(
    quantity: Quantity, values: Mapping[str, np.ndarray], t0: float, end: float
) -> np.ndarray:
    """Each moment as a row, with its time under each of the two sets of `values`."""
    definition = quantity.definition

    def at(formula: Expression | None) -> np.ndarray:
        if formula is None or is_random(formula) or "function" in formula.operators:
            return np.full(2, np.nan)
        return np.broadcast_to(evaluate(formula, values, t0), 2)

    def distinct(rows: object) -> np.ndarray:
        found = np.reshape(np.array(rows), (-1, 2))
        return np.unique(found[np.isfinite(found).all(1)], axis=0)

    starts = [np.full(2, t0)]
    for dose in every_dose(quantity.options.doses):
        given = {"time": dose.time, "every": dose.every, "count": dose.count}
        own = {x: np.full(2, np.nan if y is None else y) for x, y in given.items() if _is_plain(y)}
        own |= {field: at(formula) for field, formula in quantity.dose_formulas(dose).items()}
        starts.append(own["time"])
        if own["every"][0] > 0:
            count = np.nanmin([own["count"][0], 2 * (end - t0) / own["every"][0] + 2])
            turns = np.arange(-1 if dose.steady else 1, min(count, _MOST_REPEATS))
            starts.extend(own["time"] + turns[:, None] * own["every"])
    formulas = [quantity.of, *(channel.law for channel in definition.channels)]
    formulas += [formula for event in definition.triggers for formula in event.formulas]
    for node in (x for each in formulas if "time" in each.operators for x in ex.walk(each)):
        compares = node.operator in ex.COMPARISONS | {"min", "max"} and len(node.operands) == 2
        if compares and (line := linear_in_time(node.operands[0] - node.operands[1])):
            starts.append(at(-line[1] / line[0]))
    delays = [x.delay for x in definition.channels] + [x.delay for x in definition.triggers]
    lags, moments = distinct([np.zeros(2), *map(at, delays)]), distinct(starts)
    for turn in range(_DELAYS_IN_A_ROW):
        if not turn or len(moments) * len(lags) <= _MOST_MOMENTS:
            moments = distinct(moments[:, None] + lags[None])
    return moments


def _is_plain(number: object) -> bool:
    return not isinstance(number, str | Expression)
