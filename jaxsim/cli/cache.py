"""JAX's compilation cache, kept between commands."""

import contextlib
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

_LIFETIME_SECONDS = 30 * 24 * 3600
_COMPLAINT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(\w*)")


@contextlib.contextmanager
def keeping_compiled_code() -> Iterator[None]:
    """A cache that the user has set up or switched off is left to JAX."""
    settings = jax.config.values
    chosen = settings["jax_compilation_cache_dir"] is not None
    folder = None if chosen or not settings["jax_enable_compilation_cache"] else _prepare_folder()
    if folder is None:
        yield
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # JAX keeps only what took a second, and most of a command's compilations are shorter.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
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


def _prepare_folder() -> Path | None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxsim")
        # Private, since whoever can write an entry chooses the code that is run.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    # JAX's own limit on the size has every process wait for one lock, job arrays included.
    with contextlib.suppress(OSError):
        for entry in folder.glob("*-cache"):
            if entry.stat().st_mtime < time.time() - _LIFETIME_SECONDS:
                entry.unlink()
    return folder


def _forget(folder: Path, function: str) -> None:
    """JAX never replaces a damaged entry, and names only the function that it belongs to."""
    with contextlib.suppress(OSError):
        for entry in folder.glob(f"{function}-*-cache"):
            entry.unlink()
