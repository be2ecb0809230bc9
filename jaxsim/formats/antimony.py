"""Antimony text, read by way of SBML."""

import itertools
import re
import threading
from pathlib import Path

from jaxsim.formats.files import model_file
from jaxsim.formats.sbml.document import parse_document
from jaxsim.formats.sbml.translation import translate
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.model.parsing import MAX_FORMULA_DEPTH

MAX_FILE_BYTES = 5_000_000
MAX_OPERATORS = 1_000

_TOP_LEVEL = "__main"  # the library's module for statements outside `model ... end`
_PROSE = re.compile(r'```.*?```|"[^"\n]*"|/\*.*?\*/|(?://|#)[^\n]*', re.DOTALL)
_LIBRARY = threading.Lock()  # it keeps what it has loaded in global state


def read_antimony(
    path: Path, *, discrete_mass_action: bool = False, to_molecules: bool = False
) -> Network:
    """Read an Antimony file's main model: the one marked `*`, or else the last."""
    with model_file(path, MAX_FILE_BYTES) as content:
        text = content.decode("utf-8-sig", errors="replace")
        _check_text(text)
        document = parse_document(_to_sbml(text, path.parent).encode())
        model = document.getModel()
        return translate(
            model,
            name=path.stem if model.getId() == _TOP_LEVEL else model.getId(),
            discrete_mass_action=discrete_mass_action,
            to_molecules=to_molecules,
            unread_species_start_empty=True,
        )


def _check_text(text: str) -> None:
    if "\0" in text:
        raise ModelError("this is not UTF-8 text; save it as UTF-8")
    # The library recurses on formulas, so it must not see what would overflow its stack.
    for statement in re.split(r"[;\n]", re.sub(r"\\\s*\n", "", _PROSE.sub("", text))):
        brackets = (1 if bracket == "(" else -1 for bracket in re.findall(r"[()]", statement))
        if (
            max(itertools.accumulate(brackets), default=0) > MAX_FORMULA_DEPTH
            or len(re.findall(r"[-+*/^%!&|<>]", statement)) > MAX_OPERATORS
        ):
            raise ModelError(
                f"a statement may have {MAX_FORMULA_DEPTH} levels of brackets "
                f"and {MAX_OPERATORS:,} operators"
            )


def _to_sbml(text: str, folder: Path) -> str:
    import antimony

    with _LIBRARY:
        antimony.addDirectory(str(folder))  # for `import`
        try:
            if antimony.loadAntimonyString("\n".join(text.splitlines()) + "\n") < 0:
                reason = " ".join(antimony.getLastError().split())
                raise ModelError(
                    f"not valid Antimony: {reason.replace(' in model string,', ' in')}"
                )
            _refuse_stray_statements()
            sbml = antimony.getSBMLString(antimony.getMainModuleName())
            if not sbml:
                raise ModelError(f"not valid Antimony: {antimony.getLastError()}")
            return sbml
        finally:
            antimony.clearPreviousLoads()
            antimony.clearDirectories()


def _refuse_stray_statements() -> None:
    """The library would take either the model or the lines around it, and drop the rest."""
    import antimony

    all_symbols, submodels = 0, 19  # values of the library's `return_type`
    if antimony.getNumModules() > 1 and not antimony.getNumSymbolsOfType(_TOP_LEVEL, submodels):
        for stray in antimony.getSymbolNamesOfType(_TOP_LEVEL, all_symbols):
            raise ModelError(f"{stray!r} is used outside 'model ... end'; move that line inside")
