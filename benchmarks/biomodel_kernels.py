"""Whether each of a folder of SBML models gets a GPU kernel, and how long that takes to compile.

python benchmarks/biomodel_kernels.py FOLDER [--only 444 540] [--modes plain reverse] [--check]

It needs pip install '.[nvrtc]', and no card. Derivatives are by every parameter. Seconds are CPU
time to write the kernel, and for NVRTC and ptxas to compile it for an H100. With --check it is
also run on the host, and the difference from XLA's form is given as a share of the largest value.
"""

import argparse
import functools
import os
import time
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from gpu_kernels import arguments_of
from h100 import assembled

import jaxsim as js
from jaxsim.backend import compilers, kernels
from jaxsim.backend.compilers import Compiler
from jaxsim.dde import batches

MODES = ("plain", "forward", "reverse")
MOST_SECONDS, TOLERANCE = 15, 1e-4


def computation(model, mode, until):
    """The values; or the gradient of a sum of them, by the logarithm of each parameter."""
    times = until * (np.arange(1, 6) - 0.0123) / 5
    names = [name for name, value in model.params.items() if isinstance(value, float | int)]
    usual = np.array([model.params[name] for name in names], float)

    def values(factors):
        params = dict(zip(names, usual * factors, strict=True))
        options = {} if mode == "plain" else {"gradient": mode}
        return js.solve(model, times, params=params, **options)._values

    def total(factors):
        found = values(factors)
        return jnp.sum(found / (jax.lax.stop_gradient(jnp.abs(found).max(0, keepdims=True)) + 1e-6))

    return lambda: (values if mode == "plain" else jax.grad(total))(np.ones(len(names)))


def cpu_seconds():
    return time.process_time() + sum(os.times()[2:4])


def compiled(compute, mode):
    """The figures of the kernel that this mode is about."""

    def up_to_derivative(work, chunk, *_):
        """Reverse mode first solves the model, of which only the shapes are needed here."""
        if mode == "plain" or work.structure[1].wanted:
            raise InterruptedError
        job = work.job(False, 1)
        return job.finish(job.begin(chunk))

    work, chunk, *_ = arguments_of(
        batches, "run_job", jax.jit(lambda: compute()).lower, up_to_derivative
    )
    if work.structure[0].compiler is None or bool(work.structure[1].wanted) == (mode == "plain"):
        raise compilers.CompilerError("no kernel was tried")
    chunk = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), chunk)
    job, began = work.job(False, 1), cpu_seconds()
    with mock.patch.object(compilers, "ptx_of", return_value="") as stand_in:
        carry = jax.eval_shape(job.begin, chunk)
        jax.eval_shape(job.resume, chunk, carry, np.int32(1))
    (kernel,), written = stand_in.call_args.args, cpu_seconds()
    found = assembled(compilers.ptx_of(kernel))
    held = sum(dtype.itemsize * size for dtype, size in kernel.scratch)
    held += sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(carry))
    return {
        "method": "stiff" if job.task.stiff else "explicit",
        "lines": kernel.source.count("\n"),
        "to write": written - began,
        "to compile": cpu_seconds() - written,
        "spilled": found.spilled,
        "KB a thread": held / 1e3,
        "KB planned": (work.row_bytes + work.lane_bytes) / 1e3,
    }


@functools.lru_cache(maxsize=1)
def by_xla(model, mode, until):
    with mock.patch.dict(os.environ, JAXSIM_KERNELS="off"):
        return np.asarray(computation(model, mode, until)())


def difference(model, mode, until):
    """Both modes are compared with XLA's forward one, which compiles sooner."""
    with kernels.imposing(Compiler.HOST):
        found = np.asarray(computation(model, mode, until)())
    expected = by_xla(model, "plain" if mode == "plain" else "forward", until)
    return np.abs(found - expected).max() / (np.abs(expected).max() or 1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="how the files' names end")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--most-species", type=int, default=100)
    parser.add_argument("--until", type=float, default=10)
    parser.add_argument("--check", action="store_true")
    given = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    tried, missed = 0, []
    for path in sorted(given.folder.glob("*.xml")):
        if not path.stem.endswith(tuple(given.only)):
            continue
        try:
            model = js.load(path)
        except js.ModelError as error:
            print(f"{path.stem} is refused: {error}")
            continue
        if len(model.species) > given.most_species:
            continue
        for mode in given.modes if model.params else ["plain"]:
            compute, tried = computation(model, mode, given.until), tried + 1
            try:
                found = compiled(compute, mode)
                met = found["to compile"] < MOST_SECONDS
                words = [
                    f"{k} {x:.1f}" if type(x) is float else f"{k} {x}" for k, x in found.items()
                ]
                if given.check:
                    apart = difference(model, mode, given.until)
                    met, words = met and apart < TOLERANCE, [*words, f"difference {apart:.0e}"]
            except js.ModelError as error:
                met, tried, words = True, tried - 1, [f"refused in any form: {error}"]
            except Exception as error:  # The other models are still of interest.
                met, words = False, [repr(error)]
            missed += [] if met else [f"{path.stem} {mode}"]
            sizes = f"{len(model.species)} species, {len(model.params)} parameters"
            print(f"{path.stem} {mode}: {sizes}", *words, sep=", ", flush=True)
        jax.clear_caches()
    print(f"{tried - len(missed)} of {tried} met the targets", *missed, sep="\n")


if __name__ == "__main__":
    main()
