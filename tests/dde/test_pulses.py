"""At its default settings the solver steps over nothing, and follows switches wherever they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsim as js


def hill(x, threshold):
    return 1 / (1 + (threshold / x) ** 1e6)


# Each is a pulse about u = 0, and next to nothing beyond |u| = 40.
SHAPES = {
    "gaussian": lambda u: jnp.exp(-(u**2)),
    "flat top": lambda u: jnp.exp(-(u**8)),
    "cusp": lambda u: jnp.exp(-jnp.abs(u)),
    "power of ten": lambda u: 10 ** (-u * u),
    "sech": lambda u: 1 / jnp.cosh(u) ** 2,
    "two sigmoids": lambda u: jax.nn.sigmoid(3 * (u + 1)) * jax.nn.sigmoid(3 * (1 - u)),
    "tanh pair": lambda u: jnp.tanh(u + 1) - jnp.tanh(u - 1),
    "erf pair": lambda u: lax.erf(u + 1) - lax.erf(u - 1),
    "rational": lambda u: 1 / (1 + u**8),
    "power of a rational": lambda u: (1 + u * u) ** -4.0,
    "hill band": lambda u: hill(1 + u / 1e6, 1 - 1e-6) * (1 - hill(1 + u / 1e6, 1 + 1e-6)),
    "triangle": lambda u: jnp.maximum(0, 1 - jnp.abs(u)),
    "parabola": lambda u: jax.nn.relu((1 - u) * (1 + u)),
    "trapezium": lambda u: jnp.clip(u + 2, 0, 1) * lax.clamp(0.0, 2 - u, 1.0),
    "three ramps": lambda u: jax.nn.relu(u + 1) - 2 * jax.nn.relu(u) + jax.nn.relu(u - 1),
    "largest": lambda u: jnp.stack([0 * u, 1 - u**2]).max(),
    "window": lambda u: jnp.where(jnp.abs(u) < 1, 1.0, 0),
    "squared window": lambda u: jnp.where(u * u < 1, 1.0, 0),
    "rooted window": lambda u: jnp.where(jnp.sqrt(u * u) < 1, 1.0, 0),
    "stairs": lambda u: jnp.floor(1.25 / (1 + u**2)),
    "winner": lambda u: jnp.argmax(jnp.stack([jnp.abs(u), 1.0])).astype(float),
}
CENTRES, WIDTHS = np.array([333.3, 71.7, 902.0]), np.array([0.1, 0.003, 1.0])


def area(shape):
    grid = np.linspace(-40, 40, 400_000, endpoint=False) + 1e-4
    return float(jax.vmap(shape)(grid).sum()) * 2e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("clock", "method"), [("time", "auto"), ("state", "auto"), ("state", "stiff")]
)
def test_no_pulse_is_stepped_over(clock, method):
    """Each member takes one branch, so that one model serves and no pulse gives another away."""

    def rhs(t, y, past, p):
        u = ((t if clock == "time" else y["clock"]) - p["centre"]) / p["width"]
        pulse = lax.switch(p["shape"].astype(int), list(SHAPES.values()), u)
        return {"x": 0.001 + pulse / p["width"], "clock": 1.0}

    shape, place = np.indices((len(SHAPES), len(CENTRES))).reshape(2, -1)
    params = {"shape": shape, "centre": CENTRES[place], "width": WIDTHS[place]}
    model = js.DDE(rhs, history={"x": 0.0, "clock": 0.0}, params=dict.fromkeys(params, 1.0))
    found = js.solve(model, [1000.0], params=params, method=method)
    expected = 1 + np.array([area(each) for each in SHAPES.values()])
    np.testing.assert_allclose(found["x"][:, 0], expected[shape], rtol=1e-5)
    assert found.steps.max() < 500


@pytest.mark.slow
def test_pulses_are_found_in_single_precision_and_from_nothing():
    shapes = [SHAPES[name] for name in ("gaussian", "triangle", "window", "two sigmoids")]

    def rhs(t, y, past, p):
        return {"x": lax.switch(p["shape"].astype(int), shapes, (t - 33.3) / 0.05) / 0.05}

    expected = [area(each) for each in shapes]
    with jax.enable_x64(False):
        model = js.DDE(rhs, history={"x": 0.0}, params={"shape": 0})
        found = jax.jit(
            lambda x: js.solve(model, [1000.0], params={"shape": x}, method="explicit")["x"]
        )(np.arange(4.0))
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-3)


def test_an_event_fires_in_a_window_of_the_state_and_at_a_grazed_peak():
    model = js.Network(
        {"entered": 0, "grazed": 0},
        [],
        {"X": 0.0, "s": 0.0, "c": 1.0, "w": 0.0},
        rate_rules={"X": "1", "s": "w * c", "c": "-w * s"},
        events=[
            js.Event("abs(X - 51) < 0.001", {"entered": "entered + 1"}),
            js.Event("s > 0.99999", {"grazed": "grazed + 1"}),
        ],
    )
    found = js.solve(model, [100.0], params={"w": np.array([0.0, 1.0])})
    np.testing.assert_array_equal(found["entered"][:, 0], [1, 1])
    np.testing.assert_array_equal(found["grazed"][:, 0], [0, 16])


@pytest.mark.slow
def test_a_pulse_in_the_history_or_the_stored_past_is_not_stepped_over():
    def pulse(t, centre):
        return jnp.exp(-(((t - centre) / 0.05) ** 2))

    def rhs(t, y, past, p):
        # x is the same pulse again, and nothing else moves when y reads it.
        slope = -2 * (y["clock"] - 20) / 0.05**2 * pulse(y["clock"], 20)
        return {"clock": 1.0, "x": slope, "y": past(p["lag"])["x"]}

    def history(t, p):
        return {"clock": 0.0, "x": pulse(t, -123.4), "y": 1.0}

    model = js.DDE(rhs, history=history, params={"lag": 1.0})
    found = js.solve(model, [900.0], params={"lag": np.array([100.0, 531.7])})
    np.testing.assert_allclose(found["y"][:, 0] - 1, np.array([1, 2]) * 0.05 * np.pi**0.5, 1e-3)


def test_a_wave_is_resolved_only_while_it_is_switched_on():
    def rhs(t, y, past, p):
        return {
            "x": jnp.where(t < 1, jnp.sin(100 * np.pi * t) ** 100, 0),
            "y": (t < 2) * jnp.cos(50 * t),
        }

    found = js.solve(js.DDE(rhs, history={"x": 0.0, "y": 0.0}), [1e4])
    # Wallis's product gives the mean of an even power of the sine.
    np.testing.assert_allclose(found["x"], np.prod(1 - 1 / np.arange(2, 101, 2)), rtol=1e-5)
    np.testing.assert_allclose(found["y"], np.sin(100) / 50, rtol=1e-5)
    assert found.steps < 10_000


@jax.custom_jvp
def until(t, off):
    return jnp.where(t < off, 1.0, 0.0)


until.defjvps(None, None)


@jax.custom_vjp
def until_reversed(t, off):
    return jnp.where(t < off, 1.0, 0.0)


until_reversed.defvjp(lambda t, off: (until_reversed(t, off), None), lambda _, g: (0 * g, 0 * g))

# Each is 1 until the time `off`, and then 0.
HIDDEN = {
    "fori_loop": lambda t, off: lax.fori_loop(0, 2, lambda i, x: x + (t < off) * i, 0.0),
    "carried time": lambda t, off: lax.fori_loop(
        0, 3, lambda i, x: (t, x[0], x[2] + (x[1] < off) * (i == 2)), (0.0, 0.0, 0.0)
    )[2],
    "reversed scan": lambda t, off: lax.scan(
        lambda x, at: (x, jnp.where(t < at, 1.0, 0)), None, jnp.stack([off, 2 * off]), reverse=True
    )[1][0],
    "map in a branch": lambda t, off: lax.cond(
        t < 0.3, lambda: 1.0, lambda: lax.map(lambda at: (t < at) * 1.0, off[None])[0]
    ),
    "nested cond": lambda t, off: lax.cond(
        t > 0.1, lambda: lax.cond(t < off, lambda: 1.0, lambda: 0.0), lambda: 1.0
    ),
    "custom_jvp": until,
    "custom_vjp": until_reversed,
    "argmin": lambda t, off: jnp.argmin(jnp.stack([off, t])) * 1.0,
    "signbit": lambda t, off: jnp.signbit(t - off) * 1.0,
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_gradient_follows_a_switch_wherever_it_is(mode):
    def rhs(t, y, past, p):
        return {"x": jnp.stack([on(t, p["off"][i]) for i, on in enumerate(HIDDEN.values())])}

    offs = np.linspace(0.7, 4, len(HIDDEN))
    model = js.DDE(rhs, history={"x": 0 * offs}, params={"off": offs})

    def total(off):
        return js.solve(model, [5.0], params={"off": off}, gradient=mode)["x"].sum()

    value, gradient = jax.value_and_grad(total)(offs)
    np.testing.assert_allclose(value, offs.sum(), rtol=1e-9)
    np.testing.assert_allclose(gradient, 1, rtol=1e-9)


@jax.custom_jvp
def until_by_halving(t):
    return lax.while_loop(lambda x: x > 1.5, lambda x: x / 2, jnp.where(t < 1, 8.0, 0.0))


until_by_halving.defjvps(None)


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (lambda t: lax.while_loop(lambda n: 24 * n < t, lambda n: n + 1, 0.0), "number of turns"),
        (until_by_halving, "switch inside an iteration"),
        (lambda t: jnp.argsort(jnp.stack([t, 1.0]))[0] * 1.0, "change of rank"),
    ],
)
def test_a_switch_that_cannot_be_followed_is_refused(rate, message):
    with pytest.raises(js.ModelError, match=message):
        js.solve(js.DDE(lambda t, y, past, p: {"x": rate(t)}, history={"x": 0.0}), [1.0])


def test_the_longest_step_suits_a_run_in_however_early_the_last_output():
    model = js.Network({"X": 0}, [js.Reaction("X ->", rate="0.1 + (time > 5)")])
    found = js.solve(model, [0.0], doses=[js.Dose(0, "X", 100, every=12, steady=True)])
    np.testing.assert_allclose(found["X"], 100 / (1 - np.exp(-1.2)), rtol=1e-6)


def test_a_wave_is_not_followed_while_a_difference_of_steps_switches_it_off():
    """Half a period of it adds 2 * 2 / w, and following it throughout would take 100,000 steps."""
    gate = "(2 * piecewise(0, time < 1800, 1) - 2 * piecewise(0, time < 1800.02, 1))"
    law = f"sin(50 * pi * (time - 1800)) * {gate}"
    found = js.solve(js.Network({"X": 0}, [js.Reaction("-> X", propensity=law)]), [2000])
    assert found["X"][0] == pytest.approx(4 / (50 * np.pi), rel=1e-6) and found.steps < 500
