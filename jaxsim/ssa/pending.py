"""Completions that are already pending at the start, and how many slots a queue is given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import clock
from jaxsim.model.errors import ModelError
from jaxsim.model.values import is_traced
from jaxsim.ssa.program import Program
from jaxsim.ssa.request import LARGEST_CAPACITY, Request
from jaxsim.ssa.ring import FEWEST_SLOTS
from jaxsim.ssa.state import Entry

_FIRST_SLOTS = 1024
_GROWTH = 8


class Starting(NamedTuple):
    counts: list[Any]  # by completion
    queues: tuple[Entry, ...]
    valid: list[Any]  # checks that could not be made, because their input is traced


def starting_queues(program: Program, request: Request, delays: Sequence[Any]) -> Starting:
    labels = [channel.label for channel in request.definition.delayed]
    given = [request.pending.get(label, np.zeros(0)) for label in labels]
    counts = [(times < np.inf).sum(-1, dtype=np.int32) for times in given]
    valid = [
        _check(label, times, request.t0, delays[completion.queue])
        for label, times, completion in zip(labels, given, program.completions, strict=True)
        if times.size
    ]
    queues = []
    for held in program.queues:
        module = jnp if is_traced([given[index] for index in held]) else np
        rows = np.broadcast_shapes(*(given[index].shape[:-1] for index in held))
        parts = [module.broadcast_to(given[i], (*rows, given[i].shape[-1])) for i in held]
        times = module.concatenate(parts, -1)
        which = np.repeat(np.array(held, np.int32), [part.shape[-1] for part in parts])
        order = module.argsort(times, stable=True)
        due = clock.elapsed(module.take_along_axis(times, order, -1), request.t0, program.dtype)
        queues.append(Entry(due, module.asarray(which)[order] if program.shares_queues else None))
    return Starting(counts, tuple(queues), valid)


def _check(label: str, times: Any, t0: Any, delay: Any) -> Any:
    """A later time would be overtaken by a new initiation, and cannot have started by `t0`."""
    module = jnp if is_traced(times, t0, delay) else np
    times, delay = module.atleast_2d(times), module.reshape(delay, (-1, 1))
    rounding = 4 * np.finfo(module.result_type(float)).eps * (abs(t0) + delay)
    valid = (times >= t0) & (times <= t0 + delay + rounding) | (times == np.inf)
    if module is np and not valid.all():
        row, column = np.argwhere(~valid)[0]
        times, delay = np.broadcast_arrays(times, delay)
        raise ModelError(
            f"pending[{label!r}] has the time {times[row, column]:g}; a completion that is pending "
            f"at the start must lie between t0 = {t0:g} and t0 + delay = "
            f"{t0 + delay[row, column]:g}"
        )
    return valid.all(-1) if len(valid) > 1 else valid.all()


def first_slots(program: Program, request: Request) -> int:
    if not program.queues:
        return 0
    wanted = _FIRST_SLOTS
    if request.capacity is not None:
        wanted = request.capacity * max(map(len, program.queues))
    at_start = sum(times.shape[-1] for times in request.pending.values())
    wanted = max(wanted, at_start, FEWEST_SLOTS)
    if wanted > LARGEST_CAPACITY:
        raise ModelError(
            f"reactions with one delay can have at most {LARGEST_CAPACITY:,} completions pending "
            "between them; pass a smaller capacity, or none"
        )
    return 1 << (wanted - 1).bit_length()


def more_slots(request: Request, slots: int) -> int | None:
    """The size to try after an overflow, or None if the overflow stands."""
    if request.capacity is not None or not 0 < slots < LARGEST_CAPACITY:
        return None
    return min(slots * _GROWTH, LARGEST_CAPACITY)
