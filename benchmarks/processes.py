"""Measurements made in a fresh process, on a chosen number of cores."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path


def available_cores() -> list[int]:
    if not hasattr(os, "sched_getaffinity"):
        sys.exit("Pinning to cores needs Linux. Elsewhere, run benchmarks/ssa.py --no-peers.")
    return sorted(os.sched_getaffinity(0))


def run_python(arguments: list[str], cores: int | None) -> subprocess.CompletedProcess[str]:
    """Run Python on that many CPU cores, or with None on whatever JAX finds."""
    environment = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    # GillesPy2 looks for SCons on the PATH.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    chosen = available_cores()[:cores] if cores else None
    if chosen:
        environment["JAX_PLATFORMS"] = "cpu"
    return subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        # Before Python starts, since thread pools are sized when they are first used.
        preexec_fn=(lambda: os.sched_setaffinity(0, chosen)) if chosen else None,
        capture_output=True,
        text=True,
    )


def measure(script: str, request: dict, cores: int | None) -> dict:
    """Have `script --worker` answer one request."""
    finished = run_python([script, "--worker", json.dumps(request)], cores)
    if finished.returncode:
        sys.exit(f"The measurement {request} failed:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
