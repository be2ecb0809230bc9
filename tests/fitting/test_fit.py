"""Estimates and their uncertainty, against SciPy on closed forms and against simulation."""

import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxsim as js

KEY, TIMES = jax.random.key(0), np.linspace(0.5, 12, 24)
DECAY = js.DDE(
    lambda t, y, past, p: {"y": -p["a"] * past(p["tau"])["y"]},
    history={"y": 1},
    params={"a": 0.5, "tau": 1.5},
)
FREE = {"a": (0.1, 1), "tau": (0.2, 4)}


def noisy(generator, sd=0.05):
    with jax.enable_x64(True):
        exact = js.solve(DECAY, TIMES)["y"]
    return pd.DataFrame({"time": TIMES, "name": "y", "value": generator.normal(exact, sd)})


@pytest.mark.slow
def test_intervals_for_a_delay_cover_the_truth_95_times_in_100():
    generator, profiled, plain = np.random.default_rng(0), 0, 0
    for _ in range(200):
        fit = js.fit(DECAY, noisy(generator), free=FREE, key=KEY, starts=2)
        low, high = fit.interval("tau")
        profiled += low < 1.5 < high
        plain += abs(fit.params["tau"] - 1.5) < stats.t.ppf(0.975, 22) * fit.stderr["tau"]
    for covered in (profiled, plain):
        assert stats.binomtest(covered, 200, 0.95).pvalue > 0.001
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_a_bound_failed_starts_and_the_plot():
    data = noisy(np.random.default_rng(1))
    fit = js.fit(DECAY, data, free={"a": (0.1, 0.4), "tau": (-4, 4)}, key=KEY)
    assert fit.converged and fit.at_bound == ("a",) and fit.params["a"] == pytest.approx(0.4)
    assert fit.interval("a")[1] == np.inf
    assert "starts failed: NEGATIVE_LAG" in repr(fit) and "on a bound" in repr(fit)
    assert len(fit.plot(profiles=True).axes) == 4
    with pytest.raises(js.SimulationError, match="every start failed.*a lag is negative"):
        js.fit(DECAY, data, free={"a": (0.1, 1), "tau": (-4, -1)}, key=KEY)


@pytest.mark.slow
def test_another_optimiser_finds_the_same_minimum():
    data = noisy(np.random.default_rng(2))
    usual = js.fit(DECAY, data, free=FREE, key=KEY, starts=2)
    other = js.fit(DECAY, data, free=FREE, key=KEY, starts=2, optimizer=optax.adam(0.02))
    assert other.converged and other.deviance == pytest.approx(usual.deviance, abs=0.02)
    assert not js.fit(DECAY, data, free=FREE, key=KEY, starts=1, iterations=1).converged


@pytest.mark.slow
def test_the_loss_is_a_plain_function():
    data = noisy(np.random.default_rng(3)).assign(sigma=0.05)
    loss = js.loss_function(DECAY, data)

    def direct(tau):
        misfit = js.solve(DECAY, TIMES, params={"tau": tau})["y"] - data["value"].to_numpy()
        return (misfit**2).sum() / 0.05**2

    found = jax.jit(jax.value_and_grad(lambda tau: loss({"tau": tau})))(1.4)
    assert_allclose(found, jax.value_and_grad(direct)(1.4), rtol=1e-4)


def concentration(time, dose, k, lag, baseline):
    return baseline * np.exp(-k * time) + dose * np.exp(-k * (time - lag)) * (time >= lag)


@pytest.mark.slow
def test_subjects_doses_and_every_error_model_against_scipy():
    names = ["additive", "proportional", "combined", "lognormal"]
    model = js.Network(
        {"C": 1},
        [js.Reaction("C ->", rate="k")],
        {"k": 0.3, "lag": 0.3, "unused": 1},
        rules=dict.fromkeys(names, "C"),
    )
    generator, amounts, rows = np.random.default_rng(4), {"a": 10, "b": 30}, []
    for (subject, amount), count in zip(amounts.items(), (25, 30), strict=True):
        for name, spread in zip(names, (0, 0.1, 0.1, 0.1), strict=True):
            for time in [0.1, *generator.uniform(1, 15, count)]:
                true = concentration(time, amount, 0.25, 0.6, 2)
                sd = np.hypot(spread * true, 0.2 * (name in ("additive", "combined")))
                rows.append((subject, time, name, generator.normal(true, sd)))
    data = pd.DataFrame(rows, columns=["subject", "time", "name", "value"])
    fit = js.fit(
        model,
        data,
        free={"k": (0.01, 2), "lag": (0.2, 0.9), "C": (0.1, 10), "unused": (1, 2)},
        key=KEY,
        starts=4,
        error={name: name for name in names},
        doses={subject: [js.Dose("lag", "C", amount)] for subject, amount in amounts.items()},
    )

    def deviance(logs):
        *kinetics, sd, cv, both_sd, both_cv, log_sd = np.exp(logs)
        mean = concentration(data["time"], data["subject"].map(amounts), *kinetics)
        laws = [stats.norm(mean, s) for s in (sd, cv * mean, np.hypot(both_sd, both_cv * mean))]
        laws.append(stats.lognorm(log_sd, scale=mean))
        return -2 * sum(
            law.logpdf(data["value"])[data["name"] == n].sum()
            for law, n in zip(laws, names, strict=True)
        )

    reference = optimize.minimize(deviance, np.log([0.25, 0.6, 2, 0.2, 0.1, 0.2, 0.1, 0.1]))
    labels = ["sd.additive", "cv.proportional", "sd.combined", "cv.combined", "sd.lognormal"]
    found = [*list(fit.params.values())[:3], *(fit.error_sizes[label] for label in labels)]
    assert_allclose(found, np.exp(reference.x), rtol=2e-3)
    assert fit.unidentified == ("unused",) and fit.stderr["unused"] == np.inf
    assert len(fit.minima) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": {"tau": (4, 1)}}, "bounds of 'tau' are reversed"),
        ({"free": {"tau": (0, np.inf)}}, "bounds of 'tau' must be two finite"),
        ({"free": {"tua": (1, 4)}}, "did you mean 'tau'"),
        ({"params": {"tau": 2}}, "both free and given"),
        ({"error": "known"}, "has no SD"),
        ({"error": "lognormal"}, "row .* above zero"),
        ({"t0": 1}, "row 2 is at time 0.5, before t0"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(js.ModelError, match=message):
        js.fit(DECAY, noisy(np.random.default_rng(5)), key=KEY, **{"free": FREE} | options)


@pytest.mark.slow
def test_jakstat(shared_data):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "jakstat.py"))
    path = shared_data / "measurements" / "jakstat.csv"
    model = example["make_model"](*example["receptor_of"](pd.read_csv(path)))
    for seed in range(5):
        fit = js.fit(
            model, path, free=example["FREE"], outputs=example["OUTPUTS"], key=jax.random.key(seed)
        )
        assert fit.chi2 <= 42.71 and abs(fit.params["tau"] - 4.094) < 0.05
        assert fit.unidentified == ("k2", "k3")
        assert fit.minima["fit.loss"][1] == pytest.approx(42.962, abs=0.005)
    # Near the minimum the profile rises by the square of the distance in standard errors.
    index, step = fit._bounds.names.index("tau"), 0.1 * fit.stderr["tau"]
    values = np.tile(list(fit.params.values()), (2, 1))
    values[:, index] += [-step, step]
    rises = fit._refit(fit._bounds.point(values), index).losses - fit.deviance
    assert rises.mean() == pytest.approx(0.01, rel=0.03)


ORAL = js.Network(
    {"gut": 0, "C": 0},
    [js.Reaction("gut -> C", rate=1), js.Reaction("C ->", rate="k")],
    {"k": 0.5, "lag": 0.1, "dose": 10},
)


@pytest.mark.slow
def test_wide_bounds_a_kink_and_zeros():
    times, doses = np.array([0.5, 1, 2, 3, 5, 8]), [js.Dose("lag", "gut", "dose")]
    exact = js.solve(ORAL, times, params={"k": 0.3, "lag": 0.5}, doses=doses)["C"]
    data = pd.DataFrame({"time": times, "C": exact + np.array([-0.5, 0.1, -0.1, 0.05, 0, 0.1])})
    free = {"k": (0.01, 2), "lag": (0, 0.9), "dose": (1, 100)}

    def fit(table=data, **options):
        return js.fit(ORAL, table, key=KEY, doses=doses, **{"free": free} | options)

    usual, wide = fit(), fit(free=free | {"k": (0, 1000), "dose": (0, 1e9)}, starts=1)
    assert usual.params["lag"] == pytest.approx(0.5, abs=1e-3) and len(usual.minima) == 1
    assert wide.deviance == pytest.approx(usual.deviance, abs=0.01) and not wide.at_bound
    with pytest.raises(js.ModelError, match="row 2: 'C' is zero"):
        fit(data.clip(lower=0), error="proportional")
    with pytest.raises(js.ModelError, match="for a batch, use jax.vmap"):
        usual.loss({"k": np.ones(2)})


def test_a_measurement_listed_before_a_dose_is_a_trough():
    """Doses of 100 at 0, in three parts, at 24 and, by ADDL, at 48, with a half-life of 24."""
    model = js.Network({"A": 0}, [js.Reaction("A ->", rate="k")], {"k": 0.1})
    rows = [(0, 60, 0, None), (0, 0, 0, 60), (0, 15, 0, None), (0, 25, 0, None), (0, 0, 0, 100)]
    rows += [(24, 0, 0, 50), (24, 100, 1, None), (24, 0, 0, 150), (48, 0, 0, 75)]
    data = pd.DataFrame(rows, columns=["time", "amt", "addl", "dv"]).assign(ii=24, sigma=1)
    fit = js.fit(
        model,
        data,
        free={"k": (0.001, 1)},
        key=jax.random.key(0),
        starts=1,
        dosed="A",
        outputs=["A"],
    )
    assert fit.params["k"] == pytest.approx(np.log(2) / 24, 1e-6) and fit.chi2 < 1e-6
    with jax.enable_x64(False):
        assert fit.loss({}) < 1e-3
