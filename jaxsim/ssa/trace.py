"""A replayed path as a table."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.backend.devices import tracing
from jaxsim.ensemble.arguments import LARGEST_COUNT, arithmetic, positive_count
from jaxsim.ensemble.clock import Clock, to_float
from jaxsim.model.errors import ModelError
from jaxsim.ssa.algorithms import plan_for
from jaxsim.ssa.dosing import OPENING, doses_between, doses_given, order_of_table
from jaxsim.ssa.labels import event_label, kind_of, reaction_names
from jaxsim.ssa.messages import describe_fault
from jaxsim.ssa.program import Program
from jaxsim.ssa.replay import Log, replay
from jaxsim.ssa.request import Request
from jaxsim.ssa.state import EVENTS

if TYPE_CHECKING:
    import pandas


def trace_network(request: Request, replicate: int, last: int | None) -> "pandas.DataFrame":
    import pandas

    if tracing() or request.traced:
        raise ModelError("trace returns a table, so it cannot run under jit or vmap")
    largest = (request.values.size or LARGEST_COUNT) - 1
    replicate = positive_count(replicate, "replicate", largest, smallest=0)
    last = None if last is None else positive_count(last, "last")
    plan = plan_for(request.definition, request.dtype, request.algorithm)
    with arithmetic(plan.program.dtype):
        log, ending = replay(plan, request, replicate, last)
    table = pandas.DataFrame(_columns(request, plan.program, log, replicate))
    # The first row is the start only if no step was left out.
    table = table.iloc[int(log.state.steps[0] > 0) : len(table) - (not ending.status)]
    table = table.reset_index(drop=True)
    failure = (
        f"replicate {replicate} failed {describe_fault(request, ending)}" if ending.status else None
    )
    table.attrs["failure"] = failure
    return table


def _columns(request: Request, program: Program, log: Log, replicate: int) -> dict[str, Any]:
    definition, state = request.definition, log.state
    reactions = reaction_names(definition)
    delayed = [
        name for name, each in zip(reactions, definition.channels, strict=True) if each.delay
    ]
    actions, which = np.unique(log.action, return_inverse=True)
    kinds = np.array([kind_of(definition, action) for action in actions], object)[which]
    kinds[0], kinds[-1] = "start", "failure"
    subjects = np.array([*reactions, *delayed, ""], object)[np.maximum(log.action, -1)]
    if state.watch is not None:
        given = doses_given(definition, state.variables)
        order = order_of_table(request.values, replicate)
        for row in np.flatnonzero(state.action == EVENTS):
            before, after = ({key: x[at] for key, x in given.items()} for at in (row - 1, row))
            doses = [f"dose {number}" for number in doses_between(before, after, order)]
            # One of the model's events may share the doses' step.
            last = int(state.watch.last_event[row])
            own = [event_label(definition, last)] * (not doses or last < len(definition.triggers))
            subjects[row] = ", ".join([*doses, *own]).removesuffix(OPENING)
            if kinds[row] == "event" and (doses or not subjects[row]):
                kinds[row] = "dose" if doses else "none"

    def time(reading: Clock) -> np.ndarray:
        times = request.t0 + to_float(reading)
        return np.where(np.isfinite(times), times, np.nan)

    def drawn(*parts: Any) -> np.ndarray:
        total = sum(np.asarray(part, np.float64) for part in parts)
        return np.where((kinds == "start") | (kinds == "failure"), np.nan, total)

    columns = {
        "step": state.steps,
        "time": time(state.clock),
        "kind": kinds,
        "reaction": subjects,
        "u_time": drawn(log.uniforms.time),
        "u_select": drawn(log.uniforms.coarse, log.uniforms.fine),
    }
    if program.cancels:
        columns["u_cancel"] = drawn(log.u_cancel)
    columns |= {
        f"propensity.{name}": a for name, a in zip(reactions, log.propensities.T, strict=True)
    }
    queue: dict[str, Any] = {}
    if program.completions:
        pending = zip(delayed, log.counts.T[len(definition.species) :], strict=True)
        queue = {f"pending.{name}": count for name, count in pending}
        queue |= {"due": time(log.due), "next_completion": time(log.next_completion)}
    values = dict(zip(definition.species, log.counts.T, strict=False))
    values |= dict(zip(request.declared.variables, state.variables, strict=False))
    for name, column in values.items():
        title = name
        while title in columns or title in queue or title != name and title in values:
            title += "_"
        columns[title] = column
    return columns | queue
