"""The arrays of a result or a solution on the host, named for tables, datasets and plots."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsim.model.dde import DDE
from jaxsim.model.definition import Definition
from jaxsim.model.errors import ModelError
from jaxsim.model.lattice.definition import TALLIES
from jaxsim.model.lattice.model import Model
from jaxsim.model.values import as_numbers, is_traced
from jaxsim.results.arrays import Census, Curves, Trajectories
from jaxsim.results.base import Outputs, part_of
from jaxsim.results.names import PENDING, dotted_names, firing_names, pending_state, unused_name

Ensemble = Trajectories | Census
Run = Ensemble | Curves

MOST_QUANTITIES_SHOWN = 12
_LONGEST_NAME = 220  # bytes, which leaves room for `initial_` and an axis' number


def has_rows(run: Run) -> bool:
    """Whether its arrays have a leading axis of replicates or members."""
    return isinstance(run, Ensemble) or any(run._rows)


def row_name(run: Run) -> str:
    return "replicate" if isinstance(run, Ensemble) else "member"


def row_numbers(run: Run) -> np.ndarray:
    first = run.replicates.start if isinstance(run, Outputs) else 0
    return np.arange(first, first + run.status.size)


def saves_moments(run: Run) -> bool:
    return isinstance(run, Outputs) and run._save == "moments"


def initial_of(run: Run) -> Mapping[str, Any]:
    return run.initial if isinstance(run, Trajectories) else run._initial


def require_one_run(run: Run) -> None:
    if is_traced(run):
        raise ModelError(
            "a result cannot be saved, merged or plotted inside jit, grad or vmap; return it first"
        )
    if run.status.ndim != has_rows(run):
        raise ModelError(
            "this result has extra leading axes from vmap; "
            "pick one with jax.tree.map(lambda array: array[i], result)"
        )


def host_times(run: Run) -> np.ndarray:
    return as_numbers(run.times, "times")


def host_status(run: Run) -> np.ndarray:
    return np.atleast_1d(run.status)


def model_of(run: Run) -> Definition | DDE | Model:
    if isinstance(run, Trajectories):
        return run._definition
    return run._model if isinstance(run._model, DDE | Model) else run._model._definition


def delayed_labels(model: Definition | DDE | Model) -> list[str]:
    return [channel.label for channel in model.delayed] if isinstance(model, Definition) else []


def pending_names(model: Definition | DDE | Model) -> list[str]:
    """What each delayed reaction's pending count is called, such as `pending.A_to_B`."""
    return dotted_names(PENDING, delayed_labels(model))


def count_names(run: Ensemble) -> Collection[str]:
    """The quantities that are whole numbers."""
    if isinstance(run, Census):
        return (*run.kinds, *TALLIES, *firing_names(run._rules).values())
    return (*run._definition.species, *pending_names(run._definition))


def saved_names(run: Run) -> list[str]:
    """The quantities that a table holds, which leaves out a lattice's fields."""
    if isinstance(run, Census):
        return [name for name in run.names if name not in run._model.fields]
    return [*run.names, *pending_names(model_of(run))]


def host_paths(run: Run, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each quantity as `(rows, times)` and then any axes of its own. One member is one row."""
    if isinstance(run, Curves):
        return _host_curves(run, names)
    if saves_moments(run):
        return {name: np.asarray(run[name]) for name in names}
    # Sliced on the host, which compiles nothing and keeps a loaded result's precision.
    needed = {run._kept[name][0] for name in names if name in run._kept}
    arrays = {group: np.asarray(run._arrays[group]) for group in needed}
    return {
        name: part_of(arrays, run._kept[name]) if name in run._kept else np.asarray(run[name])
        for name in names
    }


def host_statistics(run: Ensemble, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each quantity's mean, standard deviation, lowest and highest value: `(4, times, ...)`."""
    if saves_moments(run):
        return {name: np.array(run._statistics(name), np.float64) for name in names}
    valid, found = np.asarray(run._valid()).all(0), {}
    for name, paths in host_paths(run, names).items():
        with np.errstate(invalid="ignore"):
            each = paths.mean(0, np.float64), paths.std(0, np.float64), paths.min(0), paths.max(0)
        found[name] = np.array(each)
        found[name][:, ~valid] = np.nan
    return found


def _host_curves(run: Curves, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Sliced on the host, which keeps double precision whatever JAX is set to by now."""
    values, layout = np.asarray(run._values), run._columns
    columns = {name: name for name in run.names}
    for index, name in enumerate(pending_names(model_of(run))):
        columns[name] = pending_state(index)
    shapes, found = dict(layout.shapes), {}
    for name in names:
        if name in columns:
            part = values[..., layout.span(columns[name])]
            paths = part.reshape(values.shape[:-1] + shapes[columns[name]])
        else:
            paths = np.asarray(run[name])
        found[name] = paths if has_rows(run) else paths[None]
    return found


def elements(name: str, paths: np.ndarray) -> dict[str, np.ndarray]:
    """A quantity as `(rows, times)` arrays: itself, or `x[0]`, `x[1]` and so on for an array."""
    return {
        name + "".join(f"[{each}]" for each in index): paths[..., *index]
        for index in np.ndindex(paths.shape[2:])
    }


def stored_names(run: Run) -> dict[str, str]:
    """What each quantity and parameter is called, the same in all of a run's files."""
    tally = "events" if isinstance(run, Ensemble) else "steps"
    reserved = {row_name(run), "time", "status", tally, "outputs_recorded"}
    reserved |= {"statistic"} if saves_moments(run) else set()
    dotted = [*pending_names(model_of(run)), *(run._kept if isinstance(run, Outputs) else ())]
    safe = {name: _safe_name(name) for name in (*run.names, *run.params, *initial_of(run))}
    # Names that need no change choose first, and so keep their spelling.
    stored = {name: name for name in safe if safe[name] == name and name not in reserved}
    taken = {*stored, *reserved}
    for name in safe:
        if name not in stored:
            stored[name] = unused_name(safe[name], taken)
            taken.add(stored[name])
    return stored | {name: name for name in dotted if "." in name}


def _safe_name(name: str) -> str:
    """A DDE's names are any text. This is a NetCDF name, and no formula to a spreadsheet."""
    # Some spreadsheets start a new cell at a semicolon.
    kept = "".join(each if each.isprintable() and each not in "/;" else "_" for each in name)
    kept = unicodedata.normalize("NFC", kept).encode()[:_LONGEST_NAME].decode(errors="ignore")
    return re.sub(r"^(?!\w)| $", "_", kept)


def shown_names(run: Run) -> tuple[str, ...]:
    """The quantities that a plot or a summary has room for."""
    if isinstance(run, Census):
        state = [name for name, start in run._model.state.items() if not np.ndim(start)]
        return (*filter(run.__contains__, run.kinds), *state)[:MOST_QUANTITIES_SHOWN]
    if len(run.names) <= MOST_QUANTITIES_SHOWN:
        return run.names
    # A large model's derived outputs say more than its first few species.
    if isinstance(run, Trajectories):
        derived = tuple(name for name in run.names if name in run._definition.rules)
    else:
        derived = run._task.problem.observed.names
    return tuple(dict.fromkeys([*derived, *run.names]))[:MOST_QUANTITIES_SHOWN]
