"""The distribution of the subjects' parameters, for given estimates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxsim.population.effects import Effect

Values = dict[str, np.ndarray]  # for some of the model's names, with a last axis of subjects


class Population(NamedTuple):
    """A subject has a coordinate for each effect that `varies`, and those are jointly normal.

    A coordinate is h(value) if the typical value is free, and otherwise eta.
    """

    typical: dict[str, float]  # those that are free
    sizes: dict[str, float]  # of the errors
    effects: tuple[Effect, ...]
    varies: Sequence[Effect]  # those whose variance has not collapsed
    root: np.ndarray  # the Cholesky factor of the coordinates' covariance

    @property
    def mean(self) -> np.ndarray:
        typical = self.typical
        means = [x.link.to_normal(typical[x.name]) if x.name in typical else 0 for x in self.varies]
        return np.array(means, float)

    @property
    def covariance(self) -> np.ndarray:
        return self.root @ self.root.T

    def draw(self, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
        """The coordinates of new subjects."""
        return self.mean + generator.standard_normal((*shape, len(self.root))) @ self.root.T

    def values(self, fixed: Mapping[str, np.ndarray], coordinates: np.ndarray) -> Values:
        """The model's inputs. `fixed` has each subject's typical values that are not free."""
        shape = coordinates.shape[:-1]
        values = {name: np.full(shape, value) for name, value in self.typical.items()}
        own = dict(zip(self.varies, np.moveaxis(coordinates, -1, 0), strict=True))
        for each in self.effects:
            coordinate, link = own.get(each, np.zeros(shape)), each.link
            if each.eta:
                values[each.eta] = coordinate
            elif each.name not in values:
                values[each.name] = link.from_normal(link.to_normal(fixed[each.name]) + coordinate)
            elif each in own:
                values[each.name] = link.from_normal(coordinate)
        return values
