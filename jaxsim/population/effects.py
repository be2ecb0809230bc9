"""Random effects: how a subject's parameter follows from its typical value.

With the link h, a subject's value is h^-1(h(typical) + eta), where eta is normal with mean zero.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsim.dde.solving import system_for
from jaxsim.model import expression as ex
from jaxsim.model.dde import DDE
from jaxsim.model.errors import Argument, ModelError, refuse_repeats, require_known
from jaxsim.model.expression import Expression
from jaxsim.model.network import Network, replace
from jaxsim.model.values import shape_of
from jaxsim.subjects.options import TableOptions

Random = str | Sequence[str] | Mapping[str, str]
Correlated = Sequence[str] | Sequence[Sequence[str]]


class Link(NamedTuple):
    """A distribution's link h with its inverse, and the values that it allows."""

    to_normal: Callable[[Any], np.ndarray]
    from_normal: Callable[[Any], np.ndarray]
    low: float
    high: float
    shifted: Callable[[Expression, Expression], Expression]  # of a typical value, by eta


def _shifted_odds(typical: Expression, eta: Expression) -> Expression:
    return typical / (typical + (ex.ONE - typical) * ex.apply("exp", -eta))


LINKS = {
    "lognormal": Link(np.log, np.exp, 0, np.inf, lambda x, eta: x * ex.apply("exp", eta)),
    "logit": Link(
        lambda x: np.log(x / (1 - x)), lambda x: 1 / (1 + np.exp(-x)), 0, 1, _shifted_odds
    ),
    "normal": Link(np.asarray, np.asarray, -np.inf, np.inf, lambda x, eta: x + eta),
}


class Effect(NamedTuple):
    """The random effect of one parameter or initial value.

    Attributes:
        block: Effects with the same number may be correlated.
        eta: If the typical value is a formula, the new parameter that carries eta into the model.
    """

    name: str
    distribution: str
    block: int
    eta: str | None = None

    @property
    def link(self) -> Link:
        return LINKS[self.distribution]


def read_effects(
    model: Network | DDE,
    random: Random,
    correlated: Correlated,
    free: Collection[str],
    options: TableOptions,
) -> tuple[Effect, ...]:
    """The arguments `random` and `correlated`, checked against the model."""
    system, given = system_for(model), {*free, *(options.params or ()), *(options.initial or ())}
    names = [random] if isinstance(random, str) else random
    if not (isinstance(names, Iterable) and (names := list(names))):
        raise ModelError(Argument("random"), " must name at least one parameter, as in ['CL', 'V']")
    if not all(isinstance(name, str) for name in names):
        raise ModelError(Argument("random"), " lists names; blocks go in ", Argument("correlated"))
    refuse_repeats(names, "random effect")
    for name in set(names) & set(system.rules):
        raise ModelError(
            Argument("random"), f": {name!r} is a rule; name a parameter that the rule reads"
        )
    known = [*system.parameters, *system.species]
    require_known(names, known, "parameter or species", Argument("random"))
    blocks, effects = _blocks(correlated, names), []
    for name in names:
        declared, eta = system.declared[name], None
        if shape_of(declared):
            raise ModelError(Argument("random"), f": {name!r} is an array, and not one number")
        if name not in given and isinstance(model, DDE) and name in system.species:
            raise ModelError(
                f"the state {name!r} is random, so it must be free or have an initial value; or "
                "make its history a parameter, and let that be random"
            )
        if name not in given and isinstance(declared, Expression):
            eta = f"eta_{name}"
            while eta in system.declared or eta in system.rules:
                eta += "_"
        kind = random[name] if isinstance(random, Mapping) else "lognormal"
        require_known([str(kind)], LINKS, "distribution", f"the random effect of {name!r}")
        effects.append(Effect(name, kind, blocks[name], eta))
    return tuple(effects)


def _blocks(correlated: Correlated, names: Sequence[str]) -> dict[str, int]:
    """A number for each effect's block. One list of names is one block."""
    if isinstance(correlated, str) or not isinstance(correlated, Iterable):
        raise ModelError(Argument("correlated"), " must list blocks, as in [('CL', 'V')]")
    listed: list[Any] = list(correlated)
    is_one = all(isinstance(each, str) for each in listed)
    blocks = [listed] if is_one else [[x] if isinstance(x, str) else list(x) for x in listed]
    together = [str(name) for block in blocks for name in block]
    require_known(together, names, "random effect", Argument("correlated"))
    refuse_repeats(together, "correlated effect")
    if any(len(block) == 1 for block in blocks):
        raise ModelError(Argument("correlated"), ": a block needs at least two effects")
    alone = {name: len(blocks) + index for index, name in enumerate(names)}
    return alone | {str(name): number for number, block in enumerate(blocks) for name in block}


def with_etas(model: Network | DDE, effects: Sequence[Effect]) -> Network | DDE:
    """The model with eta written into each random formula, which so still follows covariates."""
    declared, formulas, etas = system_for(model).declared, {}, {}
    for each in effects:
        if each.eta and isinstance(typical := declared[each.name], Expression):
            formulas[each.name] = each.link.shifted(typical, ex.name(each.eta))
            etas[each.eta] = 0.0
    if not formulas:
        return model
    assert isinstance(model, Network)  # A DDE's parameters are numbers.
    params, species = (
        {name: formulas.get(name, value) for name, value in given.items()}
        for given in (model.params, model.species)
    )
    return replace(model, params=etas | params, species=species)
