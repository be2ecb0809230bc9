"""The production step, with injected uniforms."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsim as js

R = js.Reaction
CHAIN = js.Network({"A": 4, "B": 2, "C": 0}, [R("A -> B", rate=0.5), R("B -> C", rate=1.5)])
CONVERT = js.Network({"A": 5, "B": 0}, [R("A -> B", rate=1, delay="tau", name="go")], {"tau": 2})
precisions = pytest.mark.parametrize("precision", ["single", "double"])


def counts(stepper):
    return tuple(stepper.counts.values())


@precisions
@pytest.mark.parametrize(("u_select", "after"), [(0.7, (4, 1, 1)), (0.3, (3, 3, 0))])
def test_uniforms_give_the_wait_and_the_channel(u_select, after, precision):
    stepper = js.Stepper(CHAIN, precision=precision)
    assert stepper.propensities == {"A -> B": 2, "B -> C": 3}
    assert stepper.step(math.exp(-0.5), u_select) == "reaction"
    assert (stepper.time, counts(stepper)) == (pytest.approx(0.1), after)


@pytest.mark.parametrize("bad", [0, 1, math.nan, -0.1, 1.5, "half", [0.5]])
def test_a_uniform_outside_the_open_interval_is_refused(bad):
    stepper = js.Stepper(CHAIN)
    with pytest.raises(js.ModelError, match="u_time"):
        stepper.step(bad, 0.5)
    with pytest.raises(js.ModelError, match="u_select"):
        stepper.step(0.5, bad)


@precisions
@pytest.mark.parametrize("u_select", [5e-324, 1e-30, 0.25, 0.5, 1 - 1e-9, 1 - 2**-53])
def test_a_channel_of_zero_propensity_never_fires(u_select, precision):
    rates = [0, 0.1, 0, 0.2, 0.1, 0]
    model = js.Network(
        {"X": 0, "Y": 0}, [R("-> X" if rate else "-> Y", rate=rate) for rate in rates]
    )
    stepper = js.Stepper(model, precision=precision)
    stepper.step(0.5, u_select)
    assert counts(stepper) == (1, 0)


@pytest.mark.slow
@precisions
def test_a_completion_happens_once_at_its_time(precision):
    stepper = js.Stepper(CONVERT, precision=precision)
    stepper.initiate("go", at=1.2)
    for time in (1.2, 3.199):
        stepper.advance(time)
        assert (counts(stepper), stepper.queue("go")) == ((4, 0), [pytest.approx(3.2, abs=1e-12)])
    for time in (3.2, 3.2, 50):
        stepper.advance(time)
        assert (counts(stepper), stepper.queue("go")) == ((4, 1), [])
    with pytest.raises(js.ModelError, match="cannot advance from t = 50 to 3"):
        stepper.advance(3)


def test_a_completion_voids_a_later_proposal():
    stepper = js.Stepper(CONVERT, pending={"go": [0.5]})
    assert stepper.step(math.exp(-5), 0.5) == "completion"
    assert (stepper.time, counts(stepper)) == (0.5, (5, 1))


def test_tied_completions_are_one_batch_that_events_cannot_split():
    model = js.Network(
        {"Y": 0, "seen": 0},
        [R("-> Y", rate=0, delay=2, name="slow"), R("-> Y", rate=0, delay=1, name="quick")],
        events=[js.Event("Y == 1", {"seen": 1}), js.Event("Y == 2", {"seen": "seen + 10"})],
    )
    stepper = js.Stepper(model)
    stepper.initiate("slow")
    stepper.initiate("quick", at=1)
    assert stepper.step(0.5, 0.5) == "completion"
    assert (stepper.time, counts(stepper)) == (2, (2, 10))
    assert stepper.step(0.5, 0.5) == "none"


def test_a_completion_tied_with_an_initiation_loses_and_doubles_neither():
    stepper = js.Stepper(CONVERT)
    stepper.initiate("go", at=1)
    stepper.initiate("go", at=3)
    assert (counts(stepper), stepper.queue("go")) == ((3, 1), [5])


def test_zero_delay_completes_at_once():
    stepper = js.Stepper(CONVERT, params={"tau": 0})
    stepper.step(0.5, 0.5)
    assert (counts(stepper), stepper.queue("go")) == ((4, 1), [])


def test_a_buffer_takes_exactly_its_capacity_and_a_failed_call_changes_nothing():
    stepper = js.Stepper(CONVERT, capacity=3)
    for time in (0, 0.25, 0.5):
        stepper.initiate("go", at=time)
    with pytest.raises(js.SimulationError, match="capacity=3"):
        stepper.initiate("go", at=1)
    assert (stepper.time, counts(stepper), stepper.queue("go")) == (0.5, (2, 0), [2, 2.25, 2.5])


def test_the_queue_grows_by_default():
    times = [index / 1024 for index in range(1, 1025)]
    stepper = js.Stepper(CONVERT, pending={"go": times})
    stepper.initiate("go")
    assert stepper.queue("go") == [*times, 2]


def test_a_cancellation_removes_the_chosen_completion():
    model = js.Network(
        {"I": 0},
        [R("-> I", rate=0, delay=9, then="I ->", name="stay"), R("I ->", rate=1, cancels="stay")],
    )
    stepper = js.Stepper(model, initial={"I": 4}, pending={"stay": [5, 6, 7, 8]})
    with pytest.raises(js.ModelError, match="u_cancel"):
        stepper.step(0.9, 0.5)
    stepper.step(0.9, 0.5, 0.6)
    assert (counts(stepper), stepper.queue("stay")) == ((3,), [5, 6, 8])


MOVES = st.one_of(
    st.tuples(st.just("step"), st.floats(1e-6, 0.999), st.floats(1e-6, 0.999)),
    st.tuples(st.just("wait"), st.sampled_from([0, 0.5, 1, 2])),
    st.tuples(st.just("initiate")),
)
CYCLE = js.Network(
    {"A": 5, "B": 0}, [R("A -> B", rate=1, delay="tau", name="go"), R("B -> A", rate=2)], {"tau": 2}
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(MOVES, max_size=25), st.sampled_from([0, 0.5, 2]), st.integers(0, 6))
def test_molecules_are_conserved(moves, delay, total):
    stepper = js.Stepper(CYCLE, params={"tau": delay}, initial={"A": total})
    for move, *numbers in moves:
        if move == "step":
            stepper.step(*numbers)
        elif move == "wait":
            stepper.advance(stepper.time + numbers[0])
        elif stepper.counts["A"]:
            stepper.initiate("go")
        assert min(counts(stepper)) >= 0
        assert sum(counts(stepper)) + len(stepper.queue("go")) == total
        assert all(due > stepper.time for due in stepper.queue("go"))
