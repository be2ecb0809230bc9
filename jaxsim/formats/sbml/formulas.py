"""A model's MathML as expressions, with its function definitions written out."""

import re
from typing import Any

from jaxsim.model.definition import refuse_repeats
from jaxsim.model.errors import ModelError, describe_unknown
from jaxsim.model.expression import Expression, apply, name, substitute
from jaxsim.model.parsing import from_libsbml

# Tools mark a stand-in for rateOf or for a random draw this way. Its body is not its meaning.
_RATE_OF = re.compile(r"sbml\.org/annotations/symbols.*Derivative", re.DOTALL)
_STAND_IN = re.compile(r"sbml\.org/annotations/(distribution|symbols)")


class Formulas:
    """Reads the math of one model's elements."""

    def __init__(self, model: Any) -> None:
        self._definitions = {each.getId(): each for each in model.getListOfFunctionDefinitions()}
        self._functions: dict[str, tuple[list[str], Expression]] = {}
        self._expanding: set[str] = set()

    def read(self, element: Any, where: str) -> Expression:
        try:
            return from_libsbml(element.getMath(), self._call)
        except ModelError as error:
            raise ModelError(f"{where}: {error}") from None

    def _call(self, function: str, arguments: list[Expression]) -> Expression:
        if function not in self._functions:
            self._functions[function] = self._define(function)
        names, body = self._functions[function]
        if len(names) != len(arguments):
            raise ModelError(
                f"the function {function!r} takes {len(names)} arguments, not {len(arguments)}"
            )
        return substitute(body, dict(zip(names, arguments, strict=True)))

    def _define(self, function: str) -> tuple[list[str], Expression]:
        if function not in self._definitions:
            raise ModelError(describe_unknown("function", function, self._definitions))
        if function in self._expanding:
            raise ModelError(f"the function {function!r} is recursive")
        definition = self._definitions[function]
        if definition.getBody() is None:
            raise ModelError(f"the function {function!r} has no body")
        if _RATE_OF.search(definition.getAnnotationString()):
            return ["x"], apply("rate_of", name("x"))
        if _STAND_IN.search(definition.getAnnotationString()):
            raise ModelError(
                f"the function {function!r} is a placeholder for a random draw, "
                "which is not supported"
            )
        names = [
            definition.getArgument(index).getName() for index in range(definition.getNumArguments())
        ]
        refuse_repeats(names, f"argument of {function!r}")
        self._expanding.add(function)
        body = from_libsbml(definition.getBody(), self._call)
        self._expanding.remove(function)
        for stray in sorted(body.names - set(names)):
            raise ModelError(f"the function {function!r} reads {stray!r}, which is not an argument")
        return names, body
