"""How many molecules there are in a model's units of substance."""

import math
from typing import Any

from jaxsim.model.errors import ModelError
from jaxsim.model.parsing import AVOGADRO

_MOLECULES = {"mole": AVOGADRO, "avogadro": AVOGADRO, "item": 1.0, "dimensionless": 1.0}


def species_unit(model: Any, species: Any) -> float:
    """Molecules in one unit of the species' amount. Undeclared units are moles."""
    unit = species.getSubstanceUnits() or _default(model, model.getSubstanceUnits()) or "mole"
    return _molecules(model, unit)


def extent_unit(model: Any) -> float | None:
    """Firings in one unit of a kinetic law's extent, if the model declares it."""
    unit = _default(model, model.getExtentUnits())
    return _molecules(model, unit) if unit else None


def _default(model: Any, level_3_unit: str) -> str:
    if model.getLevel() == 2 and model.getUnitDefinition("substance") is not None:
        return "substance"
    return level_3_unit


def _molecules(model: Any, unit: str) -> float:
    import libsbml

    definition = model.getUnitDefinition(unit)
    if definition is None:
        parts = [("mole" if unit == "substance" else unit, 1.0, 1.0)]
    else:
        parts = [
            (
                libsbml.UnitKind_toString(part.getKind()),
                part.getMultiplier() * float(f"1e{part.getScale()}"),
                part.getExponentAsDouble(),
            )
            for part in definition.getListOfUnits()
        ]
    counted = [kind for kind, _, _ in parts if kind in ("mole", "item")]
    if len(counted) < 2 and all(kind in _MOLECULES and power == 1 for kind, _, power in parts):
        molecules = math.prod(_MOLECULES[kind] * size for kind, size, _ in parts)
        if parts and 0 < molecules < math.inf:
            return molecules
    raise ModelError(f"cannot convert the unit {unit!r} to molecules: it is not moles or items")
