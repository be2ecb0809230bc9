"""Networks as equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose
from statistical import assert_mean

import jaxsim as js
from jaxsim.dde.equations.interpreter import is_past
from jaxsim.dde.equations.systems import problem_for
from jaxsim.dde.solving import system_for

R = js.Reaction


def test_mass_action_has_its_factorial():
    times = np.linspace(0, 5, 6)
    model = js.Network({"A": 1}, [R("2 A ->", rate=1)])
    assert_allclose(js.solve(model, times)["A"], 1 / (1 + times), atol=1e-7)


@pytest.mark.slow
def test_a_linear_delayed_network_follows_its_ensemble_mean():
    model = js.Network(
        {"G": 3, "M": 0, "P": 5},
        [
            R("G -> G + 2 M", rate="1 + sin(time)", delay=1.5, hold=True, name="make"),
            R("M -> P", rate=0.4, delay="tau"),
            R("P ->", rate=0.3, delay=0.7, then="-> M"),
        ],
        {"tau": 0},
    )
    times = np.linspace(0, 9, 10)
    sol, run = (
        js.solve(model, times),
        js.simulate(model, times, key=jax.random.key(2), replicates=20_000),
    )
    assert sol.names == ("G", "M", "P")
    for name in sol.names:
        assert_mean(run[name], sol[name], slack=1e-9)
    assert_mean(run.pending("make"), sol.pending("make"), slack=1e-9)


@pytest.mark.slow
def test_events_fire_at_their_time_which_has_a_derivative():
    model = js.Network(
        {"X": 1, "resets": 0},
        [R("X -> 2 X", rate="k")],
        {"k": 1, "top": 2},
        events=[
            js.Event("X >= top", {"X": 1, "resets": "resets + 1"}),
            js.Event("time > 3", {"k": 0}),
        ],
        rules={"double": "2 * X"},
    )
    sol = js.solve(model, [3, 9])
    assert_allclose(sol["double"], 2 * np.exp(3) / 16, rtol=1e-6)
    assert sol["resets"].tolist() == [4, 4] and sol["k"].tolist() == [0, 0]
    slope = jax.grad(lambda top: js.solve(model, [3, 9], params={"top": top})["X"][1])(2.0)
    assert_allclose(slope, -4 * np.exp(3) / 32, rtol=1e-6)


def test_repeated_and_overlapping_doses():
    model = js.Network({"A": 0, "B": 0}, [], {"gap": 0.1})
    doses = [js.Dose(0, "A", 1, every="gap"), js.Dose(1, "B", 6, duration=3, every=2, count=2)]
    sol = js.solve(model, [0, 0.3, 2, 3.5, 50], doses=doses)
    assert_allclose(sol["A"], [1, 4, 21, 36, 501])
    assert_allclose(sol["B"], [0, 0, 2, 6, 12], atol=1e-12)
    with pytest.raises(js.ModelError, match="every of dose 0 is 0"):
        js.solve(model, [1], doses=doses, params={"gap": [1, 0]})
    with pytest.raises(js.ModelError, match="time of dose 0 is 0; it must be t0 or later"):
        js.solve(model, [1], doses=doses, t0=0.5)


def test_what_has_no_mean_field_is_refused_by_name():
    reactions = [R("-> I", rate=1, delay=1, name="enter"), R("I ->", rate=1, cancels="enter")]
    with pytest.raises(js.ModelError, match="'I ->' has cancels="):
        js.solve(js.Network({"I": 0}, reactions), [1])
    model = js.Network({"I": 0}, reactions[:1], events=[js.Event("I == 3", {"I": 0}, name="full")])
    with pytest.raises(js.ModelError, match="event 'full' tests"):
        js.solve(model, [1])


@pytest.mark.parametrize("duration", [1e-6, 1 / 3600, 1 / 60, 0.1])
def test_brief_infusions_keep_their_amount_in_single_precision(duration):
    with jax.enable_x64(False):
        dose = js.Dose(0, "A", 100, duration=duration, every=24)
        assert_allclose(js.solve(js.Network({"A": 0}), [8759], doses=dose)["A"], 36_500, rtol=1e-5)


@pytest.mark.slow
def test_many_delays_are_read_together_and_have_their_derivatives():
    """A_i decays at k into B_i after tau_i, and C_i is made at t^2 and completes after as long."""
    lags, times = np.linspace(0, 2.2, 12), np.array([0.5, 1.7, 3])
    species, reactions = {}, []
    for i in range(len(lags)):
        species |= {f"A{i}": 10 + i, f"B{i}": 0, f"C{i}": 0}
        reactions += [
            R(f"A{i} -> B{i}", rate="k", delay=f"tau{i}"),
            R(f"-> C{i}", propensity="time^2", delay=f"tau{i}"),
        ]
    model = js.Network(species, reactions, {"k": 0.7} | {f"tau{i}": 1 for i in range(len(lags))})

    def ends(lags):
        found = js.solve(model, times, params={f"tau{i}": x for i, x in enumerate(lags)})
        return jnp.array([[found[f"{name}{i}"] for i in range(len(lags))] for name in "BC"])

    def exact(lags):
        since = jnp.maximum(times[None] - lags[:, None], 0)
        return jnp.array([(10 + np.arange(12))[:, None] * -jnp.expm1(-0.7 * since), since**3 / 3])

    assert_allclose(ends(lags), exact(lags), atol=1e-6)
    found, right = (jax.grad(lambda x, f=f: f(x).sum())(lags) for f in (ends, exact))
    assert_allclose(found, right, rtol=1e-5)
    problem = problem_for(system_for(model), np.dtype(float))[0]
    assert sum(map(is_past, problem.functions.dynamics.jaxpr.eqns)) == 1


def test_many_delays_read_a_covariate_as_it_was_at_initiation():
    lags = np.arange(1, 9) / 4
    reactions = [R(f"-> X{i}", propensity="WT", delay=lag) for i, lag in enumerate(lags)]
    model = js.Network({f"X{i}": 0 for i in range(8)}, reactions, {"WT": 1})
    table = pandas.DataFrame({"ID": 1, "TIME": [0, 2, 3], "WT": [1, 5, 5]})
    options = {"outputs": list(model.species), "covariates": ["WT"], "covariate_rule": "monolix"}
    found = js.predict(model, table, **options).iloc[-1][list(model.species)]
    assert_allclose(found.to_numpy(float), 3 - lags + 4 * np.maximum(1 - lags, 0), rtol=1e-6)
