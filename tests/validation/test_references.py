import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsim as js
from jaxsim.validation import exact
from jaxsim.validation.folders import folder_cases
from jaxsim.validation.references import exact as entry

TIMES = np.array([0, 0.5, 0.5, 2, 9])
R = js.Reaction


def arrivals(law=None, **more):
    first = R("-> X", rate="k") if law is None else R("-> X", propensity=law)
    return js.Network({"X": 0}, [first, R("X ->", rate=0.5)], {"k": 30.0}, **more)


@pytest.mark.parametrize("tolerance", [1e-10, 1e-2])
@pytest.mark.parametrize("law", [None, lambda t, x, p: jnp.abs(p["k"])], ids=["rate", "function"])
def test_the_error_bound_holds(monkeypatch, tolerance, law):
    monkeypatch.setattr(entry, "_TOLERANCE", tolerance)
    found = exact(arrivals(law), TIMES + 3, t0=3, params={"k": 50}, method="master")
    counts, chances = found.distribution("X")
    true = stats.poisson.pmf(counts, 100 * (1 - np.exp(-0.5 * TIMES))[:, None])
    distance = np.maximum(true - chances, 0).sum(1) + (1 - true.sum(1))
    assert (distance <= found.error_bound + 2e-12).all() and found.error_bound.max() < tolerance


def test_a_stiff_network_is_solved_by_squaring():
    reactions = [R("A -> B", rate=1e5), R("B -> A", rate=3e5), R("B ->", rate=1)]
    model = js.Network({"A": 12, "B": 0}, reactions)
    master, moments = (exact(model, TIMES, method=each) for each in ("master", "moments"))
    assert master.mean("A")[-1] == pytest.approx(9 * np.exp(-9 / 4), rel=1e-4)
    np.testing.assert_allclose(master.std("B"), moments.std("B"), rtol=1e-6)
    assert 1e-9 < master.error_bound[-1] < 2e-7 and moments.error_bound is None


def test_the_moments_of_a_very_stiff_network():
    reactions = [R("A -> B", rate=1e7), R("B -> A", rate=1e7), R("B ->", rate=0.01)]
    found = exact(js.Network({"A": 10, "B": 0}, reactions), [100], method="moments")
    chance = np.exp(-0.5) / 2
    assert found.std("A") == pytest.approx(np.sqrt(10 * chance * (1 - chance)), rel=1e-5)


def test_laws_mean_what_they_do_in_a_run():
    by_rate = js.Network({"A": 2}, [R("2 A ->", rate=1)])
    imported = js.Network({"A": 2}, [R("2 A ->", propensity="A*A/2")], discrete_mass_action=True)
    for model in (by_rate, imported):
        counts, chances = exact(model, [1]).distribution("A")
        assert counts.tolist() == [0, 1, 2]
        np.testing.assert_allclose(chances[0], [1 - np.exp(-1), 0, np.exp(-1)])


def test_rules_and_species_that_never_change():
    rules = {"twice": "2 * X + time", "square": "X^2"}
    model = js.Network({"X": 0, "E": 10**9}, [R("E -> E + X", rate=2e-9)], rules=rules)
    found = exact(model, TIMES)
    np.testing.assert_allclose(found.mean("twice"), 5 * TIMES)
    np.testing.assert_allclose(found.mean("square"), 2 * TIMES + 4 * TIMES**2, rtol=1e-8)
    assert not found.std("E").any() and found.distribution("E")[0].tolist() == [10**9]
    assert exact(model, TIMES, method="moments").names == ("X", "E", "twice")
    assert exact(js.Network({"X": 3}), [0, 1]).mean("X").tolist() == [3, 3]


def test_a_large_linear_network_still_has_its_moments():
    found = exact(arrivals(), TIMES, params={"k": 1e8}, max_states=100)
    np.testing.assert_allclose(found.std("X") ** 2, 2e8 * (1 - np.exp(-0.5 * TIMES)), rtol=1e-7)
    with pytest.raises(js.ModelError, match="state space is too large"):
        found.distribution("X")


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (js.load("vilar"), {"max_states": 1000}, "state space is too large"),
        (js.load("hes1"), {}, "'transcribe' is delayed"),
        (js.load("mackey_glass"), {}, "is a DDE"),
        (js.load("sir"), {"method": "moments"}, "do not close"),
        (arrivals("1 + time"), {}, "reads the time"),
        (arrivals(lambda t, x, p: 1 + t), {}, "reads the time"),
        (arrivals(events=[js.Event("X > 3", {"k": 0})]), {}, "with events"),
        (arrivals("2.5 - X"), {}, "'-> X' is -0.5 in a state .* X = 3"),
        (js.Network({"X": 3}, [R("X ->", propensity=5)]), {}, "makes 'X' negative"),
    ],
)
def test_what_has_no_reference_is_refused_by_name(model, options, cause):
    with pytest.raises(js.ModelError, match=cause):
        exact(model, TIMES, **options)


@pytest.mark.parametrize("method", ["moments", pytest.param("master", marks=pytest.mark.slow)])
def test_the_published_tables_are_reproduced(shared_data, method):
    solved = 0
    for case in folder_cases(shared_data / "dsmts", "l3v1"):
        model = js.load(case.model)
        # Its master equation has 300,000 states, and takes minutes.
        if method == "master" and case.name.startswith("00007"):
            continue
        if model.events or method == "moments" and {"P", "P2"} & set(model.species):
            continue
        found, solved = (
            exact(model, case.references[0].times, method=method),
            solved + 1,
        )
        for table in case.references:
            # One unit of the last digit, since 00019 doubles a rounded SD.
            assert (abs(found.mean(table.quantity) - table.mean) <= 2 * table.mean_error).all()
            assert (abs(found.std(table.quantity) - table.sd) <= 2 * table.sd_error).all()
    assert solved == {"moments": 30, "master": 34}[method]


def test_the_joint_distribution_of_a_chain_is_multinomial():
    model = js.Network({"A": 4, "B": 0, "C": 0}, [R("A -> B", rate=1), R("B -> C", rate=1)])
    truth = exact(model, [0, 1])
    (b, a), chances = truth.distribution(["B", "A"])
    b, a = np.meshgrid(b, a, indexing="ij")
    shares = [np.exp(-1), np.exp(-1), 1 - 2 * np.exp(-1)]
    expected = stats.multinomial.pmf(np.stack([a, b, 4 - a - b], -1), 4, shares)
    np.testing.assert_allclose(chances, [(a == 4) & (b == 0), expected], atol=1e-9)
    for read in (truth.distribution, truth.mean, truth.std):
        with pytest.raises(js.ModelError, match="give one name"):
            read([0, 1])
