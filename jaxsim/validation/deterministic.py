"""The case that compares a solve with known values and gradients. Chance has no part in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsim import api
from jaxsim.model.dde import DDE
from jaxsim.model.errors import SimulationError
from jaxsim.model.network import Network
from jaxsim.validation.checks import Check
from jaxsim.validation.sampling import Options


@dataclass(frozen=True, eq=False)
class Known:
    """A quantity at some times, or its derivative `by` a parameter that the case's `params` sets.

    A result may be off by `absolute + relative * abs(value)`. NaN and infinities must match.
    """

    quantity: str
    times: Sequence[float] | np.ndarray
    values: Sequence[float] | np.ndarray
    absolute: float
    relative: float = 0.0
    by: str | None = None
    concentration: bool = False

    def check(self, found: np.ndarray) -> Check:
        values = np.asarray(self.values, np.float64)
        same = (found == values) | np.isnan(found) & np.isnan(values)
        with np.errstate(all="ignore"):
            errors = (found - values) / (self.absolute + self.relative * np.abs(values))
        scores = np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))
        outside = np.abs(scores) > 1
        name = self.quantity if self.by is None else f"d{self.quantity}/d{self.by}"
        p_values = np.where(outside, 0.0, 1.0)
        times = np.asarray(self.times)
        return Check("error", name, times, scores, p_values, outside, found, values, random=False)


@dataclass(frozen=True)
class SolveCase:
    """One solve in double precision, with these `params` and other `arguments` of `solve`."""

    name: str
    model: Network | DDE | Path
    references: Sequence[Known]
    params: Mapping[str, float] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    tests: int = field(default=0, init=False)
    note: str = ""

    def run(self, options: Options) -> list[Check]:
        with jax.enable_x64(True):
            try:
                found = self._solve(self.arguments)
            except SimulationError as error:
                # As a user would, on that advice.
                if 'method="stiff"' not in str(error):
                    raise
                found = self._solve({**self.arguments, "method": "stiff"})
        if options.progress:
            options.progress(1)
        return [known.check(each) for known, each in zip(self.references, found, strict=True)]

    def _solve(self, arguments: Mapping[str, Any]) -> list[np.ndarray]:
        model = api.continuous(api.load(self.model)) if isinstance(self.model, Path) else self.model
        times = np.unique(np.concatenate([known.times for known in self.references]))
        varied = {known.by: self.params[known.by] for known in self.references if known.by}

        def curves(varied: Mapping[str, Any]) -> tuple[Any, Any]:
            solution = api.solve(model, times, params={**self.params, **varied}, **arguments)
            rows = [
                solution.concentration(known.quantity)
                if known.concentration
                else solution[known.quantity]
                for known in self.references
            ]
            return ((jax.numpy if varied else np).stack(rows),) * 2

        # The values come with the gradients, so that the equation is compiled once.
        slopes, values = (jax.jacrev(curves, has_aux=True) if varied else curves)(varied)
        return [
            np.asarray(slopes[known.by] if known.by else values)[
                row, times.searchsorted(known.times)
            ]
            for row, known in enumerate(self.references)
        ]
