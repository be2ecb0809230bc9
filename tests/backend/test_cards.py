"""What a card would be given, found without one: the form of each work, spills and programs."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsim as js
from jaxsim.backend import compilers, kernels
from jaxsim.backend.compilers import Compiler
from jaxsim.backend.cuda import THREADS_PER_BLOCK
from jaxsim.cli.workloads import WORKLOADS, enzyme_cycle
from jaxsim.ensemble import traced

ROOT = Path(__file__).parents[2]
# `make .venv/cuda-plugin` puts it there, where JAX will not try to use it for the other tests.
PLUGIN = Path(sys.prefix, "cuda-plugin")
FORMS = re.findall(
    r"(?m)^\| [^|]+ \| (A thread|A block|XLA's loops)[^|]* \| `(\w+)` \|$",
    (ROOT / "docs" / "gpu.md").read_text(),
)
GENE = js.Network({"X": 0}, [js.Reaction("-> X", rate="k"), js.Reaction("X ->", rate=1)], {"k": 1})


def launches_of(run):
    """The kernels that a traced call would launch."""
    launches = []

    def launcher(compiler, kernel, threads, results, aliases):
        launches.append(kernel)
        return lambda *_: [jnp.zeros(each.shape, each.dtype) for each in results]

    # No trace with a true launch may be used here, nor one of these later.
    traced._run.clear_cache()
    try:
        with mock.patch.object(Compiler, "launcher", launcher), kernels.imposing(Compiler.HOST):
            jax.jit(run).lower()
    finally:
        traced._run.clear_cache()
    return list(dict.fromkeys(launches))


def test_the_manual_gives_the_form_of_every_workload():
    assert [name for _, name in FORMS] == list(WORKLOADS)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "name"), FORMS)
def test_the_form_is_that_which_the_manual_gives(form, name):
    replicates = min(WORKLOADS[name].fewest[1], 2048)
    launches = launches_of(lambda: WORKLOADS[name].run(replicates)[0])
    threads = {"A thread": [1], "A block": [THREADS_PER_BLOCK], "XLA's loops": []}[form]
    traces = 2 if WORKLOADS[name].unit == "gradients" else 1  # The solve itself is traced too.
    assert [kernel.threads_each for kernel in launches] == threads * traces


@pytest.mark.slow
@pytest.mark.parametrize(("size", "method"), [(1, "explicit"), (7, "explicit"), (7, "stiff")])
def test_a_small_solve_spills_no_registers(size, method, ptxas, tmp_path):
    kernel, *_ = launches_of(lambda: js.solve(enzyme_cycle(size), [1], method=method)["E"])
    (tmp_path / "kernel.ptx").write_text(compilers.ptx_of(kernel))
    command = [ptxas, "-arch=sm_90", "--verbose", "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert set(re.findall(r"(\d+) bytes spill stores", report.stderr)) == {"0"}


def paths(key, k):
    return js.simulate(GENE, [1, 2], key=key, params={"k": k}, replicates=3)["X"]


def curves(key, k):
    return js.solve(GENE, [1, 2], params={"k": k}, method="explicit", gradient="reverse")["X"]


def slopes(key, k):
    return jax.grad(lambda k: curves(key, k).sum())(k)


def arguments():
    return jax.random.split(jax.random.key(0), 8), np.linspace(1, 9, 8, dtype=np.float32)


def collectives(program):
    return re.findall(r" (all-\w+|collective-\w+|reduce-scatter)[-\w]*\(", program.as_text())


def compile_for_cards():
    import h100

    h100.without_a_card()
    for function, count in ((paths, 1), (paths, 4), (slopes, 4)):
        sharding = jax.NamedSharding(jax.sharding.Mesh(h100.cards(count), "x"), jax.P("x"))
        given = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arguments()]
        with kernels.imposing(Compiler.NVRTC):
            program = jax.jit(jax.vmap(function)).lower(*given).compile()
        launches = program.as_text().count('custom_call_target="__gpu$xla.gpu.ptx"')
        assert launches == (2 if function is slopes else 1), (function, count, launches)
        assert not collectives(program), (function, count)
        assert program.output_shardings.shard_shape(program.out_info.shape)[0] == 8 // count


def run_on_four_devices():
    """Each row keeps its result, over either kind of axis, and with another `vmap` inside."""
    keys, rates = arguments()
    for function in (paths, curves):
        expected = np.asarray(jax.vmap(function)(keys, rates))
        for kind, shape in ((jax.sharding.AxisType.Auto, (4, 2)), (None, (8,))):
            mapped = functools.reduce(lambda inner, _: jax.vmap(inner), shape, function)
            with jax.set_mesh(jax.make_mesh((4,), ("x",), kind and (kind,))):
                given = [jax.device_put(x.reshape(shape), jax.P("x")) for x in (keys, rates)]
                program = jax.jit(mapped).lower(*given).compile()
                found = np.asarray(program(*given))
            assert not collectives(program), (function, kind)
            np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=1e-4)


def in_a_process(worker):
    """JAX's devices and plugins cannot be changed once it has started."""
    folders = [ROOT, ROOT / "benchmarks", PLUGIN, *os.environ.get("PYTHONPATH", "").split(":")]
    settings = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    settings["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
    command = [sys.executable, __file__, worker.__name__]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=900)


@pytest.mark.slow
def test_whole_programs_compile_for_one_card_and_for_four(ptxas):
    if not (PLUGIN.is_dir() or importlib.util.find_spec("jax_cuda13_plugin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run make .venv/cuda-plugin")
    in_a_process(compile_for_cards)


@pytest.mark.slow
@pytest.mark.usefixtures("cache_for_subprocesses")
def test_a_sharded_batch_is_not_gathered():
    in_a_process(run_on_four_devices)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
