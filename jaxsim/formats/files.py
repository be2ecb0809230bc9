"""Opening the files that users give."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxsim.model.errors import ModelError


@contextlib.contextmanager
def model_file(path: Path, max_bytes: int) -> Iterator[bytes]:
    """Give the file's content, and put its name on any error in reading it."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise ModelError(f"the file is larger than the limit of {max_bytes / 1e6:g} MB")
        if not content.strip():
            raise ModelError("the file is empty")
        yield content
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise ModelError(f"{path}: its formulas and functions are nested too deeply") from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(
            f"{path} is not UTF-8 text; save it as UTF-8, or a table as xlsx"
        ) from None
