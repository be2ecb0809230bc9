"""The length of a leap, and which channels take part in it.

This follows Cao, Gillespie and Petzold (2006, J. Chem. Phys. 124, 044109). Let g_i be the most by
which a relative change of the counts is magnified in a propensity that reads species i. With the
tolerance e, the drift m_i and the variance s_i of that species over a unit of time, a leap keeps

    |m_i| tau <= e x_i / g_i    and    s_i tau <= (e x_i / g_i)^2.

Two things are added. At a steady state those bounds allow a leap longer than the time in which a
fluctuation relaxes, which inflates the variance; so at most a share 1.7 sqrt(e) of any species may
turn over in a leap. And a channel is critical, and fires exactly, if a single firing would pass the
first bound, or changes a species that matters by over a fortieth.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.hints import Stage
from jaxsim.backend.intervals import enclose
from jaxsim.leap.channels import Channels, Group, channels_of, largest, rows, total
from jaxsim.leap.steepness import (
    FEWEST,
    SHARE_OF_A_MARGIN,
    SLACK,
    STEEPEST,
    from_bounds,
    from_points,
    gentle_if,
)
from jaxsim.model.errors import ModelError
from jaxsim.model.expression import ONE, Expression, apply
from jaxsim.model.values import Array, PyTree
from jaxsim.network.program import TOLERANCE, Numbers, Program
from jaxsim.ssa import table
from jaxsim.ssa.state import Evaluator, ReplicateState

# With this and FEWEST, the chance that a leap uses up a species is below 1e-10.
_MOST_TURNOVER = 0.3
_FEWEST_FIRINGS = 12  # A leap costs about as much as so many exact steps.


class ChannelRates:
    """Evaluates a network's channels, in every lane.

    Attributes:
        program: With a law for every reaction.
        stepped: What exact steps run, which is the same or else a table.
    """

    def __init__(
        self, program: Program, axes: PyTree, numbers: Numbers, lanes: int, stage: Stage
    ) -> None:
        self.stepped, self.axes, self.numbers, self.stage = program, axes, numbers, stage
        self.program = program.tree and program.tree.written_out or program
        self.channels: Channels = channels_of(self.program)
        self.tolerance, self.lanes = numbers.constants[TOLERANCE], lanes
        self.constants = {
            tuple(leaves): self._constants(leaves)
            for group in (*self.channels.laws, *self.channels.margins)
            for name, leaves in group.leaves.items()
            if name.startswith("constant")
        }

    def _constants(self, leaves: Sequence[Expression]) -> jax.Array:
        tree, numbers = self.stepped.tree, self.numbers
        if tree is None or numbers.rates is None:
            return self._stacked([numbers.constants.get(x.value, x.value) for x in leaves])
        rates = table.columns(numbers.rates)
        first = len(rates) - len(tree.leap_constants)
        row_of = {name: row for row, name in enumerate(tree.leap_constants, first)}
        named = np.array([[x.operator == "name"] for x in leaves])
        written = np.array([[0 if x.operator == "name" else x.value] for x in leaves], rates.dtype)
        return jnp.where(
            named, rows(rates, np.array([row_of.get(x.value, 0) for x in leaves])), written
        )

    def _stacked(self, values: Sequence[Array | float]) -> jax.Array:
        shape = np.broadcast_shapes((1,), *map(np.shape, values))
        return jnp.stack(
            [jnp.broadcast_to(jnp.asarray(x, self.program.dtype), shape) for x in values]
        )

    def read(self, state: ReplicateState, formula: Expression) -> jax.Array:
        each = jax.vmap(lambda *given: Evaluator(self.program, *given)(formula), (self.axes, 0))
        return each(self.numbers, state)

    def _values(
        self, group: Group, state: ReplicateState, counts: jax.Array
    ) -> dict[str, jax.Array]:
        variables = dict(zip(self.program.variables, state.variables, strict=True))

        def column(kind: str, leaves: list[Expression]) -> jax.Array:
            if kind == "count":
                return rows(counts, np.array([self.channels.species[x.value] for x in leaves]))
            if kind == "variable":
                return self._stacked([variables[x.value] for x in leaves])
            return self.constants[tuple(leaves)]

        return {name: column(name.split()[0], leaves) for name, leaves in group.leaves.items()}

    def _evaluate(
        self, group: Group, state: ReplicateState, values: dict[str, jax.Array]
    ) -> jax.Array:
        if "function" in group.form.operators:
            moved = (values[name][0] for name in group.counts)
            found: Array = self.read(self._with_counts(group, state, moved), group.form)
        else:
            found = group.evaluate(values, self.program.dtype)
        return jnp.broadcast_to(found, (len(group.members), self.lanes))

    def propensities(self, state: ReplicateState, counts: jax.Array) -> jax.Array:
        """Those of the reactions, if the species had these `counts`."""

        def of(group: Group) -> jax.Array:
            return self._evaluate(group, state, self._values(group, state, counts))

        parts = [self.stage(functools.partial(of, group)) for group in self.channels.laws]
        return self.joined(parts)

    def joined(self, parts: Sequence[jax.Array]) -> jax.Array:
        return self.stage(lambda: jnp.concatenate(parts)) if parts[1:] else parts[0]

    def steepness(
        self, group: Group, state: ReplicateState, counts: jax.Array, is_margin: bool
    ) -> jax.Array:
        """A product's order, or as `steepness` finds it. A margin may change by more than a law."""
        shape = (len(group.members), self.lanes)
        if group.order is not None or not group.counts:
            return jnp.full(shape, group.order or 0, counts.dtype)
        values, tolerance = self._values(group, state, counts), self.tolerance
        read = [values[name] for name in group.counts]

        def at(moved: Iterable[jax.Array]) -> jax.Array:
            changed = dict(zip(group.counts, moved, strict=True))
            return self._evaluate(group, state, values | changed)

        gentle, probed = jnp.bool_(False), jnp.zeros(shape, counts.dtype)
        if (conditions := gentle_if(group.form, group.counts)) is not None:
            scale = jnp.minimum(tolerance / SHARE_OF_A_MARGIN, 1) if is_margin else 1
            probed = scale * from_points(at, read, tolerance)
            if not conditions:
                return probed
            test = group._replace(form=apply("and", ONE, *conditions))
            gentle = test.evaluate(values, self.program.dtype) != 0

        def bounds(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
            if "function" in group.form.operators:
                return self._bounds_of_function(group, state, low, high)
            return enclose(at, low, high, counts.dtype)

        # Over the wider box, a margin may then come to zero but not pass it.
        allowed = SHARE_OF_A_MARGIN / SLACK if is_margin else tolerance
        try:
            bounded = from_bounds(bounds, jnp.stack(read), at(read), tolerance, allowed, ~gentle)
        except ModelError:
            # Nothing is known about it, so the species that it reads take exact steps.
            return jnp.full(shape, STEEPEST, counts.dtype)
        return jnp.where(gentle, probed, bounded)

    def _bounds_of_function(
        self, group: Group, state: ReplicateState, low: jax.Array, high: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Bounded for one lane and then mapped, so that the bounds see it as it was written."""

        def of_lane(
            numbers: Numbers, state: ReplicateState, *box: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            def at(moved: jax.Array) -> jax.Array:
                there = self._with_counts(group, state, moved)
                return Evaluator(self.program, numbers, there)(group.form)

            return enclose(at, box[0], box[1], low.dtype)

        each = jax.vmap(of_lane, (self.axes, 0, 1, 1))
        lower, upper = each(self.numbers, state, low[:, 0], high[:, 0])
        return lower[None], upper[None]

    def _with_counts(
        self, group: Group, state: ReplicateState, moved: Iterable[jax.Array]
    ) -> ReplicateState:
        """The state with other counts of the species that a function reads."""
        counts = list(state.counts)
        for name, count in zip(group.counts, moved, strict=True):
            counts[self.channels.species[group.leaves[name][0].value]] = count
        return state._replace(counts=tuple(counts))


class LeapChoice(NamedTuple):
    """How long a leap is, and which channels take part."""

    leaps: jax.Array  # by channel; none does unless the leap `pays`
    length: jax.Array
    pays: jax.Array
    drift: jax.Array  # by species


def choose_leap(
    rates: ChannelRates,
    state: ReplicateState,
    counts: jax.Array,
    propensities: jax.Array,
    flows: Sequence[jax.Array],
    delays: Sequence[jax.Array],
) -> LeapChoice:
    """The longest leap within the bounds above, and whether it is cheaper than exact steps.

    `flows` are the rates at which batches are completing, and `delays` their delays.
    """
    channels, stage, tolerance = rates.channels, rates.stage, rates.tolerance
    program, reactions = rates.program, len(propensities)
    one = jnp.ones((1, rates.lanes), counts.dtype)

    def steepness(group: Group, is_margin: bool) -> jax.Array:
        return stage(lambda: rates.steepness(group, state, counts, is_margin))

    orders = [steepness(group, False) for group in channels.laws]
    steep = rates.joined(orders + [steepness(group, True) for group in channels.margins])
    magnified = channels.readers.largest(steep, stage)
    matters, floor = channels.matters[:, None].astype(counts.dtype), jnp.maximum(counts, 0.5)
    per_molecule = stage(lambda: matters * jnp.maximum(magnified, 1) / (tolerance * floor))
    strain = stage(lambda: jnp.maximum(per_molecule, matters * FEWEST / floor))
    strain = channels.changed.largest(strain, stage)

    rate, order = propensities, steep[:reactions]
    mean = square = jnp.ones((), counts.dtype)  # of the size of a burst
    if channels.bursts or flows:
        sources = channels.row_of[list(channels.bursts)]
        own = [propensities[row][None] for row in sources]
        rate = rates.joined([propensities, *own, *(flow[None] for flow in flows)])
        order = rates.joined([order, *(order[row][None] for row in sources), *[one] * len(flows)])
    if channels.bursts:
        sizes = [
            each.moments(functools.partial(rates.read, state)) for each in channels.bursts.values()
        ]
        mean, square = (
            rates.joined(
                [jnp.ones_like(propensities), *(x[None] for x in each), *[one] * len(flows)]
            )
            for each in zip(*sizes, strict=True)
        )
        # A burst and its reaction leap together or not at all.
        strain, partner = strain * jnp.sqrt(jnp.maximum(square, 1)), np.arange(len(rate))
        partner[sources] = reactions + np.arange(len(sources))
        partner[partner[sources]] = sources
        strain = jnp.maximum(strain, rows(strain, partner))
    leaps: Array = channels.may_leap[:, None] & (strain <= 1) & (rate < jnp.inf)
    starts = channels.row_of[[program.completions[index].law for index in program.batched]]
    for row, delay in zip(starts, delays, strict=True):
        leaps &= (np.arange(len(rate)) != row)[:, None] | (delay > 0)[None]
    leaps = stage(lambda: leaps & True)

    flux, noise, churn = (
        stage(functools.partial(_where_leaping, leaps, rate * x))
        for x in (mean, square, mean * jnp.maximum(order, 1))
    )
    drift, spread = channels.drift.times(flux, stage), channels.spread.times(noise, stage)
    turnover = channels.turnover.times(churn, stage)
    share = jnp.minimum(1.7 * jnp.sqrt(tolerance), _MOST_TURNOVER)

    def paces() -> jax.Array:
        moving = jnp.maximum(jnp.abs(drift) * per_molecule, spread * per_molecule**2)
        return jnp.maximum(moving, matters * turnover / (share * floor))

    leaping = total(stage(lambda: jnp.where(leaps, rate, 0)), stage)
    critical = total(stage(lambda: jnp.where(leaps | (rate == jnp.inf), 0, rate)), stage)
    # No count may wrap around unseen.
    pace = (total(flux, stage) + leaping) * (channels.largest_gain / most_firings(program))
    pace = jnp.maximum(pace, largest(stage(paces), stage))
    for row, delay in zip(starts, delays, strict=True):
        pace = jnp.maximum(pace, jnp.where(leaps[row], 1 / delay, 0))
    pays = stage(lambda: (leaping > 0) & (leaping >= _FEWEST_FIRINGS * (pace + critical)))
    return LeapChoice(
        jnp.logical_and(leaps, pays[None]),
        stage(lambda: jnp.where(pays, 1 / pace, jnp.inf)),
        pays,
        drift,
    )


def _where_leaping(leaps: Array, values: jax.Array) -> jax.Array:
    return jnp.where(leaps, values, 0)


def most_firings(program: Program) -> int:
    """The most firings in one leap or batch. A heap holds a batch's size as a float."""
    return 2**22 if program.heaps else 2**28
