"""Models written as Python files. Reading one runs it."""

import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from jaxsim.model.errors import ModelError


def read_python(path: str | Path) -> object:
    """The object that the file calls `model`."""
    names = run_python(Path(path))
    if "model" not in names:
        raise ModelError(f"{path} defines no `model`; add a line such as model = js.Network(...)")
    return names["model"]


def run_python(path: Path) -> dict[str, Any]:
    """Run a file as if imported, so that its `__main__` block is left out, and give its names."""
    if not path.is_file():
        raise ModelError(f"there is no file {path}")
    # As for a script, modules beside the file can be imported.
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        return runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        kind = "" if isinstance(error, ModelError) else f"{type(error).__name__}: "
        raise ModelError(f"{place}: {kind}{error}") from error
    finally:
        sys.path.remove(folder)
