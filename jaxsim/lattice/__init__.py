"""Agents on a lattice, one to a site, under explicit rules and schedules."""

from jaxsim.lattice.grid import Grid
from jaxsim.lattice.model import Field, Hook, Model, Phase
from jaxsim.lattice.rules import Change, Die, Divide, Influx, Interact, Move, probability
from jaxsim.lattice.stepper import Stepper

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
    "Stepper",
    "probability",
]
