import errno
import resource

import jax
import pytest

import jaxsim as js
from jaxsim import ModelError
from jaxsim.results.atomic import check_destination, replacing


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


def test_netcdf_on_a_full_disk_is_an_error_and_the_result_is_still_in_hand(tmp_path):
    model = js.Network({"X": 0}, [js.Reaction("-> X", rate=1)])
    run = js.simulate(model, [0, 1], key=jax.random.key(0), replicates=2000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    run.save(tmp_path / "run.nc")
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(ModelError, match="run.nc.*too large"):
            run.save(tmp_path / "run.nc")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (js.load_result(tmp_path / "run.nc")["X"] == run["X"]).all()
    assert [path.name for path in tmp_path.iterdir()] == ["run.nc"]
