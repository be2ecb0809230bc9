"""What the generated kernels ask of an H100, found without one.

python benchmarks/gpu_kernels.py    needs pip install '.[nvrtc]'

With JAX's CUDA plugin, it also compiles the whole program around each kernel through XLA.
`jaxsim benchmark` measures their speed on a card.
"""

import contextlib
import importlib.util
import re
import time
from dataclasses import replace
from unittest import mock

import h100
import jax
import numpy as np

import jaxsim as js
from jaxsim.backend import compilers, kernels
from jaxsim.backend.compilers import Compiler
from jaxsim.cli.workloads import enzyme_cycle
from jaxsim.dde import batches
from jaxsim.lattice import simulation as lattices
from jaxsim.ssa import simulation

REPLICATES, LATTICE = 2**18, "scratch_assay"
TIMES = {
    "vilar": np.linspace(0, 200, 201),
    "sir": np.linspace(0, 500, 101),
    "telegraph": np.linspace(0, 4000, 21),
    "mackey_glass": np.linspace(0, 500, 501),
}
STIFF = {
    "stiff, 7": 3,
    "stiff, 15": 7,
    "stiff, 41": 20,
    "stiff, 101": 50,
}  # by species


def arguments_of(module, name, call, stop=InterruptedError):
    """What `call` passes to `module.name`, where it is stopped."""
    with (
        mock.patch.object(module, name, side_effect=stop) as stand_in,
        kernels.imposing(Compiler.NVRTC),
        contextlib.suppress(InterruptedError),
    ):
        call()
    return stand_in.call_args.args


def program_of(name):
    """The function that a card would be given, and its arguments."""
    model = enzyme_cycle(STIFF[name]) if name in STIFF else js.load(name)
    times = TIMES.get(name, [24])
    if name in STIFF:
        options = {"params": {"off": np.logspace(3, 5, 4096)}, "method": "stiff"}
        work, whole, *_ = arguments_of(
            batches, "run_job", lambda: js.solve(model, times, **options)
        )
    elif name == LATTICE:
        options = {"key": jax.random.key(0), "replicates": 4096}
        work, whole, *_ = arguments_of(
            lattices, "run_job", lambda: js.simulate(model, times, **options)
        )
    elif name == "mackey_glass":
        delays = {"tau": np.linspace(10, 16, REPLICATES)}
        work, whole, *_ = arguments_of(
            batches, "run_job", lambda: js.solve(model, times, params=delays)
        )
    else:
        options = {"key": jax.random.key(0), "replicates": REPLICATES}
        work, whole, *_ = arguments_of(
            simulation, "run_job", lambda: js.simulate(model, times, **options)
        )
    job, chunk = work.job(False, int(whole.count)), replace(whole, budget_per_block=1)
    return job.resume, (chunk, jax.eval_shape(job.begin, chunk), np.int32(1))


def instructions_of_an_event(machine_code):
    """Those of the longest loop, less the branch that records an output.

    Where the loop has other branches, both sides count, as they would in a warp that divides.
    """
    lines = re.findall(r"^(?:\.(L_x_\d+):|\s+/\*[0-9a-f]+\*/\s+(.*?) ?;)", machine_code, re.M)
    places, code = {}, []
    for label, instruction in lines:
        if label:
            places[label] = len(code)
        else:
            code.append(instruction)
    jumps = [
        (index, places[found[1]])
        for index, instruction in enumerate(code)
        if (found := re.search(r"\bBRA\b.*\.(L_x_\d+)", instruction))
    ]
    last, first = max(jumps, key=lambda jump: jump[0] - jump[1])
    skipped = [range(start + 1, end) for start, end in jumps if first <= start < end <= last]
    stores = [sum("STG" in code[index] for index in each) for each in skipped]
    recording = [each for each, count in zip(skipped, stores, strict=True) if count == max(stores)]
    return last - first + 1 - (len(max(recording, key=len)) if any(stores) else 0)


def through_xla(function, arguments):
    """Seconds to compile it all for an H100, and how many loops XLA itself would run."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(h100.cards(1), "card"), jax.P())
    examples = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    lowered, began = (
        jax.jit(function, donate_argnums=1 if examples[1:] else ()).lower(*examples),
        time.perf_counter(),
    )
    text = lowered.compile().as_text()
    return time.perf_counter() - began, text.count(" while(")


def count():
    h100.without_a_card()
    plugin = importlib.util.find_spec("jax_cuda13_plugin")
    print(f"JAX {jax.__version__}, compiled for an H100 and not run")
    titles = ["kernels", "seconds", "registers", "bytes spilled", "instructions an event"]
    print(f"{'':14}", *titles, *["XLA's seconds", "XLA's loops"] * bool(plugin), sep="  ")
    for name in (*TIMES, LATTICE, *STIFF):
        began = time.perf_counter()
        jax.config.update("jax_enable_x64", name == "mackey_glass" or name in STIFF)  # as solves do
        with mock.patch.object(compilers, "ptx_of", wraps=compilers.ptx_of) as spy:
            function, arguments = program_of(name)
            jax.eval_shape(function, *arguments)
        made = {call.args[0] for call in spy.call_args_list}
        registers, spilled, code = h100.assembled(compilers.ptx_of(spy.call_args.args[0]), True)
        seconds = time.perf_counter() - began
        each = "" if name in ("mackey_glass", LATTICE, *STIFF) else instructions_of_an_event(code)
        row = f"{name:14}{len(made):9}{seconds:9.1f}{registers:>11}{spilled:15}{each:23}"
        print(row + ("{:15.1f}{:13}".format(*through_xla(function, arguments)) if plugin else ""))


if __name__ == "__main__":
    count()
