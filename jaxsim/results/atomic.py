"""Output files that appear whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxsim.model.errors import ModelError


def check_destination(path: str | os.PathLike[str], suffixes: Collection[str]) -> str:
    """Refuse a path that cannot be written, and give its suffix in lower case."""
    suffix = Path(path).suffix.lower()
    if suffix not in suffixes:
        raise ModelError(f"cannot write {path}: the name must end in {' or '.join(suffixes)}")
    with _draft_beside(path):
        return suffix


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` if the block succeeds."""
    with _draft_beside(path) as (draft, target):
        yield draft
        os.replace(draft, target)


@contextlib.contextmanager
def _draft_beside(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if not target.parent.is_dir():
            raise ModelError(f"cannot write {path}: there is no folder {target.parent}")
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            cause = "a folder" if target.is_dir() else "not a writable file"
            raise ModelError(f"cannot write {path}: it is {cause}")
        # A folder rather than a temporary file, so that the result gets the usual permissions.
        with tempfile.TemporaryDirectory(prefix=".jaxsim-", dir=target.parent) as folder:
            yield Path(folder, "draft"), target
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from error
