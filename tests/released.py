"""The runs that pin a release, and the script that saves them.

To pin one, check it out elsewhere and run this file against it:

    PYTHONPATH=CHECKOUT python tests/released.py tests/releases/COMMIT

Files in `tests/releases` are never written again. This file uses public names only.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ensembles import NETWORK, TISSUE, run
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app

TIMES = np.linspace(0, 4, 5)
FORCED = js.Network(
    {"A": 5, "B": 0},
    [
        js.Reaction("-> A", rate="k * sin(time)^2"),
        js.Reaction("A -> B", propensity=lambda t, x, p: x["A"] * jnp.interp(t, TIMES, TIMES)),
    ],
    {"k": 12.0},
)
CANCELLED = js.Network(
    {"A": 0, "I": 0},
    [
        js.Reaction("-> A", rate=20),
        js.Reaction("A -> I", rate=2, delay=1.5, then="I ->", name="remove"),
        js.Reaction("I ->", rate=0.4, cancels="remove"),
    ],
)
LOGISTIC = js.Network({"X": 2}, [js.Reaction("X -> 2 X", propensity="2 * X * (1 - X / 41)")])

# Between them they draw from every stream, in each engine, algorithm and precision.
PATHS = {
    "vilar": lambda: (js.load("vilar"), TIMES / 4, {}),
    "vilar in a table": lambda: (js.load("vilar"), TIMES / 4, {"algorithm": "table"}),
    "sir in double": lambda: (js.load("sir"), 10 * TIMES, {"precision": "double"}),
    "telegraph": lambda: (js.load("telegraph"), 100 * TIMES, {}),
    "cancelled": lambda: (CANCELLED, TIMES, {}),
    "forced and dosed": lambda: (FORCED, TIMES, {"doses": [js.Dose(1.5, "A", 7)]}),
    "logistic": lambda: (LOGISTIC, TIMES, {}),
    "tissue": lambda: (TISSUE, TIMES, {}),
}


def paths(name, seed):
    model, times, options = PATHS[name]()
    found = js.simulate(model, times, key=jax.random.key(seed), replicates=3, **options)
    counts = {each: np.asarray(found[each]) for each in found.names}
    whole = {each: values.tolist() for each, values in counts.items() if values.dtype.kind == "i"}
    return whole | {"events": found.events.tolist()}


def solution():
    times, doses = np.linspace(0, 30, 4), [js.Dose(3, "y", 0.2, every=10, count=2)]
    return js.solve(js.load("mackey_glass"), times, params={"tau": [5, 14]}, doses=doses)


RESULTS = {
    "paths": lambda: run(NETWORK, range(4)),
    "moments": lambda: run(NETWORK, range(4), save="moments", histograms={"B": 8}),
    "lattice": lambda: run(TISSUE, range(4), save="grids"),
    "solution": solution,
}


def sweep():
    grid = {"k": [3.0, 9.0], "A": [0, 30]}
    return js.sweep(NETWORK, TIMES, grid, replicates=2, key=jax.random.key(0))


def from_the_command_line(name):
    """The JSON that `jaxsim fit` or `jaxsim validate` saves."""
    commands = {
        "fit": "fit birth_death counts.csv --free death=0.01:1 --starts 2 --out saved.json",
        "validation": "validate --case birth-death --replicates 100 --report saved.json",
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("counts.csv").write_text("time,X\n5,9600\n10,8900\n20,8300\n40,6600\n")
        outcome = CliRunner().invoke(app, commands[name].split())
        assert outcome.exit_code == 0, outcome.output
        return Path("saved.json").read_text()


def readings(result):
    """Everything that a result gives by name, as nested lists."""
    found = {"times": result.times, "status": result.status}
    found |= {f"params {name}": value for name, value in result.params.items()}
    readers = {"paths": result.__getitem__}
    if not isinstance(result, js.Solution):
        found |= {"events": result.events, "key": jax.random.key_data(result.key)}
        readers |= {"mean": result.mean, "std": result.std}
        with contextlib.suppress(js.ModelError):
            found["histogram B"] = result.histogram("B").counts
    for reader, read in readers.items():
        with contextlib.suppress(js.ModelError):  # Moments have no paths.
            found |= {f"{reader} {name}": read(name) for name in result.names}
    return {name: np.asarray(values).tolist() for name, values in found.items()}


def pin(folder):
    folder.mkdir(parents=True)
    results = {name: make() for name, make in RESULTS.items()}
    for name, result in results.items():
        result.save(folder / f"{name}.nc")
    sweep().to_netcdf(folder / "sweep.nc")
    for name in ("fit", "validation"):
        (folder / f"{name}.json").write_text(from_the_command_line(name))
    expected = {
        "readings": {name: readings(result) for name, result in results.items()},
        "paths": {name: {seed: paths(name, seed) for seed in (0, 2026)} for name in PATHS},
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
