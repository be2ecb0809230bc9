"""Agents on a lattice, one to a site, under explicit rules and schedules."""

from jaxsim.lattice.observing import Snapshot
from jaxsim.lattice.stepper import Stepper
from jaxsim.model.lattice.fields import Field
from jaxsim.model.lattice.grid import Grid
from jaxsim.model.lattice.model import Model
from jaxsim.model.lattice.rules import (
    Change,
    Die,
    Divide,
    Hook,
    Influx,
    Interact,
    Move,
    Phase,
    probability,
)

__all__ = [
    "Change",
    "Die",
    "Divide",
    "Field",
    "Grid",
    "Hook",
    "Influx",
    "Interact",
    "Model",
    "Move",
    "Phase",
    "Snapshot",
    "Stepper",
    "probability",
]
