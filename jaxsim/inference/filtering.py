"""`particle_filter`: the likelihood of a table under a stochastic network, and its result."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsim.backend.devices import tracing
from jaxsim.backend.double import in_double
from jaxsim.ensemble.keys import typed_key
from jaxsim.ensemble.options import MAX_EVENTS
from jaxsim.inference.observing import Observed, read_observe
from jaxsim.inference.particles import (
    FIRST_CAPACITY,
    Design,
    Pass,
    filter_pass,
    raise_for_failure,
    with_room,
)
from jaxsim.inference.stops import Table, read_table
from jaxsim.model.arguments import positive_count
from jaxsim.model.caching import cached_per_model
from jaxsim.model.errors import (
    Argument,
    Message,
    ModelError,
    SimulationError,
    UnknownNameError,
    describe_unknown,
)
from jaxsim.model.network import Network
from jaxsim.model.values import Array, array_module, is_traced, read_overrides, resolve
from jaxsim.network.request import check_network
from jaxsim.results.base import static

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

_CAPACITY_UNDER_JIT = 1024
_MOST_SERIES_NAMED = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Filtered:
    """What `particle_filter` found. It is a pytree.

    A row is a time at which a series has a value: each series in turn, in the order of time. With
    batched `params`, what depends on them has a leading axis.

    Attributes:
        loglik: The log of an unbiased estimate of the likelihood. It is minus infinity if the
            filter collapsed, and NaN if a particle failed.
        row_logliks: Each row's part of it, given the rows before.
        ess: The effective number of particles at each row, (sum w)^2 / sum w^2.
        collapsed_at: The first row that no particle could explain, counted from 0; or else -1.
        status: Zero, or the `Status` of a particle that failed.
        times: The time of each row.
        series: The series of each row.
        notes: What was left out of the table.
    """

    loglik: Array
    row_logliks: Array
    ess: Array
    collapsed_at: Array
    status: Array
    times: Array
    _seen: Array
    _mean: Array
    _std: Array
    series: tuple[str, ...] = static()
    notes: tuple[str, ...] = static()
    _shown: tuple[str, ...] = static()
    _columns: tuple[str, ...] = static()

    def mean(self, name: str) -> Array:
        """The mean of a species or rule at each row, given the data up to and including that row.

        For any other column of `observe`, it is that of a repeat of the observation.
        """
        return self._mean[..., self._index(name)]

    def std(self, name: str) -> Array:
        """The standard deviation that goes with `mean`."""
        return self._std[..., self._index(name)]

    def _index(self, name: str) -> int:
        names = (*self._shown, *self._columns)
        if name not in names:
            raise UnknownNameError(describe_unknown("name", name, names))
        return names.index(name)

    def plot(self) -> "Figure":
        """Draw each column's data, its filtered mean within two SDs, and the `ess`."""
        import matplotlib.pyplot as plt

        if np.ndim(self.loglik):
            raise ModelError("this filter has several sets of parameters; plot a filter of one")
        figure = plt.figure(figsize=(7, 1.6 + 2.4 * len(self._columns)), layout="constrained")
        draw(self, figure)
        figure.suptitle(f"log-likelihood {float(self.loglik):.2f}")
        return figure

    def __repr__(self) -> str:
        known = "" if is_traced(self) else f": loglik {np.round(np.asarray(self.loglik, float), 2)}"
        return f"<Filtered over {len(self.series)} rows{known}>"


def draw(found: Filtered, figure: "Figure | SubFigure") -> None:
    """A panel for each column, and one for the effective number of particles."""
    found, subjects = jax.device_get(found), list(dict.fromkeys(found.series))
    heights = [*(3 for _ in found._columns), 1.3]
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for number, subject in enumerate(subjects):
        own, color = np.array(found.series) == subject, f"C{number}"
        for index, axes in enumerate(panels[:-1]):
            rows = own & ~np.isnan(found._seen[:, index])
            mean, std = (x[rows, len(found._shown) + index] for x in (found._mean, found._std))
            times, label = found.times[rows], subject.replace("$", r"\$")
            axes.fill_between(times, mean - 2 * std, mean + 2 * std, color=color, alpha=0.2, lw=0)
            axes.plot(times, mean, color=color, label=label)
            axes.plot(times, found._seen[rows, index], "o", markersize=4, color=color)
        panels[-1].plot(found.times[own], found.ess[own], ".-", color=color)
    for axes, name in zip(panels, (*found._columns, "effective\nparticles"), strict=True):
        axes.set_ylabel(name, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    if 1 < len(subjects) <= _MOST_SERIES_NAMED:
        panels[0].legend(title="series", frameon=False)
    panels[-1].set(xlabel="time", ylim=(0, None))


def particle_filter(
    model: Network,
    data: object,
    *,
    observe: Mapping[str, str],
    key: jax.Array,
    particles: int = 1000,
    params: Mapping[str, ArrayLike] | None = None,
    initial: Mapping[str, ArrayLike] | None = None,
    t0: float = 0,
    columns: Mapping[str, str] | None = None,
    rows: Mapping[str, object] | None = None,
    precision: str = "single",
    max_events: int = MAX_EVENTS,
    capacity: int | None = None,
    throw: bool = True,
) -> Filtered:
    """Estimate the likelihood of noisy observations of a stochastic network, and its hidden state.

    It works under `jit` and `vmap`, over `params`, `initial` and `key`.

    Args:
        model: A `Network`. Each particle draws its own random initial counts.
        data: A DataFrame or a file, as for `fit`. Values may be missing. Each subject is an
            independent series that starts at `t0`.
        observe: For each column, one of `normal(mean, sd)`, `lognormal(mu, sigma)`,
            `poisson(mean)`, `binomial(n, p)` and `negative_binomial(mean, size)`, whose variance
            is `mean + mean^2 / size`. The arguments are formulas. In them `firings(R)` is how often
            reaction `R` has started since this column's last value, or since `t0`: so it spans
            blank cells. `firings(R, 7)` counts the last 7 units of time alone, as suits a weekly
            report when some are lost. `completions(R)` is the same for the ends of a delay.
        key: A JAX key.
        particles: How many, for each set of parameters.
        params: Parameter values, each in its declared shape or with a leading axis of sets, which
            are filtered independently. A name that only `observe` reads need not be in the model.
        initial: Initial counts, likewise.
        t0: When the model starts.
        columns: The title of the column for a role such as "time" or "subject", as for `fit`.
        rows: Keeps the rows with these values, as for `fit`.
        precision: That of the simulation. Weights are always in double precision.
        max_events: The most steps of a particle from one row to the next.
        capacity: The most completions that a delayed reaction may have pending. By default it
            grows as needed, except under `jit`, where it is 1,024. Less is faster.
        throw: Whether to raise `SimulationError` if a particle fails or every filter collapses,
            and to warn of a row that rests on one particle. If not, and under `jit`, read `status`,
            `collapsed_at` and `ess`.

    Examples:
        Every birth is seen, so the likelihood is that of two Poisson counts, 0.27 * 0.18:

        >>> import pandas
        >>> births = js.Network({"X": 0}, [js.Reaction("-> X", rate=2, name="birth")])
        >>> table = pandas.DataFrame({"time": [1, 2], "born": [2, 3]})
        >>> seen = {"born": "binomial(firings(birth), 1)"}
        >>> key = jax.random.key(0)
        >>> found = js.particle_filter(births, table, observe=seen, particles=50_000, key=key)
        >>> round(float(found.loglik), 1), found.mean("X").tolist()
        (-3.0, [2.0, 5.0])
    """
    check_network(model)
    observed = read_observe(model, observe, params if isinstance(params, Mapping) else ())
    table = read_table(observed, data, t0, columns, rows)
    particles, key = positive_count(particles, "particles"), typed_key(key)
    dtype = jnp.result_type(float)

    def compute() -> Filtered:
        given, sets = read_given(observed, params, initial)
        traced, needs = tracing() or is_traced(given, key), _needs_of(observed)
        room = (_CAPACITY_UNDER_JIT if traced else needs.capacity) if capacity is None else capacity
        design = Design(observed, sets or 1, particles, room, max_events, precision)

        def attempt(design: Design) -> tuple[Pass, Array | None]:
            return filter_pass(design, table.stops, given, None, key)

        if traced:
            given = _without_gradient(given)
            return filtered(observed, table, attempt(design)[0], sets is not None, dtype)
        design, found, _ = with_room(design, attempt, spared=0 if capacity is None else 1)
        if capacity is None and not found.failed.any():
            needs.capacity = design.capacity
        if throw:
            raise_for_failure(design, table, found)
            _report_collapse(table, found, particles)
        return filtered(observed, table, found, sets is not None, dtype)

    return in_double(compute)


@jax.custom_jvp
def _without_gradient(given: dict[str, Array]) -> dict[str, Array]:
    return given


@_without_gradient.defjvp
def _refuse_gradient(primals: object, tangents: object) -> NoReturn:
    raise ModelError(
        "a particle filter has no derivative, since resampling is discrete; use "
        "jaxsim.fit_stochastic, or a sampler that needs no gradient"
    )


@dataclass
class _Needs:
    """What earlier filters have needed, so that the next does not overflow and start again."""

    capacity: int = FIRST_CAPACITY


@cached_per_model
def _needs_of(observed: Observed) -> _Needs:
    return _Needs()


def read_given(
    observed: Observed,
    params: Mapping[str, ArrayLike] | None,
    initial: Mapping[str, ArrayLike] | None,
) -> tuple[dict[str, Array], int | None]:
    """`params` and `initial` as one mapping, and the length of their leading axis if any."""
    model = observed.network._definition
    given = read_overrides(params, initial, model.parameters, model.species, model.rules)
    return given, resolve({name: model.start[name] for name in given}, given, 0).size


def filtered(
    observed: Observed, table: Table, found: Pass, batched: bool, dtype: np.dtype
) -> Filtered:
    """The rows of a pass, for every filter if `batched` and otherwise for the first."""
    xp, (series, stop) = array_module(found), np.nonzero(table.where != "")
    failed = (found.failed > 0).reshape(-1, found.failed.shape[-1])
    status = xp.take_along_axis(found.status.reshape(failed.shape), failed.argmax(0)[None], 0)[0]

    def own(x: Array) -> Array:
        return x if batched else x[0]

    def sound(x: Array) -> Array:
        fine = xp.expand_dims(status == 0, tuple(range(1, x.ndim)))
        return own(xp.where(fine, x, np.nan).astype(dtype))

    rows = jax.tree.map(lambda x: xp.moveaxis(x[series, stop], 0, 1), found)
    collapsed = rows.loglik == -np.inf
    first = xp.where(collapsed.any(1) & (status == 0), collapsed.argmax(1), -1)
    return Filtered(
        loglik=sound(rows.loglik.sum(1)),
        row_logliks=sound(rows.loglik),
        ess=sound(rows.ess),
        collapsed_at=own(first.astype(np.int32)),
        status=own(status.astype(np.int32)),
        times=table.stops.time[series, stop],
        _seen=table.stops.seen[series, stop],
        _mean=sound(rows.mean),
        _std=sound(rows.std),
        series=tuple(table.subjects[index] for index in series),
        notes=table.notes,
        _shown=observed.shown,
        _columns=tuple(column.name for column in observed.columns),
    )


def _report_collapse(table: Table, found: Pass, particles: int) -> None:
    advice = Message("Check that row and the parameters, or raise ", Argument("particles"))
    if (found.ess == 0).any((0, 1)).all():
        place = table.place(*np.argwhere(found.ess == 0)[0, :2])
        raise SimulationError(
            f"the filter collapsed at {place}: none of {particles:,} particles could have given "
            "what was observed. ",
            advice,
        )
    thin = found.ess < min(2, particles / 2)
    if thin.any():
        series, stop, member = np.argwhere(thin)[0]
        whose = f" of parameter set {member}" if thin.shape[2] > 1 else ""
        message = Message(
            f"the filter{whose} collapsed to {found.ess[series, stop, member]:.1f} effective "
            f"particles at {table.place(series, stop)}, so its log-likelihood is noisy and likely "
            "to be too low. ",
            advice,
        )
        warnings.warn(message, stacklevel=5)
