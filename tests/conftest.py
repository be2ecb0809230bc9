import importlib.util
import os
import shlex
import shutil
from pathlib import Path

import jax
import pytest

from jaxsim.backend import kernels
from jaxsim.cli.cache import keeping_compiled_code

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def compiled_code(pytestconfig):
    """Most of the tests' time is compilation, so workers and commands share the command's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(pytestconfig.cache.mkdir("compiled")))
        with keeping_compiled_code():
            yield jax.config.jax_compilation_cache_dir


@pytest.fixture
def cache_for_subprocesses(compiled_code, tmp_path, monkeypatch):
    """A script, unlike the command, keeps no compiled code unless it is told to."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", compiled_code or str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of reference data beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data in ../shared/data is absent")
    return folder


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def require_host_compiler():
    require(shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0]), "a C++ compiler")


@pytest.fixture(autouse=True)
def kernels_as_asked(request):
    """With JAXSIM_KERNELS=host, no test may pass by falling back unseen."""
    if kernels.mode() == "host":
        require_host_compiler()
        if request.node.get_closest_marker("xla"):
            pytest.skip("it is about XLA's form")
    kernels._warn.cache_clear()


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setenv("JAXSIM_KERNELS", "off")


@pytest.fixture
def host_kernels(monkeypatch):
    require_host_compiler()
    monkeypatch.setenv("JAXSIM_KERNELS", "host")


@pytest.fixture
def ptxas():
    """NVIDIA's assembler, which comes with NVRTC in the extra `nvrtc`."""
    toolkit = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cu13")
    path = toolkit and Path(toolkit.submodule_search_locations[0], "bin", "ptxas")
    require(path and path.exists() and importlib.util.find_spec("cuda"), "the extra nvrtc")
    return path
