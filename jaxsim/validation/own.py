"""A user's own network as a case."""

from typing import Any

from jaxsim import api
from jaxsim.ensemble.arguments import output_times
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network
from jaxsim.validation.case import MomentCase
from jaxsim.validation.conservation import conservation_laws
from jaxsim.validation.references.chain import NoReferenceError, starting_values
from jaxsim.validation.references.entry import exact
from jaxsim.validation.references.master import MAX_STATES


def model_case(
    model: Network,
    times: Any,
    *,
    params: Any = None,
    initial: Any = None,
    t0: Any = 0,
    max_states: int = MAX_STATES,
    conservation_only: bool = False,
    name: str | None = None,
) -> MomentCase:
    model, (times, t0) = api.stochastic(model), output_times(times, t0)
    given = {"times": times, "params": params, "initial": initial, "t0": t0}
    laws, name = conservation_laws(model), name or model.name
    if conservation_only:
        # Bad values are an error of the call, and would otherwise be a failed case.
        starting_values(model, params, initial, t0)
        if not laws:
            raise ModelError(
                f"{model.name!r} has no conservation laws, so there is nothing to check"
            )
        return MomentCase(name, model, [], given, "Only conservation laws were checked.")
    if not model.species:
        raise ModelError(f"{model.name!r} has no species, so there is nothing to check")
    try:
        found = exact(model, max_states=max_states, **given)
    except NoReferenceError as error:
        instead = "Pass conservation_only=True to check its conservation laws, or compare"
        raise ModelError(
            f"{model.name!r} has no exact reference: {error}. {instead if laws else 'Compare'} an "
            "ensemble with another simulator's"
        ) from None
    references = [found._references[species] for species in model.species]
    return MomentCase(name, model, references, given, found._method)
