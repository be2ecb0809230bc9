"""A model with its table and its random effects, and simulations of it with given estimates."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxsim import api
from jaxsim.dde.solving import system_for
from jaxsim.ensemble.keys import typed_key
from jaxsim.fitting import noise
from jaxsim.fitting.objective import prepare_objective
from jaxsim.model.dde import DDE
from jaxsim.model.errors import Argument, ModelError
from jaxsim.model.network import Network
from jaxsim.population.conditional import Conditional, own_values
from jaxsim.population.distribution import Population, Values
from jaxsim.population.effects import Effect, with_etas
from jaxsim.subjects.options import TableOptions, TableSource

if TYPE_CHECKING:
    import pandas

RTOL = 1e-6
STUDY_REPLICATES = 1024  # by which a fit is judged
_NOISY = 0.01  # An error of so much of a prediction hides that of a loose tolerance.
_AT_ONCE = 128  # replicates of the study
_MOST_UNSOLVED = (
    0.03  # of those. A population with more is not the one that its estimates describe.
)


def generator_for(key: jax.Array) -> np.random.Generator:
    """The draws are made on the host, where they are also weighed."""
    return np.random.default_rng(np.asarray(jax.random.key_data(typed_key(key))))


class Study:
    """What a population fit was made from."""

    def __init__(
        self,
        model: Network | DDE,
        table: TableSource,
        effects: tuple[Effect, ...],
        options: TableOptions,
    ) -> None:
        self.model, self.options = with_etas(api.continuous(model), effects), options
        self.objective, self.seen = prepare_objective(self.model, table, options)
        if bound := {each.name for each in effects} & self.seen.records.covariates.keys():
            raise ModelError(f"{min(bound)!r} is both random and a covariate")
        if len(self.seen.records.subjects) < 2:
            raise ModelError(
                "a population needs several subjects, and the table has one; name their column in ",
                Argument("columns", "TITLE", key="subject"),
            )
        self.conditional = Conditional(self.objective, self.seen, effects)
        self.logged = self.objective.error_kinds == "lognormal"

    def values(self, population: Population, coordinates: np.ndarray) -> Values:
        return population.values(self.conditional.fixed, coordinates)

    def individual_values(self, population: Population, coordinates: np.ndarray) -> Values:
        """Each subject's covariates and random parameters, at its start."""
        given = {name: x[0] for name, x in self.values(population, coordinates[None]).items()}
        names = [*self.seen.records.covariates, *(x.name for x in population.effects)]
        return own_values(self.objective.cohort, given, names)

    def replicates(
        self, population: Population, count: int, generator: np.random.Generator
    ) -> np.ndarray:
        """The study over again with new subjects, as `(count, measurements)`.

        Each is a simulated value less the measured one, on the scale where errors are normal. It is
        NaN where the solve failed.
        """
        parts, drawn = [], population.draw((count, len(self.conditional.subjects)), generator)
        typical = self.conditional.rows(self.values(population, drawn[:1]), population.sizes)
        is_noisy = np.all(typical.sd > _NOISY * np.where(self.logged, 1, np.abs(typical.predicted)))
        solver = self.conditional.roughly() if is_noisy else self.conditional
        for part in np.split(drawn, range(_AT_ONCE, count, _AT_ONCE)):
            rows = solver.rows(self.values(population, part), population.sizes)
            found = rows.sd * generator.standard_normal(rows.sd.shape) - rows.misfit
            parts.append(np.where(np.isnan(rows.predicted), np.nan, found))
        shares = self.unsolved(replicates := np.concatenate(parts))
        if shares[subject := int(shares.argmax())] > _MOST_UNSOLVED:
            draw = np.isnan(replicates[:, self.conditional.owner == subject]).any(1).argmax()
            when = f"for {shares[subject]:.0%} of the fitted population's values"
            raise self.conditional.explain(subject, self.values(population, drawn), draw, when)
        return replicates

    def as_measured(self, differences: np.ndarray) -> np.ndarray:
        """The values that differ so from the measured ones, as in `replicates`."""
        return noise.moved(self.seen.value, differences, self.logged)

    def unsolved(self, replicates: np.ndarray) -> np.ndarray:
        """The share of each subject's `replicates` that has failed."""
        shares = np.zeros(len(self.conditional.subjects))
        np.maximum.at(shares, self.conditional.owner, np.isnan(replicates).mean(0))
        return shares

    def reproduces(
        self, population: Population, individuals: "pandas.DataFrame", residuals: "pandas.DataFrame"
    ) -> bool:
        """Whether it gives these tables of a fit."""
        system, sizes = system_for(self.model), set(self.objective.design.size_names)
        names = {*population.typical, *(each.name for each in population.effects)}
        if not (
            sizes == population.sizes.keys()
            and names <= {*system.parameters, *system.species}
            and list(self.conditional.subjects) == list(individuals.index)
            and np.array_equal(self.seen.value, residuals["value"])
        ):
            return False
        etas = individuals[[f"eta.{each.name}" for each in population.varies]].to_numpy()
        rows = self.conditional.rows(
            self.values(population, population.mean + etas[None]), population.sizes
        )
        return (
            not (np.abs(rows.misfit[0] / rows.sd[0] - residuals["iwres"]) > 0.01).any()
            and np.isfinite(rows.deviance).all()
        )
