"""What to tell the user about a member that failed."""

from typing import Any

import jax
import numpy as np

from jaxsim.dde.loop import Ending
from jaxsim.dde.problem import Task
from jaxsim.ensemble.status import Status
from jaxsim.model.timed_events import BAD_DELAY, ENDLESS


def describe_failure(task: Task, ending: Ending, t0: Any, max_steps: int) -> str:
    statuses, times, start = map(
        np.atleast_1d, jax.lax.stop_gradient((ending.status, ending.time, t0))
    )
    member = np.flatnonzero(statuses)[0]
    double = task.problem.dtype == np.float64
    stiff = "" if task.stiff else ' If the problem is stiff, pass method="stiff".'
    chatter = " A condition that flips back and forth can cause this." * bool(task.problem.switches)
    causes = {
        Status.NEGATIVE_LAG: "a lag is negative or NaN, and the future cannot be read.",
        Status.BLOW_UP: (
            "the solution blows up, or it or its derivatives are not finite. Look for a root or "
            "logarithm of a negative number, check the equations "
            "and parameters, and that the history reaches as far back as the longest lag."
        ),
        Status.STEP_LIMIT: (
            f"it needs too many steps, more than max_steps={max_steps}.{stiff}{chatter} "
            "Otherwise loosen rtol, or raise max_steps."
        ),
        Status.TOLERANCE_NOT_MET: (
            f"the tolerance cannot be met in {'double' if double else 'single'} precision. "
            f"Loosen rtol or atol{'' if double else ', or set jax_enable_x64'}.{stiff}"
        ),
        Status.BUFFER_FULL: (
            f"it needs more of the past than the {task.capacity} steps that are stored. Pass a "
            f"larger capacity, such as capacity={8 * task.capacity}, or none to have it chosen."
        ),
        Status.EVENT_LOOP: f"{ENDLESS}.",
        Status.BAD_EVENT_DELAY: f"an event {BAD_DELAY}.",
        Status.BAD_ARGUMENT: "the times, a dose or max_step is not valid.",
    }
    return (
        f"member {member} failed at t = {start[0] + times[member]:.7g}: "
        f"{causes[Status(statuses[member])]} "
        "With throw=False the other members are kept, and `status` marks the failed ones."
    )
