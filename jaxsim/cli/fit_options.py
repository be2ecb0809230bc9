"""The options of `jaxsim fit` that stand for mappings."""

from collections.abc import Sequence
from typing import Any

from jaxsim.model.errors import ModelError


def _pairs(given: Sequence[str], flag: str, form: str) -> list[tuple[str, str]]:
    pairs = []
    for option in given:
        name, equals, text = (part.strip() for part in option.partition("="))
        if not (name and equals):
            raise ModelError(f"{flag} needs {form}, not {option!r}")
        pairs.append((name, text))
    return pairs


def _once(pairs: Sequence[tuple[str, Any]], flag: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ModelError(f"{flag} is given twice for {name!r}")
        found[name] = value
    return found


def _range(text: str) -> tuple[float, float] | None:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        return None
    return low, high


def read_free(given: Sequence[str]) -> dict[str, tuple[float, float]]:
    form, free = "NAME=LOW:HIGH, as in --free tau=1:20", []
    for name, text in _pairs(given, "--free", form):
        if (bounds := _range(text)) is None:
            raise ModelError(f"--free needs {form}, not {f'{name}={text}'!r}")
        free.append((name, bounds))
    return _once(free, "--free")


def read_columns(given: Sequence[str]) -> dict[str, Any]:
    pairs = _pairs(given, "--column", "ROLE=TITLE, as in --column time=day")
    return _once([(role, title or None) for role, title in pairs], "--column")


def read_outputs(given: Sequence[str]) -> dict[str, str] | None:
    pairs = []
    for option in given:
        name, equals, output = (part.strip() for part in option.rpartition("="))
        if not output or (equals and not name):
            raise ModelError(f"--output needs NAME or DATA=NAME, not {option!r}")
        pairs.append((name or output, output))
    return _once(pairs, "--output") or None


def read_rows(given: Sequence[str]) -> dict[str, Any]:
    rows: dict[str, Any] = {}
    for title, text in _pairs(given, "--rows", "COLUMN=VALUE or COLUMN=LOW:HIGH"):
        bounds = _range(text)
        if title in rows and (bounds or isinstance(rows[title], tuple)):
            raise ModelError(f"--rows takes one range, or any number of values, for {title!r}")
        rows[title] = bounds or [*rows.get(title, []), text]
    return rows


def read_errors(given: Sequence[str]) -> str | dict[str, str] | None:
    if len(given) == 1 and "=" not in given[0]:
        return given[0].strip()
    form = "one KIND for all, or NAME=KIND for each output"
    return _once(_pairs(given, "--error", form), "--error") or None
