"""Tells apart models whose Python functions have the same names, as every `lambda` does."""

import dataclasses
import functools
import hashlib
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxsim.lattice.model import Model
from jaxsim.model.definition import Definition


def fingerprint(model: Any) -> str:
    """A digest of a network's or a lattice's functions; empty if it has none."""
    functions = []
    if isinstance(model, Definition):
        functions = [each.law.value for each in model.channels if each.law.operator == "function"]
    elif isinstance(model, Model):
        functions = list(_functions_in(model.phases))
    digest = hashlib.sha256()
    for function in functions:
        for part in _parts(function, getattr(function, "__globals__", None), {}):
            digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest() if functions else ""


def _functions_in(given: Any) -> Iterator[Any]:
    if callable(given):
        yield given
    elif dataclasses.is_dataclass(given):
        yield from _functions_in(vars(given))
    elif isinstance(given, Mapping | tuple | list):
        for each in given.values() if isinstance(given, Mapping) else given:
            yield from _functions_in(each)


def _parts(value: Any, home: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Its code, and the numbers and functions that the code refers to. Nothing is called."""
    if isinstance(value, numbers.Number | str | bytes | None):
        yield value
    elif isinstance(value, np.ndarray | jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        yield from (value.shape, str(value.dtype), np.asarray(value).tolist())
    elif isinstance(value, frozenset | set):
        yield sorted(map(repr, value))
    elif id(value) not in seen:
        seen[id(value)] = value
        if isinstance(value, types.FunctionType) and home is None:
            home = value.__globals__
        for each in _contents(value, home):
            yield from _parts(each, home, seen)


def _contents(value: Any, home: Any) -> list[Any]:
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if isinstance(value, types.FunctionType):
        closed = [cell.cell_contents for cell in value.__closure__ or ()]
        # Another module's globals are a library's, and may hold caches.
        named = _names(value.__code__) if value.__globals__ is home else []
        read = [home[name] for name in named if name in home]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closed, read]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, types.ModuleType | type):
        return [value.__name__]
    return [
        type(value).__name__,
        vars(type(value)).get("__call__"),
        getattr(value, "__dict__", None),
    ]


def _names(code: types.CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]
