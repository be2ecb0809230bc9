"""The options of `simulate` and `trace` as one record, and which of them each kind of model takes.

`api.simulate` says what each option means.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.ensemble.progress import Progress
from jaxsim.model.arguments import positive_count
from jaxsim.model.doses import Doses, count_lists, every_dose
from jaxsim.model.errors import ModelError
from jaxsim.results.state import State

MAX_EVENTS = 2_000_000_000

ByName = Mapping[str, ArrayLike]


class Choices(NamedTuple):
    """What one kind of model accepts.

    Attributes:
        save: The values of `save`.
        refused: The options that belong to the other kind, each with the rest of its message.
    """

    save: tuple[str, ...]
    refused: Mapping[str, str]


NETWORK = Choices(
    save=("paths", "moments"),
    refused={"audit": "is for lattice models; a network's counts are always checked"},
)
LATTICE = Choices(
    save=("paths", "moments", "grids", "agents"),
    refused={
        "pending": "is for networks",
        "doses": "is for networks; give a lattice its doses through a Hook",
        "max_events": "is for networks",
        "algorithm": "is for networks",
        "state": "is for networks",
        "save_state": "is for networks",
        "tolerance": "is for networks",
    },
)


@dataclass(frozen=True)
class RunOptions:
    """Every argument of a stochastic run but its model and its times."""

    key: jax.Array
    replicates: int | range | None = None
    params: ByName | None = None
    initial: ByName | None = None
    pending: ByName | None = None
    doses: Doses | None = None
    t0: ArrayLike = 0
    save: str = "paths"
    species: Sequence[str] | None = None
    histograms: ByName | None = None
    histogram_times: ArrayLike | None = None
    precision: str = "single"
    algorithm: str = "auto"
    throw: bool = True
    max_events: int = MAX_EVENTS
    capacity: int | None = None
    progress: Progress | bool | None = None
    audit: bool = False
    state: State | None = None
    save_state: bool = False
    tolerance: float | None = None
    scores: bool = False  # whether the model is from `ssa.scores.with_scores`; not for users

    def check(self, choices: Choices) -> None:
        """Refuse an option that this kind of model does not take. An empty one counts as absent."""
        for name, reason in choices.refused.items():
            value, default = getattr(self, name), getattr(RunOptions, name)
            is_given = value != default if default else isinstance(value, State) or value
            if is_given:
                raise ModelError(f"{name}= {reason}")

    def has_rows(self, varied: Collection[str]) -> bool:
        """Whether any option has a value for each replicate.

        `varied` has the names in `params` and `initial` that do.
        """
        return (
            any(name in varied for name in (*(self.params or ()), *(self.initial or ())))
            or bool(self._pending_with_rows())
            or bool(count_lists(self.doses))
            or (self.state is not None and len(self.state) > 1)
        )

    def for_replicate(
        self, replicate: int, numbers: range, varied: Collection[str]
    ) -> "RunOptions":
        """The options with one replicate's own value wherever each of `numbers` has one."""
        row = positive_count(replicate, "replicate", numbers[-1], smallest=numbers[0]) - numbers[0]

        def own(values: ByName | None, with_rows: Collection[str]) -> ByName:
            return {
                name: np.asarray(value)[row] if name in with_rows else value
                for name, value in (values or {}).items()
            }

        doses, state = self.doses, self.state
        return dataclasses.replace(
            self,
            params=own(self.params, varied),
            initial=own(self.initial, varied),
            pending=own(self.pending, self._pending_with_rows()),
            doses=every_dose(doses[row : row + 1]) if doses and count_lists(doses) else doses,
            state=state[row] if state is not None and len(state) > 1 else state,
        )

    def _pending_with_rows(self) -> list[str]:
        return [name for name, times in (self.pending or {}).items() if np.ndim(times) > 1]
