"""Runs that go on from a saved state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from statistical import assert_poisson

import jaxsim as js

KEY, OTHER = jax.random.key(1), jax.random.key(2)
HES1 = js.load("hes1")
BIRTHS = js.Network({"X": 0}, [js.Reaction("-> X", rate="k")], {"k": 0.3})
LATE = js.Network({"X": 0}, [js.Reaction("-> X", rate=4, delay="tau", name="late")], {"tau": 5})


def first(model, time, replicates=20_000, **options):
    return js.simulate(model, [time], key=KEY, replicates=replicates, save_state=True, **options)


def every_feature():
    reactions = [
        js.Reaction("-> A", rate="k * (1 + sin(time))", delay=2, then="A ->", name="visit"),
        js.Reaction("A ->", rate=0.2, cancels="visit"),
        js.Reaction("-> B", rate=1, delay=0.5, burst="poisson(2)"),
    ]
    events = [js.Event("B > 8", {"k": "k + 1"}, delay=1), js.Event("B > 90", {}, stop=True)]
    params = {"k": "uniform(2, 3)", "total": "B + 1"}
    idle = {f"idle{index}": index for index in range(9)}
    return js.Network({"A": 0, "B": "poisson(3)", **idle}, reactions, params, events=events)


DOSES = [js.Dose(1, "B", 2, every=2), *(js.Dose(time, "B", 3) for time in (0.5, 5, 6, 9))]
CASES = {
    "hes1": lambda: (HES1, [500, 520, 600], {}),
    "everything": lambda: (every_feature(), [5, 7, 20], {"doses": DOSES, "t0": 0.1}),
    "table": lambda: (js.load("vilar"), [1, 2, 3], {"algorithm": "table"}),
}


@pytest.mark.parametrize(
    "name",
    ["hes1", *(pytest.param(each, marks=pytest.mark.slow) for each in ("everything", "table"))],
)
def test_the_paths_are_those_of_an_unbroken_run(name, tmp_path, allow_traces):
    model, times, options = CASES[name]()
    options |= {"key": KEY, "save_state": True}
    whole = js.simulate(model, times, replicates=32, **options)
    halves = [
        js.simulate(model, times[:1], replicates=range(i, i + 16), **options) for i in (0, 16)
    ]
    js.merge(halves).save(tmp_path / "first.nc")
    part, events = js.load_result(tmp_path / "first.nc"), 0
    if name != "table":  # A run that continues has the first run's compiled loop.
        allow_traces(0)
    for column in (1, 2):
        events += part.events
        part = js.simulate(model, times[column - 1 : column + 1], state=part.state, **options)
        assert part.t0 == times[column - 1]
        for quantity in whole.names:
            assert np.array_equal(part[quantity], whole[quantity][:, column - 1 : column + 1])
    assert np.array_equal(events + part.events, whole.events)
    assert np.array_equal(part.stopped_at, whole.stopped_at)


def test_the_unspent_proposal_biases_no_other_key_or_rate():
    state = (before := first(BIRTHS, 2)).state
    for options in {}, {"params": {"k": 2}}, {"params": {"k": 0.05}}, {"key": OTHER}:
        later = js.simulate(BIRTHS, [5], state=state, **{"key": KEY} | options)
        assert_poisson((later["X"] - before["X"])[:, 0], 3 * later.params["k"])
    faster = js.Network({"X": 0}, [js.Reaction("-> X", rate="4 * k")], {"k": 0.3})
    assert_poisson((js.simulate(faster, [5], key=KEY, state=state)["X"] - before["X"])[:, 0], 3.6)


def test_copies_of_a_replicate_go_their_own_ways():
    before = first(BIRTHS, 2)
    for state in before.state[np.full(20_000, 7)], before.state[7]:
        later = js.simulate(BIRTHS, [5], key=KEY, state=state, replicates=20_000)
        assert_poisson(later["X"][:, 0] - before["X"][7, 0], 0.9)


@pytest.mark.slow
def test_a_shorter_delay_overtakes_what_is_pending():
    later = js.simulate(LATE, [4.5, 6], key=KEY, state=first(LATE, 3).state, params={"tau": 1})
    assert_poisson(later["X"][:, 0], 4 * 0.5)
    assert_poisson(later["X"][:, 1], 4 * 2 + 4 * 1)


@pytest.mark.slow
def test_a_state_is_carried_and_resampled_under_jit():
    whole = js.simulate(HES1, [30.1, 60, 90], key=KEY, replicates=16)

    def advance(state, time):
        run = js.simulate(HES1, time[None], key=KEY, state=state, save_state=True)
        return run.state[jnp.arange(16)], run["M"][:, 0]

    scan = jax.jit(lambda state: jax.lax.scan(advance, state, jnp.array([30.1, 60, 90]))[1])
    assert np.array_equal(scan(first(HES1, 30.1, 16).state).T, whole["M"])


@pytest.mark.slow
def test_a_new_dose_at_the_break_is_given_and_an_old_one_is_not():
    model, dose = js.Network({"X": 0}), js.Dose(2, "X", 5)
    for earlier in [], [dose]:
        state = first(model, 2, 1, doses=earlier).state
        assert js.simulate(model, [2], key=KEY, state=state, doses=[dose])["X"].item() == 5


def test_parameters_are_kept_until_they_are_given_anew(tmp_path):
    params = {"a": 1, "b": 1, "k": "a * b"}
    model = js.Network({"X": 0}, [js.Reaction("-> X", rate="k")], params)
    given = {"a": np.linspace(0.1, 9, 8), "b": 0.7}
    whole = js.simulate(model, [1, 2, 3], key=KEY, params=given)
    first(model, 1, 8, params=given).save(tmp_path / "first.nc")
    state = js.load_result(tmp_path / "first.nc").state
    state = js.simulate(model, [2], key=KEY, state=state, save_state=True).state
    assert np.array_equal(js.simulate(model, [3], key=KEY, state=state)["X"], whole["X"][:, 2:])
    changed = js.simulate(model, [3], key=KEY, state=state[::-1], params={"b": 2})
    assert np.array_equal(changed.params["k"], 2 * given["a"][::-1])


@pytest.mark.slow
def test_a_traced_state_keeps_its_parameters_or_asks_for_them():
    model = js.Network({"X": 0}, [js.Reaction("-> X", rate="a * b")], {"a": 1, "b": 1})

    def advance(state, time):
        options = {"state": state, "params": {"b": time}, "save_state": True}
        return js.simulate(model, time[None], key=KEY, **options).state, None

    start = first(model, 1, 2000, params={"a": 5}).state
    state = jax.lax.scan(advance, start, jnp.array([2.0, 3.0]))[0]
    assert_poisson(state["X"], 5 * (1 + 2 + 3))
    for params in None, {"a": 2}:
        with pytest.raises(js.ModelError, match="does not hold; give them again"):
            js.simulate(model, [4], key=KEY, state=state, params=params)
    assert js.simulate(model, [4], key=KEY, state=state, params={"b": 3}).params["a"] == 5
    status = jax.jit(lambda state: js.simulate(model, [4], key=KEY, state=state).status)
    assert (status(state) == js.Status.BAD_ARGUMENT).all() and not status(start).any()


def test_a_regimen_stops_only_if_that_is_asked():
    model, doses = js.Network({"X": 0}), [js.Dose(0, "X", 5, every=1, count=4)]
    midway, ended = (first(model, time, 1, doses=doses).state for time in (2, 3))
    with pytest.raises(js.ModelError, match=r"give doses= again .* doses=\[\] to stop"):
        js.simulate(model, [9], key=KEY, state=midway)
    for state, given, total in (midway, doses, 20), (midway, [], 15), (ended, None, 20):
        assert js.simulate(model, [9], key=KEY, state=state, doses=given)["X"].item() == total


def test_what_cannot_go_on_is_refused():
    state = first(BIRTHS, 2, params={"k": 1}).state
    refused = {
        "times start at 1": {"times": [1]},
        "leave out initial": {"initial": {"X": 1}},
        "leave out t0": {"t0": 1},
        "has 20000 replicates, and the run has 3": {"replicates": 3},
        "from another model": {"model": HES1},
        "must be the `state`": {"state": {}},
    }
    for message, options in refused.items():
        with pytest.raises(js.ModelError, match=message):
            given = {"model": BIRTHS, "times": [3], "state": state} | options
            js.simulate(**given, key=KEY)
    later = js.simulate(BIRTHS, [3], key=KEY, state=state)
    with pytest.raises(js.ModelError, match="save_state=True"):
        later.state  # noqa: B018
    failed = first(BIRTHS, 99, max_events=5, throw=False).state
    with pytest.raises(js.SimulationError, match="had failed in the run that it continues"):
        js.simulate(BIRTHS, [100], key=KEY, state=failed)


def test_a_state_is_read_by_name_or_by_rows():
    events = [js.Event("X >= 2", {"seen": "X / 4"})]
    params = {"k": "uniform(1, 2)", "seen": 0, "sign": 1}
    model = js.Network({"X": 0}, [js.Reaction("-> X", rate="sign * k")], params, events=events)
    run = first(model, 2, 8, params={"sign": np.array([1] * 7 + [-1])}, throw=False)
    for name in ("X", "k", "seen"):
        np.testing.assert_array_equal(run.state[name], run[name][:, -1])
    assert "X" in run.state and [each["X"][0] for each in run.state][-1] == -1
    for rows in (["X", "k"], 0.5, 8, "x"):
        with pytest.raises(js.ModelError, match="takes one name, or rows|did you mean 'X'"):
            run.state[rows]
    for read in (run.__getitem__, run.mean, run.histogram, run.concentration):
        with pytest.raises(js.ModelError, match="give one name"):
            read(["X", "k"])


def test_a_range_goes_on_under_its_own_numbers(tmp_path):
    whole = js.simulate(BIRTHS, [10, 90], key=KEY, replicates=60)
    first(BIRTHS, 10, range(30, 60)).save(tmp_path / "part.nc")
    later = js.simulate(BIRTHS, [90], key=KEY, state=js.load_result(tmp_path / "part.nc").state)
    assert later.replicates == range(30, 60)
    np.testing.assert_array_equal(later["X"][:, 0], whole["X"][30:, 1])
