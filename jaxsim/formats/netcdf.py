"""Results as xarray datasets and NetCDF files, with all that is needed to repeat the run."""

import json
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jaxlib
import numpy as np

from jaxsim.ensemble.outputs import Outputs
from jaxsim.ensemble.status import Status
from jaxsim.formats.host import host_paths, host_times, pending_names, stored_names, unused_name
from jaxsim.model.definition import Channel, Definition
from jaxsim.model.expression import Expression
from jaxsim.version import __version__

if TYPE_CHECKING:
    import xarray

# Raise it when a reader of older files would misread a new one.
FORMAT_VERSION = 1


def write_netcdf(run: Outputs, path: Path) -> None:
    to_dataset(run).to_netcdf(path, engine="h5netcdf")


def to_dataset(run: Outputs) -> "xarray.Dataset":
    import xarray

    status = np.asarray(run.status)
    meanings = {
        "flag_values": np.array(list(Status), status.dtype),
        "flag_meanings": " ".join(member.name.lower() for member in Status),
    }
    doses, varying_doses = _doses(run)
    variables: dict[str, Any] = {
        **_quantities(run),
        **_pending(run),
        **varying_doses,
        "status": ("replicate", status, meanings),
        "events": ("replicate", np.asarray(run.events)),
        "outputs_recorded": ("replicate", np.asarray(run._recorded)),
    }
    coordinates = {"replicate": np.arange(len(status)), "time": host_times(run)}
    attributes = _attributes(run) | ({"doses": _json(doses)} if doses else {})
    return xarray.Dataset(variables, coordinates, attributes)


def _quantities(run: Outputs) -> dict[str, Any]:
    """Every path, and every starting value that differs by replicate."""
    stored = stored_names([*run.names, *run.params])
    variables: dict[str, Any] = {
        stored[name]: (("replicate", "time"), paths, {"quantity": name, "role": "path"})
        for name, paths in host_paths(run, run.names).items()
    }
    taken = set(stored.values())
    for role, values in (("parameter", run.params), ("initial", run.initial)):
        for name in sorted(run._batched.intersection(values)):
            title = unused_name(f"initial_{name}", taken) if name in run.names else stored[name]
            array = np.asarray(values[name])
            axes = [unused_name(f"{title}_axis_{axis}", taken) for axis in range(1, array.ndim)]
            variables[title] = (("replicate", *axes), array, {"quantity": name, "role": role})
            taken.update([title, *axes])
    return variables


def _pending(run: Outputs) -> dict[str, Any]:
    """Each delayed reaction's pending count, and the completion times that it started with."""
    variables: dict[str, Any] = {}
    counts = host_paths(run, pending_names(run._definition))
    for channel, (name, paths) in zip(run._definition.delayed, counts.items(), strict=True):
        about = {"quantity": channel.label}
        variables[name] = (("replicate", "time"), paths, about | {"role": "pending"})
        times = np.asarray(run._pending.get(channel.label, ()))
        if times.size:
            axes = ("replicate", f"initial_{name}.entry")[-times.ndim :]
            variables[f"initial_{name}"] = (axes, times, about | {"role": "initial_pending"})
    return variables


def _doses(run: Outputs) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each dose's arguments, in which a number that differs by replicate names its variable."""
    doses, variables = [], {}
    for index, ((species, numbers),) in enumerate(dose.items() for dose in run._doses):
        dose: dict[str, Any] = {"species": species}
        for field in ("time", "amount", "every", "count"):
            array = np.asarray(numbers[field])
            if array.ndim:
                dose[field] = title = f"dose.{index}.{field}"
                variables[title] = ("replicate", array, {"quantity": species, "role": "dose"})
            else:
                dose[field] = None if field == "count" and array == np.inf else array
        doses.append(dose)
    return doses, variables


def _attributes(run: Outputs) -> dict[str, Any]:
    def shared(values: Any) -> str:
        return _json({name: value for name, value in values.items() if name not in run._batched})

    return {
        "format_version": FORMAT_VERSION,
        "model_name": run._definition.name,
        "model": _json(describe(run._definition)),
        "parameters": shared(run.params),
        "initial": shared(run.initial),
        "key": np.asarray(jax.random.key_data(run.key)),
        "key_implementation": str(jax.random.key_impl(run.key)),
        "t0": float(run.t0),
        "precision": run.precision,
        "device": jax.default_backend(),
        "jaxsim_version": __version__,
        "jax_version": jax.__version__,
        "jaxlib_version": jaxlib.__version__,
        "numpy_version": np.__version__,
        "python_version": platform.python_version(),
    }


def describe(definition: Definition) -> dict[str, Any]:
    """The model as declared. Keys are spelled out, so that renaming a field changes no file."""
    return {
        "name": definition.name,
        "species": {name: definition.start[name] for name in definition.species},
        "parameters": {name: definition.start[name] for name in definition.parameters},
        "rules": {name: definition.start[name] for name in definition.rules},
        **({"rate_rules": dict(definition.rate_rules)} if definition.rate_rules else {}),
        "reactions": [_describe_reaction(channel) for channel in definition.channels],
        "events": [
            {
                "name": trigger.label,
                "trigger": trigger.condition,
                "assign": dict(trigger.assignments),
                "fires_at_start": trigger.fires_at_start,
                "persistent": trigger.persistent,
                "values_from_trigger": trigger.values_from_trigger,
            }
            for trigger in definition.triggers
        ],
        "compartments": dict(definition.compartments),
        "discrete_mass_action": definition.discrete_mass_action,
    }


def _describe_reaction(channel: Channel) -> dict[str, Any]:
    description: dict[str, Any] = {
        "name": channel.label,
        "reactants": dict(channel.reactants),
        "change": dict(channel.change),
        "rate" if channel.mass_action else "propensity": channel.law,
    }
    if channel.delay is not None:
        description |= {"delay": channel.delay, "completion": dict(channel.completion)}
    if channel.cancels is not None:
        description["cancels"] = channel.cancels
    return description


def _json(content: Any) -> str:
    def plain(value: Any) -> Any:
        return str(value) if isinstance(value, Expression) else np.asarray(value).tolist()

    return json.dumps(content, default=plain)
