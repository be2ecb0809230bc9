"""A fixed set of states: all that a chain reaches while no count is over its limit.

The stationary law and derivatives need one set for all times. A jump past a limit is left out, and
the solvers count how often it would have happened.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsim.model.errors import Argument
from jaxsim.model.evaluation import evaluate
from jaxsim.validation.references.chain import Chain, Nearby, NoReferenceError
from jaxsim.validation.references.master import refuse_bad_rates, refuse_negative_counts

_WIDEST_BAND = 100  # beyond it, a sparse factorisation is quicker
_NUMBERS_FOR_A_STATE = 100
_ELIMINATION_FOR_A_STATE = 3e5


class Rates(NamedTuple):
    """The rates of a space's jumps."""

    inside: np.ndarray  # (1 + parameters, jumps): the rates, and their derivatives
    exits: np.ndarray


class TooManyStatesError(NoReferenceError):
    """The limits hold more states than are allowed."""


class NewJumpsError(NoReferenceError):
    """A jump that a space lacks has a rate at other values of the parameters."""


def next_limit(count: float) -> int:
    """The first of 1, 2, 3, 4, 6, 8, 12, ... above the count, so that spaces can be shared."""
    power = 1 << max(int(count).bit_length() - 1, 0)
    return next(each for each in (power, power * 3 // 2, 2 * power) if each > count)


class Space:
    """The states within `limits`, in an order that makes the matrix of jumps a narrow band."""

    def __init__(self, chain: Chain, limits: np.ndarray, max_states: int) -> None:
        from scipy import sparse
        from scipy.sparse import csgraph

        self.chain, self.limits, self.max_states = chain, limits, max_states
        states, find = _candidates(chain, limits, max_states)
        rates = chain.read(chain.laws, states).T
        reaction, source = np.nonzero(rates)
        target, start = find(states[source] + chain.changes[reaction]), find(chain.start[None])[0]
        pairs = source[target >= 0], target[target >= 0]
        graph = sparse.csr_array((np.ones(len(pairs[0])), pairs), (len(states),) * 2)
        reached = np.zeros(len(states), bool)
        reached[csgraph.breadth_first_order(graph, start, return_predecessors=False)] = True
        number, used = np.append(np.cumsum(reached) - 1, -1), reached[source]
        reaction, source, target = reaction[used], number[source[used]], number[target[used]]
        self.states, self.start, self.size = states[reached], number[start], int(reached.sum())
        refuse_bad_rates(chain, self.states, rates.T[reached])
        inside, origins = target >= 0, self.states[source[target < 0]]
        beyond = origins + chain.changes[reaction[~inside]]
        refuse_negative_counts(chain, origins, reaction[~inside], beyond)

        self.passing = self.states[:, len(chain.species) :].any(1)  # within a burst
        self.source, self.target = source[inside], target[inside]
        self.exit_source, self.exit_columns = source[~inside], beyond > limits
        places = reaction * self.size + source
        self._inside, self._exits = places[inside], places[~inside]
        self._idle = np.flatnonzero(rates[:, reached] == 0)
        self._reactions = reaction[inside], reaction[~inside]
        self._own_rates = [rates[:, reached].take(each) for each in (self._inside, self._exits)]
        self._own_constants = chain.read(chain.rate_constants[0], chain.start[None])[0]
        moves = self.target - self.source
        self._below, self._above = int(moves.max(initial=0)), int(-moves.min(initial=0))
        self.elimination = self.size * self._below * self._above  # roughly its operations
        if self.size > max_states or self.elimination > _ELIMINATION_FOR_A_STATE * max_states:
            raise _too_large(chain, limits)
        self._height = 2 * self._below + self._above + 1
        self._in_band = self.source * self._height + self._below + self._above + moves
        jumps = np.arange(len(moves))
        ends = np.r_[self.target, self.source], np.r_[jumps, jumps]
        signs = np.repeat([1.0, -1.0], len(moves))
        # Times the flow along each jump, this is each state's net gain.
        self.incidence = sparse.csr_array((signs, ends), (self.size, len(moves)))
        self.pins: np.ndarray | None = None  # where the last stationary solve was anchored

    @functools.cached_property
    def classes(self) -> list[np.ndarray]:
        """The closed classes: the sets of states that lead to each other and to no other."""
        from scipy import sparse
        from scipy.sparse import csgraph

        pairs = (np.ones(len(self.source)), (self.source, self.target))
        graph = sparse.csr_array(pairs, (self.size,) * 2)
        count, labels = csgraph.connected_components(graph, connection="strong")
        closed = np.ones(count, bool)
        closed[labels[self.source[labels[self.source] != labels[self.target]]]] = False
        members = np.flatnonzero(closed[labels])
        members = members[np.argsort(labels[members], kind="stable")]
        return np.split(members, np.flatnonzero(np.diff(labels[members])) + 1)

    def rates(self, near: Nearby, check: bool = True) -> Rates:
        """At other values than the chain's own, which must allow no further jumps."""
        chain, (constants, others) = self.chain, self.chain.rate_constants
        if not check and others.isdisjoint(near.batched) and self._own_constants.all():
            # As with mass action, the values only scale each law.
            found = np.empty((1 + 2 * len(near.steps), len(constants)))
            for column, constant in enumerate(constants):
                found[:, column] = evaluate(constant, near.values, 0)
            scales = near.with_slopes(found) / self._own_constants
            if scales[0].min(initial=0) >= 0:
                inside = scales.take(self._reactions[0], 1)
                inside *= self._own_rates[0]
                return Rates(inside, scales[0, self._reactions[1]] * self._own_rates[1])
        read = chain.read_nearby(chain.laws, self.states, near)
        flat = read.reshape(len(read), -1)
        if not (flat[0].min(initial=0) >= 0 and flat[0].max(initial=0) < np.inf):
            refuse_bad_rates(chain, self.states, read[0].T)
        if flat[0].take(self._idle).any():
            raise NewJumpsError("the space was made for other values")
        inside, size = flat.take(self._inside, 1), len(near.steps)
        if check and size:
            above, below = inside[1 : size + 1] - inside[0], inside[0] - inside[size + 1 :]
            smooth = np.abs(above - below) <= 1e-2 * np.abs(above + below) + 1e-8 * inside[0]
            faults = np.r_[self._idle[flat[:, self._idle].any(0)], self._inside[~smooth.all(0)]]
            if len(faults):
                reaction, state = divmod(faults[0], self.size)
                raise NoReferenceError(
                    f"there is no derivative at these values: where "
                    f"{chain.describe(self.states[state])}, the least change switches on the law "
                    f"of {chain.labels[reaction]!r}, or makes it jump or bend"
                )
        return Rates(near.with_slopes(inside), flat[0, self._exits])

    def outflow(self, rates: np.ndarray) -> np.ndarray:
        return np.bincount(self.source, rates, self.size).astype(float)

    def escapes(self, rates: Rates, stay: np.ndarray) -> np.ndarray:
        """How many jumps would pass each limit, given the time spent in each state."""
        return np.abs(stay[self.exit_source] * rates.exits) @ self.exit_columns

    def factor(self, rates: np.ndarray, diagonal: np.ndarray) -> Callable[..., np.ndarray]:
        """A solver for the matrix with this diagonal, less the rates from column to row.

        It takes columns, and whether to transpose. A singular matrix gives no finite answer.
        """
        from scipy import sparse
        from scipy.linalg import get_lapack_funcs
        from scipy.sparse.linalg import splu

        below, above = self._below, self._above
        if min(below, above) <= _WIDEST_BAND and self._height * self.size < 3e7:
            band = np.bincount(self._in_band, -rates, self._height * self.size)
            band = band.astype(diagonal.dtype, copy=False).reshape(self.size, -1).T
            band[below + above] = diagonal
            factor, solve = get_lapack_funcs(("gbtrf", "gbtrs"), (band,))
            factors, pivots, _ = factor(band, below, above, overwrite_ab=True)
            return lambda x, transpose=False: solve(factors, below, above, x, pivots, transpose)[0]
        moves = sparse.csc_array((rates, (self.target, self.source)), (self.size,) * 2)
        try:
            found = splu((sparse.diags_array(diagonal) - moves).tocsc(), "MMD_AT_PLUS_A", 0.01)
        except RuntimeError:
            return lambda x, transpose=False: x * np.nan
        return lambda x, transpose=False: found.solve(x, "T" if transpose else "N")

    def wider(self, escapes: np.ndarray, allowed: float) -> np.ndarray:
        """The limits, raised where too much escapes. NaN counts as too much."""
        raised = self.exit_columns.any(0) & ~(escapes <= allowed / len(escapes))
        return np.where(raised, list(map(next_limit, self.limits)), self.limits)


def _candidates(
    chain: Chain, limits: np.ndarray, max_states: int
) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The states within the limits that keep the conservation laws, and a look-up of their rows."""
    changes, free = chain.changes.astype(float), list[int]()
    for column in np.argsort(limits, kind="stable"):
        if changes[:, column].any() and np.linalg.matrix_rank(changes[:, [column, *free]]) > len(
            free
        ):
            free.insert(0, column)
    shape = [int(limits[column]) + 1 for column in free]
    if math.prod(shape) * sum(changes.shape) > _NUMBERS_FOR_A_STATE * max_states:
        raise _too_large(chain, limits)
    grid = np.indices(shape).reshape(len(free), math.prod(shape)).T
    real = chain.start + (grid - chain.start[free]) @ np.linalg.pinv(changes[:, free]) @ changes
    states = real.round().astype(np.int64)

    def within(states: np.ndarray) -> np.ndarray:
        return np.asarray(((states >= 0) & (states <= limits)).all(1))

    kept = within(states) & (np.abs(real - states) < 1e-4).all(1)
    rows = np.where(kept, np.cumsum(kept) - 1, -1)
    strides = np.array([math.prod(shape[i + 1 :]) for i in range(len(free))], np.int64)
    return states[kept], lambda x: np.where(
        within(x), rows.take(x[:, free] @ strides, mode="clip"), -1
    )


def _too_large(chain: Chain, limits: np.ndarray) -> TooManyStatesError:
    return TooManyStatesError(
        f"the state space is too large, with counts up to {chain.describe(limits)}. Try smaller "
        "counts, or raise ",
        Argument("max_states"),
    )
