"""Each distribution against SciPy's, from small arguments to large."""

import jax
import numpy as np
import pytest
from scipy import stats
from statistical import LIMIT, assert_distribution, assert_mean

import jaxsim as js

KEY, SIZE = jax.random.key(5), 200_000
LAWS = {
    "uniform(a, b)": (lambda a, b: stats.uniform(a, b - a), [(-1, 3)]),
    "normal(a, b)": (stats.norm, [(2, 0.5)]),
    "lognormal(a, b)": (lambda a, b: stats.lognorm(b, scale=np.exp(a)), [(1, 0.7)]),
    "exponential(a)": (lambda a, b: stats.expon(scale=1 / a), [(4, 0)]),
    "gamma(a, b)": (lambda a, b: stats.gamma(a, scale=b), [(0.05, 1), (0.9, 2), (1, 1), (1e7, 3)]),
    "geometric(a)": (lambda a, b: stats.geom(1 / (1 + a), -1), [(0.1, 0), (500, 0)]),
    "poisson(a)": (lambda a, b: stats.poisson(a), [(0.01, 0), (9.9, 0), (10, 0), (1e9, 0)]),
    "binomial(a, b)": (stats.binom, [(1, 0.3), (19, 0.5), (20, 0.5), (1e3, 0.995), (2e9, 0.6)]),
}


def drawn(formula, replicates=SIZE, **params):
    model = js.Network({"X": 0}, params={"a": 1, "b": 1, "x": formula})
    return js.simulate(model, [0], key=KEY, replicates=replicates, params=params).params["x"]


@pytest.mark.parametrize("formula", LAWS)
def test_a_draw_has_its_distribution(formula):
    for a, b in LAWS[formula][1]:
        law, values = LAWS[formula][0](a, b), drawn(formula, a=a, b=b)
        assert_distribution(values, law.cdf)
        assert_mean(values, law.mean())
        assert_mean((values - law.mean()) ** 2, law.var())
        for chance in law.sf(edge := law.ppf(0.9995)), law.cdf(law.ppf(0.0005)):
            found = (values > edge if chance == law.sf(edge) else values <= law.ppf(0.0005)).sum()
            assert abs(found - SIZE * chance) <= LIMIT * np.sqrt(SIZE * chance) + 1


@pytest.mark.parametrize(
    ("formula", "value"),
    [("poisson(0)", 0), ("binomial(7, 1)", 7), ("binomial(7, 0)", 0), ("binomial(0, 0.5)", 0)]
    + [("geometric(0)", 0), ("normal(2, 0)", 2), ("gamma(0, 1)", 0), ("exponential(0)", np.inf)],
)
def test_a_draw_with_no_spread(formula, value):
    assert (drawn(formula) == value).all()


def test_each_draw_is_its_own_and_a_name_is_one_value():
    assert_mean(drawn("(normal(0, 1) - normal(0, 1))^2"), 2)
    model = js.Network({"X": 0}, params={"a": "normal(0, 1)", "b": "normal(0, 1)", "c": "a - a"})
    params = js.simulate(model, [0], key=KEY, replicates=SIZE).params
    assert_mean(params["a"] * params["b"], 0)
    assert not params["c"].any()


@pytest.mark.slow
def test_a_starting_draw_depends_on_the_key_and_the_replicate_alone():
    model = js.Network({"X": "poisson(k)"}, [js.Reaction("X ->", rate=1)], {"k": "gamma(9, 3)"})

    def paths(replicates, key=KEY):
        return js.simulate(model, [0, 1], key=key, replicates=replicates)["X"]

    whole = paths(40)
    assert np.array_equal(paths(range(30, 40)), whole[30:])
    assert np.array_equal(jax.jit(lambda key: paths(40, key))(KEY), whole)
    assert js.trace(model, [1], key=KEY, replicate=33)["X"].iloc[[0, -1]].tolist() == [*whole[33]]
    fixed = js.simulate(model, [0], key=KEY, replicates=40, params={"k": 0})
    assert not fixed["X"].any()


@pytest.mark.parametrize("formula", ["poisson(-1)", "binomial(2.5, 0.5)", "gamma(1 / 0, 1)"])
def test_bad_arguments_are_named(formula):
    with pytest.raises(js.ModelError, match="'x'.* is NaN in replicate 0.* needs"):
        drawn(formula)


@pytest.mark.parametrize(
    "arguments",
    [
        {"reactions": [js.Reaction("X ->", rate="gamma(2, 1)")]},
        {"reactions": [js.Reaction("X ->", propensity="X * uniform(0, 1)")]},
        {"events": [js.Event("X > poisson(3)", {"X": 0})]},
        {"events": [js.Event("X > 3", {"X": 0}, priority="uniform(0, 1)")]},
        {"rules": {"noisy": "normal(X, 1)"}},
    ],
)
def test_a_draw_is_refused_where_it_would_be_read_at_all_times(arguments):
    with pytest.raises(js.ModelError, match="has the random draw"):
        js.Network({"X": 1}, **arguments)


def test_the_arguments_are_counted():
    with pytest.raises(js.ModelError, match=r"normal is written normal\(mean, sd\)"):
        drawn("normal(0, 1, -2, 2)")
