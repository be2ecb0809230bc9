"""Saves a result or a solution in the format that the file's name asks for."""

import os

from jaxsim.formats.atomic import check_destination, replacing
from jaxsim.formats.host import Run, require_one_run
from jaxsim.formats.netcdf import write_netcdf
from jaxsim.formats.tables import write_csv

WRITERS = {".csv": write_csv, ".nc": write_netcdf}


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    require_one_run(run)
    write = WRITERS[check_destination(path, WRITERS)]
    with replacing(path) as draft:
        write(run, draft)
