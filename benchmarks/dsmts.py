"""Wall time of `jaxsim validate FOLDER` from a cold start, against libRoadRunner on one core."""

import argparse
import importlib.util
import json
import sys
import time
from pathlib import Path

from peers import stochastic_roadrunner
from processes import available_cores, measure, processor, run_python


def measure_roadrunner(folder, sbml_version, runs):
    """Seconds to load every case, and seconds for one replicate of every case."""
    loading = running = 0.0
    cases = sorted(Path(folder).rglob(f"*-sbml-{sbml_version or '*'}.xml"))
    for case in cases:
        text = case.with_name(case.name.rpartition("-sbml-")[0] + "-settings.txt").read_text()
        lines = (line.partition(":") for line in text.splitlines())
        settings = {name.strip(): value.strip() for name, _, value in lines}
        start, duration = float(settings["start"]), float(settings["duration"])
        began = time.perf_counter()
        simulator = stochastic_roadrunner(str(case))
        loaded = time.perf_counter()
        for _ in range(runs):
            simulator.reset()
            simulator.simulate(start, start + duration, int(settings["steps"]) + 1)
        loading += loaded - began
        running += (time.perf_counter() - loaded) / runs
    return {"cases": len(cases), "loading": loading, "running": running}


def time_jaxsim(folder, sbml_version, replicates, cores):
    began = time.perf_counter()
    command = ["-m", "jaxsim", "validate", folder, "--replicates", str(replicates)]
    if sbml_version:
        command += ["--sbml-version", sbml_version]
    finished = run_python(command, cores)
    seconds = time.perf_counter() - began
    if finished.returncode:
        sys.exit(f"jaxsim validate did not pass:\n{finished.stdout}{finished.stderr}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="cases in the SBML Test Suite's layout")
    parser.add_argument("--replicates", type=int, default=10_000)
    parser.add_argument("--sbml-version", help="such as l3v1; by default both run every version")
    parser.add_argument(
        "--peer-runs", type=int, default=100, help="libRoadRunner's runs a case, then scaled up"
    )
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(measure_roadrunner(**arguments.worker)))
        return
    if arguments.folder is None:
        parser.error("name the folder of cases")
    print(f"{arguments.replicates:,} replicates a case, {processor()}", flush=True)
    cases = {"folder": arguments.folder, "sbml_version": arguments.sbml_version}
    theirs = None
    if importlib.util.find_spec("roadrunner"):
        runs = min(arguments.peer_runs, arguments.replicates)
        peer = measure(__file__, {**cases, "runs": runs}, cores=1)
        theirs = peer["loading"] + arguments.replicates * peer["running"]
        scaled = f", scaled from {runs} runs a case" if runs < arguments.replicates else ""
        print(
            f"libRoadRunner, 1 core: {theirs:.1f} s for {peer['cases']} cases{scaled}", flush=True
        )
    else:
        print("Skipping libRoadRunner: it is not installed (pip install '.[benchmark]').")
    for cores in sorted({1, len(available_cores())}, reverse=True):
        ours = time_jaxsim(**cases, replicates=arguments.replicates, cores=cores)
        ratio = f", {ours / theirs:.2f} of libRoadRunner's time" if theirs else ""
        print(f"jaxsim, {cores} core{'s' * (cores > 1)}: {ours:.1f} s, cold{ratio}", flush=True)


if __name__ == "__main__":
    main()
