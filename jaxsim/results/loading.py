"""Results from their datasets and files. Only arrays and JSON are read; nothing is run."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsim.model.arguments import read_replicates
from jaxsim.model.dde import Layout
from jaxsim.model.doses import FIELDS
from jaxsim.model.errors import ModelError
from jaxsim.model.values import Array
from jaxsim.results import building, netcdf
from jaxsim.results.agents import PADDING
from jaxsim.results.base import DoseNumbers, placed_counts
from jaxsim.results.building import KeptOutputs, Replication, Setup
from jaxsim.results.migration import migrated
from jaxsim.results.names import GRIDS, NEVER, STOPPED_AT, ModelNames, pending_state
from jaxsim.results.netcdf import FORMAT_VERSION, VERSIONS, read_values, with_role
from jaxsim.results.result import LatticeResult, Result, Solution
from jaxsim.results.sums import MomentSums

if TYPE_CHECKING:
    import xarray

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def load_result(path: str | os.PathLike[str]) -> Any:
    """The `Result`, `LatticeResult` or `Solution` that was saved in a `.nc` file.

    The model is not needed, and nothing in the file is run.

    Examples:
        >>> decay = js.Network({"X": 50}, [js.Reaction("X ->", rate=1)])
        >>> js.simulate(decay, [0, 99], replicates=3, key=jax.random.key(0)).save("decay.nc")
        >>> js.load_result("decay.nc")
        <Result of 'network': 3 replicates, 2 times>
    """
    import xarray

    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"load_result takes the path of a .nc file, not {type(path).__name__}")
    path = Path(os.path.expanduser(path))
    try:
        with path.open("rb") as file:
            signature = file.read(len(_SIGNATURE))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if signature != _SIGNATURE and path.suffix.lower() == ".csv":
        raise ModelError(
            f"{path} is a table, which records neither the model nor the key; "
            "only a result that was saved as .nc can be loaded"
        )
    if signature != _SIGNATURE and path.suffix.lower() == ".json":
        raise ModelError(f"{path} is no .nc file; a population fit opens with PopulationFit.load")
    foreign = ModelError(f"{path} is not a result that jaxsim saved")
    if not _SIGNATURE.startswith(signature):
        raise foreign
    try:
        with xarray.open_dataset(
            path, engine="h5netcdf", phony_dims="sort", decode_times=False
        ) as dataset:
            if not {"format_version", "jaxsim_version"} <= dataset.attrs.keys():
                raise foreign
            if (version := dataset.attrs["format_version"]) > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has format version {version}, and this jaxsim reads up to "
                    f"{FORMAT_VERSION}; upgrade it to {dataset.attrs['jaxsim_version']} or later"
                )
            if "sweep" in dataset.attrs:
                raise ModelError(f"{path} is a sweep; read it with xarray.open_dataset")
            return from_dataset(migrated(dataset.load()))
    except ModelError:
        raise
    except (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise ModelError(
            f"{path} is cut short, damaged or edited ({type(error).__name__}: {error})"
        ) from error


def from_dataset(dataset: "xarray.Dataset") -> Result | LatticeResult | Solution:
    """The result that a dataset of today's format holds."""
    attributes = dataset.attrs
    leading = ("replicate", "member", "statistic", "histograms.time", "time")
    dataset = dataset.transpose(*(name for name in leading if name in dataset.dims), ...)
    described = json.loads(attributes["model"])
    recorded = ("model", "functions", "device", *VERSIONS)
    origin = {name: attributes[name] for name in recorded if name in attributes}
    params, varied = read_values(dataset, "parameters", "parameter")
    initial, started = read_values(dataset, "initial", "initial")
    status, outputs = dataset["status"].values, dataset["outputs_recorded"].values
    times = dataset["time"].values
    if (outputs > len(times)).any() or not status.any() and (outputs < len(times)).any():
        raise ValueError("it does not have the times that were run")
    model = ModelNames.from_file(described, origin)
    t0 = np.asarray(attributes["t0"], np.float64)
    params = {name: params[name] for name in described["parameters"]}
    setup = Setup(model, times, t0, params, initial, varied | started, _doses(dataset))
    if "key" not in attributes:
        return _solution(dataset, setup)
    drawn, kept = _replicates(dataset), _kept_outputs(dataset)
    if model.is_lattice:
        paths = with_role(dataset, "path", "moments")
        model = dataclasses.replace(
            model,
            lattice_rules=tuple(json.loads(attributes["rules"])),
            arrays=model.arrays.union(each.attrs["quantity"] for _, each in paths if each.ndim > 2),
        )
        return building.lattice_result(setup._replace(model=model), drawn, kept)
    return building.network_result(
        setup._replace(initial={name: initial[name].astype(np.int32) for name in model.species}),
        drawn,
        kept,
        algorithm=attributes["algorithm"],
        tolerance=float(attributes["tolerance"]) if "tolerance" in attributes else None,
        pending={
            label: dataset[f"initial_{name}"].values
            for name, label in zip(model.pending, model.delayed, strict=True)
            if f"initial_{name}" in dataset
        },
        stopped_at=_placed(dataset["stopped_at"].values) if _has_stops(dataset) else None,
        state=netcdf.read_state(dataset),
    )


def _has_stops(dataset: "xarray.Dataset") -> bool:
    """A model may have a quantity of that name."""
    return "stopped_at" in dataset and "role" not in dataset["stopped_at"].attrs


def _doses(dataset: "xarray.Dataset") -> tuple[DoseNumbers, ...]:
    def number(given: str | float | None) -> np.ndarray:
        if isinstance(given, str):
            return dataset[given].values
        return np.asarray(np.inf if given is None else given, np.float64)

    doses = json.loads(dataset.attrs.get("doses", "[]"))
    return tuple(
        {dose["species"]: {key: number(dose[key]) for key in (*FIELDS, "steady") if key in dose}}
        for dose in doses
    )


def _placed(array: np.ndarray) -> Array:
    """On the device, unless that would round it."""
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
    return array if narrowed else jax.device_put(array)


def _replicates(dataset: "xarray.Dataset") -> Replication:
    attributes, numbers = dataset.attrs, dataset["replicate"].values
    replicates = range(
        int(numbers[0]), int(numbers[0]) + attributes.get("replicates", len(numbers))
    )
    if not np.array_equal(numbers, np.arange(replicates.start, replicates.stop)):
        raise ValueError("it does not have the replicates that were run")
    read_replicates(replicates)
    words = jax.device_put(np.asarray(attributes["key"], np.uint32))
    key = jax.random.wrap_key_data(words, impl=attributes["key_implementation"])
    return Replication(key, replicates, attributes["precision"])


def _kept_outputs(dataset: "xarray.Dataset") -> KeptOutputs:
    arrays: dict[str, Array | MomentSums] = {}
    roles = ("path", "pending", "firings", "field", "moments", *PADDING)
    for title, variable in with_role(dataset, *roles):
        name = title if "." in title else variable.attrs["quantity"]
        moments = variable.attrs["role"] == "moments"
        arrays[name] = (
            netcdf.read_moment_sums(dataset, title) if moments else _placed(variable.values)
        )
    for _, variable in with_role(dataset, "grid"):
        arrays[GRIDS] = _placed(variable.values)
    return KeptOutputs(
        events=placed_counts(dataset["events"].values),
        status=jax.device_put(dataset["status"].values),
        recorded=jax.device_put(np.atleast_1d(dataset["outputs_recorded"].values)),
        save=dataset.attrs["save"],
        arrays=arrays,
        places=tuple((name, (name, None)) for name in arrays),
        histograms={
            variable.attrs["quantity"]: netcdf.read_histogram(dataset, title)
            for title, variable in with_role(dataset, "histogram")
        },
    )


def _solution(dataset: "xarray.Dataset", setup: Setup) -> Solution:
    attributes, leading = dataset.attrs, 1 + ("member" in dataset.dims)
    paths = {each.attrs["quantity"]: each.values for _, each in with_role(dataset, "path")}
    names = set(paths)
    for index, (_, each) in enumerate(with_role(dataset, "pending")):
        paths[pending_state(index)] = each.values
    if _has_stops(dataset):
        stop = dataset["stopped_at"].clip(max=NEVER).values[..., None]
        paths[STOPPED_AT] = np.repeat(stop, dataset.sizes["time"], -1)
    columns = Layout(tuple((name, each.shape[leading:]) for name, each in paths.items()))
    flat = [each.reshape(*each.shape[:leading], -1) for each in paths.values()]
    return building.solution(
        setup,
        values=_placed(np.concatenate(flat, -1)),
        columns=columns,
        internal=frozenset(paths.keys() - names),
        observed=tuple(name for name in paths if name in setup.model.rules),
        status=jax.device_put(dataset["status"].values),
        steps=jax.device_put(dataset["steps"].values),
        recorded=jax.device_put(dataset["outputs_recorded"].values),
        is_batch="member" in dataset.dims,
        method=attributes["method"],
        tolerances=[np.asarray(attributes[name]) for name in ("rtol", "atol", "max_step")],
    )
