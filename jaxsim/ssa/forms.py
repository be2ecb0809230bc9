"""The shape of the tile that suits a program and a device."""

import math

import numpy as np

from jaxsim.backend.devices import tracing
from jaxsim.backend.hints import unsplit_lanes
from jaxsim.model.expression import Expression
from jaxsim.ssa.blocks import Form
from jaxsim.ssa.program import Completion, Law, Program, Tree
from jaxsim.ssa.ring import entry_bytes
from jaxsim.ssa.tile import Tile

_CPU_RING_BYTES, _ACCELERATOR_RING_BYTES = 2**28, 2**31
# The time that XLA takes to fuse a kernel grows with the square of its size.
_FUSED_OPERATIONS = 3000
# On a CPU, a table's counts and sums should about fit the second cache.
_CPU_TABLE_CELLS, _ACCELERATOR_TABLE_CELLS = 2**18, 2**27


def make_tile(program: Program, slots: int, on_cpu: bool, capacity: int) -> Tile:
    # A lane stops for the rest of its block at each cancellation.
    block = 8 if program.cancels else 32
    lane_bytes = max(len(program.queues) * slots * entry_bytes(program), 1)
    most = max((_CPU_RING_BYTES if on_cpu else _ACCELERATOR_RING_BYTES) // lane_bytes, 1)
    if program.tree is not None:
        return Tile(
            program, _table_form(program.tree, block, on_cpu, capacity, most), capacity, slots
        )
    if on_cpu:
        lanes = _cpu_lanes(capacity)
        most = min(most, _lanes_under_jit(program)) if tracing() else most
        return Tile(program, Form(min(lanes, most), block), capacity, slots)
    fused = next((n for n in (8, 4, 2) if n * _operations(program) <= _FUSED_OPERATIONS), 1)
    # Saving costs a few launches after each block, but a lane idles from an output to its end.
    form = Form(min(capacity, most), max(16 * fused, 32), fused, unchecked=8)
    return Tile(program, form, capacity, slots)


def _cpu_lanes(capacity: int) -> int:
    # One lane is scalar code, which beats a vector that is mostly idle.
    return 1 if capacity <= 2 else min(max(capacity, 8), 128)


def _table_form(tree: Tree, block: int, on_cpu: bool, capacity: int, most: int) -> Form:
    rows = 2 * len(tree.species) + tree.branches * math.prod(tree.fans[:-1])
    if not on_cpu:
        return Form(min(capacity, most, _ACCELERATOR_TABLE_CELLS // rows), block, fused=1)
    lanes = max(1 << (_CPU_TABLE_CELLS // rows).bit_length() >> 1, 16)
    # Under a caller's `jit`, XLA would split the operations over whole tables between threads.
    return Form(min(_cpu_lanes(capacity), most, lanes), block, hinted=not tracing())


def _formulas(program: Program) -> list[Expression]:
    formulas = [law.propensity for law in program.laws]
    for rule in program.events:
        formulas += [rule.condition, *(value for _, value in rule.assignments)]
    return formulas


def _operations(program: Program) -> int:
    """Roughly how many the model adds to a step."""
    updates: list[Law | Completion] = [*program.laws, *program.completions]
    formulas = _formulas(program)
    operations = 4 * sum(each.size for each in formulas) + 4 * sum(len(u.change) for u in updates)
    if program.timed or any("function" in each.operators for each in formulas):
        return 20 * operations + 5000
    return operations


def _lanes_under_jit(program: Program) -> int:
    names = frozenset(program.species).union(*(each.names for each in _formulas(program)))
    arrays = 12 + len(names) + len(program.completions) + 8 * len(program.queues)
    return unsplit_lanes(_operations(program), arrays * np.dtype(program.dtype).itemsize)
