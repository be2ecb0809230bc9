"""Opening a model file."""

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
