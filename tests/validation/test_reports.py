import json
import re

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app
from jaxsim.validation import compare


def validate(*arguments):
    return CliRunner().invoke(app, ["validate", *map(str, arguments)])


def test_a_model_is_validated_and_reported(tmp_path):
    page, record = tmp_path / "report.html", tmp_path / "report.json"
    options = ["--set", "P=40", "--until", 20, "--points", 5, "--seed", 7, "--replicates", 2000]
    result = validate("dimerization", *options, "--report", page, "--report", record)
    assert result.exit_code == 0, result.output
    assert re.search(r"Z +\d, Y +\d, D +\d; .*1 conservation law holds", result.output)
    assert "no probability is off by more than" in result.output

    found = json.loads(record.read_text())
    assert (found["format_version"], found["passed"], found["false_alarm_rate"]) == (1, True, 1e-3)
    assert found["setting"]["key"] == [0, 7] and found["setting"]["initial"] == {"P": 40}
    assert found["setting"]["jax_version"] == jax.__version__
    means, *_, law = found["cases"][0]["checks"]
    assert means["time"] == [0, 5, 10, 15, 20] and means["expected"][0] == 40
    assert law["quantity"] == "P + 2 P2 = 40"

    text = page.read_text()
    assert "PASS" in text and js.__version__ in text and "[0, 7]" in text
    assert set(re.findall(r'(?:src|href)="(.{5})', text)) == {"data:", "#case"}


def test_names_stay_text_and_infinite_scores_are_valid_json(tmp_path):
    name = "<script>$\\x$"
    report = compare({name: np.ones((60, 1))}, {name: np.zeros((60, 1))}, times=[1])
    report.save(tmp_path / "a.html")
    report.save(tmp_path / "a.json")
    text = (tmp_path / "a.html").read_text()
    assert "<script" not in text and "&lt;script" in text and "FAIL" in text
    (case,) = json.loads((tmp_path / "a.json").read_text())["cases"]
    assert case["status"] == "rejected" and case["checks"][0]["score"] == [None]
    assert len(report.plot().axes) == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["vilar", "--max-states", 1000], "too large.*--max-states.*--conservation-only"),
        (["hes1"], "is delayed"),
        (["tumor_immune"], "a network is needed"),
        (["sir", "--case", "x"], "--case is for a suite"),
        (["--until", 5], "--until is for a model"),
        (["--report", "report.pdf"], "must end in .html or .json"),
    ],
)
def test_bad_input_is_refused_before_any_run(arguments, cause):
    result = validate(*arguments)
    assert result.exit_code == 2 and re.search(cause, result.output), result.output
