"""`sensitivity` against closed forms, with tolerances in the standard errors that it reports."""

import jax
import numpy as np
import pytest

import jaxsim as js
from jaxsim import Dose, Event, Network, Reaction

KEY = jax.random.key(0)
GENE = Network(
    {"M": 0, "P": 0},
    [
        Reaction("-> M", rate="k1"),
        Reaction("M -> M + P", rate="k2"),
        Reaction("M ->", rate="g1"),
        Reaction("P ->", rate="g2"),
    ],
    {"k1": 2.0, "k2": 10.0, "g1": 0.25, "g2": 1.0},
)


def assert_close(found, name, exact, precision):
    """Within 4.5 standard errors, which are small enough for that to mean something."""
    own = found.sel(parameter=name)
    assert (np.abs(own["derivative"] - exact) <= 4.5 * own["stderr"] + 1e-9).all(), (own, exact)
    assert own["stderr"].max() < precision * np.abs(exact).max(), own


@pytest.mark.slow
def test_a_gene_has_its_derivatives_with_the_variance_of_the_split_coupling():
    exact = {"k1": 39.97, "k2": 7.994, "g1": -318.07, "g2": -79.92}
    found = js.sensitivity(GENE, [30], "P", list(exact), key=KEY)
    for name, slope in exact.items():
        assert_close(found, name, slope, 0.05)
    assert (1000 * found["stderr"].values[:, 0] ** 2 < 2 * np.array([3.6e3, 22, 1.5e5, 740])).all()


@pytest.mark.parametrize("rate", [0, 1e-9])
def test_a_rate_of_about_zero_is_not_given_a_derivative_of_zero(rate):
    found = js.sensitivity(GENE, [30], "P", "k1", key=KEY, params={"k1": rate}, replicates=10_000)
    assert_close(found, "k1", 39.97, 0.3)


def test_the_step_narrows_where_the_mean_is_steep():
    """The mean is 10^4 x^20 / (1 + x^20), of which a step of a tenth would miss a fifth."""
    of = "P + 10000 * (k2 / 10)^20 / (1 + (k2 / 10)^20)"
    assert_close(js.sensitivity(GENE, [30], of, "k2", key=KEY), "k2", 5007.994, 0.001)


@pytest.mark.slow
def test_delays_doses_bursts_events_and_initial_counts():
    """All add to X, which decays. Outputs lie on each kink and just to either side of it."""
    params = {"k": 20, "tau": 2, "g": 0.5, "when": 3, "amount": 40, "n": 10, "b": 2, "off": 4}
    model = Network(
        {"X": "2 * n"},
        [
            Reaction("-> X", propensity="k * on", delay="tau"),
            Reaction("-> X", rate=1, burst="poisson(b)"),
            Reaction("X ->", propensity=lambda t, x, p: p["g"] * x["X"]),
        ],
        params | {"on": 1},
        events=[Event("time >= off", {"on": 0})],
    )
    t = np.array([1, 1.98, 2, 2.02, 2.98, 3, 3.02, 5, 7])

    def since(start):
        return np.where(t >= start, np.exp(-0.5 * (t - start)), 0)

    exact = {
        "tau": 20 * (since(6) - since(2)),
        "when": 20 * since(3),
        "amount": since(3),
        "X": since(0),
        "n": 2 * since(0),
        "b": 2 * (1 - since(0)),
        "off": 20 * since(6),
    }
    doses = [Dose("when", "X", "amount")]
    found = js.sensitivity(model, t, "X", list(exact), key=KEY, doses=doses, replicates=2000)
    for name, slope in exact.items():
        assert_close(found, name, slope, 0.35 if name == "b" else 0.15)


@pytest.mark.slow
def test_a_cancelled_completion_is_cancelled_in_its_own_copy():
    model = Network(
        {"I": 0},
        [
            Reaction("-> I", rate=10, delay="tau", then="I ->", name="infect"),
            Reaction("I ->", rate="g", cancels="infect"),
        ],
        {"tau": 2, "g": 0.5},
    )
    found = js.sensitivity(model, [5], "I", ["tau", "g"], key=KEY, replicates=4000)
    assert_close(found, "tau", 10 / np.e, 0.1)
    assert_close(found, "g", 80 / np.e - 40, 0.1)


def test_a_model_that_stops_is_run_in_separate_pairs():
    stop = Event("X > 0", {}, stop=True)
    model = Network({"X": 0}, [Reaction("-> X", rate="k")], {"k": 1}, events=[stop])
    found = js.sensitivity(model, [1], "X", "k", key=KEY, replicates=10_000)
    assert_close(found, "k", 1 / np.e, 0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": ["k3"]}, "unknown name 'k3'"),
        ({"by": []}, "by must list"),
        ({"by": ["k1", "k1"]}, "k1"),
        ({"of": "Q"}, "unknown name 'Q'"),
        ({"of": ["P"]}, "of must be"),
        ({"replicates": 1}, "at least 2"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(js.ModelError, match=message):
        js.sensitivity(GENE, [1], **{"of": "P", "by": "k1", "key": KEY} | arguments)


def test_a_count_that_is_rounded_from_a_parameter_has_no_derivative():
    model = js.Network({"M": "floor(10 / g + 0.5)"}, [js.Reaction("M ->", rate="g")], {"g": 0.1})
    with pytest.raises(js.ModelError, match="by 'g'.*moves in jumps"):
        js.sensitivity(model, [1], "M", by=["g"], key=jax.random.key(0))
