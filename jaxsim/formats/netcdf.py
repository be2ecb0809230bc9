"""Results as xarray datasets and NetCDF files, with all that is needed to repeat the run."""

import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jaxlib
import numpy as np

from jaxsim.dde.curves import Curves
from jaxsim.ensemble.outputs import Outputs
from jaxsim.ensemble.status import Status
from jaxsim.formats import host
from jaxsim.formats.descriptions import describe
from jaxsim.formats.host import Run, host_paths, row_name, unused_name
from jaxsim.lattice.census import Census
from jaxsim.model.dose import FIELDS
from jaxsim.model.expression import Expression
from jaxsim.model.values import as_numbers
from jaxsim.version import __version__

if TYPE_CHECKING:
    import xarray

# Raise it when a reader of older files would misread a new one.
FORMAT_VERSION = 1


def write_netcdf(run: Run, path: Path) -> None:
    to_dataset(run).to_netcdf(path, engine="h5netcdf")


def to_dataset(run: Run) -> "xarray.Dataset":
    import xarray

    host.require_one_run(run)
    row, status = row_name(run), host.host_status(run)
    tally = {"events": run.events} if isinstance(run, host.Ensemble) else {"steps": run.steps}
    tally["outputs_recorded"] = run._recorded
    meanings = {
        "flag_values": np.array(list(Status), status.dtype),
        "flag_meanings": " ".join(member.name.lower() for member in Status),
    }
    quantities = _quantities(run)
    doses, varying_doses = _doses(run, quantities)
    variables: dict[str, Any] = {
        **quantities,
        **(_sites(run, quantities) if isinstance(run, Census) else _pending(run)),
        **varying_doses,
        "status": (row, status, meanings),
        **{name: (row, np.atleast_1d(values)) for name, values in tally.items()},
    }
    coordinates = {row: np.arange(len(status)), "time": host.host_times(run)}
    attributes = _attributes(run) | ({"doses": _json(doses)} if doses else {})
    dataset = xarray.Dataset(variables, coordinates, attributes)
    return dataset if host.has_rows(run) else dataset.squeeze(row, drop=True)


def _initial(run: Run) -> Mapping[str, Any]:
    return run.initial if isinstance(run, Outputs) else run._initial


def _quantities(run: Run) -> dict[str, Any]:
    """Every path, and every starting value that differs by replicate or member."""
    stored, variables = host.stored_names(run), {}
    taken = set(stored.values())

    def add(title: str, leading: tuple[str, ...], array: np.ndarray, name: str, role: str) -> None:
        own = range(1, 1 + array.ndim - len(leading))
        axes = [unused_name(f"{title}_axis_{axis}", taken) for axis in own]
        variables[title] = ((*leading, *axes), array, {"quantity": _text(name), "role": role})
        taken.update([title, *axes])

    tabled = host.saved_names(run)
    for name, paths in host_paths(run, [name for name in run.names if name in tabled]).items():
        add(stored[name], (row_name(run), "time"), paths, name, "path")
    for role, values in (("parameter", run.params), ("initial", _initial(run))):
        for name in sorted(run._batched.intersection(values)):
            title = stored[name]
            title = unused_name(f"initial_{title}", taken) if name in run.names else title
            add(title, (row_name(run),), np.asarray(values[name]), name, role)
    return variables


def _sites(run: Census, others: Mapping[str, Any]) -> dict[str, Any]:
    """The grids, the fields and the obstacles, if the grids were kept."""
    if "grids" not in run._outputs:
        return {}
    stored, grid = host.stored_names(run), run._model.grid
    taken = {*others, *stored.values()}
    axes = [unused_name(axis, taken) for axis in "xyz"[: len(grid.shape)]]
    dimensions, grids = ("replicate", "time", *axes), np.asarray(run.grids)
    meanings = {
        "flag_values": np.arange(1 + len(run.kinds), dtype=grids.dtype),
        "flag_meanings": " ".join(["empty", *run.kinds]),
    }
    return {
        unused_name("grid", taken): (dimensions, grids, meanings | {"role": "grid"}),
        unused_name("obstacles", taken): (axes, grid.obstacles, {"role": "obstacles"}),
        **{
            stored[name]: (dimensions, values, {"quantity": name, "role": "field"})
            for name, values in host_paths(run, list(run._model.fields)).items()
        },
    }


def _pending(run: Outputs | Curves) -> dict[str, Any]:
    """Each delayed reaction's pending count, and the completion times that it started with."""
    variables: dict[str, Any] = {}
    model = host.model_of(run)
    counts = host_paths(run, host.pending_names(model))
    for label, (name, paths) in zip(host.delayed_labels(model), counts.items(), strict=True):
        about = {"quantity": label}
        variables[name] = ((row_name(run), "time"), paths, about | {"role": "pending"})
        times = np.asarray(run._pending.get(label, ()) if isinstance(run, Outputs) else ())
        if times.size:
            axes = ("replicate", f"initial_{name}.entry")[-times.ndim :]
            variables[f"initial_{name}"] = (axes, times, about | {"role": "initial_pending"})
    return variables


def _doses(run: Run, taken: Mapping[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each dose's arguments, in which a number that differs by row names its variable."""
    doses, variables = [], {}
    given = () if isinstance(run, Census) else run._doses
    for index, ((species, numbers),) in enumerate(dose.items() for dose in given):
        dose: dict[str, Any] = {"species": species}
        for field in FIELDS:
            array = np.asarray(numbers[field])
            if array.ndim:
                dose[field] = title = unused_name(f"dose.{index}.{field}", taken)
                variables[title] = (
                    row_name(run),
                    array,
                    {"quantity": _text(species), "role": "dose"},
                )
            else:
                dose[field] = None if field == "count" and array == np.inf else array
        doses.append(dose)
    return doses, variables


def _attributes(run: Run) -> dict[str, Any]:
    def shared(values: Any) -> str:
        return _json({name: value for name, value in values.items() if name not in run._batched})

    model = host.model_of(run)
    return {
        "format_version": FORMAT_VERSION,
        "model_name": _text(model.name),
        "model": _json(describe(model)),
        "parameters": shared(run.params),
        "initial": shared(_initial(run)),
        "t0": float(run.t0),
        **(_sampling(run) if isinstance(run, host.Ensemble) else _solving(run)),
        "device": jax.default_backend(),
        "jaxsim_version": __version__,
        "jax_version": jax.__version__,
        "jaxlib_version": jaxlib.__version__,
        "numpy_version": np.__version__,
        "python_version": platform.python_version(),
    }


def _sampling(run: host.Ensemble) -> dict[str, Any]:
    return {
        "key": np.asarray(jax.random.key_data(run.key)),
        "key_implementation": str(jax.random.key_impl(run.key)),
        "precision": run.precision,
    }


def _solving(run: Curves) -> dict[str, Any]:
    settings = zip(("rtol", "atol", "max_step"), run._inputs.settings, strict=True)
    return {
        "method": "stiff" if run._task.stiff else "explicit",
        **{name: float(as_numbers(value, name)) for name, value in settings},
        "precision": "double" if run._task.problem.dtype == np.float64 else "single",
    }


def _text(name: str) -> str:
    """Escaped if need be, since HDF5 cannot hold every character."""
    return name if name.isprintable() else repr(name)[1:-1]


def _json(content: Any) -> str:
    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, Expression) else np.asarray(value).tolist()

    return json.dumps(content, default=plain)
