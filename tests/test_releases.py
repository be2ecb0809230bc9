"""What a release saved still opens whole, and its runs can be continued."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import released
import xarray as xr

import jaxsim as js

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def each_file(pattern):
    """The cases for the results that match, by release and name."""
    found = [path for release in RELEASES for path in sorted(release.glob(f"{pattern}.nc"))]
    cases = [
        pytest.param(path.parent, path.stem, id=f"{path.parent.name}-{path.stem}")
        for path in found
        if path.stem != "sweep"
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(autouse=True)
def on_a_cpu():
    with jax.default_device("cpu"):
        yield


def expected(release):
    return json.loads((release / "expected.json").read_text())


def assert_holds_all_of(new, old):
    """A later release may add to a dataset. It drops or changes nothing but a state's layout."""
    assert ("state.steps" in new) == ("state.steps" in old)
    for name, variable in old.variables.items():
        if variable.attrs.get("role") == "state":
            continue  # See `test_migration.py`.
        for key, value in variable.attrs.items():
            found = new[name].attrs[key]
            # New statuses may follow the old ones.
            np.testing.assert_equal(found[: len(value)] if "flag" in key else found, value)
        xr.testing.assert_equal(new.variables[name], variable)
    for name, value in old.attrs.items():
        if not name.endswith("_version"):
            np.testing.assert_equal(new.attrs[name], value, err_msg=name)


@each_file("*")
def test_a_result_opens_whole(release, name, tmp_path):
    result = js.load_result(release / f"{name}.nc")
    found = released.readings(result)
    for reading, values in expected(release)["readings"][name].items():
        np.testing.assert_allclose(found[reading], values, rtol=1e-6, err_msg=reading)
    result.save(tmp_path / "again.nc")
    assert_holds_all_of(*map(xr.load_dataset, [tmp_path / "again.nc", release / f"{name}.nc"]))


@each_release
def test_a_sweep_opens_as_the_dataset_that_is_made_today(release, tmp_path):
    released.sweep().to_netcdf(tmp_path / "today.nc")
    today, saved = map(xr.load_dataset, [tmp_path / "today.nc", release / "sweep.nc"])
    xr.testing.assert_allclose(today.coords.to_dataset(), saved.coords.to_dataset())
    for name, variable in saved.data_vars.items():
        assert (today[name].dims, today[name].dtype) == (variable.dims, variable.dtype)
    assert today.attrs["sweep"] == saved.attrs["sweep"]


def fields(record, path=""):
    """The place and type of every value in some JSON."""
    if isinstance(record, dict):
        return {each for name, part in record.items() for each in fields(part, f"{path}.{name}")}
    if isinstance(record, list):
        return {each for part in record for each in fields(part, f"{path}[]")}
    return {(path, type(record))}


@each_release
@pytest.mark.parametrize("name", ["fit", "validation"])
def test_json_of_one_version_keeps_its_fields(release, name):
    """These files are read by users' programs, which must find the same things in new ones."""
    saved = json.loads((release / f"{name}.json").read_text())
    today = json.loads(released.from_the_command_line(name))
    assert today["format_version"] >= saved["format_version"]
    assert fields(today) >= fields(saved)
    for parameter, estimates in saved.get("parameters", {}).items():
        # Those releases took errors from Fisher's information, which is only near the Hessian.
        error = pytest.approx(estimates.pop("stderr"), rel=0.05)
        assert today["parameters"][parameter].pop("stderr") == error
        assert today["parameters"][parameter] == pytest.approx(estimates, rel=1e-3)


@pytest.mark.slow
@each_file("state-*")
def test_a_saved_run_goes_on_as_it_would_have(release, name):
    """A key's paths may change between releases, so their means are compared."""
    case, saved = name.removeprefix("state-"), js.load_result(release / f"{name}.nc")
    (mean, sd), (old_mean, old_sd) = np.array(
        [released.continued(case, saved), expected(release)["continued"][case]]
    )
    standard_error = np.hypot(sd, old_sd) / released.COPIES**0.5
    assert (np.abs(mean - old_mean) <= 4.5 * standard_error).all()
