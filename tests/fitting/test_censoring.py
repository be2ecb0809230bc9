"""Censored values, routes and formulas in a fit."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxsim as js

KEY = jax.random.key(0)


@pytest.mark.slow
def test_censoring_a_route_and_a_formula_against_scipy():
    model = js.Network({"A": 0}, [js.Reaction("A ->", rate="k")], {"k": 1, "F": 1, "V": 1})
    generator = np.random.default_rng(0)
    time, volume = np.sort(generator.uniform(0, 24, (2, 60))), np.array([[4], [8]])

    def level(k, fraction):
        return 100 * fraction * np.exp(-k * time) / -np.expm1(-24 * k) / volume

    value = generator.normal(level(0.2, 0.7), 0.2 + 0.1 * level(0.2, 0.7))
    low, bounded = value < 0.6, (value < 0.6) & (value > 0) & (time < 18)
    rows = {"id": volume + 0 * low, "time": time, "dv": np.maximum(value, 0.6), "cens": 1 * low}
    rows["limit"] = np.where(bounded, 0, np.nan)
    doses = pd.DataFrame({"id": [4, 8], "time": 0, "amt": 100, "ss": 1, "ii": 24, "V": [4, 8]})
    fit = js.fit(
        model,
        pd.concat([doses, pd.DataFrame({k: x.ravel() for k, x in rows.items()})]),
        free={"k": (0.02, 2), "F": (0.1, 1)},
        key=KEY,
        starts=2,
        dosed=js.Route("A", fraction="F"),
        covariates=["V"],
        outputs={"dv": "A / V"},
        error="combined1",
    )

    def deviance(point):
        mean = level(*point[:2])
        law = stats.norm(mean, point[2] + point[3] * mean)
        chance = law.cdf(0.6) - law.cdf(np.where(bounded, 0, -np.inf))
        return -2 * (np.log(chance[low]).sum() + law.logpdf(value)[~low].sum())

    best = optimize.minimize(deviance, [0.2, 0.7, 0.2, 0.1], method="Nelder-Mead", tol=1e-9).x
    found = [*fit.params.values(), fit.error_sizes["sd.dv"], fit.error_sizes["cv.dv"]]
    assert fit.converged and fit.residuals["censored"].sum() == low.sum()
    assert_allclose(found, best, rtol=3e-3)
    slope = lambda point: optimize.approx_fprime(point, deviance, 1e-6)  # noqa: E731
    errors = np.sqrt(np.diag(np.linalg.inv(optimize.approx_fprime(best, slope, 1e-5) / 2)))
    # The expected information, which the fit uses, differs from the observed by sampling error.
    assert_allclose(list(fit.stderr.values()), errors[:2], rtol=0.15)
