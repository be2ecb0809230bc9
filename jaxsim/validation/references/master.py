"""The chemical master equation, solved on a finite set of states that follows the probability.

The probabilities p of the states obey p' = A p, where A holds the propensities. Whatever leaves the
set is lost and counted, which bounds the error (Munsky and Khammash 2006, J. Chem. Phys. 124,
044104).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxsim.model.errors import Argument, ModelError
from jaxsim.validation.references.chain import Chain, NoReferenceError

_MOST_DENSE_STATES = 2000

MAX_STATES = 200_000
WORK_FOR_A_STATE = 1e5  # so that the default allows about half a minute
_WORK_BEFORE_FORECASTS = 5e8  # a fast transient at the start says little about the rest
_NUMBERS_FOR_A_STATE = 60  # counts and rates; a wider network is allowed fewer states
_MOST_REACTIONS = 300
_JUMPS_IN_A_STEP = 1000
ROUNDING_IN_A_JUMP = 2.0**-51


class LongRunError(NoReferenceError):
    """The states are few enough, but there are too many jumps to follow."""


class Propagated(NamedTuple):
    after: np.ndarray
    stay: np.ndarray  # the expected time in each state


class Projection:
    """States in the order of their keys, and the chain's jumps between them."""

    def __init__(self, chain: Chain, states: np.ndarray, rates: np.ndarray) -> None:
        from scipy import sparse

        self.chain, self.size = chain, len(states)
        # A key is linear in the counts, so a reaction adds a constant to it. Two of a million
        # states share one with a chance of about 1e-7.
        self._weights = np.random.default_rng(0).integers(2**64, size=states.shape[1], dtype="u8")
        self._shifts = self._key(chain.changes)
        self.order = np.argsort(keys := self._key(states))
        self.keys, self.states, self.rates = keys[self.order], states[self.order], rates[self.order]
        source, reaction = np.nonzero(self.rates)
        wanted = self.keys[source] + self._shifts[reaction]
        target = np.minimum(self.keys.searchsorted(wanted), self.size - 1)
        inside = self.keys[target] == wanted
        self._exits = source[~inside], reaction[~inside]
        self.outflow = self.rates.sum(1)
        self.pace = float(self.outflow.max()) or 1.0
        moves = (self.rates[source, reaction][inside], (target[inside], source[inside]))
        idling = sparse.diags_array(self.pace - self.outflow)
        self._jump = (sparse.csr_array(moves, (self.size,) * 2) + idling).tocsr() / self.pace

    @classmethod
    def at_start(cls, chain: Chain) -> "Projection":
        states = chain.start[None]
        rates = chain.read(chain.laws, states)
        refuse_bad_rates(chain, states, rates)
        return cls(chain, states, rates)

    def _key(self, states: np.ndarray) -> np.ndarray:
        return states.astype(np.uint64) @ self._weights

    def costs(self, duration: float) -> tuple[float, float]:
        """Roughly the nanoseconds to `advance` by single jumps, and by squaring."""
        jumps = self.pace * duration + 10
        squaring = (self.size**3 / 10 + 40 * self.size**2) * math.log2(jumps) + 1e6
        return (
            jumps * (1.5 * self._jump.nnz + 3 * self.size + 8000),
            squaring if self.size <= _MOST_DENSE_STATES else math.inf,
        )

    def advance(self, before: np.ndarray, duration: float) -> Propagated:
        """By uniformisation, in which no term is negative, so a small loss keeps its digits."""
        by_jumps, by_squaring = self.costs(duration)
        if by_jumps <= by_squaring:
            return self._uniformised(before, duration)
        doublings = max(math.ceil(math.log2(self.pace * duration)), 0)
        matrix, stays = self._uniformised(np.eye(self.size), duration / 2**doublings)
        stay = stays @ before
        for _ in range(doublings):
            matrix[matrix < 1e-100] = 0  # subnormal products are slow
            stay, matrix = stay + matrix @ stay, matrix @ matrix
        return Propagated(matrix @ before, stay)

    def _uniformised(self, current: np.ndarray, duration: float) -> Propagated:
        chances = poisson_chances(self.pace * duration)
        later = np.cumsum(chances[::-1])[::-1] - chances
        after, stay = np.zeros((2, *current.shape))
        for chance, more in zip(chances, later, strict=True):
            if chance > 1e-30:
                after += chance * current
                stay += more * current
            else:
                stay += current if more > 0.5 else 0
            current = self._jump @ current
        return Propagated(after, stay / self.pace)

    def losses(self, flow: Propagated) -> np.ndarray:
        """The probability that left by each exit."""
        return flow.stay[self._exits[0]] * self.rates[self._exits]

    def beyond(self, exits: np.ndarray, wanted: int) -> tuple[np.ndarray, np.ndarray]:
        """The states past some exits and their rates, and further layers up to `wanted` states."""
        chain, (source, reaction) = self.chain, (each[exits] for each in self._exits)
        seen, states = set(self.keys.tolist()), self.states
        found: list[np.ndarray] = []
        rates_found = []
        while len(source) and sum(map(len, found)) < wanted:
            keys, first = np.unique(
                self._key(states)[source] + self._shifts[reaction], return_index=True
            )
            fresh = first[[key not in seen for key in keys.tolist()]][:wanted]
            seen.update(keys.tolist())
            origins, reaction = states[source[fresh]], reaction[fresh]
            states = origins + chain.changes[reaction]
            rates = chain.read(chain.laws, states)
            if not found:
                # Further out, a fault is an error only once probability gets there.
                refuse_negative_counts(chain, origins, reaction, states)
                refuse_bad_rates(chain, states, rates)
            sound = (states >= 0).all(1) & (np.isfinite(rates) & (rates >= 0)).all(1)
            found.append(states := states[sound])
            rates_found.append(rates := rates[sound])
            source, reaction = np.nonzero(rates)
        return np.concatenate(found), np.concatenate(rates_found)


def poisson_chances(mean: float) -> np.ndarray:
    """Up to a tail of 1e-20. Ratios from the mode keep more digits than logarithms would."""
    mode, reach = int(mean), math.ceil(mean + 10 * math.sqrt(mean) + 20)
    falling = np.cumprod(np.arange(mode, 0, -1) / mean)[::-1]
    chances = np.concatenate([falling, [1], np.cumprod(mean / np.arange(mode + 1, reach))])
    return chances / chances.sum()


def refuse_bad_rates(chain: Chain, states: np.ndarray, rates: np.ndarray) -> None:
    """Raise for a propensity that is negative or not finite."""
    if (bad := ~(np.isfinite(rates) & (rates >= 0))).any():
        row, reaction = np.argwhere(bad)[0]
        raise ModelError(
            f"the propensity of reaction {chain.labels[reaction]!r} is {rates[row, reaction]:g} "
            f"in a state that the model reaches: {chain.describe(states[row])}"
        )


def refuse_negative_counts(
    chain: Chain, origins: np.ndarray, reactions: np.ndarray, states: np.ndarray
) -> None:
    """Raise for a jump, from one of the `origins`, to a state with a negative count."""
    if (states < 0).any():
        row, column = np.argwhere(states < 0)[0]
        raise ModelError(
            f"reaction {chain.labels[reactions[row]]!r} makes {chain.species[column]!r} negative "
            f"from a state that the model reaches: {chain.describe(origins[row])}"
        )


class StateChances(NamedTuple):
    """Each state's chance is right to within `error`, and so is that of any set of states."""

    states: np.ndarray
    chances: np.ndarray
    error: float


class MasterEquation:
    """A chain's master equation, solved on a finite set of states to within a tolerance."""

    def __init__(self, chain: Chain, tolerance: float, max_states: int) -> None:
        if len(chain.laws) > _MOST_REACTIONS:
            raise NoReferenceError(
                f"the state space is too large: the network has {len(chain.laws):,} reactions, and "
                f"the master equation is solved for up to {_MOST_REACTIONS}"
            )
        self.tolerance, self.most_work = tolerance, max_states * WORK_FOR_A_STATE
        width = sum(chain.changes.shape)
        self.most_states = max(
            max_states * _NUMBERS_FOR_A_STATE // max(width, _NUMBERS_FOR_A_STATE), 1
        )
        self.projection, self.chances = Projection.at_start(chain), np.ones(1)
        self.error = self.work = 0.0

    def solve(self, times: np.ndarray) -> Iterator[StateChances]:
        """`times` count from the start."""
        now = 0.0
        for index, output in enumerate(times):
            while now < output:
                self._refuse_too_much_work(times[-1] - now, len(times) - index)
                end = min(output, now + self._longest_step(output - now))
                now = end if self._try(end - now, (end - now) / times[-1]) else now
            yield StateChances(self.projection.states, self.chances, self.error)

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
        self.error += losses.sum() + ROUNDING_IN_A_JUMP * (projection.pace * duration + 1)
        self.chances = flow.after
        visited = self._visited(flow, allowed)
        if visited.mean() < 0.5 or 2 * projection.outflow[visited].max() < projection.pace:
            self._change(visited, None)
        return True

    def _visited(self, flow: Propagated, allowed: float) -> np.ndarray:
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
                    "states. Try an earlier end or smaller counts, or raise ",
                    Argument("max_states"),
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
            raise LongRunError(
                "the state space is too large for so long a run: at least "
                f"{projection.size:,} states, over about {projection.pace * remaining:.0g} "
                "jumps. Try an earlier end or smaller counts, or raise ",
                Argument("max_states"),
            )
