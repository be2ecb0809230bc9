"""The states that a list of doses sets: covariates that change, and the rates of infusions."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsim.dde.equations.systems import (
    Arguments,
    Arrays,
    NamedState,
    Numbers,
    PastReader,
    Rates,
    System,
)
from jaxsim.dosing.table import Infusion
from jaxsim.model import expression as ex
from jaxsim.model.dde import Layout
from jaxsim.model.errors import ModelError
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression
from jaxsim.model.values import Named


def dependents(
    system: System, varying: Collection[str], overridden: Collection[str]
) -> dict[str, Expression]:
    """The parameters that are formulas of these covariates, each written out down to those."""
    found: dict[str, Expression] = {}
    for name, formula in system.declared.items():
        follows = name in system.constants and name not in overridden and name not in varying
        if follows and isinstance(formula, Expression) and formula.names & {*varying, *found}:
            if formula.operators & {"time", "delay"}:
                raise ModelError(
                    f"{name!r} reads both the time and a covariate that changes; make it a rule"
                )
            found[name] = ex.substitute(formula, found)
    return found


def with_listed_states(
    system: System,
    infused: tuple[Infusion, ...],
    varying: tuple[str, ...],
    overridden: Collection[str],
) -> System:
    """The system with a state for each `infused` rate and each `varying` covariate."""
    if not (infused or varying):
        return system
    formulas = dependents(system, varying, overridden)
    key = infused, varying, tuple(formulas)
    if key not in system.variants:
        system.variants[key] = _extended(system, infused, varying, formulas)
    return system.variants[key]


@dataclasses.dataclass(frozen=True)
class _PastWithCovariates:
    """The past, in which each parameter that changes has the value that it had then."""

    past: PastReader
    changing: Callable[[Arrays], Arrays]

    def __call__(self, lag: ArrayLike) -> NamedState:
        then = copy.copy(self.past(lag))
        then.update(self.changing(then))
        return then

    def derivative(self, lag: ArrayLike) -> NamedState:
        return self.past.derivative(lag)


def _extended(
    system: System,
    infused: tuple[Infusion, ...],
    varying: tuple[str, ...],
    formulas: Mapping[str, Expression],
) -> System:
    rates, inner = [each.state for each in infused], system.states
    covariates = [name for name in varying if name not in inner.names]
    states = Layout((*inner.shapes, *((name, ()) for name in (*covariates, *rates))))

    def changing(state: Arrays, params: Arrays) -> Arrays:
        own = {name: state[name] for name in varying}
        values, dtype = {**params, **own}, jnp.result_type(float)
        return own | {k: evaluate(x, values, None, jnp, dtype) for k, x in formulas.items()}

    def inside(given: Arguments) -> Arguments:
        time, state, past, params = given
        now = Named("parameter", {**params, **changing(state, params)})
        earlier = _PastWithCovariates(past, lambda then: changing(then, params))
        return Arguments(time, NamedState(inner, state.flat[: inner.size]), earlier, now)

    def history(time: jax.Array, params: Arrays) -> Numbers:
        own = {name: params[name] for name in covariates}
        return {**system.history(time, params), **own, **dict.fromkeys(rates, 0.0)}

    def dynamics(given: Arguments) -> Rates:
        slopes, truths = system.rates_by_name(inside(given))
        for name, species in infused:
            slopes[species] = slopes[species] + given.state[name]
        return slopes | dict.fromkeys((*covariates, *rates), 0.0), truths

    def observe(given: Arguments) -> Numbers:
        own = inside(given)
        return {**system.observe(own), **{name: own.params[name] for name in formulas}}

    return dataclasses.replace(
        system,
        states=states,
        history=history,
        dynamics=dynamics,
        observe=observe,
        events=lambda given: system.events(inside(given)),
        unscaled=(*system.unscaled, *covariates, *rates),
        internal=system.internal.union(rates),
        problems={},
        variants={},
    )
