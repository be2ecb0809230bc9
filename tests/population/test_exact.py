"""Population fits against likelihoods that are known exactly, and all that a result can do."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app

pytestmark = pytest.mark.slow
KEY, TIMES, SUBJECTS = jax.random.key(0), np.arange(5.0), 40

# Straight lines, whose slope is a formula of a covariate: a linear mixed model.
LINES = js.Network(
    {"X": 5},
    params={"usual": 1, "effect": 0, "W": 0, "slope": "usual + effect * W"},
    rate_rules={"X": "slope"},
)
READING = {"covariates": ["W"], "outputs": {"DV": "X"}}
OPTIONS = READING | {
    "free": {"X": (-50, 50), "usual": (-10, 10), "effect": (-10, 10)},
    "random": {"X": "normal", "slope": "normal"},
    "correlated": [("X", "slope")],
    "key": KEY,
}


def lines(level=True):
    """Without `level`, each subject's own line has exactly the population's slope."""
    generator = np.random.default_rng(0)
    weights, errors = generator.normal(size=SUBJECTS), generator.normal(0, 0.8, (SUBJECTS, 5))
    starts, slopes = generator.multivariate_normal([10, 2], [[4, 0.5], [0.5, 0.3]], SUBJECTS).T
    if not level:
        slopes = 2 - np.polyfit(TIMES, errors.T, 1)[0]
    values = starts[:, None] + np.outer(slopes + 0.7 * weights, TIMES) + errors
    table = pd.DataFrame({"ID": [f"<{i}>" for i in range(SUBJECTS)], "W": weights})
    table = table.assign(ARM=np.arange(SUBJECTS) % 2).merge(pd.DataFrame({"TIME": TIMES}), "cross")
    return table.assign(DV=values.ravel())


def exact_loglik(table, start, usual, effect, first, second, correlation, sd):
    design = np.stack([first + 0 * TIMES, second * TIMES], 1)
    spread = design @ [[1, correlation], [correlation, 1]] @ design.T + sd**2 * np.eye(5)
    residuals = table["DV"] - start - (usual + effect * table["W"]) * table["TIME"]
    return stats.multivariate_normal(cov=spread).logpdf(residuals.to_numpy().reshape(-1, 5)).sum()


def maximum(loglik, start):
    """The estimates, their standard errors and the log-likelihood."""
    found = optimize.minimize(lambda x: -loglik(*x), start, method="Nelder-Mead", tol=1e-8)
    steps = np.diag(0.01 * np.maximum(np.abs(found.x), 0.1))
    hessian = [
        [
            sum(i * j * loglik(*found.x + i * a + j * b) for i in (1, -1) for j in (1, -1))
            / (4 * a.sum() * b.sum())
            for a in steps
        ]
        for b in steps
    ]
    return found.x, np.sqrt(np.diag(np.linalg.inv(-np.array(hessian)))), -found.fun


def assert_is_the_maximum(fit, estimates, loglik):
    expected, errors, best = maximum(loglik, estimates)
    assert fit.converged
    assert_allclose((estimates - expected) / errors, 0, atol=0.2)
    assert_allclose([x for x in fit.stderr.values() if x < np.inf], errors, rtol=0.1)
    assert fit.loglik_stderr < 0.12 and loglik(*estimates) > best - 0.05
    assert abs(fit.loglik - loglik(*estimates)) <= 4 * fit.loglik_stderr + 1e-4


@pytest.fixture(scope="module")
def fit():
    return js.fit_population(LINES, lines(), **OPTIONS)


def test_a_linear_mixed_model(fit):
    table, correlation = lines(), fit.correlation.loc["slope", "X"]
    estimates = [*fit.params.values(), *fit.omega.values(), correlation, fit.error_sizes["sd.X"]]
    assert_is_the_maximum(fit, np.array(estimates), lambda *x: exact_loglik(table, *x))
    assert_allclose(fit.loglik_linearised, exact_loglik(table, *estimates), atol=1e-3)
    assert_allclose([fit.aic, fit.bic], -2 * fit.loglik + 7 * np.array([2, np.log(SUBJECTS)]))

    omegas, design = np.array(estimates[3:5]), np.stack([TIMES**0, TIMES], 1)
    prior = np.outer(omegas, omegas) * fit.correlation.to_numpy()
    gain = (
        prior @ design.T @ np.linalg.inv(design @ prior @ design.T + estimates[6] ** 2 * np.eye(5))
    )
    typical = estimates[0] + (estimates[1] + estimates[2] * table["W"]) * table["TIME"]
    etas = (table["DV"] - typical).to_numpy().reshape(-1, 5) @ gain.T
    own, residuals = fit.individuals, fit.residuals
    assert_allclose(own[["eta.X", "eta.slope"]], etas, atol=0.01)
    assert_allclose(own["slope"], estimates[1] + estimates[2] * own["W"] + etas[:, 1], atol=0.01)
    assert_allclose(list(fit.shrinkage.values()), 1 - etas.std(0) / omegas, atol=0.01)
    assert_allclose(residuals["pred"], typical, atol=1e-4)
    assert_allclose(residuals["ipred"], typical + (etas @ design.T).ravel(), atol=0.03)
    root = np.linalg.cholesky(design @ prior @ design.T + estimates[6] ** 2 * np.eye(5))
    white = np.linalg.solve(root, (table["DV"] - typical).to_numpy().reshape(-1, 5).T).T.ravel()
    assert np.std(residuals["npde"] - white) < 0.12  # The error of 1,024 replicates is about 0.07.


def test_a_variance_that_collapses_is_reported():
    table = lines(level=False)
    found = js.fit_population(LINES, table, **OPTIONS | {"correlated": ()})
    assert found.omega["slope"] == 0 and "variance of slope collapsed" in str(found)
    estimates = np.array([*found.params.values(), found.omega["X"], found.error_sizes["sd.X"]])
    assert_is_the_maximum(found, estimates, lambda *x: exact_loglik(table, *x[:4], 0, 0, x[4]))


def test_with_no_variance_left_it_is_least_squares_and_names_what_has_no_effect():
    table = lines().assign(W=0.0)
    values = table["DV"].to_numpy().reshape(-1, 5)
    left = values - np.polyfit(TIMES, values.T, 1).T @ [TIMES, TIMES**0]
    found = js.fit_population(
        LINES, table.assign(DV=3 + 2 * table["TIME"] + left.ravel()), **OPTIONS | {"correlated": ()}
    )
    assert found.converged and not any(found.omega.values())
    estimates = [found.params["X"], found.params["usual"], found.error_sizes["sd.X"]]
    assert_allclose(estimates, [3, 2, left.std()], rtol=5e-3)
    assert "The data do not determine effect." in found.notes


def test_effects_that_are_wholly_correlated_keep_their_sizes():
    table = lines(level=False)
    starts = np.repeat(
        [np.polyfit(TIMES, x, 1)[1] for x in table["DV"].to_numpy().reshape(-1, 5)], 5
    )
    table["DV"] += 3 * (starts - 10) * (1 + table["TIME"])
    found = js.fit_population(LINES, table, **OPTIONS)
    estimates = [*found.params.values(), *found.omega.values(), found.error_sizes["sd.X"]]
    expected, errors, best = maximum(lambda *x: exact_loglik(table, *x[:5], 1, x[5]), estimates)
    assert found.converged and found.loglik > best - 0.5 and "its limit" in str(found)
    assert_allclose((estimates - expected) / errors, 0, atol=0.3)


def test_wide_bounds_do_not_limit_a_normal_effect(fit):
    free = dict.fromkeys(OPTIONS["free"], (-1e6, 1e6))
    found = js.fit_population(LINES, lines(), **OPTIONS | {"free": free})
    assert found.converged and abs(found.loglik - fit.loglik) < 0.5
    assert_allclose(list(found.stderr.values()), list(fit.stderr.values()), rtol=0.1)


def test_too_few_steps_are_not_called_converged():
    found = js.fit_population(LINES, lines(), **OPTIONS, iterations=2)
    assert not found.converged and "did not converge" in found.notes[-1] + str(found)


def test_a_new_trial_has_the_population_s_moments(fit):
    design = pd.DataFrame({"ID": np.repeat(range(4000), 2), "TIME": [0, 4] * 4000, "W": 1.5})
    values = fit.simulate(design, key=KEY)["DV"].to_numpy().reshape(-1, 2)
    start, usual, effect = fit.params.values()
    paths = np.array([[1, 0], [1, 4]]) * list(fit.omega.values())
    spread = paths @ fit.correlation.to_numpy() @ paths.T + fit.error_sizes["sd.X"] ** 2 * np.eye(2)
    centred = values - [start, start + 4 * (usual + 1.5 * effect)]
    white = np.linalg.solve(np.linalg.cholesky(spread), centred.T)
    with pytest.raises(js.ModelError, match="unknown option 'outputs'"):
        fit.simulate(design, key=KEY, outputs=["slope"])
    assert_allclose(white.mean(1), 0, atol=4 / 4000**0.5)
    assert_allclose(np.cov(white), np.eye(2), atol=4 * (2 / 4000) ** 0.5)


def test_the_predictive_check_has_the_population_s_percentiles(fit):
    panels = fit.vpc(stratify="arm").axes
    assert [axes.get_title() for axes in panels] == ["ARM = 0", "ARM = 1"]
    simulated, measured = (line.get_ydata() for line in panels[1].lines[3:5])
    assert_allclose(measured, lines().query("ARM == 1").groupby("TIME")["DV"].median())
    assert_allclose(simulated[0], fit.params["X"], atol=0.15)  # 5 SEs of a median of 500 medians
    table = fit.residuals.assign(usual=fit.residuals.groupby("time")["pred"].transform("median"))
    corrected = (table["value"] * table["usual"] / table["pred"]).groupby(table["time"]).median()
    assert_allclose(fit.vpc(prediction_corrected=True).axes[0].lines[4].get_ydata(), corrected)
    with pytest.raises(js.ModelError, match="makes 40 groups"):
        fit.vpc(stratify="W")
    pyplot.close("all")


def test_saving_and_loading(fit, tmp_path):
    fit.save(path := tmp_path / "fit.json")
    loaded = js.PopulationFit.load(path)
    assert str(loaded) == str(fit) and loaded.residuals.equals(fit.residuals)
    assert loaded.individuals.equals(fit.individuals) and loaded.history.equals(fit.history)
    with pytest.raises(js.ModelError, match="needs the model"):
        loaded.vpc()
    whole = js.PopulationFit.load(path, LINES, lines(), **READING)
    assert whole.simulate(lines(), key=KEY).equals(fit.simulate(lines(), key=KEY))
    with pytest.raises(js.ModelError, match="not a fit of this model"):
        js.PopulationFit.load(path, LINES, lines().assign(W=0.0), **READING)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(js.ModelError, match="format version 99"):
        js.PopulationFit.load(path)


def test_a_file_of_version_1_opens():
    loaded = js.PopulationFit.load(Path(__file__).with_name("version_1.json"))
    assert loaded.converged and loaded.individuals.shape == (2, 2) and len(loaded.plot().axes) > 5
    assert_allclose([loaded.params["k"], loaded.omega["k"]], np.log([4, 2]), rtol=0.05)
    pyplot.close("all")


def test_the_command_writes_a_report(fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines().to_csv("lines.csv", index=False)
    arguments = {"params": dict(LINES.params), "rate_rules": dict(LINES.rate_rules)}
    Path("m.py").write_text(f"import jaxsim\nmodel = jaxsim.Network({{'X': 5}}, **{arguments})")
    command = (
        "fit m.py lines.csv --free X=-50:50 --free usual=-10:10 --free effect=-10:10 --covariate W "
        "--output DV=X --random X=normal,slope=normal --correlated X,slope --out fit.csv"
    )
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 0, result.output
    assert_allclose(pd.read_csv("fit.csv")["estimate"][:3], list(fit.params.values()), rtol=1e-3)
    page = Path("lines-fit.html").read_text()
    assert page.count("data:image/png") == 3 and "&lt;7&gt;" in page and "<7>" not in page


BOLUS = js.Network({"A": 0}, [js.Reaction("A ->", rate="k")], {"k": 0.5, "lag": 1, "F": 0.5})
SAMPLED = np.array([0.5, 1, 1.5, 2, 4, 8])


def level(lag, fraction, k):
    """With a last axis of the sampling times."""
    since = SAMPLED - lag[..., None]
    return 10 * fraction[..., None] * np.exp(-k * since) * (since >= 0)


@pytest.fixture(scope="module")
def boluses():
    generator = np.random.default_rng(0)
    lags, odds = generator.normal([[0.1], [1]], [[0.5], [0.8]], (2, 30))
    values = generator.normal(level(np.exp(lags), special.expit(odds), 0.3), 0.5)
    rows = {"ID": np.repeat(range(30), 6), "TIME": np.tile(SAMPLED, 30), "DV": values.ravel()}
    table = pd.DataFrame(rows | {"CENS": 1 * (values.ravel() < 1)})
    table["DV"] = table["DV"].clip(1)
    return pd.concat([pd.DataFrame({"ID": range(30), "TIME": 0, "AMT": 10}), table])


def fit_boluses(table, lag, longest=10):
    return js.fit_population(
        BOLUS,
        table,
        free={"lag": (0, longest), "F": (0, 1), "k": (0.01, 10)},
        random={"lag": lag, "F": "logit"},
        dosed=js.Route("A", lag="lag", fraction="F"),
        outputs=["A"],
        key=KEY,
    )


def test_jumps_censoring_and_a_logit_against_quadrature(boluses):
    found, measured = fit_boluses(boluses, "lognormal"), boluses.dropna(subset="DV")
    values, censored = (measured[x].to_numpy().reshape(30, 6) for x in ("DV", "CENS"))
    # The likelihood jumps where a lag passes a sampling time, so each piece has its own nodes.
    nodes, weights = np.polynomial.legendre.leggauss(8)
    edges = np.r_[-3, np.log(SAMPLED)]
    logs = (edges[:-1, None] + np.outer(np.diff(edges), nodes + 1) / 2).ravel()
    widths, odds = np.outer(np.diff(edges), weights).ravel() / 2, np.linspace(-4, 6, 51)

    def loglik(lag, fraction, k, first, second, sd):
        levels = level(np.exp(logs)[:, None], special.expit(odds)[None], k).reshape(-1, 6)
        exact = 1 - censored
        squares = (exact * values**2).sum(1) - 2 * levels @ (exact * values).T + levels**2 @ exact.T
        given = -squares / (2 * sd**2) - exact.sum(1) * np.log(2 * np.pi * sd**2) / 2
        given += special.log_ndtr((1 - levels) / sd) @ censored.T
        lags = widths * stats.norm.pdf(logs, np.log(lag), first)
        prior = np.outer(lags, 0.2 * stats.norm.pdf(odds, special.logit(fraction), second))
        return np.log(prior.ravel() @ np.exp(given)).sum()

    estimates = [*found.params.values(), *found.omega.values(), found.error_sizes["sd.A"]]
    assert_is_the_maximum(found, np.array(estimates), loglik)
    table = found.residuals
    assert (table["imputed"][table["censored"] == 1] < 1).all()
    assert stats.kstest(table["npde"], "norm").pvalue > 0.01


def test_a_subject_that_cannot_be_solved_is_named(boluses):
    """A normal lag may be negative, and the more often the shorter the typical one is."""
    assert "cannot be solved, for subjects 0, 1" in str(fit_boluses(boluses, "normal"))
    with pytest.raises(js.SimulationError, match=r"subject \d+ cannot be solved.* lag = -"):
        fit_boluses(boluses, "normal", longest=0.3)
