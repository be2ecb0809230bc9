"""Sizes are rounded up, so that a run of a slightly different size compiles nothing."""

import contextlib

import ensembles
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsim as js
from jaxsim.backend.llvm import LaneFunction
from jaxsim.subjects import groups

KEY = jax.random.key(0)
BODY = js.Network({"A": 0}, [js.Reaction("A ->", rate="k * W")], {"k": 0.1, "W": 1, "V": 2})


@contextlib.contextmanager
def compilations():
    """Gives a list, which gains the name of each program of XLA's and each kernel for lanes."""
    found, make = [], LaneFunction.__init__

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            found.append(fun_name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            LaneFunction, "__init__", lambda *x, **y: found.append("lanes") or make(*x, **y)
        )
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield found
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)


def trial(samples, doses):
    """So many samples and doses for each subject, with the exact amount in the column A."""
    rows = []
    for subject, (looks, given) in enumerate(zip(samples, doses, strict=True)):
        weight, at = 1 + subject / 10, np.linspace(0, 20, given, endpoint=False)
        rows += [(subject, time, 100, weight, np.nan) for time in at]
        for time in np.linspace(0.01, 24, looks):
            amount = 100 * np.exp(-0.1 * weight * (time - at[at < time])).sum()
            rows.append((subject, time, 0, weight, amount))
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "W", "A"]).sort_values(["ID", "TIME"])


@pytest.mark.xla
def test_a_new_table_or_new_times_for_a_solve():
    def run(size):
        table, times = trial([size] * size, [size - 2] * size), np.linspace(0, 9, 5 * size)
        found = js.predict(BODY, table, dosed="A", covariates=["W"], outputs={"y": "A / V"})
        assert_allclose(found["y"][table["AMT"] == 0], table["A"].dropna() / 2, 1e-5)
        doses = [js.Dose(0, "A", 1)] * size
        assert_allclose(js.solve(BODY, times, doses=doses)["A"], size * np.exp(-0.1 * times), 1e-6)

    with compilations() as first:
        run(5)
        jax.jit(lambda x: x + 1)(0)
    with compilations() as later:
        run(6), run(11)
    assert "lanes" in first and "jit(<lambda>)" in first and not later


@pytest.mark.parametrize(
    ("model", "name"),
    [(ensembles.NETWORK, "A"), pytest.param(ensembles.TISSUE, "a", marks=pytest.mark.slow)],
)
def test_new_times_for_an_ensemble(model, name):
    def run(count):
        times = np.arange(count) / 4
        paths = ensembles.run(model, times=times)
        kept = ensembles.run(model, times=times, save="moments", histograms={name: 99})
        counts = np.asarray(paths[name])
        assert counts.shape == (ensembles.SIZE, count)
        for each in paths, kept:
            assert_allclose(each.mean(name), counts.mean(0), 1e-6)
            assert_allclose(each.std(name), counts.std(0), 1e-5)
        bins = [np.bincount(column, minlength=99) for column in counts.T]
        assert_array_equal(kept.histogram(name).counts, bins)
        return counts

    whole = run(16)
    with compilations() as later:
        assert_array_equal(run(15), whole[:, :15])
    assert not later


@pytest.mark.slow
@pytest.mark.xla
def test_a_fit_of_a_larger_table():
    def run(size):
        table = trial([size] * size, [size - 2] * size)
        table["A"] *= 1 + np.sin(np.arange(len(table))) / 10
        options = {"dosed": "A", "covariates": ["W"], "outputs": ["A"], "error": "proportional"}
        found = js.fit(BODY, table, free={"k": (0.01, 1)}, starts=1, key=KEY, **options)
        given = {"dosed": "A", "covariates": ["W"], "params": found.params}
        predicted = js.predict(BODY, table, **given)["A"][table["AMT"] == 0]
        relative = table["A"].dropna() / predicted - 1
        assert_allclose(found.residuals["predicted"], predicted, 1e-5)
        assert found.error_sizes["cv.A"] == pytest.approx(np.sqrt(np.mean(relative**2)), 1e-4)

    run(5)
    with compilations() as later:
        run(9)
    assert not later


def test_only_much_padding_parts_the_members():
    ordinary = np.random.default_rng(0).integers(1, 200, 100_000)
    assert len(groups.of_like_size(ordinary, ordinary // 2)) == 1
    times, doses = np.full(5000, 6), np.ones(5000, int)
    times[7], doses[9], times[11] = 100_000, 20_000, 900
    found = [np.flatnonzero(each).tolist() for each in groups.of_like_size(times, doses)]
    assert found[:2] == [[7, 9], [11]] and len(found[2]) == 4997 and len(found) == 3


@pytest.fixture
def uneven(monkeypatch):
    """Subjects 3 and 5 are solved apart from the others, of whom subject 0 has no dose."""
    monkeypatch.setattr(groups, "_HARMLESS_SIZE", 0)
    monkeypatch.setattr(groups, "_MOST_PADDING", 2)
    return trial([2, 3, 2, 15, 2, 2, 3, 2], [0, 1, 1, 1, 1, 3, 1, 1])


def test_subjects_that_are_solved_apart(uneven):
    options, shares = {"dosed": "A", "covariates": ["W"], "outputs": {"y": "A / V"}}, []
    doses = {i: [js.Dose(0, "A", 1)] * (i == 5) for i in range(8)}
    volumes = {"V": np.arange(1.0, 9)}
    found = js.predict(BODY, uneven, params=volumes, doses=doses, progress=shares.append, **options)
    exact = (found["A"] + (found["ID"] == 5) * np.exp(-0.15 * found["TIME"])) / (found["ID"] + 1)
    assert_allclose(found["y"][found["AMT"] == 0], exact.dropna(), 1e-5)
    assert shares == sorted(shares) and 0.25 in shares and shares[-1] == 1
    with pytest.raises(js.SimulationError, match="subject 6 ") as caught:
        js.predict(BODY, uneven, params={"k": np.where(np.arange(8) == 6, -99, 0.1)}, **options)
    assert caught.value.replicate == 6


@pytest.mark.slow
def test_gradients_for_samples_of_subjects_that_are_solved_apart(uneven):
    samples = np.random.default_rng(0).uniform(0.05, 0.2, (2, 8))
    seen, given = uneven[uneven["AMT"] == 0], uneven[uneven["AMT"] > 0]
    subject, since = seen["ID"].values, seen["TIME"].values[:, None] - given["TIME"].values
    counts = (subject[:, None] == given["ID"].values) & (since > 0)

    def exact(k):
        left = jax.numpy.exp(-(k[subject] * seen["W"].values)[:, None] * since) * counts
        return ((100 * left.sum(1) - seen["A"].values) ** 2).sum()

    with jax.enable_x64(True):
        options = {"dosed": "A", "covariates": ["W"], "outputs": ["A"], "method": "explicit"}
        loss = js.loss_function(BODY, uneven.assign(sigma=1), **options)
        found = jax.vmap(jax.value_and_grad(lambda k: loss({"k": k})))(samples)
        truth = jax.jit(jax.vmap(jax.value_and_grad(exact)))(samples)
    for ours, theirs in zip(found, truth, strict=True):
        assert_allclose(ours, theirs, 1e-5)
