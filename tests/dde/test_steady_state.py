"""`steady_state` against closed forms. Each model has many cases, since compiling is the cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import lambertw

import jaxsim as js

NO_REST = js.Status.NO_STEADY_STATE

POOL = js.Network(
    {"A": 90, "B": 0, "C": 0},
    [
        js.Reaction("A -> B", rate="2*fast"),
        js.Reaction("B -> A", rate="fast"),
        js.Reaction("B -> C", rate="slow"),
        js.Reaction("C -> B", rate="slow"),
        js.Reaction("C ->", rate="leak"),
        js.Reaction("-> A", rate="source"),
    ],
    params={"fast": 1, "slow": 1, "leak": 0, "source": 0},
    rules={"total": "A + B + C"},
)


def _small_systems(t, y, past, p):
    x, u, v, w = y["x"], y["u"], y["v"], y["w"]
    return {
        "x": p["rate"] * x * (x - 1) * (3 - x),
        "u": v,
        "v": 1 - u - p["damping"] * v - p["cubic"] * v**3,
        "w": p["growth"] * w - p["pairs"] * w**2,
    }


# A switch with stable points at 0 and 3, an oscillator, and a population. All start at rest.
SMALL = js.DDE(
    _small_systems,
    history={"x": 0, "u": 1, "v": 0, "w": 0},
    params={"rate": 1, "damping": 1, "cubic": 0, "growth": 0, "pairs": 0},
)

HUTCHINSON = js.DDE(
    lambda t, y, past, p: {"x": y["x"] * (1 - past(p["tau"])["x"])},
    history={"x": "before"},
    params={"tau": 1, "before": 0.5},
)


def six_members(model, throw=False, max_steps=50_000, **values):
    """With a row of every value, so that all tests of a model share its compiled code."""
    starts = model.species if isinstance(model, js.Network) else model.history
    params, initial = (
        {name: np.resize(np.float64(values.get(name, x)), 6) for name, x in declared.items()}
        for declared in (model.params, starts)
    )
    return js.steady_state(model, params=params, initial=initial, throw=throw, max_steps=max_steps)


def test_time_scales_from_a_millionth_to_a_billion():
    fast, slow, leak, source, total = np.transpose(
        [
            (1, 1, 0, 0, 90),
            (1e6, 1e6, 0, 0, 90),
            (1e-9, 1e-9, 0, 0, 90),
            (1e6, 1e-9, 0, 0, 90),
            (1, 1, 1e-9, 0, 0),
            (1, 1, 0, 1, np.nan),
        ]
    )
    params = {"fast": fast, "slow": slow, "leak": leak, "source": source}
    rest = six_members(POOL, **params)
    assert rest.status.tolist() == [0] * 5 + [NO_REST]
    for name, share in {"A": 0.2, "B": 0.4, "C": 0.4, "total": 1}.items():
        assert_allclose(rest[name], share * total, rtol=1e-7, atol=1e-9)
    assert_allclose(rest["fast"], np.where(rest.status == 0, fast, np.nan))
    assert repr(rest).endswith("6 members>") and rest.names == ("A", "B", "C", "total")
    with pytest.raises(js.SimulationError, match=r"member 5 has no steady state: '.' grows"):
        six_members(POOL, throw=True, **params)


def test_a_leak_below_the_rounding_of_fast_reactions_is_not_taken_for_rest():
    rest = six_members(POOL, fast=1e6, slow=[1, 1e6], leak=1e-9)
    assert np.all((rest.status == NO_REST) | (np.abs(rest["total"]) < 1e-8))


def test_derivatives_through_a_conserved_total_under_jit_and_vmap():
    def at_rest(start, source, speed):
        params = {"source": source, "fast": speed, "slow": speed}
        return js.steady_state(POOL, params=params, initial={"A": start, "B": 36, "C": 36})["C"]

    # The first three start at rest, so only their sensitivities move. The last one grows.
    start, speed = jnp.array([18.0, 18, 18, 50]), jnp.array([1, 1e-9, 1e6, 1])
    mapped = jax.jit(jax.vmap(jax.value_and_grad(at_rest)))
    values, slopes = mapped(start, jnp.array([0.0, 0, 0, 1]), speed)
    assert_allclose(values, [36, 36, 36, np.nan], rtol=1e-7)
    assert_allclose(slopes, [0.4, 0.4, 0.4, np.nan], rtol=1e-6)


@pytest.mark.parametrize("rate", [1e3, 1e-9])
def test_the_basin_of_the_start_up_to_its_edge(rate):
    found = six_members(SMALL, rate=rate, x=[0.5, 1 - 1e-8, 1, 1 + 1e-8, 9, 1 + 1e-12])["x"]
    assert_allclose(found[:5], [0, 0, 1, 3, 3], rtol=1e-8, atol=1e-10)
    # Far within the tolerance of the edge, it may go either way, but it must not stay.
    assert_allclose(abs(found[5] - 1.5), 1.5, rtol=1e-8)


def test_oscillations_settle_only_if_they_are_damped():
    damping, cubic, start, expected = np.transpose(
        [
            (0.01, 0, 0, 1),
            (0, 0, 0, np.nan),
            (0, 0, 1 + 1e-7, np.nan),  # Long steps would damp this one and the next.
            (-0.1, 1, 1 + 1e-11, np.nan),
            (-0.1, 1, 1, 1),
            (1e6, 0, 0, 1),
        ]
    )
    values = {"damping": damping, "cubic": cubic, "u": start}
    rest = six_members(SMALL, **values)
    assert_allclose(rest["u"], expected, rtol=1e-8)
    assert rest.status.tolist() == [0, NO_REST, NO_REST, NO_REST, 0, 0]
    with pytest.raises(js.SimulationError, match=r"it oscillates.*max_steps") as caught:
        six_members(SMALL, throw=True, **values)
    assert caught.value.replicate == 1


def test_decay_as_a_power_of_the_time_and_growth_from_a_trace():
    values = {"w": [1, 1e-25, 1], "growth": [0, 1, 1], "pairs": [1, 0.5, 0]}
    rest = six_members(SMALL, **values)
    assert_allclose(rest["w"][:3], [0, 2, np.nan], rtol=1e-8, atol=1e-8)
    with pytest.raises(js.SimulationError, match="'w' grows without bound"):
        six_members(SMALL, throw=True, **values)


def test_inputs_that_come_late_and_inputs_that_never_end():
    def rhs(t, y, past, p):
        window = jnp.where((t > p["window"]) & (t < p["window"] + 1), 1.0, 0.0)
        train = jnp.where((t < p["train"]) & (t % 100 > 99.9), 10.0, 0.0)
        return {"x": window + jnp.exp(-((t - p["bell"]) ** 2)) + train}

    model = js.DDE(rhs, history={"x": 0}, params={"window": -99, "bell": -99, "train": 0})
    params = {
        "window": [1e5, -99, -99, -99],
        "bell": [-99, 1e5, -99, -99],
        "train": [0, 0, 550, np.inf],
    }
    rest = js.steady_state(model, params=params, throw=False)
    assert_allclose(rest["x"], [1, np.sqrt(np.pi), 5, np.nan], rtol=1e-7)


def test_a_lag_makes_the_fixed_point_unstable_past_half_pi():
    params = {"tau": [1, 1.5, 1.7, 1.7], "before": [0.5, 0.5, 0.5, 1 + 1e-11]}
    rest = js.steady_state(HUTCHINSON, params=params, max_steps=30_000, throw=False)
    assert_allclose(rest["x"], [1, 1, np.nan, np.nan], rtol=1e-7)


@pytest.mark.slow
def test_a_function_s_own_rounding_is_no_leak():
    def rhs(t, y, past, p):
        free, bound = p["on"] * y["free"], y["bound"]
        return {
            "free": p["off"] * bound + p["turnover"] * bound - free,
            "bound": free - (p["off"] + p["turnover"]) * bound - p["leak"] * bound,
        }

    params = {"on": 2e6, "off": 1e6, "turnover": 0.0, "leak": 0}
    model = js.DDE(rhs, history={"free": 90, "bound": 0}, params=params)
    given = {"turnover": np.append(np.linspace(0.1, 9, 31), 0), "leak": np.eye(32)[-1] * 1e-9}
    rest = js.steady_state(model, params=given, throw=False)
    assert_allclose((rest["free"] + rest["bound"])[:-1], 90, rtol=1e-8)
    assert rest.status[-1] == NO_REST or rest["bound"][-1] < 1e-8


@pytest.mark.slow
def test_a_random_delay_holds_its_mean_times_the_flux():
    reactions = [js.Reaction("A -> B", rate=1, delay="gamma(3, 2)"), js.Reaction("B -> A", rate=1)]
    rest = js.steady_state(js.Network({"A": 10, "B": 0}, reactions))
    assert_allclose([rest["A"], rest.pending("A -> B"), rest["B"]], [1.25, 7.5, 1.25], rtol=1e-7)


def test_an_event_that_stops_the_model_is_refused():
    model = js.Network(
        {"X": 1}, [js.Reaction("X ->", rate=1)], events=[js.Event("X < 0.5", {}, stop=True)]
    )
    with pytest.raises(js.ModelError, match="stop=True"):
        js.steady_state(model)


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["forward", "reverse"])
def test_the_size_of_an_epidemic_and_its_derivative_in_single_precision(gradient):
    """Every state with no infected is a fixed point, so the path decides."""
    model = js.Network(
        {"S": 0.99, "I": 0.01},
        [js.Reaction("S + I -> 2 I", rate="r"), js.Reaction("I ->", rate=1)],
        params={"r": 2},
    )
    with jax.enable_x64(False):
        value, slope = jax.value_and_grad(
            lambda r: js.steady_state(model, params={"r": r}, gradient=gradient, rtol=1e-8)["S"]
        )(2.0)
    spared = -lambertw(-2 * 0.99 * np.exp(-2)).real / 2
    assert value.dtype == np.float32
    assert_allclose([value, slope], [spared, spared * (spared - 1) / (1 - 2 * spared)], rtol=1e-6)


@pytest.mark.slow
def test_a_delayed_event_a_delayed_reaction_and_a_rule_that_reads_the_time():
    model = js.Network(
        {"A": 10, "B": 0},
        [js.Reaction("A -> B", rate=1, delay=100), js.Reaction("B -> A", rate="back")],
        params={"back": 1e-3, "clock": 0},
        events=[js.Event("A < 5", {"back": 1e-4}, delay=1e7)],
        rules={"warmth": "1 - exp(-time/1e9) + clock*time"},
    )
    rest, flux = js.steady_state(model), 10 / (1 + 100 + 1e4)
    found = [rest["A"], rest.pending("A -> B"), rest["B"], rest["warmth"]]
    assert_allclose(found, [flux, 100 * flux, 1e4 * flux, 1], rtol=1e-6)
    with pytest.raises(js.SimulationError, match="'warmth' reads the time"):
        js.steady_state(model, params={"clock": 1})


def test_a_stiff_closed_network_has_derivatives_within_a_few_steps():
    """Rounding along its conserved totals must not pass for a slow process."""
    pairs = [("A", "B"), ("B", "C"), ("C", "D"), ("X", "Y")]
    reactions = [js.Reaction("Y + A -> X + A", rate="link")]
    for a, b in pairs:
        reactions += [
            js.Reaction(f"{a} -> {b}", rate=a + b),
            js.Reaction(f"{b} -> {a}", rate=b + a),
        ]
    rates = [each.rate for each in reactions]
    start = {"A": 10, "B": 1e-9, "C": 1e-5, "D": 0.03, "X": 10, "Y": 1e-4}
    model = js.Network(start, reactions, dict.fromkeys(rates, 1.0))

    def solved(logs):
        params = dict(zip(rates, jnp.exp(logs), strict=True))
        found = js.steady_state(model, params=params, gradient="forward", max_steps=5000)
        return found["Y"]

    def exact(logs):
        k = dict(zip(rates, jnp.exp(logs), strict=True))
        shares = jnp.cumprod(jnp.array([k[a + b] / k[b + a] for a, b in pairs[:3]]))
        first = sum(start[x] for x in "ABCD") / (1 + shares.sum())
        return 10.0001 * k["XY"] / (k["XY"] + k["YX"] + k["link"] * first)

    logs = np.random.default_rng(0).uniform(-4, 12, (32, len(rates)))
    with jax.enable_x64(True):
        found, expected = (jax.vmap(jax.grad(each))(logs) for each in (solved, exact))
        assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
