import errno

import pytest

from jaxsim import ModelError
from jaxsim.formats.atomic import check_destination, replacing


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "disk full"), ModelError)],
)
def test_a_write_that_stops_leaves_the_old_file_and_nothing_else(tmp_path, error, raised):
    path = tmp_path / "run.csv"
    path.write_text("old")
    with pytest.raises(raised), replacing(path) as draft:
        draft.write_text("half")
        raise error
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_a_link_is_written_through_with_the_usual_permissions(tmp_path):
    target, link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.write_text("old")
    usual = target.stat().st_mode
    link.symlink_to(target)
    with replacing(link) as draft:
        draft.write_text("new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode) == ("new", usual)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run.txt", "must end in .csv"),
        ("absent/run.csv", "no folder"),
        ("folder.csv", "is a folder"),
        ("x" * 300 + ".csv", "too long"),
    ],
    ids=["suffix", "parent", "folder", "length"],
)
def test_a_bad_destination_is_refused(tmp_path, name, message):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(ModelError, match=message):
        check_destination(tmp_path / name, [".csv"])


def test_a_check_ignores_letter_case_and_leaves_nothing(tmp_path):
    assert check_destination(tmp_path / "RUN.CSV", [".csv"]) == ".csv"
    assert not list(tmp_path.iterdir())
