"""The formulas of a table, as a few forms and the indexes of what each member of a form reads.

A form is compiled once, however many reactions have it. Its members differ in their constants,
which are rows of one vector, and in their *amounts*, which are rows of another: the counts, a 1,
the variables, and then the values of the forms before it.
"""

import collections
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxsim.model import expression as ex
from jaxsim.model.definition import Definition
from jaxsim.model.expression import Expression
from jaxsim.network.grouping import group_by_form
from jaxsim.network.planning import Lifted, Planner
from jaxsim.network.program import Form

# A part of a law with more nodes than this is evaluated once, if many laws have it.
_LARGE, _MANY = 24, 8


class FormPlanner(Planner):
    """A planner under which a large part that formulas share, such as a rule, stays shared."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self.lifted: dict[Hashable, Expression] = {}

    def lift(self, node: Expression, as_written: bool = False) -> Expression:
        if node.size <= _LARGE:
            return super().lift(node, as_written)
        if (node, as_written) not in self.lifted:
            self.lifted[node, as_written] = super().lift(node, as_written)
        return self.lifted[node, as_written]


class Forms(NamedTuple):
    """Some forms, each with its `(leaves, members)` indexes and the numbers of its members."""

    forms: tuple[Form, ...]
    indexes: tuple[np.ndarray, ...]
    members: tuple[list[int], ...]


class Rows:
    """Gives each amount and each distinct constant its row."""

    def __init__(self, planner: Planner) -> None:
        self.planner, definition = planner, planner.definition
        names = [*definition.species, "", *definition.variables]
        self.amounts = {name: row for row, name in enumerate(names)}
        self.constants: list[Lifted] = []
        self._found: dict[Expression, int] = {}

    def constant(self, lifted: Lifted) -> int:
        row = self._found.setdefault(lifted.formula, len(self.constants))
        if row == len(self.constants):
            self.constants.append(lifted)
        return row

    def _kind_of(self, leaf: Expression) -> str:
        return "amount" if leaf.operator == "name" and leaf.value in self.amounts else "constant"

    def _row_of(self, leaf: Expression) -> int:
        if leaf.operator == "number":
            return self.constant(Lifted(leaf, "a reaction"))
        if leaf.value in self.amounts:
            return self.amounts[leaf.value]
        return self.constant(self.planner.constants[leaf.value])

    def tabulate(self, formulas: Mapping[int, Expression]) -> Forms:
        """Group numbered formulas, from which the planner has lifted the constants."""
        groups = group_by_form(formulas, self._kind_of)
        return Forms(
            tuple(Form(each.form, tuple(each.leaves)) for each in groups),
            tuple(
                np.array(
                    [[*map(self._row_of, column)] for column in each.leaves.values()], np.int32
                ).reshape(-1, len(each.members))
                for each in groups
            ),
            tuple(each.members for each in groups),
        )

    def add_amounts(self, kind: str, formulas: Mapping[int, Expression]) -> Forms:
        """Group formulas whose values become amounts, with names such as "law 7"."""
        found = self.tabulate(formulas)
        for members in found.members:
            for number in members:
                self.amounts[f"{kind} {number}"] = len(self.amounts)
        return found

    def add_laws(self, laws: Mapping[int, Expression]) -> tuple[Forms, Forms]:
        """The forms of the parts that these laws share, and then those of the laws themselves."""
        parts = {part: number for number, part in enumerate(_shared_parts(laws.values()))}

        def rule(node: Expression) -> Expression | None:
            if node.size <= _LARGE:
                return node
            return ex.name(f"part {parts[node]}") if node in parts else None

        shared = self.add_amounts("part", dict(enumerate(parts)))
        own = {number: ex.rewrite(law, rule) for number, law in laws.items()}
        return shared, self.add_amounts("law", own)


def _shared_parts(formulas: Iterable[Expression]) -> list[Expression]:
    uses, waiting = collections.Counter[Expression](), list(formulas)
    while waiting:
        if (node := waiting.pop()).size > _LARGE:
            uses[node] += 1
            waiting += node.operands if uses[node] == 1 else ()
    return [node for node, count in uses.items() if count > _MANY]


def by_reaction(forms: Forms, reactions: int) -> np.ndarray:
    """For each reaction, the number of its form or -1, and its place among that form's members."""
    found = np.full((2, reactions), [[-1], [0]], np.int32)
    for number, members in enumerate(forms.members):
        found[0, members], found[1, members] = number, range(len(members))
    return found
