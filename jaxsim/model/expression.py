"""Formulas as immutable trees, and the algebra that the readers and engines need."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Expression:
    """One node of a formula.

    The leaves are `number`, `name`, `time` and `function` (a user's `(t, x, p)` callable), with
    their content in `value`. Every other operator is a key of `evaluation.OPERATIONS`.
    """

    operator: str
    operands: tuple["Expression", ...] = ()
    value: Any = None
    # Kept on the node, so that subtrees shared through rules are not walked again.
    names: frozenset[str] = field(init=False, compare=False, repr=False)
    operators: frozenset[str] = field(init=False, compare=False, repr=False)
    depth: int = field(init=False, compare=False, repr=False)
    size: int = field(init=False, compare=False, repr=False)
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        parts = self.operands
        own_names = frozenset([self.value] if self.operator == "name" else [])
        summaries = {
            "names": own_names.union(*(part.names for part in parts)),
            "operators": frozenset([self.operator]).union(*(part.operators for part in parts)),
            "depth": 1 + max((part.depth for part in parts), default=0),
            "size": 1 + sum(part.size for part in parts),
            "_hash": hash((self.operator, parts, self.value)),
        }
        for attribute, summary in summaries.items():
            object.__setattr__(self, attribute, summary)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.operator, self.operands, self.value)

    def __add__(self, other: "Expression") -> "Expression":
        return add(self, other)

    def __sub__(self, other: "Expression") -> "Expression":
        return add(self, -other)

    def __mul__(self, other: "Expression") -> "Expression":
        return multiply(self, other)

    def __truediv__(self, other: "Expression") -> "Expression":
        return self if other == ONE else apply("divide", self, other)

    def __neg__(self) -> "Expression":
        if self.operator == "number":
            return number(-self.value)
        return self.operands[0] if self.operator == "negate" else apply("negate", self)

    def __str__(self) -> str:
        if self.operator == "number":
            return repr(self.value).removesuffix(".0")
        if self.operator == "function":
            return f"<function {getattr(self.value, '__name__', '')}>"
        if self.operator in ("name", "time"):
            return self.value or "time"
        parts = [str(operand) for operand in self.operands]
        if self.operator in _INFIX:
            return "(" + f" {_INFIX[self.operator]} ".join(parts) + ")"
        if self.operator == "negate":
            return f"(-{parts[0]})"
        return f"{self.operator}({', '.join(parts)})"


_INFIX = {
    "add": "+", "multiply": "*", "divide": "/", "power": "^", "and": "&&", "or": "||",
    "lt": "<", "leq": "<=", "gt": ">", "geq": ">=", "eq": "==", "neq": "!=",
}  # fmt: skip
COMPARISONS = frozenset(["lt", "leq", "gt", "geq", "eq", "neq"])


def number(value: float) -> Expression:
    return Expression("number", value=float(value))


def name(identifier: str) -> Expression:
    return Expression("name", value=identifier)


def apply(operator: str, *operands: Expression) -> Expression:
    return Expression(operator, operands)


ZERO, ONE, TIME = number(0), number(1), Expression("time")


def add(*terms: Expression) -> Expression:
    return _flattened("add", terms, ZERO)


def multiply(*factors: Expression) -> Expression:
    return _flattened("multiply", factors, ONE)


def _flattened(operator: str, parts: tuple[Expression, ...], neutral: Expression) -> Expression:
    operands = [
        operand
        for part in parts
        for operand in (part.operands if part.operator == operator else (part,))
        if operand != neutral
    ]
    if len(operands) < 2:
        return operands[0] if operands else neutral
    return apply(operator, *operands)


def walk(expression: Expression) -> Iterator[Expression]:
    """Every node, parents first."""
    yield expression
    for operand in expression.operands:
        yield from walk(operand)


def rewrite(expression: Expression, rule: Callable[[Expression], Expression | None]) -> Expression:
    """Replace each outermost node for which `rule` returns something."""
    replacement = rule(expression)
    if replacement is not None:
        return replacement
    operands = tuple(rewrite(operand, rule) for operand in expression.operands)
    return Expression(expression.operator, operands, expression.value)


def substitute(expression: Expression, replacements: Mapping[str, Expression]) -> Expression:
    """Replace names, all at once."""

    def rule(node: Expression) -> Expression | None:
        if not any(identifier in replacements for identifier in node.names):
            return node
        return replacements[node.value] if node.operator == "name" else None

    return rewrite(expression, rule)
