"""The shape of the tile that suits a program and a device."""

import math

import numpy as np

from jaxsim.backend.devices import tracing
from jaxsim.backend.hints import unsplit_lanes
from jaxsim.ensemble.arguments import LARGEST_COUNT
from jaxsim.model.expression import Expression
from jaxsim.ssa.blocks import Form
from jaxsim.ssa.program import Completion, Law, Program
from jaxsim.ssa.ring import entry_bytes, ring_cells
from jaxsim.ssa.tile import Tile

_CPU_RING_BYTES = 2**28
# On a CPU, a table's counts and sums should about fit the second cache.
_CPU_TABLE_CELLS = 2**18


def make_tile(program: Program, slots: int, on_cpu: bool, capacity: int) -> Tile:
    # A lane stops for the rest of its block at each cancellation.
    block = 8 if program.cancels else 32
    if not on_cpu:
        indexable = LARGEST_COUNT // max(ring_cells(program, slots), _table_cells(program), 1)
        unchecked = 8 if program.tree is None else 1
        form = Form(min(capacity, indexable), block, on_cpu=False, unchecked=unchecked)
        return Tile(program, form, capacity, slots)
    most = max(_CPU_RING_BYTES // max(len(program.queues) * slots * entry_bytes(program), 1), 1)
    if program.tree is not None:
        most = min(
            most, max(1 << (_CPU_TABLE_CELLS // _table_cells(program)).bit_length() >> 1, 16)
        )
    elif tracing():
        most = min(most, _lanes_under_jit(program))
    # Under a caller's `jit`, XLA would split the operations over whole tables between threads.
    hinted = program.tree is None or not tracing()
    return Tile(
        program, Form(min(_cpu_lanes(capacity), most), block, True, hinted), capacity, slots
    )


def lane_bytes(program: Program, slots: int) -> int:
    """What a replicate needs while it runs, allowing for a copy."""
    cells = 32 + program.columns + len(program.variables) + _table_cells(program)
    return 2 * (ring_cells(program, slots) * entry_bytes(program) + 8 * cells)


def _table_cells(program: Program) -> int:
    tree = program.tree
    return 0 if tree is None else 2 * len(tree.species) + tree.branches * math.prod(tree.fans[:-1])


def _cpu_lanes(capacity: int) -> int:
    # One lane is scalar code, which beats a vector that is mostly idle.
    return 1 if capacity <= 2 else min(max(capacity, 8), 128)


def _formulas(program: Program) -> list[Expression]:
    formulas = [law.propensity for law in program.laws]
    for rule in program.events:
        formulas += rule.formulas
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
