"""What a solve that failed says: the member, the time, the cause and what to change."""

import math
import warnings
from collections.abc import Iterable

import jax
import numpy as np

from jaxsim.dde.loop import Ending
from jaxsim.dde.problem import Problem, Task
from jaxsim.dde.steady import MOST_INTERVALS
from jaxsim.model.errors import Argument, Message, Phrase, PythonOnly, SimulationError
from jaxsim.model.values import Array
from jaxsim.network.timed_events import BAD_DELAY, ENDLESS
from jaxsim.results.status import Status


def describe_failure(task: Task, ending: Ending, t0: Array, max_steps: int, method: str) -> str:
    statuses, times, start = map(
        np.atleast_1d, jax.lax.stop_gradient((ending.status, ending.time, t0))
    )
    member = np.flatnonzero(statuses)[0]
    double = task.problem.dtype == np.float64
    stiff = (
        ""
        if method != "explicit"
        else Message(" If the problem is stiff, pass ", Argument("method", "stiff"), ".")
    )
    x64 = "" if double else Message(", or ", Phrase("set jax_enable_x64"))
    chatter = " A condition that flips back and forth can cause this." * bool(task.problem.switches)
    causes = {
        Status.NEGATIVE_LAG: "a lag is negative or NaN, and the future cannot be read.",
        Status.BLOW_UP: (
            "the solution blows up, or it or its derivatives are not finite. Look for a root or "
            "logarithm of a negative number, check the equations "
            "and parameters, and that the history reaches as far back as the longest lag."
        ),
        Status.STEP_LIMIT: (
            Message(
                "it needs too many steps, more than ",
                Argument("max_steps", max_steps),
                ".",
                stiff,
                f"{chatter} Otherwise loosen ",
                Argument("rtol"),
                ", or raise ",
                Argument("max_steps"),
                ".",
            )
        ),
        Status.TOLERANCE_NOT_MET: (
            Message(
                f"the tolerance cannot be met in {'double' if double else 'single'} "
                "precision. Loosen ",
                Argument("rtol"),
                " or ",
                Argument("atol"),
                x64,
                ".",
                stiff,
            )
        ),
        Status.BUFFER_FULL: (
            Message(
                f"it needs more of the past than the {task.capacity} steps that are stored. "
                "Pass a larger capacity, such as ",
                Argument("capacity", 8 * task.capacity),
                ", or none to have it chosen.",
            )
        ),
        Status.NO_STEADY_STATE: (
            f"its doses have no steady state, or none within {MOST_INTERVALS:,} intervals. A state "
            "that only accumulates, such as an AUC, has none; nor has a drug that is given faster "
            "than it can be cleared, or a model that oscillates by itself."
        ),
        Status.EVENT_LOOP: f"{ENDLESS}.",
        Status.BAD_EVENT_DELAY: f"an event {BAD_DELAY}.",
        Status.BAD_ARGUMENT: Message(
            "the times, a dose or ", Argument("max_step"), " is not valid."
        ),
    }
    if np.atleast_1d(ending.attempts)[member] <= max_steps:
        causes[Status.STEP_LIMIT] = (
            f"the solution ends, since steps no longer advance the time.{chatter}"
        )
    return Message(
        Phrase(f"member {member}"),
        " failed: "
        if statuses[member] == Status.NO_STEADY_STATE
        else f" failed at t = {start[member % len(start)] + times[member]:.7g}: ",
        causes[Status(statuses[member])],
        PythonOnly(
            " With throw=False the other members are kept, and `status` marks the failed ones."
        ),
    )


def check_single_precision(
    problem: Problem, internal: Iterable[str], values: np.ndarray, throw: bool
) -> None:
    """For a result in double precision that is to be returned in single.

    A quantity that would read as infinite is a failure. One that would read as zero is a warning.
    """
    limits, columns = np.finfo(np.float32), problem.columns
    largest = np.abs(np.where(np.isfinite(values), values, 0)).reshape(-1, values.shape[-1]).max(0)
    names = np.repeat(columns.names, [math.prod(shape) for _, shape in columns.shapes])
    largest[[columns.span(name).start for name in internal]] = 0
    large, small = largest > limits.max, (largest > 0) & (largest < limits.tiny)
    for column in np.flatnonzero(large if large.any() else small)[:1]:
        message = Message(
            f"{str(names[column])!r} reaches {largest[column]:.2g} at most, which a result in "
            "single precision cannot hold; ",
            Phrase("set jax_enable_x64"),
        )
        if throw and large.any():
            raise SimulationError(message)
        warnings.warn(message, stacklevel=5)
