"""`jaxsim models`."""

import typer

from jaxsim.formats.bundled import bundled_models
from jaxsim.formats.python_file import run_python


def models() -> None:
    """List the bundled models."""
    files = bundled_models()
    width = max(map(len, files))
    for name, path in files.items():
        typer.echo(f"{name:<{width}}  {run_python(path)['__doc__'].splitlines()[0]}")
