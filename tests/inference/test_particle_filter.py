"""The particle filter, against the forward algorithm and closed forms."""

import itertools

import jax
import numpy as np
import pandas
import pytest
from matplotlib import pyplot
from scipy import linalg, stats
from statistical import assert_mean

import jaxsim as js
from jaxsim.inference.observing import read_observe
from jaxsim.inference.particles import Design, Pass, with_room
from jaxsim.inference.stops import read_table

KEY, NAN, SETS, MOST = jax.random.key(0), np.nan, 4000, 24
CHANNEL = js.Network(
    {"A": "binomial(4, 0.5)", "B": 1},
    [js.Reaction("A -> B", rate="k", name="opens"), js.Reaction("B -> A", rate=0.7)],
    {"k": 5.0},
    rules={"both": "A + B"},
)
OBSERVE = {
    "glow": "normal(B, spread)",
    "mass": "lognormal(ln(both), 0.5)",
    "dots": "poisson(A + 0.5)",
    "spots": "negative_binomial(2 * B + 0.1, 3)",
    "clicks": "binomial(firings(opens), 0.6)",
}
TABLE = pandas.DataFrame(
    [
        ("a", 0.0, 1.2, NAN, NAN, NAN, NAN),
        ("a", 0.5, NAN, 3.5, 1, NAN, 1),
        ("a", 1.0, 2.4, NAN, NAN, 4, NAN),
        ("a", 1.7, NAN, NAN, NAN, NAN, NAN),
        ("a", 2.0, 1.6, NAN, 2, NAN, 2),
        ("b", 0.8, 0.9, 2.0, NAN, 1, 0),
        ("b", 1.5, NAN, NAN, 0, NAN, 1),
    ],
    columns=["subject", "time", *OBSERVE],
)


def forward(rows, k, spread):
    """The likelihood and the last filtered law of B, by the master equation of (A, B, firings)."""
    states = [x for x in itertools.product(range(6), range(6), range(MOST)) if x[0] + x[1] <= 5]
    index, (a, b, fired) = {x: i for i, x in enumerate(states)}, np.array(states).T
    generator, reset = np.zeros((2, len(states), len(states)))
    for (x, y, n), i in index.items():
        for to, rate in (
            ((x - 1, y + 1, min(n + 1, MOST - 1)), k * x),
            ((x + 1, y - 1, n), 0.7 * y),
        ):
            if rate:
                generator[i, index[to]] += rate
                generator[i, i] -= rate
        reset[i, index[x, y, 0]] = 1
    densities = {
        "glow": stats.norm(b, spread).pdf,
        "mass": stats.lognorm(0.5, scale=np.maximum(a + b, 1)).pdf,
        "dots": stats.poisson(a + 0.5).pmf,
        "spots": stats.nbinom(3, 3 / (3 + 2 * b + 0.1)).pmf,
        "clicks": stats.binom(fired, 0.6).pmf,
    }
    law, now = stats.binom(4, 0.5).pmf(a) * (b == 1) * (fired == 0), 0
    for row in rows.to_dict("records"):
        law, now = law @ linalg.expm(generator * (row["time"] - now)), row["time"]
        for name, density in densities.items():
            law = law if np.isnan(row[name]) else law * density(row[name])
        law = law if np.isnan(row["clicks"]) else law @ reset
    return law.sum(), law @ b / law.sum(), law @ b**2 / law.sum()


def filter_channel(table=TABLE, spread=0.8, **options):
    params = {"k": np.repeat([1.0, 2.0], SETS // 2), "spread": spread}
    return js.particle_filter(
        CHANNEL, table, observe=OBSERVE, params=params, particles=16, key=KEY, **options
    )


@pytest.mark.slow
def test_the_likelihood_is_unbiased_and_the_moments_are_filtered():
    found = jax.device_get(filter_channel(throw=False))
    assert found.series == tuple("aaaabb") and found.ess.shape == (SETS, 6)
    for k, own in ((1.0, slice(SETS // 2)), (2.0, slice(SETS // 2, None))):
        (first, _, _), (last, mean, square) = (
            forward(rows, k, 0.8) for _, rows in TABLE.groupby("subject")
        )
        ratios = np.exp(found.loglik[own]) / (first * last)
        assert_mean(ratios, 1)
        assert ratios.std() / np.sqrt(len(ratios)) < 0.025
        # A filter's moments are unbiased once they are weighted by its likelihood.
        means, stds = (np.nan_to_num(x("B")[own, -1]) for x in (found.mean, found.std))
        assert_mean(ratios * (means - mean), 0)
        assert_mean(ratios * (means**2 + stds**2 - square), 0)
    figure = jax.tree.map(lambda x: x[0] if len(x) == SETS else x, found).plot()
    assert len(figure.axes) == 6
    pyplot.close(figure)


@pytest.mark.slow
def test_a_collapse_or_a_failure_names_its_row():
    impossible = TABLE.assign(clicks=TABLE["clicks"].replace(2, 500))
    with pytest.raises(js.SimulationError, match=r"collapsed at row \d \(series a, time 2\)"):
        filter_channel(impossible)
    found = filter_channel(impossible, throw=False)
    assert (found.loglik == -np.inf).all() and np.median(found.collapsed_at) == 3
    with pytest.warns(UserWarning, match="collapsed to .* particles at row"):
        filter_channel()
    with pytest.raises(js.SimulationError, match="BAD_DRAW by .*time 0.*normal needs sd > 0"):
        filter_channel(spread=-1.0)
    found = filter_channel(spread=-1.0, throw=False)
    assert np.isnan(found.loglik).all() and (found.status == js.Status.BAD_DRAW).all()


@pytest.mark.slow
def test_pending_completions_go_with_their_particle_under_jit_and_vmap():
    make = js.Reaction("-> X", rate="k", delay=1.5, burst=2, name="make")
    model = js.Network({"X": 0}, [make], {"k": 1.0})
    observe = {"began": "binomial(firings(make, 1), 1)", "ended": "binomial(completions(make), 1)"}
    rows = {"time": [1, 2, 2.5, 4], "began": [3, NAN, NAN, 2], "ended": [NAN, 1, 2, NAN]}

    def run(k, key):
        options = {"observe": observe, "params": {"k": k}, "particles": 500, "capacity": 64}
        return js.particle_filter(model, pandas.DataFrame(rows), key=key, **options)

    rates = np.r_[np.full(60, 2.5), 500].astype(np.float32)
    found = jax.device_get(jax.jit(jax.vmap(run))(rates, jax.random.split(KEY, len(rates))))
    # Of the three that began by time 1, one did by 0.5, and the other two then have to end by 2.5.
    chances = [stats.poisson(2.5).pmf(3), 3 / 8, 1, stats.poisson(2.5).pmf(2)]
    assert_mean(np.exp(found.row_logliks[:-1]), chances, slack=1e-6)
    assert (found.mean("X")[:-1, :3] == np.array([[0, 2, 6]])).all()
    assert found.status[-1] == js.Status.BUFFER_FULL and np.isnan(found.loglik[-1])


def test_queues_grow_until_no_particle_overflows():
    def attempt(design):
        failed = np.full((1, 1, 1), int(design.capacity < 300))
        return Pass(0, 0, failed, failed * js.Status.BUFFER_FULL.value, 0, 0), None

    design, found, _ = with_room(Design(None, 1, 1000, 64, 1, "single"), attempt)
    assert design.capacity == 512 and not found.failed.any()


def test_replicate_values_share_their_firings():
    observed = read_observe(CHANNEL, {"n": "poisson(firings(B -> A))"}, ())
    table = pandas.DataFrame({"time": [1, 1, 2], "n": [1, 2, 3]})
    stops = read_table(observed, table, 0, None, None).stops
    assert stops.seen.ravel().tolist() == [1, 2, 3]
    assert stops.marks.ravel().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("formula", "values", "message"),
    [
        ("A", [1, 2], "must be one of normal"),
        ("poisson(A) + poisson(B)", [1, 2], "must be one of normal"),
        ("poisson(C)", [1, 2], "unknown name 'C'"),
        ("poisson(normal(A, 1))", [1, 2], "has the random draw"),
        ("poisson(firings(open))", [1, 2], "unknown reaction 'open'"),
        ("poisson(completions(opens))", [1, 2], "has no delay"),
        ("poisson(firings(opens, k))", [1, 2], "must be a number above zero"),
        ("poisson(firings(opens, 1.5))", [1, 2], "reaches back past time 0"),
        ("poisson(A)", [1, 2.5], "y = 2.5 is no count"),
        ("lognormal(A, 1)", [1, 0], "not above zero"),
        ("normal(A, 1)", [1, "<2"], "is censored"),
    ],
)
def test_what_cannot_be_weighed_is_refused(formula, values, message):
    table = pandas.DataFrame({"time": [1, 2], "y": values})
    with pytest.raises(js.ModelError, match=message):
        js.particle_filter(CHANNEL, table, observe={"y": formula}, key=KEY)


def test_a_column_of_replicates_is_not_pooled_into_one_path():
    table = pandas.DataFrame({"replicate": [1, 1, 2, 2], "time": [1, 2, 1, 2], "y": [0, 0, 4, 3]})
    model, observe = js.load("birth_death"), {"y": "poisson(X)"}
    with pytest.raises(js.ModelError, match="'replicate' may number independent series"):
        js.particle_filter(model, table, observe=observe, key=jax.random.key(0))
