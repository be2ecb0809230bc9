"""Random delays, bursts, draws in events, and stops."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats
from statistical import assert_distribution, assert_mean, assert_moments, assert_poisson

import jaxsim as js
from jaxsim.ssa import loop, simulation

KEY = jax.random.key(3)
BIRTHS = js.Network(
    {"X": 0},
    [js.Reaction("-> X", rate="k", delay="gamma(a, b)", name="birth")],
    {"k": 5, "a": 3, "b": 2},
)
# Several heaps, one of them shared, with a cancellation, a burst and a fixed delay.
MIXED = js.Network(
    {"A": 0, "B": 0, "C": 0, "D": 0},
    [
        js.Reaction("-> A", rate=8, delay="exponential(0.5)", then="A ->", name="visit"),
        js.Reaction("A ->", rate=0.3, cancels="visit"),
        js.Reaction("-> B", rate=2, delay="uniform(1, 3)", burst="geometric(2)", name="burst"),
        js.Reaction("-> C", rate=3, delay="uniform(1, 3)"),
        js.Reaction("-> D", rate=1, delay=1.5),
    ],
)


def run(model, times, replicates=20_000, **options):
    return js.simulate(model, times, key=KEY, replicates=replicates, **options)


@pytest.mark.parametrize(("shape", "scale"), [(3, 2), (0.4, 10), (1e6, 4e-6)])
def test_completed_and_pending_births_are_independent_poissons(shape, scale):
    found = run(BIRTHS, [8], params={"a": shape, "b": scale})
    done = 5 * integrate.quad(stats.gamma(shape, scale=scale).cdf, 0, 8, points=[3.9, 4.1])[0]
    made, pending = found["X"][:, 0], found.pending("birth")[:, 0]
    assert_poisson(made, done)
    assert_poisson(pending, 40 - done)
    assert_mean((made - done) * (pending - 40 + done), 0)


def test_queues_of_every_kind_in_one_model():
    found = run(MIXED, [2, 6])
    assert np.array_equal(found["A"], found.pending("visit"))
    for column, time in enumerate([2, 6]):
        window = (time - 1) ** 2 / 4 if time < 3 else time - 2
        assert_poisson(found["A"][:, column], 10 * (1 - np.exp(-0.8 * time)))
        assert_moments(found["B"][:, column], 4 * window, 20 * window)
        assert_poisson(found["C"][:, column], 3 * window)
        assert_poisson(found["D"][:, column], time - 1.5)


def test_the_paths_depend_on_neither_the_outputs_nor_the_room():
    whole = run(BIRTHS, np.arange(1, 9), 4, params={"k": 400})["X"][:3, -1]
    few = run(BIRTHS, [8], 3, params={"k": 400}, capacity=50_000)["X"][:, 0]
    assert np.array_equal(few, whole)
    with pytest.raises(js.SimulationError, match="'birth' has more pending .* capacity=64"):
        run(BIRTHS, [8], 3, params={"k": 400}, capacity=64)


@pytest.mark.slow
@pytest.mark.xla
def test_an_accelerator_s_heaps_give_the_same_paths(monkeypatch):
    expected = run(MIXED, [2, 6])
    monkeypatch.setenv("JAXSIM_KERNELS", "off")
    monkeypatch.setattr(simulation, "make_tile", lambda *x: loop.make_tile(*x[:-2], False, x[-1]))
    found = run(MIXED, [2, 6], 50)
    assert all(np.array_equal(found[name], expected[name][:50]) for name in "ABCD")


@pytest.mark.slow
def test_a_delay_reads_the_state_and_the_time_of_its_initiation():
    reactions = [
        js.Reaction("-> X", rate=3, delay="10 - time"),
        js.Reaction("A -> B", rate=1e9, delay="A"),
    ]
    found = run(js.Network({"X": 0, "A": 3, "B": 0}, reactions), [1.5, 2.5, 9.999999, 10], 2000)
    assert not found["X"][:, 2].any() and (found["B"] == np.array([[1, 2, 3, 3]])).all()
    assert_poisson(found["X"][:, 3], 30)


@pytest.mark.slow
def test_a_negative_delay_and_a_fractional_burst_name_the_reaction():
    late = js.Reaction("-> X", rate="k", delay="normal(1, 1)", name="late")
    half = js.Reaction("-> X", rate="1 - k", burst="uniform(1, 2)", name="half")
    model = js.Network({"X": 0}, [late, half], {"k": 1})
    with pytest.raises(js.SimulationError, match=r"delay of reaction 'late', normal.* negative"):
        run(model, [50], 4)
    with pytest.raises(js.SimulationError, match="burst of reaction 'half'.* not a whole number"):
        run(model, [50], 4, params={"k": 0})


def test_a_stepper_takes_the_quantile_of_an_injected_uniform():
    stepper, law = js.Stepper(BIRTHS, pending={"birth": [40, 2.5]}), stats.gamma(3, scale=2)
    stepper.initiate("birth", at=1, u_draw=0.9)
    assert stepper.step(np.exp(-1), 0.5, u_draw=0.01) == "initiation"
    expected = [1.2 + law.ppf(0.01), 2.5, 1 + law.ppf(0.9), 40]
    assert stepper.queue("birth") == pytest.approx(expected)
    stepper.advance(2.5)
    assert stepper.counts == {"X": 2} and stepper.queue("birth") == pytest.approx(expected[2:])
    with pytest.raises(js.SimulationError, match="u_draw"):
        stepper.initiate("birth")


@pytest.mark.slow
def test_a_stepper_cancels_by_the_order_in_time_and_replays_a_trace():
    table, stepper = js.trace(MIXED, [4], key=KEY, precision="double"), js.Stepper(MIXED)
    assert table["u_cancel"].notna().sum() > 2
    for row in table.iloc[1:].itertuples():
        delay, u_draw = row.due - row.time, None
        if row.kind == "initiation" and row.reaction != "-> D":
            u_draw = [1 - np.exp(-delay / 2) if row.reaction == "visit" else (delay - 1) / 2, 0.5]
        u_cancel = None if np.isnan(row.u_cancel) else row.u_cancel
        assert stepper.step(row.u_time, row.u_select, u_cancel, u_draw) == row.kind
        assert stepper.time == pytest.approx(row.time)
        assert [stepper.counts[name] for name in "ACD"] == [row.A, row.C, row.D]


def test_bursts_give_a_negative_binomial():
    found = run(js.load("bursting_gene"), [150], 4000, params={"size": 50})["P"][:, 0]
    assert_moments(found, 200, 200 * 51)
    assert_distribution(found, stats.nbinom(4, 1 / 51).cdf)


@pytest.mark.parametrize(
    ("equation", "options", "first", "last"),
    [
        ("G -> G + 2 M", {}, (1, 6), (1, 6)),
        ("G -> M", {"delay": 1}, (0, 0), (0, 3)),
        ("G -> G + M", {"delay": 1, "hold": True}, (0, 0), (1, 3)),
        ("G -> G + M", {"delay": 1, "then": "M ->"}, (1, 3), (1, 0)),
        ("G ->", {"delay": 1, "then": "-> G + M"}, (0, 0), (1, 3)),
        ("G -> G + M", {"delay": 0, "hold": True}, (1, 3), (1, 3)),
    ],
)
def test_a_burst_repeats_the_products_and_not_the_gene(equation, options, first, last):
    reaction = js.Reaction(equation, rate=1, burst=3, name="R", **options)
    stepper = js.Stepper(js.Network({"G": 1, "M": 0}, [reaction]))
    stepper.initiate("R")
    assert tuple(stepper.counts.values()) == first
    stepper.advance(1)
    assert tuple(stepper.counts.values()) == last


def test_the_bursty_gene_has_bursts_of_any_size():
    mean = 0.0282 * 50 * 130
    found = run(js.load("bursty"), [300], params={"size": 50})["N"][:, 0]
    assert_moments(found, mean, mean * (1 + 2 * 50))


@pytest.mark.slow
def test_draws_in_events_are_independent_of_each_other():
    events = [
        js.Event("time >= next", {"M": "binomial(M, p)", "next": "next + 1"}),
        js.Event("time >= 1", {"a": "normal(0, 1)", "b": "normal(0, 1)"}),
        js.Event("time >= 1", {"c": "normal(0, 1)"}),
    ]
    params = {"next": 1, "p": 0.5, "a": 0, "b": 0, "c": 0}
    model = js.Network({"M": 0}, [js.Reaction("-> M", rate=10)], params, events=events)
    found = run(model, [20])
    assert_poisson(found["M"][:, 0], 10)
    assert_moments(found["a"] + found["b"] + found["c"], 0, 3)
    with pytest.raises(js.SimulationError, match=r"'time >= next' assigns NaN.*0 <= p <= 1"):
        run(model, [20], params={"p": 1.5})


def test_a_stop_gives_the_first_passage_time_and_holds_the_state(tmp_path):
    reactions = [js.Reaction("-> X", rate=2), js.Reaction("-> Y", rate=1, delay=3)]
    model = js.Network({"X": 0, "Y": 0}, reactions, events=[js.Event("X >= 20", {}, stop=True)])
    times = np.array([5, 9, 10, 11, 1e9])
    found = run(model, times)
    assert_moments(found.stopped_at, 10, 5)
    assert np.array_equal(found["X"] == 20, times[None] >= found.stopped_at[:, None])
    assert_mean(found["Y"][:, -1], 7, slack=1e-6)
    early = run(model, times[:3])
    assert np.array_equal(
        early.stopped_at, np.where(early["X"][:, 2] < 20, np.inf, found.stopped_at)
    )
    early.save(tmp_path / "run.nc")
    assert np.array_equal(js.load_result(tmp_path / "run.nc").stopped_at, early.stopped_at)
    assert np.array_equal(run(model, times, save="moments").stopped_at, found.stopped_at)
