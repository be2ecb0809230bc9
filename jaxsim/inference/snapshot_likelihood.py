"""The likelihood of cells' counts, by the master equation.

Cells are independent. With the capture efficiency c, one that shows y molecules has the chance
sum over x of p(x) Binomial(y | x, c), where p is the law at its time, summed over other species.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxsim.fitting.bounds import Bounds
from jaxsim.inference.cell_counts import MISSING, Cells
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.model.values import Array
from jaxsim.validation.conservation import conservation_laws
from jaxsim.validation.references.chain import Chain, Nearby, burst_sizes, nearby
from jaxsim.validation.references.space import NewJumpsError, Space, next_limit
from jaxsim.validation.references.truncated import Law, require_sound, solve_on

if TYPE_CHECKING:
    from scipy import sparse

_NO_CHANCE = 1e-280
_TRUNCATION = 1e-4  # of the least likely cell's chance
_MOST_WEIGHTS = 50_000_000
_EDGE = 1e-9


class Marginal(NamedTuple):
    """The distinct counts of the observed species in a space."""

    counts: np.ndarray
    summing: "sparse.csr_array"  # (counts, states)
    rows: np.ndarray  # an array over all counts within the limits: its row, or -1


class Family:
    """A network over the bounds of its free parameters. All genes share its sets of states."""

    def __init__(
        self,
        model: Network,
        given: Mapping[str, Array],
        bounds: Bounds,
        species: tuple[str, ...],
        t0: float,
        max_states: int,
    ) -> None:
        self.model, self.given, self.bounds, self.species = model, given, bounds, species
        self.t0, self.max_states = t0, max_states
        self.of_model = np.array([name in model.params for name in bounds.names])
        self.observed = [model._definition.species.index(name) for name in species]
        # A rate of exactly zero would cut states off.
        self._margin = np.where(bounds.low > 0, 0, _EDGE)
        near = self.at(np.full(len(bounds.names), 0.5))[0]
        self.chain = Chain(model, near.member(0))
        self.chain.require_continuous(near.batched)
        # A gene's states are few. Any other unobserved species has limits that no count suggests.
        few = {x for law in conservation_laws(model) for x in law if _is_one(law, near.member(0))}
        self.has_unseen = bool({*model.species} - few - {*species})
        self._spaces: dict[tuple[int, ...], tuple[Space, Marginal]] = {}

    def at(self, point: np.ndarray) -> tuple[Nearby, float | None]:
        """The model's values at a point of the unit cube, and the capture efficiency if free."""
        values = self.bounds.values(np.maximum(point, self._margin)).tolist()
        free = dict(zip(self.bounds.names, values, strict=True))
        capture = None if self.of_model.all() else min(free.pop("capture"), 1 - _EDGE)
        return nearby(self.model._definition, self.given, free, self.t0), capture

    def solve(
        self, near: Nearby, limits: np.ndarray, times: np.ndarray, check: bool
    ) -> tuple[Space, Marginal, Law]:
        """The law within the limits."""
        key = tuple(limits.tolist())
        if not all(size.is_geometric for size in self.chain.bursts.values()):
            sizes = burst_sizes(self.model._definition, near.member(0))
            key += tuple(size.reach for size in sizes.values())
        if key not in self._spaces:
            space = Space(Chain(self.model, near.member(0)), limits, self.max_states)
            self._spaces[key] = space, self._marginal(space)
        space, marginal = self._spaces[key]
        try:
            return space, marginal, solve_on(space, space.rates(near, False), times, check)
        except NewJumpsError:
            del self._spaces[key]
            return self.solve(near, limits, times, check)

    def _marginal(self, space: Space) -> Marginal:
        from scipy import sparse

        states, shape = space.states[:, self.observed], space.limits[self.observed] + 1
        if np.prod(shape, dtype=float) > _MOST_WEIGHTS:
            raise ModelError("the observed species have too many combinations of counts")
        codes, place = np.unique(np.ravel_multi_index(states.T, shape), return_inverse=True)
        rows = np.full(shape, -1)
        rows.flat[codes] = np.arange(len(codes))
        summing = sparse.csr_array((np.ones(space.size), (place, np.arange(space.size))))
        return Marginal(np.column_stack(np.unravel_index(codes, shape)), summing, rows)


def _is_one(law: Mapping[str, int], values: Mapping[str, Array]) -> bool:
    """Whether a conservation law says that there is one molecule of all its species."""
    return min(law.values()) > 0 and sum(w * float(values[x]) for x, w in law.items()) <= 1


class Evaluated(NamedTuple):
    """The loss at a point of the unit cube, which is minus twice the log-likelihood."""

    point: np.ndarray
    loss: float
    gradient: np.ndarray
    information: np.ndarray  # twice the sum of the outer products of the cells' scores
    chances: np.ndarray  # of each distinct observation


class Likelihood:
    """One gene's. It is right only at a point where `widen` leaves the `limits` as they are."""

    def __init__(self, family: Family, cells: Cells) -> None:
        self.family, self.cells, self.size = family, cells, int(cells.weights.sum())
        self.times, starts = np.unique(cells.times, return_index=True)
        self._parts = list(map(slice, starts, [*starts[1:], None]))
        self._direct = (cells.capture == 1).all() and (cells.counts != MISSING).all()
        self._thinning: tuple[object, float | None, np.ndarray, np.ndarray] | None = None
        self.limits = np.maximum(family.chain.start, 1)
        highest = np.maximum(cells.counts.max(0), 0)
        typical = cells.weights @ cells.capture / self.size
        for column, count in zip(family.observed, highest / typical, strict=True):
            self.limits[column] = max(self.limits[column], next_limit(1.3 * count + 4))

    def __call__(self, point: np.ndarray) -> Evaluated:
        near, capture = self.family.at(point)
        _, marginal, law = self.family.solve(near, self.limits, self.times, False)
        return self._evaluate(point, capture, marginal, law)

    def _evaluate(
        self, point: np.ndarray, capture: float | None, marginal: Marginal, law: Law
    ) -> Evaluated:
        family, cells = self.family, self.cells
        found = np.empty((len(cells.weights), 1 + len(point)))
        own = np.append(True, family.of_model)
        for part, chances in zip(self._parts, law.chances, strict=True):
            summed = marginal.summing @ chances.T
            if self._direct and capture is None:
                rows = marginal.rows[tuple(cells.counts[part].T)]
                found[part] = summed[rows] * (rows >= 0)[:, None]
                continue
            weights, slopes = self._thinned(marginal, capture)
            found[part, own] = weights[part] @ summed
            if capture is not None:
                found[part, ~own] = slopes[part] @ summed[:, :1]
        chances = np.maximum(found[:, 0], _NO_CHANCE)
        scale = (chances > _NO_CHANCE) / chances
        with np.errstate(all="ignore"):
            scores = found[:, 1:] * scale[:, None] * family.bounds.slopes(point)
            information = 2 * (scores.T * cells.weights) @ scores
        loss = -2 * cells.weights @ np.log(chances) if np.isfinite(information).all() else np.inf
        return Evaluated(point, float(loss), -2 * cells.weights @ scores, information, chances)

    def _thinned(self, marginal: Marginal, capture: float | None) -> tuple[np.ndarray, np.ndarray]:
        """The chance of each observation from each true count, and its slope by a free capture."""
        if self._thinning and self._thinning[0] is marginal and self._thinning[1] == capture:
            return self._thinning[2:]
        cells = self.cells
        if len(cells.weights) * len(marginal.counts) > _MOST_WEIGHTS:
            raise ModelError(
                "there are too many distinct cells for such large counts; round the capture "
                "efficiencies to fewer values"
            )
        shares = (cells.capture if capture is None else np.array([capture]))[:, None]
        weights, scores = np.ones(1), np.zeros(1)
        for seen, true in zip(cells.counts.T[:, :, None], marginal.counts.T, strict=True):
            weights = weights * np.where(seen == MISSING, 1, binomial(seen.clip(0), true, shares))
            if capture is not None:
                scores = scores + (seen != MISSING) * (
                    seen / capture - (true - seen) / (1 - capture)
                )
        self._thinning = marginal, capture, weights, weights * scores
        return self._thinning[2:]

    def mean_gap(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The logarithm of the expected total count over the observed one, and its gradient."""
        family, cells = self.family, self.cells
        near, capture = family.at(point)
        space, _, law = family.solve(near, self.limits, self.times, False)
        exposure = (cells.weights * cells.capture)[:, None] * (cells.counts != MISSING)
        exposures = np.array([exposure[part].sum(0) for part in self._parts])
        means = law.chances @ space.states[:, family.observed].astype(float)
        total = (means * exposures[:, None]).sum((0, 2)) * (capture or 1)
        slopes = np.full(len(point), total[0] / (capture or 1))
        slopes[family.of_model] = total[1:]
        gap = np.log((total[0] + 1) / (cells.weights @ cells.counts.clip(0).sum(1) + 1))
        return float(gap), slopes * family.bounds.slopes(point) / (total[0] + 1)

    def widen(self, point: np.ndarray, unseen: bool = False) -> bool:
        """Raise each limit that may change a cell's chance, and say whether there was one.

        With `unseen`, it is only those of unobserved species, and only where they matter much.
        """
        family = self.family
        if unseen and not family.has_unseen:
            return False
        near, capture = family.at(point)
        space, marginal, law = family.solve(near, self.limits, self.times, True)
        escapes, allowed = law.escapes.max(0), 0.1
        if unseen:
            escapes[family.observed] = 0
        else:
            least = self._evaluate(point, capture, marginal, law).chances.min()
            allowed = _TRUNCATION * np.clip(least, 1e-60, 1e-4)
        self.limits = space.wider(escapes, allowed)
        return bool((self.limits != space.limits).any())

    def checked(self, point: np.ndarray) -> Evaluated:
        """The loss at an estimate, unless the law may be wrong there or a cell has no chance."""
        near, capture = self.family.at(point)
        space, marginal, law = self.family.solve(near, self.limits, self.times, True)
        require_sound(space, near, self.times, law)
        found, cells = self._evaluate(point, capture, marginal, law), self.cells
        floors = np.repeat(law.least, [len(cells.times[part]) for part in self._parts])
        if (lost := found.chances <= np.maximum(floors, _NO_CHANCE)).any():
            index = np.flatnonzero(lost)[cells.rows[lost].argmin()]
            seen = zip(self.family.species, cells.counts[index], strict=True)
            shown = ", ".join(f"{name} = {count}" for name, count in seen if count != MISSING)
            raise ModelError(
                f"row {cells.rows[index]}: the best fit gives {shown} no chance, or too little to "
                "compute. Check the cell, its time, the initial counts and the bounds"
            )
        return found

    def release(self) -> None:
        """Free the memory that only evaluations need."""
        self._thinning = None


def binomial(seen: np.ndarray, true: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The chance of seeing so many of the true molecules. SciPy's is too slow for a matrix."""
    from scipy.special import gammaln

    factorials = gammaln(1 + np.arange(max(seen.max(), true.max()) + 1))
    missed, missing = np.maximum(true - seen, 0), np.log(np.maximum(1 - share, 1e-300))
    logs = factorials[true] - factorials[missed] + missed * missing
    logs += seen * np.log(share) - factorials[seen]
    # Subnormal numbers would be slow to multiply.
    return np.exp(logs, out=np.zeros(logs.shape), where=(true >= seen) & (logs > -600))
