"""True rates and fields together, so that neither is held for a step while the other changes.

The step is cut into substeps, each of them split as Strang did (1968, SIAM J. Numer. Anal. 5, 506):
the fields advance for its first half, the agents act for all of it, and the fields advance for its
second half. A rate reads a field at the time of its event, from the `Course` that the field would
take if no agent acted. A substep is short enough that

- the course is nearly straight where the agents stand,
- few of the agents that secrete or take up a field have an event in it, and
- if such events happen and a rule reads a field, little follows from an event within its own
  substep, where it is not yet felt: the fields fade little, and those rules fire seldom.

Its length is settled before any of its events are drawn, so the choice does not bias them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsim.lattice.bounds import Groups
from jaxsim.lattice.choices import Draws
from jaxsim.lattice.continuous import Tally, run_continuously
from jaxsim.lattice.fields import fastest_fading, spread
from jaxsim.lattice.state import Context, Course, World, fail, get, kinds_at_sites
from jaxsim.lattice.substeps import share_of
from jaxsim.lattice.totals import add_to_totals
from jaxsim.model.expression import ZERO, Expression
from jaxsim.model.lattice import rules as lr
from jaxsim.model.lattice.definition import LatticeProgram
from jaxsim.model.lattice.stages import LatticeStage
from jaxsim.results.status import Status

_MOST_EVENTS = 0.125  # expected of an agent in a substep
_MOST_FADED = 0.25  # e-folds of a field in a substep
# A course's middle may be off the line between its ends by this share of the field. The broken line
# is then off by a quarter of that. Values count as no less than a share of the field's peak.
_MOST_BENT, _SHARE_OF_THE_PEAK = 0.005, 1e-3
_SHORTEST = 2.0**-16  # of a step


def meets_fields(program: LatticeProgram, stage: LatticeStage) -> bool:
    """Whether the stage has true rates, and its rules may read a field or change one."""
    if not (stage.joint and program.fields and program.dt):
        return False
    return bool(_fields_read(program, stage.rules) or _acting_on_fields(program, stage).rules)


def _fields_read(program: LatticeProgram, rules: Sequence[lr.Rule]) -> list[str]:
    """A function may read any."""
    given = [value for rule in rules for value in vars(rule).values()]
    given += [value for each in given if isinstance(each, Mapping) for value in each.values()]
    names = {name for each in given if isinstance(each, Expression) for name in each.names}
    return [name for name in program.fields if name in names or any(map(callable, given))]


def _acting_on_fields(program: LatticeProgram, stage: LatticeStage) -> LatticeStage:
    """The stage with only the rules that can change what is secreted or taken up somewhere."""
    active = {
        kind
        for field in program.fields.values()
        for laws in (field.secretion, field.uptake)
        for kind, law in zip(program.kinds, laws[1:], strict=False)
        if law != ZERO
    }

    def acts(rule: lr.Rule) -> bool:
        return bool(active) if lr.swaps(rule) else not active.isdisjoint(lr.kinds_in(rule))

    return _with_only(stage, acts)


def _with_only(stage: LatticeStage, wanted: Callable[[lr.Rule], object]) -> LatticeStage:
    turns, influx = (tuple(filter(wanted, rules)) for rules in (stage.turns, stage.influx))
    return dataclasses.replace(stage, turns=turns, influx=influx)


class Trial(NamedTuple):
    """A substep of the fields, with the agents as they stand at its start."""

    length: jax.Array
    middle: World
    ends: dict[str, jax.Array]
    balanced: jax.Array
    excess: jax.Array  # its length, as a share of the longest that would do


class CoupledProgress(NamedTuple):
    """How far the agents and the fields have got through a step."""

    world: World
    tally: Tally
    balanced: jax.Array
    left: jax.Array  # of the step
    wanted: jax.Array  # the next substep's length
    substeps: jax.Array


def run_with_fields(
    context: Context,
    stage: LatticeStage,
    world: World,
    draws: Draws,
    duration: ArrayLike,
    tally: Tally,
    audit: bool,
) -> tuple[World, Tally, jax.Array]:
    """The world and the tally after `duration` and, if `audit`, whether the masses balance.

    The events are added to the world's totals after each substep, so the tally has only the trace.
    """
    dt = jnp.asarray(duration, context.dtype)
    shortest = _SHORTEST * dt

    def next_length(trial: Trial) -> jax.Array:
        return jnp.maximum(trial.length * jnp.clip(0.9 / trial.excess, 0.1, 4), shortest)

    def substep(progress: CoupledProgress) -> CoupledProgress:
        world, left = progress.world, progress.left
        now = dataclasses.replace(context, time=context.time + (dt - left), world=world)

        def again(loop: tuple[Trial, jax.Array]) -> tuple[Trial, jax.Array]:
            # Equal parts of what is left, so that the last is no sliver.
            length = left / jnp.maximum(jnp.ceil(left / loop[1]), 1)
            trial = _tried(now, stage, length, audit)
            return trial, next_length(trial)

        untried = Trial(dt, world, world.fields, progress.balanced, jnp.full_like(dt, np.inf))
        trial, wanted = lax.while_loop(
            lambda loop: (loop[0].excess > 1) & (loop[0].length > 1.5 * shortest),
            again,
            (untried, progress.wanted),
        )
        own = draws.of_phase(world.steps, stage.index, progress.substeps)
        world = trial.middle
        for values in trial.ends.values():
            world = fail(world, ~jnp.isfinite(values).all(), Status.BLOW_UP)
        world, tally = run_continuously(
            _along(now, trial), stage, world, own, trial.length, progress.tally
        )
        world, tally = add_to_totals(world, tally.totals), tally._replace(totals=0 * tally.totals)
        world, balanced = spread(now, world, trial.length / 2, audit)
        balanced &= progress.balanced & trial.balanced
        return CoupledProgress(
            world, tally, balanced, left - trial.length, wanted, progress.substeps + 1
        )

    done = lax.while_loop(
        lambda progress: (progress.left > 0) & (progress.world.status == 0),
        substep,
        CoupledProgress(world, tally, jnp.bool_(True), dt, dt, jnp.int32(0)),
    )
    return done.world, done.tally, done.balanced


def _along(context: Context, trial: Trial) -> Context:
    fields = context.world.fields, trial.middle.fields, trial.ends
    return dataclasses.replace(context, course=Course(context.time, trial.length, fields))


def _tried(context: Context, stage: LatticeStage, length: jax.Array, audit: bool) -> Trial:
    read = _fields_read(context.program, stage.rules)

    def half(world: World, _: None) -> tuple[World, tuple[object, ...]]:
        world, balanced = spread(context, world, length / 2, audit)
        return world, (world.fields, world.taken, balanced)

    end, halves = lax.scan(half, context.world, length=2 if read else 1)
    fields, taken, balanced = jax.tree.map(lambda each: each[0], halves)
    trial = Trial(length, end._replace(fields=fields, taken=taken), end.fields, balanced, length)
    context = _along(context, trial)
    shares = [jnp.sqrt(_bend(context, stage, name) / _MOST_BENT) for name in read]
    if (acting := _acting_on_fields(context.program, stage)).rules:
        events = _busiest(context, acting, length)
        shares.append(length * events / _MOST_EVENTS)
        if read:
            reading = _with_only(stage, lambda rule: _fields_read(context.program, [rule]))
            response = jnp.maximum(
                _busiest(context, reading, length) / _MOST_EVENTS,
                fastest_fading(context, context.world) / _MOST_FADED,
            )
            shares.append(jnp.where(events > 0, length * response, 0))
    # What is not valid is accepted, and so fails the replicate with its own cause.
    return trial._replace(excess=jnp.nan_to_num(functools.reduce(jnp.maximum, shares), nan=1))


def _bend(context: Context, stage: LatticeStage, name: str) -> jax.Array:
    """How far a field is from a straight course, for the kind on whose sites it is furthest."""
    assert context.course is not None
    first, middle, last = (each[name] for each in context.course.fields)
    gap = jnp.abs(middle - (first + last) / 2)
    size = jnp.abs(middle) + _SHARE_OF_THE_PEAK * jnp.abs(middle).max()
    kinds = kinds_at_sites(context.world)
    readers = dict.fromkeys(kind for rule in stage.turns for kind in lr.kinds_in(rule))
    masks = [kinds == context.program.code(kind) for kind in readers]
    masks += [jnp.asarray(vars(rule)["where"].ravel()) for rule in stage.influx]
    return jnp.stack([share_of((gap * each).sum(), (size * each).sum()) for each in masks]).max()


def _busiest(context: Context, stage: LatticeStage, length: jax.Array) -> jax.Array:
    """The largest mean rate of events among the kinds, or rate among the sites of an influx."""
    groups, tables = Groups(context, stage, length), context.world.tables
    lengths, rates = groups.at_start(tables)
    if groups.kinds:
        slots = jnp.arange(context.form.capacity, dtype=jnp.int32)
        members = groups.numbers[None] == get(groups.of_kind, tables["kind"][slots])[:, None]
        lengths += members.sum(0, dtype=jnp.int32)
        if groups.varies:
            each = groups.mapped(functools.partial(groups.of_agent, tables), slots)
            rates += each.sum(0) / jnp.maximum(lengths, 1).astype(rates.dtype)
    return jnp.where(lengths > 0, rates, 0).max()
