"""The moment equations of a linear network, which are closed and so exact."""

from collections.abc import Collection

import numpy as np

from jaxsim.model.expression import Expression
from jaxsim.validation.references.chain import Chain, NoReferenceError

MOST_SPECIES = 100
RELATIVE_ERROR, ABSOLUTE_ERROR = 1e-7, 1e-14  # allowed for in a mean or a variance


def is_affine(formula: Expression, changing: Collection[str]) -> bool:
    def varies(node: Expression) -> bool:
        return node.operator == "function" or not node.names.isdisjoint(changing)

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

    def solve(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means and the covariances, at times that count from the start."""
        from scipy import sparse
        from scipy.integrate import solve_ivp

        size, changes = len(self.columns), self.changes.astype(float)
        drift, identity = sparse.csr_array(changes.T @ self.slopes), sparse.eye_array(size)
        noise = sparse.csr_array(
            np.einsum("ri,rj->ijr", changes, changes).reshape(size**2, len(changes))
        )
        spreading = sparse.kron(drift, identity) + sparse.kron(identity, drift)
        matrix = sparse.block_array([[drift, None], [noise @ self.slopes, spreading]]).tocsc()
        source = np.concatenate([changes.T @ self.constants, noise @ self.constants])
        start = np.pad(self.chain.start[self.columns], (0, size**2)).astype(float)
        distinct, places = np.unique(times, return_inverse=True)
        found = np.tile(start, (len(times), 1))
        if size and times[-1] > 0:
            with np.errstate(over="ignore", invalid="ignore"):
                solution = solve_ivp(
                    lambda _, moments: matrix @ moments + source,
                    (0, times[-1]),
                    start,
                    method="Radau",
                    t_eval=distinct,
                    jac=matrix,
                    rtol=RELATIVE_ERROR / 100,
                    atol=ABSOLUTE_ERROR / 10,
                    events=_overflow,
                )
            if solution.status:
                raise NoReferenceError("the moments grow past any count; try an earlier end")
            found = solution.y.T[places]
        return found[:, :size], found[:, size:].reshape(len(times), size, size)


def _overflow(time: float, moments: np.ndarray) -> float:
    return 1e30 - np.abs(moments).max()


_overflow.terminal = True  # type: ignore[attr-defined]
