"""Models written as Python files. Reading one runs it."""

import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from jaxsim.lattice.model import Model
from jaxsim.model.dde import DDE
from jaxsim.model.errors import ModelError
from jaxsim.model.network import Network


def read_python(path: str | Path) -> dict[str, Any]:
    """The names that a model file defines, of which `model` is a network, a DDE or a lattice."""
    names = run_python(Path(path))
    if "model" not in names:
        raise ModelError(f"{path} defines no `model`; add a line such as model = js.Network(...)")
    if not isinstance(names["model"], Network | DDE | Model):
        kind = type(names["model"]).__name__
        raise ModelError(f"`model` in {path} is a {kind}, not a jaxsim model")
    return names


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
