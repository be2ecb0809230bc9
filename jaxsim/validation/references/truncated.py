"""The master equation on a fixed set of states, with its derivatives by parameters.

The derivatives s of the chances p obey s' = A s + dA p, and are solved along with p' = A p.
"""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxsim.model.errors import Argument
from jaxsim.validation.references.chain import Chain, Nearby, NoReferenceError
from jaxsim.validation.references.master import (
    ROUNDING_IN_A_JUMP,
    WORK_FOR_A_STATE,
    poisson_chances,
)
from jaxsim.validation.references.space import Rates, Space, TooManyStatesError
from jaxsim.validation.references.stationary import Solved, require_return, stationary

if TYPE_CHECKING:
    pass

_MOST_JUMPS = 5000  # between two outputs; implicit steps are quicker beyond
_MOST_ROUNDING = 1e-5


class Law(NamedTuple):
    """`Solved`, with a leading axis for the times."""

    chances: np.ndarray
    escapes: np.ndarray
    rounding: np.ndarray
    least: np.ndarray

    @property
    def error(self) -> np.ndarray:
        return self.escapes.sum(1) + self.rounding


def solve_truncated(
    chain: Chain, near: Nearby, times: np.ndarray, tolerance: float, max_states: int
) -> tuple[Space, Law]:
    """Raise the limits until they cause less error than `tolerance`. Times count from the start."""
    limits = np.maximum(chain.start, 1)
    while True:
        try:
            space = Space(chain, limits, max_states)
        except TooManyStatesError as error:
            if times[-1] < np.inf:
                raise
            raise NoReferenceError(
                "no stationary law was found: either counts grow without end, or ", error.message
            ) from None
        law = solve_on(space, space.rates(near), times)
        limits = space.wider(law.escapes.max(0), tolerance / 4)
        if (limits == space.limits).all():
            require_sound(space, near, times, law)
            return space, law._replace(chances=_not_negative(law.chances))


def _not_negative(chances: np.ndarray) -> np.ndarray:
    chances[:, 0] = chances[:, 0].clip(0)
    return chances


def solve_on(space: Space, rates: Rates, times: np.ndarray, check: bool = True) -> Law:
    """The law at sorted times, of which the last may be infinite."""
    with np.errstate(all="ignore"):
        found = list(_in_time(space, rates, times[times < np.inf])) if times[0] < np.inf else []
        if len(found) < len(times):
            found += [stationary(space, rates, check)] * (len(times) - len(found))
    return Law(*map(np.array, zip(*found, strict=True)))


def require_sound(space: Space, near: Nearby, times: np.ndarray, law: Law) -> None:
    """Refuse a law that may be wrong although little escapes from its states."""
    if not (law.rounding.max() < _MOST_ROUNDING and np.isfinite(law.chances).all()):
        raise NoReferenceError(
            "the network takes too many jumps to settle, or to switch between its modes, for "
            "double precision to weigh them. Try an earlier time"
        )
    if times[-1] == np.inf:
        require_return(space, near.member(0), law.chances[-1, 0])


def _in_time(space: Space, rates: Rates, times: np.ndarray) -> Iterator[Solved]:
    flow = _Flow(space, rates.inside)
    chances, stay = np.zeros((len(rates.inside), space.size)), np.zeros(space.size)
    chances[0, space.start], rounding, least = 1, 0.0, 0.0
    durations = np.diff(times, prepend=0)
    jumps = flow.pace * durations
    flow.spend(jumps[jumps <= _MOST_JUMPS].sum() * (3 * flow.jump.nnz + 8000))
    for duration in durations:
        if duration:
            advance = flow.by_jumps if flow.pace * duration <= _MOST_JUMPS else flow.by_steps
            chances, more, error = advance(chances, duration)
            chances, stay, rounding = chances * ~space.passing, stay + more, rounding + error
            least = least if advance == flow.by_jumps else max(least, error, 1e-12)
        yield Solved(chances, space.escapes(rates, stay), rounding, least)


class _Flow:
    """Advances chances and derivatives. It also gives the time in each state, and the error."""

    def __init__(self, space: Space, rates: np.ndarray) -> None:
        from scipy import sparse

        self.space, self.rates, self.outflow = space, rates[0], space.outflow(rates[0])
        self.allowance = WORK_FOR_A_STATE * space.max_states
        self.pace = float(self.outflow[~space.passing].max()) or 1.0
        jumps = np.arange(len(space.source)), space.source
        blocks = [
            space.incidence @ sparse.csr_array((row, jumps), space.incidence.shape[::-1])
            for row in rates
        ]
        grid = [[None] * len(blocks) for _ in blocks]
        for index, block in enumerate(blocks):
            grid[index][0], grid[index][index] = block, blocks[0]
        self.generator: sparse.csr_array = sparse.block_array(grid, format="csr")
        self.passing = np.flatnonzero(np.tile(space.passing, len(rates)))
        self.jump = sparse.eye_array(rates.shape[0] * space.size, format="csr")
        self.jump += self.generator / self.pace
        if len(self.passing):
            from scipy.sparse.linalg import splu

            self.entering = self.generator[self.passing]
            self.bursts = splu(-self.entering[:, self.passing].tocsc(), diag_pivot_thresh=0)

    def spend(self, nanoseconds: float) -> None:
        """Refuse work that is forecast to be more than is left."""
        self.allowance -= nanoseconds
        if self.allowance < 0:
            raise NoReferenceError(
                f"the state space is too large for so long a run: at least {self.space.size:,} "
                "states. Try an earlier end or smaller counts, or raise ",
                Argument("max_states"),
            )

    def by_jumps(self, before: np.ndarray, duration: float) -> tuple[np.ndarray, np.ndarray, float]:
        """By uniformisation, which keeps the digits of the smallest chances."""
        weights, size = poisson_chances(self.pace * duration), self.space.size
        later = np.append(np.cumsum(weights[:0:-1])[::-1], 0)
        current, after, stay = before.flatten(), np.zeros(before.size), np.zeros(size)
        for weight, more in zip(weights.tolist(), later.tolist(), strict=True):
            if len(self.passing):
                current[self.passing] = 0
                current[self.passing] = self.bursts.solve(self.entering @ current)
            if weight > 1e-60:
                after += weight * current
            stay += more * current[:size]
            current = self.jump @ current
        return after.reshape(before.shape), stay / self.pace, ROUNDING_IN_A_JUMP * len(weights)

    def by_steps(self, before: np.ndarray, duration: float) -> tuple[np.ndarray, np.ndarray, float]:
        """By implicit steps, which are halved until that changes little more than rounding."""
        rounding = ROUNDING_IN_A_JUMP * self.pace * duration
        last, steps, space = np.inf, 4, self.space
        solve = 2e4 + 200 * space.size + 20 * math.sqrt(space.elimination * space.size)
        while True:
            self.spend(4 * space.elimination + steps * len(before) * solve)
            after, stay = self._pade(before, duration / steps, steps)
            change = np.abs(after[0] - last).sum()
            if change < 1e-10 + 10 * rounding:
                return after, stay, change + rounding
            last, steps = after[0], 2 * steps

    def _pade(self, current: np.ndarray, step: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
        space, (poles, residues) = self.space, _partial_fractions()
        timed, stay = ~space.passing, np.zeros(space.size)
        solvers = [space.factor(self.rates, self.outflow + x / step * timed) for x in poles]
        slopes = self.generator[space.size :, : space.size]
        for _ in range(steps):
            source, current = (current * timed).astype(complex), np.zeros(current.shape)
            for pole, residue, solve in zip(poles, residues, solvers, strict=True):
                found = np.empty_like(source)
                found[0] = solve(source[0])
                if len(found) > 1:
                    pushed = (slopes @ found[0]).reshape(-1, space.size)
                    found[1:] = solve((source[1:] + pushed).T).T
                current += (residue / step * found).real
                stay += (residue / pole * found[0]).real
        return current * timed, stay


@functools.cache
def _partial_fractions() -> tuple[np.ndarray, np.ndarray]:
    """Padé's (3, 4) approximant of exp(z), as the real part of a sum of residue / (pole - z)."""
    above, below = (
        np.polynomial.Polynomial(
            [math.comb(n, k) / math.perm(7, k) * sign**k for k in range(n + 1)]
        )
        for n, sign in ((3, 1), (4, -1))
    )
    poles = below.roots()[below.roots().imag > 0]
    residues = above(poles) / below.deriv()(poles)
    return poles, residues / (residues / poles).real.sum()
