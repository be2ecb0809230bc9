"""Giving a delay to a reaction that was written without one, as all imported reactions are."""

import dataclasses
from collections.abc import Collection, Sequence

from jaxsim.model.definition import Definition, find_channel
from jaxsim.model.errors import ModelError, UnknownNameError, describe_unknown
from jaxsim.model.parsing import Formula, parse
from jaxsim.model.reaction import Reaction, equation_text, label, sides


def find_reaction(reactions: Sequence[Reaction], definition: Definition, name: str) -> int:
    """Like `find_channel`, with advice for names that an importer chose."""
    if not isinstance(name, str):
        raise ModelError(f"a reaction is given by its name, not by {name!r}")
    try:
        return find_channel(definition.channels, name)
    except UnknownNameError:
        for reaction in reactions:
            title, equation = label(reaction), equation_text(reaction.equation)
            # The nearest name would be the forward reaction, which is not what is wanted.
            if name == f"{title}_reverse":
                raise UnknownNameError(
                    f"unknown reaction {name!r}; {title!r} runs in one direction only"
                ) from None
            if "".join(name.split()) == "".join(equation.split()):
                raise UnknownNameError(
                    f"unknown reaction {name!r}; the reaction {equation} is called {title!r}"
                ) from None
        raise


def check_delay(delay: Formula, declared: Collection[str], where: str) -> None:
    where = f"the delay of {where}"
    for name in sorted(parse(delay, declared, where).names.difference(declared)):
        raise ModelError(
            f"{where}: {describe_unknown('name', name, declared)} "
            f"(to add it as a parameter, pass params={{{name!r}: VALUE}})"
        )


def delayed(reaction: Reaction, delay: Formula, hold: bool | None) -> Reaction:
    """Refuses a `hold` that would be ignored, since the run would not be the one asked for."""
    where = f"reaction {label(reaction)!r}"
    if reaction.name:
        where += f" ({equation_text(reaction.equation)})"
    reactants, products = sides(reaction.equation)
    shared = [species for species in reactants if species in products]
    if reaction.then is not None:
        if hold is not None:
            raise ModelError(f"{where} has its own completion, so hold={hold} does not apply")
    elif shared:
        if hold is None and (reaction.hold is None or reaction.delay is None):
            raise ModelError(
                f"{where} has {shared[0]!r} on both sides. Pass hold=True if it is away for the "
                "delay, or hold=False if it stays available"
            )
    elif hold:
        raise ModelError(
            f"{where} has no species on both sides, so hold=True has nothing to hold. Modifiers, "
            "boundary species and amounts that are not counts always stay available; to hold "
            "one, make it an ordinary species that is both a reactant and a product"
        )
    elif hold is not None and reactants:
        raise ModelError(
            f"{where} has no species on both sides, so hold=False does not apply: "
            f"{next(iter(reactants))!r} is used up, and leaves when the reaction starts"
        )
    return dataclasses.replace(reaction, delay=delay, hold=reaction.hold if hold is None else hold)
