"""A replicate depends on the key and its number alone, whatever runs it."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsim as js
from jaxsim.backend import kernels
from jaxsim.backend.compilers import Compiler
from jaxsim.ensemble import chunks, driver
from jaxsim.ssa import blocks, loop, simulation
from jaxsim.ssa.loop import Tile

KEY = jax.random.key(3)
TIMES = np.linspace(0, 9, 10)
MODELS = {
    "mass action": js.Network(
        {"A": 30, "B": 0},
        [
            js.Reaction("-> A", rate="k"),
            js.Reaction("2 A -> B", rate=0.013),
            js.Reaction("B -> A", rate=0.7),
        ],
        {"k": 31.7},
    ),
    "laws and events": js.Network(
        {"A": 30, "B": 0},
        [
            js.Reaction("-> A", propensity="k / (1 + (B / 9)^2)"),
            js.Reaction(
                "A -> B", propensity=lambda t, x, p: p["speed"] * jnp.where(x["A"] > 1, x["A"], 0)
            ),
        ],
        {"k": 31.7, "speed": 0.3},
        events=[js.Event("B > 20", {"B": 0}), js.Event("time >= 4.5", {"speed": 0.6})],
    ),
    "delays": js.Network(
        {"A": 30, "B": 0},
        [
            js.Reaction("-> A", rate="k", delay=0.3),
            js.Reaction("2 A ->", rate=0.01, delay=0.3, then="-> A"),
            js.Reaction("A -> B", rate=0.6, delay="k / 20", then="B ->", name="ripen"),
            js.Reaction("B ->", propensity="0.2 * max(B - 18, 0)", cancels="ripen"),
        ],
        {"k": 31.7},
    ),
    "time": js.Network(
        {"A": 30, "B": 0},
        [js.Reaction("-> A", rate="k * sin(time)^2"), js.Reaction("A -> B", rate=0.4, delay=1)],
        {"k": 31.7},
    ),
}
every_model = pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, id=name, marks=[pytest.mark.slow] * (name != "mass action"))
        for name, model in MODELS.items()
    ],
)


def paths(model, times=TIMES, replicates=7, key=KEY, **options):
    run = js.simulate(model, times, key=key, replicates=replicates, **options)
    return jnp.stack([run[name] for name in run.species], -1)


def use_form(monkeypatch, **form):
    def make_tile(step, program, slots, on_cpu, capacity):
        return Tile(step, program, blocks.LoopShape(**form), capacity, slots)

    monkeypatch.setenv("JAXSIM_KERNELS", "off")
    monkeypatch.setattr(simulation, "make_tile", make_tile)


@every_model
def test_outputs_and_replicates_do_not_change_a_path(model):
    few = paths(model, replicates=50)
    assert len(np.unique(few.reshape(50, -1), axis=0)) == 50
    np.testing.assert_array_equal(few, paths(model, np.linspace(0, 9, 1000), 700)[:50, ::111])
    assert (few != paths(model, replicates=50, key=jax.random.key(4))).any()


@pytest.mark.parametrize(
    "model",
    [MODELS["mass action"], pytest.param(MODELS["delays"], marks=pytest.mark.slow)],
    ids=["mass action", "delays"],
)
@pytest.mark.xla
def test_the_accelerator_form_gives_the_same_paths(model, monkeypatch):
    expected = paths(model, replicates=50)
    monkeypatch.setenv("JAXSIM_KERNELS", "off")
    monkeypatch.setattr(
        simulation,
        "make_tile",
        lambda *given: loop.make_tile(*given[:-2], False, given[-1]),
    )
    np.testing.assert_array_equal(paths(model, replicates=50), expected)


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        pytest.param(MODELS[name], precision, id=f"{precision} {name}", marks=pytest.mark.slow)
        for name, precision in [*((name, "single") for name in MODELS), ("mass action", "double")]
    ],
)
@pytest.mark.xla
def test_a_kernel_gives_the_same_paths(model, precision, request):
    expected = paths(model, replicates=50, precision=precision)
    request.getfixturevalue("host_kernels")
    with kernels.compilers_used() as used:
        np.testing.assert_array_equal(paths(model, replicates=50, precision=precision), expected)
    assert used == {Compiler.HOST}


@pytest.mark.slow
def test_tiles_blocks_chunks_and_threads_do_not_change_a_path(monkeypatch):
    model = MODELS["delays"]
    expected = paths(model, replicates=50)
    monkeypatch.setattr(driver, "cores", lambda: 3)
    monkeypatch.setattr(chunks, "_CPU_CHUNK_REPLICATES", 7)
    monkeypatch.setattr(chunks, "_FIRST_BUDGET", 1)
    np.testing.assert_array_equal(paths(model, replicates=50), expected)
    use_form(monkeypatch, lanes=3, block=5)
    np.testing.assert_array_equal(paths(model, replicates=50), expected)


@pytest.mark.xla
def test_paths_do_not_depend_on_the_kernel_hint(monkeypatch):
    expected = paths(MODELS["mass action"])
    use_form(monkeypatch, lanes=8, block=31)
    monkeypatch.setattr(blocks, "one_cpu_kernel", lambda compute, **_: compute())
    monkeypatch.setattr(blocks, "stored_once", lambda compute, **_: compute())
    np.testing.assert_array_equal(paths(MODELS["mass action"]), expected)


@pytest.mark.slow
@pytest.mark.xla
def test_a_wide_step_compiles_under_jit(no_kernels):
    """XLA would split its largest operation over threads, which one kernel cannot hold."""
    model = js.Network({"X": 0}, [js.Reaction(f"-> {n} X", rate=1, delay=1) for n in range(1, 31)])
    traced = jax.jit(lambda: paths(model, replicates=128))()
    np.testing.assert_array_equal(traced, paths(model, replicates=128))


@pytest.mark.xla
def test_the_kernel_hint_takes_effect(no_kernels):
    compiled = jax.jit(lambda key: paths(MODELS["mass action"], key=key)).lower(KEY).compile()
    calls = re.findall(
        r' call\(.*to_apply=(%[\w.]+).*xla_cpu_small_call="true"', compiled.as_text()
    )
    bodies = [compiled.as_text().split(f"\n{name} (")[1].split("\n}")[0] for name in calls]
    assert any(" while(" in body for body in bodies)


@pytest.mark.slow
@every_model
def test_the_kernel_lowers_for_accelerators(model):
    precision = "single"
    run = jax.jit(lambda key: paths(model, key=key, precision=precision))
    for platform in ("cuda", "tpu"):
        module = jax.export.export(run, platforms=[platform])(KEY).mlir_module()
        assert "stablehlo.while" in module
        assert "xla_cpu_small_call" not in module
        assert (
            precision == "double"
            or model is MODELS["time"]
            or not re.search(
                r"x(f64|u?i64)>|tensor<f64>",
                re.sub(r"array<i64.*?>|dense<.*?> : tensor<\w*i64>", "", module),
            )
        )


@pytest.mark.slow
def test_jit_and_vmap_give_the_same_paths():
    model = MODELS["mass action"]

    def run(key, k):
        return js.simulate(model, TIMES, key=key, replicates=7, params={"k": k}, precision="single")

    keys, rates = jax.random.split(KEY, 2), jnp.array([8.0, 31.5])
    together = jax.jit(jax.vmap(run))(keys, rates)
    alone = run(keys[1], rates[1])
    np.testing.assert_array_equal(together["A"][1], alone["A"])
    np.testing.assert_allclose(together.mean("A")[1], alone.mean("A"), rtol=1e-6)
    np.testing.assert_array_equal(together["k"][1], alone["k"])


@pytest.mark.slow
def test_values_by_replicate_match_separate_runs():
    model = MODELS["mass action"]
    rates, starts = np.linspace(5, 40, 7), np.arange(7) * 3
    together = paths(model, params={"k": rates}, initial={"B": starts})
    for index in (0, 6):
        alone = paths(model, params={"k": rates[index]}, initial={"B": starts[index]})
        np.testing.assert_array_equal(together[index], alone[index])


def test_new_numbers_do_not_compile_again(allow_traces):
    def network(rate):
        return js.Network({"X": 5}, [js.Reaction("X -> 2 X", propensity=f"{rate} * k")], {"k": 1})

    paths(network(2))
    allow_traces(0)
    new = {"params": {"k": 4}, "initial": {"X": 0}, "t0": 2}
    chex.assert_shape(paths(network(3), TIMES + 5, 8, jax.random.key(9), **new), (8, 10, 1))


@pytest.mark.slow
def test_the_callers_x64_setting_does_not_change_a_path():
    run = functools.partial(paths, MODELS["laws and events"], replicates=50)
    expected = np.asarray(run())
    with jax.enable_x64(True):
        np.testing.assert_array_equal(run(), expected)


def test_old_style_keys_are_the_same_keys():
    model = MODELS["mass action"]
    np.testing.assert_array_equal(paths(model, key=jax.random.PRNGKey(3)), paths(model))


@pytest.mark.slow
def test_a_replicate_alone_takes_the_path_that_it_takes_in_a_tile():
    model, times = js.load("vilar"), np.linspace(0, 20, 5)
    alone, among = (
        js.simulate(model, times, key=jax.random.key(3), replicates=count, precision="single")
        for count in (2, 128)
    )
    np.testing.assert_array_equal(alone.events, among.events[:2])
    np.testing.assert_array_equal(alone["C"], among["C"][:2])


@pytest.mark.slow
def test_a_mapped_axis_is_folded_into_the_lanes_and_changes_no_path(monkeypatch):
    def run(key, k, start, **options):
        given = {"params": {"k": k}, "initial": {"B": start}, "replicates": range(5, 8)}
        return js.simulate(MODELS["mass action"], TIMES, key=key, **given, **options)

    sizes, run_job = [], driver.run_job
    monkeypatch.setattr(driver, "run_job", lambda *x: sizes.append(x[1].count) or run_job(*x))
    keys, rates = jax.random.split(KEY, 4), np.array([[8, 9, 10], [31.5, 20, 4]], np.float32)
    by_key = jax.vmap(run, (0, None, None))
    found = jax.vmap(by_key, (None, 0, 0))(keys, rates, np.array([0, 6]))
    assert max(sizes) == 24
    chex.assert_shape(found["A"], (2, 4, 3, 10))
    np.testing.assert_array_equal(found["A"][1, 2], run(keys[2], rates[1], 6)["A"])
    moments = jax.vmap(functools.partial(run, save="moments"), (0, None, None))(keys, rates[0], 0)
    np.testing.assert_allclose(moments.mean("A"), found.mean("A")[0], 1e-6)


@pytest.mark.slow
def test_mapped_times_cannot_share_lanes_and_are_right_all_the_same():
    model, times = MODELS["mass action"], np.array([[1.0, 2], [3, 5]])
    found = jax.vmap(lambda times: paths(model, times))(times)
    np.testing.assert_array_equal(found[1], paths(model, times[1]))


@pytest.mark.slow
def test_mapped_numpy_integers_in_double_precision_and_an_empty_axis():
    def start(count):
        return paths(MODELS["mass action"], [0], 1, initial={"A": count}, precision="double")

    assert jax.vmap(start)(np.arange(3))[:, 0, 0, 0].tolist() == [0, 1, 2]
    chex.assert_shape(jax.vmap(start)(np.arange(0)), (0, 1, 1, 2))
