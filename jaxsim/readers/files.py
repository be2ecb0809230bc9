"""Finds a model's file, tells its format, and opens it; a Python file is run."""

import contextlib
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxsim.model.dde import DDE
from jaxsim.model.errors import Argument, ModelError, describe_unknown
from jaxsim.model.lattice.model import Model
from jaxsim.model.network import Network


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
        raise ModelError(f"cannot read {path}: ", error.strerror) from None
    except RecursionError:
        raise ModelError(f"{path}: its formulas and functions are nested too deeply") from None
    except ModelError as error:
        raise ModelError(f"{path}: ", error) from None


def read_text(path: Path) -> str:
    """The content of a UTF-8 file, or an error that says what to do."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path}: ", error.strerror) from None
    except UnicodeDecodeError:
        raise ModelError(
            f"{path} is not UTF-8 text; save it as UTF-8, or a table as xlsx"
        ) from None


def bundled_models() -> dict[str, Path]:
    """Each bundled model's file, by name."""
    package = Path(__file__).resolve().parents[1]
    # A wheel has the folder inside the package, and a checkout has it alongside.
    folder = package / "models" if (package / "models").is_dir() else package.parent / "models"
    return {path.stem: path for path in sorted(folder.glob("[!_.]*.py"))}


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
        raise ModelError(f"{place}: {kind}", error) from error
    finally:
        sys.path.remove(folder)


def find_model(source: str | os.PathLike[str]) -> Path:
    """The path of a model's file, from a path or a bundled model's name."""
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"load takes a path or a bundled model's name, not {source!r}")
    path, bundled = Path(os.path.expanduser(source)), bundled_models()
    if os.path.isfile(path):
        return path
    if str(source) in bundled:
        return bundled[str(source)]
    if os.path.isdir(path):
        raise ModelError(f"{path} is a folder, not a model file")
    if "\n" in str(source):
        raise ModelError("load takes the path of a file, not its text")
    if path.suffix or len(path.parts) > 1:
        raise ModelError(f"no such file: {path}")
    raise ModelError(f"no such file, and {describe_unknown('bundled model', source, bundled)}")


def is_sbml(path: Path) -> bool:
    """Whether it is SBML or a COMBINE archive, and not Antimony. Other formats are refused."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(4096)
    except OSError as error:
        raise ModelError(f"cannot read {path}: ", error.strerror) from None
    suffix = path.suffix.lower()
    if suffix in (".xml", ".sbml", ".omex") or start.lstrip().startswith(("<", "PK\x03\x04")):
        return True
    if suffix == ".bngl" or re.search(r"(?m)^\s*begin (parameters|species|model)\s*$", start):
        raise ModelError(
            f"{path} is a BioNetGen file, which cannot be read. Export SBML with its "
            "writeSBML(), and load that with ",
            Argument("discrete_mass_action", True),
        )
    if re.search(r"(?m)^[\s-]*(sbml_files|model_files):", start):
        raise ModelError(
            f"{path} is a PEtab problem, and not a model; read it with jaxsim.load_petab, or give "
            "it to `jaxsim fit`"
        )
    return False
