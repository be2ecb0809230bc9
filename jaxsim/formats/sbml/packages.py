"""SBML Level 3 packages: which may be ignored, and the flattening of `comp`'s submodels."""

import re
from typing import Any

from jaxsim.model.errors import ModelError

_NAME = re.compile(r".*/level3/version\d+/(\w+)/version\d+ (\w+)")
# fbc calls itself optional, but these take the place of laws.
_FLUX_BALANCE = ("fluxBound", "objective", "lowerFluxBound", "upperFluxBound")


class Packages:
    """Refuses a package where a file uses it. Exporters also declare ones that they do not use."""

    def __init__(self) -> None:
        self._required: set[str] = set()

    def see(self, tag: str, attributes: dict[str, str]) -> None:
        """Names have their namespace and a space before them."""
        for text in (tag, *attributes):
            if not (found := _NAME.fullmatch(text)):
                continue
            package, name = found.groups()
            if name == "required" and attributes[text].strip() in ("true", "1"):
                self._required.add(package)
            used = name != "required" and not name.startswith("listOf")
            essential = name in _FLUX_BALANCE if package == "fbc" else package in self._required
            if used and essential and package != "comp":
                raise ModelError(f"the SBML package {package!r} is not supported")


def external_sources(document: Any) -> list[str]:
    plugin = document.getPlugin("comp")
    return (
        [each.getSource() for each in plugin.getListOfExternalModelDefinitions()] if plugin else []
    )


def flatten(document: Any) -> None:
    """Write out the model's submodels, whose names gain the prefix `SUBMODEL__`."""
    import libsbml

    plugin = document.getModel().getPlugin("comp")
    if plugin is None or not plugin.getNumSubmodels():
        return
    options = libsbml.ConversionProperties()
    options.addOption("flatten comp", True)
    options.addOption("performValidation", False)
    options.addOption("abortIfUnflattenable", "none")
    document.getErrorLog().clearLog()
    if document.convert(options) != libsbml.LIBSBML_OPERATION_SUCCESS:
        last = document.getError(max(document.getNumErrors() - 1, 0))
        reason = f": {' '.join(last.getMessage().split())}" if last else ""
        raise ModelError(f"the submodels of the package 'comp' cannot be flattened{reason}")
