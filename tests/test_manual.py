"""The code in the README, the docs, the examples and the notebooks runs, and their links hold.

A block fenced as `py` is not run: it needs outside data or a cluster.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import antimony
import jax
import nbclient
import nbformat
import numpy as np
import pandas
import pytest
from matplotlib import pyplot
from typer.testing import CliRunner

import jaxsim as js
from jaxsim.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODELS = {
    "model.xml": "=> X; k; X => ; 0.1 * X; k = 2; X = 0",
    "gene.xml": "transcribe: G => G + N; G; splice: N => M; N; M => ; M / 9; G = 1; N = 0; M = 0",
}
PK = """
from jaxsim import Network, Reaction
reactions = [Reaction("gut -> body", rate="ka"), Reaction("body ->", rate=0.1)]
rules = {"concentration": "body / 8"}
model = Network({"gut": 0, "body": 0}, reactions, {"ka": 1, "lag": 0}, rules=rules)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def write_files():
    """Those that the pages take a user to have."""
    for name, text in MODELS.items():
        antimony.clearPreviousLoads()
        antimony.loadAntimonyString(text)
        Path(name).write_text(antimony.getSBMLString(antimony.getMainModuleName()))
    shutil.copy(ROOT / "docs" / "repressor.xml", ".")
    shutil.copytree(ROOT / "docs" / "conversion", "conversion")
    Path("pk.py").write_text(PK)
    times, noise = np.arange(1.0, 13), np.random.default_rng(0).normal
    pandas.DataFrame({"k": [1, 2]}).to_excel("sets.xlsx", index=False)
    level = 100 / 8 / 0.9 * (np.exp(-0.1 * (times - 0.5)) - np.exp(0.5 - times))
    rows = {"time": times, "dv": noise(level, 0.05 + 0.05 * level), "dvid": 1}
    trial = pandas.concat([pandas.DataFrame({"time": [0], "amt": 100}), pandas.DataFrame(rows)])
    trial.assign(id=1).to_excel("trial.xlsx", index=False)


@pytest.fixture
def folder(tmp_path, cache_for_subprocesses, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    )
    return tmp_path


def run_script(path):
    """In this process, which saves starting JAX for each."""
    try:
        with jax.numpy_rank_promotion("allow"):
            runpy.run_path(str(path), run_name="__main__")
    finally:
        jax.config.update("jax_enable_x64", False)
        pyplot.close("all")


@pytest.mark.slow
@each([page for page in PAGES if blocks(page, "python")])
def test_a_page_s_python_runs(folder, path):
    write_files()
    (folder / "page.py").write_text("\n".join(blocks(path, "python")))
    run_script(folder / "page.py")


@pytest.mark.slow
@each([page for page in PAGES if blocks(page, "sh")])
def test_a_page_s_commands_run(folder, path, request):
    write_files()
    script, variables = "".join(blocks(path, "sh")), ["SLURM_ARRAY_TASK_ID=0"]
    if "dsmts/" in script:
        (folder / "dsmts").symlink_to(request.getfixturevalue("shared_data") / "dsmts")
    # CI itself installs the package and runs the tests, so `make` and `pip` are left out.
    for line in script.replace("\\\n", "").splitlines():
        if re.match(r"\w+=", line):
            variables.append(line)
        elif line.startswith("jaxsim "):
            expanding = "\n".join([*variables, rf"printf '%s\n' {line}"])
            words = subprocess.check_output(["bash", "-c", expanding], text=True).splitlines()
            if words[1:] == ["benchmark"]:  # Every kind of work has tests of its own.
                words += ["--only", "network"]
            result = CliRunner().invoke(app, words[1:])
            assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.slow
@each(sorted(ROOT.glob("examples/*.py")))
def test_an_example_runs(folder, path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path)])
    run_script(path)
    assert capsys.readouterr().out


@pytest.mark.slow
@each(sorted(ROOT.glob("[ev]*/*.ipynb")))
def test_a_notebook_runs_and_draws(folder, path):
    notebook = nbclient.execute(nbformat.read(path, as_version=4), timeout=1200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)


@each(sorted(ROOT.glob("[ev]*/*.ipynb")))
def test_a_notebook_is_saved_with_its_outputs(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert all(output.output_type != "error" for output in outputs)


@each(PAGES)
def test_links_lead_somewhere(path):
    for target, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text()):
        page = path.parent / target if target else path
        assert page.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]


def test_the_api_page_lists_exactly_the_public_names():
    sections = (ROOT / "docs" / "api.md").read_text().split("\n## ")[1:]
    for section, module in zip(sections, (js, js.lattice, js.validation), strict=True):
        first_cells = "".join(re.findall(r"^\| (`[^|]*)", section, re.MULTILINE))
        assert set(re.findall(r"\w+", first_cells)) == {*module.__all__} - {"lattice", "validation"}


def test_the_generated_api_pages_cover_exactly_the_public_names():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api-*.md"))
    public = [
        f"{module.__name__}.{name}"
        for module in (js, js.lattice, js.validation)
        for name in {*module.__all__} - {"lattice", "validation"}
    ]
    assert sorted(re.findall(r"^::: (\S+)", text, re.MULTILINE)) == sorted(public)
