"""Resumable runs: a long run goes in batches, each kept on disk until the output is in place."""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import typer

from jaxsim.backend.devices import cores, default_device
from jaxsim.ensemble.progress import Progress, part_of
from jaxsim.model.doses import Dose
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.model.lattice.model import Model
from jaxsim.model.network import Network
from jaxsim.readers.files import find_model
from jaxsim.results import provenance
from jaxsim.results.provenance import describe
from jaxsim.version import __version__

_FIRST_LOOK_SECONDS = 0.25
# A run starts again in batches if it has this long to go, and this many times what it has spent.
_LONG_SECONDS, _LONG_RATIO = 4.0, 6
_BATCH_SECONDS = 2.0
_FEWEST_BATCHES, _MOST_BATCHES = 4, 256
# Lanes idle at the end of a batch, so each should first have had several replicates.
_ROUNDS = 8
_LANES_OF_A_CORE, _LATTICES_OF_A_CORE, _LANES_OF_AN_ACCELERATOR = 128, 16, 2**17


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
        "files": [_checksum(path) for path in _model_files(find_model(source))],
        "model": [describe(declared), provenance.fingerprint(declared)],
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


@dataclass(frozen=True)
class Work:
    """What is to be run, in units that are replicates or the sets of a sweep."""

    model: Network | Model
    units: range
    unit_replicates: int
    run: Callable[[range, Progress | None], Any]
    join: Callable[[Iterator[Any]], Any]
    save: Callable[[Any, Any], None]
    load: Callable[[Any], Any]


class _TooLong(Exception):
    """Its argument is how many seconds the whole run is likely to take."""


def run_resumably(work: Work, checkpoints: Checkpoints, progress: Progress) -> Any:
    """A run starts whole, and so costs nothing extra unless it shows itself to be long."""
    size = checkpoints.batch_size()
    if size is None:
        divisible = _batch_size(work, math.inf) < len(work.units)
        try:
            return work.run(work.units, _watching(progress) if divisible else progress)
        except _TooLong as long:
            size = _batch_size(work, *long.args)
    try:
        return work.join(_batches(work, size, checkpoints, progress))
    except SimulationError:
        checkpoints.remove()  # The same command can only fail again.
        raise


def _batch_size(work: Work, seconds: float) -> int:
    """Whole rounds of the replicates that run at once. Equal batches share compiled code."""
    if default_device().platform == "cpu":
        at_once = cores() * (
            _LATTICES_OF_A_CORE if isinstance(work.model, Model) else _LANES_OF_A_CORE
        )
    else:
        at_once = jax.device_count() * _LANES_OF_AN_ACCELERATOR
    rounds = len(work.units) * work.unit_replicates / at_once
    wanted = max(_ROUNDS, rounds / _MOST_BATCHES, rounds * _BATCH_SECONDS / seconds)
    replicates = at_once * math.ceil(min(wanted, rounds / _FEWEST_BATCHES))
    return max(replicates // work.unit_replicates, 1)


def _watching(progress: Progress) -> Progress:
    """Judges by the pace since it last looked, since a sweep may start with its quickest sets."""
    began, seen, next_look = None, (0.0, 0.0), _FIRST_LOOK_SECONDS

    def watch(fraction: float) -> None:
        nonlocal began, seen, next_look
        progress(fraction)
        # The first report comes after compiling, and one that goes back after making more room.
        if began is None or fraction < seen[1]:
            began, seen, next_look = time.perf_counter(), (0.0, fraction), _FIRST_LOOK_SECONDS
        spent = time.perf_counter() - began
        if spent >= next_look and fraction > seen[1]:
            left = (1 - fraction) * (spent - seen[0]) / (fraction - seen[1])
            if left > max(_LONG_SECONDS, _LONG_RATIO * spent):
                raise _TooLong(spent + left)
            seen, next_look = (spent, fraction), 2 * spent

    return watch


def _batches(work: Work, size: int, checkpoints: Checkpoints, progress: Progress) -> Iterator[Any]:
    total = len(work.units)
    batches = {start: work.units[start : start + size] for start in range(0, total, size)}
    finished = checkpoints.intact(size)
    if finished:
        done = sum(len(batches[start]) for start in finished) * work.unit_replicates
        typer.echo(
            f"Resuming from {checkpoints.folder}: {done:,} of "
            f"{total * work.unit_replicates:,} replicates are finished",
            err=True,
        )
    for start, batch in batches.items():
        if start in finished:
            yield work.load(finished[start])
            continue
        part = work.run(batch, part_of(progress, start, len(batch), total))
        checkpoints.keep(size, start, lambda path, part=part: work.save(part, path))
        yield part
