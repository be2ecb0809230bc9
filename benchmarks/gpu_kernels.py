"""Kernel launches and host round trips of each engine, compiled for an H100 without one.

python benchmarks/gpu_kernels.py [CASE ...] [--loops] [--hlo FOLDER]

Needs JAX's CUDA plugin (pip install '.[cuda13]') and a CUDA toolkit whose ptxas is on the PATH.
"""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from launches import cost_of

import jaxsim as js
from jaxsim import lattice as lt
from jaxsim.dde import batches, solving
from jaxsim.ensemble.chunks import Chunk
from jaxsim.lattice import simulation as lattice_simulation
from jaxsim.ssa import simulation as ssa_simulation

# The SXM card with 80 GB, as XLA describes a device.
H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3352 * 10**9,
}


class Program(NamedTuple):
    """Its hot loop lies within `depth - 1` others, and does `work` units in a turn."""

    lowered: Any
    depth: int
    work: int
    unit: str


@functools.cache
def h100():
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    card = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {fields} }}'
    devices = topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(devices.devices, "card"), jax.P())


def on_h100(tree):
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=h100()), tree
    )


def arguments_of(module, name, call):
    """What `call` passes to `module.name`, where it is stopped."""
    with (
        mock.patch.object(module, name, side_effect=InterruptedError) as stand_in,
        contextlib.suppress(InterruptedError),
    ):
        call()
    return stand_in.call_args.args


def simulation(engine, model, times, replicates, **options):
    """The job that `simulate` gives an accelerator, and its main program."""
    key = jax.random.key(0)
    make_job, whole, *_ = arguments_of(
        engine,
        "run_job",
        lambda: js.simulate(model, times, key=key, replicates=replicates, **options),
    )
    job = make_job(False, replicates)
    chunk = on_h100(Chunk(**vars(whole) | {"metered": 1}))
    carry, budget = on_h100((jax.eval_shape(job.begin, chunk), np.int32(0)))
    return job, jax.jit(job.resume, donate_argnums=1).lower(chunk, carry, budget)


def network(model, times, replicates, **options):
    job, lowered = simulation(ssa_simulation, model, times, replicates, **options)
    return Program(lowered, 2, job.form.block * job.form.unchecked, "event")


def vilar(**options):
    return network(js.load("vilar"), np.linspace(0, 200, 201), 2**18, **options)


def telegraph():
    reactions = [
        js.Reaction("Off -> On", rate=0.5),
        js.Reaction("On -> Off", rate=0.5),
        js.Reaction("On -> On + M", rate=40, delay=5, hold=False),
        js.Reaction("M ->", rate=0.2),
    ]
    model = js.Network({"Off": 1, "On": 0, "M": 0}, reactions)
    return network(model, np.linspace(0, 200, 21), 2**18, capacity=512)


def multisite():
    """A protein with three sites that two enzymes bind and modify: 66 species, 288 reactions."""
    forms, reactions = ["".join(sites) for sites in itertools.product("ukpf", repeat=3)], []
    for form, site in itertools.product(forms, range(3)):
        if form[site] == "u":
            u, k, p, f = (form[:site] + mark + form[site + 1 :] for mark in "ukpf")
            for enzyme, before, bound, after in (("kinase", u, k, p), ("phosphatase", p, f, u)):
                reactions += [
                    js.Reaction(f"{before} + {enzyme} -> {bound}", rate=1e-3),
                    js.Reaction(f"{bound} -> {before} + {enzyme}", rate=0.5),
                    js.Reaction(f"{bound} -> {after} + {enzyme}", rate=0.7),
                ]
    species = dict.fromkeys(forms, 0) | {"uuu": 3000, "kinase": 300, "phosphatase": 300}
    return network(js.Network(species, reactions), np.linspace(0, 10, 11), 2**16, algorithm="table")


def mackey_glass():
    def rhs(t, y, past, p):
        z = past(p["tau"])["y"]
        return {"y": 0.2 * z / (1 + z**10) - 0.1 * y["y"]}

    model = js.DDE(rhs, history={"y": 0.5}, params={"tau": 14.0})
    times, delays = np.linspace(0, 500, 501), np.linspace(10, 16, 2**14)
    task, inputs, rows = arguments_of(
        solving, "solve_batch", lambda: js.solve(model, times, params={"tau": delays})
    )
    lowered = batches._on_accelerator.lower(task, rows, (False,) * len(rows), on_h100(inputs))
    return Program(lowered, 1, 1, "step")


def exclusion_walk():
    grid = lt.Grid((128, 128), boundary="periodic")
    model = lt.Model(grid, {"walker": 8192}, phases=[lt.Phase([lt.Move("walker", prob=1)])])
    return Program(simulation(lattice_simulation, model, [0, 100], 2**9)[1], 3, 1, "step")


CASES = {
    "vilar": vilar,
    "telegraph": telegraph,
    "multisite": multisite,
    "mackey_glass": mackey_glass,
    "exclusion_walk": exclusion_walk,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--loops", action="store_true", help="outline every loop")
    parser.add_argument("--hlo", type=Path, metavar="FOLDER", help="keep the optimised HLO")
    arguments = parser.parse_args()
    for name in set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {name!r}")
    if not (assembler := shutil.which("ptxas")):
        sys.exit("ptxas is not on the PATH: install a CUDA toolkit.")
    toolkit = Path(assembler).resolve().parents[1]
    # Read when JAX first needs a device. Autotuning would run candidate kernels on the card.
    flags = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)

    print(f"JAX {jax.__version__}, compiled for an H100 and not run")
    print(f"{'':24}{'launches':>10}{'round trips':>13}{'inner loops':>13}{'compile, CPU s':>16}")
    for name in arguments.cases or CASES:
        program = CASES[name]()
        began = sum(os.times()[:4])
        compiled = program.lowered.compile()
        seconds = sum(os.times()[:4]) - began
        hlo = compiled.as_text()
        if arguments.hlo:
            arguments.hlo.mkdir(parents=True, exist_ok=True)
            (arguments.hlo / f"{name}.hlo").write_text(hlo)
        whole = cost_of(hlo)
        hot = whole.hot_loop(program.depth)
        launches, round_trips = hot.flat().launches.total(), hot.flat().round_trips
        print(
            f"{f'{name}, per {program.unit}':24}{launches / program.work:10.3f}"
            f"{round_trips / program.work:13.4f}{len(hot.loops):13}{seconds:16.0f}",
            flush=True,
        )
        if arguments.loops:
            print(*whole.outline("    "), sep="\n")


if __name__ == "__main__":
    main()
