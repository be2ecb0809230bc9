"""Compiles a network's definition to a `Program`.

Each part of a formula that is fixed for a replicate, such as `kon / volume`, is lifted out of the
program and replaced by the name of a constant. The host computes those in double precision, once,
so extreme units cancel before anything is rounded, and new values never recompile. Comparisons with
the time become the times at which they flip.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from jaxsim.backend.devices import tracing
from jaxsim.ensemble import clock
from jaxsim.model import expression as ex
from jaxsim.model.algebra import factors, linear_in_time
from jaxsim.model.definition import Channel, Definition, ParsedEvent, find_channel
from jaxsim.model.draws import CONCENTRATED, DRAWS
from jaxsim.model.errors import ModelError
from jaxsim.model.evaluation import JUMPS, whole_exponent
from jaxsim.model.expression import ZERO, Expression, apply
from jaxsim.network import propensities
from jaxsim.network.program import Change, CompiledReaction, Completion, Program, Table
from jaxsim.network.propensities import LARGEST_ORDER, law_factors, law_inputs, whole_gains
from jaxsim.results import provenance

MOST_BATCHED = 8
# On counts, these do not round.
_EXACT = (JUMPS - {"quotient"}) | {
    "name", "reached", "add", "negate", "abs", "min", "max", "and", "or", "xor", "not", "piecewise",
}  # fmt: skip


@dataclass(frozen=True)
class Lifted:
    """A number that is fixed for a replicate, and the part of the model that it came from."""

    formula: Expression
    source: str
    margin: float = 0.0


@dataclass(frozen=True)
class Plan:
    """A program, with the formulas for the numbers that were lifted out of it."""

    program: Program
    constants: Mapping[str, Lifted]
    times: Mapping[str, Lifted]
    delays: tuple[Lifted, ...]  # by queue
    table: Table | None = None
    rates: tuple[Lifted, ...] = ()  # the table's


def batched_reactions(definition: Definition) -> tuple[int, ...]:
    """Which of the delayed reactions can leap. Each adds a queue, so they have to be few."""
    cancelled = {channel.cancels for channel in definition.channels}
    found = tuple(
        index
        for index, each in enumerate(definition.delayed)
        if each.delay and not definition.varies(each.delay)
        if each.burst is None and each.cancels is None and each.label not in cancelled
    )
    return found if len(found) <= MOST_BATCHED else ()


def queue_numbers(definition: Definition, leaps: bool) -> tuple[int, ...]:
    """The queue of each delayed reaction. One that is cancelled, or that leaps, queues apart."""
    cancelled, known = (
        {channel.cancels for channel in definition.channels},
        dict[int | Expression | None, int](),
    )
    batched = batched_reactions(definition) if leaps else ()
    return tuple(
        known.setdefault(
            index if each.label in cancelled or index in batched else each.delay, len(known)
        )
        for index, each in enumerate(definition.delayed)
    )


class Planner:
    """Builds a plan, one reaction and event at a time.

    For a table, the program counts only the given `species`, and is told the sums of its `branches`
    at every step.
    """

    def __init__(
        self,
        definition: Definition,
        species: Sequence[str] | None = None,
        branches: Sequence[str] = (),
        leaps: bool = False,
    ) -> None:
        self.definition, self.leaps = definition, leaps
        counted = definition.species if species is None else species
        self.index = {name: index for index, name in enumerate(counted)}
        self.branches = branches
        self.changing = frozenset([*definition.species, *definition.variables, *branches])
        self.constants: dict[str, Lifted] = {}
        self.times: dict[str, Lifted] = {}
        self.deadlines: dict[Expression, None] = {}
        self.needs_last_digit: set[str] = set()
        self.needs_double = False
        self.source = ""
        self.completions: list[Completion] = []
        self.delays: list[Lifted] = []
        self.varying_delays: list[Expression | None] = []

    def plan(self, dtype: str) -> Plan:
        definition = self.definition
        self.add_completions()
        laws = tuple(self.law(*numbered) for numbered in enumerate(definition.channels))
        events = tuple(self.event(trigger) for trigger in definition.triggers)
        parameters: tuple[str, ...] = ()
        closures: Hashable = None
        if any("function" in law.propensity.operators for law in laws):
            parameters = definition.parameters
            # Under tracing, an outside variable may have no value to compare.
            closures = object() if tracing() else provenance.fingerprint(definition)
            for name in parameters:
                if name not in self.changing:
                    self.constants[name] = Lifted(ex.name(name), f"parameter {name!r}")
        # One float32 cannot hold a late time: an event would land on the wrong side of an
        # output, and a short pulse would have the wrong width.
        timed = any(each.operands for each in self.deadlines) or any(law.timed for law in laws)
        program = Program(
            species=tuple(self.index),
            variables=definition.variables,
            parameters=parameters,
            laws=laws,
            completions=tuple(self.completions),
            events=events,
            deadlines=tuple(self.deadlines),
            needs_last_digit=tuple(
                index for name, index in self.index.items() if name in self.needs_last_digit
            ),
            dtype="float64" if timed or self.needs_double else dtype,
            delays=tuple(self.varying_delays),
            heaps=any(self.varying_delays),
            leaps=self.leaps,
            batched=batched_reactions(definition) if self.leaps else (),
            closures=closures,
        )
        return Plan(program, self.constants, self.times, tuple(self.delays))

    def add_completions(self) -> None:
        queues = iter(queue_numbers(self.definition, self.leaps))
        for index, channel in enumerate(self.definition.channels):
            if channel.delay is not None:
                self.add_completion(index, channel, channel.delay, next(queues))

    def add_completion(self, law: int, channel: Channel, delay: Expression, queue: int) -> None:
        self.source = f"reaction {channel.label!r}"
        if queue == len(self.delays):
            fixed = self.is_fixed(delay)
            self.delays.append(Lifted(delay if fixed else ex.number(math.inf), self.source))
            self.varying_delays.append(None if fixed else self.lift(delay))
            # `10 - time` must end at 10, and not a rounding after an output there.
            self.needs_double |= "time" in delay.operators
        change = (*self.change(channel.completion), (len(self.index) + len(self.completions), -1))
        repeated = self.change(channel.burst.completion) if channel.burst else ()
        self.completions.append(Completion(law, change, queue, repeated))

    def law(self, index: int, channel: Channel) -> CompiledReaction:
        self.source = f"reaction {channel.label!r}"
        change, cancels = self.change(channel.change), None
        for position, completion in enumerate(self.completions):
            if completion.law == index:
                change += ((len(self.index) + position, 1),)
        if channel.cancels is not None:
            position = find_channel(self.definition.delayed, channel.cancels)
            change += ((len(self.index) + position, -1),)
            cancels = self.completions[position].queue
        timed, names = law_inputs(channel, self.definition)
        propensity, sign = self.propensity(channel)
        reads = tuple(sorted(names.intersection(self.index))) if self.leaps else ()
        law = CompiledReaction(propensity, change, sign, timed, cancels, reads=reads)
        if channel.burst is None:
            return law
        self.needs_last_digit |= channel.burst.size.names
        size, repeated = self.lift(channel.burst.size), self.change(channel.burst.change)
        return dataclasses.replace(law, burst=size, repeated=repeated)

    def propensity(self, channel: Channel) -> tuple[Expression, Expression]:
        """A reaction's propensity, and the only factor of it that could be negative."""
        self.source = f"reaction {channel.label!r}"
        discrete = self.definition.discrete_mass_action
        above, below, falling = law_factors(channel, discrete, self.is_fixed)
        plain = all(map(self.is_fixed, below)) and all(
            self.is_fixed(factor) or factor.value in self.index for factor in above
        )
        propensity = self.product(above, below, *falling)
        if plain:
            return propensity, factors(propensity)[0][0]
        propensity = propensities.guard_powers(propensity, self.branches)
        return propensity, propensity

    def change(self, gains: Mapping[str, float]) -> Change:
        pairs = whole_gains(gains, self.source).items()
        return tuple((self.index[species], gain) for species, gain in pairs)

    def event(self, trigger: ParsedEvent) -> ParsedEvent:
        self.source = f"event {trigger.label!r}"
        for formula in trigger.formulas:
            self.needs_last_digit |= formula.names
        condition = self.lift(self.without_time(trigger.condition))
        if "time" in condition.operators:
            raise ModelError(
                f"{self.source}: a trigger that is not linear in time is not supported; "
                "compare the time, or its remainder after a period, with a number, a parameter "
                "or a formula of the state"
            )
        assignments = tuple((target, self.lift(value)) for target, value in trigger.assignments)
        return dataclasses.replace(
            trigger,
            label="",  # Names must not recompile.
            condition=condition,
            assignments=assignments,
            priority=trigger.priority and self.lift(trigger.priority),
            dose=trigger.dose and self.lift(trigger.dose),
        )

    def without_time(self, node: Expression) -> Expression:
        if "time" not in node.operators:
            return node
        node = Expression(node.operator, tuple(map(self.without_time, node.operands)), node.value)
        return self.time_comparison(node) or node

    def time_comparison(self, node: Expression) -> Expression | None:
        """Restate a comparison with the time by the time at which it flips."""
        if node.operator not in ex.COMPARISONS or "time" not in node.operators:
            return None
        line = linear_in_time(node.operands[0] - node.operands[1])
        if line is None:
            return None
        slope, offset = line
        flip_time = -offset / slope
        at = functools.partial(self.reached, flip_time, 0.0)
        past = functools.partial(self.reached, flip_time, clock.JUST_AFTER)

        def flipped(rising: bool) -> Expression:
            relation = node.operator
            if relation in ("eq", "neq"):
                truth = apply("xor", at(), past())
                return truth if relation == "eq" else apply("not", truth)
            later_is_true = (relation in ("gt", "geq")) == rising
            reached = at() if (relation in ("geq", "leq")) == later_is_true else past()
            return reached if later_is_true else apply("not", reached)

        if slope.operator == "number" and slope.value:
            return flipped(slope.value > 0)
        rising, falling = apply("gt", slope, ZERO), apply("lt", slope, ZERO)
        flat = apply(node.operator, offset, ZERO)
        return apply("piecewise", flipped(True), rising, flipped(False), falling, flat)

    def reached(self, flip_time: Expression, margin: float) -> Expression:
        if self.is_fixed(flip_time):
            key = f"#{len(self.times)}"
            self.times[key] = Lifted(flip_time, self.source, margin)
            node = Expression("reached", value=key)
        else:
            node = Expression("reached", (self.lift(flip_time),), margin)
        self.deadlines[node] = None
        return node

    def is_fixed(self, node: Expression) -> bool:
        moving = {"time", "function", "reached", *DRAWS}
        return node.names.isdisjoint(self.changing) and node.operators.isdisjoint(moving)

    def constant(self, formula: Expression) -> Expression:
        key = f"#{len(self.constants)}"
        self.constants[key] = Lifted(formula, self.source)
        return ex.name(key)

    def product(
        self, above: list[Expression], below: list[Expression], *ready: Expression
    ) -> Expression:
        """Gather the fixed factors, so that their units cancel in double precision."""
        fixed = [ex.multiply(*filter(self.is_fixed, side)) for side in (above, below)]
        moving = [
            ex.multiply(*(self.lift(factor) for factor in side if not self.is_fixed(factor)))
            for side in (above, below)
        ]
        return ex.multiply(self.constant(fixed[0] / fixed[1]), *ready, moving[0]) / moving[1]

    def lift(self, node: Expression, as_written: bool = False) -> Expression:
        """Replace each part that is fixed for a replicate by the name of a constant."""
        if node.operator == "amount_in":
            return apply("amount_in", *map(self.lift, node.operands))
        if self.is_fixed(node):
            return self.constant(node)
        if node.operator == "reached":
            return node
        if node.operator in ("multiply", "divide") and not as_written:
            above, below = factors(node)
            if sum(map(self.is_fixed, above + below)) > 1:
                return self.product(above, below)
        if whole_exponent(node) is not None:
            return apply("power", self.lift(node.operands[0], as_written), node.operands[1])
        if node.operator in JUMPS or self.may_cancel(node):
            self.needs_last_digit |= node.names
        as_written |= node.operator in JUMPS
        operands = tuple(self.lift(operand, as_written) for operand in node.operands)
        lifted = Expression(node.operator, operands, node.value)
        # In single precision, 15 / 0.3 >= 50 is false.
        self.needs_double |= node.operator in JUMPS and not lifted.operators <= _EXACT
        self.needs_double |= node.operator in CONCENTRATED
        if not as_written and self.may_cancel(node) and self.misses_zero(node, lifted):
            return apply("guarded add", *operands)
        return lifted

    def misses_zero(self, node: Expression, lifted: Expression) -> bool:
        """Whether rounding may keep a difference of counts from being exactly zero."""
        of_counts = "time" not in node.operators and not node.names.isdisjoint(self.changing)
        if not of_counts or lifted.operators <= _EXACT:
            return False
        # A quotient of equal numbers is exactly 1.
        share = ex.add(*(-term for term in node.operands if term != ex.ONE))
        plain = share.operator == "divide" and all(x.operator == "name" for x in share.operands)
        return not (plain and ex.ONE in node.operands)

    def may_cancel(self, node: Expression) -> bool:
        """Whether a sum takes away more than the few molecules of a falling factorial."""
        return node.operator == "add" and any(
            term.value < -LARGEST_ORDER if term.operator == "number" else "negate" in term.operators
            for term in node.operands
        )
