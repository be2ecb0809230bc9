"""The finished batches of one command, in a folder beside its output."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import typer

from jaxsim.api import _find
from jaxsim.formats import fingerprints
from jaxsim.formats.descriptions import describe
from jaxsim.lattice.model import Model
from jaxsim.model.dose import Dose
from jaxsim.model.errors import ModelError
from jaxsim.version import __version__


class Checkpoints:
    """A file's name has the command's fingerprint, the batch, and a checksum of its content."""

    def __init__(self, out: Path, fingerprint: str) -> None:
        self.folder = Path(f"{os.path.expanduser(out)}.jaxsim-chunks")
        self.fingerprint = fingerprint
        self.writable = True

    def batch_size(self) -> int | None:
        """That of an earlier attempt, if it finished a batch."""
        return next((size for _, size, _, _ in self._files()), None)

    def intact(self, size: int) -> dict[int, Path]:
        """The files by their batch's start."""
        found = {}
        for path, own_size, start, checksum in self._files():
            with contextlib.suppress(OSError):
                if own_size == size and _checksum(path) == checksum:
                    found[start] = path
        return found

    def keep(self, size: int, start: int, save: Callable[..., None]) -> None:
        if not self.writable:
            return
        draft = self.folder / f"draft-{os.getpid()}.nc"
        try:
            self.folder.mkdir(exist_ok=True)
            save(draft)
            draft.replace(self.folder / f"{self.fingerprint}-{size}-{start}-{_checksum(draft)}.nc")
        except (OSError, ModelError) as error:
            self.writable = False
            typer.echo(f"warning: the run goes on, but cannot be resumed: {error}", err=True)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _files(self) -> Iterator[tuple[Path, int, int, str]]:
        for path in sorted(self.folder.glob("*.nc")) if os.path.isdir(self.folder) else ():
            if parts := re.fullmatch(rf"{self.fingerprint}-(\d+)-(\d+)-(\w+)", path.stem):
                yield path, int(parts[1]), int(parts[2]), parts[3]


def fingerprint(source: str, model: Any, options: Mapping[str, Any]) -> str:
    """Of all that the result depends on. Take it as soon as the model has been read."""
    declared = model if isinstance(model, Model) else model._definition
    everything = {
        "files": [_checksum(path) for path in _model_files(_find(source))],
        "model": [describe(declared), fingerprints.fingerprint(declared)],
        "options": options,
        "versions": [__version__, jax.__version__, jaxlib.__version__, np.__version__],
        "device": jax.devices()[0].device_kind,
        "flags": os.environ.get("XLA_FLAGS"),
    }

    def plain(value: Any) -> Any:
        if isinstance(value, Dose):
            return vars(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return hashlib.sha256(json.dumps(everything, default=plain).encode()).hexdigest()[:24]


def _model_files(path: Path) -> list[Path]:
    """The file, and the modules that a Python one has imported from its folder."""
    folder, beside = path.resolve().parent, set()
    for name, module in list(sys.modules.items()) if path.suffix.lower() == ".py" else ():
        file, top = Path(getattr(module, "__file__", None) or ""), folder / name.split(".")[0]
        if file.is_relative_to(top) or str(file) == f"{top}.py":
            beside.add(file)
    return [path, *sorted(beside)]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]
