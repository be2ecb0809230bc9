"""From a reaction's law to its stochastic propensity.

Under mass action, a reaction with the constant k and reactants n_1 X_1 + n_2 X_2 + ... fires at

    a(x) = k C(x_1, n_1) C(x_2, n_2) ...

where C is the binomial coefficient. Any other law is taken as written, be it a formula or a JAX
function.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from jaxsim.backend import jaxprs
from jaxsim.backend.intervals import enclose
from jaxsim.ensemble.traced import without_gradient
from jaxsim.model import expression as ex
from jaxsim.model.algebra import factors
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.errors import ModelError
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression, apply, name, rewrite, substitute
from jaxsim.model.values import Array, Named, is_traced, shape_of

IsFixed = Callable[[Expression], bool]

LARGEST_ORDER = 64
_LARGEST_COEFFICIENT = 2**24

_EXTREME = 1e30
_STEEP = frozenset(["power", "exp"])


def law_factors(
    channel: Channel, discrete_mass_action: bool, is_fixed: IsFixed
) -> tuple[list[Expression], list[Expression], list[Expression]]:
    """The factors above the line, those below it, and the terms of falling factorials."""
    above, below = factors(channel.law)
    falling = []
    for species, order in channel.reactants.items():
        if channel.mass_action:
            if order % 1 or not 0 < order <= LARGEST_ORDER:
                raise ModelError(
                    f"reaction {channel.label!r}: with rate=, a reactant's coefficient must be a "
                    f"whole number up to {LARGEST_ORDER}"
                )
            below.append(ex.number(math.factorial(int(order))))
        elif discrete_mass_action and 1 < order == above.count(ex.name(species)):
            above = [factor for factor in above if factor != ex.name(species)]
        else:
            if discrete_mass_action and order > 1:
                above = [_falling_power(each, species, int(order), is_fixed) for each in above]
            continue
        falling += [ex.name(species) - ex.number(taken) for taken in range(int(order))]
    return above, below, falling


def _falling_power(factor: Expression, species: str, order: int, is_fixed: IsFixed) -> Expression:
    """`S^n` as a falling factorial, if the parameter `n` turns out to be the order."""
    if factor.operator != "power" or not is_fixed(factor.operands[1]):
        return factor
    (base, exponent), count = factor.operands, ex.name(species)
    if [part for part in factors(base)[0] if not is_fixed(part)] != [count]:
        return factor
    terms = [ex.substitute(base, {species: count - ex.number(i)}) for i in range(order)]
    matches = apply("eq", exponent, ex.number(order))
    return apply("piecewise", ex.multiply(*terms), matches, factor)


def whole_gains(gains: Mapping[str, float], source: str) -> dict[str, int]:
    """A reaction's stoichiometry as integers. `source` names it if one is not whole."""
    for species, gain in gains.items():
        if not abs(gain) <= _LARGEST_COEFFICIENT or abs(gain - round(gain)) > 1e-9 * abs(gain):
            raise ModelError(
                f"{source} changes {species!r} by {gain:g}; a stochastic run needs "
                f"a whole stoichiometry of at most {_LARGEST_COEFFICIENT:,}"
            )
    return {species: round(gain) for species, gain in gains.items()}


def call_propensity(
    function: Callable[..., ArrayLike],
    time: ArrayLike,
    counts: Mapping[str, ArrayLike],
    params: Mapping[str, ArrayLike],
) -> jax.Array:
    """Call a user's propensity function, with mappings that suggest a name for a wrong one."""

    def named(t: Array, x: Mapping[str, Array], p: Mapping[str, Array]) -> jax.Array:
        return jnp.asarray(function(t, Named("species", x), Named("parameter", p)))

    arguments = (time, dict(counts), dict(params))
    jaxpr, consts, _ = jaxprs.trace(named, *arguments)
    return jax.core.eval_jaxpr(jaxpr, consts, *jax.tree.leaves(arguments))[0]


def law_inputs(channel: Channel, definition: Definition) -> tuple[bool, frozenset[str]]:
    """Whether a law reads the time, and the names that it reads.

    A law that needs it is traced, and refused unless it gives one number that can be bounded.
    """
    if channel.law.operators.isdisjoint({"function", "time"}):
        return False, channel.law.names
    where = f"the propensity of reaction {channel.label!r}"
    species, parameters = definition.species, definition.parameters
    if "function" not in channel.law.operators:
        species, parameters = tuple(channel.law.names), ()

    def law(time: jax.Array, counts: dict[str, Array], params: dict[str, Array]) -> jax.Array:
        def special(node: Expression) -> jax.Array:
            return call_propensity(node.value, time, counts, params)

        return jnp.asarray(evaluate(channel.law, counts | params, time, jnp, time.dtype, special))

    def bounds(time: jax.Array, *given: dict[str, Array]) -> tuple[jax.Array, jax.Array]:
        return enclose(lambda t: law(t, *given), time, time)

    def trace(function: Callable[..., object], dtype: type[np.floating]) -> ClosedJaxpr:
        counts, params = (
            {name: np.zeros(shape_of(definition.start.get(name, 0)), dtype) for name in names}
            for names in (species, parameters)
        )
        return jax.make_jaxpr(function)(dtype(0), counts, params)

    try:
        traced = trace(law, np.float32)
    except (ModelError, TypeError, ValueError, jax.errors.JAXIndexError) as error:
        traceable = isinstance(error, jax.errors.JAXTypeError)
        hint = " Use jax.numpy, and jnp.where in place of if." if traceable else ""
        raise ModelError(f"{where} failed: {str(error).splitlines()[0]}{hint}") from error
    if traced.out_avals[0].shape != ():
        raise ModelError(f"{where} returns the shape {traced.out_avals[0].shape}, not one number")
    without_gradient([*filter(is_traced, traced.consts)])  # What a function closes over.
    timed, *used = dce_jaxpr(jaxprs.opened(traced), [True])[1]
    names = channel.law.names.union(itertools.compress(sorted(species), used))
    if timed:
        try:
            with jax.enable_x64(True):
                trace(bounds, np.float64)
        except ModelError as error:
            raise ModelError(f"{where} cannot be simulated exactly: {error}") from None
    return timed, names


def guard_powers(law: Expression, sums: Collection[str] = ()) -> Expression:
    """The law, made to give NaN where a power leaves the range of single precision and that
    matters.

    A term that overflows or underflows is harmless in `1 / (1 + x^n)`, but not beside another
    number of extreme size. `sums` name a table's branches, which hold the fixed factors of their
    reactions.
    """
    if law.operators.isdisjoint(_STEEP):
        return law
    checked = {each: Expression("guarded multiply", (name(each),)) for each in sums}
    return substitute(_guarded(law), checked)


def _guarded(law: Expression) -> Expression:
    def rule(node: Expression) -> Expression | None:
        if node.operators.isdisjoint(_STEEP):
            return node
        if node.operator in ("divide", "multiply"):
            return Expression(f"guarded {node.operator}", tuple(map(_guarded, node.operands)))
        return None

    return rewrite(law, rule)


def _divide(above: jax.Array, below: jax.Array) -> jax.Array:
    if above.dtype != jnp.float32:
        return above / below
    lost = (jnp.abs(below) < 1 / _EXTREME) | (jnp.abs(above) > _EXTREME) & jnp.isinf(below)
    return jnp.where(lost & (below != 0), jnp.nan, above / below)


def _multiply(first: jax.Array, *others: jax.Array) -> jax.Array:
    """A product's fixed factors are gathered in the first."""
    if first.dtype == jnp.float32:
        first = jnp.where(jnp.abs(first) > _EXTREME, jnp.nan, first)
    for factor in others:
        first = first * factor
    return first


def _add(*terms: jax.Array) -> jax.Array:
    """A sum in which what is only the rounding of its terms is zero.

    Otherwise `1 - X / (K * V)` would be slightly negative at X = K V, which fails the replicate, or
    slightly positive, which lets X pass K V.
    """
    total, size = functools.reduce(jnp.add, terms), functools.reduce(jnp.add, map(jnp.abs, terms))
    return jnp.where(jnp.abs(total) < 2 * jnp.finfo(total.dtype).eps * size, 0, total)


GUARDS: dict[str, Callable[..., jax.Array]] = {
    "guarded add": _add,
    "guarded divide": _divide,
    "guarded multiply": _multiply,
}
