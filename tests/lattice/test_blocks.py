"""A lattice with fields is one kernel, with a block of threads for each replicate."""

import re
import subprocess

import jax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsim as js
from jaxsim import lattice as lt
from jaxsim.backend import compilers, kernels
from jaxsim.backend.compilers import Compiler
from jaxsim.lattice import simulation
from jaxsim.lattice.threads import kernel_should_win

KEY = jax.random.key(0)


def lattice(side, phases, **fields):
    return lt.Model(lt.Grid((side, side)), {"a": 30}, fields=fields, phases=phases)


def moves(schedule):
    return lt.Phase([lt.Move("a", prob=0.5)], schedule=schedule)


FOOD = lt.Field(diffusion=1, uptake={"a": 0.3}, initial=1)
# What the bundled models lack: turns that are taken at once, and a true rate that follows a field.
COLONY = lattice(13, [moves("simultaneous"), lt.Phase([lt.Divide("a", rate="c / 9")])], c=FOOD)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spheroid", "tumor_immune", "colony"])
def test_a_block_takes_the_path_of_xla_s_form(name, host_kernels):
    model = COLONY if name == "colony" else js.load(name)

    def run():
        return js.simulate(model, [3, 8], key=KEY, replicates=2, save="grids")

    with kernels.compilers_used() as used:
        found = run()
    assert used == {Compiler.HOST}
    with kernels.imposing(None):
        expected = run()
    assert_array_equal(found.grids, expected.grids)
    assert expected["births"][:, -1].min() > 0
    for each in {*expected.names, *model._program.fields}:
        assert_allclose(found[each], expected[each], rtol=1e-4, atol=1e-5, err_msg=each)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spheroid", "tumor_immune"])
def test_a_run_is_one_kernel_that_compiles_for_an_h100(name, ptxas, monkeypatch, tmp_path):
    made, right = [], compilers.ptx_of
    monkeypatch.setattr(compilers, "ptx_of", lambda k: made.append(right(k)) or made[-1])
    run = jax.jit(lambda: js.simulate(js.load(name), [9], key=KEY, replicates=5)["tumor"])
    with kernels.imposing(Compiler.NVRTC):
        module = run.trace().lower(lowering_platforms=("cuda",)).as_text()
    assert module.count("@__gpu$xla.gpu.ptx") == 1
    blocks, threads = map(int, re.search(r"grid_x = (\d+), block_x = (\d+)", module).groups())
    assert blocks >= 5 and f"maxntid {threads}" in made[-1] and "bar.sync" in made[-1]
    (tmp_path / "kernel.ptx").write_text(made[-1])
    subprocess.run([ptxas, "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_the_self_test_passes(host_kernels):
    assert kernels._passes(simulation._self_test_of_blocks, Compiler.HOST, jax.devices("cpu")[0])


@pytest.mark.parametrize(
    ("model", "wins"),
    [
        (lattice(128, [moves("shuffle")], c=FOOD), True),
        (lattice(129, [moves("shuffle")], c=FOOD), False),
        (lattice(129, [moves("replacement")], c=FOOD), True),
        (lattice(13, [moves("simultaneous")]), False),
    ],
)
def test_the_choice_of_a_block_does_not_depend_on_the_size_of_the_run(model, wins):
    for replicates, capacity in ((1, 64), (1, 10**4), (10**5, 10**4)):
        assert kernel_should_win(model._program, replicates, capacity) == wins
