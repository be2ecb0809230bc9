"""Compiled code, kept on disk for later processes.

XLA's programs are in JAX's own cache. jaxsim's kernels are in a folder inside it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import os
import pickle
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jaxlib
from jax.experimental.compilation_cache import compilation_cache

_LIFETIME_SECONDS = 30 * 24 * 3600
_KERNELS = "jaxsim-kernels"
Kept = TypeVar("Kept")


def enable_cache(folder: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled code on disk, so that a later process starts the same model at once.

    This turns on JAX's persistent compilation cache, for the whole process.

    Args:
        folder: By default `$XDG_CACHE_HOME/jaxsim` or `~/.cache/jaxsim`, where entries last for 30
            days. Whoever can write to it chooses the code that you run.

    Returns:
        The folder.

    Raises:
        OSError: If the folder cannot be made.
    """
    place = _usual_folder() if folder is None else Path(folder).expanduser().resolve()
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder is None:
        # JAX's own limit on the size has every process wait for one lock, job arrays included.
        with contextlib.suppress(OSError):
            for entry in place.rglob("*-cache"):
                if entry.stat().st_mtime < time.time() - _LIFETIME_SECONDS:
                    entry.unlink()
    jax.config.update("jax_compilation_cache_dir", str(place))
    # JAX keeps only what took a second, and most of a run's compilations are shorter.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX looks for the folder only at its first compilation.
    return place


def _usual_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxsim")


def kept(key: object, make: Callable[[], Kept]) -> Kept:
    """What `make` gives, which the `key` determines. Nothing is kept for the key None."""
    settings = jax.config.values
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if key is None or not folder or "://" in folder:
        return make()
    path = Path(folder, _KERNELS, f"{_digest((_versions(), key))}-cache")
    with contextlib.suppress(OSError, zlib.error):  # Its checksum shows a damaged entry.
        return pickle.loads(zlib.decompress(path.read_bytes()))
    made = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix="-cache", delete=False) as file:
            file.write(zlib.compress(pickle.dumps(made), 1))
        os.replace(file.name, path)
    return made


@functools.cache
def _versions() -> tuple[str, ...]:
    """jaxsim's source counts, and not its version, since a checkout changes under one number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest([each.read_bytes() for each in files]), jax.__version__, jaxlib.__version__


class _KeyWriter(pickle.Pickler):
    """Writes only what equality compares, so that equal keys have the same bytes in any process."""

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, type) or not dataclasses.is_dataclass(part):
            return NotImplemented
        compared = [getattr(part, x.name) for x in dataclasses.fields(part) if x.compare]
        return tuple, ([type(part), *compared],)


def _digest(key: object) -> str:
    writer = _KeyWriter(written := io.BytesIO())
    writer.fast = True  # Otherwise the bytes say which parts are one object.
    writer.dump(key)
    return hashlib.sha256(written.getbuffer()).hexdigest()
