"""Saves a result or a solution in the format that the file's name asks for."""

import os

from jaxsim.results.atomic import check_destination, replacing
from jaxsim.results.csv import write_csv
from jaxsim.results.host import Run, require_one_run
from jaxsim.results.netcdf import write_netcdf

WRITERS = {".csv": write_csv, ".nc": write_netcdf}


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    require_one_run(run)
    write = WRITERS[check_destination(path, WRITERS)]
    with replacing(path) as draft:
        write(run, draft)
