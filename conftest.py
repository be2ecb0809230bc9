"""What the examples in docstrings assume."""

import jax
import numpy as np
import pytest

import jaxsim as js


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def names_and_folder(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(jax=jax, np=np, js=js, lt=js.lattice)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
