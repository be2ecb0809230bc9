"""When kernels are used, what happens if they cannot be, and that a card's compiler takes them."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.backend import compilers, kernels, operations
from jaxsim.backend.compilers import Compiler
from jaxsim.cli import benchmark
from jaxsim.cli.errors import FAILED
from jaxsim.cli.main import app
from jaxsim.cli.workloads import WORKLOADS
from jaxsim.dde import jobs, solving
from jaxsim.ensemble import chunks
from jaxsim.ssa import simulation

KEY, CPU = jax.random.key(0), jax.devices("cpu")[0]
FALLING_BACK = "jaxsim is using XLA's slower form"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(kernels, "_left_to_xla", set())
    kernels._passes.cache_clear()
    chunks._compiled.cache_clear()


def births(rate=3, replicates=40, **options):
    model = js.Network({"X": 0}, [js.Reaction("-> X", propensity=rate)])
    return js.simulate(model, [1, 2], key=KEY, replicates=replicates, **options)["X"]


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("JAXSIM_KERNELS", "hots")
    with pytest.raises(js.ModelError, match="JAXSIM_KERNELS.*host"):
        births()


def test_a_kernel_is_dumped_whole(host_kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSIM_DUMP", str(tmp_path / "new" / "folder"))
    births()
    (path,) = (tmp_path / "new" / "folder").glob("*.cu")
    subprocess.run(["c++", "-x", "c++", "-fsyntax-only", path], check=True)


def test_a_kernel_runs_under_jit_and_vmap(host_kernels):
    def paths(key):
        return js.simulate(js.load("telegraph"), [100, 400], key=key, replicates=9)["N"]

    keys = jax.random.split(KEY, 2)
    with kernels.compilers_used() as used:
        assert_array_equal(jax.jit(jax.vmap(paths))(keys), [paths(key) for key in keys])
    assert used == {Compiler.HOST}


def test_what_has_no_translation_stays_with_xla_and_is_named(host_kernels):
    def rate(t, x, p):
        return jnp.sort(jnp.stack([x["X"] + 5, 3.0 + 0 * x["X"]]))[0]

    warning = pytest.warns(RuntimeWarning, match=f"{FALLING_BACK}.*no kernel, since it uses 'sort'")
    with warning, kernels.compilers_used() as used:
        found = births(rate)
    assert used == {None}
    assert_array_equal(found, births())


def test_a_missing_compiler_warns_once_and_falls_back(host_kernels, monkeypatch):
    expected = births("2 + X")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(RuntimeWarning, match=f"{FALLING_BACK}.*no-such-compiler") as caught:
        found = births("2 + abs(X)"), births("2 + max(X, 0)")
    assert len(caught) == 1
    assert_array_equal(found, [expected] * 2)


@pytest.mark.parametrize(
    "self_test", [simulation._self_test, solving._self_test], ids=["ssa", "dde"]
)
@pytest.mark.slow
def test_the_self_test_tells_a_right_kernel_from_a_wrong_one(self_test, host_kernels, monkeypatch):
    assert kernels._passes(self_test, Compiler.HOST, CPU)
    for cache in (kernels._passes, chunks._compiled):
        cache.cache_clear()
    monkeypatch.setitem(operations._INFIX, "mul", ("* 1.01f *", np.multiply))
    monkeypatch.setattr(operations, "_whole", whole_without_the_fault(operations._whole))
    try:
        with pytest.warns(RuntimeWarning, match="differed from XLA's form"):
            assert not kernels._passes(self_test, Compiler.HOST, CPU)
    finally:
        chunks._compiled.cache_clear()


def whole_without_the_fault(right):
    return lambda *given: (found := right(*given)) and found.replace("* 1.01f ", "")


def launched_on_a_card():
    doubled = kernels.as_threads(Compiler.NVRTC, lambda x: (2 * x, None), 0, 3, "test")
    return doubled(np.ones(3, np.float32))[0]


def test_missing_nvrtc_is_named(monkeypatch):
    compilers.ptx_of.cache_clear()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.warns(RuntimeWarning, match="NVRTC could not be loaded.*cuda13"):
        assert not kernels._passes(launched_on_a_card, Compiler.NVRTC, CPU)


def test_a_launch_that_fails_is_named(ptxas):
    with pytest.warns(RuntimeWarning, match="failed to run"):
        assert not kernels._passes(launched_on_a_card, Compiler.NVRTC, CPU)


@pytest.mark.parametrize(
    ("mode", "version", "passes", "expected"),
    [
        ("auto", "PJRT C API\ncuda 13000", True, Compiler.NVRTC),
        ("auto", "PJRT C API\ncuda 13000", False, None),
        ("auto", "PJRT C API\nrocm 70000", True, None),
        (" Off ", "PJRT C API\ncuda 13000", True, None),
    ],
)
def test_the_choice_on_a_card(mode, version, passes, expected, monkeypatch):
    card = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version=version))
    monkeypatch.setenv("JAXSIM_KERNELS", mode)
    monkeypatch.setattr(kernels, "default_device", lambda: card)
    monkeypatch.setattr(kernels, "_passes", lambda *_: passes)
    assert kernels.compiler_for(simulation._self_test) is expected


def test_a_card_is_told_why_solves_are_given_no_kernel(monkeypatch):
    card = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version="cuda 13000"))
    monkeypatch.setenv("JAXSIM_KERNELS", "auto")
    monkeypatch.setattr(kernels, "default_device", lambda: card)
    dense = js.DDE(lambda t, y, past, p: {"y": -y["y"].cumsum()}, history={"y": np.ones(129)})
    monkeypatch.setattr(kernels, "_passes", lambda *_: True)
    with pytest.warns(RuntimeWarning, match=f"{FALLING_BACK}.*dense Jacobian"):
        jax.eval_shape(lambda: js.solve(dense, [1], method="stiff").status)


def dosed_gene():
    reactions = [
        js.Reaction(
            "-> M", propensity="k * (1 + sin(time)^2) / (1 + (P / 9)^2.5)", delay=1, name="make"
        ),
        js.Reaction(
            "M -> P", propensity=lambda t, x, p: jnp.interp(x["M"], *np.ones((2, 40)).cumsum(1))
        ),
        js.Reaction("P ->", propensity="0 * P", cancels="make"),
    ]
    model = js.Network({"M": 0, "P": 0}, reactions, {"k": 3}, events=[js.Event("P > 20", {"P": 0})])
    doses = [js.Dose(1, "M", 5, every=2)]
    return js.simulate(model, [5], key=KEY, replicates=1000, doses=doses, save="moments").status


def slopes():
    def total(tau):
        return js.solve(js.load("mackey_glass"), [50], params={"tau": tau}, method="explicit")[
            "y"
        ].sum()

    return jax.vmap(jax.grad(total))(np.linspace(10, 16, 5))


def stiff_chain():
    reactions = [js.Reaction(f"S{i} -> S{i + 1}", rate="k") for i in range(30)]
    model = js.Network({f"S{i}": 1 for i in range(31)}, reactions, {"k": 1})
    return js.solve(model, [1], params={"k": np.logspace(0, 6, 300)}).status


def vilar():
    return js.simulate(js.load("vilar"), np.arange(9), key=KEY, replicates=1000)["A"]


@pytest.mark.parametrize(
    "run",
    [
        vilar,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (dosed_gene, slopes, stiff_chain)),
    ],
)
def test_a_run_is_one_kernel_that_compiles_for_real_cards(run, ptxas, monkeypatch, tmp_path):
    made = []
    right = compilers.ptx_of
    monkeypatch.setattr(compilers, "ptx_of", lambda k: made.append(right(k)) or made[-1])
    with kernels.imposing(Compiler.NVRTC):
        module = jax.jit(run).trace().lower(lowering_platforms=("cuda",)).as_text()
    assert module.count("@__gpu$xla.gpu.ptx") == 1
    (tmp_path / "kernel.ptx").write_text(made[-1])
    for card in ("sm_75", "sm_90", "sm_120"):
        command = [ptxas, f"-arch={card}", "kernel.ptx", "-o", "kernel.cubin"]
        subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.slow
def test_solves_in_a_kernel_and_in_chunks_agree_with_xla(request, monkeypatch):
    model, delays = js.load("mackey_glass"), np.linspace(10, 16, 7)

    def curves(beta):
        return js.solve(model, [20, 40], params={"tau": delays, "beta": beta})["y"]

    def with_slopes():
        return jax.vmap(lambda beta: jax.jvp(curves, (beta,), (1.0,)))(np.array([0.2, 0.3]))

    with jax.enable_x64(True):
        expected = with_slopes()
        request.getfixturevalue("host_kernels")
        monkeypatch.setattr(jobs, "_CPU_CHUNK", 4)
        with kernels.compilers_used() as used:
            assert_allclose(with_slopes(), expected, rtol=1e-6)
    assert used == {Compiler.HOST}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["explicit", "stiff"])
def test_a_solve_in_many_launches_is_that_of_one(method, host_kernels, monkeypatch):
    model = js.Network({"A": 9, "B": 0}, [js.Reaction("A -> B", rate="k", delay=1)], {"k": 1})
    given = {"params": {"k": [0.5, 1, 2]}, "doses": js.Dose(2, "A", 1), "method": method}
    launches, run_slice = [], chunks.Runner._run_slice

    def solve(budget):
        def in_steps(runner, chunk, carry, _):
            launches.append(budget)
            return run_slice(runner, chunk, carry, budget)

        monkeypatch.setattr(chunks.Runner, "_run_slice", in_steps)
        return js.solve(model, np.arange(6), **given)

    whole, sliced = solve(10**6), solve(3)
    assert launches.count(10**6) == 1 and launches.count(3) >= whole.steps.max() / 3
    np.testing.assert_array_equal(sliced["B"], whole["B"])
    assert_allclose(whole["B"][:, 2], 9 * (1 - np.exp([-0.5, -1, -2])), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lag", [None, 1.0])
def test_reverse_mode_breaks_off_a_long_solve_and_takes_it_up(lag, host_kernels, monkeypatch):
    """The exact solution is cos(w t), with a lag or without, and takes many tapes of steps."""

    def rates(t, y, past, p):
        error = past(lag)["x"] - jnp.cos(p["w"] * (t - lag)) if lag else 0
        return {"x": p["w"] * y["v"] - error / 10, "v": -p["w"] * y["x"]}

    def history(t, p):
        return {"x": jnp.cos(p["w"] * t), "v": -jnp.sin(p["w"] * t)}

    def total(w):
        given = {"params": {"w": w}, "gradient": "reverse", "method": "explicit", "capacity": 128}
        return js.solve(model, times, **given)["x"].sum()

    model = js.DDE(rates, history=history, params={"w": 1.0})
    times, speeds = np.array([0.5, 30, 90]), np.array([0.1, 1, 2])
    launches, run_slice = [], chunks.Runner._run_slice

    def in_turns(runner, chunk, carry, budget):
        launches.append(runner.job.request.kind)
        return run_slice(runner, chunk, carry, 1 if launches[-1] == "adjoint" else 10**6)

    monkeypatch.setattr(chunks.Runner, "_run_slice", in_turns)
    with jax.enable_x64(True), kernels.compilers_used() as used:
        found = jax.grad(total)(speeds)
    assert used == {Compiler.HOST} and launches.count("adjoint") > 10
    assert_allclose(found, -np.sin(np.outer(speeds, times)) @ times, rtol=1e-5)


@pytest.mark.slow
def test_a_dense_stiff_system_has_a_kernel(host_kernels):
    matrix = np.random.default_rng(0).standard_normal((60, 60))
    matrix = -np.diag(np.logspace(0, 5, 60)) + matrix / 10
    model = js.DDE(lambda t, y, past, p: {"y": matrix @ y["y"]}, history={"y": np.ones(60)})
    with jax.enable_x64(True), kernels.compilers_used() as used:
        solution = js.solve(model, [2], method="stiff")
    assert used == {Compiler.HOST}
    assert solution.steps < 6000  # a tenth of what stability allows the explicit method
    assert_allclose(solution["y"][0], expm(2 * matrix).sum(1), rtol=1e-5, atol=1e-10)


@pytest.mark.slow
def test_the_benchmark_command(host_kernels, monkeypatch):
    monkeypatch.setattr(benchmark, "_CASES", ["birth-death"])
    command = ["benchmark", "--seconds", "0", "--only", "network"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.output
    assert "Verdict: PASS" in result.output and "agrees" in result.output

    def with_a_fault(replicates, right=WORKLOADS["network"].run):
        found, events = right(replicates)
        return found + (kernels.compiler_for(None) is None), events

    monkeypatch.setitem(WORKLOADS, "network", WORKLOADS["network"]._replace(run=with_a_fault))
    result = CliRunner().invoke(app, command)
    assert result.exit_code == FAILED and "differed from XLA's form in 512 of 512" in result.output
    result = CliRunner().invoke(app, ["benchmark", "--only", "netwrk"])
    assert result.exit_code and "'network'" in result.output
