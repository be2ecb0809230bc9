import pytest

from jaxsim.network import table as algorithms
from jaxsim.network import table as products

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
        monkeypatch.setattr(algorithms, "_FEWEST_FOR_A_TABLE", 0)
        monkeypatch.setattr(products, "_FEW", 0)
        monkeypatch.setattr(algorithms, "_products", {})
        monkeypatch.setattr(algorithms, "_plans", {})
    return getattr(request, "param", None)
