"""`sensitivity`: the derivatives of a stochastic mean, with their standard errors."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.backend.devices import tracing
from jaxsim.ensemble.options import RunOptions
from jaxsim.inference.differences import coupled_slope
from jaxsim.inference.quantity import read_quantity
from jaxsim.model.doses import Doses
from jaxsim.model.errors import ModelError, refuse_repeats, require_known
from jaxsim.model.network import Network

if TYPE_CHECKING:
    import xarray


def sensitivity(
    model: Network,
    times: ArrayLike,
    of: str,
    by: str | Sequence[str],
    *,
    key: jax.Array,
    replicates: int | range = 1000,
    params: Mapping[str, ArrayLike] | None = None,
    initial: Mapping[str, ArrayLike] | None = None,
    doses: Doses | None = None,
    t0: ArrayLike = 0,
    precision: str = "single",
) -> "xarray.Dataset":
    """The derivatives of a mean, as `derivative` and `stderr` over `parameter` and `time`.

    Each is extrapolated from the differences of coupled pairs of paths. Their step narrows until
    its measured bias is below the noise, and `stderr` includes what is left. Where an output falls
    on a dose or a completion, the derivative is for moving that earlier.

    Args:
        model: A `Network`.
        times: The output times, in increasing order and not before `t0`.
        of: A species, or a formula such as `"P^2"` or `"P > 100"`.
        by: Parameters, which may be read by rates, delays, bursts, events or doses; and species,
            for their initial counts. For a count, or a parameter that sets one, the derivative is
            that of one more molecule.
        key: A JAX key.
        replicates: How many. Each is three pairs of paths for a parameter, and more if the step
            has to narrow.
        params: Parameter values, as in `simulate`.
        initial: Initial counts, likewise.
        doses: Boluses. To differentiate by a dose's time or amount, give it as a parameter's name.
        t0: The start time.
        precision: "single" or "double", for the arithmetic.

    Examples:
        Births at the rate k have the mean k t, whose derivative is t:

        >>> births = js.Network({"X": 0}, [js.Reaction("-> X", rate="k")], {"k": 100})
        >>> slopes = js.sensitivity(births, [1, 2], "X", by=["k"], key=jax.random.key(0))
        >>> slopes["derivative"].sel(parameter="k").values.round(1).tolist()
        [1.0, 2.0]
    """
    import xarray

    options = RunOptions(key, replicates, params, initial, doses=doses, t0=t0, precision=precision)
    quantity = read_quantity(model, times, of, options)
    request, definition = quantity.request(), quantity.definition
    if tracing() or request.traced:
        raise ModelError(
            "sensitivity returns a dataset, so it cannot run under jit, vmap or grad; "
            "use jaxsim.expectation"
        )
    if len(request.replicates) < 2:
        raise ModelError("a standard error needs at least 2 replicates")
    names = [by] if isinstance(by, str) else list(by) if np.iterable(by) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ModelError(f"by must list the names of parameters or species, not {by!r}")
    for name in definition.rules.keys() & names:
        raise ModelError(f"{name!r} is given by a rule; differentiate by what the rule reads")
    require_known(names, (*definition.parameters, *definition.species), "name", "by")
    refuse_repeats(names, "name")
    slopes = np.array([coupled_slope(quantity, name, quantity.moved_by(names)) for name in names])
    axes = ("parameter", "time")
    return xarray.Dataset(
        {"derivative": (axes, slopes[:, 0]), "stderr": (axes, slopes[:, 1])},
        {"parameter": names, "time": np.asarray(request.times)},
        {"of": of, "replicates": len(request.replicates)},
    )
