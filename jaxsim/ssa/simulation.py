"""`simulate` for a network: plans it, gives the driver a job, and makes the `Result`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.devices import arithmetic, device_for, require_memory, tracing
from jaxsim.backend.kernels import (
    on_host_if_asked,
    or_on_lanes,
    preferring_kernels,
    warn_of_no_kernel,
)
from jaxsim.backend.llvm import MOST_AT_ONCE
from jaxsim.ensemble.chunks import Chunk, Workload
from jaxsim.ensemble.driver import run_job, shared_between_processes, with_growing_buffer
from jaxsim.ensemble.options import RunOptions
from jaxsim.ensemble.progress import Progress
from jaxsim.ensemble.saving import (
    Kept,
    SaveOptions,
    kept_outputs,
    read_save_options,
    require_memory_for,
    run_and_keep,
)
from jaxsim.model import expression as ex
from jaxsim.model.arguments import LARGEST_COUNT, numbered_from, padded_outputs
from jaxsim.model.caching import cached_per_model
from jaxsim.model.definition import Definition
from jaxsim.model.errors import Argument, Message, ModelError, SimulationError
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network
from jaxsim.model.reaction import Reaction
from jaxsim.model.values import Array, PyTree, is_traced, shape_of
from jaxsim.network.planning import Plan
from jaxsim.network.program import MostlyShared, Program
from jaxsim.network.request import Request, read_request
from jaxsim.network.table import without_idle_species
from jaxsim.results import building
from jaxsim.results.base import Places, along_paths, has_jumps
from jaxsim.results.names import CONCENTRATION, ModelNames
from jaxsim.results.result import Result
from jaxsim.results.sizes import MOST_ROUNDED_BYTES, padded, rounded_up
from jaxsim.results.status import Status
from jaxsim.results.sums import module_of
from jaxsim.ssa.blocks import Stepping, repeating
from jaxsim.ssa.continuing import in_one_layout, plan_of, saved_state
from jaxsim.ssa.failures import describe_failure
from jaxsim.ssa.inputs import first_slots, initial_counts, most_slots, mostly_shared, whole_ensemble
from jaxsim.ssa.loop import Recorded, Tile, lane_bytes, make_tile
from jaxsim.ssa.step import step
from jaxsim.ssa.threads import NetworkThreads

Returned = TypeVar("Returned")
_CHEAP_TO_REDUCE, _CHEAP_TO_KEEP = 2**20, 2**25  # bytes


@dataclass
class _Needs:
    """What a model's runs have needed, so that the next does not overflow and start again."""

    slots: int = 0


@cached_per_model
def _needs_of(definition: Definition) -> _Needs:
    return _Needs()


@dataclass(frozen=True)
class NetworkReader:
    """Turns a chunk's saved counts into the arrays of a result, dropping what was not asked for.

    `formulas` are the rules that must be evaluated now, since what they read is not kept.
    """

    counts: tuple[str, ...]  # every column of the saved counts
    kept: tuple[int, ...]
    variables: tuple[str, ...]
    formulas: tuple[tuple[str, Expression], ...]
    idle: tuple[str, ...] = ()  # species that the run left out

    @property
    def places(self) -> Places:
        reals = (*self.variables, *dict(self.formulas))
        return (
            *((self.counts[column], ("counts", place)) for place, column in enumerate(self.kept)),
            *((name, ("reals", place)) for place, name in enumerate(reals)),
        )

    def __call__(self, saved: Recorded, inputs: PyTree) -> tuple[dict[str, jax.Array], jax.Array]:
        times, params, idle = inputs
        counts, variables = saved.counts[:, : len(times)], saved.variables[:, : len(times)]
        reals, shape = variables[..., : len(self.variables)], counts.shape[:2]
        if self.idle:
            counts = self._with_idle(counts, idle, saved.ending.recorded)

        def read(name: str) -> jax.Array:
            if name in params:
                return jnp.reshape(params[name], (-1, 1))
            if name in self.variables:
                return variables[..., self.variables.index(name)]
            return counts[..., self.counts.index(name)]

        if self.formulas:
            found = [along_paths(each, read, times, reals.dtype) for _, each in self.formulas]
            found = [jnp.broadcast_to(values, shape)[..., None] for values in found]
            found = [reals, *found] if self.variables else found
            valid = jax.lax.broadcasted_iota(jnp.int32, shape, 1) < saved.ending.recorded[:, None]
            reals = jnp.where(valid[..., None], jnp.concatenate(found, -1), jnp.nan)
        if len(self.kept) < len(self.counts):
            counts = counts[..., np.array(self.kept, np.int32)]
        arrays = {"counts": counts, "reals": reals}
        return {key: each for key, each in arrays.items() if each.size}, saved.ending.reactions

    def _with_idle(self, counts: Array, idle: MostlyShared, recorded: Array) -> jax.Array:
        xp = module_of(counts, idle, recorded)
        reached = np.arange(counts.shape[1])[None, :, None] < recorded[:, None, None]
        constant = xp.where(reached, xp.asarray(idle.joined()).reshape(-1, 1, len(self.idle)), -1)
        left_out = np.isin(self.counts, self.idle)
        order = np.argsort(np.argsort(left_out, kind="stable"))
        return xp.concatenate([counts, constant], -1)[..., order]


def reader_for(
    definition: Definition, saving: SaveOptions, batched: frozenset[str]
) -> NetworkReader:
    chosen = {*saving.chosen(definition.species, definition.rules), *saving.wanted}
    dropped = set(definition.species) - chosen
    formulas = {
        name: formula
        for name, formula in definition.rules.items()
        if (name in chosen if formula.names & dropped else saving.save == "moments")
    }
    # In such a compartment, a concentration's moments are those of the amount, scaled.
    fixed = set(definition.parameters).difference(definition.variables, batched)
    for name, volume in definition.compartments.items():
        kept = name in formulas or name not in dropped and name not in definition.rules
        varies = kept and volume not in fixed
        if saving.save == "moments" and varies or CONCENTRATION + name in chosen:
            ratio = ex.name(name) / ex.name(volume)
            formulas[CONCENTRATION + name] = ex.substitute(ratio, definition.rules)
    for name in saving.wanted:
        if str(name).startswith(CONCENTRATION):
            ModelNames.of(definition).volume_of(name.removeprefix(CONCENTRATION))
        if name in definition.parameters and name not in definition.variables:
            if shape_of(definition.start[name]):
                raise ModelError(f"{name!r} is an array, and only single numbers have a histogram")
            formulas[name] = ex.name(name)
    counts = (*definition.species, *ModelNames.of(definition).pending)
    columns = tuple(column for column, name in enumerate(counts) if name not in dropped)
    return NetworkReader(counts, columns, definition.variables, tuple(formulas.items()))


def simulate_network(
    request: Request,
    saving: SaveOptions,
    throw: bool,
    progress: Progress | None,
    stepping: Stepping | None = None,
) -> Result:
    """Run every replicate of a checked request, and raise for the first failure if `throw`.

    The algorithm is the direct method, unless `stepping` is another.
    """
    definition, values = request.declared, request.values
    stepping = stepping or repeating(step)
    with numbered_from(request.first):
        initial = initial_counts(request)
    if request.algorithm != "table":
        request = dataclasses.replace(request, definition=without_idle_species(request.definition))
    plan = plan_of(request)
    batched = values.batched.intersection(definition.start)
    reader = reader_for(definition, saving, batched)
    busy = set(request.definition.species)
    idle = {name: count for name, count in initial.items() if name not in busy}
    reader = dataclasses.replace(reader, idle=tuple(idle))
    jumps = any(has_jumps(formula) for _, formula in reader.formulas)
    dtype = "float64" if jumps else plan.program.dtype
    with on_host_if_asked(), arithmetic(dtype):
        run = functools.partial(
            _run, stepping, plan, request, saving, reader, idle, throw, progress
        )
        kept = with_kernel_if_possible(run, stepping, plan.program)
    replicate, ending = kept.totals.failure
    if throw and not is_traced(kept) and replicate < LARGEST_COUNT:
        failed = int(replicate)
        raise SimulationError(describe_failure(request, failed, ending), replicate=failed)
    with on_host_if_asked(), device_for(dtype):
        outputs = kept_outputs(kept, saving, reader, request.times)
    final, state = kept.rows.final or {}, None
    stopped_at = final.get("stopped_at")
    if request.save_state:
        with on_host_if_asked(), arithmetic(plan.program.dtype):
            state = saved_state(plan, request, final["state"], kept.rows.status, idle)
    setup = building.Setup(
        ModelNames.of(definition),
        request.times,
        request.start_time,
        params={name: values.by_name[name] for name in definition.parameters},
        initial=initial,
        batched=batched,
        doses=request.doses.listed(request.values, request.t0) if request.doses else (),
    )
    precision = "double" if plan.program.dtype == "float64" else "single"
    return building.network_result(
        setup,
        building.Replication(request.key, request.replicates, precision),
        outputs,
        algorithm=request.algorithm,
        tolerance=request.tolerance,
        pending=request.pending,
        stopped_at=None if stopped_at is None else jnp.asarray(stopped_at, float),
        state=state,
    )


def with_kernel_if_possible(
    run: Callable[[Compiler | None], Returned], stepping: Stepping, program: Program
) -> Returned:
    """`run` with a compiler of kernels, or with None for XLA's form."""
    if program.tree is None and len(program.laws) > stepping.most_in_a_thread:
        warn_of_no_kernel("it has too many reactions for one thread")
        return run(None)
    return preferring_kernels(or_on_lanes(run, program), program, _self_test)


def make_job(
    stepping: Stepping,
    program: Program,
    slots: int,
    compiler: Compiler | None,
    keeps_state: bool,
    on_cpu: bool,
    chunk_size: int,
) -> Tile | NetworkThreads:
    """The driver's job for a chunk: a kernel's threads if there is a compiler, or else a tile."""
    if compiler is not None and on_cpu == (compiler.platform == "cpu"):
        return NetworkThreads(stepping, program, compiler, chunk_size, slots, keeps_state)
    tile = make_tile(stepping, program, slots, on_cpu, chunk_size)
    return dataclasses.replace(tile, keeps_state=keeps_state)


def _self_test() -> np.ndarray:
    """A delayed gene, with a rate for each replicate and more of those than fill whole blocks."""
    reactions = [Reaction("-> M", rate="k", delay=0.7), Reaction("M ->", propensity="M / 3")]
    rates = {"k": np.linspace(5, 20, 200)}
    options = RunOptions(jax.random.key(0), params=rates, algorithm="unrolled", max_events=10_000)
    request = read_request(Network({"M": 0}, reactions, {"k": 1.0}), np.arange(5.0), options)
    saving = read_save_options("paths", ["paths"], None, None, None, request.times)
    return np.asarray(simulate_network(request, saving, True, None)["M"])


def _run(
    stepping: Stepping,
    plan: Plan,
    request: Request,
    saving: SaveOptions,
    reader: NetworkReader,
    idle: Mapping[str, Array],
    throw: bool,
    progress: Progress | None,
    compiler: Compiler | None,
) -> Kept:
    """Run the ensemble, and again with longer queues for as long as one overflows."""
    program, definition, replicates = plan.program, request.definition, request.replicates
    reals = np.dtype(program.dtype).itemsize * (len(program.variables) + len(reader.formulas))
    traced, output_bytes = tracing() or request.traced, 4 * len(reader.counts) + reals
    room, read = _spare_outputs(request, saving, output_bytes)
    row_bytes = 64 + room * output_bytes
    require_memory_for(saving, len(replicates), len(request.times) * (4 * len(reader.kept) + reals))
    slots, inputs = first_slots(program, request), _read_by(reader, request, idle, read)
    # Another process may remember another size.
    if request.capacity is None and not (traced or shared_between_processes(len(replicates))):
        slots = max(slots, _needs_of(definition).slots)

    def attempt(slots: int, fatal: Sequence[Status]) -> tuple[Kept, Array]:
        with numbered_from(replicates.start):
            everything = whole_ensemble(plan, request, slots, room)
        each, running, keeps_state = row_bytes, lane_bytes(program, slots), request.save_state
        if (keeps_state or request.earlier) and not (traced or is_traced(everything)):
            # A small run that continues keeps its state anyway, to share the earlier run's code.
            keeps_state |= len(replicates) * running <= _CHEAP_TO_KEEP
            if program.tree is None:
                everything = in_one_layout(stepping, program, everything, slots)
        structure = (stepping, program, slots, compiler, keeps_state)
        if keeps_state:
            each += running
            advice = Message("ask for fewer replicates, or a smaller ", Argument("capacity"))
            require_memory(len(replicates) * running // 2, advice)
        work = Workload(make_job, structure, each, running)
        if compiler is not None and compiler.platform == "cpu":
            lanes = MOST_AT_ONCE if compiler is Compiler.LLVM else LARGEST_COUNT
            work = dataclasses.replace(work, cpu_lanes=lanes, holds_every_row=True)
        run = functools.partial(run_job, work, everything, fatal, progress)
        kept = run_and_keep(run, saving, reader, inputs, program.dtype)
        return kept, kept.rows.status

    largest = slots if traced else most_slots(request, slots)
    kept, needed = with_growing_buffer(attempt, slots, largest, throw)
    if needed > slots and kept.totals.failure.replicate == LARGEST_COUNT:
        _needs_of(definition).slots = needed
    return kept


def _spare_outputs(request: Request, saving: SaveOptions, output_bytes: int) -> tuple[int, int]:
    """How many outputs the loop has room for, and how many of those the reader is given.

    Both are rounded up, so that similar numbers share compiled code. The loop skips the spare
    ones, but a reduction to moments works on each.
    """
    times, each = request.times, output_bytes * len(request.replicates)
    huge = saving.save != "moments" and len(times) * each > MOST_ROUNDED_BYTES
    if huge or tracing() or is_traced(times, request.t0):
        return len(times), len(times)
    room = read = rounded_up(len(times))
    if not request.traced:  # Under `vmap` the replicates cannot be counted.
        room = max(padded_outputs(times, each), room)
        read = room if room * each <= _CHEAP_TO_REDUCE else read
    return room, len(times) if saving.measure else read


def _read_by(
    reader: NetworkReader, request: Request, idle: Mapping[str, Array], outputs: int
) -> Chunk:
    values, definition = request.values, request.declared
    read = frozenset().union(*(formula.names for _, formula in reader.formulas))
    names = sorted(read.intersection(definition.parameters).difference(definition.variables))
    counts = mostly_shared(list(idle.values())) if idle else None
    return Chunk(
        None,
        (padded(request.times, outputs), {name: values.by_name[name] for name in names}, counts),
        np.int32(request.replicates.start),
        np.int32(len(request.replicates)),
        (False, *(name in values.batched for name in names), *(x.ndim > 1 for x in counts or ())),
    )
