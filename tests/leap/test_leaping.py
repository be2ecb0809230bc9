"""Tau-leaping against exact moments. `slack` is the error that the method is allowed."""

import itertools

import jax
import numpy as np
import pandas
import pytest
from matplotlib import pyplot
from statistical import assert_mean, assert_moments, assert_poisson
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app
from jaxsim.leap import advice, firings, size
from jaxsim.network.table import plan_for

KEY, SIZE, R = jax.random.key(8), 4096, js.Reaction
LINEAR = js.Network(
    {"X": 0},
    [R("-> X", rate="k"), R("X -> 2 X", rate="birth"), R("X ->", rate="death")],
    {"k": 1e6, "birth": 0, "death": 1},
)
DELAYED = js.Network(
    {"G": 1, "N": 0, "X": 0},
    [
        R("G -> G + N", rate="k", delay="tau", then="N -> X", name="make"),
        R("X ->", rate="death"),
    ],
    {"k": 1e5, "tau": 2, "death": 1},
)


def leap(model, times, replicates=SIZE, **options):
    return js.simulate(model, times, key=KEY, replicates=replicates, algorithm="leap", **options)


def assert_close(samples, mean, variance, error=0.01):
    samples = np.asarray(samples, float)
    assert_mean(samples, mean, slack=error / 5 * mean)
    assert_mean((samples - samples.mean(0)) ** 2, variance, slack=2 * error * variance)


def steps(run):
    return np.mean(run.state._arrays["steps"])


def test_a_steady_state_keeps_its_variance():
    times = np.array([0.001, 1, 30])
    run, mean = leap(LINEAR, times, save_state=True), 1e6 * -np.expm1(-times)
    assert_close(run["X"], mean, mean)
    assert steps(run) < 1000 and np.mean(np.asarray(run.events)) == pytest.approx(59e6, rel=1e-3)


def test_growth_is_not_biased_and_the_error_falls_with_the_tolerance():
    options = {"params": {"k": 0, "birth": 2}, "initial": {"X": 10**4}, "save_state": True}
    errors = [
        abs(leap(LINEAR, [10], tolerance=each, **options).mean("X")[0] / (1e4 * np.exp(10)) - 1)
        for each in (0.1, 0.05)
    ]
    assert errors[0] > 2 * errors[1]
    assert_close(leap(LINEAR, [10], **options)["X"], 1e4 * np.exp(10), 3e4 * np.exp(20))


@pytest.mark.parametrize("tolerance", [0.03, 0.9])
def test_a_species_runs_out_and_is_never_negative(tolerance):
    options = {"params": {"k": 0}, "initial": {"X": 10**5}, "save_state": True}
    run = leap(LINEAR, [11, 99], tolerance=tolerance, **options)
    assert not run["X"][:, 1].any() and (run.events == 10**5).all()
    assert_mean(run["X"][:, 0], 1e5 * np.exp(-11), slack=tolerance / 2)


def test_small_counts_take_the_exact_path():
    options = {"params": {"k": 20}, "save_state": True}
    exact = js.simulate(LINEAR, [5, 50], key=KEY, replicates=SIZE, **options)
    assert (leap(LINEAR, [5, 50], **options)["X"] == exact["X"]).mean() > 0.99


@pytest.mark.slow
def test_a_replicate_depends_on_its_key_and_values_alone():
    rates = np.geomspace(10, 1e7, SIZE)
    whole = leap(LINEAR, [1, 2], params={"k": rates})["X"]
    part = leap(LINEAR, [1, 2], range(SIZE - 2, SIZE), params={"k": rates[-2:]})
    assert np.array_equal(part["X"], whole[-2:])
    traced = jax.jit(lambda: leap(LINEAR, [1, 2], params={"k": rates}, save="moments").mean("X"))
    np.testing.assert_allclose(traced(), np.mean(np.asarray(whole), 0), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.xla
def test_a_leap_that_would_go_negative_is_dropped(monkeypatch):
    """Without the bounds that make it all but impossible."""
    monkeypatch.setattr(size, "FEWEST", 1)
    monkeypatch.setattr(size, "_MOST_TURNOVER", 9)
    monkeypatch.setattr(size, "_FEWEST_FIRINGS", 0.1)
    run = leap(js.Network({"A": 30, "B": 0}, [R("A -> B", rate=1)]), np.arange(30), tolerance=0.9)
    assert (run["A"] >= 0).all() and (run["A"] + run["B"] == 30).all()


@pytest.mark.parametrize("death", [0.5, pytest.param(100, marks=pytest.mark.slow)])
def test_delayed_initiations_are_pending_together(death):
    times = np.array([1, 2, 2.1, 3.3, 6])
    run = leap(DELAYED, times, 1024, params={"death": death}, save_state=True)
    mean, pending = (
        1e5 * -np.expm1(-death * np.maximum(times - 2, 0)) / death,
        1e5 * times.clip(max=2),
    )
    assert_close(run["X"], mean, mean)
    assert_close(run.pending("make"), pending, pending)
    assert np.array_equal(run["N"], run.pending("make")) and steps(run) < 1e4


@pytest.mark.slow
def test_a_run_goes_on_with_its_batches(tmp_path):
    whole = leap(DELAYED, [2.7, 5], 1024, save_state=True)
    leap(DELAYED, [2.7], 1024, save_state=True).save(tmp_path / "first.nc")
    state = js.load_result(tmp_path / "first.nc").state
    with pytest.raises(js.ModelError, match="'make' cannot be shortened"):
        leap(DELAYED, [5], None, state=state, params={"tau": 1})
    with pytest.raises(js.ModelError, match="must go on in the same way"):
        js.simulate(DELAYED, [5], key=KEY, state=state)
    assert np.array_equal(leap(DELAYED, [5], None, state=state)["X"][:, 0], whole["X"][:, 1])


@pytest.mark.slow
def test_bursts_leap():
    sizes = ["geometric(20)", "1 + poisson(3)", 4]
    reactions = [R(f"-> {x}", rate=1e4, burst=n) for x, n in zip("ABC", sizes, strict=True)]
    run = leap(js.Network(dict.fromkeys("ABC", 0), reactions), [10], save_state=True)
    for name, mean, square in ("A", 20, 820), ("B", 4, 19), ("C", 4, 16):
        assert_close(run[name], 1e5 * mean, 1e5 * square)
    assert steps(run) < 100


@pytest.mark.slow
def test_leaps_end_on_events_and_doses_and_pass_no_threshold():
    events = [js.Event("X >= 500000", {}, stop=True), js.Event("time >= 1", {"k": 0})]
    reactions = [R("-> X", rate=1e5), R("-> Y", rate="k"), R("-> Z", propensity="1e6 * (Z < 7e4)")]
    model = js.Network(dict.fromkeys("XYZ", 0), reactions, {"k": 1e5}, events=events)
    run = leap(model, [9], doses=[js.Dose(2, "X", 10**5)], save_state=True)
    assert (run["X"] == 500_000).all() and (run["Z"] == 70_000).all() and steps(run) < 3000
    assert_moments(run.stopped_at, 4, 4e-5)
    assert_poisson(run["Y"][:, 0], 1e5)


@pytest.mark.slow
def test_a_critical_reaction_follows_what_leaps():
    """One molecule decays at a rate that grows with X, which a Python function reads."""
    reactions = [
        R("X -> 2 X", rate=1),
        R("A ->", propensity=lambda t, x, p: 1e-7 * x["X"] * x["A"]),
    ]
    run = leap(js.Network({"X": 10**5, "A": 30}, reactions), [5], tolerance=0.1)
    assert_mean(run["A"], 30 * np.exp(-0.01 * np.expm1(5)), slack=0.05)


@pytest.mark.slow
def test_a_narrow_peak_in_a_law_is_not_passed_over():
    reactions = [R("-> A", rate=1e4), R("-> Y", propensity="1e3 + 1e4 * exp(-(A / 100 - 1100)^2)")]
    run = leap(js.Network({"A": 10**5, "Y": 0}, reactions), [2], 1024)
    assert_mean(run["Y"], 2000 + 100 * np.sqrt(np.pi), slack=2)


@pytest.mark.slow
def test_hundreds_of_reactions():
    names = [f"S{index}" for index in range(15)]
    reactions = [R(f"{a} -> {b}", rate=0.1) for a, b in itertools.permutations(names, 2)]
    run = leap(js.Network(dict.fromkeys(names, 0) | {"S0": 10**6}, reactions), [1], 1024)
    chance = (1 - np.exp(-1.5)) / 15
    assert_close(run["S9"], 1e6 * chance, 1e6 * chance * (1 - chance))


def test_failures_are_reported():
    for params, message in ({"death": -1}, "'X ->' is negative"), ({"birth": 3}, "overflow"):
        with pytest.raises(js.SimulationError, match=message):
            leap(LINEAR, [30], params=params, initial={"X": 1000}, save_state=True)


def test_a_result_says_that_it_is_approximate(tmp_path):
    run = leap(LINEAR, [1], save_state=True)
    for suffix in "nc", "csv":
        run.save(tmp_path / f"run.{suffix}")
    loaded = js.load_result(tmp_path / "run.nc")
    assert loaded.approximate and loaded.tolerance == 0.03 and "approximate" in repr(loaded)
    assert pandas.read_csv(tmp_path / "run.csv")["approximate"].all()
    assert "approximate" in run.plot().get_suptitle()
    pyplot.close()
    exact = js.simulate(LINEAR, [0], key=KEY, replicates=range(SIZE, 2 * SIZE), save_state=True)
    with pytest.raises(js.ModelError, match="algorithm: leap and unrolled"):
        js.merge([run, exact])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (js.Network({"X": 0}, [R("-> X", rate="time", name="ramp")]), {}, "'ramp' reads the time"),
        (js.Network({"X": 0}, events=[js.Event("X % 5 == 1", {})]), {}, "a count is rounded"),
        (js.Network({"X": 0}, [R("-> X", rate=1)] * 1001), {}, "the most is 1,000"),
        (LINEAR, {"tolerance": 0}, "tolerance must be"),
        (LINEAR, {"tolerance": 0.1, "algorithm": "auto"}, "this run is exact"),
        (js.load("scratch_assay"), {}, "is for networks"),
    ],
)
def test_what_cannot_leap_is_refused_by_name(model, options, message):
    with pytest.raises(js.ModelError, match=message):
        js.simulate(model, [1], key=KEY, **{"algorithm": "leap"} | options)


def test_a_long_exact_run_says_that_leaping_exists(monkeypatch):
    clock = iter([0, *np.arange(9, 15, 0.4)])  # The pause is a compilation.
    monkeypatch.setattr(advice, "time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
    report = advice.advising(js.load("sir")._definition, None)
    with pytest.warns(UserWarning, match='about 67 minutes to go.*algorithm="leap"') as caught:
        for fraction in 0, *np.arange(12) * 1e-4:
            report(fraction)
    assert len(caught) == 1


@pytest.mark.slow
def test_validation_gives_the_error_and_the_time_saved():
    given = {"params": {"k": 2e4}, "algorithm": "leap", "key": KEY, "replicates": SIZE}
    report = js.validation.validate(LINEAR, [1, 5], **given)
    assert report.passed and "times as fast" in report.summary() and "% ± " in report.summary()
    table = report.to_dataframe()
    assert (abs(table["percent"] - 100) < 4 * table["uncertainty"] + 0.1).all()


@pytest.mark.slow
def test_validation_rejects_a_leap_that_inflates_the_variance(monkeypatch):
    command = ["validate", "--algorithm", "leap", "--case", "large-immigration"]
    outcome = CliRunner().invoke(app, command)
    assert outcome.exit_code == 0 and "% of the true ones" in outcome.stdout
    simulate, poisson = js.api.simulate, firings.poisson
    monkeypatch.setattr(firings, "poisson", lambda word, mean: 2 * poisson(word, mean / 2))
    changed = {"precision": "double"}  # so that it is compiled again
    monkeypatch.setattr(js.api, "simulate", lambda *x, **given: simulate(*x, **given | changed))
    assert CliRunner().invoke(app, command).exit_code == 1


@pytest.mark.slow
def test_a_table_leaps_beside_its_critical_reactions_and_events():
    """Each X is born and dies by the thousand, and each Y rarely, by laws that a table groups."""
    species, reactions = {"reset": 0}, []
    for i in range(12):
        species |= {f"X{i}": 0, f"Y{i}": 0}
        for name, birth in (f"X{i}", 2000 + 100 * i), (f"Y{i}", 1 + i / 4):
            reactions.append(R(f"-> {name}", propensity=f"{birth} * on"))
            reactions.append(R(f"{name} ->", propensity=f"{name} / (1 + reset)"))
    events = [js.Event("time >= 1", {"reset": 1, "on": 0})]
    model = js.Network(species, reactions * 2, {"on": 1}, events=events)
    assert plan_for(model._definition, "float32", "leap").table is not None
    run = leap(model, [2], 2048, save_state=True)
    assert steps(run) < run.events.mean() / 50
    left = -np.expm1(-2) / np.e
    for i in 0, 11:
        assert_close(run[f"X{i}"][:, 0], *[(2000 + 100 * i) * left] * 2)
        assert_poisson(run[f"Y{i}"][:, 0], (1 + i / 4) * left)
