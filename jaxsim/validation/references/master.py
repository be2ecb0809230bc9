"""The master equation, on a set of states that follows the probability."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxsim.validation.references.chain import Chain, NoReferenceError
from jaxsim.validation.references.projection import Flow, Projection

MAX_STATES = 200_000
_WORK_FOR_A_STATE = 1e5  # so that the default allows about half a minute
_WORK_BEFORE_FORECASTS = 5e8  # a fast transient at the start says little about the rest
_NUMBERS_FOR_A_STATE = 60  # counts and rates; a wider network is allowed fewer states
_MOST_REACTIONS = 300
_JUMPS_IN_A_STEP = 1000
_ROUNDING_IN_A_JUMP = 2.0**-51


class Snapshot(NamedTuple):
    """Each state's chance is right to within `error`, and so is that of any set of states."""

    states: np.ndarray
    chances: np.ndarray
    error: float


class MasterEquation:
    def __init__(self, chain: Chain, tolerance: float, max_states: int) -> None:
        if len(chain.laws) > _MOST_REACTIONS:
            raise NoReferenceError(
                f"the state space is too large: the network has {len(chain.laws):,} reactions, and "
                f"the master equation is solved for up to {_MOST_REACTIONS}"
            )
        self.tolerance, self.most_work = tolerance, max_states * _WORK_FOR_A_STATE
        width = sum(chain.changes.shape)
        self.most_states = max(
            max_states * _NUMBERS_FOR_A_STATE // max(width, _NUMBERS_FOR_A_STATE), 1
        )
        self.projection, self.chances = Projection.at_start(chain), np.ones(1)
        self.error = self.work = 0.0

    def solve(self, times: np.ndarray) -> Iterator[Snapshot]:
        """`times` count from the start."""
        now = 0.0
        for index, output in enumerate(times):
            while now < output:
                self._refuse_too_much_work(times[-1] - now, len(times) - index)
                end = min(output, now + self._longest_step(output - now))
                now = end if self._try(end - now, (end - now) / times[-1]) else now
            yield Snapshot(self.projection.states, self.chances, self.error)

    def _longest_step(self, remaining: float) -> float:
        by_jumps, by_squaring = self.projection.costs(remaining)
        return np.inf if by_squaring < by_jumps else _JUMPS_IN_A_STEP / self.projection.pace

    def _try(self, duration: float, share: float) -> bool:
        """Take a step if it loses no more than its share of the tolerance, or else add states."""
        projection, allowed = self.projection, self.tolerance * share / 2
        flow = projection.advance(self.chances, duration)
        self.work += min(projection.costs(duration))
        losses = projection.losses(flow)
        if losses.sum() > allowed:
            exits = losses > allowed / (2 * len(losses))
            self._change(self._visited(flow, allowed), exits)
            return False
        self.error += losses.sum() + _ROUNDING_IN_A_JUMP * (projection.pace * duration + 1)
        self.chances = flow.after
        visited = self._visited(flow, allowed)
        if visited.mean() < 0.5 or 2 * projection.outflow[visited].max() < projection.pace:
            self._change(visited, None)
        return True

    def _visited(self, flow: Flow, allowed: float) -> np.ndarray:
        """All but some states that were entered with a total chance far below `allowed`."""
        visits = flow.stay * self.projection.outflow + flow.after
        return visits > allowed / (50 * len(visits))

    def _change(self, kept: np.ndarray, exits: np.ndarray | None) -> None:
        old = self.projection
        states, rates = old.states[kept], old.rates[kept]
        self.error += self.chances[~kept].sum()
        if exits is not None:
            room = self.most_states - len(states)
            if room <= 0:
                raise NoReferenceError(
                    f"the state space is too large: it needs more than {self.most_states:,} "
                    "states. Try an earlier end or smaller counts, or raise max_states"
                )
            more_states, more_rates = old.beyond(exits, min(len(states) + 30, room))
            states, rates = np.vstack([states, more_states]), np.vstack([rates, more_rates])
        self.projection = Projection(old.chain, states, rates)
        self.chances = np.pad(self.chances[kept], (0, len(states) - kept.sum()))[
            self.projection.order
        ]
        self.work += 100 * rates.size + 1e6 * len(old.chain.laws)

    def _refuse_too_much_work(self, remaining: float, outputs: int) -> None:
        projection = self.projection
        forecast = outputs * min(projection.costs(remaining / outputs))
        if self.work + forecast * (self.work > _WORK_BEFORE_FORECASTS) > self.most_work:
            raise NoReferenceError(
                f"the state space is too large for so long a run: at least {projection.size:,} "
                f"states, over about {projection.pace * remaining:.0g} jumps. Try an earlier end "
                "or smaller counts, or raise max_states"
            )
