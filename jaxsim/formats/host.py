"""A result's arrays on the host, named for tables, datasets and plots."""

import re
from collections.abc import Collection, Sequence

import jax
import numpy as np

from jaxsim.ensemble.outputs import Outputs
from jaxsim.model.definition import Definition
from jaxsim.model.errors import ModelError
from jaxsim.model.values import as_numbers, is_traced

# The same in every format, so that a quantity has one name in all of a run's files.
RESERVED_NAMES = ("replicate", "time", "status", "events", "outputs_recorded")
MOST_QUANTITIES_SHOWN = 12
_LONGEST_LABEL = 60  # characters of up to four bytes; a NetCDF name may have 256 bytes


def require_one_ensemble(run: Outputs) -> None:
    if is_traced(run.status):
        raise ModelError("a result cannot be saved or plotted inside jit or vmap; return it first")
    if run.status.ndim != 1:
        raise ModelError(
            "this result has extra leading axes from vmap; "
            "pick one ensemble with jax.tree.map(lambda array: array[i], result)"
        )


def host_times(run: Outputs) -> np.ndarray:
    return as_numbers(run.times, "times")


def pending_names(definition: Definition) -> list[str]:
    """What each delayed reaction's pending count is called, such as `pending.A_to_B`.

    No name in a model can have a dot, so these clash with none.
    """
    labels = [channel.label for channel in definition.delayed]
    words = [
        "_".join(re.findall(r"\w+", label.replace("->", " to ")))[:_LONGEST_LABEL]
        for label in labels
    ]
    names: dict[int, str] = {}
    # Labels that needed no change choose first, and so keep their spelling.
    for index in sorted(range(len(labels)), key=lambda index: words[index] != labels[index]):
        names[index] = unused_name(f"pending.{words[index]}", names.values())
    return [names[index] for index in range(len(labels))]


def count_columns(definition: Definition) -> dict[str, int]:
    """Where each species and each pending count is in a result's array of counts."""
    names = [*definition.species, *pending_names(definition)]
    return {name: column for column, name in enumerate(names)}


def device_paths(run: Outputs, name: str) -> jax.Array:
    """`run[name]`, for a pending count as well."""
    columns = count_columns(run._definition)
    return run._counts[..., columns[name]] if name in columns else run[name]


def saved_names(run: Outputs) -> list[str]:
    return [*run.names, *pending_names(run._definition)]


def host_paths(run: Outputs, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each quantity as `(replicates, times)`. Counts are views of one array."""
    counts = np.asarray(run._counts)
    columns = count_columns(run._definition)
    return {
        name: counts[..., columns[name]] if name in columns else np.asarray(run[name])
        for name in names
    }


def unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def stored_names(names: Sequence[str]) -> dict[str, str]:
    """What each quantity is called in files: underscores follow a name that files reserve."""
    taken = {*names, *RESERVED_NAMES}
    return {name: unused_name(name, taken) if name in RESERVED_NAMES else name for name in names}


def shown_names(run: Outputs) -> tuple[str, ...]:
    """The quantities that a plot or a summary has room for."""
    if len(run.names) <= MOST_QUANTITIES_SHOWN:
        return run.names
    # A large network's rules are its observables, and say more than its first few species.
    return tuple(dict.fromkeys([*run._definition.rules, *run.names]))[:MOST_QUANTITIES_SHOWN]
