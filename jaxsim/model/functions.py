"""Calling the functions that users give."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from jaxsim.model.errors import ModelError


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """For matrix products, which an accelerator by default rounds to about three digits."""
    return jax.default_matmul_precision("highest")


def guarded(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, and say which it was if it fails."""
    try:
        with full_precision():
            return function(*arguments)
    except (ModelError, TypeError, ValueError, IndexError, AttributeError) as error:
        traceable = isinstance(error, jax.errors.JAXTypeError)
        hint = " Use jax.numpy, and jnp.where in place of if." if traceable else ""
        raise ModelError(f"{what} failed: {str(error).splitlines()[0]}{hint}") from error
