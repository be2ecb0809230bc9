import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsim as js

KEY = jax.random.key(0)
LEAK = js.Network(
    {"X": 3}, [js.Reaction("X ->", propensity="k")], {"k": 1.0}, rules={"twice": "2 * X"}
)


def test_a_failed_replicate_is_marked_from_the_failure_on():
    times = np.linspace(0, 4, 9)
    run = js.simulate(LEAK, times, key=KEY, replicates=300, throw=False)
    safe = js.simulate(LEAK, times, key=KEY, replicates=300, initial={"X": 103})
    expected = np.maximum(safe["X"] - 100, -1)
    np.testing.assert_array_equal(run["X"], expected)
    np.testing.assert_array_equal(run.status, (expected[:, -1] < 0) * js.Status.NEGATIVE_COUNT)
    np.testing.assert_array_equal(np.isnan(run["twice"]), expected < 0)
    for summary in (run.mean("X"), run.std("X"), run.mean("k")):
        np.testing.assert_array_equal(np.isnan(summary), (expected < 0).any(axis=0))


def test_the_error_names_the_first_failed_replicate():
    rates = np.zeros(5000)
    rates[[1234, 1300, 4000]] = 1, 500, 500
    with pytest.raises(js.SimulationError, match="replicate 1234 failed"):
        js.simulate(LEAK, np.linspace(0, 50, 99), key=KEY, params={"k": rates})


def test_under_jit_a_failure_is_a_status():
    def run(count, times):
        return js.simulate(LEAK, times, key=KEY, initial={"X": count}, params={"k": 0.0})

    run = jax.jit(run)
    assert run(3.0, jnp.array([0.0, 1.0])).status == 0
    for count, times in [(0.5, [0.0, 1.0]), (3.0, [2.0, 1.0]), (3.0, [-1.0, 1.0])]:
        failed = run(count, jnp.array(times))
        assert failed.status != 0 and (failed["X"] == -1).all()


def test_the_event_limit():
    model = js.Network({"X": 10}, [js.Reaction("X ->", rate=1)])
    assert js.simulate(model, [99], key=KEY, max_events=10)["X"] == 0
    with pytest.raises(js.SimulationError, match="max_events"):
        js.simulate(model, [99], key=KEY, max_events=9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [0, 2, 1]}, r"sorted.*times\[2\]"),
        ({"times": []}, "at least one"),
        ({"times": 5}, "shape"),
        ({"times": [0, np.nan]}, "finite"),
        ({"t0": 3}, "before t0"),
        ({"key": 0}, "jax.random.key"),
        ({"key": jax.random.split(KEY)}, "one JAX key"),
        ({"replicates": 0}, "replicates"),
        ({"replicates": 2.5}, "replicates"),
        ({"params": {"K": 1}}, "did you mean 'k'"),
        ({"params": {"X": 1}}, "initial="),
        ({"params": {"k": "fast"}}, "must be a number"),
        ({"params": {"k": np.nan}}, "NaN"),
        ({"params": {"k": [1, 2]}, "replicates": 3}, r"shape \(2,\).*\(3,\)"),
        ({"params": {"k": [1, 2]}, "initial": {"X": [1, 2, 3]}}, "shape"),
        ({"initial": {"X": [1, 0.5]}}, "replicate 1"),
        ({"precision": "dubble"}, "did you mean 'double'"),
        ({"replicates": 10**9, "times": np.arange(10**5)}, "too large for memory"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(js.ModelError, match=message):
        js.simulate(LEAK, **{"times": [0, 1], "key": KEY} | arguments)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t, x, p: x["x"], "did you mean 'X'"),
        (lambda t, x, p: 1 if x["X"] else 0, "jnp.where"),
        (lambda t, x, p: jnp.ones(2), "shape"),
    ],
)
def test_a_bad_propensity_function_is_named(function, message):
    model = js.Network({"X": 1}, [js.Reaction("X ->", propensity=function)])
    with pytest.raises(js.ModelError, match=f"'X ->'.*{message}"):
        js.simulate(model, [1], key=KEY)


ENDLESS = """
import jax, jaxsim as js, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
model = js.Network({"X": 0}, [js.Reaction("-> X", rate=1e9)])
announce = lambda _: print(flush=True)
try:
    js.simulate(model, [1], key=jax.random.key(0), replicates=10**5, progress=announce)
except KeyboardInterrupt:
    raise SystemExit(42)
"""


@pytest.mark.slow
def test_ctrl_c_stops_a_run_that_would_take_days():
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=120) == 42
        finally:
            process.kill()
