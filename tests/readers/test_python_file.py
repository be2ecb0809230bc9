import sys

import pytest

from jaxsim import ModelError, Network
from jaxsim.readers.files import bundled_models, read_python, run_python

SOURCE = "import jaxsim as js\nmodel = js.Network({'X': 3})\n"


@pytest.mark.parametrize("name", ["vilar", "sir", "birth_death", "dimerization"])
def test_a_bundled_model_has_its_name_an_end_time_and_no_formula_to_parse(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "libsbml", None)
    names = run_python(bundled_models()[name])
    assert names["model"].name == name
    assert names["until"] > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_main_block_is_left_out(tmp_path, encoding):
    path = tmp_path / "my model.py"
    path.write_text(
        SOURCE + "if __name__ == '__main__':\n    model = None\n", encoding, newline="\r\n"
    )
    assert isinstance(read_python(path)["model"], Network)


def test_a_file_imports_its_neighbors_and_leaves_the_import_path_alone(tmp_path):
    (tmp_path / "neighboring_model.py").write_text(SOURCE)
    (tmp_path / "main.py").write_text("from neighboring_model import model")
    before = list(sys.path)
    assert read_python(tmp_path / "main.py")["model"].species == {"X": 3}
    assert sys.path == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("network = 1", "defines no `model`"),
        ("\n1 / 0", "line 2: ZeroDivisionError"),
        ("\nmodel = (", "SyntaxError.*line 2"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import jaxsim\njaxsim.Reaction('A ->')", "line 2: reaction 'A ->' needs"),
        (None, "no file"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, source, message):
    path = tmp_path / "bad.py"
    if source is not None:
        path.write_text(source)
    with pytest.raises(ModelError, match=message):
        read_python(path)
