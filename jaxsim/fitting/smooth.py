"""A fit whose loss has exact derivatives, from which its errors and profiles come."""

from collections.abc import Sequence

import numpy as np

from jaxsim.fitting.hessian import hessian
from jaxsim.fitting.result import Ends, Fit
from jaxsim.fitting.saving import Origin
from jaxsim.fitting.search import Outcome, descend, ends_of
from jaxsim.fitting.surface import Surface
from jaxsim.fitting.uncertainty import Sample

_PROFILE_ITERATIONS = 200


class SmoothFit(Fit):
    """The outcome of `search.descend`."""

    def __init__(
        self,
        origin: Origin,
        surface: Surface,
        outcomes: list[Outcome],
        sample: Sample,
        loglik: float,
        notes: Sequence[str] = (),
        curvature: np.ndarray | None = None,
    ) -> None:
        """`curvature` stands in for the Hessian of a loss that has none."""
        self._surface, ends = surface, ends_of(outcomes)
        if curvature is None:
            curvature = hessian(surface, outcomes[ends.best])
        super().__init__(origin, surface.bounds, ends, curvature, sample, loglik, notes)

    def _refit(self, points: np.ndarray, held: int) -> Ends:
        return ends_of(descend(self._surface, points, _PROFILE_ITERATIONS, held=held))
