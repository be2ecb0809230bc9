"""Thousands of exact stochastic replicates at once, with JAX.

`simulate` runs reaction networks and lattice agents, `solve` integrates delay equations, and `fit`
estimates their parameters. The examples in docstrings assume `import jax, numpy as np, jaxsim as
js` and `from jaxsim import lattice as lt`.
"""

from jaxsim import lattice, validation
from jaxsim.api import load, simulate, solve, steady_state, trace
from jaxsim.backend.cache import enable_cache
from jaxsim.fitting.api import fit, loss_function
from jaxsim.fitting.result import Fit
from jaxsim.inference.expectation import expectation
from jaxsim.inference.filtering import Filtered, particle_filter
from jaxsim.inference.iterated import fit_stochastic
from jaxsim.inference.sensitivity import sensitivity
from jaxsim.inference.snapshot_results import GeneFits
from jaxsim.inference.snapshots import fit_snapshots
from jaxsim.model.dde import DDE, History
from jaxsim.model.doses import Dose, Route
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.events import Event
from jaxsim.model.network import Network
from jaxsim.model.reaction import Reaction
from jaxsim.petab.problem import PEtabProblem, load_petab
from jaxsim.population.api import fit_population
from jaxsim.population.result import PopulationFit
from jaxsim.results.histograms import Histogram
from jaxsim.results.loading import load_result
from jaxsim.results.merging import merge
from jaxsim.results.result import LatticeResult, Result, Solution
from jaxsim.results.state import State
from jaxsim.results.status import Status
from jaxsim.results.steady_state import SteadyState
from jaxsim.ssa.stepper import Stepper
from jaxsim.subjects.prediction import predict
from jaxsim.sweeps.running import sweep
from jaxsim.version import __version__

__all__ = [
    "DDE",
    "Dose",
    "Event",
    "Filtered",
    "Fit",
    "GeneFits",
    "Histogram",
    "History",
    "LatticeResult",
    "ModelError",
    "Network",
    "PEtabProblem",
    "PopulationFit",
    "Reaction",
    "Result",
    "Route",
    "SimulationError",
    "Solution",
    "State",
    "Status",
    "SteadyState",
    "Stepper",
    "__version__",
    "enable_cache",
    "expectation",
    "fit",
    "fit_population",
    "fit_snapshots",
    "fit_stochastic",
    "lattice",
    "load",
    "load_petab",
    "load_result",
    "loss_function",
    "merge",
    "particle_filter",
    "predict",
    "sensitivity",
    "simulate",
    "solve",
    "steady_state",
    "sweep",
    "trace",
    "validation",
]
