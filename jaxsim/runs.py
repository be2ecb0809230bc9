"""What `simulate` and `trace` do with their options: check them, and hand them to an engine."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.backend.devices import default_device, tracing
from jaxsim.backend.double import in_double, narrowed
from jaxsim.dde.solving import Options, calls_functions, solve_model
from jaxsim.ensemble.options import LATTICE, NETWORK, Choices, RunOptions
from jaxsim.ensemble.progress import shown_progress
from jaxsim.ensemble.saving import SaveOptions, read_save_options
from jaxsim.ensemble.traced import without_gradient
from jaxsim.lattice import request as lattice_request
from jaxsim.lattice.simulation import simulate_lattice
from jaxsim.lattice.stepper import trace_lattice
from jaxsim.leap.advice import advising
from jaxsim.leap.eligibility import read_tolerance, require_leapable
from jaxsim.leap.stepping import LEAPING
from jaxsim.model.arguments import LARGEST_COUNT, one_of, positive_count
from jaxsim.model.doses import Doses, every_dose
from jaxsim.model.errors import Argument, ModelError, SimulationError, ThrowAdvice
from jaxsim.model.kinds import stochastic
from jaxsim.model.lattice.grid import site_count
from jaxsim.model.lattice.model import Model
from jaxsim.model.network import Network
from jaxsim.model.values import Array, is_traced, read_overrides
from jaxsim.network.function_range import outgrows_single
from jaxsim.network.request import Request, check_network, read_request
from jaxsim.network.table import ALGORITHMS
from jaxsim.results import access, building
from jaxsim.results.result import LatticeResult, Result
from jaxsim.results.sizes import MOST_ROUNDED_BYTES, generously, padded, rounded_up
from jaxsim.results.state import State, given_parameters
from jaxsim.ssa.scores import SCORING
from jaxsim.ssa.simulation import simulate_network
from jaxsim.ssa.trace import trace_network

if TYPE_CHECKING:
    import pandas

_FEWEST_OUTPUTS, _FEW_SITES = 16, 2**14  # of a lattice; the sites are those of all replicates
_SITE_BYTES = 16  # roughly, of a saved grid with its fields or agents


def simulate_model(
    model: Network | Model, times: ArrayLike, options: RunOptions
) -> Result | LatticeResult:
    """Run an ensemble. Traced numbers are read in double precision, as they are outside tracing."""
    options = _checked(model, options)
    # Refused here too, since a number that is made a count would lose its derivative unnoticed.
    declared = dict(model._definition.start) if isinstance(model, Network) else None
    if is_traced(given := [_numbers(times, options), declared]):
        without_gradient([*filter(is_traced, jax.tree.leaves(given))])
    if not _rounds_traced_numbers(model, times, options):
        return _simulate(model, times, options)

    def run() -> Result | LatticeResult:
        return building.in_callers_precision(_simulate(model, times, options), narrowed)

    return in_double(run)


def trace_model(
    model: Network | Model, times: ArrayLike, options: RunOptions, replicate: int, last: int | None
) -> "pandas.DataFrame":
    """Replay one replicate of the ensemble that has these options."""
    if options.algorithm == "leap" and not isinstance(model, Model):
        raise ModelError(
            "a trace has a row for each reaction, so it cannot have ", Argument("algorithm", "leap")
        )
    options = _checked(model, options)
    if isinstance(model, Model):
        if options.replicates is not None:
            whole = _lattice_request(model, times, options)
            options = options.for_replicate(replicate, whole.replicates, whole.varied)
        options = dataclasses.replace(options, replicates=None)
        return trace_lattice(_lattice_request(model, times, options), replicate, last)
    ensemble = _network_request(model, times, options)
    if tracing() or ensemble.traced:
        raise ModelError("trace returns a table, so it cannot run under jit or vmap")
    if options.replicates is not None or options.has_rows(ensemble.values.batched):
        options = options.for_replicate(replicate, ensemble.replicates, ensemble.values.batched)
    replicate = positive_count(replicate, "replicate", LARGEST_COUNT - 1, smallest=0)
    options = dataclasses.replace(options, replicates=range(replicate, replicate + 1))
    return trace_network(_network_request(model, times, options), last)


def _checked(model: Network | Model, options: RunOptions) -> RunOptions:
    """The options, checked against the model, with their precision and tolerance settled."""
    if isinstance(model, Model):
        options.check(LATTICE)
        return options
    options.check(NETWORK)
    check_network(stochastic(model), stacklevel=5)
    algorithm = one_of(options.algorithm, "algorithm", ALGORITHMS)
    tolerance = read_tolerance(options.tolerance, algorithm)
    if algorithm == "leap":
        require_leapable(model._definition)
    precision = _enough_precision(model, options)
    return dataclasses.replace(options, precision=precision, tolerance=tolerance)


def _simulate(
    model: Network | Model, times: ArrayLike, options: RunOptions
) -> Result | LatticeResult:
    showing = shown_progress(options.progress or False, model.name)
    if isinstance(model, Model):
        asked = _lattice_request(model, times, options)
        saving = _save_options(options, LATTICE, asked.times)
        asked = _with_spare_outputs(asked, saving)
        with showing as report:
            return simulate_lattice(
                model, asked, saving, bool(options.audit), options.throw, report
            )
    request = _network_request(model, times, options)
    saving = _save_options(options, NETWORK, request.times)
    with showing as report:
        if request.algorithm == "leap":
            return simulate_network(request, saving, options.throw, report, LEAPING)
        if options.scores:
            return simulate_network(request, saving, options.throw, report, SCORING)
        return simulate_network(request, saving, options.throw, advising(request.declared, report))


def _with_spare_outputs(
    request: lattice_request.LatticeRequest, saving: SaveOptions
) -> lattice_request.LatticeRequest:
    """With the last output repeated, so that similar numbers of times share compiled code.

    A repeat takes no step but is observed again, so only a small run has many.
    """
    count, sites = len(request.times), site_count(request.program.grid) * len(request.replicates)
    huge = saving.save in ("grids", "agents") and count * sites * _SITE_BYTES > MOST_ROUNDED_BYTES
    if huge or saving.measure or tracing() or is_traced(request.outputs):
        return request
    small = sites <= _FEW_SITES and not is_traced(request.numbers, request.key)
    room = generously(count, _FEWEST_OUTPUTS) if small else rounded_up(count)
    outputs = jax.tree.map(lambda each: padded(each, room), request.outputs)
    return dataclasses.replace(request, outputs=outputs)


def _save_options(options: RunOptions, choices: Choices, times: Array) -> SaveOptions:
    histograms = options.histograms, options.histogram_times
    return read_save_options(options.save, choices.save, options.species, *histograms, times)


def _lattice_request(
    model: Model, times: ArrayLike, options: RunOptions
) -> lattice_request.LatticeRequest:
    return lattice_request.read_request(
        model,
        times,
        key=options.key,
        replicates=options.replicates,
        params=options.params,
        initial=options.initial,
        t0=options.t0,
        precision=options.precision,
        capacity=options.capacity,
    )


def _network_request(model: Network, times: ArrayLike, options: RunOptions) -> Request:
    run_in = functools.partial(_start_of_run_in, model, options.doses)
    return read_request(model, times, options, run_in)


def _enough_precision(model: Network, options: RunOptions) -> str:
    """Double in place of single, if a propensity's function could leave the range of that."""
    if options.precision != "single" or not calls_functions(model):
        return options.precision
    own = model._definition
    given = read_overrides(options.params, options.initial, own.parameters, own.species, own.rules)
    return "double" if outgrows_single(own, given) else "single"


def _rounds_traced_numbers(model: Network | Model, times: ArrayLike, options: RunOptions) -> bool:
    """Whether JAX would work out a run's constants and times in single precision."""
    if jnp.result_type(float) == np.float64 or default_device().platform == "tpu":
        return False
    # A user's function need not accept 64-bit numbers unless the run is in double precision.
    has_formulas = isinstance(model, Network) and not calls_functions(model)
    return (options.precision == "double" or has_formulas) and is_traced(_numbers(times, options))


def _numbers(times: ArrayLike, options: RunOptions) -> list[object]:
    """The arguments that hold a run's numbers."""
    numbers: list[object] = [times, options.t0, options.params, options.initial, options.pending]
    if isinstance(options.state, State):
        numbers.append(given_parameters(options.state))
    return numbers + [vars(dose) for dose in every_dose(options.doses)]


def _start_of_run_in(model: Network, doses: Doses | None, request: Request) -> Array:
    """For each replicate, a time early enough for its mean field to reach its steady state by `t0`.

    It starts a little off the initial counts, since their variance needs time even if they do not.
    """
    values, definition = request.values.by_name, request.declared
    nudges = np.linspace(1.05, 1.2, len(definition.species))
    options = Options(
        params={name: values[name] for name in definition.parameters},
        initial={x: values[x] * by for x, by in zip(definition.species, nudges, strict=True)},
        t0=request.t0,
        doses=doses,
        rtol=1e-5,
        max_step=np.inf,  # The default is a share of the outputs' span, which here is zero.
    )
    try:
        solution = solve_model(model, request.t0[None], options)
    except (ModelError, SimulationError) as error:
        raise ModelError(
            "a steady dose has a run-in as long as the mean field needs, but ",
            error.message.without(ThrowAdvice),
        ) from None
    if is_traced(solution.status):
        began = jnp.minimum(jnp.array(access.run_in_start(solution)), request.t0)
        return jnp.where(solution.status != 0, jnp.nan, began)
    return np.asarray(np.minimum(np.asarray(access.run_in_start(solution), float), request.t0))
