"""A progress bar on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Give a function that takes the fraction done."""
    bar = None

    def show(fraction: float) -> None:
        nonlocal bar
        # Drawn at the first report, so that a refusal is not preceded by an empty bar.
        if bar is None:
            bar = tqdm(
                desc=title,
                total=1000,
                bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
                miniters=0,
                mininterval=0.1 if sys.stderr.isatty() else 10,
            )
        bar.update(int(1000 * fraction) - bar.n)

    try:
        yield show
        show(1)
    finally:
        if bar is not None:
            bar.close()
