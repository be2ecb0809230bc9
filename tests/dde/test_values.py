"""Solutions against exact values, by both methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from delay_problems import LINEAR, MACKEY_GLASS, STIFF, TWO_LAGS, VANISHING
from numpy.testing import assert_allclose

import jaxsim as js

methods = pytest.mark.parametrize("method", ["explicit", "stiff"])
SLOW_DECAY = {"a": 0.2, "tau": 2, "before": 10, "start": 10}


def close(found, expected, tolerance=1e-6):
    assert_allclose(found, expected, rtol=0, atol=tolerance)


@methods
@pytest.mark.parametrize(
    ("params", "times", "values"),
    [
        (SLOW_DECAY, [1, 2], [8, 6]),
        (SLOW_DECAY | {"tau": 0}, [0, 1], [10, 8.187307531]),
        ({}, [1.5, 10], [-0.375, 0.0202411265432099]),
        ({}, [0, 10], [1, 0.0202411265432099]),
        ({"before": 0}, [1.5, 10], [0.5, 0.0529734347442681]),
    ],
)
def test_the_linear_equation(params, times, values, method):
    close(js.solve(LINEAR, times, params=params, method=method)["y"], values)


def test_single_precision():
    with jax.enable_x64(False):
        decay = js.solve(LINEAR, [1, 2], params=SLOW_DECAY)["y"]
        assert decay.dtype == jnp.float32
        close(decay, [8, 6], 1e-4)
        close(js.solve(LINEAR, [0, 1], params=SLOW_DECAY | {"tau": 0})["y"][1], 8.187307531, 1e-4)
        close(js.solve(LINEAR, [1.5, 10])["y"], [-0.375, 0.0202411265432099], 1e-4)


def test_members_with_lags_from_zero_up():
    sol = js.solve(LINEAR, [1], params={"tau": [0, 1e-12, 1e-3, 1]})
    close(sol["y"][:, 0], [0.367879441, 0.367879441, 0.367511378, 0])
    assert sol["a"].shape == (4, 1) and sol.steps.max() < 100


def test_two_lags():
    close(js.solve(TWO_LAGS, [1])["y"], [-0.03459670781893])


@pytest.mark.slow
@methods
def test_a_lag_that_vanishes(method):
    times = np.linspace(0.1, 10, 100)
    close(js.solve(VANISHING, times, t0=0.1, method=method)["y"], np.log(times))


@methods
def test_mackey_glass(method):
    close(js.solve(MACKEY_GLASS, [100, 500], method=method)["y"], [0.8281877478, 1.0104431117])


def test_a_stiff_equation_is_right_between_its_few_steps():
    times = np.linspace(0, 13, 500)
    sol = js.solve(STIFF, times, method="stiff")
    close(sol["y"], np.exp(-2 * times) + np.sin(times))
    close(sol["y"][-1], 0.42016703683175)
    assert sol.steps < 400


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 20])
def test_a_stiff_system_of_array_states(size):
    from scipy.linalg import expm

    matrix = 1e4 * (np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size))
    matrix[0] /= 1e4
    matrix[-1, -1] /= 2
    model = js.DDE(lambda t, y, past, p: {"x": matrix @ y["x"]}, history={"x": np.arange(size)})
    sol = js.solve(model, [2], method="stiff")
    close(sol["x"][0], expm(2 * matrix) @ np.arange(size))
    assert sol.steps < 1000


@methods
def test_the_error_follows_the_tolerance(method):
    exact = js.solve(MACKEY_GLASS, [100, 500], rtol=1e-13)["y"]
    for rtol in (1e-5, 1e-7, 1e-9, 1e-11):
        close(js.solve(MACKEY_GLASS, [100, 500], rtol=rtol, method=method)["y"], exact, 50 * rtol)


@pytest.mark.slow
@methods
def test_the_order_of_convergence_is_five(method):
    times, sizes = np.linspace(0, 60, 400), 14 / np.array([14, 28, 56])
    exact = js.solve(MACKEY_GLASS, times, rtol=1e-14, method=method)["y"]
    errors = [
        abs(
            js.solve(MACKEY_GLASS, times, rtol=0.1, max_step=size, method=method)["y"] - exact
        ).max()
        for size in sizes
    ]
    assert 4.6 < np.polyfit(np.log(sizes), np.log(errors), 1)[0] < 5.9


def test_a_lag_that_depends_on_the_state():
    """y' = y(y(t)), whose solution has kinks at 4 and at 4 + 2 ln 2."""
    model = js.DDE(
        lambda t, y, past, p: {"y": past(t - y["y"])["y"]}, history={"y": 0.5}, initial={"y": 1}
    )
    last = 4 - 2 * np.log(1 + 4 + 2 * np.log(2) - 5.5)
    close(js.solve(model, [3, 5, 5.5], t0=2)["y"], [1.5, 2 * np.exp(0.5), last])


def test_small_units_are_as_accurate():
    sol = js.solve(LINEAR, [1.5, 10], params={"before": 1e-18, "start": 1e-18})
    close(sol["y"] * 1e18, [-0.375, 0.0202411265432099])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "total"),
    [
        (lambda t: jnp.where(t % 24 < 1e-3, 1.0, 0), 0.417),
        (lambda t: jnp.where(jnp.sin(t) > 0.5, 1.0, 0), 1592 * 2 * np.pi / 3),
        (lambda t: jnp.interp(t, np.array([700, 700.5, 701]), np.array([0.0, 8, 0])), 4),
        (lambda t: jnp.where(t < 4, jnp.sqrt(4 - t), 0), 16 / 3),
    ],
)
def test_a_system_at_rest_misses_no_input(rate, total):
    model = js.DDE(lambda t, y, past, p: {"y": rate(t)}, history={"y": 0})
    assert_allclose(js.solve(model, [10_001])["y"], total, rtol=1e-6)
