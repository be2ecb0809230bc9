"""From XML to a libsbml document that is safe to walk."""

import re
from pathlib import Path
from typing import Any
from xml.parsers import expat

from jaxsim.formats.files import model_file
from jaxsim.formats.sbml.packages import Packages, external_sources, flatten
from jaxsim.model.errors import ModelError

MAX_FILE_BYTES = 100_000_000
MAX_NESTING = 200
MAX_OPERANDS = 10_000

_MATHML = "http://www.w3.org/1998/Math/MathML "
_WHOLE = r"[-+]?\d+(\.0*)?"
_REAL = r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|nan)"
_NUMBERS = {"integer": _WHOLE, "rational": f"{_WHOLE} {_WHOLE}", "e-notation": f"{_REAL} {_WHOLE}"}
# Faults in parts of a file that carry no mathematics.
_HARMLESS = re.compile(
    r"NotUTF8|BadXMLDecl|MissingXML(Decl|Encoding)|Invalid(Metaid|SBOTerm)Syntax|Empty(List|Event).*"
    r"|.*(Annotation|Notes|RDF).*|RequiredPackagePresent"
)
_OF_A_DRAWING = re.compile(r"[Pp]ackage '?(layout|render)")
_DEEPEST_IMPORT = 20


def parse_document(content: bytes, path: Path | None = None, depth: int = 0) -> Any:
    """Parse `content`, which is in the file `path` if it has one, or else in UTF-8."""
    import libsbml

    _Screen().check(content)
    if path is None:
        document = libsbml.readSBMLFromString(content.decode("utf-8-sig", errors="replace"))
    else:
        document = libsbml.readSBMLFromFile(str(path))
    errors = [document.getError(index) for index in range(document.getNumErrors())]
    harmless = {getattr(libsbml, code) for code in dir(libsbml) if _is_harmless(code)}
    for error in errors:
        serious = error.getSeverity() >= libsbml.LIBSBML_SEV_ERROR
        ignored = error.getErrorId() in harmless or _OF_A_DRAWING.search(error.getMessage())
        if serious and error.getPackage() in ("", "core") and not ignored:
            detail = re.split(r"Reference: .*", error.getMessage())[-1].strip()
            reason = " ".join((detail or error.getMessage()).split())
            raise ModelError(f"not valid SBML at line {error.getLine()}: {reason}")
    if document.getModel() is None:
        raise ModelError("the SBML document has no model")
    # libsbml would read these itself, unscreened.
    for source in external_sources(document):
        other = path and path.parent / source.removeprefix("file:")
        if other is None or not other.is_file():
            raise ModelError(f"the model needs the file {source!r}, which is not beside it")
        if other.samefile(path):  # type: ignore[arg-type]
            continue
        if depth > _DEEPEST_IMPORT:
            raise ModelError("its files of submodels need each other in a circle")
        with model_file(other, MAX_FILE_BYTES) as inner:
            parse_document(inner, other, depth + 1)
    if not depth:
        flatten(document)
    return document


def _is_harmless(code: str) -> bool:
    import libsbml

    return bool(_HARMLESS.fullmatch(code)) and isinstance(getattr(libsbml, code), int)


class _Screen:
    """Refuses what is not SBML, and what libsbml would crash on or misread without a word."""

    def __init__(self) -> None:
        self._children = [0]  # how many each open element has so far
        self._number: tuple[str, list[str]] | None = None  # the open <cn>'s type and text
        self._packages = Packages()
        self._parser = expat.ParserCreate(namespace_separator=" ")
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.EntityDeclHandler = self._entity

    def check(self, content: bytes) -> None:
        try:
            self._parser.Parse(content, True)
        except ModelError:
            raise
        except (expat.ExpatError, LookupError, ValueError) as error:
            raise ModelError(f"not SBML, since it is not well-formed XML ({error})") from None

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        children, tag = self._children, tag.removeprefix(_MATHML)
        if len(children) == 1:
            _check_root(tag.rpartition(" ")[2], attributes)
        self._packages.see(tag, attributes)
        children[-1] += 1
        if len(children) > MAX_NESTING:
            raise ModelError(f"XML elements may be nested {MAX_NESTING} levels deep")
        if tag in ("degree", "logbase") and children[-1] != 2:
            self._refuse(f"<{tag}> must come straight after its operator")
        children.append(0)
        if tag == "cn":
            if attributes.get("base", "10") != "10":
                self._refuse("a number must be in base 10")
            self._number = attributes.get("type", "real"), []
            self._parser.CharacterDataHandler = self._number[1].append
        elif tag == "sep" and self._number:
            self._number[1].append(" ")

    def _end(self, tag: str) -> None:
        tag = tag.removeprefix(_MATHML)
        # libsbml stores a sum as nested pairs, so its length counts as depth.
        if self._children.pop() > MAX_OPERANDS + 1 and tag == "apply":
            raise ModelError(f"an operator may have {MAX_OPERANDS:,} operands")
        if tag == "cn" and self._number:
            kind, text = self._number[0], " ".join("".join(self._number[1]).split())
            # libsbml stops at the first character that it does not expect: 0,1 would be 0.
            if not re.fullmatch(_NUMBERS.get(kind, _REAL), text, re.IGNORECASE):
                self._refuse(f"{text!r} is not a number of type {kind!r}")
            self._number = self._parser.CharacterDataHandler = None

    def _entity(self, *_: Any) -> None:
        raise ModelError("XML entity declarations are not supported")

    def _refuse(self, reason: str) -> None:
        raise ModelError(f"not valid SBML at line {self._parser.CurrentLineNumber}: {reason}")


def _check_root(tag: str, attributes: dict[str, str]) -> None:
    if tag != "sbml":
        raise ModelError(f"not SBML: its root element is <{tag}>, not <sbml>")
    if attributes.get("level") == "1":
        raise ModelError("SBML Level 1 is not supported; export the model as Level 2 or 3")
