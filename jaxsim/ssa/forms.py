"""The shape of the tile that suits a program and a device."""

import numpy as np

from jaxsim.ensemble.driver import tracing
from jaxsim.ensemble.kernels import unsplit_lanes
from jaxsim.ssa.blocks import Form
from jaxsim.ssa.program import Completion, Law, Program
from jaxsim.ssa.ring import entry_bytes
from jaxsim.ssa.tile import Tile

_CPU_RING_BYTES, _ACCELERATOR_RING_BYTES = 2**28, 2**31


def make_tile(program: Program, slots: int, on_cpu: bool, capacity: int) -> Tile:
    # A lane stops for the rest of its block at each cancellation.
    block = 8 if program.cancels else 32
    lane_bytes = max(len(program.queues) * slots * entry_bytes(program), 1)
    most = max((_CPU_RING_BYTES if on_cpu else _ACCELERATOR_RING_BYTES) // lane_bytes, 1)
    if on_cpu:
        # One lane is scalar code, which beats a vector that is mostly idle.
        lanes = 1 if capacity <= 2 else min(max(capacity, 8), 128)
        most = min(most, _lanes_under_jit(program)) if tracing() else most
        return Tile(program, Form(min(lanes, most), block), capacity, slots)
    return Tile(program, Form(min(capacity, most), block, fused=8), capacity, slots)


def _lanes_under_jit(program: Program) -> int:
    updates: list[Law | Completion] = [*program.laws, *program.completions]
    formulas = [law.propensity for law in program.laws]
    for rule in program.events:
        formulas += [rule.condition, *(value for _, value in rule.assignments)]
    operations = 4 * sum(each.size for each in formulas) + 4 * sum(len(u.change) for u in updates)
    if program.timed or any("function" in each.operators for each in formulas):
        operations = 20 * operations + 5000
    names = frozenset(program.species).union(*(each.names for each in formulas))
    arrays = 12 + len(names) + len(program.completions) + 8 * len(program.queues)
    return unsplit_lanes(operations, arrays * np.dtype(program.dtype).itemsize)
