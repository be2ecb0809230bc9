"""All that a population fit estimates, as a point of the unit cube.

That is the typical values, the SD of each random effect, the correlations in each block, and the
sizes of the errors. A correlation is searched for as a partial one, given the effects before both,
since any such values between -1 and 1 make a valid matrix (Lewandowski, Kurowicka and Joe 2009,
J. Multivar. Anal. 100, 1989). Its scale is Fisher's, arctanh, which has room near -1 and 1.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxsim.fitting.bounds import Bounds
from jaxsim.fitting.noise import SIZES
from jaxsim.fitting.objective import Objective
from jaxsim.model.errors import ModelError
from jaxsim.population.distribution import Population
from jaxsim.population.effects import Effect

_FIRST_OMEGA, _OMEGA_RANGE = 0.7, (1e-5, 10)  # the range as multiples of the first
_NORMAL_RANGE = (1e-10, 1e4)  # for a normal effect, whose first SD is only a guess at its unit
_FIRST_ERROR, _ERROR_RANGE = 0.3, (1e-5, 30)  # likewise
_STRONGEST_CORRELATION = 10  # on its scale
_NEAREST = 1e-6  # to the edge of what a distribution allows, as a share of the start's distance
_INSIDE = 1e-3  # of the cube: a start on a bound would not leave it


def omega_name(effect: Effect) -> str:
    return f"omega.{effect.name}"


@dataclass(frozen=True)
class Parameters:
    """The names and the bounds of the estimates. An effect that has collapsed has no SD here."""

    bounds: Bounds
    free: tuple[str, ...]
    effects: tuple[Effect, ...]
    sizes: tuple[str, ...]

    @functools.cached_property
    def varies(self) -> list[Effect]:
        return [each for each in self.effects if omega_name(each) in self.bounds.names]

    @functools.cached_property
    def pairs(self) -> dict[str, tuple[int, int]]:
        """The `correlated_pairs` among the effects that vary."""
        return correlated_pairs(self.varies)

    @functools.cached_property
    def solved(self) -> np.ndarray:
        """Which estimates change the predictions, for given coordinates of the subjects."""
        random = {each.name for each in self.varies}
        return np.array([name in self.free and name not in random for name in self.bounds.names])

    @functools.cached_property
    def of_errors(self) -> np.ndarray:
        return np.isin(self.bounds.names, self.sizes)

    @functools.cached_property
    def omegas(self) -> list[int]:
        """The place of each effect's SD."""
        return [self.bounds.names.index(omega_name(each)) for each in self.varies]

    def named(self, point: np.ndarray) -> dict[str, float]:
        return dict(zip(self.bounds.names, self.bounds.values(point).tolist(), strict=True))

    def point(self, named: Mapping[str, float]) -> np.ndarray:
        return self.bounds.point(np.array([named[name] for name in self.bounds.names])).clip(0, 1)

    def at(self, point: np.ndarray) -> Population:
        named = self.named(point)
        factor = np.eye(len(self.varies))
        for name, (first, second) in self.pairs.items():
            factor[second, first] = np.tanh(named[name]) * factor[second, second]
            factor[second, second] /= np.cosh(named[name])
        omegas = np.array([named[omega_name(each)] for each in self.varies])
        typical, sizes = ({name: named[name] for name in x} for x in (self.free, self.sizes))
        return Population(typical, sizes, self.effects, self.varies, omegas[:, None] * factor)

    def reported(self, point: np.ndarray) -> dict[str, float]:
        """The estimates by name, with plain correlations in place of the partial ones."""
        root = self.at(point).root
        factor = root / np.linalg.norm(root, axis=1, keepdims=True)
        plain = {name: float(factor[i] @ factor[j]) for name, (i, j) in self.pairs.items()}
        return self.named(point) | plain

    def correlations(self, point: np.ndarray) -> list[tuple[int, tuple[int, int], float]]:
        """Each partial correlation's place, its `pairs`, and its value on Fisher's scale."""
        named, names = self.named(point), self.bounds.names
        return [(names.index(name), pair, named[name]) for name, pair in self.pairs.items()]

    @property
    def first_omegas(self) -> np.ndarray:
        """The SDs with which the search began."""
        return self.bounds.low[self.omegas] / np.array([_range(each)[0] for each in self.varies])

    def with_omegas(self, point: np.ndarray, omegas: np.ndarray) -> np.ndarray:
        values, moved = self.bounds.values(point), point.copy()
        values[self.omegas] = omegas
        moved[self.omegas] = self.bounds.point(values)[self.omegas]
        return moved

    def without(self, collapsed: Sequence[Effect]) -> "Parameters":
        """With no variance for these effects."""
        left = [each for each in self.varies if each not in collapsed]
        wanted = {*self.free, *map(omega_name, left), *correlated_pairs(left), *self.sizes}
        kept, bounds = np.isin(self.bounds.names, list(wanted)), self.bounds
        names = tuple(itertools.compress(bounds.names, kept))
        return replace(self, bounds=Bounds(bounds.low[kept], bounds.high[kept], names))


def _range(effect: Effect) -> tuple[float, float]:
    return _NORMAL_RANGE if effect.distribution == "normal" else _OMEGA_RANGE


def correlated_pairs(effects: Sequence[Effect]) -> dict[str, tuple[int, int]]:
    """By the name of each correlation, the places of its two effects."""
    return {
        f"corr.{first.name}.{second.name}": (i, j)
        for (i, first), (j, second) in itertools.combinations(enumerate(effects), 2)
        if first.block == second.block
    }


def lay_out(
    free: Bounds, effects: tuple[Effect, ...], own: Mapping[str, np.ndarray], objective: Objective
) -> tuple[Parameters, np.ndarray, list[str]]:
    """The parameters, their starting point, and a note on each start that is not the model's.

    `own` has the model's value of each name, for each subject.
    """
    limits = dict(zip(free.names, zip(free.low, free.high, strict=True), strict=True))
    start, notes, links = {}, [], {each.name: each.link for each in effects}
    for index, (name, (low, high)) in enumerate(limits.items()):
        start[name] = value = float(np.median(own[name]))
        least, most = links[name][2:4] if name in links else (-np.inf, np.inf)
        low, high = max(low, least), min(high, most)
        if (
            low >= high
            or free.low[index] <= value <= free.high[index]
            and not least <= value <= most
        ):
            raise ModelError(
                f"{name!r} is {value:g}, with the bounds {free.low[index]:g} and "
                f"{free.high[index]:g}, but its distribution lies between {least:g} and {most:g}; "
                "choose another, such as 'normal'"
            )
        if not (low <= value <= high and least < value < most):
            share = 0.9 if value >= high else 0.1
            start[name] = low * (high / low) ** share if low > 0 else low + share * (high - low)
            notes.append(
                f"{name} started at {start[name]:.4g}, since it cannot start at {value:g}."
            )
        low = low + _NEAREST * (start[name] - low) if low == least else low
        limits[name] = low, high - _NEAREST * (high - start[name]) if high == most else high

    def add(name: str, first: float, multiples: tuple[float, float]) -> None:
        start[name], limits[name] = first, (first * multiples[0], first * multiples[1])

    for each in effects:
        values, link = own[each.name], each.link
        if each.name not in free.names and not ((link.low < values) & (values < link.high)).all():
            raise ModelError(
                f"{each.name!r} has a {each.distribution} distribution, so its typical value must "
                f"lie between {link.low:g} and {link.high:g}; choose another, such as 'normal'"
            )
        first = _FIRST_OMEGA
        if each.distribution == "normal":  # It has the parameter's unit.
            size = abs(start.get(each.name, np.abs(values).max()))
            width = np.ptp(limits[each.name]) / 4 if each.name in limits else size or 1
            first *= np.clip(size, width / 100, width) if size else width
        add(omega_name(each), first, _range(each))
    for name in correlated_pairs(effects):
        start[name], limits[name] = 0, (-_STRONGEST_CORRELATION, _STRONGEST_CORRELATION)
    design, sizes = objective.design, []
    for output, kind, scale in zip(
        design.outputs, design.kinds, objective.measured.scale, strict=True
    ):
        for size_name in SIZES[kind]:
            sizes.append(f"{size_name}.{output}")
            has_unit = size_name == "sd" and kind != "lognormal"
            add(sizes[-1], _FIRST_ERROR * (scale if has_unit else 1), _ERROR_RANGE)
    lows, highs = np.array(list(limits.values())).T
    parameters = Parameters(Bounds(lows, highs, tuple(limits)), free.names, effects, tuple(sizes))
    point = parameters.point(start)
    return parameters, np.where(point % 1 == 0, point.clip(_INSIDE, 1 - _INSIDE), point), notes
