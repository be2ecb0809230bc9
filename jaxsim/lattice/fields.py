"""Diffusion, decay, secretion and uptake of the fields over one step, while the agents stand still.

    c' = D L c - (k + u) c + s,

where an agent gives its site the uptake u and the secretion s. If those do not read a field, the
equation is linear, and `diffusion` solves it exactly. Otherwise the step is cut into substeps. Each
is solved with u and s as they are at its start, and again with them at the mean of that solution:
the exponential midpoint rule. The difference between the two, and between u and s at the mean and
at the end, sets the next substep's length. A law of uptake U(c) enters as u = U(c) / c, so that it
can never take more than there is.
"""

import functools
import graphlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsim.backend.control import choose
from jaxsim.backend.hints import one_cpu_kernel
from jaxsim.lattice.diffusion import Equation, by_modes, most_stiffness, sweeps_for, without_noise
from jaxsim.lattice.state import Context, World, get, kinds_at_sites
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import ZERO, Expression
from jaxsim.model.lattice.definition import Program, known_value
from jaxsim.model.lattice.fields import FieldLaws
from jaxsim.model.lattice.grid import BEYOND
from jaxsim.model.lattice.rules import Hook

Values = Mapping[str, jax.Array]

# Modes are always used up to the first side, never above the second, and between them if cheaper
# or read.
_SHORT_SIDE, _LONG_SIDE, _SIDES_FOR_A_SWEEP = 256, 2048, 30
MOST_SUBSTEPS = 10_000
# The two solutions of a substep may differ by this share of the value plus that share of the peak.
_TOLERANCE, _SHARE_OF_THE_PEAK = 4e-3, 0.05
_TOLERANCE_IN_FEEDBACK = 2e-4  # where errors need not fade, and so add up
# A field that starts from nothing has no scale but what its source will build in the step.
_SHARE_OF_THE_BUILT = 0.02
_LARGEST_CHANGE = 0.1  # of the peak, so that a law which acts over a narrow range is seen
# Rounding grows with a substep's first slope, which may predict at most so many times the peak.
_STEEPEST = 16
_LEAST_SHARE = 1e-6  # of the peak, below which a field is next to nothing
_ROUNDINGS = 1000  # that an audit allows a balance


def _coupled(program: Program) -> list[str]:
    """The fields whose laws read a field, and those that are read."""
    read = {name: each.reads & program.fields.keys() for name, each in program.fields.items()}
    return [name for name in read if read[name] or any(name in each for each in read.values())]


def _has_feedback(laws: Mapping[str, FieldLaws]) -> bool:
    """Whether a field acts on itself, other than by its own law of uptake."""
    causes = {
        name: {read for law in each.secretion for read in law.names}
        | {read for law in each.uptake for read in law.names - {name}}
        for name, each in laws.items()
    }
    try:
        graphlib.TopologicalSorter(causes).prepare()
    except graphlib.CycleError:
        return True
    return False


def _has_modes(program: Program, name: str) -> bool:
    field, grid = program.fields[name], program.grid
    if not field.plain or name in _coupled(program) or grid.neighborhood == "hexagonal":
        return False
    diffusion = np.max(known_value(program.params, field.diffusion))
    sweeps = sweeps_for(4 * len(grid.shape) * diffusion * program.dt, np.float32)
    wanted = sum(grid.shape) < _SIDES_FOR_A_SWEEP * sweeps or _may_be_read(program, name)
    return max(grid.shape) <= (_LONG_SIDE if wanted else _SHORT_SIDE)


def _may_be_read(program: Program, name: str) -> bool:
    """By a rule or a hook. The paths of released models then depend on how the field is rounded."""
    given = [value for rule in program.rules for value in vars(rule).values()]
    given += [value for each in given if isinstance(each, Mapping) for value in each.values()]
    return any(isinstance(each, Hook) for each in program.stages) or any(
        callable(each) or isinstance(each, Expression) and name in each.names for each in given
    )


def spread(context: Context, world: World, audit: bool) -> tuple[World, Any]:
    """The world with its fields advanced and, if `audit`, whether their masses balance.

    A field is NaN if its rates are not valid.
    """
    program, dt = context.program, float(context.program.dt)
    if not program.fields or not dt:
        return world, True
    kinds, coupled = kinds_at_sites(world), _coupled(program)
    fields, taken, balanced = {}, dict(world.taken), jnp.bool_(True)
    groups = [coupled] if coupled else []
    for name, field in program.fields.items():
        if not _has_modes(program, name):
            groups += [] if name in coupled else [[name]]
            continue
        diffusion, decay = context.fixed(field.diffusion), context.fixed(field.decay)
        source = context.by_kind(field.secretion, kinds)
        new = by_modes(program.grid, world.fields[name], diffusion, decay, source, dt)
        new = jnp.maximum(new, jnp.minimum(world.fields[name].min(), 0))
        valid = (diffusion >= 0) & (decay >= 0) & (source >= 0).all()
        fields[name] = jnp.where(valid, new, jnp.nan)
    for names in groups:
        run = Substeps(context, world, kinds, names, audit).run
        found = one_cpu_kernel(run, if_it_fits=True) if context.form.hinted else run()
        for name in names:
            new = found.values[name]
            new = without_noise(new) if program.fields[name].plain else new
            fields[name] = jnp.where(found.left > 0, jnp.nan, new).ravel()
        taken |= {name: taken[name] + amount for name, amount in found.taken.items()}
        balanced &= found.balanced
    return world._replace(fields=fields, taken=taken), balanced


class Progress(NamedTuple):
    values: Values
    taken: Values
    balanced: jax.Array
    left: jax.Array  # of the step
    wanted: jax.Array  # the next substep's length
    attempts: jax.Array


class Substeps:
    """One step of some fields: a linear one alone, or all that are coupled."""

    def __init__(
        self, context: Context, world: World, kinds: jax.Array, names: Sequence[str], audit: bool
    ) -> None:
        program, self.grid = context.program, context.program.grid
        self.context, self.audit, self.kinds = context, audit, kinds.reshape(self.grid.shape)
        self.laws = {name: program.fields[name] for name in names}
        self.start = {name: world.fields[name].reshape(self.grid.shape) for name in names}
        reads = frozenset().union(*(each.reads for each in self.laws.values()))
        self.read = reads.intersection(names)
        self.nutrients = {k for k in names if any(k in law.names for law in self.laws[k].uptake)}
        self.tolerance = _TOLERANCE_IN_FEEDBACK if _has_feedback(self.laws) else _TOLERANCE
        slots = world.tables["cells"][:-BEYOND].reshape(self.grid.shape) - 1
        attributes = {k: get(world.tables[k], slots) for k in program.attributes if k in reads}
        self.known = {**context.params, **world.state, **attributes}

    def run(self) -> Progress:
        dt = jnp.asarray(float(self.context.program.dt), self.context.dtype)
        taken = {name: 0 * dt for name, laws in self.laws.items() if laws.uptake}
        return lax.while_loop(
            lambda progress: (progress.left > 0) & (progress.attempts < MOST_SUBSTEPS),
            self._attempt,
            Progress(self.start, taken, jnp.bool_(True), dt, dt, jnp.int32(0)),
        )

    def _peak(self, name: str, values: jax.Array) -> jax.Array:
        held = map(self.context.fixed, self.laws[name].held.values())
        return functools.reduce(jnp.maximum, held, jnp.abs(values).max())

    def _secant(
        self, law: Expression, name: str, fields: Values, done: tuple[str, ...] = ()
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The nutrient, raised to a least share of its peak; and the law at 0 and at that level."""
        peak = self._peak(name, fields[name])
        level = jnp.maximum(fields[name], _LEAST_SHARE * jnp.where(peak > 1e-25, peak, 1))
        low, high = (
            self._value(law, {**fields, name: each}, (*done, name)) for each in (0 * level, level)
        )
        return level, low, high

    def _value(self, law: Expression, fields: Values, done: tuple[str, ...] = ()) -> jax.Array:
        """A law at each site, taken as linear in any nutrient that has nearly run out.

        So U(c) / c is bounded, and what is made from the nutrient still matches what is taken.
        """
        name = min(self.nutrients & law.names - set(done), default=None)
        if name is None:
            return evaluate(law, {**self.known, **fields}, None, jnp, self.context.dtype)
        level, low, high = self._secant(law, name, fields, done)
        between = low + (high - low) * (fields[name] / level)
        return jnp.where((fields[name] < level) & jnp.isfinite(between), between, high)

    def _uptake(self, name: str, law: Expression, fields: Values) -> jax.Array:
        if name not in law.names:
            return self._value(law, fields)
        level, low, high = self._secant(law, name, fields)
        return jnp.where(low > 0, jnp.nan, high / level)

    def _at_sites(self, formulas: Sequence[Expression], value: Any) -> jax.Array:
        found = jnp.zeros((), self.context.dtype)
        for code, formula in enumerate(formulas):
            found = (
                found if formula == ZERO else jnp.where(self.kinds == code, value(formula), found)
            )
        return found

    def _equation(self, name: str, fields: Values) -> tuple[Equation, jax.Array, jax.Array]:
        """The coefficients at these values, the uptake among them, and whether they are valid."""
        laws, fixed = self.laws[name], self.context.fixed
        uptake = self._at_sites(laws.uptake, lambda law: self._uptake(name, law, fields))
        source = self._at_sites(laws.secretion, lambda law: self._value(law, fields))
        held = {edge: fixed(value) for edge, value in laws.held.items()}
        numbers = [fixed(laws.diffusion), fixed(laws.decay), uptake, source, *held.values()]
        numbers += [] if laws.plain else [fields[name]]
        valid = jnp.stack([((each >= 0) & (each < np.inf)).all() for each in numbers]).all()
        return Equation(numbers[0], numbers[1] + uptake, source, held), uptake, valid

    def _longest(self, name: str, equation: Equation, values: jax.Array) -> jax.Array:
        """The longest substep that one series can take without losing digits."""
        norm, slope = equation.norm(self.grid), jnp.abs(equation.slope(self.grid, values)).max()
        least = _LEAST_SHARE * jnp.abs(self.start[name]).max() + _negligible(values)
        gentle = jnp.where(slope > 0, jnp.maximum(self._peak(name, values), least) / slope, np.inf)
        return jnp.minimum(
            _STEEPEST * jnp.maximum(gentle, 1 / norm), most_stiffness(norm.dtype) / norm
        )

    def _solved(self, equations: Mapping[str, Any], start: Values, h: jax.Array) -> list[Values]:
        """The ends and the means. Rounding may leave either just below zero."""
        ends, means = {}, {}
        for name, values in start.items():
            least = jnp.minimum(values.min(), 0) if self.laws[name].plain else 0
            equation = equations[name][0]
            found = equation.advance(self.grid, values, h)
            if self.read:
                found = found[0], equation.refined_mean(self.grid, values, *found, h)
            ends[name], means[name] = (jnp.maximum(each, least) for each in found)
        return [ends, means]

    def _attempt(self, progress: Progress) -> Progress:
        start = progress.values
        equations = {name: self._equation(name, start) for name in start}
        valid = jnp.stack([each[2] for each in equations.values()]).all()
        longest = [self._longest(name, equations[name][0], start[name]) for name in start]
        h = functools.reduce(jnp.minimum, longest, jnp.minimum(progress.left, progress.wanted))
        ends, means = self._solved(equations, start, h)
        accepted, wanted = valid, progress.wanted
        if self.read:
            rough, equations = (ends, means), {name: self._equation(name, means) for name in start}
            ends, means = found = self._solved(equations, start, h)
            error = jnp.stack([self._error(k, equations[k], h, start, rough, found) for k in start])
            accepted &= error.max() <= 1
            wanted = h * jnp.clip(0.9 * lax.rsqrt(error.max()), 0.1, 10)
        taken = {k: v + h * (equations[k][1] * means[k]).sum() for k, v in progress.taken.items()}
        balanced = progress.balanced
        for name in start if self.audit else ():
            balanced &= self._balances(
                name, equations[name][0], h, start[name], means[name], ends[name]
            )
        kept = choose(accepted, (ends, taken, balanced, progress.left - h), progress[:4])
        return Progress(*kept, wanted, jnp.where(valid, progress.attempts + 1, MOST_SUBSTEPS))

    def _error(
        self,
        name: str,
        midway: tuple[Equation, jax.Array, jax.Array],
        h: jax.Array,
        start: Values,
        rough: Sequence[Values],
        found: Sequence[Values],
    ) -> jax.Array:
        """As a share of what is allowed; infinite if the midpoint's equation is not valid.

        `rough` and `found` are the ends and the means of the two solutions.
        """
        (equation, _, valid), end = midway, found[0][name]
        last = self._equation(name, found[0])[0]
        # Neither solution has seen the laws at the end, where a nutrient may have run out.
        unseen = jnp.abs(last.source - equation.source - (last.loss - equation.loss) * end)
        gaps = [jnp.abs(new[name] - old[name]) for old, new in zip(rough, found, strict=True)]
        gap = functools.reduce(jnp.maximum, gaps, h / 2 * unseen / (1 + h * last.loss))
        built = last.source / (1 / float(self.context.program.dt) + last.norm(self.grid))
        peak = self._peak(name, jnp.maximum(jnp.abs(end), jnp.abs(self.start[name])))
        scale = jnp.abs(end) + _SHARE_OF_THE_PEAK * peak + _SHARE_OF_THE_BUILT * built
        error = _share(gap, self.tolerance * scale).max()
        if name in self.read:
            change = jnp.abs(end - start[name]).max()
            most = _LARGEST_CHANGE * jnp.maximum(peak, _SHARE_OF_THE_BUILT * built.max())
            error = jnp.maximum(error, _share(change, most) ** 2)
        fits = h * equation.norm(self.grid) <= 1.01 * most_stiffness(end.dtype)
        return jnp.where(valid & fits & (error >= 0), error, np.inf)

    def _balances(
        self,
        name: str,
        equation: Equation,
        h: jax.Array,
        start: jax.Array,
        mean: jax.Array,
        end: jax.Array,
    ) -> jax.Array:
        inflow, at_edges = equation.inflow(self.grid, mean)
        gained = jnp.broadcast_to(equation.source, mean.shape).sum()
        lost = (equation.loss * mean).sum()
        mass = (jnp.maximum(jnp.abs(start), jnp.abs(self.start[name])) + jnp.abs(end)).sum()
        gross = mass + h * (gained + jnp.abs(lost) + at_edges)
        gap = (end - start).sum() - h * (gained - lost + inflow)
        return jnp.abs(gap) <= _ROUNDINGS * jnp.finfo(end.dtype).eps * gross + _negligible(end)


def _share(part: jax.Array, whole: jax.Array) -> jax.Array:
    return part / (whole + _negligible(whole))


def _negligible(like: jax.Array) -> float:
    """So near the smallest float, below which XLA gives zero, that few digits are left."""
    return 1e12 * float(jnp.finfo(like.dtype).tiny)
