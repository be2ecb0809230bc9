"""Tables over time, and the references that they give."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsim.fitting.roles import time_titles
from jaxsim.formats import cells
from jaxsim.formats.sheets import Landmark, Sheet, read_sheet
from jaxsim.model.errors import ModelError
from jaxsim.validation.checks import Reference

_DECIMALS, _SIGNIFICANT_DIGITS = 5, 6
_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


@contextlib.contextmanager
def timed_sheet(
    source: Any, known: Sequence[str] = (), retitle: str | None = None
) -> Iterator[tuple[Sheet, str]]:
    """A table and the title of its times, which is none of the `known` names.

    An error within names the file.
    """
    try:
        find = functools.partial(time_titles, {}, known)
        sheet = read_sheet(source, Landmark(find, 2, retitle))
        titles = [retitle] if retitle and retitle in sheet.columns else find(list(sheet.columns))
        if len(titles) != 1:
            raise ModelError(
                f"the table needs one column named 'time'; it has {list(sheet.columns)[:8]}"
            )
        yield sheet, titles[0]
    except ModelError as error:
        named = isinstance(source, str | os.PathLike) and Path(source).name not in str(error)
        raise ModelError(f"{Path(source).name}: {error}" if named else str(error)) from None


def column(sheet: Sheet, title: str, finite: bool = True) -> np.ndarray:
    """Every cell must be a number, or unless `finite`, INF or NaN."""
    spelt = np.zeros(len(sheet.row_numbers), bool)
    if not finite:
        spelt = np.isin(words := np.char.lower(sheet.labels(title)), list(_NOT_FINITE))
    values = sheet.numbers(title, ~spelt)
    sheet.refuse(np.isnan(values) & ~spelt, title, "is not a number")
    if spelt.any():
        values[spelt] = [_NOT_FINITE[word] for word in words[spelt]]
    return values


def read_columns(path: Path, names: Sequence[str], finite: bool = True) -> dict[str | None, Any]:
    """The columns in `names`, and under None the times."""
    # The first such column is the time, even beside a parameter of that name.
    with timed_sheet(path, retitle="output time") as (sheet, time):
        found = {name: column(sheet, sheet.find(name, "the settings"), finite) for name in names}
        return dict([(None, column(sheet, time)), *found.items()])


def moment_titles(titles: Sequence[str]) -> dict[str, tuple[str, str]]:
    """For each quantity, the titles of its mean and its SD, as in `X-mean`, `X_sd`."""
    found = {}
    for title in titles:
        name, mark, word = title[:-5], title[-5:-4], title[-4:]
        if name and mark in "-_. " and word.lower() == "mean":
            sds = [each for sd in ("sd", "std") for each in cells.alike(name + mark + sd, titles)]
            if len(sds) != 1:
                raise ModelError(f"{title!r} needs one column {name + mark + 'sd'!r} beside it")
            found[name] = title, sds[0]
    return found


def tabled_reference(name: str, times: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> Reference:
    if (sd < 0).any():
        raise ModelError(f"the SD of {name!r} is negative at time {times[sd < 0][0]:g}")
    return Reference(name, times, mean, sd, rounding_error(mean), rounding_error(sd))


def rounding_error(values: np.ndarray) -> np.ndarray:
    """Half a unit in the fifth decimal or the sixth significant digit, whichever is coarser.

    The digits as printed are no guide: published tables both pad and drop trailing zeros.
    """
    if not np.allclose(values, values.round(_DECIMALS), rtol=1e-12, atol=0):
        # A column of small numbers, such as molar concentrations, is taken in its own unit.
        unit = 10 ** np.ceil(np.log10(np.abs(values).max()))
        if unit < 1:
            return unit * rounding_error(values / unit)
    leading = np.floor(np.log10(np.maximum(np.abs(values), 10.0**-_DECIMALS)))
    return 0.5 * 10.0 ** np.maximum(-_DECIMALS, leading + 1 - _SIGNIFICANT_DIGITS)
