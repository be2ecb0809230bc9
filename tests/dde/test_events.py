"""Events in a delay equation, and solves that stop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsim as js

FALLING = js.DDE(
    lambda t, y, past, p: {"x": -p["k"] * y["x"], "clock": 1},
    history={"x": 8, "clock": 0},
    params={"k": 1.0},
    observe=lambda t, y, past, p: {"now": t},
    events=[js.Event("x < 1", {}, stop=True)],
)


def test_a_member_stops_and_holds_its_state(tmp_path):
    solution = js.solve(FALLING, [1, 5, 9], params={"k": [1, 0.1]})
    solution.save(tmp_path / "stopped.nc")
    for each in (solution, js.load_result(tmp_path / "stopped.nc")):
        assert each.names == ("x", "clock", "now")
        assert_allclose(each.stopped_at, [np.log(8), np.inf], 1e-7)
        assert_allclose(each["x"][0], [8 / np.e, 1, 1], 1e-7)
        assert_allclose(each["now"], [[1, np.log(8), np.log(8)], [1, 5, 9]], 1e-7)


@pytest.mark.slow
def test_the_time_of_a_stop_has_a_gradient():
    def at_the_stop(k):
        solution = js.solve(FALLING, [9], params={"k": k})
        return jnp.array([solution.stopped_at, solution["clock"][0], solution["x"][0]])

    assert_allclose(jax.jacrev(at_the_stop)(2.0), [-np.log(8) / 4] * 2 + [0], atol=1e-6)


@pytest.mark.slow
def test_the_rocking_suitcase():
    """The times are those of Shampine and Thompson's tutorial for dde23."""

    def rhs(t, y, past, p):
        push = 0.75 * jnp.sin(1.37 * t + np.arcsin(0.248 / 0.75))
        pull = jnp.sin(y["q"]) - 0.248 * p["s"] * jnp.cos(y["q"])
        return {"q": y["v"], "v": pull - past(0.1)["q"] + push}

    events = [
        js.Event("s * q < 0", {"s": "-s", "v": "0.913 * v", "landed": "time"}),
        js.Event("abs(q) >= pi / 2", {}, stop=True),
    ]
    model = js.DDE(rhs, history={"q": 0, "v": 0}, params={"s": 1, "landed": 0}, events=events)
    solution = js.solve(model, [4, 7, 10, 12], rtol=1e-10)
    assert_allclose(solution["landed"], [0, 4.516757065, 9.751053145, 9.751053145], atol=1e-6)
    assert_allclose(solution.stopped_at, 11.670393497, atol=1e-6)
    assert_allclose(abs(solution["q"][-1]), np.pi / 2)


@pytest.mark.slow
def test_a_network_stops_after_an_event_s_delay():
    stop = js.Event("X > 3", {"X": 100}, delay=2, stop=True)
    model = js.Network({"X": 0}, [js.Reaction("-> X", rate=2)], events=[stop])
    solution = js.solve(model, [3, 9])
    assert_allclose([*solution["X"], solution.stopped_at], [6, 100, 3.5])


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (js.Event("z > 1", {}), "unknown name 'z'"),
        (js.Event("row > 1", {}), "array 'row'"),
        (js.Event("x > 1", {"row": 0}), "'row'.*array"),
        (js.Event("x == 1", {}), "changes continuously"),
    ],
)
def test_refusals(event, message):
    model = js.DDE(lambda t, y, past, p: y, history={"x": 1, "row": np.ones(2)}, events=[event])
    with pytest.raises(js.ModelError, match=message):
        js.solve(model, [1])


@pytest.mark.slow
def test_an_event_on_a_recurring_discontinuity_costs_no_more_steps():
    model = js.DDE(
        lambda t, y, past, p: {"x": -0.3 * past(p["tau"])["x"]},
        history={"x": 1},
        params={"tau": 1.0, "when": 3.0},
        events=[js.Event("time >= when", {"x": "x + 1"})],
    )
    lags = np.arange(5, 30) / 10
    on, off = (
        js.solve(model, [12.05], params={"tau": lags, "when": np.round(3 * lags, 1) + shift})
        for shift in (0, 1e-7)
    )
    assert_allclose(on["x"], off["x"], atol=1e-6)
    assert (on.steps < 2 * off.steps).all()
