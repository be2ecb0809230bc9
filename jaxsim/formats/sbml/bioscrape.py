"""What bioscrape keeps in annotations alone, and so what other readers lose."""

import re
from typing import Any, NamedTuple

from jaxsim.model.errors import ModelError


class Delay(NamedTuple):
    length: str  # a number or a parameter's id
    reactants: list[str]  # these two are of the completion
    products: list[str]


def _settings(element: Any, tag: str) -> dict[str, str]:
    found = re.search(rf"<{tag}>(.*?)</{tag}>", element.getAnnotationString(), re.DOTALL)
    return dict(re.findall(r"(\w+)=(\S*)", found[1])) if found else {}


def delay_of(reaction: Any) -> Delay | None:
    settings, where = _settings(reaction, "DelayType"), f"reaction {reaction.getId()!r}"
    kind = settings.get("type", "none").lower()
    if kind == "none":
        return None
    if kind != "fixed" or not settings.get("delay"):
        raise ModelError(
            f"not supported: bioscrape's {kind} delay with no fixed length (in {where})"
        )
    sides = (re.findall(r"[^,]+", settings.get(side, "")) for side in ("reactants", "products"))
    return Delay(settings["delay"], *sides)


def holds_always(rule: Any) -> bool:
    return _settings(rule, "BioscrapeRule").get("rule_frequency", "repeated").startswith("repeat")
