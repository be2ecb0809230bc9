"""Delay differential equations as users write them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any

from jaxsim.model.errors import ModelError


@dataclass(frozen=True, eq=False, repr=False)
class DDE:
    """A system of delay differential equations. It cannot be changed once made.

    Args:
        rhs: A JAX function `(t, y, past, p)` that returns a mapping of derivatives. `y` and `p`
            map names to values, and `past(lag)` is the state at `t - lag`.
        history: The state before `t0`: a mapping to numbers, arrays or formulas of parameters and
            `time`; a JAX function `(t, p)` that returns a mapping; or a `History`.
        initial: Values at `t0`, for the states that jump there from their history.
        params: Numbers or arrays.
        observe: A function like `rhs` that returns a mapping of derived outputs.
        name: Shown in plots and saved with results.
    """

    rhs: Callable[..., Mapping[str, Any]]
    _: KW_ONLY
    history: Mapping[str, Any] | Callable[..., Mapping[str, Any]]
    initial: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    observe: Callable[..., Mapping[str, Any]] | None = None
    name: str = "dde"

    def __post_init__(self) -> None:
        if not callable(self.rhs) or not (self.observe is None or callable(self.observe)):
            raise ModelError("rhs and observe must be functions (t, y, past, p)")
        for attribute in ("initial", "params", *([] if callable(self.history) else ["history"])):
            given = getattr(self, attribute)
            if not isinstance(given, Mapping | None):
                raise ModelError(f"{attribute} must map names to values, not {given!r}")
            # A read-only copy: an edit in place would otherwise be ignored without a word.
            object.__setattr__(self, attribute, MappingProxyType(dict(given or {})))

    def __repr__(self) -> str:
        return f"<DDE {self.name!r}: {len(self.params)} parameters>"
