"""Infix text and libsbml's syntax trees, turned into expressions."""

import functools
import math
import numbers
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.model import expression as ex
from jaxsim.model.draws import DRAWS, draws_in, is_random, new_draw
from jaxsim.model.errors import ModelError
from jaxsim.model.expression import ONE, Expression, apply, number

if TYPE_CHECKING:
    from libsbml import ASTNode

Formula = float | str | Expression

IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*")
MAX_FORMULA_DEPTH = 100
MAX_FORMULA_SIZE = 100_000
AVOGADRO = 6.02214179e23  # SBML's value, which is not today's SI value

_PLAIN_FUNCTIONS = (
    "abs", "floor", "exp", "ln", "factorial", "sin", "cos", "tan", "sinh", "cosh", "tanh",
    "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh",
    "piecewise", "min", "max", "rem", "quotient", "power", "delay",
)  # fmt: skip
_RECIPROCALS = {
    "sec": "cos", "csc": "sin", "cot": "tan", "sech": "cosh", "csch": "sinh", "coth": "tanh",
}  # fmt: skip
_SYMBOL_NAMES = {"delay": "delay", "rate_of": "rateOf"}  # a file may label these as it likes


def parse(
    formula: object, declared: Collection[str], where: str, random: bool = False
) -> Expression:
    """Read a number or infix text. Names in `declared` win over built-in ones."""
    expression = _parse(formula, declared, where)
    if is_random(expression) and not random:
        raise ModelError(
            f"{where} has the random draw {draws_in(expression)[0]}. A draw can stand only in a "
            "network's delay, burst, event assignment, initial value or parameter"
        )
    return expression


def _parse(formula: object, declared: Collection[str], where: str) -> Expression:
    if isinstance(formula, Expression):
        return formula
    if not isinstance(formula, str):
        if isinstance(formula, numbers.Real) or getattr(formula, "shape", None) == ():
            return number(float(np.asarray(formula)))
        raise ModelError(f"{where} must be a number or a formula, not {formula!r}")
    if formula.strip() in declared:
        return ex.name(formula.strip())
    try:
        return parse_text(formula, declared)
    except ModelError as error:
        raise ModelError(f"{where}: ", error) from None


def parse_text(
    text: str,
    declared: Collection[str],
    call: Callable[[str, list[Expression]], Expression] | None = None,
) -> Expression:
    """Read infix text. `call` expands a function that is not built in, given its arguments."""
    import libsbml

    # libsbml recurses on its input, so it must not see what would overflow its stack.
    nesting = np.cumsum([(character == "(") - (character == ")") for character in text[:20_001]])
    if len(text) > 20_000 or nesting.max(initial=0) > MAX_FORMULA_DEPTH:
        raise ModelError(
            f"a typed formula may have 20,000 characters and {MAX_FORMULA_DEPTH} levels of brackets"
        )
    originals: dict[str, str] = {}

    def hide(match: re.Match[str]) -> str:
        is_call = text[match.end() :].lstrip().startswith("(")
        if is_call or match[0] not in declared:
            return match[0]
        alias = f"declared__{len(originals)}"
        originals[alias] = match[0]
        return alias

    settings = libsbml.L3ParserSettings()
    settings.setParseLog(libsbml.L3P_PARSE_LOG_AS_LN)
    settings.setParseUnits(False)
    settings.setComparisonCaseSensitivity(True)
    tree = libsbml.parseL3FormulaWithSettings(IDENTIFIER.sub(hide, text), settings)
    if tree is None:
        hint = "; write powers with ^" if "**" in text else ""
        reason = libsbml.getLastParseL3Error().rpartition(":  ")[2] or "it is empty"
        raise ModelError(f"cannot read the formula {text!r} ({reason}){hint}")
    aliases = {alias: ex.name(original) for alias, original in originals.items()}
    return ex.substitute(from_libsbml(tree, call), aliases)


def check_size(expression: Expression) -> Expression:
    """The expression itself, unless it is too deep or too large to work with."""
    if expression.depth > MAX_FORMULA_DEPTH or expression.size > MAX_FORMULA_SIZE:
        raise ModelError(
            f"a formula, with its functions and rules written out, may be {MAX_FORMULA_DEPTH} "
            f"levels deep and have {MAX_FORMULA_SIZE:,} terms"
        )
    return expression


def from_libsbml(
    tree: "ASTNode", call: Callable[[str, list[Expression]], Expression] | None = None
) -> Expression:
    """Convert a libsbml ASTNode. `call` expands a user-defined function, given its arguments."""

    def convert(node: "ASTNode", depth: int) -> Expression:
        if depth > MAX_FORMULA_DEPTH:
            raise ModelError(f"a formula may be {MAX_FORMULA_DEPTH} levels deep")
        kind = _kinds().get(node.getType(), "unknown")
        if kind in ("integer", "real", "real_e", "rational"):
            return number(_number_value(node, kind))
        if kind == "name":
            return ex.name(node.getName())
        operands = [convert(child, depth + 1) for child in _children(node, kind)]
        if kind == "distrib_function_bernoulli" and len(operands) == 1:
            return new_draw("binomial", ONE, *operands)
        if (distribution := kind.removeprefix("distrib_function_")) in DRAWS:
            return new_draw(distribution, *operands)
        if kind == "function":
            if call is None and node.getName() in DRAWS:
                return new_draw(node.getName(), *operands)
            if call is None:
                raise ModelError(f"unknown function {node.getName()!r}")
            return check_size(call(node.getName(), operands))
        if kind == "rate_of" and call is not None and len(operands) == 1:
            return apply("rate_of", *operands)  # for the SBML reader to write out
        function = _SYMBOL_NAMES.get(kind) or node.getName() or kind
        if kind not in _builders():
            raise ModelError(f"the function {function!r} is not supported")
        if not node.hasCorrectNumberArguments() or (kind in ("min", "max") and not operands):
            raise ModelError(f"{function!r} has the wrong number of arguments")
        return _builders()[kind](*operands)

    return check_size(convert(tree, 0))


def _number_value(node: "ASTNode", kind: str) -> float:
    if kind == "real_e" and math.isfinite(node.getMantissa()):
        # libsbml multiplies by a power of ten, which is not the nearest double.
        digits, _, exponent = repr(node.getMantissa()).partition("e")
        return float(f"{digits}e{int(exponent or 0) + node.getExponent()}")
    return node.getValue()


def _children(node: "ASTNode", kind: str) -> list["ASTNode"]:
    """Operands, with libsbml's nested pairs of a long sum or product laid flat."""
    children = [node.getChild(index) for index in range(node.getNumChildren())]
    if kind not in ("plus", "times"):
        return children
    flat, waiting = [], children[::-1]
    while waiting:
        child = waiting.pop()
        if child.getType() == node.getType():
            waiting += [child.getChild(index) for index in reversed(range(child.getNumChildren()))]
        else:
            flat.append(child)
    return flat


@functools.cache
def _kinds() -> dict[int, str]:
    import libsbml

    prefix = re.compile(r"AST_(FUNCTION_|LOGICAL_|RELATIONAL_|CONSTANT_)?")
    return {
        getattr(libsbml, constant): prefix.sub("", constant, count=1).lower()
        for constant in dir(libsbml)
        if constant.startswith("AST_")
    }


def _chain(comparison: str, *operands: Expression) -> Expression:
    pairs = [apply(comparison, *pair) for pair in zip(operands, operands[1:], strict=False)]
    return pairs[0] if len(pairs) == 1 else apply("and", ONE, *pairs)


def _root(*operands: Expression) -> Expression:
    if len(operands) == 1 or operands[0] == number(2):
        return apply("sqrt", operands[-1])
    degree, radicand = operands
    if degree.operator == "number" and degree.value % 2 == 1:
        size = apply("power", apply("abs", radicand), ONE / degree)
        return apply("piecewise", -size, apply("lt", radicand, ex.ZERO), size)
    return apply("power", radicand, ONE / degree)


def _logarithm(*operands: Expression) -> Expression:
    if len(operands) == 1 or operands[0] == number(10):
        return apply("log10", operands[-1])
    return apply("ln", operands[1]) / apply("ln", operands[0])


@functools.cache
def _builders() -> dict[str, Callable[..., Expression]]:
    builders: dict[str, Callable[..., Expression]] = {
        "plus": ex.add,
        "times": ex.multiply,
        "minus": lambda first, second=None: -first if second is None else first - second,
        "divide": lambda numerator, denominator: numerator / denominator,
        "ceiling": functools.partial(apply, "ceil"),
        "root": _root,
        "log": _logarithm,
        "and": functools.partial(apply, "and", ONE),
        "or": functools.partial(apply, "or", ex.ZERO),
        "xor": functools.partial(apply, "xor", ex.ZERO),
        "not": functools.partial(apply, "not"),
        "implies": lambda premise, conclusion: apply("or", apply("not", premise), conclusion),
        "name_time": lambda: ex.TIME,
        "name_avogadro": lambda: number(AVOGADRO),
        "e": lambda: number(math.e),
        "pi": lambda: number(math.pi),
        "true": lambda: ONE,
        "false": lambda: ex.ZERO,
    }
    builders |= {function: functools.partial(apply, function) for function in _PLAIN_FUNCTIONS}
    builders |= {relation: functools.partial(_chain, relation) for relation in ex.COMPARISONS}
    for function, inverse in _RECIPROCALS.items():
        builders[function] = lambda x, inverse=inverse: ONE / apply(inverse, x)
        builders["arc" + function] = lambda x, inverse=inverse: apply("arc" + inverse, ONE / x)
    return builders
