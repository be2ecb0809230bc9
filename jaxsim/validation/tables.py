"""Tables of expected values."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxsim.model.errors import ModelError, describe_unknown

_SEPARATORS = ",;\t|"
_HEADER = re.compile(
    rf'^(?:.*[{_SEPARATORS}])? *"?time"? *(?:[{_SEPARATORS}].*)?$', re.IGNORECASE | re.MULTILINE
)
_DECIMALS, _SIGNIFICANT_DIGITS = 5, 6


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path.name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path.name} is not UTF-8 text; save it as UTF-8") from None


def read_columns(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The column `time` and those in `names`. Lines above the header are ignored."""
    import pandas as pd

    text = read_text(path)
    header = _HEADER.search(text)
    if header is None:
        raise ModelError(f"{path.name} has no header row with a column named 'time'")
    try:
        cells = pd.read_csv(
            io.StringIO(text[header.start() :]),
            sep=max(_SEPARATORS, key=header[0].count),
            header=None,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=True,
        ).to_numpy(str)
    except pd.errors.ParserError as error:
        raise ModelError(f"{path.name} is not a table: {str(error).strip()}") from None
    cells = np.char.strip(cells)
    titles, rows = cells[0], cells[1:][(cells[1:] != "").any(axis=1)]
    columns = {}
    for name in ("time", *names):
        column = rows[:, _position(name, titles.tolist(), path)]
        columns[name] = np.asarray(pd.to_numeric(column.astype(object), errors="coerce"), float)
        for cell in column[~np.isfinite(columns[name])].tolist():
            raise ModelError(f"{path.name}: {name} holds {cell!r}, not a number such as 12.5")
    return columns


def _position(name: str, titles: list[str], path: Path) -> int:
    # Letter case decides only where it has to, between species such as `p` and `P`.
    found = [index for index, title in enumerate(titles) if title == name] or [
        index for index, title in enumerate(titles) if title.lower() == name.lower()
    ]
    if not found:
        raise ModelError(f"{path.name}: {describe_unknown('column', name, titles)}")
    if len(found) > 1:
        raise ModelError(f"{path.name} has {len(found)} columns named {name!r}")
    return found[0]


def rounding_error(values: np.ndarray) -> np.ndarray:
    """Half a unit in the fifth decimal or the sixth significant digit, whichever is coarser.

    The digits as printed are no guide: published tables both pad and drop trailing zeros.
    """
    leading = np.floor(np.log10(np.maximum(np.abs(values), 10.0**-_DECIMALS)))
    return 0.5 * 10.0 ** np.maximum(-_DECIMALS, leading + 1 - _SIGNIFICANT_DIGITS)
