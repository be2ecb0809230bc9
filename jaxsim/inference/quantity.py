"""A quantity of a stochastic run whose mean is wanted, and the ways in which names enter it."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.ensemble.options import RunOptions
from jaxsim.model import expression as ex
from jaxsim.model.arguments import read_replicates
from jaxsim.model.definition import Definition
from jaxsim.model.doses import FIELDS, Dose, count_lists, every_dose
from jaxsim.model.errors import ModelError, require_known
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network
from jaxsim.model.parsing import parse
from jaxsim.model.values import Array, Values, is_traced, shape_of
from jaxsim.network.request import Request, read_request, refuse_deterministic, require_network
from jaxsim.results.result import Result
from jaxsim.runs import simulate_model


@dataclass(frozen=True)
class Quantity:
    """The formula `of`, with rules written out, in the run of a model that has these arguments."""

    model: Network
    times: ArrayLike
    of: Expression
    options: RunOptions

    @property
    def definition(self) -> Definition:
        return self.model._definition

    def request(self) -> Request:
        """The run's numbers, checked. It has no doses, since a steady one needs a solve."""
        replicates = self.options.replicates or count_lists(self.options.doses)
        options = dataclasses.replace(self.options, doses=None, replicates=replicates)
        return read_request(self.model, self.times, options)

    def with_values(self, values: Mapping[str, Array]) -> "Quantity":
        """The same with other values of some parameters and initial counts."""
        params, initial = dict(self.options.params or {}), dict(self.options.initial or {})
        for name, value in values.items():
            (initial if name in self.definition.species else params)[name] = value
        options = dataclasses.replace(self.options, params=params, initial=initial)
        return dataclasses.replace(self, options=options)

    def run(self) -> Result:
        """Simulate, and keep only the species that `of` reads."""
        species = self.definition.species
        kept = [name for name in species if name in self.of.names] or species[:1]
        options = dataclasses.replace(self.options, species=kept)
        found = simulate_model(self.model, self.times, options)
        assert isinstance(found, Result)
        return found

    def along(self, run: Result, values: Mapping[str, Array] | None = None) -> Array:
        """Its paths, as `(replicates, times)`. `values` stand in for the run's parameters."""
        changing = (*self.definition.species, *self.definition.variables)
        fixed = run.params if values is None else values
        read = {
            name: run[name] if name in changing else fixed[name].reshape(-1, 1)
            for name in self.of.names
        }
        shape, times = (len(run.replicates), len(run.times)), run.times[None]
        if not is_traced(read, times, run.status):
            return np.broadcast_to(evaluate(self.of, read, times), shape)
        found = evaluate(self.of, read, times, jnp, jnp.result_type(float))
        return jnp.broadcast_to(found, shape) * jnp.where(run.status == 0, 1, jnp.nan)[:, None]

    def dose_formulas(self, dose: Dose) -> dict[str, Expression]:
        """The numbers of a dose that are given as formulas, by field."""
        return {
            field: parse(given, self.definition.start, f"the {field} of a dose")
            for field in FIELDS
            if isinstance(given := getattr(dose, field), str | Expression)
        }

    def in_doses(self, fields: Collection[str] = FIELDS) -> list[Expression]:
        """The formulas that any dose has for these fields."""
        doses = map(self.dose_formulas, every_dose(self.options.doses))
        return [each[field] for each in doses for field in fields if field in each]

    def formulas_at_start(self) -> dict[str, Expression]:
        """The starting values that are formulas, and that the run does not set."""
        given = {*(self.options.params or ()), *(self.options.initial or ())}
        return {
            name: value
            for name, value in self.definition.start.items()
            if isinstance(value, Expression) and name not in given
        }

    def moved_by(self, names: Iterable[str]) -> frozenset[str]:
        """The names, and those whose starting values are worked out from them."""
        moved = set(names)
        for name, formula in self.formulas_at_start().items():
            if not formula.names.isdisjoint(moved):
                moved.add(name)
        return frozenset(moved)


def read_quantity(model: Network, times: ArrayLike, of: str, options: RunOptions) -> Quantity:
    """Check a model, and parse `of` against its names."""
    require_network(model)
    definition = model._definition
    refuse_deterministic(definition)
    if not isinstance(of, str):
        raise ModelError(f"of must be the name of a species, or a formula, not {of!r}")
    formula = parse(of, definition.start, "of")
    require_known(sorted(formula.names), definition.start, "name", "of")
    formula = ex.substitute(formula, definition.rules)
    if "delay" in formula.operators or any(shape_of(definition.start[x]) for x in formula.names):
        raise ModelError(f"of={of!r} can read neither an array nor a past value")
    read_replicates(options.replicates)
    return Quantity(model, times, formula, options)


def with_definition(model: Network, definition: Definition) -> Network:
    """A network that only the engine may read: its definition has names that no user can write."""
    derived = object.__new__(Network)
    vars(derived).update(vars(model), _definition=definition)
    return derived


def typical(values: Values) -> dict[str, np.ndarray]:
    """Each name's value or, if the replicates differ in it, their mean."""
    return {
        name: np.mean(value, 0) if name in values.batched else np.asarray(value)
        for name, value in values.by_name.items()
    }
