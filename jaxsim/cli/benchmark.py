"""`jaxsim benchmark`."""

import time
from typing import Annotated, NamedTuple

import jax
import numpy as np
import typer

from jaxsim import __version__
from jaxsim.backend.compilers import Compiler
from jaxsim.backend.devices import cores, default_device
from jaxsim.backend.kernels import compilers_used, disagreement, imposing, on_host_if_asked
from jaxsim.cli.errors import FAILED
from jaxsim.cli.workloads import WORKLOADS, Workload
from jaxsim.model.errors import describe_unknown
from jaxsim.validation import validate

_CASES = ["birth-death", "dimerization", "delayed-telegraph", "cancellation", "mackey-glass"]
_FORMS = {
    Compiler.NVRTC: "kernels compiled by NVRTC",
    Compiler.HOST: "a GPU's kernels, compiled for the host",
    None: "no GPU kernel",
}
_MOST_GROWTH = 64  # of the number of replicates
_TOLERANCE = 1e-3  # A solve's two forms may take different steps, or use different methods.


class Speed(NamedTuple):
    per_second: float  # of the workload's unit
    first_call: float  # seconds, mostly compilation
    in_a_kernel: bool
    results: np.ndarray  # of the first call


def benchmark(
    seconds: Annotated[
        float, typer.Option(min=0, help="Use more replicates until a run takes about this long.")
    ] = 1.0,
    only: Annotated[
        list[str] | None,
        typer.Option(help=f"Time this alone; may be repeated. One of {', '.join(WORKLOADS)}."),
    ] = None,
) -> None:
    """Check this device against exact answers. Time each kernel, and compare it with XLA's form."""
    for name in only or ():
        if name not in WORKLOADS:
            raise typer.BadParameter(describe_unknown("work", name, WORKLOADS), param_hint="--only")
    with on_host_if_asked():
        device = default_device()
        count = f"{cores()} cores" if device.platform == "cpu" else jax.local_device_count()
        typer.echo(f"jaxsim {__version__}, JAX {jax.__version__}")
        typer.echo(f"Device: {device.device_kind} ({count})\n")
        # Named, or the small cases would be moved to the CPU.
        with jax.default_device(device), compilers_used() as used:
            report = validate(key=jax.random.key(0), cases=_CASES)
        forms = "; ".join(words for compiler, words in _FORMS.items() if compiler in used)
        typer.echo(f"{report}\nForm checked: {forms}\n")
        typer.echo(f"{'':9}{'a second':>9}{'':11}{'first call':>10}{'times XLA':>11}  GPU kernel")
        agreed = [_report(name, seconds) for name in only or WORKLOADS]
    if not (report.passed and all(agreed)):
        raise typer.Exit(FAILED)


def _report(name: str, seconds: float) -> bool:
    """Print a workload's row, and say whether its kernel, if it has one, is right."""
    work, ratio, verdict, difference = WORKLOADS[name], "", "none", None
    found = measure(work, seconds)
    if found.in_a_kernel:
        with imposing(None):
            plain = measure(work, seconds)
        difference = disagreement(found.results, plain.results, _TOLERANCE)
        ratio, verdict = f"{found.per_second / plain.per_second:.1f}", difference or "agrees"
    speed = f"{found.per_second:9.2e} {work.unit:10}{found.first_call:8.1f} s"
    typer.echo(f"{name:9}{speed}{ratio:>11}  {verdict}")
    return difference is None


def measure(work: Workload, seconds: float) -> Speed:
    """The speed of a run that takes about so many seconds, once it has been compiled."""
    fewest = work.fewest[default_device().platform != "cpu"]
    with compilers_used() as used:
        first_call, _, results = _timed(work, fewest)
    elapsed, units, _ = _timed(work, fewest)
    if (growth := min(2 ** int(np.log2(max(seconds / elapsed, 1))), _MOST_GROWTH)) > 1:
        _timed(work, growth * fewest)  # which compiles it
        elapsed, units, _ = _timed(work, growth * fewest)
    return Speed(units / elapsed, first_call, bool(used - {None}), results)


def _timed(work: Workload, replicates: int) -> tuple[float, float, np.ndarray]:
    began = time.perf_counter()
    results, units = map(np.asarray, work.run(replicates))
    return time.perf_counter() - began, units.sum(dtype=float), results
