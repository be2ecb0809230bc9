"""Stationary laws, bursts, arrays of values and derivatives, against closed forms."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxsim as js
from jaxsim.validation import exact

R = js.Reaction
TELEGRAPH = js.Network(
    {"Off": 1, "On": 0, "M": 0},
    [
        R("Off -> On", rate="on"),
        R("On -> Off", rate="off"),
        R("On -> On + M", rate="r"),
        R("M ->", rate=1),
    ],
    {"on": 0.7, "off": 2.0, "r": 40.0},
    rules={"scaled": "r * M"},
)
TOGGLE = js.Network(
    {"U": 0, "V": 0},
    [
        R("-> U", propensity="50 / (1 + V^2.5)"),
        R("-> V", propensity="16 / (1 + U)"),
        R("U ->", rate=1),
        R("V ->", rate=1),
    ],
)


def bursty(size):
    reactions = [R("-> X", rate="a", burst=size), R("X ->", rate=1)]
    return js.Network({"X": 0}, reactions, {"a": 3.0, "b": 4.0})


def one_species(start, *reactions):
    return js.Network({"X": start}, [R(x, propensity=law) for x, law in reactions], {"k": 1.0})


def poisson_beta(counts, on, off, r):
    nodes, weights = special.roots_jacobi(200, off - 1, on - 1)
    return stats.poisson.pmf(counts[:, None], r * (1 + nodes) / 2) @ weights / weights.sum()


def test_a_telegraph_gene_is_poisson_beta_for_each_of_an_array_of_rates():
    rates = [0.5, 40, 900]
    found = exact(TELEGRAPH, np.inf, params={"r": rates})
    counts, chances = found.distribution("M")
    for r, row, bound in zip(rates, chances, found.error_bound, strict=True):
        assert np.abs(row[0] - poisson_beta(counts, 0.7, 2, r)).max() < bound[0] + 1e-11 < 1e-9
    np.testing.assert_allclose(found.mean("On"), np.full((3, 1), 0.7 / 2.7))
    np.testing.assert_allclose(found.distribution(["On", "M"])[1].sum(2), chances, atol=1e-14)


def test_an_ensemble_is_tested_against_one_value_at_finite_times():
    with pytest.raises(js.ModelError, match="differs by replicate"):
        js.validation.validate(TELEGRAPH, [1], params={"r": [1, 2]}, key=jax.random.key(0))
    samples = pd.DataFrame({"time": 5, "M": [1, 2, 3], "replicate": [0, 1, 2]})
    with pytest.raises(js.ModelError, match="no ensemble reaches"):
        js.validation.compare(samples, exact(TELEGRAPH, [1, np.inf]), times=[5])


def test_geometric_bursts_are_negative_binomial():
    found = exact(bursty("geometric(b)"), [0, 1, 2000, np.inf])
    counts, chances = found.distribution("X")
    np.testing.assert_allclose(chances[2:], [stats.nbinom.pmf(counts, 3, 0.2)] * 2, atol=1e-9)
    assert chances[1, 0] == pytest.approx(((1 + 4 / np.e) / 5) ** 3) and chances[0, 0] == 1


@pytest.mark.parametrize(
    ("size", "mean", "variance"),
    [("b", 4, 0), ("1 + geometric(b)", 5, 20), ("poisson(b)", 4, 4), ("binomial(8, 1/b)", 2, 1.5)],
)
def test_the_moments_of_other_bursts(size, mean, variance):
    found, left = exact(bursty(size), [1, np.inf]), np.array([np.exp(-1), 0])
    np.testing.assert_allclose(found.mean("X"), 3 * mean * (1 - left))
    excess = 1.5 * (variance + mean**2 - mean) * (1 - left**2)
    np.testing.assert_allclose(found.std("X") ** 2, found.mean("X") + excess)


@pytest.mark.slow
def test_the_toggle():
    settled = exact(TOGGLE, np.inf).mean("U")[0]
    assert settled == pytest.approx(11.631, abs=5e-4)
    early = exact(TOGGLE, [5]).mean("U")[0]
    np.testing.assert_allclose(exact(TOGGLE, [5, 1e7]).mean("U"), [early, settled], rtol=1e-5)


def test_each_closed_class_has_the_chance_of_ending_in_it():
    ruin = one_species(3, ("-> X", "k * (X > 0) * (X < 10)"), ("X ->", "2 * (X > 0) * (X < 10)"))

    def won(k):
        return (1 - (2 / k) ** 3) / (1 - (2 / k) ** 10)

    def found(k):
        return exact(ruin, np.inf, params={"k": k}).distribution("X")[1][0, 10]

    np.testing.assert_allclose(
        *(jax.value_and_grad(f)(1.5) for f in (found, jax.jit(won))), rtol=1e-5
    )
    assert exact(one_species(5, ("-> X", "X / 2"), ("X ->", "X")), np.inf).mean("X") == 0
    assert exact(js.Network({"X": 3}), [1, np.inf]).mean("X").tolist() == [3, 3]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (one_species(0, ("-> X", "1")), "grow without end"),
        (one_species(5, ("-> X", "2 * X"), ("X ->", "X")), "grow without end"),
        (one_species(0, ("-> X", "1"), ("X ->", "X > 0")), "grow without end"),
        # These two stay near zero for an age.
        (one_species(0, ("-> X", "1 + X^2 / 500"), ("X ->", "X")), "do not come back"),
        (one_species(0, ("-> X", "1 + 900 * (X > 200)"), ("X ->", "X")), "do not come back"),
        (
            one_species(0, ("-> X", "1 + 90 * (X > 14)"), ("X ->", "X")),
            "double precision|come back",
        ),
        (bursty("geometric(X)"), "reads a count"),
        (bursty("floor(gamma(2, 3))"), "plus one geometric"),
        (bursty("b / 3"), "cannot be 1.33"),
    ],
)
def test_what_has_no_stationary_law_is_refused_by_name(model, cause):
    with pytest.raises(js.ModelError, match=cause):
        exact(model, np.inf, max_states=5000)


@pytest.mark.slow
def test_derivatives_with_bursts_at_each_kind_of_time():
    times = np.array([0.7, 500, np.inf])

    def found(p):
        law = exact(bursty("geometric(b)"), times, params=p)
        return law.mean("X"), law.std("X"), law.distribution("X")[1][:, 0]

    def true(p):
        a, b, left = p["a"], p["b"], np.exp(-times)
        mean = a * b * (1 - left)
        return mean, (mean + a * b**2 * (1 - left**2)) ** 0.5, ((1 + b * left) / (1 + b)) ** a

    with jax.enable_x64(True):
        ours, theirs = (
            jax.tree.leaves(jax.jacrev(f)({"a": 3.0, "b": 4.0})) for f in (found, jax.jit(true))
        )
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_derivatives_of_a_rule_by_an_array():
    def total(r):
        return exact(TELEGRAPH, np.inf, params={"r": r}).mean("scaled").sum()

    rates = np.array([3.0, 40.0])
    np.testing.assert_allclose(jax.grad(total)(rates), 2 * rates * 0.7 / 2.7, rtol=1e-5)
    for transform, value, cause in [
        (jax.jit, 3.0, "under jit"),
        (jax.hessian, 3.0, "no second"),
        (jax.grad, 0.0, "switches on the law"),
    ]:
        with pytest.raises(js.ModelError, match=cause):
            transform(total)(value)
    with pytest.raises(js.ModelError, match="whole number of molecules"):
        jax.grad(lambda b: exact(bursty("b"), [1], params={"b": b}).mean("X")[0])(2.0)
    with pytest.raises(js.ModelError, match="np.inf last"):
        exact(TELEGRAPH, [np.inf, 1])
