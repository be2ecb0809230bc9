"""A finite set of a chain's states. Probability that leaves it is lost, and is counted."""

import math
from typing import NamedTuple

import numpy as np

from jaxsim.model.errors import ModelError
from jaxsim.validation.references.chain import Chain

_MOST_DENSE_STATES = 2000


class Flow(NamedTuple):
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
        _refuse_bad_rates(chain, states, rates)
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

    def advance(self, before: np.ndarray, duration: float) -> Flow:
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
        return Flow(matrix @ before, stay)

    def _uniformised(self, current: np.ndarray, duration: float) -> Flow:
        chances = _poisson(self.pace * duration)
        later = np.cumsum(chances[::-1])[::-1] - chances
        after, stay = np.zeros((2, *current.shape))
        for chance, more in zip(chances, later, strict=True):
            if chance > 1e-30:
                after += chance * current
                stay += more * current
            else:
                stay += current if more > 0.5 else 0
            current = self._jump @ current
        return Flow(after, stay / self.pace)

    def losses(self, flow: Flow) -> np.ndarray:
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
                _refuse_negative_counts(chain, origins, reaction, states)
                _refuse_bad_rates(chain, states, rates)
            sound = (states >= 0).all(1) & (np.isfinite(rates) & (rates >= 0)).all(1)
            found.append(states := states[sound])
            rates_found.append(rates := rates[sound])
            source, reaction = np.nonzero(rates)
        return np.concatenate(found), np.concatenate(rates_found)


def _poisson(mean: float) -> np.ndarray:
    """Up to a tail of 1e-20. Ratios from the mode keep more digits than logarithms would."""
    mode, reach = int(mean), math.ceil(mean + 10 * math.sqrt(mean) + 20)
    falling = np.cumprod(np.arange(mode, 0, -1) / mean)[::-1]
    chances = np.concatenate([falling, [1], np.cumprod(mean / np.arange(mode + 1, reach))])
    return chances / chances.sum()


def _refuse_bad_rates(chain: Chain, states: np.ndarray, rates: np.ndarray) -> None:
    for row, reaction in np.argwhere(~(np.isfinite(rates) & (rates >= 0)))[:1]:
        raise ModelError(
            f"the propensity of reaction {chain.labels[reaction]!r} is {rates[row, reaction]:g} "
            f"in a state that the model reaches: {chain.describe(states[row])}"
        )


def _refuse_negative_counts(
    chain: Chain, origins: np.ndarray, reactions: np.ndarray, states: np.ndarray
) -> None:
    for row, column in np.argwhere(states < 0)[:1]:
        raise ModelError(
            f"reaction {chain.labels[reactions[row]]!r} makes {chain.species[column]!r} negative "
            f"from a state that the model reaches: {chain.describe(origins[row])}"
        )
