"""A network as a Markov chain on the host. A state is a row of counts."""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxsim.model import expression as ex
from jaxsim.model.algebra import factors
from jaxsim.model.definition import Definition
from jaxsim.model.draws import mean_of
from jaxsim.model.errors import ModelError
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network
from jaxsim.model.values import Array, is_traced, read_overrides, resolve
from jaxsim.network.propensities import call_propensity, law_factors, law_inputs, whole_gains
from jaxsim.network.request import refuse_deterministic, require_network
from jaxsim.ssa.inputs import whole_count
from jaxsim.validation.references.bursts import BurstSize, NoReferenceError, burst_size

_STEP = 1e-5  # relative; a law's slope is then right to about ten digits


def starting_values(
    model: Network,
    params: Mapping[str, object] | None,
    initial: Mapping[str, object] | None,
    t0: Array | float,
) -> dict[str, Array]:
    """Every name's value at `t0`, which all replicates must share."""
    require_network(model)
    definition = model._definition
    refuse_deterministic(definition)
    overrides = read_overrides(
        params, initial, definition.parameters, definition.species, definition.rules
    )
    if is_traced(overrides, t0):
        raise ModelError("validation does not run under jit")
    values = resolve(definition.start, overrides, t0)
    if varied := values.batched & values.overridden:
        raise ModelError(f"{min(varied)!r} differs by replicate; validate one value at a time")
    counts = {name: whole_count(values.by_name[name], name) for name in definition.species}
    return {**values.by_name, **counts}


def largest_jumps(model: Network) -> dict[str, float]:
    """The most that one reaction changes each species, and at least 1."""
    jumps = dict.fromkeys(model.species, 1.0)
    for channel in model._definition.channels:
        for name in {*channel.change, *channel.completion}:
            first, later = channel.change.get(name, 0), channel.completion.get(name, 0)
            # With a delay of zero, the two are one jump.
            jumps[name] = max(jumps[name], abs(first), abs(later), abs(first + later))
    return jumps


def burst_sizes(definition: Definition, values: Mapping[str, Array]) -> dict[int, BurstSize]:
    """The size of each burst, by its reaction's number."""
    return {
        index: burst_size(channel, definition.species, values)
        for index, channel in enumerate(definition.channels)
        if channel.burst
    }


def _large(size: BurstSize, values: Mapping[str, Array]) -> float:
    """A size that about one burst in twenty exceeds, or fewer."""
    mean = mean_of(size.draw) if size.draw else None
    return size.least + (3 * float(evaluate(mean, values, 0)) + 1 if mean else 0)


class Nearby(NamedTuple):
    """Every name's value at some parameters, and a step above and below each that varies.

    The names in `batched` have 1 + 2 `len(steps)` values: the middle, those above, those below.
    """

    values: Mapping[str, Array]
    batched: frozenset[str]
    steps: np.ndarray

    def member(self, index: int) -> dict[str, Array]:
        return {k: v[index] if k in self.batched else v for k, v in self.values.items()}

    def with_slopes(self, found: np.ndarray) -> np.ndarray:
        """From rows for these values, the middle row and its derivative by each parameter."""
        size = len(self.steps)
        widths = 2 * self.steps.reshape(-1, *[1] * (found.ndim - 1))
        return np.concatenate([found[:1], (found[1 : size + 1] - found[size + 1 :]) / widths])


def nearby(
    definition: Definition, given: Mapping[str, Array], varied: Mapping[str, float], t0: float
) -> Nearby:
    """The values for central differences of the laws by the `varied` parameters."""
    middle = np.array(list(varied.values()), float)
    steps = _STEP * np.where(middle == 0, 1e-2, np.abs(middle))
    moves = np.diag(steps)
    rows = middle + np.concatenate([np.zeros((1, len(steps))), moves, -moves])
    values = resolve(definition.start, {**given, **dict(zip(varied, rows.T, strict=True))}, t0)
    return Nearby(values.by_name, values.batched, steps)


class Chain:
    """`changes[jump]` is added to a state at the rate `laws[jump]`.

    A reaction is one jump, or one for each size of its burst. A geometric burst has no memory, so
    it is made a molecule at a time, which keeps the matrix narrow. A further column of the state is
    1 while it lasts. No time passes in such a state, and its "rates" are chances.
    """

    def __init__(self, model: Network, values: Mapping[str, Array]) -> None:
        self.definition = definition = model._definition
        _refuse_memory(model)
        self.species, self.values, self.jumps = definition.species, values, largest_jumps(model)
        self.bursts = burst_sizes(definition, values)
        phases = {i: f"burst {i}" for i, size in self.bursts.items() if size.is_geometric}
        self.columns = (*self.species, *phases.values())
        self.start = np.array([values.get(name, 0) for name in self.columns], np.int64)
        self.labels: list[str] = []
        self.laws: list[Expression] = []
        self.mean_field: list[tuple[Expression, np.ndarray]] = []  # rates, and what they change
        places = {name: column for column, name in enumerate(self.columns)}
        changes = []

        def vector(gains: Mapping[str, float], label: str) -> np.ndarray:
            found = np.zeros(len(places), np.int64)
            for name, gain in whole_gains(gains, f"reaction {label!r}").items():
                found[places[name]] = gain
            return found

        resting = ex.ONE - ex.add(*map(ex.name, phases.values())) if phases else ex.ONE
        for index, channel in enumerate(definition.channels):
            if not channel.change:
                continue
            above, below, falling = law_factors(
                channel, definition.discrete_mass_action, lambda x: x.names.isdisjoint(places)
            )
            law = ex.multiply(*above, *falling) / ex.multiply(*below)
            change = vector(channel.change, channel.label)
            jumps = [(law * resting, change)]
            if channel.burst:
                size, each = self.bursts[index], vector(channel.burst.change, channel.label)
                change = change - each
                self.mean_field.append((law * (mean_of(channel.burst.size) or ex.ONE), each))
                if size.draw and size.is_geometric:
                    mean, phase = size.draw.operands[0], vector({phases[index]: 1}, channel.label)
                    ends = ex.name(phases[index]) / (ex.ONE + mean)
                    begins = change + size.least * each + phase
                    jumps = [(law * resting, begins), (mean * ends, each), (ends, -phase)]
                else:
                    jumps = [(law * resting * p, change + n * each) for n, p in size.chances()]
                for column in np.flatnonzero(each):
                    name = self.species[column]
                    self.jumps[name] = max(self.jumps[name], each[column] * _large(size, values))
            self.mean_field.append((law, change))
            for rate, gains in jumps:
                if gains.any():
                    self.labels.append(channel.label)
                    self.laws.append(rate)
                    changes.append(gains)
        self.changes = np.array(changes, np.int64).reshape(len(changes), len(places))

    @property
    def quantities(self) -> dict[str, Expression]:
        """The species and the rules, as formulas."""
        return {name: ex.name(name) for name in self.species} | dict(self.definition.rules)

    @functools.cached_property
    def rate_constants(self) -> tuple[list[Expression], frozenset[str]]:
        """The factor of each law that reads no count, and the names that the other factors read."""
        constants, others = [], set[str]()
        for law in self.laws:
            sides = factors(law)
            above, below = (
                [
                    x
                    for x in side
                    if x.names.isdisjoint(self.columns) and "function" not in x.operators
                ]
                for side in sides
            )
            constants.append(ex.multiply(*above) / ex.multiply(*below))
            for factor in {*sides[0], *sides[1]} - {*above, *below}:
                others |= {*self.values} if "function" in factor.operators else factor.names
        return constants, frozenset(others)

    def read(
        self,
        formulas: list[Expression],
        states: np.ndarray,
        time: float = 0,
        values: Mapping[str, Array] | None = None,
    ) -> np.ndarray:
        """Each formula in each state, as `(states, formulas)`."""
        given = self.values if values is None else values
        counts = dict(zip(self.columns, states.T.astype(np.float64), strict=True))
        values = {**given, **counts}

        def special(node: Expression) -> np.ndarray:
            params = {name: given[name] for name in self.definition.parameters}
            # Padded, since JAX compiles each operation again for a new shape.
            size = max(1 << (len(states) - 1).bit_length(), 1024)
            padded = {name: np.resize(counts[name], size) for name in self.species}
            with jax.enable_x64(True):
                found = jax.vmap(
                    lambda x: call_propensity(node.value, np.float64(time), x, params)
                )(padded)
                return np.asarray(found)[: len(states)]

        found = np.empty((len(formulas), len(states)))
        for row, formula in enumerate(formulas):
            found[row] = evaluate(formula, values, time, special=special)
        return found.T

    def read_nearby(
        self, formulas: list[Expression], states: np.ndarray, near: Nearby, time: float = 0
    ) -> np.ndarray:
        """Each formula in each state at each of the values, as `(values, formulas, states)`."""
        size = 1 + 2 * len(near.steps)
        if any("function" in formula.operators for formula in formulas):
            members = map(near.member, range(size))
            return np.stack([self.read(formulas, states, time, each).T for each in members])
        values = {k: v[:, None] if k in near.batched else v for k, v in near.values.items()}
        values.update(zip(self.columns, states.T.astype(np.float64, order="C"), strict=True))
        found = np.empty((size, len(formulas), len(states)))
        for row, formula in enumerate(formulas):
            found[:, row] = evaluate(formula, values, time)
        return found

    def require_continuous(self, varied: Collection[str]) -> None:
        """Refuse to vary names that whole numbers are computed from."""
        whole = {*self.species}.union(*(size.whole for size in self.bursts.values()))
        if names := whole.intersection(varied):
            raise ModelError(
                f"{min(names)!r} is a whole number of molecules, so nothing has a derivative by "
                "it, or by a parameter that sets it"
            )

    def describe(self, state: np.ndarray) -> str:
        pairs = [f"{name} = {count}" for name, count in zip(self.species, state, strict=False)]
        return ", ".join([*pairs[:8], "..."] if len(pairs) > 8 else pairs)


def _refuse_memory(model: Network) -> None:
    definition = model._definition
    if channel := next(iter(definition.delayed), None):
        raise NoReferenceError(
            f"reaction {channel.label!r} is delayed, so there is no master equation"
        )
    if trigger := next(iter(definition.triggers), None):
        raise NoReferenceError(f"the master equation is not solved with events ({trigger.label!r})")
    for channel in definition.channels:
        if law_inputs(channel, definition)[0]:
            raise NoReferenceError(
                f"the master equation is not solved for a law that reads the time "
                f"({channel.label!r})"
            )
