"""What a run of a lattice model keeps, and how that is read by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxsim.ensemble.arguments import LARGEST_COUNT
from jaxsim.ensemble.keeping import Keeping
from jaxsim.ensemble.names import FIRINGS, dotted_names
from jaxsim.ensemble.outputs import Outputs, Places, static
from jaxsim.ensemble.sums import module_of
from jaxsim.lattice.model import Model
from jaxsim.lattice.program import TALLIES, Program
from jaxsim.lattice.rules import label
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown

# The state and the fields are arrays under their own names, which have no dot.
GRIDS, _COUNTS, _TALLIES = "lattice.grids", "lattice.counts", "lattice.tallies"


def firing_names(labels: Sequence[str]) -> dict[str, str]:
    """Rules with one label are counted together."""
    distinct = list(dict.fromkeys(labels))
    return dict(zip(distinct, dotted_names(FIRINGS, distinct), strict=True))


@dataclass(frozen=True)
class LatticeReader:
    kinds: tuple[str, ...]
    kept: tuple[int, ...]
    reals: tuple[str, ...]
    rules: tuple[str, ...]  # the label of each
    grids: bool

    @property
    def places(self) -> Places:
        tallies = (*TALLIES, *firing_names(self.rules).values())
        return (
            *((self.kinds[column], (_COUNTS, place)) for place, column in enumerate(self.kept)),
            *((name, (name, None)) for name in (*self.reals, *[GRIDS] * self.grids)),
            *((name, (_TALLIES, place)) for place, name in enumerate(tallies)),
        )

    def __call__(self, saved: Any, inputs: None) -> tuple[dict[str, Any], Any]:
        outputs, xp = saved.outputs, module_of(saved)
        counts, tallies = outputs["counts"], outputs["tallies"]
        events = _total(tallies[:, -1], range(len(self.rules)))
        if len(labels := firing_names(self.rules)) < len(self.rules):
            groups = [[i for i, each in enumerate(self.rules) if each == one] for one in labels]
            totals = xp.stack([_total(tallies, group) for group in groups], -1)
            tallies = xp.concatenate([tallies[..., : len(TALLIES)], totals], -1)
        arrays = {_TALLIES: tallies, **outputs["reals"]}
        if self.kept:
            whole = len(self.kept) == len(self.kinds)
            arrays[_COUNTS] = counts if whole else counts[..., np.array(self.kept, np.int32)]
        return arrays | ({GRIDS: outputs["grids"]} if self.grids else {}), events


def _total(tallies: Any, rules: Sequence[int]) -> Any:
    """It stops at the largest count, and is -1 from a failure on."""
    xp = module_of(tallies)
    total = xp.zeros_like(tallies[..., 0])
    for index in rules:
        total += xp.minimum(
            tallies[..., len(TALLIES) + index], LARGEST_COUNT - xp.maximum(total, 0)
        )
    return xp.where(tallies[..., 0] < 0, -1, total)


def reader_for(program: Program, keeping: Keeping) -> LatticeReader:
    chosen = {*keeping.chosen(program.kinds), *keeping.wanted}
    grids = keeping.save == "grids" or keeping.measure is not None and GRIDS in keeping.wanted
    return LatticeReader(
        program.kinds,
        tuple(column for column, kind in enumerate(program.kinds) if kind in chosen),
        (*program.state, *(program.fields if grids else ())),
        tuple(map(label, program.rules)),
        grids,
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Census(Outputs):
    """The outputs of a lattice model."""

    _initial: Mapping[str, Any]
    _rules: tuple[str, ...] = static()  # the label of each
    _model: Model = static()

    @property
    def kinds(self) -> tuple[str, ...]:
        """All of them, in the order in which `grids` numbers them."""
        return tuple(self._model.initial)

    @property
    def names(self) -> tuple[str, ...]:
        """The kinds, state and fields that were kept, and the totals of births and so on."""
        every = (*self.kinds, *self._model.state, *self._model.fields, *TALLIES)
        return tuple(name for name in every if name in self._kept)

    @property
    def _model_name(self) -> str:
        return self._model.name

    def _derived(self, name: str) -> jax.Array:
        raise self._missing(name)

    def _missing(self, name: str) -> ModelError:
        if name in self._model.fields:
            return UnknownNameError(f'the field {name!r} was not kept; simulate with save="grids"')
        if name in self.kinds:
            return UnknownNameError(f"{name!r} was not kept; add {name!r} to species=")
        return super()._missing(name)

    @property
    def grids(self) -> jax.Array:
        """`(replicates, times, *shape)`: 0 is empty or an obstacle, and kinds count from 1."""
        if GRIDS not in self._kept:
            raise ModelError('the grids were not kept; simulate with save="grids"')
        return self[GRIDS]

    def firings(self, rule: str) -> jax.Array:
        """How often the rules with this name have been followed so far: `(replicates, times)`."""
        if rule not in self._rules:
            raise UnknownNameError(describe_unknown("rule", rule, self._rules))
        return self[firing_names(self._rules)[rule]]
