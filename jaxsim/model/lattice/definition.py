"""A lattice model with its names checked and its formulas parsed: what the engine reads."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsim.model.errors import ModelError, refuse_repeats, require_known
from jaxsim.model.expression import Expression
from jaxsim.model.lattice import rules as lr
from jaxsim.model.lattice.grid import Grid, mask_of
from jaxsim.model.lattice.placement import read_starts
from jaxsim.model.lattice.rules import Field, Hook, Phase, Rule, is_pairwise, label
from jaxsim.model.parsing import IDENTIFIER, parse
from jaxsim.model.values import Array, as_numbers, compute, is_traced

TOTALS = ("births", "deaths", "entries", "exits")
MOST_KINDS, LONGEST_FIELD_AXIS = 127, 2048
SUM_ROUNDING = 1e-6
_RESERVED = ("empty", "site", "kind", "id", "parent", "cells", "position", *TOTALS)


@dataclass(frozen=True, eq=False)
class Stage:
    """A phase. Its rules are parsed, and `turns` are those that agents or pairs follow."""

    index: int
    schedule: str
    repeat: int
    turns: tuple[Rule, ...]
    influx: tuple[Rule, ...]

    @property
    def pairwise(self) -> bool:
        return any(map(is_pairwise, self.turns))


class Program:
    def __init__(
        self,
        *,
        name: str,
        grid: Grid,
        initial: Mapping[str, Any],
        phases: Sequence[Phase | Hook],
        params: Mapping[str, Any],
        dt: float,
        attributes: Mapping[str, Any],
        fields: Mapping[str, Field],
        state: Mapping[str, Any],
    ) -> None:
        self.name, self.grid, self.kinds = name, grid, tuple(initial)
        names = [*initial, *params, *attributes, *fields, *state]
        for name in names:
            if not isinstance(name, str) or not IDENTIFIER.fullmatch(name) or name in _RESERVED:
                raise ModelError(
                    f"{name!r} is not a valid name: use letters, digits and underscores, and "
                    f"none of {', '.join(_RESERVED)}"
                )
        refuse_repeats(names, "name")
        if not 0 < len(self.kinds) <= MOST_KINDS:
            raise ModelError(f"initial must name from 1 to {MOST_KINDS} kinds")
        self.dt = as_numbers(dt, "dt")
        if is_traced(self.dt) or self.dt.ndim or not 0 <= self.dt < np.inf:
            raise ModelError(f"dt must be one plain number, zero or more, not {dt!r}")
        self.params = {name: as_numbers(value, repr(name)) for name, value in params.items()}
        self.state = {name: self._fixed(value, repr(name), True) for name, value in state.items()}
        self.attributes = {name: self._by_kind(v, repr(name)) for name, v in attributes.items()}
        self.fields = {name: self._field(each, name) for name, each in fields.items()}
        self.starts = read_starts(self.grid, initial)
        self.stages = tuple(
            each if isinstance(each, Hook) else self._stage(index, each)
            for index, each in enumerate(phases)
        )
        stages = [each for each in self.stages if isinstance(each, Stage)]
        self.rules = tuple(rule for each in stages for rule in (*each.turns, *each.influx))
        refuse_repeats([rule.name for rule in self.rules if rule.name], "rule name")
        self.check_numbers(self.params)

    def code(self, kind: str | None) -> int:
        """Kinds count from 1, and 0 is no agent."""
        return 0 if kind is None else 1 + self.kinds.index(kind)

    @functools.cached_property
    def grows(self) -> bool:
        return any(isinstance(rule, lr.Divide | lr.Influx) for rule in self.rules)

    def _formula(self, given: Any, known: Collection[str], where: str) -> Expression:
        formula = parse(given, known, where)
        require_known(sorted(formula.names), known, "name", where)
        for name in sorted(formula.names):
            if np.ndim((self.params | getattr(self, "state", {})).get(name, 0)):
                raise ModelError(f"{where} reads the array {name!r}; only a function can do that")
        return formula

    def _fixed(self, given: Any, where: str, array: bool = False) -> Any:
        if array and not isinstance(given, str):
            return as_numbers(given, where)
        formula = self._formula(given, self.params, where)
        if not formula.operators.isdisjoint({"time", "delay"}):
            raise ModelError(f"{where} reads the time; it must be fixed for a run")
        return formula

    def _by_kind(self, given: Any, where: str) -> list[Expression]:
        if not isinstance(given, Mapping):
            given = dict.fromkeys(self.kinds, given)
        require_known(given, self.kinds, "kind", where)
        return [self._fixed(given.get(kind, 0), where) for kind in (None, *self.kinds)]

    def _field(self, field: Field, name: str) -> Field:
        where = f"the field {name!r}"
        if not isinstance(field, Field) or not isinstance(field.secretion, Mapping):
            raise ModelError(f"{where} must be a Field, with a mapping of kinds for its secretion")
        if max(self.grid.shape) > LONGEST_FIELD_AXIS:
            raise ModelError(
                f"a grid with fields may have {LONGEST_FIELD_AXIS} sites along an axis"
            )
        initial = self._fixed(field.initial, where, True)
        if np.shape(initial) not in ((), self.grid.shape):
            raise ModelError(
                f"{where} must start at a number or an array of shape {self.grid.shape}"
            )
        secretion: Any = self._by_kind(field.secretion, where)
        diffusion, decay = self._fixed(field.diffusion, where), self._fixed(field.decay, where)
        return Field(diffusion=diffusion, decay=decay, secretion=secretion, initial=initial)

    def _rule(self, rule: Rule) -> Rule:
        where, given = label(rule), vars(rule)
        kinds = [given.get(key) for key in ("kind", "other", "to", "daughter")] + [
            *given.get("result", ())
        ]
        require_known(
            [str(k) for k in (rule.kind, *filter(None, kinds))], self.kinds, "kind", where
        )
        known = [*self.params, *self.state, *self.fields]
        known += [] if isinstance(rule, lr.Influx) else self.attributes

        def read(value: Array) -> Any:
            if value is None or callable(value):
                return value
            formula = self._formula(value, known, where)
            if "delay" in formula.operators:
                raise ModelError(f"{where} uses delay(), which a lattice does not have")
            return formula

        changes: dict[str, Any] = {key: read(given[key]) for key in ("prob", "rate")}
        for key in given.keys() & {"update", "daughter_update", "other_update"}:
            if not isinstance(given[key], Mapping):
                raise ModelError(f"the {key} of {where} must map attributes to values")
            require_known(given[key], self.attributes, "attribute", where)
            changes[key] = {name: read(value) for name, value in given[key].items()}
        if isinstance(rule, lr.Influx):
            inside = ~self.grid.obstacles
            changes["where"] = (
                inside if rule.where is None else inside & mask_of(self.grid, rule.where, where)
            )
        if isinstance(rule, lr.Aimed) and not (rule.weights is None or callable(rule.weights)):
            changes["weights"] = self._weights(rule.weights, where)
        return dataclasses.replace(rule, **changes)

    def _weights(self, given: Any, where: str) -> np.ndarray:
        steps = [tuple(step) for step in self.grid.directions.tolist()]
        if isinstance(given, Mapping):
            given = {tuple(np.atleast_1d(step).tolist()): weight for step, weight in given.items()}
            given = [given.get(step, 0) for step in steps] if given.keys() <= set(steps) else []
        weights = as_numbers(given, f"the weights of {where}")
        if weights.shape != (len(steps),) or not ((weights >= 0) & (weights < np.inf)).all():
            raise ModelError(
                f"{where} needs a weight of zero or more for each of the steps {steps}"
            )
        return weights

    def _stage(self, index: int, phase: Phase) -> Stage:
        rules = [self._rule(rule) for rule in phase.rules]
        turns = tuple(rule for rule in rules if not isinstance(rule, lr.Influx))
        if len(set(map(is_pairwise, turns))) > 1:
            raise ModelError(
                f"phase {index} mixes an Interact over pairs with rules of single agents, which "
                "cannot share turns; give it a phase of its own, or pairing='pick'"
            )
        stage = Stage(
            index, phase.schedule, phase.repeat, turns, tuple(r for r in rules if r not in turns)
        )
        for group in rivals(stage):
            if len({rule.prob is None for rule in group}) > 1:
                raise ModelError(
                    f"in phase {index}, {' and '.join(map(label, group))} cannot be combined: "
                    "give all of them prob= or all of them rate="
                )
        return stage

    def check_numbers(self, params: Mapping[str, Any]) -> None:
        """Refuse the probabilities, rates and fields that can be judged before the run."""

        def known(formula: Any) -> Any:
            plain = isinstance(formula, Expression) and formula.names <= params.keys()
            if (
                not plain
                or "time" in formula.operators
                or is_traced([params[n] for n in formula.names])
            ):
                return np.zeros(())
            return compute(formula, params, None)

        def require(value: Any, most: float, what: str) -> None:
            for found in value[~((value >= 0) & (value <= most) & (value < np.inf))].flat:
                wanted = "finite, and zero or more" if most == np.inf else "from 0 to 1"
                raise ModelError(f"{what} is {found:g}; it must be {wanted}")

        for rule in self.rules:
            require(known(rule.prob), 1, f"the prob of {label(rule)}")
            require(known(rule.rate), np.inf, f"the rate of {label(rule)}")
        for group in (
            g for stage in self.stages if isinstance(stage, Stage) for g in rivals(stage)
        ):
            if not isinstance(group[0], lr.Influx):
                total = np.asarray(sum(known(rule.prob) for rule in group))
                require(
                    total,
                    1 + SUM_ROUNDING,
                    f"the sum of the probs of {', '.join(map(label, group))}",
                )
        for name, field in self.fields.items():
            for formula in (field.diffusion, field.decay, *field.secretion):
                require(known(formula), np.inf, f"a rate of the field {name!r}")


def rivals(stage: Stage) -> list[list[Rule]]:
    """The rules that compete for one turn: those of a kind, of a pair of kinds, or of a site."""
    groups: dict[Any, list[Rule]] = {}
    for rule in stage.turns:
        groups.setdefault(
            frozenset([rule.kind, vars(rule)["other"]]) if is_pairwise(rule) else rule.kind, []
        ).append(rule)
    return [*groups.values(), *([list(stage.influx)] if stage.influx else [])]
