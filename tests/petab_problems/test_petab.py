"""PEtab problems: the manual's example against its closed form, and the public suites."""

import shutil
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import yaml
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxsim as js
from jaxsim.model.evaluation import evaluate
from jaxsim.petab.files import Row

EXAMPLE = Path(__file__).parents[2] / "docs" / "conversion"
TABLE = pd.read_csv(EXAMPLE / "measurements.tsv", sep="\t")
KEY = jax.random.key(0)


def closed_form(params):
    def settled(signal):
        rate = params["k_on"] * signal + params["k_off"]
        return params["k_on"] * signal / rate, rate

    (start, _), strong = settled(0.1), (TABLE["simulationConditionId"] == "strong").to_numpy()
    end, rate = settled(np.where(strong, 4, 1))
    active = end + (start - end) * jnp.exp(-rate * TABLE["time"].to_numpy())
    seen = TABLE["measurement"].to_numpy()
    logged = norm.logpdf(np.log(seen), jnp.log(params["gain"] * active), params["noise"])
    plain = norm.logpdf(seen, 1 - active, 0.03)
    return jnp.where(
        (TABLE["observableId"] == "active").to_numpy(), logged - np.log(seen), plain
    ).sum()


@pytest.fixture
def edited(tmp_path):
    def load(name, old, new):
        shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new, 1))
        return js.load_petab(tmp_path / "problem.yaml")

    return load


@pytest.mark.slow
def test_the_likelihood_and_its_gradients_are_the_closed_form_s():
    problem = js.load_petab(EXAMPLE / "problem.yaml")
    sets = {name: jnp.array([0.3, 2]) * value for name, value in problem.params.items()}
    found, right = (jax.vmap(jax.value_and_grad(f))(sets) for f in (problem.loglik, closed_form))
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-4), found, right)


@pytest.mark.slow
def test_a_fit_has_the_errors_of_the_hessian_and_writes_its_table(tmp_path):
    fit = js.load_petab(EXAMPLE / "problem.yaml").fit(key=KEY, starts=4)
    with jax.enable_x64(True):

        def loglik(values):
            return closed_form(dict(zip(fit.params, values, strict=True)))

        best = jnp.array(list(fit.params.values()))
        errors = np.sqrt(np.diag(np.linalg.inv(-jax.hessian(loglik)(best))))
        assert fit.converged and fit.loglik == pytest.approx(float(loglik(best)), abs=1e-4)
        assert (np.abs(jax.grad(loglik)(best) * errors) < 0.02).all()
    assert_allclose(list(fit.stderr.values()), errors, rtol=5e-3)
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    fit.save(tmp_path / "parameters.tsv")
    assert js.load_petab(tmp_path / "problem.yaml").params == fit.params


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("observables.tsv", "gain * B", "gian * B", "row 3, column 'observableFormula'.*'gain'"),
        ("observables.tsv", "gain * B", "gain^B^2", "row 3, .*needs brackets"),
        ("observables.tsv", "\tlog\t", "\tlogit\t", "row 3, column 'observableTransformation'"),
        ("measurements.tsv", "\tweak\t0.5", "\tweek\t0.5", "row 3, column 'simulationCond"),
        ("measurements.tsv", "\t0.5\t", "\t-1\t", "row 3, column 'time'.*before the experiment"),
        ("parameters.tsv", "0.001\t100", "0\t100", "row 2, column 'lowerBound'"),
        ("parameters.tsv", "k_off\t", "k_of\t", "not valid PEtab"),
        ("observables.tsv", "Transformation", "Transfromation", "did you mean 'observableTransf"),
        ("measurements.tsv", "\ttime", "\thours", "measurements.tsv has no column 'time'"),
        ("problem.yaml", "[model.xml]", "[model.xml, model.xml]", "2 models"),
        ("problem.yaml", "conditions.tsv", "absent.tsv", "absent.tsv, which is not a file"),
    ],
)
def test_a_fault_is_refused_by_its_place(edited, name, old, new, message):
    with pytest.raises(js.ModelError, match=message):
        edited(name, old, new)


def test_formulas_have_petab_s_meaning():
    row = Row(Path("a.tsv"), 2, {"x": "log(a, 2) + log2(a) + log(exp(1)) - sign(-a) + a**2"})
    assert evaluate(row.formula("x", ["a"]), {"a": 8}, None) == pytest.approx(72)


def test_a_prior_on_the_parameter_s_scale_is_a_density_of_the_scaled_value(edited):
    titles = "estimate\tobjectivePriorType\tobjectivePriorParameters\n"
    first = "k_on\tlog10\t0.001\t100\t1\t1"
    problem = edited(
        "parameters.tsv", f"estimate\n{first}", f"{titles}{first}\tparameterScaleNormal\t-1;0.5"
    )
    rise = problem.logprior({"k_on": 0.01}) - problem.logprior()
    assert rise == pytest.approx(np.diff(stats.norm.logpdf([0, -2], -1, 0.5)).item(), abs=1e-5)
    assert problem.logprior({"k_on": 101}) == -np.inf


def test_a_prior_is_normalised_far_in_its_tail(edited):
    titles = "estimate\tObjective Prior Type\tobjective_prior_parameters\n"
    first = "k_on\tlog10\t0.001\t100\t1\t1"
    near, far = (
        edited("parameters.tsv", f"estimate\n{first}", f"{titles}{first}\tnormal\t{mean};1")
        for mean in (1, -10)
    )
    right = [stats.truncnorm.logpdf(1, 0.001 - mean, 100 - mean, mean) for mean in (1, -10)]
    assert far.logprior() - near.logprior() == pytest.approx(right[1] - right[0], abs=1e-4)


@pytest.fixture(scope="module")
def public(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("petab")
    with tarfile.open(shared_data / "petab.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "petab"


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1.0.0", "v2.0.0"])
def test_every_case_of_the_suite(public, version):
    cases = sorted((public / "suite" / version).iterdir())
    assert cases
    for case in cases:
        problem = js.load_petab(case / f"_{case.name}.yaml")
        right = yaml.safe_load((case / f"_{case.name}_solution.yaml").read_text())
        simulated = pd.read_csv(case / "_simulations.tsv", sep="\t")["simulation"]
        assert_allclose(problem.predict()["simulation"], simulated, atol=1e-6, err_msg=case.name)
        assert problem.loglik() == pytest.approx(right["llh"], abs=right["tol_llh"]), case.name
        if "log_prior" in right:
            assert problem.logprior() == pytest.approx(sum(right["log_prior"].values()), abs=1e-4)


@pytest.mark.slow
def test_boehm_s_errors_and_plateaus(public):
    problem = js.load_petab(next(public.glob("problems/Boehm*/Boehm*.yaml")))
    fit = problem.fit(key=KEY, starts=8)
    assert fit.converged and fit.loglik == pytest.approx(-138.222, abs=1e-3)
    # Fisher's information gives 0.0465.
    assert fit.stderr["Epo_degradation_BaF3"] == pytest.approx(0.0052, rel=0.03)
    flat = fit.starts[fit.starts["fit.loss"] > fit.deviance + 100]
    assert not (flat["fit.outcome"] == "converged").any()


def test_tables_as_a_spreadsheet_saves_them_are_the_same_problem(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*.tsv"):
        lines = [*(line + "\t" for line in path.read_text().splitlines()), "\t\t", ""]
        path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    clean, saved = (js.load_petab(each / "problem.yaml") for each in (EXAMPLE, tmp_path))
    assert saved.bounds == clean.bounds
    pd.testing.assert_frame_equal(saved._measurements(), clean._measurements())


def test_two_conditions_may_not_set_one_target_at_once(public, tmp_path):
    shutil.copytree(public / "suite" / "v2.0.0" / "0031", tmp_path, dirs_exist_ok=True)
    table = tmp_path / "_conditions.tsv"
    table.write_text(table.read_text().replace("condition2\tB", "condition2\tA"))
    with pytest.raises(js.ModelError, match="_experiments.tsv, row 4.*sets 'A' at the same time"):
        js.load_petab(tmp_path / "_0031.yaml")


@pytest.mark.slow
def test_laplace_noise_is_fitted_to_a_minimum_that_lies_on_its_kinks(edited):
    old = (EXAMPLE / "observables.tsv").read_text()
    new = old.replace("\n", "\tlaplace\n").replace("laplace", "noiseDistribution", 1)
    fit = edited("observables.tsv", old, new).fit(key=KEY, starts=4)
    assert fit.converged and fit.minima["fit.starts"][0] > 1
    low, high = fit.interval("gain")
    assert (high - low) / 3.92 == pytest.approx(fit.stderr["gain"], rel=0.5)
