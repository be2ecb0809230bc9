import numpy as np
import pandas
import pytest
import xarray
from scipy import stats
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app
from jaxsim.validation import compare, exact
from jaxsim.validation.comparison import check_two

TIMES = np.array([0, 0.5, 1, 2])
MODEL = js.Network({"X": 0}, [js.Reaction("-> X", rate=40)])
TRUTH = exact(MODEL, TIMES)
MOMENTS = pandas.DataFrame({"time": TIMES, "X-mean": 40 * TIMES, "X-sd": np.sqrt(40 * TIMES)})


def poisson(seed, rate=40, replicates=4000):
    return np.random.default_rng(seed).poisson(rate * TIMES, (replicates, len(TIMES)))


def table(counts):
    runs = np.repeat(np.arange(len(counts)), len(TIMES))
    return pandas.DataFrame({"run": runs, "time": np.tile(TIMES, len(counts)), "X": counts.ravel()})


@pytest.mark.parametrize(
    "reference",
    [MODEL, TRUTH, MOMENTS, {"X": poisson(1, replicates=9000)}],
    ids=["model", "exact", "moments", "samples"],
)
def test_right_samples_pass_and_wrong_ones_fail(reference):
    right = poisson(0)
    assert compare({"X": right}, reference, times=TIMES)
    assert not compare({"X": poisson(0, rate=41)}, reference, times=TIMES)
    narrow = 40 * TIMES + 0.85 * (right - 40 * TIMES)
    rows = compare({"X": narrow}, reference, times=TIMES).to_dataframe().query("time > 0")
    assert rows.query("statistic == 'Y'")["rejected"].all()
    assert not rows.query("statistic == 'Z'")["rejected"].any()


def test_percentages_and_a_tolerance():
    samples = poisson(0, rate=40.4, replicates=100_000)
    report = compare(samples, TRUTH)
    rows = report.to_dataframe().set_index(["statistic", "time"])["percent"]
    assert rows["Z", 2] == pytest.approx(100 * samples[:, 3].mean() / 80)
    assert rows["Y", 2] == pytest.approx(100 * samples[:, 3].std(ddof=1) / 80**0.5, rel=1e-5)
    assert not report and "X: mean 10" in str(report)
    assert compare(samples, TRUTH, tolerance=0.02) and not compare(samples, TRUTH, tolerance=0.002)


@pytest.mark.parametrize("scale", [0, 0.01, 0.5, 1.5])
@pytest.mark.parametrize("rate", [40, 4e7])
def test_no_allowance_hides_the_wrong_amount_of_noise(rate, scale):
    mean, truth = (
        rate * TIMES,
        exact(js.Network({"X": 0}, [js.Reaction("-> X", rate=rate)]), TIMES, method="moments"),
    )
    noise = poisson(0, rate) - mean
    moments = pandas.DataFrame({"time": TIMES, "X-mean": mean, "X-sd": np.sqrt(mean)})
    for reference in (truth, moments):
        options = {"times": TIMES, "tolerance": 0.02}
        assert compare(1.01 * mean + noise, reference, **options)
        assert not compare(1.01 * mean + scale * noise, reference, **options)
        assert not compare(mean + scale * noise, reference, times=TIMES)


def test_units_and_large_counts_do_not_blunt_a_test():
    molar = MOMENTS.assign(**{title: 1e-9 * MOMENTS[title] for title in ("X-mean", "X-sd")})
    assert compare(1e-9 * poisson(0), molar, times=TIMES)
    assert not compare(1e-9 * poisson(0, rate=41), molar, times=TIMES)
    large = js.Network({"X": 2e9}, [js.Reaction("X ->", rate=2e-8)])
    assert compare(2e9 - poisson(0), large, times=TIMES)
    assert not compare(2e9 - poisson(0, rate=41), exact(large, TIMES, method="moments"))


def test_rounding_and_the_replicates_numbers_are_no_difference():
    first, second = (
        table(poisson(seed, replicates=n) % 3 * 0.1) for seed, n in ((0, 900), (1, 500))
    )
    first, second = (each.rename(columns={"run": "cell"}) for each in (first, second))
    assert compare(first, second.astype("float32"))


def test_the_right_moments_with_the_wrong_shape_fail():
    signs = np.where(np.arange(4000) % 2, 1, -1)[:, None]
    two_points = 40 * TIMES + signs * np.sqrt(40 * TIMES)
    assert compare(two_points, MOMENTS, times=TIMES)
    for reference in (TRUTH, poisson(1)):
        rows = compare(two_points, reference, times=TIMES).to_dataframe()
        assert set(rows.query("rejected")["statistic"]) == {"D"}


@pytest.mark.parametrize(
    "law",
    [stats.poisson(3), stats.bernoulli(0.02), stats.lognorm(2)],
    ids=lambda law: law.dist.name,
)
def test_two_samples_of_one_law_raise_no_more_alarms_than_stated(law):
    trials = 400
    values = law.rvs((130, trials), random_state=0).astype(float)
    for check in check_two(
        "X", np.arange(trials), np.sort(values[:30], 0), np.sort(values[30:], 0)
    ):
        for level in (0.2, 0.02, 1e-3):
            assert (check.p_values < level).sum() <= stats.binom.isf(1e-4, trials, level)


def test_every_form_of_the_samples_gives_one_report(tmp_path):
    counts = poisson(0, replicates=50)
    frame, expected = table(counts), compare(counts, TRUTH).to_dataframe()
    frame.to_csv(tmp_path / "plain.csv")
    titled = frame.rename(columns={"X": "x", "time": "Time (s)"}).sample(frac=1, random_state=0)
    text = titled.to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "saved.csv").write_text(f"\ufeffMy runs\n\n{text}\n", encoding="utf-8")
    frame.to_excel(tmp_path / "book.xlsx", index=False)
    dataset = xarray.Dataset({"X": (("time", "run"), counts.T)}, {"time": TIMES})
    lists = [
        [{"time": TIMES, "X": row} for row in counts],
        [dataset.isel(run=i) for i in range(50)],
    ]
    long = frame.melt(["run", "time"], var_name="species")
    for samples in (
        frame,
        frame.drop(columns="run"),
        long,
        dataset,
        dataset["X"],
        *lists,
        *tmp_path.iterdir(),
    ):
        found = compare(samples, TRUTH).to_dataframe()
        np.testing.assert_allclose(found["score"], expected["score"], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frame: frame[:-1], "4 samples at t = 2"),
        (lambda frame: frame.assign(X=frame["X"].where(frame.index != 5)), "row 7.*empty cell"),
        (lambda frame: pandas.concat([frame, frame]), "two rows at one time"),
        (lambda frame: frame.assign(status=frame.index // 19), "failed replicate"),
        (lambda frame: frame.rename(columns={"X": "Y"}), "name in common"),
        (lambda frame: frame.assign(time=frame["time"] * 3), "lacks a time"),
        (lambda frame: frame.drop(columns="time"), "named 'time'"),
        (lambda frame: np.ma.masked_greater(poisson(0), 99), "masked values"),
        (lambda frame: MOMENTS, "samples come first"),
        (lambda frame: np.zeros((4, 5)), r"expected \(replicates, 4\)"),
    ],
)
def test_bad_samples_name_their_fault(change, cause):
    with pytest.raises(js.ModelError, match=cause):
        compare(change(table(poisson(0, replicates=5))), TRUTH)


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(poisson(0)).to_csv("ours.csv", index=False)
    table(poisson(1)).to_csv("theirs.csv", index=False)
    MOMENTS.to_csv("true.csv", index=False)
    (tmp_path / "model.ant").write_text("=> X; k; k = 40; X = 0")
    for arguments, status in [
        ("theirs.csv", 0),
        ("true.csv --report report.json", 0),
        ("model.ant", 0),
        ("model.ant --set k=41", 1),
        ("model.ant --set k=41 --tolerance 0.05", 0),
        ("theirs.csv --tolerance 0.05", 2),
        ("true.csv --set k=41", 2),
    ]:
        result = CliRunner().invoke(app, ["compare", "ours.csv", *arguments.split()])
        assert result.exit_code == status, result.output
    assert (tmp_path / "report.json").exists()


def test_titles_are_matched_in_any_letter_case(tmp_path):
    model, times = js.Network({"X": 0}, [js.Reaction("-> X", rate=40)]), [1, 2]
    counts = np.random.default_rng(0).poisson(40, (300, 2)).cumsum(1)
    rows = [
        f"{n},{t},{x},0" for n, row in enumerate(counts) for t, x in zip(times, row, strict=True)
    ]
    (tmp_path / "theirs.csv").write_text("\n".join(["REPLICATE,Time,x,STATUS", *rows]))
    found = js.validation.compare(tmp_path / "theirs.csv", model).to_dataframe()
    expected = js.validation.compare({"X": counts}, model, times=times).to_dataframe()
    assert found.assign(case="samples").equals(expected)
