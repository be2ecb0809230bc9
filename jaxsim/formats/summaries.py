"""Moments and histograms as the variables of a dataset, and back."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.ensemble.histograms import Binned
from jaxsim.ensemble.statistics import statistics
from jaxsim.ensemble.sums import DIGITS, LOW_BITS, Tally, digits_for
from jaxsim.model.values import as_numbers

if TYPE_CHECKING:
    import xarray


def tally_variables(
    title: str, axes: Sequence[str], quantity: str, tally: Tally, replicates: int
) -> dict[str, Any]:
    """The statistics for people, and the exact sums behind them for `merge`."""
    found = np.array(statistics(tally, replicates))
    sums = (tally.high.astype(np.int64) << LOW_BITS) + tally.low
    numbers = np.concatenate([tally.top[..., None], sums], -1)
    # Sums that include a failure or an infinity mean nothing.
    numbers[~np.isfinite(found[2:]).all(0)] = 0
    return {
        title: (("statistic", *axes), found, {"quantity": quantity, "role": "moments"}),
        f"sums.{title}": (
            (*axes, f"sums.{numbers.shape[-1]}"),
            numbers,
            {"quantity": quantity, "role": "sums"},
        ),
    }


def read_tally(dataset: "xarray.Dataset", title: str) -> Tally:
    found, numbers = (dataset.variables[name].values for name in (title, f"sums.{title}"))
    (_, _, lowest, highest), sums = found, numbers[..., 1:]
    failed, top = np.isnan(lowest), numbers[..., 0].astype(np.int32)
    if digits_for(sums.shape[-1]) == DIGITS["int32"]:
        lowest, highest = (
            np.where(failed, -1, each).astype(np.int32) for each in (lowest, highest)
        )
    else:
        lowest, highest = np.where(failed, -np.inf, lowest), np.where(failed, np.inf, highest)
    words = (each.astype(np.int32) for each in (sums >> LOW_BITS, sums & (2**LOW_BITS - 1)))
    return Tally(lowest, highest, top, *words)


def histogram_variables(histograms: Mapping[str, Binned]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for name, (times, edges, counts) in sorted(histograms.items()):
        title, about = f"histogram.{name}", {"quantity": name}
        edges = np.concatenate([[-np.inf], as_numbers(edges, "edges"), [np.inf]])
        variables |= {
            "histograms.time": ("histograms.time", as_numbers(times, "times")),
            title: (
                ("histograms.time", f"{title}.bin"),
                np.asarray(counts),
                about | {"role": "histogram"},
            ),
            f"{title}.edges": (f"{title}.edge", edges, about | {"role": "edges"}),
        }
    return variables


def read_histogram(dataset: "xarray.Dataset", title: str) -> Binned:
    times, edges, counts = (
        dataset.variables[name].values for name in ("histograms.time", f"{title}.edges", title)
    )
    return Binned(times, edges[1:-1], counts)
