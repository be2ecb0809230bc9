"""The two errors that the library raises."""

import difflib
from collections.abc import Collection, Iterable, Sequence


class ModelError(ValueError):
    """A model or an argument that cannot be run."""


class SimulationError(RuntimeError):
    """A run that started and failed."""


class UnknownNameError(ModelError, KeyError):
    """Both, so that whatever is read by name behaves like a mapping."""

    __str__ = ModelError.__str__


def describe_unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is not a known `kind`, and suggest the nearest that is."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {by_lower_case[nearest[0]]!r}?"
    names = list(by_lower_case.values())
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f"unknown {kind} {name!r}; " + (
        f"the choices are {listed}" if names else "there are none"
    )


def require_known(names: Collection[str], known: Collection[str], kind: str, where: str) -> None:
    for identifier in names:
        if identifier not in known:
            hint = " (the time is called 'time')" if identifier == "t" else ""
            raise ModelError(f"{where}: {describe_unknown(kind, identifier, known)}{hint}")


def refuse_repeats(names: Sequence[str], kind: str) -> None:
    seen: set[str] = set()
    for identifier in names:
        if identifier in seen:
            raise ModelError(f"the {kind} {identifier!r} is used twice")
        seen.add(identifier)
