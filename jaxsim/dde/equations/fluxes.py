"""The rates of a large network, computed for many reactions at once.

Compiling each law and each species' sum apart takes half a minute for a hundred species. So laws
that differ only in their names and numbers are evaluated together, on arrays, and the rates are the
product of the sparse stoichiometric matrix with the fluxes.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.dde.equations.sparsity import take
from jaxsim.model.algebra import with_constants_first
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.network.grouping import SameForm, group_by_form

# A flux, as a formula or a value, and what each state gains from one unit of it.
Term = tuple[Expression | jax.Array, Mapping[str, float]]
# Several fluxes, and the gains of each.
Terms = tuple[jax.Array, list[Mapping[str, float]]]


def can_be_grouped(flux: Expression) -> bool:
    """Whether it reads only single numbers, all at one time."""
    return flux.operators.isdisjoint({"delay", "function", "entry"})


def fluxes_of(
    terms: Sequence[Term],
    names: Sequence[str],
    state: jax.Array,
    time: jax.Array,
    alone: Callable[[Expression], jax.Array],
) -> Iterator[Terms]:
    """The terms in groups, from a state with these `names`. `alone` evaluates one formula."""
    states = {name: index for index, name in enumerate(names)}
    formulas, singles = {}, []
    for number, (flux, _) in enumerate(terms):
        if not isinstance(flux, Expression):
            singles.append((number, flux))
        elif not (can_be_grouped(flux) and flux.names):
            singles.append((number, alone(flux)))
        else:
            formulas[number] = with_constants_first(flux, states)
    for group in _groups(formulas, states):
        if len(group.members) == 1:
            singles.append((group.members[0], alone(formulas[group.members[0]])))
        else:
            fluxes = _evaluated(group, states, state, 0, time, alone)
            yield fluxes, [terms[number][1] for number in group.members]
    for number, value in singles:
        yield jnp.reshape(value, 1), [terms[number][1]]


def earlier_fluxes(
    terms: Sequence[tuple[Expression, Mapping[str, float]]],
    lags: Sequence[int],
    names: Sequence[str],
    past: jax.Array,
    times: jax.Array,
    alone: Callable[[Expression], jax.Array],
) -> Iterator[tuple[Terms, np.ndarray]]:
    """The same for terms that each read one of the rows of the `past`, with each group's rows."""
    states = {name: index for index, name in enumerate(names)}
    formulas = {i: with_constants_first(flux, states) for i, (flux, _) in enumerate(terms)}
    for group in _groups(formulas, states):
        rows = np.take(lags, group.members)
        starts, time = rows * past.shape[1], take(times, rows)
        fluxes = _evaluated(group, states, past.ravel(), starts, time, alone)
        yield (fluxes, [terms[number][1] for number in group.members]), rows


def _groups(formulas: Mapping[int, Expression], states: Mapping[str, int]) -> list[SameForm]:
    return group_by_form(formulas, lambda leaf: "state" if leaf.value in states else "constant")


def _evaluated(
    group: SameForm,
    states: Mapping[str, int],
    flat: jax.Array,
    starts: np.ndarray | int,
    time: jax.Array,
    alone: Callable[[Expression], jax.Array],
) -> jax.Array:
    """Each member's value, from a state that begins at its own one of the `starts`."""

    def column(leaves: list[Expression]) -> jax.Array:
        if leaves[0].value in states:
            return take(flat, starts + np.array([states[leaf.value] for leaf in leaves]))
        return jnp.stack([alone(leaf) for leaf in leaves])

    values = {name: column(each) for name, each in group.leaves.items()}
    found = evaluate(group.form, values, time, jnp, flat.dtype, forgiving=False)
    return jnp.broadcast_to(found, len(group.members))


def rates_of(groups: Sequence[Terms], names: Sequence[str]) -> jax.Array:
    """The rate of each of the states, which have these `names`."""
    states = {name: index for index, name in enumerate(names)}
    rows: list[list[tuple[int, float]]] = [[] for _ in names]
    for place, gains in enumerate(each for _, own in groups for each in own):
        for name, gain in gains.items():
            rows[states[name]].append((place, gain))
    fluxes = [each for each, _ in groups]
    return _sparse_product(rows, jnp.concatenate([*fluxes, jnp.zeros(1, fluxes[0].dtype)]))


def _sparse_product(rows: Sequence[Sequence[tuple[int, float]]], vector: jax.Array) -> jax.Array:
    """Rows of like length are padded, with the vector's last entry of zero, and summed together."""
    by_width = collections.defaultdict(list)
    for index, row in enumerate(rows):
        by_width[1 << max(len(row) - 1, 1).bit_length()].append(index)
    sums = []
    for width, indexes in by_width.items():
        padded = [[*rows[i], *[(len(vector) - 1, 0)] * (width - len(rows[i]))] for i in indexes]
        columns, gains = np.moveaxis(np.array(padded), -1, 0)
        sums.append((take(vector, columns.astype(int)) * gains.astype(vector.dtype)).sum(1))
    joined = jnp.concatenate(sums)
    return take(joined, np.argsort(np.concatenate(list(by_width.values()))))
