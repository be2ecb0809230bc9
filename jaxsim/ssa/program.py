"""A network as the step function reads it: structure only, with every number lifted out.

Networks that differ in numbers alone have equal programs, and so share their compiled code.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxsim.ensemble.clock import Clock
from jaxsim.model.expression import Expression

Change = tuple[tuple[int, int], ...]  # (species index, molecules gained)


@dataclass(frozen=True)
class Law:
    """A reaction. `sign` is the propensity, or the only factor of it that could be negative."""

    propensity: Expression
    change: Change
    sign: Expression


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
    """`fragile` lists the species whose last digit some formula depends on."""

    species: tuple[str, ...]
    variables: tuple[str, ...]
    parameters: tuple[str, ...]  # those that propensity functions may read
    laws: tuple[Law, ...]
    events: tuple[Rule, ...]
    deadlines: tuple[Expression, ...]
    fragile: tuple[int, ...]
    dtype: Any


class Numbers(NamedTuple):
    """What one replicate reads and never changes. Times are counted from `t0`."""

    constants: dict[str, Any]
    times: dict[str, Clock]
    t0: Clock
    step_limit: Any  # -1 where a traced argument is not valid, which fails the first step
