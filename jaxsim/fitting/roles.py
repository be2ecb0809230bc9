"""Which column is which."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxsim.formats import cells
from jaxsim.formats.sheets import Sheet
from jaxsim.model.errors import ModelError, describe_unknown

ROLES = ("time", "name", "value", "sigma", "subject", "amount", "duration")

_SD_WORDS = "sigma sd std stdev stddev se sem stderr error"
# For each role, groups of titles. A later group counts only where no earlier one is found.
_TITLES = {
    "time": ("time", "t times timepoint day days hour hours minutes seconds week weeks year years"),
    "name": ("name dvid ytype observable observableid output variable",),
    "value": ("value dv observation measurement",),
    "sigma": (_SD_WORDS,),
    "subject": ("subject subjectid id patient individual", "experiment"),
    "amount": ("amt amount",),
    "evid": ("evid",),
    "mdv": ("mdv",),
    "censored": ("cens censored censoring blq bql bloq",),
    "compartment": ("cmt",),
    "replicate": ("replicate rep",),
}
# Beside no amounts, these titles are likely to mean something else.
_DOSE_TITLES = {
    "duration": ("duration dur tinf",),
    **{role: (role,) for role in ("rate", "addl", "ii", "ss", "adm")},
}


def _word(title: str) -> str:
    return re.sub(r"[\s_.#-]", "", cells.without_unit(title)).casefold()


def _recognised(groups: Sequence[str], titles: Sequence[str]) -> list[str]:
    found = ([title for title in titles if _word(title) in group.split()] for group in groups)
    return next(filter(None, found), [])


def time_titles(
    columns: Mapping[str, Any], known: Sequence[str], titles: Sequence[str]
) -> list[str]:
    if columns.get("time") is not None:
        return cells.alike(cells.label(columns["time"]), titles)
    return _recognised(_TITLES["time"], [t for t in titles if t == "time" or t not in known])


def sd_columns(titles: Collection[str]) -> dict[str, list[str]]:
    """For each column, those titled as its SD: `X_sd`, `sd X`, `SD(X)` and the like."""
    word, found = f"(?:{_SD_WORDS.replace(' ', '|')})", dict[str, list[str]]()
    shapes = (
        rf"(.+?)[ _.-]+{word}",
        rf"{word}[ _.-]+(.+)",
        rf"{word} ?\((.+)\)",
        rf"(.+?) ?\({word}\)",
    )
    for title in titles:
        others = [other for other in titles if other != title]
        texts = (title, cells.without_unit(title))
        matches = (re.fullmatch(shape, text, re.IGNORECASE) for text in texts for shape in shapes)
        owners = (owner for match in matches if match for owner in cells.alike(match[1], others))
        if owner := next(owners, None):
            found.setdefault(owner, []).append(title)
    return found


def assign_roles(
    sheet: Sheet, columns: Mapping[str, Any], known: Sequence[str], asked: Collection[str]
) -> dict[str, str]:
    """The title for each role that the table has. `asked` holds the quantities to be used."""
    roles: dict[str, str] = {}
    for role, title in columns.items():
        if role not in ROLES:
            raise ModelError(f"columns: {describe_unknown('role', role, ROLES)}")
        if title is not None:
            if (found := sheet.find(title, "columns")) in roles.values():
                raise ModelError(f"columns: {found!r} is given two roles")
            roles[role] = found
    of_others = {title for titles in sd_columns(sheet.columns).values() for title in titles}
    for role, groups in (_TITLES | _DOSE_TITLES).items():
        if role in columns or (role in _DOSE_TITLES and "amount" not in roles):
            continue
        free = [title for title in sheet.columns if title not in {*roles.values(), *of_others}]
        if role == "time":
            found_titles = time_titles({}, known, free)
        elif "name" in roles:
            found_titles = _recognised((*groups, "y") if role == "value" else groups, free)
        else:
            # In a wide table, a species may well be called `amount` or `ID`.
            measured = {*known, *(title for name in asked for title in cells.alike(name, free))}
            found_titles = _recognised(groups, [title for title in free if title not in measured])
        if len(found_titles) > 1:
            fix = f"choose with columns={{{role!r}: TITLE}}" if role in ROLES else "keep one"
            first, second = found_titles[:2]
            raise ModelError(f"columns {first!r} and {second!r} could both be the {role}; {fix}")
        if found_titles:
            roles[role] = found_titles[0]
    for role in ("time", "value") if "name" in roles else ("time",):
        if role not in roles:
            raise ModelError(
                f"the table has no {role} column among {', '.join(map(repr, sheet.columns))}; "
                f"name it with columns={{{role!r}: TITLE}}"
            )
    if "duration" in roles and "amount" not in roles:
        raise ModelError("a duration needs doses; name their column with columns={'amount': TITLE}")
    return roles
