"""The stationary law on a fixed set of states, and its derivatives.

With the generator A, the law solves A p = 0. Removing probability at a rate c from one state, the
pin, makes the matrix regular: (c e e' - A) x = c e gives x = p / p[pin]. The same factors give each
derivative, from (c e e' - A) dx = dA x. With a pin in each closed class, they also give the chance
of ending in each.
"""

from typing import NamedTuple

import numpy as np

from jaxsim.validation.references.chain import NoReferenceError
from jaxsim.validation.references.linear import is_affine
from jaxsim.validation.references.master import ROUNDING_IN_A_JUMP
from jaxsim.validation.references.space import Rates, Space

_RAREST_PIN = 100  # how many times more often another state may be visited
_FAR = 1000  # times the limits
_MOST_DRIFTS = 20_000


class Solved(NamedTuple):
    """The law at one time."""

    chances: np.ndarray  # (1 + parameters, states): the chances, and their derivatives
    escapes: np.ndarray  # the error that each limit causes
    rounding: float  # the error of the arithmetic
    least: float = 0  # a chance below this may have no correct digit


def stationary(space: Space, rates: Rates, check: bool = True) -> Solved:
    """The law that the chain tends to from its start. Its errors are NaN without `check`."""
    outflow, classes = space.outflow(rates.inside[0]), space.classes
    pace = np.where(outflow > 0, outflow, 1)

    def with_slopes(source: np.ndarray) -> np.ndarray:
        found = np.empty((len(rates.inside), space.size))
        found[0] = solve(source)
        if len(found) > 1:
            leaving = found[0].take(space.source)
            found[1:] = solve(
                np.array([space.incidence @ (x * leaving) for x in rates.inside[1:]]).T
            ).T
        return found

    for fresh in (space.pins is None, True):
        if fresh:
            # A little loss from every state gives a rough law, wherever the likely states are.
            visits = pace * space.factor(rates.inside[0], outflow + 1e-11 * pace)(pace)
            space.pins = np.array([each[visits[each].argmax()] for each in classes])
        pins, removal = np.asarray(space.pins), np.zeros(space.size)
        removal[pins] = pace[pins]
        solve = space.factor(rates.inside[0], outflow + removal)
        stays = with_slopes(removal)
        visits = stays[0] * pace
        if fresh or visits.min() >= 0 and visits.max() < _RAREST_PIN * pace[pins].max():
            break
    timed = stays * ~space.passing
    start = np.zeros(space.size)
    start[space.start] = 1
    if len(classes) == 1:
        totals = timed.sum(1, keepdims=True)
        chances, flux = timed / totals[0], stays[0] / totals[0]
        chances[1:] -= chances[0] * totals[1:] / totals[0]
    else:
        weights = with_slopes(start)[:, pins] * pace[pins]
        chances, flux = np.zeros_like(stays), np.zeros(space.size)
        for own, weight in zip(classes, weights.T, strict=True):
            totals = timed[:, own].sum(1)
            chances[:, own] = timed[:, own] * weight[0] / totals[0]
            relative = (weight[1:] - weight[0] * totals[1:] / totals[0]) / totals[0]
            chances[1:, own] += relative[:, None] * timed[0, own]
            flux[own] = stays[0, own] * weight[0] / totals[0]
    if not check:
        return Solved(chances, np.full(len(space.limits), np.nan), np.nan)
    # A jump that is left out, or rounded, misplaces probability until the chain is back at a pin.
    waits, jumps = np.abs(solve(np.column_stack([~space.passing, pace]), True)).T
    closed = np.concatenate(classes)
    stay = flux * waits[closed].max() + (0 if space.start in closed else np.abs(solve(start)))
    most_jumps = jumps[closed].max() if len(classes) == 1 else jumps.max()
    return Solved(chances, space.escapes(rates, stay), ROUNDING_IN_A_JUMP * most_jumps)


def require_return(space: Space, values: dict, chances: np.ndarray) -> None:
    """Refuse a chain whose mean field, from far beyond the limits, does not come back.

    However little escapes, it would gather out there in the end. A linear network has no such trap.
    """
    from scipy.integrate import solve_ivp

    chain, leaking = space.chain, space.exit_columns.any(0)
    laws = [law for law, _ in chain.mean_field]
    if not leaking.any() or all(is_affine(law, chain.species) for law in laws):
        return
    changes, calls = np.array([change for _, change in chain.mean_field], float), 0

    def drift(time: float, counts: np.ndarray) -> np.ndarray:
        nonlocal calls
        calls += 1
        if calls > _MOST_DRIFTS or not counts.max() < 1e15:
            raise OverflowError
        rates = chain.read(laws, counts.clip(0)[None], values=values)[0]
        return np.where(rates > 0, rates, 0) @ changes

    def outside(time: float, counts: np.ndarray) -> float:
        return (counts - space.limits)[leaking].max()

    outside.terminal = True  # type: ignore[attr-defined]
    usual = chances @ space.states
    # Each leaking species and all of them, moved in a way that keeps the conservation laws.
    aims = np.diag(_FAR * space.limits)[leaking]
    moves = np.unique(np.vstack([aims, aims.sum(0)]), axis=0) @ np.linalg.pinv(changes) @ changes
    for move in moves:
        falling = move < -1e-6
        far, calls = usual + move * np.min(usual[falling] / -move[falling], initial=1), 0
        try:
            returns = (
                outside(0, far) <= 0
                or solve_ivp(drift, (0, 1e18), far, "LSODA", events=outside).status == 1
            )
        except OverflowError:
            returns = False
        if not returns:
            raise NoReferenceError(
                f"no stationary law was found: counts do not come back from "
                f"{chain.describe(far.round().astype(np.int64))}, so they grow without end or "
                "have a second, distant mode. Try a finite time"
            )
