"""What `jaxsim benchmark` runs: one piece of work for each kind of kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsim import api
from jaxsim.model.network import Network
from jaxsim.model.reaction import Reaction
from jaxsim.model.values import Array

# A row of results for each replicate, and how many units of work each was.
Outcome = tuple[Array, Array]
_load: Callable[[str], Any] = functools.cache(api.load)


class Workload(NamedTuple):
    """`run` takes a number of replicates. A CPU and a card each start with their `fewest`."""

    run: Callable[[int], Outcome]
    unit: str
    fewest: tuple[int, int]


@functools.cache
def enzyme_cycle(size: int) -> Network:
    """A stiff network of 2 * size + 1 species, in which binding is far faster than turnover."""
    reactions, species = [], {"E": 50}
    for i in range(size):
        species |= {f"S{i}": 100, f"C{i}": 0}
        reactions += [
            Reaction(f"E + S{i} -> C{i}", rate=100 + 10 * i),
            Reaction(f"C{i} -> E + S{i}", rate="off"),
            Reaction(f"C{i} -> E + S{(i + 1) % size}", rate=1),
        ]
    return Network(species, reactions, {"off": 1e4})


def _paths(model: Callable[[], Network], until: float, name: str, replicates: int) -> Outcome:
    times, key = np.linspace(0, until, 5), jax.random.key(0)
    run = api.simulate(model(), times, key=key, replicates=replicates, species=[name])
    return run[name], run.events


def _agents(model: str, until: float, kind: str, replicates: int) -> Outcome:
    run = api.simulate(_load(model), [until], key=jax.random.key(0), replicates=replicates)
    return run[kind], np.ones(replicates)


def _curves(delays: Array, gradient: str = "auto") -> jax.Array:
    model, times = _load("mackey_glass"), np.linspace(0, 100, 11)
    given = {"tau": delays}
    return api.solve(model, times, params=given, method="explicit", gradient=gradient)["y"]


def _solves(members: int) -> Outcome:
    return _curves(np.linspace(10, 16, members)), np.ones(members)


def _stiff_solves(members: int) -> Outcome:
    given = {"off": np.logspace(3, 5, members)}
    solution = api.solve(enzyme_cycle(7), np.linspace(0, 24, 5), params=given, method="stiff")
    return solution["S0"], np.ones(members)


def _gradients(mode: str, members: int) -> Outcome:
    slopes = jax.grad(lambda delays: _curves(delays, mode).mean(1).sum())
    return slopes(np.linspace(10, 16, members)), np.ones(members)


_partial = functools.partial
WORKLOADS = {
    "network": Workload(_partial(_paths, _partial(_load, "vilar"), 5, "A"), "events", (512, 2**14)),
    "delays": Workload(
        _partial(_paths, _partial(_load, "telegraph"), 4000, "N"), "events", (512, 2**14)
    ),
    "table": Workload(
        _partial(_paths, _partial(enzyme_cycle, 100), 0.005, "E"), "events", (128, 2**14)
    ),
    "solve": Workload(_solves, "solves", (256, 2**14)),
    "stiff": Workload(_stiff_solves, "solves", (256, 2**14)),
    "forward": Workload(_partial(_gradients, "forward"), "gradients", (256, 2**14)),
    "reverse": Workload(_partial(_gradients, "reverse"), "gradients", (256, 2**13)),
    "lattice": Workload(_partial(_agents, "scratch_assay", 2, "cell"), "runs", (16, 2**12)),
    "fields": Workload(_partial(_agents, "spheroid", 24, "tumor"), "runs", (4, 2**9)),
}
