"""Thousands of exact stochastic replicates at once, with JAX."""

from jaxsim import lattice, validation
from jaxsim.api import load, simulate, solve, trace
from jaxsim.ensemble.histograms import Histogram
from jaxsim.ensemble.status import Status
from jaxsim.fitting.entry import fit, loss_function
from jaxsim.fitting.estimates import Fit
from jaxsim.lattice_result import LatticeResult
from jaxsim.model.dde import DDE
from jaxsim.model.dose import Dose
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.event import Event
from jaxsim.model.history import History
from jaxsim.model.network import Network
from jaxsim.model.reaction import Reaction
from jaxsim.result import Result
from jaxsim.saved import load_result, merge
from jaxsim.solution import Solution
from jaxsim.ssa.stepper import Stepper
from jaxsim.sweeping.entry import sweep
from jaxsim.version import __version__

__all__ = [
    "DDE",
    "Dose",
    "Event",
    "Fit",
    "Histogram",
    "History",
    "LatticeResult",
    "ModelError",
    "Network",
    "Reaction",
    "Result",
    "SimulationError",
    "Solution",
    "Status",
    "Stepper",
    "__version__",
    "fit",
    "lattice",
    "load",
    "load_result",
    "loss_function",
    "merge",
    "simulate",
    "solve",
    "sweep",
    "trace",
    "validation",
]
