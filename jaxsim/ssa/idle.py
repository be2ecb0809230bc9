"""Species that no reaction or event reads or changes, which a run need not carry."""

import dataclasses
import weakref

from jaxsim.model.definition import Definition
from jaxsim.ssa.algorithms import touched

_FEWEST = 8  # Fewer cost less to carry than to put back.

_without: weakref.WeakKeyDictionary[Definition, Definition | None] = weakref.WeakKeyDictionary()


def without_idle_species(definition: Definition) -> Definition:
    if definition not in _without:
        # A function is given every species, whichever it uses.
        functions = any("function" in each.law.operators for each in definition.channels)
        used = set(definition.species) if functions else touched(definition)
        busy = tuple(name for name in definition.species if name in used) or definition.species[:1]
        few = len(definition.species) - len(busy) < _FEWEST
        _without[definition] = None if few else dataclasses.replace(definition, species=busy)
    return _without[definition] or definition
