"""The case that looks for replicates with the same random numbers.

A few copies hardly move a mean or a variance, yet they make every error bar too small.
"""

from dataclasses import dataclass, replace

import numpy as np

from jaxsim import api
from jaxsim.model.network import Network
from jaxsim.model.reaction import Reaction
from jaxsim.validation.checks import Check
from jaxsim.validation.deterministic import Known
from jaxsim.validation.sampling import Options

_MOST_REPLICATES = 100_000  # their paths are kept
# Two replicates tie in one interval with a chance of 0.063, so some pair ties in all with 5e-15.
_RATE, _TIMES = 20, np.arange(1.0, 21)


@dataclass(frozen=True)
class StreamCase:
    name: str = "distinct-replicates"
    tests: int = 0
    note: str = ""

    def run(self, options: Options) -> list[Check]:
        model = Network({"X": 0}, [Reaction("-> X", rate=_RATE)])
        asked = replace(options, replicates=min(options.replicates, _MOST_REPLICATES))
        paths = np.asarray(api.simulate(model, _TIMES, **vars(asked))["X"])
        copies = len(paths) - len(np.unique(paths, axis=0))
        return [Known("copied paths", _TIMES[-1:], [0], 0.5).check(np.array([copies]))]
