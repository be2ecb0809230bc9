"""Tells the user of an exact run that will take very long that leaping exists."""

import time
import warnings
from dataclasses import dataclass

from jaxsim.ensemble.progress import Progress
from jaxsim.leap.eligibility import obstacle_to_leaping
from jaxsim.model.caching import cached_per_model
from jaxsim.model.definition import Definition
from jaxsim.model.errors import Argument, Message

_FIRST_LOOK_SECONDS, _LONG_SECONDS = 3, 120
_LONGEST_PAUSE_SECONDS = 0.5  # A run reports ten times a second.


@dataclass
class _Advice:
    considered: bool = False


@cached_per_model
def _advice_on(definition: Definition) -> _Advice:
    return _Advice()


def advising(definition: Definition, progress: Progress | None) -> Progress:
    """`progress`, which also warns once for a model, if its pace foretells a long run."""
    first: tuple[float, float] | None = None
    advice, latest = _advice_on(definition), 0.0

    def report(fraction: float) -> None:
        nonlocal first, latest
        now = time.perf_counter()
        # Reports begin after compiling, and pause or go back while more room is made and compiled.
        if first is None or fraction < first[1] or now - latest > _LONGEST_PAUSE_SECONDS:
            first = now, fraction
        latest = now
        spent = now - first[0]
        left = spent * (1 - fraction) / max(fraction - first[1], 1e-12)
        if spent > _FIRST_LOOK_SECONDS and left > _LONG_SECONDS and not advice.considered:
            advice.considered = True
            if not obstacle_to_leaping(definition):
                _advise(definition.name, left)
        if progress is not None:
            progress(fraction)

    return report


def _advise(name: str, seconds: float) -> None:
    span = f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
    message = Message(
        f"at its present pace, this exact run of {name!r} has about {span} to go. If its counts "
        "are in the thousands or more, tau-leaping is much faster, and approximate: ",
        Argument("algorithm", "leap"),
    )
    warnings.warn(message, stacklevel=2)
