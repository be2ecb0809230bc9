"""The derivatives of `expectation` against closed forms, and the refusal of those of `simulate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsim as js
from jaxsim import Dose, Event, Network, Reaction

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 32)
TIMES = np.array([0.5, 2.0, 4.0])
BIRTHS = Network(
    {"X": 0},
    [Reaction("-> X", rate="k", delay="tau"), Reaction("X ->", rate="g")],
    {"k": 20.0, "tau": 1.0, "half": 1.5, "g": "ln(2) / half", "scale": 2.0},
)


def births(p):
    rate = jnp.log(2) / p["half"]
    return p["scale"] * p["k"] / rate * (1 - jnp.exp(-rate * jnp.maximum(TIMES - p["tau"], 0)))


def assert_unbiased(estimates, exact, precision=0.05):
    """The mean over keys is within 4.5 of its standard errors, which are small."""
    for found, wanted in zip(*map(jax.tree.leaves, (estimates, exact)), strict=True):
        stderr = np.std(found, 0, ddof=1) / np.sqrt(len(found))
        assert (np.abs(found.mean(0) - wanted) <= 4.5 * stderr + 1e-5).all(), (
            found.mean(0),
            wanted,
        )
        assert stderr.max() < precision * np.abs(wanted).max()


def mean(params, key=KEY, **options):
    return js.expectation(BIRTHS, TIMES, "scale * X", params=params, key=key, **options)


@pytest.mark.slow
def test_the_gradient_under_jit_and_vmap_and_its_nan_for_a_rate_of_zero():
    params = {"k": 20.0, "half": 1.5, "scale": 2.0}
    slopes = jax.jit(jax.vmap(jax.jacrev(mean), (None, 0)))
    assert_unbiased(slopes(params, KEYS), jax.jacrev(lambda p: births(p | {"tau": 1}))(params))
    assert np.isnan(slopes(params | {"k": 0.0}, KEYS)["k"]).all()


@pytest.mark.slow
def test_what_the_likelihood_ratio_cannot_see_is_found_from_pairs():
    for name, value in (("tau", 1.0), ("k", 0.0)):
        params = {"k": 20.0, "half": 1.5, "scale": 2.0, "tau": 1.0} | {name: value}

        def moved(value, name=name, params=params):
            return mean(params | {name: value})

        pairs = js.sensitivity(BIRTHS, TIMES, "scale * X", name, params=params, key=KEY)
        found, slope = jax.jvp(moved, (value,), (1.0,))
        np.testing.assert_allclose(slope, pairs["derivative"][0], rtol=1e-6)
        assert (
            np.abs(slope - jax.jacrev(births)(params)[name]) <= 4.5 * pairs["stderr"][0].values
        ).all()
        assert np.abs(slope[-1]) > 5 * pairs["stderr"].values[0, -1]
        np.testing.assert_array_equal(found, mean(params))


@pytest.mark.slow
def test_laws_of_the_time_and_of_arrays_up_to_a_stop():
    model = Network(
        {"X": 0},
        [
            Reaction("-> X", propensity="5 * (1 + sin(w * time))"),
            Reaction("-> X", propensity=lambda t, x, p: jnp.sum(p["v"] ** 2)),
        ],
        {"w": 1.0, "v": np.ones(2)},
        events=[Event("time >= 3", {}, stop=True)],
    )
    params, t = {"w": 1.0, "v": jnp.array([1.0, 2.0])}, np.minimum(TIMES, 3)

    def exact(p):
        wave = 5 * (t + (1 - jnp.cos(p["w"] * t)) / p["w"])
        return wave + t * jnp.sum(p["v"] ** 2)

    slopes = jax.jacfwd(lambda p, key: js.expectation(model, TIMES, "X", params=p, key=key))
    found = jax.tree.map(lambda *x: np.stack(x), *(slopes(params, key) for key in KEYS[:16]))
    assert_unbiased(found, jax.jacfwd(exact)(params))


@pytest.mark.slow
def test_each_replicate_can_have_its_own_rate_and_a_ratio_of_one_keeps_its_slope():
    """With Y = K the quotient is 1, where single precision has a guard that has no slope."""
    model = Network({"X": 0, "Y": 4}, [Reaction("-> X", propensity="10 * (Y / K)^2")], {"K": 4.0})
    sizes = jnp.tile(jnp.array([4.0, 8.0]), 10_000)

    def at_the_end(sizes):
        return js.expectation(model, [1], "X", params={"K": sizes}, key=KEY, replicates=20_000)[0]

    found = 20_000 * jax.grad(at_the_end)(sizes).reshape(-1, 2)
    assert_unbiased(found, -320 / np.array([4, 8]) ** 3)


@pytest.mark.slow
def test_the_run_in_of_a_steady_dose_is_scored():
    model = Network({"X": 0}, [Reaction("X ->", rate="g")], {"g": 0.5})
    doses = [Dose(0, "X", 10, every=1, steady=True)]

    def peak(rate, key):
        return js.expectation(model, [0], "X", params={"g": rate}, doses=doses, key=key)[0]

    found = np.stack([jax.grad(peak)(0.5, key) for key in KEYS[:16]])
    assert_unbiased(found, jax.grad(lambda g: 10 / (1 - jnp.exp(-g)))(0.5))


def test_under_jit_what_the_likelihood_ratio_cannot_see_is_refused_by_name():
    model = Network(
        {"X": "n"},
        [
            Reaction("-> X", propensity="k * (time > on)", delay="gamma(2, tau)", burst="b"),
            Reaction("-> X", propensity=lambda t, x, p: jnp.where(t > p["late"], p["k"], 0)),
        ],
        dict.fromkeys(["n", "k", "on", "tau", "b", "late", "at", "to", "when", "mu", "c"], 1.0)
        | {"drawn": "lognormal(mu, 1)"},
        events=[Event("time > at", {"c": "to"})],
    )
    roles = {"n": "initial count", "on": "comparison", "tau": "delay", "b": "burst", "c": "event"}
    roles |= {"late": "switch", "at": "event", "to": "event", "when": "dose", "mu": "random draw"}
    for name, role in roles.items():

        def total(value, name=name):
            doses = [Dose("when", "X", 1)]
            return js.expectation(model, [2], "X", params={name: value}, doses=doses, key=KEY)[0]

        with pytest.raises(js.ModelError, match=f"'{name}' acts through .*{role}"):
            jax.jit(jax.grad(total))(1.0)
    with pytest.raises(js.ModelError, match="not by times, t0 or doses"):
        jax.grad(lambda x: mean({}, doses=[Dose(x, "X", 1)])[0])(1.0)


@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.jit(jax.grad(f))])
@pytest.mark.parametrize(
    "arguments",
    [
        lambda x: {"params": {"k": x}},
        lambda x: {"initial": {"X": x}},
        lambda x: {"doses": [Dose(x, "X", 1)]},
        lambda x: {"doses": [Dose(1, "X", x)]},
        lambda x: {"times": jnp.stack([x])},
        lambda x: {"t0": x},
        lambda x: {"pending": {"-> X": jnp.stack([x])}},
        lambda x: {"model": Network({"X": x}, [Reaction("X ->", rate=1)])},
        lambda x: {"model": Network({"X": 0}, [Reaction("-> X", propensity=lambda *_: x)])},
    ],
)
def test_the_gradient_of_a_plain_run_is_refused(arguments, transform):
    def total(x):
        given = {"model": BIRTHS, "times": [2.0], "key": KEY} | arguments(x)
        return js.simulate(**given)["X"].astype(float).sum()

    with pytest.raises(js.ModelError, match=r"no derivative.*jaxsim\.expectation"):
        transform(total)(1.0)
