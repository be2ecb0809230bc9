"""The derivative of a mean from the scores of its paths, and what that cannot see.

With f the quantity on a path and S the path's score (`ssa/scores.py`),

    d E[f] / dc = E[df/dc + (f - b) S].

Any baseline b that is independent of the path will do, and the other replicates' mean removes most
of the variance. One run gives the derivative by every constant of the propensities, with no bias.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend import jaxprs
from jaxsim.inference.quantity import Quantity, with_definition
from jaxsim.model import expression as ex
from jaxsim.model.definition import Definition
from jaxsim.model.draws import is_random
from jaxsim.model.evaluation import JUMPS
from jaxsim.model.values import Array, array_module, compute, is_traced, shape_of
from jaxsim.network.propensities import call_propensity, law_inputs
from jaxsim.ssa.scores import score_names, with_scores

_JUMPING = frozenset(["lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign", "rem"])
_MOST_IN_SINGLE = 2**22  # events, past which a score would lose the smallest of its terms


class Scored(NamedTuple):
    """What a run with scores gives.

    Attributes:
        mean: That of the quantity.
        linear: A function of parameters by name, whose derivative at their values is the mean's.
        blind: The names that a score of NaN depends on, as far as is known.
    """

    mean: Array
    linear: Callable[[Mapping[str, Array]], Array]
    blind: frozenset[str]


def unseen(quantity: Quantity) -> dict[str, str]:
    """The names that act on a path other than smoothly through propensities, and how they do."""
    definition, at_start = quantity.definition, quantity.formulas_at_start()
    found = dict.fromkeys(definition.species, "an initial count")
    found |= dict.fromkeys(definition.variables, "a value that an event sets")
    smooth = [quantity.of, *at_start.values(), *(each.law for each in definition.channels)]
    jumping = JUMPS | {"and", "or", "xor", "not"}
    for role, formulas in {
        "a comparison": [x for each in smooth for x in ex.walk(each) if x.operator in jumping],
        "a random draw": [*filter(is_random, at_start.values())],
        "a dose": quantity.in_doses(),
        "an event": [formula for event in definition.triggers for formula in event.formulas],
        "a delay or a burst": [x for each in definition.channels for x in each.at_initiation],
    }.items():
        found = {name: role for formula in formulas for name in formula.names} | found
    for channel in definition.channels:
        if "function" in channel.law.operators and law_inputs(channel, definition)[0]:
            switches = _switched_by(channel.law.value, definition)
            found = dict.fromkeys(switches, "a switch in time") | found
    return found | dict.fromkeys(definition.species, "an initial count")


def _switched_by(function: Callable[..., Array], definition: Definition) -> set[str]:
    """The parameters of a propensity function that may move a jump of it in time."""

    def zeros(names: tuple[str, ...]) -> dict[str, np.ndarray]:
        return {x: np.zeros(shape_of(definition.start[x]), np.float32) for x in sorted(names)}

    counts, params = zeros(definition.species), zeros(definition.parameters)
    jaxpr = jax.make_jaxpr(lambda t, p, x: call_propensity(function, t, x, p))(0.0, params, counts)
    inputs = zip(["", *params], jaxpr.jaxpr.invars, strict=False)
    sources, found = {variable: {name} for name, variable in inputs}, set[str]()
    for equation in jaxpr.eqns:
        read = set[str]().union(*(sources.get(x, ()) for x in jaxprs.variables(equation.invars)))
        sources |= dict.fromkeys(equation.outvars, read)
        if "" in read and any(x.primitive.name in _JUMPING for x in jaxprs.nested([equation])):
            found |= read
    return found - {""}


def scored(quantity: Quantity, moved: frozenset[str]) -> Scored:
    """Run with the scores by every constant that reads a name in `moved`."""
    definition, constants = with_scores(quantity.definition, moved)
    options = dataclasses.replace(quantity.options, algorithm="unrolled", scores=True)
    model = with_definition(quantity.model, definition)
    run = dataclasses.replace(quantity, model=model, options=options).run()
    paths, count, blind = quantity.along(run), len(run.replicates), set[str]()
    xp = array_module(paths, run.events)
    too_long = (xp.asarray(run.events) > _MOST_IN_SINGLE).any() & (run.precision == "single")
    if not is_traced(too_long) and too_long:
        options = dataclasses.replace(quantity.options, precision="double")
        return scored(dataclasses.replace(quantity, options=options), moved)
    mean = paths.mean(0)
    weights = (paths - mean[None]) / (count - 1) if count > 1 else paths
    weights = weights * xp.where(too_long, np.nan, 1)
    start, values = quantity.formulas_at_start(), quantity.request().values
    slopes = {}
    for key, formula in constants.items():
        names = score_names(key, shape_of(definition.start.get(key, 0)))
        terms = weights[..., None] * xp.stack([run[name] for name in names], -1)
        slopes[key] = terms if formula.names & values.batched else terms.sum(0, keepdims=True)
        if not is_traced(terms) and not np.isfinite(terms).all():
            blind |= formula.names
            slopes[key] = np.zeros_like(slopes[key])

    def linear(given: Mapping[str, Array]) -> Array:
        known, reached = {**values.by_name, **given}, quantity.moved_by(given)
        for name in (name for name in start if name in reached):
            known[name] = compute(start[name], known, run.t0)
        total = quantity.along(run, known).mean(0)
        for rows in {1, count}:  # One product for many constants, since outside `jit` each is slow.
            keys = [x for x in constants if constants[x].names & reached and len(slopes[x]) == rows]
            if keys:
                found = [compute(constants[key], known, run.t0).reshape(rows, -1) for key in keys]
                together = xp.concatenate([slopes[key] for key in keys], -1)
                total = total + (jnp.concatenate(found, -1)[:, None] * together).sum((0, 2))
        return jnp.asarray(total, float)

    return Scored(mean, linear, frozenset(blind))
