"""The linear systems of the stiff methods: (I - s J) x = b.

Few entries of a network's Jacobian J are not zero. The order of elimination is chosen once, to keep
the factors sparse (Markowitz 1957, Manage. Sci. 3, 255), so that factoring is a fixed list of
multiplications, the same for every member. It does not pivot: if that spoils the factors, the step
is rejected, and the next is shorter and its matrix closer to I.

The scale s is one real number, or an array of several complex ones. Kernels have no complex type,
so a complex array has a last axis of its real and imaginary parts.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from jaxsim.backend.hints import one_cpu_kernel
from jaxsim.dde.equations.problem import Task
from jaxsim.dde.equations.sparsity import as_flags, take
from jaxsim.dde.solver.error_control import ROUNDINGS
from jaxsim.dde.solver.jacobian import Entries, sparse_jacobian
from jaxsim.model.values import Array

# LAPACK does a multiplication about this many times as fast as a list does, but is slow to call.
_LAPACK_SPEED, _FEWEST_FOR_LAPACK, _LONGEST_LIST = 20, 50_000, 10**7
_LARGEST_FOR_A_THREAD = 128  # states, with a dense Jacobian

Factors = tuple[jax.Array, ...]  # of a matrix, in the form that its system reads
Rates = Callable[[jax.Array], jax.Array]  # as a function of the state
_Pivot = tuple[int, np.ndarray, np.ndarray]  # with the rows below it and the columns beside it


def _slopes(rates: Rates, state: jax.Array, groups: np.ndarray) -> jax.Array:
    """For each group of components, the derivative by all of them at once."""
    seeds = jnp.arange(groups.max() + 1)[:, None] == groups[None]
    return jax.vmap(lambda seed: jax.jvp(rates, (state,), (seed,))[1])(seeds.astype(state.dtype))


def finite(slopes: jax.Array) -> jax.Array:
    """A root has no slope at zero. Error control sees to the steps that start there."""
    return jnp.where(jnp.isfinite(slopes), slopes, 0)


class DenseSystem:
    """Any matrix, by LAPACK or an accelerator's library, for complex scales.

    A Jacobian is stored by columns.
    """

    def __init__(self, size: int) -> None:
        self.shape = (size, size)

    def jacobian(self, rates: Rates, state: jax.Array) -> jax.Array:
        return finite(_slopes(rates, state, np.arange(len(state))))

    def diagonal(self, jacobian: jax.Array) -> jax.Array:
        return jnp.diagonal(jacobian)

    def times(self, jacobian: jax.Array, vector: jax.Array) -> jax.Array:
        return (jacobian * vector[:, None]).sum(0)

    def factor(self, jacobian: jax.Array, scale: jax.Array) -> Factors:
        scales = lax.complex(*jnp.unstack(scale, axis=-1))
        identity = jnp.eye(len(jacobian), dtype=scales.dtype)
        return jax.vmap(lambda s: lu_factor(identity - s * jacobian.T.astype(s.dtype)))(scales)

    def solve(self, factors: Factors, right: jax.Array) -> jax.Array:
        found = jax.vmap(lu_solve, (0, 1), 1)(factors, lax.complex(*jnp.unstack(right, axis=-1)))
        return jnp.stack([found.real, found.imag], -1)

    solve_for_reverse_mode = solve


class SparseSystem:
    """The factors of (I + L)(I + U)D, as one list: the entries of L, then of U, then of 1 / D.

    A Jacobian is stored as the same list.
    """

    def __init__(self, pattern: np.ndarray, pivots: list[_Pivot]) -> None:
        size, self._pattern = len(pattern), pattern
        order = np.array([pivot for pivot, _, _ in pivots])
        rank = np.argsort(order)
        lower = [(row, pivot) for pivot, below, _ in pivots for row in below]
        upper = [(pivot, column) for pivot, _, beside in pivots for column in beside]
        # By columns, since successive entries then do not wait for each other.
        upper.sort(key=lambda entry: -rank[entry[1]])
        entries = np.array([*lower, *upper, *((row, row) for row in range(size))])
        self._rows, self._columns = entries.T
        self._places = place = np.zeros((size, size), np.uint32)
        place[self._rows, self._columns] = np.arange(len(entries))
        updates = [
            np.stack(
                np.broadcast_arrays(
                    place[np.ix_(below, beside)], place[below, pivot][:, None], place[pivot, beside]
                ),
                -1,
            ).reshape(-1, 3)
            for pivot, below, beside in pivots
        ]
        self._updates = np.concatenate(updates)
        ends = np.cumsum([0, *map(len, updates)])
        self._pivots = np.stack([place[order, order], ends[:-1], ends[1:]], 1).astype(np.uint32)
        self._entries, self.shape = entries[:-size].astype(np.uint32), (len(entries),)

    def jacobian(self, rates: Rates, state: jax.Array) -> jax.Array:
        rows, columns, values = sparse_jacobian(rates, state) or self._by_groups(rates, state)
        if not (known := self._pattern[rows, columns]).all():  # The others are zero.
            rows, columns, values = rows[known], columns[known], take(values, np.flatnonzero(known))
        return finite(_totals(self._places[rows, columns], values, *self.shape))

    def _by_groups(self, rates: Rates, state: jax.Array) -> Entries:
        """Columns that share no row are found together (Curtis, Powell and Reid 1974)."""
        groups, (rows, columns) = _groups_of_columns(self._pattern), np.nonzero(self._pattern)
        slopes = _slopes(rates, state, groups).ravel()
        return Entries(rows, columns, take(slopes, groups[columns] * len(state) + rows))

    def diagonal(self, jacobian: jax.Array) -> jax.Array:
        return jacobian[len(self._entries) :]

    def times(self, jacobian: jax.Array, vector: jax.Array) -> jax.Array:
        """The product of the Jacobian with a vector."""
        return _totals(self._rows, jacobian * take(vector, self._columns), len(vector))

    def _update(self, pivot: jax.Array, number: jax.Array) -> Sequence[jax.Array]:
        """The places of an entry that a pivot changes, and of those in its column and its row."""
        return tuple(_get(jnp.asarray(self._updates), number))

    def factor(self, jacobian: jax.Array, scale: jax.Array) -> Factors:
        count = len(self._entries)
        multiply, one = _product_for(scale), np.array([[1, 0]] if scale.ndim else 1, scale.dtype)

        def eliminate(matrix: jax.Array, pivot: jax.Array) -> tuple[jax.Array, None]:
            value = _get(matrix, pivot[0])
            inverse = (
                _conjugate(value) / (value**2).sum(-1, keepdims=True) if scale.ndim else 1 / value
            )

            def update(number: jax.Array, matrix: jax.Array) -> jax.Array:
                entry, below, beside = self._update(pivot, number)
                product = multiply(multiply(_get(matrix, below), inverse), _get(matrix, beside))
                return _put(matrix, _get(matrix, entry) - product, entry)

            matrix = _put(matrix, inverse, pivot[0])
            if len(self._updates):
                matrix = lax.fori_loop(pivot[1], pivot[2], update, matrix)
            return matrix, None

        def factors() -> Factors:
            scaled = jnp.expand_dims(jacobian, range(1, 1 + scale.ndim)) * -scale[None]
            matrix = jnp.concatenate([scaled[:count], scaled[count:] + one[None]])
            matrix = lax.scan(eliminate, matrix, jnp.asarray(self._pivots))[0]
            divisors = take(matrix, count + self._columns[:count])
            return multiply(matrix[:count], divisors), matrix[count:]

        return one_cpu_kernel(factors)

    def reciprocal_pivots(self, factors: Factors) -> jax.Array:
        return factors[1]

    def solve(self, factors: Factors, right: jax.Array) -> jax.Array:
        return _product_for(right[0])(
            _substitute(self._entries, factors[0], right, False), factors[1]
        )

    def _solve_transposed(self, factors: Factors, right: jax.Array) -> jax.Array:
        others, pivots = map(_conjugate, factors) if right.ndim > 1 else factors
        return _substitute(
            self._entries[:, ::-1], others, _product_for(right[0])(right, pivots), True
        )

    def solve_for_reverse_mode(self, factors: Factors, right: jax.Array) -> jax.Array:
        """The same, with a transpose that costs no more. The factors have no derivative."""
        solve = jax.custom_vjp(lambda *given: self.solve(*given))
        solve.defvjp(
            lambda factors, right: (self.solve(factors, right), factors),
            lambda factors, change: (None, self._solve_transposed(factors, change)),
        )
        return solve(factors, right)

    def solve_with_derivatives(
        self, factors: Factors, jacobian: jax.Array, scale: jax.Array, right: jax.Array
    ) -> jax.Array:
        """The same for a real scale, with derivatives by the matrix that use the same factors."""
        return lax.custom_linear_solve(
            lambda x: x - scale * self.times(jacobian, x),
            right,
            lambda _, right: self.solve(factors, right),
            lambda _, right: self._solve_transposed(factors, right),
        )


class FullSystem(SparseSystem):
    """A dense matrix for a card's thread, which can call no library.

    Its list of n^3 / 3 updates would take minutes to compile, so their places are computed.
    """

    def __init__(self, pattern: np.ndarray) -> None:
        each = np.arange(len(pattern))
        super().__init__(pattern, [(k, each[k + 1 :], each[k + 1 :]) for k in range(len(each))])

    def _update(self, pivot: jax.Array, number: jax.Array) -> Sequence[jax.Array]:
        size, places = len(self._places), jnp.asarray(self._places.ravel())
        k, number = pivot[0] - len(self._entries), number - pivot[1]
        row, column = (k + 1 + part(number, size - 1 - k) for part in (lax.div, lax.rem))
        return [_get(places, i * size + j) for i, j in ((row, column), (row, k), (k, column))]


def _totals(places: np.ndarray, values: Array, size: int) -> jax.Array:
    """The sum of the values at each place."""
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    zeros, starts = jnp.zeros(size, values.dtype), places[:, None].astype(np.int32)
    return lax.scatter_add(zeros, starts, values, numbers, mode="promise_in_bounds")


def _conjugate(x: jax.Array) -> jax.Array:
    return x * np.array([1, -1], x.dtype).reshape(*(1,) * (x.ndim - 1), 2)


def _product_for(element: jax.Array) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """The multiplication of arrays whose elements are like this one: real, or complex."""

    def of_complex(first: jax.Array, second: jax.Array) -> jax.Array:
        turned = jnp.flip(_conjugate(second), -1)  # i times the second
        return first[..., :1] * second + first[..., 1:] * turned

    return of_complex if element.ndim else lax.mul


def _substitute(entries: np.ndarray, factors: jax.Array, x: jax.Array, reverse: bool) -> jax.Array:
    multiply = _product_for(x[0])

    def subtract(x: jax.Array, entry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        (row, column), factor = entry
        return _put(x, _get(x, row) - multiply(factor, _get(x, column)), row), None

    if not len(entries):
        return x
    listed = jnp.asarray(entries), factors
    return one_cpu_kernel(lambda: lax.scan(subtract, x, listed, reverse=reverse)[0])


_get: Callable[..., jax.Array] = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
_put: Callable[..., jax.Array] = functools.partial(lax.dynamic_update_index_in_dim, axis=0)


def system_of(task: Task) -> DenseSystem | SparseSystem:
    """XLA's form for an accelerator is dense, since a list of multiplications would idle it."""
    sparse = None if task.lockstep else sparse_system(task.problem.sparsity)
    size = task.problem.states.size
    if sparse is None and task.compiler and size <= _LARGEST_FOR_A_THREAD:
        return _full_system(task.problem.sparsity)
    return sparse or DenseSystem(size)


@functools.lru_cache(maxsize=8)
def _full_system(sparsity: tuple[int, ...]) -> FullSystem:
    return FullSystem(as_flags(sparsity, len(sparsity)))


def rounding_noise(task: Task, jacobian: jax.Array, size: jax.Array, state: jax.Array) -> jax.Array:
    """Rounding in a derivative's terms, of which a state that relaxes quickly keeps little."""
    system, slopes = system_of(task), jnp.abs(jacobian)
    terms = size * system.times(slopes, jnp.abs(state) * task.problem.measured)
    return ROUNDINGS * jnp.finfo(state.dtype).eps * terms / (1 + size * system.diagonal(slopes))


@functools.lru_cache(maxsize=64)
def sparse_system(sparsity: tuple[int, ...] | None) -> SparseSystem | None:
    """None if the pattern is unknown, or so full that a dense system is faster."""
    if sparsity is None:
        return None
    size = len(sparsity)
    pattern = as_flags(sparsity, size) | np.eye(size, dtype=bool)
    most = min(max(_FEWEST_FOR_LAPACK, size**3 // (3 * _LAPACK_SPEED)), _LONGEST_LIST)
    pivots = _elimination_order(pattern.copy(), most)
    return None if pivots is None else SparseSystem(pattern, pivots)


def _elimination_order(left: np.ndarray, most: int) -> list[_Pivot] | None:
    """The pivots in their order, unless they need more than the `most` multiplications."""
    in_row, in_column, pivots = left.sum(1), left.sum(0), []
    for _ in range(len(left)):
        pivot = int(np.where(left.diagonal(), (in_row - 1) * (in_column - 1), np.inf).argmin())
        left[pivot, pivot] = False
        below, beside = np.flatnonzero(left[:, pivot]), np.flatnonzero(left[pivot])
        if (most := most - len(below) * len(beside)) < 0:
            return None
        filled = ~left[np.ix_(below, beside)]
        in_row[below] += filled.sum(1) - 1
        in_column[beside] += filled.sum(0) - 1
        left[np.ix_(below, beside)], left[below, pivot], left[pivot, beside] = True, False, False
        pivots.append((pivot, below, beside))
    return pivots


def _groups_of_columns(pattern: np.ndarray) -> np.ndarray:
    """A group for each column: the first in which no other has an entry in the same row."""
    used, groups = np.zeros_like(pattern), np.zeros(len(pattern), int)
    for column in np.argsort(-pattern.sum(0), kind="stable"):
        rows = np.flatnonzero(pattern[:, column])
        groups[column] = used[rows].any(0).argmin()
        used[rows, groups[column]] = True
    return groups
