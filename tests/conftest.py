from pathlib import Path

import jax
import pytest

from jaxsim.cli.cache import keeping_compiled_code

jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--keys", type=int, default=200, help="for the count of false alarms")


@pytest.fixture(scope="session", autouse=True)
def compiled_code(pytestconfig):
    """Most of the tests' time is compilation, so workers and commands share the command's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(pytestconfig.cache.mkdir("compiled")))
        with keeping_compiled_code():
            yield jax.config.jax_compilation_cache_dir


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of reference data beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data in ../shared/data is absent")
    return folder
