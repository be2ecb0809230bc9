"""`exact`, which picks the equations, and what it returns."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, cast

import numpy as np

from jaxsim import api
from jaxsim.backend.devices import one_lapack_thread
from jaxsim.model.arguments import one_of, output_times, positive_count
from jaxsim.model.errors import (
    Message,
    ModelError,
    UnknownNameError,
    describe_unknown,
    require_one_name,
)
from jaxsim.model.network import Network
from jaxsim.model.values import Array, as_numbers, is_traced, read_overrides, resolve, shape_of
from jaxsim.network.request import require_network
from jaxsim.validation.checks import Reference
from jaxsim.validation.references import linear
from jaxsim.validation.references.chain import (
    Chain,
    Nearby,
    NoReferenceError,
    nearby,
    starting_values,
)
from jaxsim.validation.references.derivatives import Slopes, known_value, with_derivatives
from jaxsim.validation.references.master import (
    MAX_STATES,
    LongRunError,
    MasterEquation,
    StateChances,
)
from jaxsim.validation.references.truncated import solve_truncated

_TOLERANCE = 1e-10
_SMALLEST_SD = 1e-7  # below this, a count is certain
_MOST_CHANCES = 20_000_000  # times by counts, in one species' distribution


@dataclass(frozen=True, eq=False, repr=False)
class Exact:
    """A network's true moments and, from the master equation, its distributions.

    Attributes:
        times: The output times.
        error_bound: At each time, the most by which any probability is off; None if only the
            moment equations were solved. For the stationary law it is an estimate.
    """

    times: np.ndarray
    error_bound: np.ndarray | None
    _known: Mapping[str, Reference]
    _jumps: Mapping[str, float]  # the most that a reaction changes each species
    _method: str
    _snapshots: Callable[[], Iterable[StateChances]] | None = None  # of the master equation
    _members: tuple["Exact", ...] = ()  # the answer for each of an array of values
    _slopes: Slopes | None = None
    _traced: tuple[Array, ...] = ()  # the parameters that JAX is differentiating by

    @property
    def names(self) -> tuple[str, ...]:
        """The species, and the rules whose moments are known."""
        first, *others = self._members or (self,)
        return tuple(x for x in first._known if all(x in each.names for each in others))

    @property
    def _references(self) -> Mapping[str, Reference]:
        """What an ensemble is tested against."""
        if self._members:
            raise ModelError("a value differs by replicate; validate one value at a time")
        if self.times[-1] == np.inf:
            raise ModelError("no ensemble reaches np.inf; compare it at the times of its outputs")
        return self._known

    def __getitem__(self, name: str) -> NoReturn:
        raise ModelError(f"an exact answer has no paths; read mean({name!r}), std or distribution")

    def mean(self, name: str) -> np.ndarray:
        """The true mean at each time."""
        return self._gather(
            lambda each: each._reference(name).mean, lambda slopes: slopes.moments(name)[0]
        )

    def std(self, name: str) -> np.ndarray:
        """The true standard deviation at each time."""
        return self._gather(
            lambda each: each._reference(name).sd, lambda slopes: slopes.moments(name)[1]
        )

    def distribution(
        self, name: str | Sequence[str]
    ) -> tuple[np.ndarray | list[np.ndarray], np.ndarray]:
        """A species' likely counts, and their chances as `(times, counts)`.

        For a list of species, it gives a list of their counts, and the joint chances as
        `(times, counts of the first, counts of the second, ...)`.
        """
        joint = isinstance(name, list | tuple) and bool(name)
        names = list(name) if joint else [cast(str, name)]
        counts = list(map(self._counts, names))
        shape = (len(self._members) or 1, len(self.times), *map(len, counts))
        if math.prod(shape) > _MOST_CHANCES:
            raise ModelError(
                f"the distribution would have the shape {shape[not self._members :]}, and over "
                f"{_MOST_CHANCES:,} chances; ask for fewer species or times"
            )
        chances = self._gather(
            lambda x: x._joint(names, counts) if joint else x._marginal(names[0], counts[0]),
            lambda slopes: slopes.distribution(names, counts),
        )
        return counts if joint else counts[0], chances

    def _gather(
        self, value: Callable[["Exact"], np.ndarray], slope: Callable[[Slopes], np.ndarray]
    ) -> np.ndarray:
        """An answer for each set of values, which carries its derivatives if JAX wants them."""
        members = self._members or (self,)
        found = np.stack(list(map(value, members)))
        if self._traced:
            slopes = np.stack([slope(cast(Slopes, each._slopes)) for each in members])
            found = cast(np.ndarray, with_derivatives(found, slopes, self._traced))
        return found if self._members else found[0]

    def _counts(self, name: str) -> np.ndarray:
        """The range of a species' counts, over all sets of values."""
        ends = []
        for member in self._members or (self,):
            reference = member._reference(name)
            if reference.law is None:
                raise ModelError(f"only the moments of {name!r} are known. {member._method}")
            ends += [reference.law_start, reference.law_start + reference.law.shape[1]]
        return np.arange(min(ends), max(ends))

    def _marginal(self, name: str, counts: np.ndarray) -> np.ndarray:
        reference = self._reference(name)
        assert reference.law is not None
        before = reference.law_start - counts[0]
        return np.pad(
            reference.law, [(0, 0), (before, len(counts) - before - reference.law.shape[1])]
        )

    def _joint(self, names: Sequence[str], counts: Sequence[np.ndarray]) -> np.ndarray:
        """A moving set's master equation is solved again, since its states are too many to keep."""
        assert self._snapshots is not None
        joint = np.zeros((len(self.times), *map(len, counts)))
        columns = [self.names.index(each) for each in names]
        for row, (states, chances, error) in zip(joint, self._snapshots(), strict=True):
            places = states[chances > 0][:, columns] - [each[0] for each in counts]
            np.add.at(row, tuple(places.T), chances[chances > 0] / chances.sum() * (1 - error))
        return joint

    def _reference(self, name: str) -> Reference:
        require_one_name(name)
        if name not in self._known:
            raise UnknownNameError(describe_unknown("name", name, self._known))
        return self._known[name]

    def __repr__(self) -> str:
        return f"<Exact at {len(self.times)} times. {self._method}>"


def exact(
    model: Network,
    times: object,
    *,
    params: Mapping[str, object] | None = None,
    initial: Mapping[str, object] | None = None,
    t0: float = 0,
    method: str = "auto",
    max_states: int = MAX_STATES,
) -> Exact:
    """Solve for what `simulate` samples, in double precision on the host.

    `jax.grad` can differentiate the means, SDs and probabilities by `params`, outside `jit`.

    Args:
        model: A network without delays, events or laws that read the time.
        times: The output times. `np.inf`, alone or last, gives the stationary law that the
            network reaches from its start.
        params: As for `simulate`, and so is `initial`. Arrays give each answer a leading axis.
        t0: The start time.
        method: "master" solves the master equation, and "moments" the moment equations of a
            linear network at finite times. "auto" solves whichever it can, or both.
        max_states: The most states held at once. The work allowed is in proportion.

    Examples:
        >>> births = js.Network({"X": 0}, [js.Reaction("-> X", rate=4)])
        >>> js.validation.exact(births, [1, 4]).std("X").round(6).tolist()
        [2.0, 4.0]
        >>> gene = js.load("bursting_gene")
        >>> js.validation.exact(gene, np.inf, params={"size": [1, 2]}).mean("P").round(6).tolist()
        [[4.0], [8.0]]
    """
    one_of(method, "method", ("auto", "master", "moments"))
    max_states = positive_count(max_states, "max_states")
    times, t0 = _read_times(times, t0)
    model = api.stochastic(model)
    require_network(model)
    definition = model._definition
    given = read_overrides(
        params, initial, definition.parameters, definition.species, definition.rules
    )
    traced = {name: value for name, value in given.items() if is_traced(value)}
    given |= {name: known_value(value) for name, value in traced.items()}
    for name in traced:
        if shape_of(definition.start[name]):
            raise ModelError(f"{name!r} is an array; exact has derivatives by single numbers")
    values = resolve(definition.start, given, t0)

    def solve(own: Mapping[str, Array]) -> Exact:
        parts = [{k: own[k] for k in own if k in names} for names in (model.params, model.species)]
        chain = Chain(model, starting_values(model, parts[0], parts[1], t0))
        near = nearby(definition, own, {name: float(own[name]) for name in traced}, t0)
        chain.require_continuous(near.batched)
        return _solve(chain, near, times, t0, method, max_states)

    if values.size is None:
        found = solve(given)
    else:
        members = [
            solve({k: v[index] if k in values.batched else v for k, v in given.items()})
            for index in range(values.size)
        ]
        bounds = [each.error_bound for each in members if each.error_bound is not None]
        bound = np.stack(bounds) if len(bounds) == len(members) else None
        summary = f"{len(members)} sets of values. The first: {members[0]._method}"
        found = Exact(times, bound, {}, {}, summary, _members=tuple(members))
    return replace(found, _traced=tuple(traced.values()))


def _read_times(times: object, t0: float) -> tuple[np.ndarray, float]:
    """As for a run, except that the last may be infinite."""
    if is_traced(times, t0):
        raise ModelError("exact needs times that are known, and does not run under jit or vmap")
    given = np.asarray(as_numbers(times, "times"))
    given = given.reshape(1) if given.shape == () and given == np.inf else given
    if given.ndim != 1 or np.inf not in given:
        return output_times(given, t0)
    finite = given[: np.argmax(given == np.inf)]
    if (given[len(finite) :] != np.inf).any():
        raise ModelError("times must be sorted in increasing order, with np.inf last")
    return given, output_times(finite if len(finite) else [t0], t0)[1]


def _solve(
    chain: Chain, near: Nearby, times: np.ndarray, t0: float, method: str, max_states: int
) -> Exact:
    """For one set of values."""

    def truncated(closed: Exact | None) -> Exact:
        with one_lapack_thread():
            space, law = solve_truncated(chain, near, times - t0, _TOLERANCE, max_states)
        kept = ~space.passing
        states, chances = space.states[kept], law.chances[:, :, kept]
        rows = [StateChances(states, p[0], e) for p, e in zip(chances, law.error, strict=True)]
        found = _from_chances(chain, times, lambda: rows, closed)
        return replace(found, _slopes=Slopes(chain, near, times, states, chances))

    if len(near.steps) or times[-1] == np.inf:
        if method == "moments":
            raise NoReferenceError(
                "the moment equations are solved at finite times, and without derivatives"
            )
        return truncated(None)
    closed = None
    if method != "master":
        try:
            closed = _from_moments(linear.Linear(chain), times, t0)
        except NoReferenceError:
            if method != "auto":
                raise
    if closed is not None and method == "moments":
        return closed

    def snapshots() -> Iterable[StateChances]:
        return MasterEquation(chain, _TOLERANCE, max_states).solve(times - t0)

    try:
        if chain.bursts:
            return truncated(closed)
        try:
            return _from_chances(chain, times, snapshots, closed)
        except LongRunError as error:
            with contextlib.suppress(NoReferenceError):
                return truncated(closed)
            raise error
    except NoReferenceError as error:
        if closed is None:
            raise
        return replace(
            closed, _method=Message(f"{closed._method} No distributions, since ", error, ".")
        )


def _from_moments(network: linear.Linear, times: np.ndarray, t0: float) -> Exact:
    chain, solutions = network.chain, network.solve(times - t0)
    formulas = {
        name: formula
        for name, formula in chain.quantities.items()
        if linear.is_affine(formula, network.changing)
    }
    mean, variance = np.zeros((2, len(solutions), len(formulas), len(times)))
    for index, time in enumerate(times):
        constants, slopes = network.coefficients(list(formulas.values()), time)
        for which, (means, covariances) in enumerate(solutions):
            mean[which, :, index] = constants + slopes @ means[index]
            variance[which, :, index] = ((slopes @ covariances[index]) * slopes).sum(1)
    references = {}
    for row, name in enumerate(formulas):
        means, sds = mean[:, row], np.sqrt(np.maximum(variance[:, row], 0))
        certain = (sds[0] < _SMALLEST_SD) & (name in chain.species)
        errors = [10 * np.ptp(each, axis=0) + 1e-12 * np.abs(each[0]) for each in (means, sds)]
        found = np.where(certain, np.abs(means[0].round()), means[0]), np.where(certain, 0, sds[0])
        references[name] = Reference(name, times, *found, mean_error=errors[0], sd_error=errors[1])
    method = "Moments from the closed equations of a linear network."
    return Exact(times, None, references, chain.jumps, method)


def _from_chances(
    chain: Chain,
    times: np.ndarray,
    snapshots: Callable[[], Iterable[StateChances]],
    closed: Exact | None,
) -> Exact:
    formulas, errors, most = chain.quantities, np.zeros(len(times)), 0
    mean, sd, span = np.zeros((3, len(formulas), len(times)))
    marginals: dict[str, list[tuple[int, np.ndarray]]] = {name: [] for name in chain.species}
    for index, (states, chances, error) in enumerate(snapshots()):
        # Doubled, since scaling the chances below can add as much again.
        errors[index], most = 2 * error, max(most, len(states))
        states, shares = states[chances > 0], chances[chances > 0] / chances.sum()
        values = chain.read(list(formulas.values()), states, times[index])
        with np.errstate(invalid="ignore"):
            # About one state, so that a certain value has no rounding at all.
            offsets = values - (usual := values[shares.argmax()])
            mean[:, index] = usual + shares @ offsets
            sd[:, index] = np.sqrt(shares @ (offsets - shares @ offsets) ** 2)
            span[:, index] = np.ptp(values, axis=0)
        for name, counts in zip(chain.species, states.T, strict=False):
            if np.ptp(counts) * len(times) > _MOST_CHANCES:
                marginals.pop(name, None)
            elif name in marginals:
                weights = np.bincount(counts - counts.min(), shares * (1 - error))
                marginals[name].append((int(counts.min()), weights))
    references = {}
    for row, name in enumerate(formulas):
        # What was lost is taken to lie about as far out as what was kept.
        reach = 2 * span[row] + 1
        found = Reference(name, times, mean[row], sd[row], errors * reach, errors**0.5 * reach)
        found = closed._known.get(name, found) if closed else found
        references[name] = _with_law(found, marginals.get(name))
    method = (
        f"Master equation on up to {most:,} states; no probability is off by more than "
        f"{errors.max():.1e}."
    )
    return Exact(
        times,
        errors,
        references,
        chain.jumps,
        method + (f" {closed._method}" if closed else ""),
        snapshots,
    )


def _with_law(reference: Reference, rows: list[tuple[int, np.ndarray]] | None) -> Reference:
    if rows is None:
        return reference
    start = min(first for first, _ in rows)
    width = max(first + len(chances) for first, chances in rows) - start
    if width * len(rows) > _MOST_CHANCES:
        return reference
    law = np.zeros((len(rows), width))
    for index, (first, chances) in enumerate(rows):
        law[index, first - start :][: len(chances)] = chances
    return replace(reference, law=law, law_start=start)
