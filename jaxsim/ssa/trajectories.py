"""What a stochastic run of a network keeps, and how that is read by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble.arguments import arithmetic
from jaxsim.ensemble.keeping import Keeping
from jaxsim.ensemble.names import CONCENTRATION, PENDING, dotted_names
from jaxsim.ensemble.outputs import Outputs, Places, static
from jaxsim.ensemble.statistics import Statistics
from jaxsim.model import expression as ex
from jaxsim.model.definition import Definition, find_channel
from jaxsim.model.errors import ModelError, UnknownNameError
from jaxsim.model.evaluation import JUMPS, evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import as_numbers


def pending_names(definition: Definition) -> list[str]:
    return dotted_names(PENDING, [channel.label for channel in definition.delayed])


def has_jumps(formula: Expression) -> bool:
    """Whether it is evaluated in double precision, since a rounding could change it by a step."""
    return not formula.operators.isdisjoint(JUMPS)


def _evaluated(formula: Expression, read: Callable[[str], Any], times: Any, dtype: Any) -> Any:
    if dtype != jnp.float64 and has_jumps(formula):
        with arithmetic("float64"):
            return _evaluated(formula, read, times, jnp.float64).astype(dtype)
    time = jnp.asarray(times, dtype)[..., None, :]
    return evaluate(formula, {name: read(name) for name in formula.names}, time, jnp, dtype)


def _volume(definition: Definition, name: str) -> str:
    if name not in definition.compartments:
        raise ModelError(f"{name!r} is in no compartment, so it has no concentration")
    return definition.compartments[name]


@dataclass(frozen=True)
class NetworkReader:
    """`formulas` are evaluated as the run goes, since what they read is not kept."""

    counts: tuple[str, ...]  # every column of the saved counts
    kept: tuple[int, ...]
    variables: tuple[str, ...]
    formulas: tuple[tuple[str, Expression], ...]
    idle: tuple[str, ...] = ()  # species that the run left out

    @property
    def places(self) -> Places:
        reals = (*self.variables, *dict(self.formulas))
        return (
            *((self.counts[column], ("counts", place)) for place, column in enumerate(self.kept)),
            *((name, ("reals", place)) for place, name in enumerate(reals)),
        )

    def __call__(self, saved: Any, inputs: Any) -> tuple[dict[str, Any], Any]:
        times, params, idle = inputs
        counts, variables = saved.counts[:, : len(times)], saved.variables[:, : len(times)]
        reals, shape = variables[..., : len(self.variables)], counts.shape[:2]
        if self.idle:
            counts = self._with_idle(counts, idle.joined(), saved.ending.recorded)

        def read(name: str) -> Any:
            if name in params:
                return jnp.reshape(params[name], (-1, 1))
            if name in self.variables:
                return variables[..., self.variables.index(name)]
            return counts[..., self.counts.index(name)]

        if self.formulas:
            found = [_evaluated(each, read, times, reals.dtype) for _, each in self.formulas]
            found = [jnp.broadcast_to(values, shape)[..., None] for values in found]
            found = [reals, *found] if self.variables else found
            valid = jax.lax.broadcasted_iota(jnp.int32, shape, 1) < saved.ending.recorded[:, None]
            reals = jnp.where(valid[..., None], jnp.concatenate(found, -1), jnp.nan)
        if len(self.kept) < len(self.counts):
            counts = counts[..., np.array(self.kept, np.int32)]
        arrays = {"counts": counts, "reals": reals}
        return {key: each for key, each in arrays.items() if each.size}, saved.ending.reactions

    def _with_idle(self, counts: Any, idle: jax.Array, recorded: Any) -> jax.Array:
        reached = np.arange(counts.shape[1])[None, :, None] < recorded[:, None, None]
        idle = jnp.where(reached, idle.reshape(-1, 1, len(self.idle)), -1)
        left_out = np.isin(self.counts, self.idle)
        order = np.argsort(np.argsort(left_out, kind="stable"))
        return jnp.concatenate([counts, idle], -1)[..., order]


def reader_for(definition: Definition, keeping: Keeping, batched: frozenset[str]) -> NetworkReader:
    chosen = {*keeping.chosen(definition.species, definition.rules), *keeping.wanted}
    dropped = set(definition.species) - chosen
    formulas = {
        name: rule
        for name, rule in definition.rules.items()
        if (name in chosen if rule.names & dropped else keeping.save == "moments")
    }
    # In such a compartment, a concentration's moments are those of the amount, scaled.
    fixed = set(definition.parameters).difference(definition.variables, batched)
    for name, volume in definition.compartments.items():
        kept = name in formulas or name not in dropped and name not in definition.rules
        varies = kept and volume not in fixed
        if keeping.save == "moments" and varies or CONCENTRATION + name in chosen:
            ratio = ex.name(name) / ex.name(volume)
            formulas[CONCENTRATION + name] = ex.substitute(ratio, definition.rules)
    for name in keeping.wanted:
        if str(name).startswith(CONCENTRATION):
            _volume(definition, name.removeprefix(CONCENTRATION))
        if name in definition.parameters and name not in definition.variables:
            if np.ndim(definition.start[name]):
                raise ModelError(f"{name!r} is an array, and only single numbers have a histogram")
            formulas[name] = ex.name(name)
    counts = (*definition.species, *pending_names(definition))
    columns = tuple(column for column, name in enumerate(counts) if name not in dropped)
    return NetworkReader(counts, columns, definition.variables, tuple(formulas.items()))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trajectories(Outputs):
    """The outputs of a network.

    Attributes:
        initial: Each species' count at `t0`, with a leading axis if it differs by replicate.
        algorithm: "unrolled" or "table".
    """

    initial: Mapping[str, Any]
    _pending: Mapping[str, Any]  # completion times at `t0`, as they were given
    _doses: tuple[Mapping[str, Mapping[str, Any]], ...]  # each as {species: its numbers}
    algorithm: str = static()
    _definition: Definition = static()

    @property
    def species(self) -> tuple[str, ...]:
        """Those that were kept."""
        return tuple(name for name in self._definition.species if name in self._kept)

    @property
    def names(self) -> tuple[str, ...]:
        """All that can change and be read: species, rules, and parameters that events set."""
        rules = filter(self._can_read, self._definition.rules)
        return (*self.species, *rules, *self._definition.variables)

    @property
    def _model_name(self) -> str:
        return self._definition.name

    def _can_read(self, rule: str) -> bool:
        reads = self._definition.rules[rule].names
        return rule in self._kept or all(r in self._kept or r in self.params for r in reads)

    def _derived(self, name: str) -> jax.Array:
        if name in self._definition.rules and self._can_read(name):
            rule = self._definition.rules[name]
            values = _evaluated(rule, self.__getitem__, self.times, jnp.result_type(float))
            return jnp.where(self._valid(), values, jnp.nan)
        if str(name).startswith(CONCENTRATION):
            return self.concentration(name.removeprefix(CONCENTRATION))
        raise self._missing(name)

    def _missing(self, name: str) -> ModelError:
        if name not in self._definition.start:
            return super()._missing(name)
        reads = "reads a species that " * (name in self._definition.rules)
        return UnknownNameError(f"{name!r} {reads}was not kept; add {name!r} to species=")

    def _statistics(self, name: str, ddof: int = 0) -> Statistics:
        if name in self._kept or not str(name).startswith(CONCENTRATION):
            return super()._statistics(name, ddof)
        inside = name.removeprefix(CONCENTRATION)
        amount = super()._statistics(inside, ddof)
        size = as_numbers(self.params[_volume(self._definition, inside)], "a volume")
        return Statistics(*(each / size[..., None] for each in amount))

    def pending(self, name: str) -> jax.Array:
        """How many completions of a delayed reaction are still to come: `(replicates, times)`."""
        index = find_channel(self._definition.delayed, name, "delayed reaction")
        return self[pending_names(self._definition)[index]]

    def concentration(self, name: str) -> jax.Array:
        """A species' amount divided by the size of its compartment."""
        if self._save == "moments":
            return self[CONCENTRATION + name]
        amount, volume = self[name], self[_volume(self._definition, name)]
        return jnp.where(self._valid(), amount.astype(float) / volume, jnp.nan)
