"""Fits by iterated filtering, against likelihoods that have a closed form."""

import json

import jax
import numpy as np
import pandas
import pytest
from matplotlib import pyplot
from scipy import optimize, stats

import jaxsim as js
from jaxsim.inference import surface


@pytest.mark.slow
def test_a_rate_a_delay_and_an_initial_count_are_fitted(tmp_path):
    make = js.Reaction("-> X", rate="k", delay="tau", name="make")
    model = js.Network({"X": 0, "Y": 5}, [make], {"k": 2.0, "tau": 0.3})
    observe = {"made": "binomial(completions(make), 0.5)", "level": "normal(Y, 6)"}
    made = np.array([[4, 11, 9], [6, 8, 12], [5, 10, 10], [5, 9, 11]])
    rows = {"id": np.repeat(range(4), 3), "time": [2, 4, 6] * 4, "made": made.ravel()}
    table = pandas.DataFrame(rows).assign(level=[37, 45, 38] * 4)
    free = {"k": (1, 20), "tau": (0.1, 1.9), "Y": (0, 100)}
    fit = js.fit_stochastic(
        model, table, observe=observe, free=free, key=jax.random.key(0), starts=2, particles=200
    )

    def loglik(k, tau):
        """Half of a Poisson stream is Poisson."""
        counts = stats.poisson(k / 2 * np.array([[2 - tau, 2, 2]])).logpmf(made).sum()
        return counts + stats.norm(40, 6).logpdf(table["level"]).sum()

    exact = {"k": (10, 10 / np.sqrt(80)), "tau": (1, 0.25), "Y": (40, 6 / np.sqrt(12))}
    assert fit.converged and fit.params["Y"] % 1 == 0
    for name, (value, error) in exact.items():
        assert fit.params[name] == pytest.approx(value, abs=0.6 * error)
        assert fit.stderr[name] == pytest.approx(error, rel=0.3)
    assert fit.loglik == pytest.approx(loglik(10, 1), abs=0.3 + 4 * fit.loglik_stderr)

    def excess(tau):
        return 2 * (loglik(10, 1) - loglik(50 / (6 - tau), tau)) - stats.chi2.ppf(0.95, 1)

    ends = optimize.brentq(excess, 0.1, 1), optimize.brentq(excess, 1, 1.9)
    assert fit.interval("tau") == pytest.approx(ends, abs=0.1)
    fit.save(tmp_path / "fit.json")
    assert json.loads((tmp_path / "fit.json").read_text())["loglik_stderr"] == fit.loglik_stderr > 0
    figure = fit.plot(profiles="tau")
    assert len(figure.axes) == 4
    pyplot.close(figure)


def test_intervals_from_a_noisy_surface_cover():
    rng, covariance = np.random.default_rng(0), np.array([[4, 1.6], [1.6, 1]]) * 1e-4
    information, covered, trials = np.linalg.inv(covariance), 0, 120
    for best in rng.multivariate_normal([0.5, 0.5], covariance, trials):

        def exact(points, best=best):
            return -(((points - best) @ information) * (points - best)).sum(-1) / 2

        def estimate(points):
            return exact(points) + rng.normal(0, 0.7, len(points))

        def refitted(point):
            end = surface.refit(estimate, peak, point, 0, rng)  # noqa: B023
            return end, -2 * estimate(np.tile(end, (8, 1))).mean()

        peak = surface.climb(estimate, best + 0.05, np.eye(2) * 1e-3, rng)
        profile = surface.smooth_profile(peak, -2 * exact(peak.point), 0, 1, refitted)
        low, high = js.fitting.uncertainty.crossings(profile, 1)
        covered += low < 0.5 < high
    assert abs(covered / trials - 0.683) < 3 * np.sqrt(0.683 * 0.317 / trials)


def test_a_flat_direction_has_a_wide_error_and_a_surface_of_holes_does_not_converge():
    rng = np.random.default_rng(0)

    def ridge(points):
        return -(((points[:, 0] - 0.4) / 0.02) ** 2) / 2 + rng.normal(0, 0.3, len(points))

    start, shape = np.array([0.45, 0.5]), np.eye(2) * 1e-3
    errors = np.sqrt(np.diag(np.linalg.inv(surface.climb(ridge, start, shape, rng).information)))
    assert errors[0] == pytest.approx(0.02, rel=0.25) and errors[1] > 0.25
    assert not surface.climb(lambda x: np.full(len(x), -np.inf), start, shape, rng).converged
