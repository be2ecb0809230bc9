"""The table-driven algorithm, with its forms of law and its queues."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm
from statistical import assert_mean, assert_moments, assert_poisson

import jaxsim as js
from jaxsim.backend import compilers, jaxprs, kernels
from jaxsim.backend.compilers import Compiler
from jaxsim.network.table import plan_for
from jaxsim.ssa import loop, simulation

KEY, R = jax.random.key(7), js.Reaction
TIMES = np.linspace(0, 1, 3)


def conversions(species, reactions):
    """A random linear network, and the generator of one molecule's walk through it."""
    random = np.random.default_rng(0)
    generator, channels = np.zeros((species, species)), []
    for _ in range(reactions):
        source, target = random.choice(species, 2, replace=False)
        rate = 10 ** random.uniform(-1, 1) * species / reactions
        generator[source, [source, target]] += [-rate, rate]
        channels.append(js.Reaction(f"S{source} -> S{target}", rate=rate))
    return js.Network({f"S{i}": 60 * (i == 0) for i in range(species)}, channels), generator


def mixed():
    """Two or more of each thing that a table holds, beside those that it leaves unrolled."""
    species = {f"A{i}": 4 + i for i in range(4)} | {"C": 0, "D": 0, "E": 3, "W": 0}
    reactions = [
        R("-> D", propensity="20 / (1 + (C / 9)^2)", delay=0.2, name="late"),
        R("-> E", propensity="9 / (1 + (A0 / 5)^2)", delay=0.2, burst="geometric(1)"),
        R("A3 -> A3 + D", rate=0.5, delay="gamma(3, 0.1)", hold=True, name="held"),
        R("A2 -> A2 + E", rate=0.3, delay="gamma(2, 0.02 * A2)", hold=False),
        R("-> W", rate=8, delay="lag", then="W -> C", name="wait"),
        R("W ->", rate=2, cancels="wait"),
        R("C -> D", rate=0.4, delay=0, name="at once"),
        R("-> A1", rate=2, burst="geometric(2)"),
        R("D -> A0", propensity="4 * release * D / (3 + D)"),
        R("E -> A1", propensity="9 * release * E / (2 + E)"),
        R("D -> C", propensity="D * (1 + sin(9 * time))"),
        R("E -> C", propensity="E * (1 + sin(4 * time)) / 2"),
        R("3 A1 + D -> E", rate=0.01),
        R("E -> A0", propensity=lambda t, x, p: jnp.sqrt(x["E"] * x["A3"]), delay=0.1),
    ]
    for i in range(3):
        reactions += [R(f"A{i} + A{j} -> C", rate=f"bind * {1 + i + j}") for j in range(i + 1)]
    events = [js.Event("time >= 0.4", {"release": 0.5}), js.Event("C > 7", {"A2": "A2 + 5"})]
    params = {"bind": 0.01, "release": 0.1, "lag": 0.3}
    return js.Network(species, reactions, params, events=events)


MIXED = mixed()
SIZE, OPTIONS = 20_000, {"algorithm": "table", "doses": [js.Dose(0.6, "D", 4)], "capacity": 31}
LAGS = np.linspace(0.1, 0.4, SIZE)


def run_mixed(times=TIMES, key=KEY, **options):
    given = OPTIONS | {"params": {"lag": LAGS}, "pending": {"late": [0.05, 0.15], "held": [0.7]}}
    return js.simulate(MIXED, times, key=key, **given | options)


def ring(size, *kinds):
    """Molecules that go round, by reactions that take each kind of options in turn."""
    reactions = [
        R(f"X{i} -> X{(i + 1) % size}", **kinds[i % len(kinds)](f"X{i}", 1 + i / size))
        for i in range(size)
    ]
    rules = {"total": " + ".join(f"X{i}" for i in range(30))}
    return js.Network({f"X{i}": 5 for i in range(size)}, reactions, rules=rules)


def counts(run):
    return np.stack([run[name] for name in run.names], -1)


def tree_of(model):
    return plan_for(model._definition, "float32", "table").program.tree


@pytest.mark.slow
def test_a_deep_tree_gives_the_exact_multinomial():
    model, generator = conversions(10, 3500)
    assert len(tree_of(model).fans) == 3
    run = js.simulate(model, TIMES, key=KEY, replicates=8000, precision="single")
    chance = expm(generator)[0]
    assert_moments(counts(run)[:, -1], 60 * chance, 60 * chance * (1 - chance))
    assert (counts(run).sum(-1) == 60).all()


@pytest.mark.slow
def test_both_algorithms_give_one_distribution():
    table, unrolled = run_mixed(), run_mixed(key=jax.random.key(8), algorithm="unrolled")
    assert_mean(table.events - unrolled.events, 0)
    table, unrolled = counts(table)[:, -1], counts(unrolled)[:, -1]
    assert_mean(table - unrolled, 0)
    assert_mean(table**2 - unrolled**2, 0)


@pytest.mark.xla
def test_the_code_does_not_grow_with_the_network():
    kinds = [
        lambda x, k: {"rate": k, "delay": k},
        lambda x, k: {"propensity": f"{k} * {x} / (5 + {x} + total)"},
        lambda x, k: {"propensity": f"{x} / (1 + ({x} / {k})^2.5)", "delay": f"gamma(3, {k})"},
        lambda x, k: {"propensity": f"{x} * (1 + sin({k} + time))"},
    ]

    def equations(size):
        model = ring(size, *kinds)
        program = jax.make_jaxpr(lambda key: js.simulate(model, TIMES, key=key).events)(KEY)
        return len(list(jaxprs.nested(program.eqns)))

    assert equations(640) < 1.25 * equations(160)


@pytest.mark.slow
def test_a_trace_is_the_ensembles_path_in_the_models_terms():
    options = {"key": KEY, "algorithm": "table"}
    run = js.simulate(MIXED, TIMES, replicates=9, **options)
    table = js.trace(MIXED, TIMES, replicate=8, **options)
    assert table.u_select.isna().all()
    assert list(table.iloc[-1][list(run.species)]) == list(counts(run)[8, -1, : len(run.species)])
    channels = {channel.label: channel for channel in MIXED._definition.channels}
    gains = table[list(run.species)].diff()
    for row in table.index[table.kind.isin(["reaction", "initiation", "completion"])]:
        channel = channels[table.reaction[row]]
        change = channel.completion if table.kind[row] == "completion" else channel.change
        assert channel.burst or gains.loc[row][gains.loc[row] != 0].to_dict() == change
    late = table[table.reaction == "late"]
    started, completed = (late[late.kind == kind] for kind in ("initiation", "completion"))
    np.testing.assert_allclose(started.due, started.time + 0.2)
    np.testing.assert_allclose(completed.time, started.due[: len(completed)])
    np.testing.assert_allclose(table.next_completion[completed.index - 1], completed.time)
    assert (table.u_cancel.notna() == (table.reaction == "W ->")).all()
    start = {name: table[f"propensity.{name}"][0] for name in channels}
    assert start["A2 + A2 -> C"] == pytest.approx(0.05 * 6 * 5 / 2)
    assert start["E -> A1"] == pytest.approx(0.9 * 3 / 5)
    assert start["E -> C"] == pytest.approx(1.5)
    assert start["E -> A0"] == pytest.approx(np.sqrt(3 * 7))


@pytest.mark.slow
def test_a_run_continues_as_if_unbroken():
    reactions = [
        R("-> X", rate=9, delay=0.3, burst="poisson(2)", name="made"),
        R("-> Y", propensity="30 / (1 + X)", delay=0.3, name="shares its queue"),
        R("-> W", rate=20, delay="uniform(0, 1)", then="W -> Y", name="wait"),
        R("W ->", rate=2, cancels="wait"),
    ]
    model = js.Network({"X": 0, "Y": 0, "W": 2}, reactions)
    options = {"key": KEY, "algorithm": "table", "save_state": True, "replicates": 64}
    pending = {"wait": [0.9, 0.1], "shares its queue": [0.01]}
    whole, first = (js.simulate(model, x, pending=pending, **options) for x in (TIMES, TIMES[:2]))
    rest = js.simulate(model, TIMES[1:], state=first.state, **options)
    np.testing.assert_array_equal(counts(rest), counts(whole)[:, 1:])
    np.testing.assert_array_equal(whole.pending("wait"), whole["W"])


@pytest.mark.slow
def test_a_path_depends_on_the_key_and_the_replicate_alone(monkeypatch):
    model = ring(
        40,
        lambda x, k: {"rate": k, "delay": k / 4},
        lambda x, k: {"propensity": f"99 * {k} * {x} / (5 + {x} + total)"},
    )
    starts = np.arange(200) % 9

    def paths(times=TIMES, start=starts):
        return js.simulate(model, times, key=KEY, initial={"X7": start})

    expected = counts(paths())
    np.testing.assert_array_equal(counts(paths(np.linspace(0, 1, 41)))[:, ::20], expected)
    np.testing.assert_array_equal(counts(jax.jit(lambda x: paths(start=x))(0))[0], expected[0])
    monkeypatch.setenv("JAXSIM_KERNELS", "off")
    monkeypatch.setattr(
        simulation,
        "make_tile",
        lambda *given: loop.make_tile(*given[:-2], False, given[-1]),
    )
    np.testing.assert_array_equal(counts(paths()), expected)


@pytest.mark.slow
def test_a_factor_that_reactions_share_may_read_the_time():
    reactions = [js.Reaction(f"-> X{i % 4}", rate=f"{i} * time / 100") for i in range(80)]
    model = js.Network({f"X{i}": 0 for i in range(4)}, reactions)
    assert len(plan_for(model._definition, "float32", "table").program.laws) < 20
    run = js.simulate(model, [2], key=KEY, replicates=4000)
    for index in range(4):
        assert_poisson(run[f"X{index}"][:, 0], sum(range(index, 80, 4)) / 50)


@pytest.mark.parametrize(
    ("law", "product"),
    [
        ("k * A * (A - 1) / 2", True),
        ("V * k * (A / V) * (B / V)", True),
        ("k * A^2 * B", True),
        ("k * (A - 1)", False),
        ("k * A * (A - 2)", False),
        ("k * A * (A - 0.5)", False),
        ("k * A / (1 + B)", False),
    ],
)
def test_only_laws_that_cannot_be_negative_are_products(law, product):
    reaction = js.Reaction("A -> B", propensity=law)
    model = js.Network({"A": 5, "B": 1}, [reaction], {"k": 1, "V": 2})
    assert bool(tree_of(model).laws) != product


def faulty():
    """Each parameter, at zero, keeps one reaction from failing."""
    reactions = [R(f"-> F{i}", propensity=f"0.1 / (1 + F{i})") for i in range(40)]
    reactions[20:20] = [
        R("X ->", propensity="leak", name="leak"),
        R("-> F0", propensity="law / (1 + X)", name="law"),
        R("-> F0", propensity="full * (1 - Y / 1e9)", name="full"),
        R("-> F0", rate="late", delay=0.1, then="X ->", name="late"),
        R("-> F0", propensity="undo", cancels="late", name="undo"),
        R("-> F0", rate="back", delay="X - 9", name="back"),
        R("-> F0", rate="half", burst="X / 2", name="half"),
    ]
    names = ["leak", "law", "full", "late", "undo", "back", "half"]
    species = {f"F{i}": 0 for i in range(40)} | {"X": 3, "Y": 0}
    return js.Network(species, reactions, dict.fromkeys(names, 0))


FAULTY = faulty()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"leak": 50}}, "'leak' would make the count of 'X' negative"),
        ({"params": {"leak": -2}}, r"of reaction 'leak' is negative \(-2\)"),
        ({"params": {"law": -2}}, r"of reaction 'law' is negative \(-0.5\)"),
        ({"initial": {"Y": 2**24}}, "needs the last digit of 'Y'"),
        ({"params": {"late": 50}}, "completion of reaction 'late' would make the count of 'X'"),
        ({"params": {"late": 9999}}, "'late' has more pending completions than"),
        ({"params": {"undo": 50}}, "'undo' cancels a completion, but none is pending"),
        ({"params": {"back": 50}}, "the delay of reaction 'back'"),
        ({"params": {"half": 50}}, "the burst of reaction 'half'"),
    ],
)
def test_a_failure_names_the_reaction_in_the_table(options, message):
    with pytest.raises(js.SimulationError, match=message):
        js.simulate(FAULTY, TIMES, key=KEY, capacity=64, **options)


@pytest.mark.slow
def test_a_failure_names_the_member_of_a_form_that_reads_the_time():
    laws = {"first": "2 - time", "second": "0.5 - time", "third": "3 - time"}
    model = js.Network({"X": 0}, [R("-> X", propensity=x, name=name) for name, x in laws.items()])
    with pytest.raises(js.SimulationError, match="of reaction 'second' is negative"):
        js.simulate(model, TIMES, key=KEY, algorithm="table")


@pytest.mark.slow
def test_a_rare_reaction_beside_a_common_one_fires_at_its_rate():
    reactions = [js.Reaction("-> X", rate=1e5), js.Reaction("-> Y", rate=1e-3)] * 2
    model = js.Network({"X": 0, "Y": 0}, reactions)
    run = js.simulate(model, [40], key=KEY, replicates=256, algorithm="table")
    assert_poisson(run["Y"][:, 0], 0.08)
    assert_poisson(run["X"][:, 0], 8e6)


def test_an_unknown_algorithm_is_refused():
    with pytest.raises(js.ModelError, match="algorithm"):
        js.simulate(MIXED, TIMES, key=KEY, algorithm="tree")


@pytest.mark.slow
def test_a_kernel_takes_the_same_paths(host_kernels):
    with kernels.compilers_used() as used:
        found = run_mixed()
    assert used == {Compiler.HOST}
    with kernels.imposing(None):
        np.testing.assert_array_equal(counts(found), counts(run_mixed()))


@pytest.mark.slow
def test_a_large_table_is_one_kernel_that_compiles_for_a_card(ptxas, monkeypatch, tmp_path):
    model = ring(
        2000,
        lambda x, k: {"rate": k},
        lambda x, k: {"propensity": f"{k} * {x} / (5 + {x})", "delay": 1},
    )
    made, right = [], compilers.ptx_of
    monkeypatch.setattr(compilers, "ptx_of", lambda k: made.append(right(k)) or made[-1])
    with kernels.imposing(Compiler.NVRTC):
        run = jax.jit(lambda: js.simulate(model, TIMES, key=KEY, replicates=64).events)
        module = run.trace().lower(lowering_platforms=("cuda",)).as_text()
    assert module.count("@__gpu$xla.gpu.ptx") == 1
    (tmp_path / "kernel.ptx").write_text(made[-1])
    subprocess.run([ptxas, "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)
