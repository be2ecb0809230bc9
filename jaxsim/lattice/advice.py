"""The warning that a rate is too large for a schedule of turns.

A turn follows a rule at most once. Over the time h of a turn, a rate r then gives 1 - exp(-r h)
events where a Markov process would give r h.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsim.model.lattice.definition import Program, Stage, is_fixed, known_value, rivals
from jaxsim.model.lattice.rules import label, recurs

MOST_IN_A_TURN = 0.5  # r h, at which a fifth of the events are lost


def _warns(stage: Stage) -> bool:
    return stage.warn and not stage.continuous


def is_watched(program: Program, stage: Stage) -> bool:
    """Whether the phase has a rate that can only be judged as it runs."""
    unknown = any(recurs(r) and not is_fixed(program.params, r.rate) for r in stage.turns)
    return unknown and _warns(stage)


def warn_of_fixed_rates(program: Program, params: Mapping[str, Any]) -> None:
    for stage in (s for s in program.phases if _warns(s) and not is_watched(program, s)):
        for group in rivals(stage):
            rules = [*filter(recurs, group)]
            rate = np.max(sum(known_value(params, rule.rate) for rule in rules))
            if (expected := float(rate * program.dt / stage.repeat)) > MOST_IN_A_TURN:
                made = f"{-np.expm1(-expected):.2g} events in a turn in place of {expected:.3g}"
                _warn(stage, rules, f"the rate {rate:g} gives {made}")


def warn_of_rates_met(program: Program, phases: Any) -> None:
    """`phases` has, for each replicate, one in which a turn met too large a rate; or -1."""
    for stage in (each for each in program.phases if np.any(np.asarray(phases) == each.index)):
        problem = (
            f"a rate was above {MOST_IN_A_TURN} a turn, which loses over a fifth of its events"
        )
        _warn(stage, [*filter(recurs, stage.turns)], problem)


def _warn(stage: Stage, rules: Any, problem: str) -> None:
    warnings.warn(
        f"in phase {stage.index} ({', '.join(map(label, rules))}) {problem}, since a turn follows "
        "at most one rule. Give the phase schedule='continuous' or a larger repeat, shorten dt, or "
        "give it warn=False if that is the model you mean.",
        stacklevel=5,
    )
