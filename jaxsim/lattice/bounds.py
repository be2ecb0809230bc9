"""The groups of a continuous phase, and the upper bounds on their rates that thinning needs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from jax.typing import ArrayLike

from jaxsim.backend.intervals import enclose
from jaxsim.lattice.choices import number, pair_factor
from jaxsim.lattice.population import influx_sites
from jaxsim.lattice.state import Agent, Context, Site, Tables, get
from jaxsim.lattice.turn import removes
from jaxsim.model.errors import ModelError
from jaxsim.model.expression import Expression
from jaxsim.model.lattice import rules as lr
from jaxsim.model.lattice.grid import coordinates
from jaxsim.model.lattice.stages import LatticeStage

# A rate is computed once for its bound and again for its turn, and may be rounded differently.
_MARGIN = 1 + 2.0**-10
# A bound will do if it is within this factor of the rate, or makes so few offers to an agent.
_MOST_SLACK, _FEW_OFFERS = 4, 8
_NARROWEST, _MOST_WINDOWS = 2.0**-22, 1000


class Groups:
    """One for each kind that has a rule, and then one for the sites of any influx.

    A bound holds for the `duration` from the context's time. It is NaN if a rate is not valid.

    Attributes:
        varies: Whether a rate can differ within a group, or change with an event.
        timed: Whether a rate is a formula of the time.
        listed: Whether the kinds need lists. The slots are the list of a model's only kind.
        changes: Whether a slot's kind can change, as by a birth or a death.
    """

    def __init__(self, context: Context, stage: LatticeStage, duration: ArrayLike) -> None:
        program, rules = context.program, stage.rules
        self.context, self.stage, self.duration = context, stage, duration
        self.kinds = list(dict.fromkeys(rule.kind for rule in stage.turns))
        self.count = len(self.kinds) + bool(stage.influx)
        self.numbers = np.arange(self.count, dtype=np.int32)
        self.of_kind = np.full(1 + len(program.kinds), -1, np.int32)
        self.of_kind[[*map(program.code, self.kinds)]] = range(len(self.kinds))
        self.sites = influx_sites(stage)
        local = {*program.attributes, *program.fields}
        formulas = [rule.rate for rule in rules if isinstance(rule.rate, Expression)]
        self.varies = len(formulas) < len(rules) or any(each.names & local for each in formulas)
        self.timed = any("time" in each.operators for each in formulas)
        self.listed = bool(self.kinds) and len(program.kinds) > 1
        self.adds = any(isinstance(rule, lr.Divide | lr.Influx) for rule in rules)
        self.removes = any(removes(program, rule) for rule in rules)
        turns = any(isinstance(rule, lr.Change | lr.Interact) for rule in rules)
        self.changes = self.adds or self.removes or turns

    def mapped(self, bound: Callable[[jax.Array], jax.Array], places: jax.Array) -> jax.Array:
        """A bound for each place.

        Where a rate follows a field, each has a search of its own length, which in a kernel cannot
        be run side by side.
        """
        if self.context.form.thread and self.context.program.fields:
            return jax.lax.map(bound, places)
        return jax.vmap(bound)(places)

    def at_start(self, tables: Tables) -> tuple[jax.Array, jax.Array]:
        """Lengths and bounds, less those of agents that have to be visited."""
        lengths = np.where(self.numbers == len(self.kinds), len(self.sites), 0)
        bounds = jnp.zeros(self.count, self.context.dtype)
        if self.kinds and not self.varies:
            agent = Agent(self.context, tables, jnp.int32(0))
            bounds = self._by_group([self._total(agent, kind) for kind in self.kinds])
        if len(self.sites):
            each = self.mapped(functools.partial(self._of_site, tables), jnp.asarray(self.sites))
            bounds = jnp.maximum(bounds, each.max(0))
        return jnp.asarray(lengths, jnp.int32), bounds

    def of_agent(self, tables: Tables, slot: jax.Array) -> jax.Array:
        agent = Agent(self.context, tables, slot)
        totals = self._by_group([self._total(agent, kind) for kind in self.kinds])
        return jnp.where(self.numbers == get(self.of_kind, agent._kind), totals * _MARGIN, 0)

    def raised(self, tables: Tables, bounds: jax.Array, touched: jax.Array) -> jax.Array:
        """The bounds, covering every rate that can read one of the `touched` sites."""
        if not self.varies:
            return bounds

        def at(site: jax.Array) -> jax.Array:
            cell, found = get(tables["cells"], site), jnp.zeros_like(bounds)
            if self.kinds:
                found = jnp.where(cell > 0, self.of_agent(tables, cell - 1), 0)
            return jnp.maximum(found, self._of_site(tables, site)) if self.stage.influx else found

        def anew() -> jax.Array:
            return jnp.maximum(bounds, self.mapped(at, self._near(touched)).max(0))

        # Most offers change nothing, and leave the spare last cell as the one touched.
        return jax.lax.cond(touched.min() < len(tables["cells"]) - 1, anew, lambda: bounds)

    def _near(self, sites: jax.Array) -> jax.Array:
        """A function reads adjacent sites, and that of an `Interact` those of its partner too."""
        grid, rules = self.context.program.grid, self.stage.rules
        reach = max(callable(r.rate) * (1 + isinstance(r, lr.Interact)) for r in rules)
        steps = still = np.zeros((1, len(grid.shape)), np.int32)
        for _ in range(reach):
            further = steps[:, None] + np.concatenate([still, grid.directions])[None]
            steps = np.unique(further.reshape(-1, len(grid.shape)), axis=0)
        found = jnp.zeros((), jnp.int32)
        for axis, (here, side) in enumerate(zip(coordinates(grid, sites), grid.shape, strict=True)):
            there = here[:, None] + steps[None, :, axis]
            if grid.boundary[axis] == "periodic":
                there = jnp.where(
                    there < 0, there + side, jnp.where(there >= side, there - side, there)
                )
            found = found * side + jnp.clip(there, 0, side - 1)
        return found.ravel()

    def _by_group(self, totals: list[jax.Array]) -> jax.Array:
        return jnp.stack([*totals, jnp.zeros_like(totals[0])] if self.stage.influx else totals)

    def _rate(self, rule: lr.Rule, *views: Site) -> jax.Array:
        """The most that it can be, which takes interval arithmetic if it changes with time."""

        def at(time: jax.Array) -> jax.Array:
            seen = [view._at(time) for view in views]
            return number(seen[0]._context, rule.rate, rule, seen)

        start = self.context.time
        if _depends_on_its_argument(at, start):
            try:
                rate = _highest(at, start, self.duration) * _MARGIN
            except ModelError as error:
                raise ModelError(
                    f"the rate of {lr.label(rule)} changes with the time or a field, and {error}; "
                    "give its phase schedule='shuffle', which holds the rate for a turn"
                ) from None
        else:
            rate = number(self.context, rule.rate, rule, views)
        return jnp.where(rate >= 0, rate, jnp.nan)

    def _total(self, agent: Agent, kind: str) -> jax.Array:
        """The most that its rates could sum to as this kind, whichever neighbour it tries."""
        program, total = self.context.program, jnp.zeros((), self.context.dtype)
        for rule in (rule for rule in self.stage.turns if rule.kind == kind):
            if isinstance(rule, lr.Interact) and callable(rule.rate):

                def with_partner(cell: jax.Array, rule: lr.Rule = rule) -> jax.Array:
                    return self._rate(rule, agent, Agent(self.context, agent._tables, cell - 1))

                eligible = agent._kinds == program.code(rule.other)
                rate = jnp.where(eligible, self.mapped(with_partner, agent._cells), 0).max()
            else:
                rate = self._rate(rule, agent)
            total += pair_factor(program.grid, rule) * rate
        return total

    def _of_site(self, tables: Tables, site: jax.Array) -> jax.Array:
        view, total = Site(self.context, tables, site), jnp.zeros((), self.context.dtype)
        for rule in self.stage.influx:
            allowed = get(vars(rule)["where"].ravel(), site)
            if self.varies:  # A site that is emptied is visited then.
                allowed &= get(tables["cells"], site) == 0
            total += jnp.where(allowed, self._rate(rule, view), 0)
        return jnp.where(self.numbers == len(self.kinds), total * _MARGIN, 0)


class WindowSearch(NamedTuple):
    """`done` and `width` are shares of the duration."""

    done: jax.Array
    width: jax.Array
    seen: jax.Array  # the highest value of the rate so far
    bound: jax.Array
    windows: jax.Array


def _highest(
    rate: Callable[[jax.Array], jax.Array], start: jax.Array, duration: ArrayLike
) -> jax.Array:
    """A bound on the rate for the `duration`, from windows that are halved where theirs is loose.

    One window would not do: while x rises from 0 to 1, it bounds x^4 / (K^4 + x^4) by 1 / K^4.
    """

    def window(search: WindowSearch) -> WindowSearch:
        last = search.windows >= _MOST_WINDOWS
        end = jnp.where(last, 1, jnp.minimum(search.done + search.width, 1))
        earliest, latest = start + search.done * duration, start + end * duration
        upper = enclose(rate, earliest, latest, start.dtype)[1]
        seen = jnp.fmax(search.seen, rate(latest))
        tight = (upper <= _MOST_SLACK * seen) | (upper * duration <= _FEW_OFFERS)
        kept = tight | last | (search.width <= _NARROWEST)
        return WindowSearch(
            jnp.where(kept, end, search.done),
            jnp.where(kept, jnp.minimum(2 * search.width, 1), search.width / 2),
            seen,
            jnp.where(kept, jnp.maximum(search.bound, upper), search.bound),
            search.windows + 1,
        )

    zero = jnp.zeros_like(start)
    first = WindowSearch(zero, zero + 1, rate(start), zero - np.inf, jnp.int32(0))
    return jax.lax.while_loop(lambda search: search.done < 1, window, first).bound


def _depends_on_its_argument(function: Callable[[jax.Array], jax.Array], like: jax.Array) -> bool:
    traced = jax.make_jaxpr(function)(like).jaxpr
    reached = set(traced.invars)
    for equation in traced.eqns:
        if any(isinstance(each, Var) and each in reached for each in equation.invars):
            reached.update(equation.outvars)
    return any(isinstance(each, Var) and each in reached for each in traced.outvars)
