"""A replicate depends on its key and number alone, in every form of the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm
from statistical import assert_mean

import jaxsim as js
from jaxsim import lattice as lt
from jaxsim.backend import kernels
from jaxsim.lattice import population, request, schedules, simulation, step
from jaxsim.lattice.choices import each_below
from jaxsim.lattice.schedules import shuffled

KEY, TIMES = jax.random.key(1), np.arange(6)
SCHEDULES = ["sequential", "shuffle", "replacement", "simultaneous"]


def tissue(schedule, blocked="lost"):
    def crowding(agent, p):
        return p["k"] * agent.neighbors["b"] + agent["age"] / 50

    phases = [
        [
            lt.Move("a", prob=0.8, blocked=blocked),
            lt.Divide("b", prob=0.3, update={"age": "age + 1"}),
        ],
        [
            lt.Die("b", rate=crowding),
            lt.Move("b", rate=1, blocked="redraw"),
            lt.Interact("a", "b", rate=1, result=("a", "a"), pairing="pick"),
        ],
        [lt.Interact("a", "a", prob=0.3, result=("b", None))],
    ]
    # These two differ only in the list of turns, so one model serves for both.
    orders = ["shuffle", "sequential", "shuffle"] if schedule == "shuffle" else [schedule] * 3
    return lt.Model(
        lt.Grid((8, 7), boundary=("periodic", "absorbing"), obstacles=[(3, 3)]),
        {"a": 14, "b": 14},
        phases=[lt.Phase(rules, schedule=each) for rules, each in zip(phases, orders, strict=True)],
        params={"k": 0.1},
        attributes={"age": 0},
    )


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["shuffle", "replacement", "simultaneous"])
def test_the_parallel_form_takes_the_serial_form_s_path(schedule, monkeypatch):
    options = {"key": KEY, "replicates": 30, "save": "grids", "audit": True}
    expected = js.simulate(tissue(schedule), TIMES, **options)
    make = simulation.make_job
    monkeypatch.setattr(simulation, "make_job", lambda *given: make(*given[:-2], False, given[-1]))
    found = js.simulate(tissue(schedule), TIMES, **options)
    assert_array_equal(found.grids, expected.grids)
    assert_array_equal(found.events, expected.events)
    assert all(
        expected[name][:, -1].min() >= 0 < expected[name].max()
        for name in ("births", "deaths", "exits")
    )


@pytest.mark.parametrize("parallel", [False, True])
def test_every_order_is_equally_likely(parallel):
    from scipy import stats

    from jaxsim.lattice.choices import Draws
    from jaxsim.lattice.state import LoopForm

    def order(word):
        return shuffled(LoopForm(6, parallel), Draws((word, word)), jnp.int32(4), 6)[:4]

    counts = np.unique(
        jax.vmap(order)(jnp.arange(24_000, dtype=jnp.uint32)), axis=0, return_counts=True
    )[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 1e-4


def test_a_shuffle_at_once_is_a_shuffle_in_turn():
    places = np.random.default_rng(0).integers(np.arange(1, 3001), size=(6, 3000))
    places[0], places[1] = 0, np.arange(3000)
    expected = np.zeros_like(places)
    for order, row in zip(expected, places, strict=True):
        for number, place in enumerate(row):
            order[number], order[place] = order[place], number
    found = jax.jit(jax.vmap(schedules.shuffled_at_once))(places.astype(np.int32))
    assert_array_equal(found, expected)


def test_a_remainder_by_floats_is_exact():
    random = np.random.default_rng(0)
    counts = np.r_[1:300, 2**29 - 1, 2**29, (2 ** random.uniform(0, 29, 50_000)).astype(int)]
    words = random.integers(2**32, size=len(counts))
    whole = words - words % counts
    for each in (words, whole, (whole - 1) % 2**32, 0 * words, 0 * words + 2**32 - 1):
        found = jax.jit(each_below)(each.astype(np.uint32), counts.astype(np.int32))
        assert_array_equal(found, each % counts)


@pytest.mark.slow
def test_swaps_keep_the_invariants_in_both_forms(monkeypatch):
    schedule = "simultaneous"
    options = {"key": KEY, "replicates": 30, "save": "agents", "audit": True}
    expected, make = js.simulate(tissue(schedule, "swap"), TIMES, **options), simulation.make_job
    monkeypatch.setattr(simulation, "make_job", lambda *given: make(*given[:-2], False, given[-1]))
    assert (
        js.simulate(tissue(schedule, "swap"), TIMES, **options).tracks().equals(expected.tracks())
    )


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["shuffle", "replacement", "continuous"])
def test_a_thread_takes_the_path_of_xla_s_form(schedule, host_kernels):
    rules = [lt.Move("a", rate=0.3), lt.Divide("a", rate=0.2), lt.Influx("a", rate=0.01)]
    grid = lt.Grid((12, 11), boundary=("periodic", "absorbing"))
    model = lt.Model(grid, {"a": 20}, phases=[lt.Phase(rules, schedule=schedule, repeat=2)])

    def run(key):
        return js.simulate(model, 20 * TIMES, key=key, replicates=5, save="grids").grids

    with kernels.compilers_used() as used:
        found = run(KEY) if schedule != "replacement" else jax.jit(run)(KEY)
    assert used == {kernels.Compiler.HOST}
    with kernels.imposing(None):
        assert_array_equal(found, run(KEY))


@pytest.mark.parametrize("spread", [1, 2, 5, 300])
def test_swaps_at_once_are_swaps_in_turn(spread):
    chosen = np.arange(200) + np.random.default_rng(0).integers(spread, size=(20, 200))
    chosen[0] = np.arange(200) + spread  # the longest chains
    expected = np.tile(np.arange(500), (20, 1))
    for row, choices in zip(expected, chosen, strict=True):
        for index, other in enumerate(choices):
            row[[index, other]] = row[[other, index]]
    found = jax.jit(jax.vmap(population.swapped_out))(chosen.astype(np.int32))
    assert_array_equal(found, expected[:, :200])


GROWTH = lt.Model(
    lt.Grid((12, 12)),
    {"cell": 2},
    params={"p": 0.9},
    phases=[lt.Phase([lt.Divide("cell", prob="p"), lt.Die("cell", prob=0.05)], repeat=2)],
)


@pytest.mark.slow
def test_a_path_depends_on_nothing_but_its_key_and_number(monkeypatch):
    def grids(times=TIMES, replicates=40, **options):
        return js.simulate(
            GROWTH, times, key=KEY, replicates=replicates, save="grids", **options
        ).grids

    expected = grids()
    assert len(np.unique(expected[:, -1], axis=0)) == 40
    assert_array_equal(grids([2.5, 5], 3), expected[:3, [2, 5]])
    assert_array_equal(jax.jit(lambda p: grids(params={"p": p}))(0.9), expected)
    assert_array_equal(grids(initial={"cell": np.tile([2, 9], 20)})[::2], expected[::2])
    monkeypatch.setattr(request, "_FEWEST_SLOTS", 8)
    monkeypatch.setattr(schedules, "MOST_CACHED", 8)
    assert_array_equal(grids(), expected)
    stepper = lt.Stepper(GROWTH, key=KEY, replicate=7)
    turns = [stepper.step() for _ in range(5)]
    assert_array_equal(stepper.grid, expected[7, -1])
    table = js.trace(GROWTH, TIMES, key=KEY, replicate=7)
    assert list(table["u"]) == [u for each in turns for u in each["u"]]


@pytest.mark.slow
def test_failures_have_a_status_and_a_message():
    with pytest.raises(js.SimulationError, match="replicate 0 failed in step .*capacity=8"):
        js.simulate(GROWTH, TIMES, key=KEY, capacity=8)
    run = jax.jit(lambda p: js.simulate(GROWTH, TIMES, key=KEY, params={"p": p}))(
        jnp.array([0.5, 0.99])
    )
    assert run.status.tolist() == [0, js.Status.BAD_PROPENSITY]
    assert (
        run["cell"][1].tolist() == [2, -1, -1, -1, -1, -1] and np.isnan(run.mean("cell")[1:]).all()
    )


def test_the_audit_finds_a_planted_fault(monkeypatch):
    monkeypatch.setattr(step, "close_up", lambda context, world, daughters: world)
    model = lt.Model(lt.Grid(9), {"cell": 3}, phases=[lt.Phase([lt.Die("cell", prob="time >= 2")])])
    with pytest.raises(
        js.SimulationError, match="replicate 0 failed in step 3.*audit found that the population"
    ):
        js.simulate(model, TIMES, key=KEY, audit=True)


def test_it_lowers_for_accelerators():
    run = jax.jit(lambda key: js.simulate(GROWTH, TIMES, key=key, replicates=4)["cell"])
    for platform in ("cuda", "tpu"):
        module = jax.export.export(run, platforms=[platform])(KEY).mlir_module()
        assert "stablehlo.scatter" in module and "xla_cpu_small_call" not in module


@pytest.mark.slow
@pytest.mark.parametrize("dt", [0.1, 1000])
def test_a_field_is_exact_at_any_step(dt):
    grid = lt.Grid((3, 4, 2), boundary=("periodic", "wall", "absorbing"))
    start = np.arange(24.0).reshape(grid.shape)
    field = lt.Field(diffusion=2, decay=0.1, secretion={"cell": 3}, initial=start)
    model = lt.Model(grid, {"cell": [(0, 1, 1)]}, fields={"c": field}, dt=dt)
    system = np.zeros((25, 25))
    for index, site in enumerate(np.ndindex(grid.shape)):
        system[index, [index, 24]] = -0.1, 3 * (site == (0, 1, 1))
        for x, y, z in grid.directions + np.array([site]):
            system[index, index] -= 2 * (0 <= y < 4)
            if 0 <= y < 4 and 0 <= z < 2:
                system[index, np.ravel_multi_index((x % 3, y, z), grid.shape)] += 2
    run = js.simulate(model, [2 * dt], key=KEY, save="grids")
    assert_allclose(
        run["c"].ravel(), (expm(2 * dt * system) @ [*start.ravel(), 1])[:24], rtol=1e-5, atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["shuffle", "simultaneous"])
def test_rivals_and_targets_win_half_the_time_each(schedule):
    rules = [
        lt.Move("left", prob=1, weights={(0, 1): 1}),
        lt.Move("right", prob=1, weights={(0, -1): 1}),
        lt.Interact("killer", "prey", prob=1, result=("killer", None), pairing="pick"),
    ]
    initial = {"left": [(0, 0)], "right": [(0, 2)], "killer": [(1, 1)], "prey": [(1, 0), (1, 2)]}
    model = lt.Model(lt.Grid((2, 3)), initial, phases=[lt.Phase(rules, schedule=schedule)])
    grids = js.simulate(model, [1], key=KEY, replicates=20_000, save="grids", audit=True).grids[
        :, 0
    ]
    assert ((grids > 0).sum((1, 2)) == 4).all() and (grids[:, 0, 1] > 0).all()
    assert_mean(grids[:, 0, 1] == 1, 0.5)
    assert_mean(grids[:, 1, 0] == 0, 0.5)


KINDS, CHANCES = st.sampled_from("ab"), st.sampled_from([0.1, 0.25])
FATES = st.tuples(*[st.sampled_from(["a", "b", None])] * 2)
BLOCKED = st.sampled_from(["lost", "redraw"])
ALONE = st.one_of(
    st.builds(lt.Move, KINDS, prob=CHANCES, blocked=BLOCKED),
    st.builds(lt.Divide, KINDS, prob=CHANCES, blocked=BLOCKED, daughter=KINDS),
    st.builds(lt.Die, KINDS, prob=CHANCES),
    st.builds(lt.Change, KINDS, KINDS, prob=CHANCES),
    st.builds(lt.Influx, KINDS, prob=CHANCES),
    st.builds(lt.Interact, KINDS, KINDS, prob=CHANCES, result=FATES, pairing=st.just("pick")),
)
PAIRS = st.builds(lt.Interact, KINDS, KINDS, prob=CHANCES, result=FATES)
RULES = st.lists(ALONE, min_size=2, max_size=4) | st.lists(PAIRS, min_size=1, max_size=2)
GRIDS = st.builds(
    lt.Grid,
    st.sampled_from([(4, 5), (17,), (3, 3, 3)]),
    boundary=st.sampled_from(["absorbing", "wall", "periodic"]),
    neighborhood=st.sampled_from(["von_neumann", "moore"]),
)
PHASES = st.lists(
    st.builds(lt.Phase, RULES, schedule=st.sampled_from(SCHEDULES)), min_size=1, max_size=2
)


@pytest.mark.slow
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(GRIDS, PHASES)
def test_the_population_adds_up_for_any_rules(grid, phases):
    model = lt.Model(grid, {"a": 5, "b": 4}, phases=phases)
    run = js.simulate(model, np.arange(12), key=KEY, replicates=16, save="grids", audit=True)
    total = 9 + run["births"] + run["entries"] - run["deaths"] - run["exits"]
    assert_array_equal(run["a"] + run["b"], total)
    assert_array_equal((run.grids > 0).reshape(16, 12, -1).sum(2), total)


@pytest.mark.slow
def test_mapped_keys_and_numbers_of_agents_give_the_paths_of_separate_runs():
    def run(key, count):
        return js.simulate(GROWTH, TIMES, key=key, replicates=2, initial={"cell": count})["cell"]

    keys = jax.random.split(KEY, 3)
    assert_array_equal(jax.vmap(run)(keys, np.array([1, 5, 9]))[1], run(keys[1], 5))
