"""The argument `observe`: how each column of a table is distributed, given a network's state."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, xlog1py, xlogy

from jaxsim.model.caching import cached_per_model
from jaxsim.model.definition import Channel
from jaxsim.model.errors import Argument, ModelError, require_known
from jaxsim.model.expression import Expression, substitute
from jaxsim.model.network import Network, find_reaction, replace
from jaxsim.model.parsing import IDENTIFIER, parse
from jaxsim.model.values import shape_of

_CALL = re.compile(r"\s*(\w+)\s*\((.*)\)\s*", re.DOTALL)
_TALLY = re.compile(r"\b(firings|completions)\s*\(([^(),]*)(?:,([^()]*))?\)")


class Density(NamedTuple):
    """An observation's distribution given each particle, and its log density at the value seen."""

    log: jax.Array
    valid: jax.Array  # whether the arguments are in range
    mean: jax.Array
    variance: jax.Array


def _normal(seen: jax.Array, mean: jax.Array, sd: jax.Array) -> Density:
    log = -(((seen - mean) / sd) ** 2) / 2 - jnp.log(sd * math.sqrt(2 * math.pi))
    # With no spread, any other value is impossible, and the mean itself has no finite density.
    valid = ((sd > 0) | (sd == 0) & (seen != mean)) & ~jnp.isnan(mean)
    return Density(jnp.where(sd > 0, log, -jnp.inf), valid, mean, sd**2)


def _lognormal(seen: jax.Array, mu: jax.Array, sigma: jax.Array) -> Density:
    of_log, mean = _normal(jnp.log(seen), mu, sigma), jnp.exp(mu + sigma**2 / 2)
    return Density(of_log.log - jnp.log(seen), of_log.valid, mean, mean**2 * jnp.expm1(sigma**2))


def _poisson(seen: jax.Array, mean: jax.Array) -> Density:
    return Density(xlogy(seen, mean) - mean - gammaln(seen + 1), mean >= 0, mean, mean)


def _binomial(seen: jax.Array, n: jax.Array, p: jax.Array) -> Density:
    ways = gammaln(n + 1) - gammaln(seen + 1) - gammaln(n - seen + 1)
    log = jnp.where(seen <= n, ways + xlogy(seen, p) + xlog1py(n - seen, -p), -jnp.inf)
    valid = (n >= 0) & (n == jnp.floor(n)) & (p >= 0) & (p <= 1)
    return Density(log, valid, n * p, n * p * (1 - p))


def _negative_binomial(seen: jax.Array, mean: jax.Array, size: jax.Array) -> Density:
    ways = gammaln(seen + size) - gammaln(size) - gammaln(seen + 1)
    log = ways - size * jnp.log1p(mean / size) + xlogy(seen, mean / (mean + size))
    return Density(log, (mean >= 0) & (size > 0), mean, mean + mean**2 / size)


class Family(NamedTuple):
    """A kind of distribution that an observation may have."""

    arguments: tuple[str, ...]
    requires: str
    density: Callable[..., Density]
    of_counts: bool


FAMILIES = {
    "normal": Family(("mean", "sd"), "sd > 0", _normal, False),
    "lognormal": Family(("mu", "sigma"), "sigma > 0", _lognormal, False),
    "poisson": Family(("mean",), "mean >= 0", _poisson, True),
    "binomial": Family(("n", "p"), "a whole n >= 0, and 0 <= p <= 1", _binomial, True),
    "negative_binomial": Family(("mean", "size"), "mean >= 0, size > 0", _negative_binomial, True),
}


class Column(NamedTuple):
    """One entry of `observe`."""

    name: str
    family: str
    arguments: tuple[Expression, ...]


class Tally(NamedTuple):
    """A `firings(...)` or `completions(...)` in a column's formula.

    Its `counter` is an added species that only ever grows. The tally is the growth since a mark,
    which is set at the column's last value or, with a `window`, that long before its next.
    """

    counter: str
    column: int
    reaction: int
    completes: bool
    window: float | None


@dataclass(frozen=True, eq=False)
class Observed:
    """A network with its observations. The `network` has the counters, and `shown` does not."""

    network: Network
    columns: tuple[Column, ...]
    tallies: tuple[Tally, ...]
    shown: tuple[str, ...]  # the species, variables and rules


def read_observe(model: Network, observe: Mapping[str, str], given: Collection[str]) -> Observed:
    """Parse `observe`. Its formulas may read new parameters, if they are among the `given`."""
    texts = isinstance(observe, Mapping) and [*observe, *observe.values()]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ModelError(
            Argument("observe"), " must map columns to distributions, as in {'B': 'poisson(R)'}"
        )
    read = set(IDENTIFIER.findall(" ".join(observe.values())))
    new = read.intersection(given).difference(model._definition.start)
    return _observed(model, tuple(observe.items()), tuple(sorted(new)))


@cached_per_model
def _observed(
    model: Network, observe: tuple[tuple[str, str], ...], new: tuple[str, ...]
) -> Observed:
    definition, columns, tallies = model._definition, list[Column](), list[Tally]()

    def counted(call: re.Match[str]) -> str:
        tallies.append(_tally(model, call, f"tally__{len(tallies)}", len(columns)))
        return tallies[-1].counter

    for name, text in observe:
        where = Argument("observe", key=name)
        family, parts = _split(_TALLY.sub(counted, text), text, where)
        known = [*definition.start, *new, *(each.counter for each in tallies)]
        formulas = [substitute(parse(x, known, where), definition.rules) for x in parts]
        for formula in formulas:
            require_known(sorted(formula.names), known, "name", where)
            arrays = any(shape_of(definition.start.get(x, 0)) for x in formula.names)
            if arrays or "delay" in formula.operators:
                raise ModelError(where, " cannot read an array, nor use delay()")
        columns.append(Column(name, family, tuple(formulas)))

    species = {**model.species, **{each.counter: 0 for each in tallies}}
    network = replace(model, species=species, params={**model.params, **dict.fromkeys(new, 1.0)})
    # A counter cannot be written in as a product, which a burst would repeat and a delay hold up.
    channels = list(network._definition.channels)
    for each in tallies:
        channels[each.reaction] = _counting(channels[each.reaction], each)
    counting = dataclasses.replace(network._definition, channels=tuple(channels))
    object.__setattr__(network, "_definition", counting)
    shown = (*definition.species, *definition.variables, *definition.rules)
    return Observed(network, tuple(columns), tuple(tallies), shown)


def _split(text: str, original: str, where: str) -> tuple[str, list[str]]:
    """The distribution's name, and the text of each argument."""
    call, parts, depth = _CALL.fullmatch(text), [""], 0
    for character in call[2] if call else "":
        depth += (character == "(") - (character == ")")
        if depth < 0:
            break
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    family = FAMILIES.get(call[1]) if call else None
    if not call or not family or depth or len(parts) != len(family.arguments):
        forms = ", ".join(f"{name}({', '.join(x.arguments)})" for name, x in FAMILIES.items())
        raise ModelError(where, f" is {original!r}, and must be one of {forms}")
    return call[1], parts


def _tally(model: Network, call: re.Match[str], counter: str, column: int) -> Tally:
    reaction = find_reaction(model.reactions, model._definition, call[2].strip().strip("'\""))
    completes = call[1] == "completions"
    if completes and model.reactions[reaction].delay is None:
        raise ModelError(f"{call[0]}: the reaction has no delay; write firings({call[2]})")
    try:
        window = None if call[3] is None else float(call[3])
    except ValueError:
        window = math.nan
    if window is not None and not 0 < window < math.inf:
        raise ModelError(f"{call[0]}: the length of time must be a number above zero")
    return Tally(counter, column, reaction, completes, window)


def _counting(channel: Channel, tally: Tally) -> Channel:
    if tally.completes:
        return dataclasses.replace(channel, completion={**channel.completion, tally.counter: 1})
    return dataclasses.replace(channel, change={**channel.change, tally.counter: 1})
