"""Fits of cells' counts, against the maxima of closed-form likelihoods."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import jaxsim as js

R, KEY = js.Reaction, jax.random.key(0)
SWITCH = [R("Off -> On", rate="on"), R("On -> Off", rate="off"), R("On -> On + M", rate="r")]
TELEGRAPH = js.Network(
    {"Off": 1, "On": 0, "M": 0}, [*SWITCH, R("M ->", rate=1)], {"on": 1, "off": 1, "r": 10}
)
BURSTY = js.Network(
    {"M": 0}, [R("-> M", rate="a", burst="geometric(b)"), R("M ->", rate=1)], {"a": 1, "b": 1}
)
PLAIN = js.Network({"M": 0}, [R("-> M", rate="k"), R("M ->", rate="g")], {"k": 1, "g": 1})
SWITCHING = {"on": (0.01, 100), "off": (0.01, 100), "r": (0.1, 1e4)}
BURSTS, RATE = {"a": (0.01, 100), "b": (0.01, 1000)}, {"k": (0.01, 1e4)}


def fit(model, table, free, **options):
    table = pd.DataFrame(table) if isinstance(table, dict) else table
    return js.fit_snapshots(model, table, free=free, key=KEY, **options)


def assert_is_the_maximum(found, loglik):
    """Of a closed form, whose curvature also gives the standard errors."""
    best, errors = (np.array(list(each.values())) for each in (found.params, found.stderr))
    assert found.converged and found.loglik == pytest.approx(loglik(*best), abs=1e-3)
    better = optimize.minimize(lambda z: -loglik(*(best + z * errors)), 0 * best, method="SLSQP")
    assert -better.fun < found.loglik + 2e-3
    moves = np.diag(errors / 300)
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        [sum(i * j * loglik(*(best + i * x + j * y)) for i, j in signs) for x in moves]
        for y in moves
    ]
    np.testing.assert_allclose(np.diag(np.linalg.inv(hessian)) * -4 / 300**2, 1, rtol=0.02)


def test_a_telegraph_gene_alone_and_with_its_state():
    rng = np.random.default_rng(0)
    active = rng.beta(0.6, 1.5, 1500)
    counts, state = rng.poisson(80 * active), rng.binomial(1, active)
    state = np.where(np.arange(1500) % 3, state, np.nan)

    def loglik(state):
        table = np.column_stack([counts, np.nan_to_num(state, nan=2)])
        cells, weights = np.unique(table.astype(int), axis=0, return_counts=True)

        def total(on, off, r):
            nodes, shares = special.roots_jacobi(60, off - 1, on - 1)
            x = (1 + nodes) / 2
            each = stats.poisson.pmf(cells[:, :1], r * x) * np.array([1 - x, x, x**0])[cells[:, 1]]
            return weights @ np.log(each @ shares / shares.sum())

        return total

    assert_is_the_maximum(fit(TELEGRAPH, {"mRNA": counts}, SWITCHING), loglik(state * np.nan))
    both = fit(TELEGRAPH, {"M": counts, "On": state}, SWITCHING)
    assert_is_the_maximum(both, loglik(state))
    assert "Missing counts, which are left out: 500." in both.notes


def test_capture_as_a_number_a_column_and_a_parameter():
    rng = np.random.default_rng(1)
    shares = rng.uniform(0.1, 0.5, 400)
    table = {"M": rng.binomial(rng.negative_binomial(2, 1 / 11, 400), shares), "share": shares}
    for capture, value in [(0.3, 0.3), ("share", shares)]:
        assert_is_the_maximum(
            fit(BURSTY, table, BURSTS, capture=capture, starts=2),
            lambda a, b, c=value: stats.nbinom.logpmf(table["M"], a, 1 / (1 + b * c)).sum(),
        )
    free = {"a": (0.01, 100), "capture": (0.01, 1)}
    assert_is_the_maximum(
        fit(BURSTY, table, free, params={"b": 10}),
        lambda a, c: stats.nbinom.logpmf(table["M"], a, 1 / (1 + 10 * c)).sum(),
    )
    # Only the product of the size and the capture shows.
    confounded = fit(BURSTY, table, BURSTS | free)
    assert confounded.unidentified == ("b", "capture") and confounded.stderr["b"] == np.inf


@pytest.mark.slow
def test_a_time_course_from_a_file(tmp_path):
    times = np.repeat([1, 1.5, 3, 7], 100)
    counts = np.random.default_rng(2).poisson(20 / 0.7 * (1 - np.exp(-0.7 * (times - 1))))
    table = pd.DataFrame({"cell": [f"c{i}" for i in range(400)], "Time (h)": times, "M": counts})
    table.to_csv(tmp_path / "cells.csv", index=False)
    found = fit(PLAIN, tmp_path / "cells.csv", {"k": (1, 300), "g": (0.05, 5)}, t0=1, starts=2)
    assert_is_the_maximum(
        found, lambda k, g: stats.poisson.logpmf(counts, k / g * (1 - np.exp(g - g * times))).sum()
    )
    assert [axes.get_title() for axes in found.plot().axes][1:3] == ["time 1.5", "time 3"]
    found.save(tmp_path / "fit.json")
    assert json.loads((tmp_path / "fit.json").read_text())["points"] == 400


@pytest.mark.slow
def test_an_unseen_species_is_summed_out_and_poisson_bursts_are_fitted():
    steps = [R("-> N", rate="k"), R("N -> M", rate=0.5), R("M ->", rate=1)]
    counts = np.random.default_rng(3).poisson(6, 300)
    found = fit(js.Network({"N": 0, "M": 0}, steps, {"k": 1}), {"M": counts}, RATE, starts=2)
    assert_is_the_maximum(found, lambda k: stats.poisson.logpmf(counts, k).sum())
    once = js.Network({"G": 1, "M": 0}, [R("G -> M", rate=1, burst="poisson(k)")], {"k": 1})
    found = fit(once, {"M": counts}, {"k": (0.1, 50)}, starts=2)
    assert_is_the_maximum(found, lambda k: stats.poisson.logpmf(counts, k).sum())


def test_many_genes_wide_and_long(tmp_path):
    means = {"=low": 0.05, "middle": 8, "high": 3000, "silent": 0, "huge": 1e7}
    wide = pd.DataFrame(
        np.random.default_rng(4).poisson([*means.values()], (200, 5)), None, [*means]
    )
    long = wide.melt(var_name="gene", value_name="count")
    for table in (wide.assign(cell=range(200), kind="B"), long):
        fits = fit(PLAIN, table, RATE, starts=2)
        assert list(fits) == list(means)[:4] and "too large" in fits.failed["huge"]
        np.testing.assert_allclose(fits.table["k"][:3], wide.mean()[:3], rtol=0.01)
        np.testing.assert_allclose(fits.table["k.stderr"][:3], (wide.mean()[:3] / 200) ** 0.5, 0.01)
        assert fits["silent"].at_bound == ("k",) and "huge" not in fits
    fits.save(tmp_path / "genes.csv", profiles=True)
    saved = pd.read_csv(tmp_path / "genes.csv")
    assert saved["gene"][0] == "'=low" and saved["k.low"][1] == fits["middle"].interval("k")[0]
    assert list(fit(PLAIN, long, RATE, genes=["middle"])) == ["middle"]
    assert "5 genes: 4 converged, 1 failed" in repr(fits)


@pytest.mark.slow
def test_intervals_hold_the_truth_as_often_as_they_should():
    rng, genes = np.random.default_rng(5), 100
    a, b = np.exp(rng.uniform(-0.5, 2, (2, genes)))
    fits = fit(
        BURSTY, pd.DataFrame(rng.negative_binomial(a, 1 / (1 + b), (500, genes))), BURSTS, starts=1
    )
    ends = np.array([each.interval("b", 0.7) for each in fits.values()])
    held = ((ends[:, 0] < b) & (b < ends[:, 1])).mean()
    assert abs(held - 0.7) < 3 * (0.7 * 0.3 / genes) ** 0.5
    scores = (fits.table["a"] - a) / fits.table["a.stderr"]
    assert abs(scores.std() - 1) < 3 / (2 * genes) ** 0.5


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        ({"M": [1, 2.5]}, {}, "row 3, column 'M': '2.5' is not a count"),
        ({"A": [1, 2], "B": [-1, 2]}, {}, "row 2, column 'B': '-1' is not a count"),
        ({"M": [1, 2], "time": [1, None]}, {}, "row 3, column 'time'"),
        ({"M": [1, 2], "time": [1, 0]}, {}, "row 3: the best fit gives M = 2 no chance"),
        ({"M": [1, 2], "c": [0.5, 2]}, {"capture": "c"}, "row 3.* not a capture efficiency"),
        ({"M": [1, 2]}, {"capture": 0}, "above 0 and at most 1"),
        ({"T": [1, 2], "Sox2": [1, 2]}, {}, "'T' may or may not be the time"),
        ({"M": [1, 2]}, {"observe": "P"}, "unknown species 'P'"),
        ({"M": [1, 2]}, {"params": {"g": 0}, "max_states": 500}, "too large"),
        ({"M": [1, 2]}, {"params": {"g": [1, 2]}}, "differs by replicate"),
    ],
)
def test_bad_input_is_refused_with_its_place(table, options, cause):
    with pytest.raises(js.ModelError, match=cause):
        fit(PLAIN, table, RATE, starts=1, **options)
