"""From XML to a libsbml document that is safe to walk."""

import re
from pathlib import Path
from typing import Any
from xml.parsers import expat

from jaxsim.model.errors import ModelError

MAX_FILE_BYTES = 100_000_000
MAX_NESTING = 200
MAX_OPERANDS = 10_000

_PACKAGE_FLAG = re.compile(r".*/level3/version\d+/(\w+)/version\d+ required")
# Faults in parts of a file that carry no mathematics.
_HARMLESS = re.compile(
    r"NotUTF8|BadXMLDecl|MissingXML(Decl|Encoding)|Invalid(Metaid|SBOTerm)Syntax|Empty(List|Event).*"
    r"|.*(Annotation|Notes|RDF).*"
)


def parse_document(content: bytes, path: Path | None = None) -> Any:
    """Parse `content`, which is in the file `path` if it has one, or else in UTF-8."""
    import libsbml

    _screen(content)
    if path is None:
        document = libsbml.readSBMLFromString(content.decode())
    else:
        document = libsbml.readSBMLFromFile(str(path))
    errors = [document.getError(index) for index in range(document.getNumErrors())]
    harmless = {getattr(libsbml, code) for code in dir(libsbml) if _is_harmless(code)}
    for error in errors:
        serious = error.getSeverity() >= libsbml.LIBSBML_SEV_ERROR
        if serious and error.getPackage() in ("", "core") and error.getErrorId() not in harmless:
            detail = re.split(r"Reference: .*", error.getMessage())[-1].strip()
            reason = " ".join((detail or error.getMessage()).split())
            raise ModelError(f"not valid SBML at line {error.getLine()}: {reason}")
    if document.getModel() is None:
        raise ModelError("the SBML document has no model")
    return document


def _is_harmless(code: str) -> bool:
    import libsbml

    return bool(_HARMLESS.fullmatch(code)) and isinstance(getattr(libsbml, code), int)


def _screen(content: bytes) -> None:
    """Refuse what is not SBML, and what would overflow libsbml's stack."""
    children = [0]  # how many each open element has so far

    def start(tag: str, attributes: dict[str, str]) -> None:
        if len(children) == 1:
            _check_root(tag.rpartition(" ")[2], attributes)
        children[-1] += 1
        children.append(0)
        if len(children) > MAX_NESTING + 1:
            raise ModelError(f"XML elements may be nested {MAX_NESTING} levels deep")

    def end(tag: str) -> None:
        # libsbml stores a sum as nested pairs, so its length counts as depth.
        if children.pop() > MAX_OPERANDS + 1 and tag.endswith(" apply"):
            raise ModelError(f"an operator may have {MAX_OPERANDS:,} operands")

    def entity(*_: Any) -> None:
        raise ModelError("XML entity declarations are not supported")

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.EntityDeclHandler = entity
    try:
        parser.Parse(content, True)
    except ModelError:
        raise
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise ModelError(f"not SBML, since it is not well-formed XML ({error})") from None


def _check_root(tag: str, attributes: dict[str, str]) -> None:
    if tag != "sbml":
        raise ModelError(f"not SBML: its root element is <{tag}>, not <sbml>")
    if attributes.get("level") == "1":
        raise ModelError("SBML Level 1 is not supported; export the model as Level 2 or 3")
    for attribute, value in attributes.items():
        package = _PACKAGE_FLAG.fullmatch(attribute)
        # fbc calls itself optional, but its models have flux bounds in place of laws.
        if package and (value.strip() in ("true", "1") or package[1] == "fbc"):
            raise ModelError(f"the SBML package {package[1]!r} is not supported")
