"""Thousands of exact stochastic replicates at once, with JAX."""

from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.event import Event
from jaxsim.model.network import Network
from jaxsim.model.reaction import Reaction

__version__ = "0.1.0"
__all__ = ["Event", "ModelError", "Network", "Reaction", "SimulationError"]
