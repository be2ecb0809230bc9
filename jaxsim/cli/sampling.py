"""The options of `run` that say which replicates to simulate, and what to keep of them."""

import dataclasses
import enum
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxsim.cli import options
from jaxsim.ensemble.arguments import LARGEST_COUNT
from jaxsim.lattice.model import Model
from jaxsim.model.errors import ModelError


class Save(enum.StrEnum):
    paths = "paths"
    moments = "moments"
    grids = "grids"


@dataclasses.dataclass(frozen=True)
class Sampling:
    replicates: Annotated[
        str,
        typer.Option(
            metavar="N|A:B",
            help="Independent runs; or those numbered from A up to, but not including, B.",
        ),
    ] = "1000"
    save: Annotated[
        Save | None,
        typer.Option(
            help="What to keep: by default every path. Moments are the mean, standard deviation "
            "and range at each time, and need little memory.",
        ),
    ] = None
    species: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Keep only these species or rules. Repeatable."),
    ] = None
    histogram: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=BINS",
            help="With --save moments, also keep a histogram. BINS is N for the counts 0 to N - 1, "
            "LOW:HIGH:N for equal bins, or a list of edges. Repeatable.",
        ),
    ] = None
    histogram_time: Annotated[
        list[float] | None,
        typer.Option(metavar="T", help="Keep histograms only at this output time. Repeatable."),
    ] = None
    grids: Annotated[
        bool,
        typer.Option("--grids", help="Save a lattice's sites and fields too, in --out FILE.nc."),
    ] = False
    audit: Annotated[
        bool, typer.Option("--audit", help="Check a lattice's invariants at every step.")
    ] = False

    def numbers(self) -> range:
        found = re.fullmatch(
            r"(?:(\d{1,10}):)?(\d{1,10})", self.replicates.strip().replace("_", "")
        )
        numbers = range(int(found[1] or 0), int(found[2])) if found else range(0)
        if not numbers or numbers.stop > LARGEST_COUNT:
            raise ModelError(
                f"--replicates needs a number from 1 to {LARGEST_COUNT:,}, or a range such as "
                f"1000:2000, not {self.replicates!r}"
            )
        return numbers

    def arguments(self, model: Any, out: Path | None) -> dict[str, Any]:
        """Those of `simulate`, but for `replicates`."""
        save = self.save or (Save.grids if self.grids else Save.paths)
        flag = "--grids" if self.grids else "--save grids"
        if self.grids and save is not Save.grids:
            raise ModelError(f"--grids and --save {save} contradict each other; give one")
        if not isinstance(model, Model):
            given = {flag: save is Save.grids, "--audit": self.audit}
            options.refuse(given, "a lattice model", model.name)
        if self.histogram and save is not Save.moments:
            raise ModelError("--histogram needs --save moments")
        if self.histogram_time and not self.histogram:
            raise ModelError("--histogram-time needs --histogram NAME=BINS")
        for option, used in ((flag, save is Save.grids), ("--histogram", self.histogram)):
            if used and (out is None or out.suffix.lower() != ".nc"):
                raise ModelError(f"{option} chooses what to save, so it needs --out FILE.nc")
        species = [name.strip() for names in self.species or () for name in names.split(",")]
        bins = options.read_named("--histogram", self.histogram, _read_bins, _BINS)
        return {
            "save": save.value,
            "audit": self.audit,
            "species": species or None,
            "histograms": bins or None,
            "histogram_times": sorted(set(self.histogram_time or ())) or None,
        }


_BINS = "X=50, X=0:100:20 or X=0,10,100"


def _read_bins(text: str) -> int | np.ndarray:
    return options.read_series(text, extra=1) if {",", ":"} & set(text) else int(text)
