"""`solve`: checks its arguments, solves the batch, and makes a `Solution` or says what failed."""

from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.backend.devices import away_from_tpu, cores, default_device, require_memory, tracing
from jaxsim.backend.double import in_double, narrowed
from jaxsim.backend.llvm import vector_lanes
from jaxsim.dde import rounding
from jaxsim.dde.batches import Batch, known_status
from jaxsim.dde.dense import Steps
from jaxsim.dde.equations.problem import Inputs, Rows, Task
from jaxsim.dde.failures import describe_failure, describe_rounding
from jaxsim.dde.inputs import SolveCall, calls_functions, inputs_for, read_call, system_for
from jaxsim.dde.options import LARGEST_CAPACITY, MAX_STEPS, UNTIL_STIFF, Options
from jaxsim.dde.rest.search import solve_to_rest
from jaxsim.dde.solver.loop import Solved
from jaxsim.dde.solver.neutral import may_jump
from jaxsim.dde.solver.past import TERMS
from jaxsim.dde.solver.stiffness import can_switch, is_likely_stiff
from jaxsim.dde.steady import solve_from_steady_state
from jaxsim.dosing.table import DoseTable
from jaxsim.ensemble.driver import with_growing_buffer
from jaxsim.model.dde import DDE
from jaxsim.model.doses import every_dose
from jaxsim.model.errors import Argument, Message, SimulationError
from jaxsim.model.network import Network
from jaxsim.model.values import is_traced
from jaxsim.results import building
from jaxsim.results.names import ModelNames
from jaxsim.results.result import Solution
from jaxsim.results.sizes import by_numpy
from jaxsim.results.status import Status

__all__ = [
    "MAX_STEPS",
    "RTOL",
    "UNTIL_STIFF",
    "Options",
    "calls_functions",
    "solve_model",
    "system_for",
]

RTOL, _RTOL_FOR_SINGLE = 1e-8, 1e-5
_FIRST_CAPACITY, _TRACED_CAPACITY = 512, 4096


def solve_model(model: Network | DDE, times: ArrayLike, options: Options) -> Solution:
    """Solve in double precision where that can be done, and return what JAX's setting asks for."""
    single, double = np.dtype(np.float32), np.dtype(np.float64)
    if jax.dtypes.canonicalize_dtype(float) == double:
        return _solve(read_call(model, times, options, double, double), double, RTOL)
    system = system_for(model)
    doses = options.doses if isinstance(options.doses, DoseTable) else every_dose(options.doses)
    numbers = [vars(dose) for dose in doses] if isinstance(doses, Sequence) else doses
    traced = tracing() or is_traced(times, vars(options) | {"doses": numbers})
    if not rounding.can_work_in_double(system, traced):
        return _solve(read_call(model, times, options, single, single), single, _RTOL_FOR_SINGLE)
    # A user's function may have 32-bit parts, and traced code cannot enlarge its store of steps.
    rtol = _RTOL_FOR_SINGLE if traced or calls_functions(model) else RTOL

    def solve() -> Solution:
        solution = _solve(read_call(model, times, options, double, single), single, rtol)
        return building.in_callers_precision(solution, narrowed) if traced else solution

    return in_double(solve)


def _solve(call: SolveCall, returned: np.dtype, usual_rtol: float) -> Solution:
    """Choose the method, solve the batch, raise any failure, and round the result if need be."""
    options, method = call.options, _method(call)
    inputs, rows, traced = inputs_for(call, usual_rtol, may_switch=method == "auto")
    batch = _batch(call, method, inputs, rows, traced)
    with away_from_tpu(_needs_double(batch.task)):
        batch, solved, inputs = _until_it_fits(call, batch, inputs)
    if options.throw and (member := _first_failed(solved)) is not None:
        message = describe_failure(batch.task, solved.ending, inputs.t0, options.max_steps, method)
        raise SimulationError(message, replicate=member)
    if returned == np.float32:
        solved = _rounded(call, solved)
    return _solution(call, method, batch, inputs, solved)


def _method(call: SolveCall) -> str:
    """The method that was asked for, but for "auto" one alone where the other is of no use."""
    given, problem = call.options.method, call.problem
    method = "auto" if given is UNTIL_STIFF else given
    size, platform = problem.states.size, default_device().platform
    fits = can_switch(problem, platform == "cpu")
    if method == "stiff" and not fits:
        require_memory(
            8 * size**2 * problem.dtype.itemsize, Message("use ", Argument("method", "explicit"))
        )
    # The stiff method would have to leave a TPU, which traced code cannot do.
    possible = fits and not (platform == "tpu" and tracing())
    if method != "auto":
        return method
    if not possible:
        return "explicit"
    return "stiff" if isinstance(call.model, Network) and is_likely_stiff(problem) else method


def _batch(call: SolveCall, method: str, inputs: Inputs, rows: Rows, traced: bool) -> Batch:
    problem, options = call.problem, call.options
    capacity = 4
    if problem.reads_past or options.dense:
        wanted = options.capacity or (_TRACED_CAPACITY if traced else _FIRST_CAPACITY)
        capacity = max(1 << (wanted - 1).bit_length(), capacity)
    # Reverse mode keeps no dense output, and does not replay the jumps that recur.
    forward_only = options.dense or may_jump(problem, inputs)
    return Batch(
        Task(problem, method == "stiff", capacity, bool(options.dense)),
        rows,
        _self_test,
        switches=method == "auto" and options.method is not UNTIL_STIFF,
        gradient="forward" if forward_only else options.gradient,
        largest_capacity=LARGEST_CAPACITY if options.capacity is None else capacity,
    )


def _needs_double(task: Task) -> str | None:
    """What in it needs true 64-bit floats, if anything does."""
    if task.problem.dtype == np.float64:
        return "double precision"
    return "the stiff method" if task.stiff else None


def _until_it_fits(call: SolveCall, batch: Batch, inputs: Inputs) -> tuple[Batch, Solved, Inputs]:
    """Solve, and start again if the store of the past has to grow. With what was used at last."""
    task, largest, progress = batch.task, batch.largest_capacity, call.options.progress

    def attempt(
        capacity: int, fatal: Sequence[Status]
    ) -> tuple[tuple[Batch, Solved, Inputs], np.ndarray | None]:
        sized = batch if capacity == task.capacity else batch.changed(capacity=capacity)
        if task.dense or capacity > _TRACED_CAPACITY:
            each = capacity * TERMS * task.problem.states.size * task.problem.dtype.itemsize
            require_memory(
                each
                * (call.members if task.dense else min(call.members, vector_lanes() * cores())),
                Message("loosen ", Argument("rtol"), ", or end earlier"),
            )
        if call.doses and call.steady:
            solved, used = solve_from_steady_state(sized, inputs, call.doses, fatal, progress)
        elif call.options.to_rest:
            solved, used = solve_to_rest(sized, inputs, call, fatal), inputs
        else:
            solved, used = sized.solve(inputs, fatal, progress), inputs
        return (sized, solved, used), _failures(solved) if capacity < largest else None

    return with_growing_buffer(attempt, task.capacity, largest, call.options.throw)[0]


def _failures(solved: Solved) -> np.ndarray | None:
    """The statuses, if any member is known to have failed. Under `jax.grad` alone that is known."""
    status = known_status(solved)
    if status is None and not is_traced(fixed := jax.lax.stop_gradient(solved.ending.status)):
        status = np.asarray(fixed)
    return status if status is not None and np.count_nonzero(status) else None


def _first_failed(solved: Solved) -> int | None:
    status = _failures(solved)
    return None if status is None else int(np.flatnonzero(status)[0])


def _rounded(call: SolveCall, solved: Solved) -> Solved:
    """With its values in single precision. A member whose result would not survive that fails."""
    if (plain := rounding.plainly_in_single(solved.values)) is not None:
        return solved._replace(values=plain)
    problem, internal, bare = call.problem, call.system.internal, solved._replace(store=None)
    in_single = call.params() | call.initial() if problem.dtype == np.float32 else {}
    extreme = rounding.extreme_members(in_single, call.values.batched)
    values, status, recorded = rounding.in_single(
        problem, internal, bare, extreme, rounding.largest_traced(call.overrides)
    )
    ending = solved.ending._replace(status=status, recorded=recorded)
    rounded = solved._replace(values=values, ending=ending)
    if call.options.throw and (member := _first_failed(rounded)) is not None:
        raise SimulationError(describe_rounding(problem, internal, bare, member), replicate=member)
    return rounded


def _solution(
    call: SolveCall, method: str, batch: Batch, inputs: Inputs, solved: Solved
) -> Solution:
    system, problem, values, times, t0 = call.system, call.problem, call.values, call.times, call.t0
    found, recorded, given = solved.values, solved.ending.recorded, call.params() | call.initial()
    if inputs.outputs.shape[-1] > (count := times.shape[-1]):
        found = by_numpy(lambda values: values[..., :count, :], found)
        recorded = by_numpy(lambda numbers: numbers.clip(max=count), recorded)
    steps = solved.store and Steps(inputs, solved.store, solved.ending.time, batch.task, batch.rows)
    setup = building.Setup(
        ModelNames.of(call.model),
        times,
        t0,
        params={name: values.by_name[name] for name in system.parameters},
        initial={name: given[name] for name in system.species if name in given},
        batched=values.batched,
        doses=tuple({x.species: x.numbers(values.by_name, t0)} for x in call.listed_doses),
    )
    return building.solution(
        setup,
        values=found,
        columns=problem.columns,
        internal=system.internal,
        observed=problem.observed.names,
        status=solved.ending.status,
        steps=solved.ending.steps,
        recorded=recorded,
        is_batch=any(batch.rows),
        method=method,
        tolerances=list(inputs.accuracy),
        dense=steps,
        began=inputs.t0 if call.steady else None,
    )


def _self_test() -> np.ndarray:
    """A delayed decay, with a lag for each member and more of those than fill whole blocks."""
    decay = DDE(
        lambda t, y, past, p: {"y": -past(p["tau"])["y"]}, history={"y": 1}, params={"tau": 1}
    )
    options = Options(params={"tau": np.linspace(0.5, 1.5, 200)})
    return np.asarray(solve_model(decay, np.arange(4.0), options)["y"])
