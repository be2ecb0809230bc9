import chex
import pytest

from jaxsim.network import table as tables
from jaxsim.ssa.loop import Tile
from jaxsim.ssa.threads import Threads

# The tests of models, each of which runs under both algorithms. test_table has its contracts.
MODULES = {"delays", "doses", "events", "failures", "rounding", "thinning", "traps"}
IN_CI = {"delays", "events", "failures"}


def pytest_generate_tests(metafunc):
    if (module := metafunc.definition.path.stem.removeprefix("test_")) in MODULES:
        marks = [pytest.mark.slow, pytest.mark.xla]
        table = pytest.param(
            "table", marks=marks + [pytest.mark.exhaustive] * (module not in IN_CI)
        )
        metafunc.parametrize("algorithm", ["unrolled", table], indirect=True)


@pytest.fixture(autouse=True)
def algorithm(request, monkeypatch):
    """With "table", every law that a table can hold is put in one, however few they are."""
    if getattr(request, "param", None) == "table":
        monkeypatch.setattr(tables, "_FEWEST_FOR_A_TABLE", 0)
        monkeypatch.setattr(tables, "_FEW", 0)
        monkeypatch.setattr(tables, "_products", {})
        monkeypatch.setattr(tables, "_plans", {})
    return getattr(request, "param", None)


@pytest.fixture
def allow_traces(monkeypatch):
    """From its call on, the test fails if the loop is traced more than so many times."""

    def allow(count):
        chex.clear_trace_counter()
        for job in (Tile, Threads):
            monkeypatch.setattr(job, "resume", chex.assert_max_traces(job.resume, count))

    return allow
