"""The datasets of runs, rearranged by parameter set."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsim.ensemble.names import CONCENTRATION, unused_name
from jaxsim.ensemble.statistics import Statistics
from jaxsim.formats import host
from jaxsim.sweeping.sets import Sets

if TYPE_CHECKING:
    import xarray

STATISTICS = Statistics._fields
_RESERVED = ("set", "replicate_number", "statistic")
_INPUTS = ("parameter", "initial")


def by_set(result: Any, count: int) -> "xarray.Dataset":
    """A run of `count` sets, with `set` first wherever they can differ."""
    import xarray

    data = result.to_xarray()
    for name in _RESERVED:
        if name in data.data_vars:
            data = data.rename({name: unused_name(name, {*data.variables, *_RESERVED})})
    variables: dict[Any, Any] = {}
    for name, variable in data.data_vars.items():
        role, axes, values = variable.attrs.get("role"), variable.dims, variable.values
        if axes[:1] == ("replicate",):
            axes, values = ("set", *axes), values.reshape(count, -1, *values.shape[1:])
            if role in _INPUTS:
                axes, values = ("set", *axes[2:]), values[:, 0]
        elif role in ("moments", "histogram") or name == "outputs_recorded":
            axes, values = ("set", *axes), values[None]
        # Only a set that runs alone has these.
        if role != "sums" and not str(name).startswith(CONCENTRATION):
            variables[name] = (axes, values, variable.attrs)
    used = {axis for axes, _, _ in variables.values() for axis in axes}
    coordinates = {name: each for name, each in data.coords.items() if used >= set(each.dims)}
    coordinates["replicate"] = np.arange(replicates := data.sizes["replicate"] // count)
    return xarray.Dataset(variables, coordinates, data.attrs | {"replicates": replicates})


def moments_of(paths: "xarray.Dataset") -> "xarray.Dataset":
    """What `by_set` gives for a run that kept only moments."""
    data = paths.assign_coords(statistic=list(STATISTICS)).assign_attrs(save="moments")
    recorded = paths["outputs_recorded"].values.min(axis=1)
    data["outputs_recorded"] = ("set", recorded)
    failed = np.arange(paths.sizes["time"])[None] >= recorded[:, None]
    for name, variable in paths.data_vars.items():
        if variable.dims[:3] == ("set", "replicate", "time"):
            values = variable.values.astype(np.float64)
            with np.errstate(invalid="ignore"):
                found = np.stack([getattr(values, each)(axis=1) for each in STATISTICS])
            found[:, failed] = np.nan
            axes = ("set", "statistic", *variable.dims[2:])
            data[name] = (axes, found.swapaxes(0, 1), variable.attrs | {"role": "moments"})
    return data


def joined(parts: Iterable["xarray.Dataset"]) -> "xarray.Dataset":
    import xarray

    return xarray.concat(
        list(parts), "set", data_vars="minimal", coords="minimal", compat="override", join="exact"
    )


def swept_titles(data: "xarray.Dataset", sets: Sets) -> dict[str, str]:
    """What the dataset calls each swept name, such as `initial_X` for a species."""
    titles = {
        variable.attrs["quantity"]: str(title)
        for title, variable in data.variables.items()
        if variable.attrs.get("role") in _INPUTS
    }
    return {name: titles[name] for name in sets.values}


def labelled(data: "xarray.Dataset", sets: Sets) -> "xarray.Dataset":
    """All of a sweep's rows, with what tells them apart as coordinates."""
    inputs = [name for name, each in data.data_vars.items() if each.attrs.get("role") in _INPUTS]
    numbers = np.arange(len(sets) * data.sizes["replicate"]).reshape(len(sets), -1)
    data = data.drop_encoding().set_coords(inputs)
    data = data.assign_coords(
        set=np.arange(len(sets)), replicate_number=(("set", "replicate"), numbers)
    )
    for title, labels in sets.labels.items():
        taken = {*map(str, data.variables), *map(str, data.dims), *_RESERVED}
        name = unused_name(host._safe_name(title), taken)
        data = data.assign_coords({name: ("set", labels, {"role": "label"})})
    about = {"names": list(swept_titles(data, sets).values()), "grid": bool(sets.axes)}
    return data.assign_attrs(sweep=json.dumps(about | {"notes": list(sets.notes)}))


def as_grid(data: "xarray.Dataset", sets: Sets) -> "xarray.Dataset":
    """With a dimension for each name in place of `set`, if the sets are a grid."""
    import xarray

    if not sets.axes:
        return data
    titles, shape = list(swept_titles(data, sets).values()), tuple(map(len, sets.axes.values()))
    variables: dict[Any, Any] = {}
    for name, variable in data.variables.items():
        axes, values = variable.dims, variable.values
        if axes[:1] == ("set",):
            axes, values = (*titles, *axes[1:]), values.reshape(*shape, *values.shape[1:])
        if name in titles:
            axes, values = (name,), values[*(slice(None) if t == name else 0 for t in titles)]
        variables[name] = (axes, values, variable.attrs)
    coordinates = {name: variables.pop(name) for name in data.coords}
    return xarray.Dataset(variables, coordinates, data.attrs)
