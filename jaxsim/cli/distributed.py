"""`--distributed`."""

import re
from typing import Annotated

import jax
import typer

from jaxsim.model.errors import ModelError

Distributed = Annotated[
    str | None,
    typer.Option(
        metavar="auto|HOST:PORT,I/N",
        help="Share the run with other processes that are given the same options: as SLURM or "
        "Open MPI started them, or as number I, from 0, of N that meet at the address of number 0.",
    ),
]


def join_processes(given: str) -> None:
    """It must come before anything else that uses JAX."""
    found = re.fullmatch(r"(.+:\d+),(\d+)/(\d+)", given)
    if found and int(found[2]) < int(found[3]):
        jax.distributed.initialize(found[1], int(found[3]), int(found[2]))
    elif given != "auto":
        raise ModelError(
            f"--distributed needs auto, or HOST:PORT,I/N with I from 0 to N - 1, not {given!r}"
        )
    else:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise ModelError(
                f"--distributed auto found no cluster ({error}); give HOST:PORT,I/N"
            ) from None
