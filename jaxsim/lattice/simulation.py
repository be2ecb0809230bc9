"""`simulate` for a lattice: give the driver a job, and make a `LatticeResult` of what is saved."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.devices import arithmetic, tracing
from jaxsim.backend.kernels import mode, on_host_if_asked, preferring_kernels
from jaxsim.ensemble.chunks import Chunk, Workload
from jaxsim.ensemble.driver import run_job, with_growing_buffer
from jaxsim.ensemble.progress import Progress
from jaxsim.ensemble.saving import (
    Kept,
    SaveOptions,
    kept_outputs,
    read_save_options,
    require_memory_for,
    run_and_keep,
)
from jaxsim.lattice.choices import Draws
from jaxsim.lattice.continuous import MOST_OFFERS
from jaxsim.lattice.loop import LatticeEnding, Replicates, Saved
from jaxsim.lattice.observing import saved_columns, summaries
from jaxsim.lattice.population import MOST_IN_SINGLE
from jaxsim.lattice.request import LatticeRequest, read_request
from jaxsim.lattice.state import LoopForm, ReplicateInputs
from jaxsim.lattice.step import INVARIANTS, Engine, start, takes_turns_at_once
from jaxsim.lattice.substeps import MOST_SUBSTEPS
from jaxsim.lattice.threads import LatticeBlocks, LatticeThreads, kernel_should_win, needs_blocks
from jaxsim.lattice.totals import as_integers, as_wide, sum_of_columns
from jaxsim.model.arguments import LARGEST_COUNT
from jaxsim.model.errors import (
    Argument,
    Message,
    ModelError,
    PythonOnly,
    ReplicateNumber,
    SimulationError,
    TraceAdvice,
)
from jaxsim.model.expression import Expression
from jaxsim.model.lattice import rules as lr
from jaxsim.model.lattice.definition import TOTALS, LatticeProgram
from jaxsim.model.lattice.fields import Field
from jaxsim.model.lattice.grid import Grid, site_count
from jaxsim.model.lattice.model import Model
from jaxsim.model.lattice.rules import label
from jaxsim.model.values import Array, is_traced
from jaxsim.results import building
from jaxsim.results.agents import RESERVED_COLUMNS, trimmed
from jaxsim.results.base import Places
from jaxsim.results.names import AGENTS, GRIDS, UPTAKE, ModelNames, firing_names
from jaxsim.results.result import LatticeResult
from jaxsim.results.status import Status
from jaxsim.results.sums import module_of

_COUNTS, _TOTALS = "lattice.counts", "lattice.totals"


@dataclass(frozen=True)
class LatticeReader:
    """The way from the rows that a run saves to the arrays of its result."""

    kinds: tuple[str, ...]
    kept: tuple[int, ...]
    reals: tuple[str, ...]
    rules: tuple[str, ...]  # the label of each
    grids: bool
    agents: tuple[str, ...]  # their columns, if they are kept
    moments: bool
    long_totals: bool = True  # whether they may pass 2^31 - 1

    @property
    def places(self) -> Places:
        totals = (*TOTALS, *firing_names(self.rules).values())
        whole = (*self.reals, GRIDS) if self.grids else self.reals
        return (
            *((self.kinds[column], (_COUNTS, place)) for place, column in enumerate(self.kept)),
            *((name, (name, None)) for name in whole),
            *((AGENTS + name, (AGENTS + name, None)) for name in self.agents),
            *((name, (_TOTALS, place)) for place, name in enumerate(totals)),
        )

    def __call__(self, saved: Saved, inputs: None) -> tuple[dict[str, jax.Array], jax.Array]:
        """The events, and totals that are kept as paths, have their two words on a last axis."""
        outputs, xp = saved.outputs, module_of(saved)
        counts, totals = outputs.counts, xp.stack([outputs.totals, outputs.carries], -1)
        columns = dict(enumerate(self.rules, len(TOTALS)))
        events = sum_of_columns(totals[:, -1], list(columns))
        if len(labels := firing_names(self.rules)) < len(self.rules):
            groups = [[i for i, each in columns.items() if each == one] for one in labels]
            by_label = xp.stack([sum_of_columns(totals, group) for group in groups], -2)
            totals = xp.concatenate([totals[..., : len(TOTALS), :], by_label], -2)
        if self.moments:  # The sums for moments take int32 or floats.
            totals = as_wide(totals, np.float64) if self.long_totals else totals[..., 0]
        arrays = {_TOTALS: totals, **outputs.reals}
        arrays |= {AGENTS + name: outputs.agents[name] for name in self.agents}
        if self.kept:
            whole = len(self.kept) == len(self.kinds)
            arrays[_COUNTS] = counts if whole else counts[..., np.array(self.kept, np.int32)]
        if outputs.grid is not None:
            arrays[GRIDS] = outputs.grid
        return arrays, events


def reader_for(program: LatticeProgram, saving: SaveOptions) -> LatticeReader:
    chosen = {*saving.chosen(program.kinds), *saving.wanted}
    grids = saving.save == "grids" or saving.measure is not None and GRIDS in saving.wanted
    taken = [UPTAKE + name for name, field in program.fields.items() if field.uptake]
    agents: tuple[str, ...] = ()
    if saving.save == "agents":
        if clashes := [name for name in program.attributes if name in RESERVED_COLUMNS]:
            raise ModelError(
                f"the table of agents has a column {clashes[0]!r}; rename that attribute"
            )
        agents = saved_columns(program)
    return LatticeReader(
        program.kinds,
        tuple(column for column, kind in enumerate(program.kinds) if kind in chosen),
        (*program.state, *program.observe, *taken, *(program.fields if grids else ())),
        tuple(map(label, program.rules)),
        grids,
        agents,
        saving.save == "moments",
    )


def make_job(
    program: LatticeProgram,
    dtype: str,
    agents: int,
    audit: bool,
    grids: bool,
    tracks: bool,
    long_totals: bool,
    compiler: Compiler | None,
    on_cpu: bool,
    rows: int,
) -> Replicates | LatticeThreads:
    def engine(form: LoopForm) -> Engine:
        return Engine(program, form, dtype, audit, tracks=tracks, long_totals=long_totals)

    if compiler is not None and on_cpu == (compiler is Compiler.HOST):
        return (LatticeBlocks if needs_blocks(program) else LatticeThreads)(
            Replicates(engine(LoopForm(agents, False, thread=True)), 1, grids, False),
            compiler,
            rows,
        )
    scatters = takes_turns_at_once(program) or any(isinstance(r, lr.Influx) for r in program.rules)
    # Under a caller's `jit`, XLA would split the operations over whole tables between threads.
    whole = on_cpu and not (scatters or program.fields or program.observe or tracing())
    form = LoopForm(agents, parallel=not on_cpu, hinted=on_cpu and not whole)
    return Replicates(engine(form), rows, grids, whole)


def simulate_lattice(
    model: Model,
    request: LatticeRequest,
    saving: SaveOptions,
    audit: bool,
    throw: bool,
    progress: Progress | None,
) -> LatticeResult:
    """Run the ensemble that a request describes, and keep what `saving` asks for."""
    reader = reader_for(request.program, saving)
    traced = tracing() or is_traced(request.numbers, request.outputs, request.key)
    # Traced totals can be long only with x64. The moments of short ones are exact in integers, so
    # those are tried first.
    long_totals = jax.config.read("jax_enable_x64") if traced else not reader.moments
    reader = replace(reader, long_totals=long_totals)
    with on_host_if_asked(), arithmetic(request.dtype):
        shapes = _shapes_of_summaries(request)
        kept, capacity = _run(request, saving, reader, audit, throw, progress)
        if not (long_totals or is_traced(kept)) and Status.COUNT_OVERFLOW in np.asarray(
            kept.rows.status
        ):
            reader = replace(reader, long_totals=True)
            with arithmetic("float64"):
                kept, capacity = _run(request, saving, reader, audit, throw, progress)
    replicate, ending = kept.totals.failure
    if throw and not is_traced(kept) and replicate < LARGEST_COUNT:
        raise SimulationError(
            ReplicateNumber(int(replicate)),
            " failed ",
            describe_fault(request, ending, capacity),
            TraceAdvice(
                " To see its turns, call jaxsim.trace with the same arguments, {} and last=20.",
                {"replicate": str(replicate)},
            ),
            PythonOnly(
                " With throw=False the other replicates are kept, and `status` marks the "
                "failed ones."
            ),
            replicate=int(replicate),
        )
    rows = kept.rows._replace(events=as_integers(kept.rows.events))
    if not reader.moments:
        rows = rows._replace(arrays={**rows.arrays, _TOTALS: as_integers(rows.arrays[_TOTALS])})
    if reader.agents and not is_traced(kept):
        rows = rows._replace(arrays=trimmed(rows.arrays))
    names = ModelNames.of(model)
    arrays = names.arrays.union(name for name, shape in shapes.items() if shape)
    setup = building.Setup(
        replace(names, arrays=arrays),
        request.times,
        request.t0,
        params=request.values.by_name,
        initial=request.initial,
        batched=request.varied,
    )
    precision = "double" if request.dtype == "float64" else "single"
    return building.lattice_result(
        setup,
        building.Replication(request.key, request.replicates, precision),
        kept_outputs(kept._replace(rows=rows), saving, reader, request.times),
    )


def _run(
    request: LatticeRequest,
    saving: SaveOptions,
    reader: LatticeReader,
    audit: bool,
    throw: bool,
    progress: Progress | None,
) -> tuple[Kept, int]:
    """Run the ensemble, and again with room for more agents for as long as they overflow."""
    program, replicates, grids = request.program, request.replicates, reader.grids
    tracks = bool(reader.agents)
    sites, width = site_count(program.grid), np.dtype(request.dtype).itemsize
    reals = sum(
        1 if isinstance(each, Expression) else each.size for each in program.state.values()
    ) + grids * sites * len(program.fields)
    reals += sum(map(math.prod, _shapes_of_summaries(request).values())) + len(program.fields)
    fixed_bytes = 4 * (len(program.kinds) + 2 * (len(TOTALS) + len(program.rules)))
    fixed_bytes += grids * sites + width * reals
    inputs = Chunk(None, None, np.int32(replicates.start), np.int32(len(replicates)), ())
    shared, key = request.outputs, jax.random.key_data(request.key)
    everything = Chunk(
        shared, request.numbers, inputs.first, inputs.count, request.batched, key=key
    )

    def attempt(capacity: int, fatal: Sequence[Status]) -> tuple[Kept, Array]:
        row_bytes = len(request.times) * (fixed_bytes + capacity * width * len(reader.agents))
        require_memory_for(saving, len(replicates), row_bytes)
        columns = len(program.grid.directions) + len(program.attributes) + 8
        lane_bytes = 32 * (sites + capacity * columns) + 16 * width * sites * len(program.fields)

        def with_compiler(compiler: Compiler | None) -> Kept:
            structure = (
                program,
                request.dtype,
                capacity,
                audit,
                grids,
                tracks,
                reader.long_totals,
                compiler,
            )
            on_host = compiler is Compiler.HOST
            work = Workload(make_job, structure, 64 + row_bytes, lane_bytes, 1, on_host)
            run = functools.partial(run_job, work, everything, fatal, progress)
            return run_and_keep(run, saving, reader, inputs, request.dtype)

        if mode() == "host" or kernel_should_win(program, len(replicates), capacity):
            self_test = _self_test_of_blocks if needs_blocks(program) else _self_test
            kept = preferring_kernels(with_compiler, program, self_test)
        else:
            kept = with_compiler(None)
        return kept, kept.rows.status

    traced = tracing() or is_traced(everything)
    capacity = request.most_agents if traced and program.grows else request.capacity
    return with_growing_buffer(
        attempt, capacity, capacity if traced else request.most_agents, throw
    )


def _self_test() -> np.ndarray:
    return np.asarray(_trial(Grid((6, 5)), {}, 256).grids)


def _self_test_of_blocks() -> np.ndarray:
    """It has more sites than a block has threads."""
    field = Field(diffusion=1, uptake={"a": 1}, initial=1)
    run = _trial(Grid((15, 11)), {"c": field}, 64)
    return np.hstack([np.reshape(x, (64, -1)) for x in (run.grids, run["c"], run["uptake.c"])])


def _trial(grid: Grid, fields: dict[str, Field], replicates: int) -> LatticeResult:
    rules = [lr.Move("a", prob=0.5), lr.Divide("a", prob=0.2), lr.Die("a", prob=0.1)]
    model, times = Model(grid, {"a": 8}, phases=[lr.Phase(rules)], fields=fields), np.arange(4.0)
    request = read_request(
        model,
        times,
        key=jax.random.key(0),
        replicates=replicates,
        t0=0,
        precision="single",
        params=None,
        initial=None,
        capacity=None,
    )
    saving = read_save_options("grids", ["grids"], None, None, None, times)
    return simulate_lattice(model, request, saving, False, True, None)


def _shapes_of_summaries(request: LatticeRequest) -> dict[str, tuple[int, ...]]:
    """What the model's `observe` gives at an output."""
    if not request.program.observe:
        return {}
    numbers = Chunk(None, request.numbers, 0, 1, request.batched).map_rows(lambda leaf: leaf[0])
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda same: same, numbers))
    return _traced_shapes(request.program, request.dtype, tuple(leaves), structure)


@functools.lru_cache(maxsize=32)
def _traced_shapes(
    program: LatticeProgram,
    dtype: str,
    leaves: tuple[jax.ShapeDtypeStruct, ...],
    structure: jax.tree_util.PyTreeDef,
) -> dict[str, tuple[int, ...]]:
    def observed(capacity: int, numbers: ReplicateInputs) -> dict[str, jax.Array]:
        engine, key = Engine(program, LoopForm(capacity, parallel=False), dtype), jnp.uint32(0)
        return summaries(engine, numbers, start(engine, numbers, Draws((key, key))))

    numbers = jax.tree.unflatten(structure, leaves)
    one, other = (jax.eval_shape(functools.partial(observed, n), numbers) for n in (64, 128))
    if unreduced := [name for name in one if one[name].shape != other[name].shape]:
        raise ModelError(
            f"observe[{unreduced[0]!r}] has an entry for each agent; reduce over them, or use ",
            Argument("save", "agents"),
        )
    return {name: each.shape for name, each in one.items()}


def describe_fault(request: LatticeRequest, ending: LatticeEnding, capacity: int) -> str:
    """When and why a replicate failed, and what to change."""
    program, culprit = request.program, int(ending.culprit)
    stages = [each for each in program.phases if each.index == culprit]
    rules = ", ".join(label(rule) for each in stages for rule in each.rules)
    numbers = sorted({number for each in stages for number in each.origins})
    phase = f"phase {' or '.join(map(str, numbers))} ({rules})"
    unbounded = (
        " A rate that reads the time or a field must also have a finite bound over a step: "
        "shorten dt, or cap the rate with min."
        if any(each.continuous for each in stages)
        else ""
    )
    causes = {
        Status.BAD_PROPENSITY: (
            f"in {phase} a probability, rate or weight is negative, infinite or "
            f"NaN, or the probabilities of one turn sum to more than 1.{unbounded}"
        ),
        Status.BUFFER_FULL: (
            Message(
                "there are more agents than ",
                Argument("capacity", capacity),
                " allows. Pass a larger one, such as ",
                Argument("capacity", 4 * capacity),
                ", or leave it out to have it chosen.",
            )
        ),
        Status.COUNT_OVERFLOW: (
            "the agents' ids have passed 2^31 - 1. End the run earlier, or use fewer agents."
        ),
        Status.BLOW_UP: (
            "a field or the state is not finite. Check the hooks, and that a field's rates are not "
            "negative, its uptake is 0 where it is, and its laws are smooth enough for "
            f"{MOST_SUBSTEPS:,} substeps."
        ),
        Status.EVENT_LIMIT: (
            f"{phase} would take over {MOST_OFFERS:,} turns in one step. Shorten "
            "dt, lower its rates, or give it schedule='shuffle' for at most one event a turn."
        ),
        Status.BAD_DRAW: Message(
            "a random attribute was drawn with arguments that are not valid. A Poisson mean or a "
            f"binomial n above {MOST_IN_SINGLE:,} needs ",
            Argument("precision", "double"),
            ".",
        ),
        Status.AUDIT_FAILED: f"the audit found that {INVARIANTS[culprit % len(INVARIANTS)]}.",
        Status.BAD_ARGUMENT: "the times or the initial numbers are not valid.",
    }
    time = float(request.t0 + ending.steps * program.dt)
    return Message(
        f"in step {int(ending.steps)}, by t = {time:g}: ", causes[Status(int(ending.status))]
    )
