"""The columns of PEtab's tables.

A table may have further columns, so one whose title is misspelt would be ignored without a word.
"""

import difflib
import re
from collections.abc import Sequence

from jaxsim.model.errors import ModelError

# For each kind of table: those that are required in version 1, and in version 2, and the others.
_COLUMNS = {
    "parameter": (
        "parameterId parameterScale lowerBound upperBound estimate",
        "parameterId estimate",
        "parameterName nominalValue objectivePriorType objectivePriorParameters priorDistribution "
        "priorParameters initializationPriorType initializationPriorParameters",
    ),
    "observable": (
        "observableId observableFormula noiseFormula",
        "observableId observableFormula noiseFormula",
        "observableName observableTransformation noiseDistribution observablePlaceholders "
        "noisePlaceholders",
    ),
    "measurement": (
        "observableId simulationConditionId time measurement",
        "observableId experimentId time measurement",
        "preequilibrationConditionId observableParameters noiseParameters datasetId replicateId",
    ),
    "condition": ("conditionId", "conditionId targetId targetValue", "conditionName"),
    "experiment": ("", "experimentId time conditionId", ""),
    "mapping": ("petabEntityId modelEntityId", "petabEntityId modelEntityId", ""),
}
KINDS = tuple(_COLUMNS)
_ALIKE = 0.9  # A letter or two differ.


def standard_titles(titles: Sequence[str], kind: str, version: int, file: str) -> list[str]:
    """The titles in PEtab's spelling, whatever their letter case and spacing."""
    required = _COLUMNS[kind][version > 1].split()
    are_symbols = kind == "condition" and version == 1  # The model's own names are titles there.
    known = ["conditionId", "conditionName"] if are_symbols else " ".join(_COLUMNS[kind]).split()
    absent, found = {name.lower(): name for name in known if name not in titles}, []
    for title in titles:
        plain = re.sub(r"[\s_-]", "", title).lower()
        found.append(absent.pop(plain, title))
    for title in [] if are_symbols else sorted(set(found) - set(known)):
        if close := difflib.get_close_matches(title.lower(), absent, 1, _ALIKE):
            raise ModelError(
                f"{file}: unknown column {title!r}; did you mean {absent[close[0]]!r}?"
            )
    if missing := [name for name in required if name not in found]:
        listed = ", ".join(map(repr, titles))
        raise ModelError(f"{file} has no column {missing[0]!r}; its first row has {listed}")
    return found
