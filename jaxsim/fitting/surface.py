"""A loss over the unit cube, as compiled code that evaluates a few points at a time."""

import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.devices import Setting, on_cpu_if
from jaxsim.backend.llvm import vector_lanes
from jaxsim.dde.batches import FEWEST_FOR_A_CARD
from jaxsim.dde.solver.stiffness import TURNED_STIFF
from jaxsim.fitting.bounds import Bounds
from jaxsim.model.values import Array, PyTree
from jaxsim.results.status import Status

_FIRST_CAPACITY, _LARGEST_CAPACITY = 256, 2**17
_ACCELERATOR_POINTS = 64
_FULL = Status.BUFFER_FULL.value
ROUGH_RTOL = 1e-4

ValuesAt = Callable[[jax.Array], dict[str, jax.Array]]  # the parameters at a point


class Local(NamedTuple):
    """A loss at a point, with its gradient, and twice Fisher's information as its curvature.

    Where it could not be found, the value is infinite.
    """

    point: np.ndarray
    value: float
    gradient: np.ndarray
    curvature: np.ndarray
    status: int
    details: PyTree  # such as the residuals


class Effort(NamedTuple):
    """What the solver is compiled for. It is raised only once a point needs that."""

    may_be_stiff: bool = False
    capacity: int = _FIRST_CAPACITY

    def needed_for(self, statuses: np.ndarray) -> "Effort":
        """What to try after solves that ended so. It is the same if no more would help."""
        if (statuses == TURNED_STIFF).any():
            return self._replace(may_be_stiff=True)
        if (statuses == _FULL).any():
            return self._replace(capacity=min(8 * self.capacity, _LARGEST_CAPACITY))
        return self


class Differentiable(Protocol):
    """A pytree that gives a loss as a JAX function of a point."""

    @property
    def members(self) -> int:
        """How many solves one point takes."""

    def local(
        self, values_at: ValuesAt, point: Array, effort: Effort, least_rtol: Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, PyTree]:
        """The value, gradient, curvature, each solve's status, and any details."""


@jax.jit(static_argnums=2)
def _at_each(
    loss: Differentiable, bounds: Bounds, effort: Effort, points: Array, least_rtol: Array
) -> PyTree:
    def at(point: Array) -> PyTree:
        found = loss.local(bounds.named, point, effort, least_rtol)
        value, gradient, curvature, statuses, details = found
        sound = jnp.isfinite(value) & jnp.isfinite(gradient).all() & jnp.isfinite(curvature).all()
        status = jnp.where((statuses == _FULL).any(), _FULL, statuses.max())
        return jnp.where(sound, value, jnp.inf), gradient, curvature, status, details

    return jax.vmap(at)(points)


class Surface:
    """Evaluates `width` points in one call, which several threads may make at once."""

    def __init__(self, loss: Differentiable, bounds: Bounds, starts: int) -> None:
        self.loss, self.bounds, self.effort = loss, bounds, Effort()
        solves = min(starts, _ACCELERATOR_POINTS) * loss.members
        self.on_cpu = solves < FEWEST_FOR_A_CARD or jax.default_backend() == "cpu"
        # On a CPU, points share a call only to fill the lanes, since each waits for the slowest.
        lanes = vector_lanes() if loss.members < 2 * vector_lanes() else 1
        self.width = lanes if self.on_cpu else _ACCELERATOR_POINTS
        self._compiled, self._lock = set[Effort](), threading.Lock()

    def device(self) -> Setting:
        """Where the work is done."""
        return on_cpu_if(self.on_cpu)

    def at(self, points: np.ndarray, roughly: bool = False) -> list[Local]:
        """The loss at any number of points; if `roughly`, with a loose tolerance."""
        least_rtol = np.array(ROUGH_RTOL * roughly)
        with jax.enable_x64(True), self.device():
            parts = np.split(points, range(self.width, len(points), self.width))
            return [each for part in parts for each in self._at_some(part, least_rtol)]

    def _at_some(self, points: np.ndarray, least_rtol: Array) -> list[Local]:
        # A spare place fails at once, which is quicker than any solve.
        filled = np.pad(points, ((0, self.width - len(points)), (0, 0)), constant_values=np.nan)
        while True:
            effort = self.effort
            value, gradient, curvature, status, details = self._call(effort, filled, least_rtol)
            if (needed := effort.needed_for(status[: len(points)])) == effort:
                break
            self.effort = Effort._make(map(max, needed, self.effort))
        each = enumerate(zip(points, value.tolist(), gradient, curvature, status, strict=False))
        return [Local(*row, jax.tree.map(lambda x, i=i: x[i], details)) for i, row in each]

    def _call(self, effort: Effort, *given: Array) -> PyTree:
        if effort not in self._compiled:
            with self._lock:  # Or each thread would compile it.
                _at_each(self.loss, self.bounds, effort, *given)
                self._compiled.add(effort)
        return jax.tree.map(np.asarray, _at_each(self.loss, self.bounds, effort, *given))
