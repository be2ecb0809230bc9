"""JAX's compilation cache, kept between commands."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxsim.backend.cache import enable_cache

_COMPLAINT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w*)")


@contextlib.contextmanager
def keeping_compiled_code() -> Iterator[None]:
    """A cache that the user has set up or switched off is left to JAX."""
    settings = jax.config.values
    chosen = settings["jax_compilation_cache_dir"] is not None
    folder = None
    if not chosen and settings["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):
            folder = enable_cache()
    if folder is None:
        yield
        return
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Warning | str, *place: Any, **options: Any) -> None:
            if complaint := _COMPLAINT.match(str(message)):
                _forget(folder, complaint[2])
            else:
                show_others(message, *place, **options)

        warnings.filterwarnings("always", _COMPLAINT.pattern)
        warnings.showwarning = show
        yield


def _forget(folder: Path, function: str) -> None:
    """JAX never replaces a damaged entry, and names only the function that it belongs to."""
    with contextlib.suppress(OSError):
        for entry in folder.glob(f"{function}-*-cache"):
            entry.unlink()
