"""The moment equations of a linear network, which are closed and so exact."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxsim.model.expression import Expression
from jaxsim.validation.references.chain import Chain, NoReferenceError

MOST_SPECIES = 40


class LinearMoments(NamedTuple):
    means: np.ndarray  # (times, species)
    covariances: np.ndarray


def is_affine(formula: Expression, changing: Collection[str]) -> bool:
    """Whether the formula is a constant plus multiples of the `changing` names."""

    def varies(node: Expression) -> bool:
        return not node.names.isdisjoint(changing)

    if "function" in formula.operators:
        return False
    if not varies(formula) or formula.operator == "name":
        return True
    operator, operands = formula.operator, formula.operands
    allowed = (
        operator in ("add", "negate")
        or operator == "multiply" and sum(map(varies, operands)) == 1
        or operator == "divide" and not varies(operands[1])
    )  # fmt: skip
    return allowed and all(is_affine(operand, changing) for operand in operands)


class Linear:
    """Rates are `constants + slopes @ counts`, over the species that change."""

    def __init__(self, chain: Chain) -> None:
        if chain.bursts:
            raise NoReferenceError("the moment equations are not solved with bursts")
        self.chain, self.columns = chain, np.flatnonzero(chain.changes.any(0))
        self.changing = {chain.species[column] for column in self.columns}
        for label, law in zip(chain.labels, chain.laws, strict=True):
            if not is_affine(law, self.changing):
                raise NoReferenceError(
                    f"the moment equations do not close: {label!r} is not linear"
                )
        if len(self.columns) > MOST_SPECIES:
            raise NoReferenceError(f"moment equations are solved for up to {MOST_SPECIES} species")
        self.constants, self.slopes = self.coefficients(chain.laws)
        self.changes = chain.changes[:, self.columns]
        # The equations know nothing of a run that fails, so it must be unable to.
        for row, label in enumerate(chain.labels):
            terms = np.append(self.slopes[row], self.constants[row])
            taken = np.flatnonzero(self.changes[row] < 0)
            stops = self.changes[row].min() >= -1 and all(
                not np.delete(terms, i).any() for i in taken
            )
            if not (np.isfinite(terms).all() and (terms >= 0).all() and (stops or not terms.any())):
                raise NoReferenceError(
                    f"the moment equations may not hold: {label!r} could make a count or its own "
                    "rate negative"
                )

    def coefficients(self, formulas: list[Expression], time: float = 0) -> tuple[np.ndarray, ...]:
        """Of formulas that are affine."""
        step = 2**20  # large, so that a constant term does not round the slope away
        probes = np.tile(self.chain.start, (len(self.columns) + 1, 1))
        probes[:, self.columns] = step * np.eye(len(probes), len(self.columns), -1, np.int64)
        found = self.chain.read(formulas, probes, time)
        with np.errstate(invalid="ignore"):
            return found[0], (found[1:] - found[0]).T / step

    def solve(self, times: np.ndarray) -> tuple[LinearMoments, LinearMoments]:
        """At times that count from the start. Twice, so that the two show their rounding."""
        size, matrix = len(self.columns), self._generator()
        # The constant is a state too, of a size that keeps the matrix balanced.
        pace = max(np.abs(matrix[:, :-1]).max(initial=0), 1 / (times[-1] or 1))
        unit = np.abs(matrix[:, -1]).max() / pace or 1
        matrix[:, -1] /= unit
        start = np.zeros(len(matrix))
        start[:size], start[-1] = self.chain.start[self.columns], unit
        first, second = (_exponentiate(matrix, start, times, parts) for parts in (1, 3))
        if not np.abs(first[:, :size]).max(initial=0) < 1e15:
            raise NoReferenceError("the moments grow past any count; try an earlier end")
        places = size + _pair_numbers(size)
        return LinearMoments(first[:, :size], first[:, places]), LinearMoments(
            second[:, :size], second[:, places]
        )

    def _generator(self) -> np.ndarray:
        """For the means, the covariance of each pair, and the number 1."""
        size, changes = len(self.columns), self.changes.astype(float)
        (left, right), places = np.triu_indices(size), size + _pair_numbers(size)
        rates, pairs = np.column_stack([self.slopes, self.constants]), places[left, right]
        matrix = np.zeros((size + len(pairs) + 1,) * 2)
        jumps = np.hstack([changes, changes[:, left] * changes[:, right]])
        matrix[:-1, [*range(size), -1]] = jumps.T @ rates
        drift = matrix[:size, :size]
        for one, other in ((left, right), (right, left)):
            matrix[pairs[:, None], places[other]] += drift[one]
        return matrix


def _pair_numbers(size: int) -> np.ndarray:
    numbers = np.zeros((size, size), int)
    left, right = np.triu_indices(size)
    numbers[left, right] = numbers[right, left] = np.arange(len(left))
    return numbers


def _exponentiate(
    matrix: np.ndarray, start: np.ndarray, times: np.ndarray, parts: int
) -> np.ndarray:
    from scipy.linalg import expm

    found, step, last = [start], np.eye(len(start)), 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for interval in np.diff(times, prepend=0):
            if abs(interval - last) > 1e-13 * interval:
                step, last = (
                    np.linalg.matrix_power(expm(matrix * interval / parts), parts),
                    interval,
                )
            found.append(step @ found[-1])
    return np.array(found[1:])
