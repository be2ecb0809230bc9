"""A network as the step function reads it: structure only, with every number lifted out.

Networks that differ in numbers alone have equal programs, and so share their compiled code.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxsim.ensemble.clock import Clock
from jaxsim.model.expression import Expression

Change = tuple[tuple[int, int], ...]  # (index of a count, molecules gained)


@dataclass(frozen=True)
class Law:
    """A reaction. `sign` is the propensity, or the only factor of it that could be negative."""

    propensity: Expression
    change: Change
    sign: Expression
    timed: bool  # whether the propensity reads the time
    cancels: int | None  # a queue


@dataclass(frozen=True)
class Completion:
    """The second half of a delayed reaction. Those with equal delays share a queue."""

    law: int
    change: Change
    queue: int


@dataclass(frozen=True)
class Rule:
    """An event. Its condition reads the time only through `reached` nodes."""

    condition: Expression
    assignments: tuple[tuple[str, Expression], ...]
    fires_at_start: bool
    persistent: bool
    values_from_trigger: bool


@dataclass(frozen=True)
class Program:
    """A replicate counts each species, and then how many of each completion are pending.

    `fragile` lists the species whose last digit some formula depends on.
    """

    species: tuple[str, ...]
    variables: tuple[str, ...]
    parameters: tuple[str, ...]  # those that propensity functions may read
    laws: tuple[Law, ...]
    completions: tuple[Completion, ...]
    events: tuple[Rule, ...]
    deadlines: tuple[Expression, ...]
    fragile: tuple[int, ...]
    dtype: Any

    @functools.cached_property
    def queues(self) -> tuple[tuple[int, ...], ...]:
        """The completions that each queue holds."""
        homes = [completion.queue for completion in self.completions]
        return tuple(
            tuple(index for index, home in enumerate(homes) if home == queue)
            for queue in range(len(set(homes)))
        )

    @property
    def shares_queues(self) -> bool:
        return len(self.queues) < len(self.completions)

    @property
    def cancels(self) -> bool:
        return any(law.cancels is not None for law in self.laws)

    @property
    def timed(self) -> bool:
        return any(law.timed for law in self.laws)


class Numbers(NamedTuple):
    """What one replicate reads and never changes. Times are counted from `t0`."""

    constants: dict[str, Any]
    times: dict[str, Clock]
    delays: tuple[Clock, ...]  # by queue
    t0: Clock
    step_limit: Any  # -1 where a traced argument is not valid, which fails the first step
    capacity: Any  # the most that one reaction may have pending
    slots: Any  # the most that one queue can hold
