"""How many of a folder of SBML models load, and whether `solve` agrees with libRoadRunner on them.

python benchmarks/biomodels.py FOLDER [--until 100] [--results FILE]

jaxsim has its default settings, and libRoadRunner tight tolerances. The error of a species is its
largest, as a share of the range that it covers. With --results, a run that was stopped goes on.
"""

import argparse
import collections
import json
import multiprocessing
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from processes import available_cores

LIMIT = 0.02
WORKERS = multiprocessing.get_context("forkserver")
WORKERS.set_forkserver_preload(["jaxsim", "libsbml", "roadrunner", "scipy.special"])


def reference(path, times, names, rtol):
    import roadrunner

    roadrunner.Logger.setLevel(roadrunner.Logger.LOG_FATAL)
    runner = roadrunner.RoadRunner(str(path))
    runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = rtol, rtol * 1e-4
    runner.integrator.maximum_num_steps = 200_000
    # It sees a trigger such as `time == 2` only if it has an output at that very time.
    stops = np.union1d(times, np.arange(0, times[-1], 0.5))
    found = np.array(runner.simulate(times=stops.tolist(), selections=names))
    return found[np.searchsorted(stops, times)]


def errors(found, expected):
    # A range below the rounding of a single float is no range.
    ranges = np.maximum(np.ptp(expected, axis=0), 1e-4 * np.abs(expected).max(0))
    return np.abs(found - expected).max(0) / np.where(ranges > 0, ranges, np.inf)


def judge(path, until, method):
    import jaxsim as js

    warnings.simplefilter("ignore")
    # Away from round numbers, since simulators differ on which side of an event an output lies.
    times = np.append(0, until * (np.arange(1, 101) - 0.0123) / 100)
    try:
        model = js.load(path)
    except js.ModelError as error:
        return {"outcome": "refused", "note": str(error)}
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            solution = js.solve(model, times, method=method)
    except (js.ModelError, js.SimulationError) as error:
        return {"outcome": "failed, and said why", "note": str(error)}
    changing = [*model.species, *model.rate_rules]
    names = [name for name in dict.fromkeys(changing) if not name.endswith("_concentration")]
    steps = {"steps": int(solution.steps)}
    try:
        rough, expected = (reference(path, times, names, rtol) for rtol in (1e-8, 1e-11))
    except RuntimeError as error:
        return {"outcome": "has no reference", "note": str(error), **steps}
    # Where the reference disagrees with itself, as for mere noise or chaos, it is no judge.
    trusted = errors(rough, expected) < LIMIT / 4
    if not (names and trusted.any()):
        return {"outcome": "has no reference", "note": "it does not converge", **steps}
    found = np.stack([np.asarray(solution[name], float) for name in names], 1)
    off = np.where(trusted, np.nan_to_num(errors(found, expected), nan=np.inf), 0)
    outcome = "agrees" if off.max() <= LIMIT else "disagrees"
    if outcome == "disagrees" and warned:
        return {"outcome": "disagrees, and warned", "note": str(warned[0].message), **steps}
    return {"outcome": outcome, "note": f"{off.max():.2g} for {names[off.argmax()]}", **steps}


def report(connection, *arguments):
    connection.send(judge(*arguments))


def in_own_process(path, arguments):
    """So that a crash or an endless solve, in either simulator, loses one model alone."""
    ours, theirs = multiprocessing.Pipe()
    worker = WORKERS.Process(target=report, args=(theirs, path, arguments.until, arguments.method))
    began = time.perf_counter()
    worker.start()
    theirs.close()
    try:
        ended = ours.poll(arguments.seconds)
        found = ours.recv() if ended else {"outcome": f"took over {arguments.seconds:g} s"}
    except EOFError:
        found = {"outcome": "crashed"}
    worker.kill()
    worker.join()
    return {
        "model": path.name,
        "note": "",
        **found,
        "seconds": round(time.perf_counter() - began, 1),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--until", type=float, default=100)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--seconds", type=float, default=120, help="the most for one model")
    parser.add_argument("--results", type=Path, help="a file with a line of JSON for each model")
    arguments = parser.parse_args()
    saved = arguments.results
    rows = list(map(json.loads, saved.read_text().splitlines())) if saved and saved.exists() else []
    done = {row["model"] for row in rows}
    paths = [path for path in sorted(arguments.folder.rglob("*.xml")) if path.name not in done]
    with ThreadPoolExecutor(len(available_cores())) as pool:
        for row in pool.map(lambda path: in_own_process(path, arguments), paths):
            rows.append(row)
            if saved:
                with saved.open("a") as file:
                    print(json.dumps(row), file=file)
    for row in rows:
        if row["outcome"] != "agrees":
            print(f"{row['model']} {row['outcome']}: {row['note'].split('. ')[0][-150:]}")
    for outcome, count in collections.Counter(row["outcome"] for row in rows).most_common():
        print(f"{count:5} {outcome}")


if __name__ == "__main__":
    main()
