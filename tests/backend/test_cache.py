import subprocess
import sys
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsim as js
from jaxsim.backend import cache
from jaxsim.model.parsing import parse

# It compiles something first, since JAX looks for its cache only once.
PROGRAM = """
import sys, jax, jaxsim as js
from jaxsim.dde import jobs
jax.numpy.ones(3).sum()
js.enable_cache(sys.argv[1])
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
model = js.Network({"A": 1}, [js.Reaction("A ->", propensity="k * A^2")], params={"k": 1})
slope = jax.grad(lambda k: js.solve(model, [1], params={"k": k})["A"][0])(1.0)
print(slope, jobs._traced_member.cache_info().misses, events.count("cache_misses"))
"""


@pytest.mark.slow
def test_a_second_process_neither_traces_the_solver_nor_compiles(tmp_path):
    def run():
        command = [sys.executable, "-c", PROGRAM, tmp_path]
        return [*map(float, subprocess.check_output(command, text=True).split())]

    slope, traces, compilations = run()
    assert slope == pytest.approx(-0.25, rel=1e-4) and traces and compilations
    assert run() == [slope, 0, 0]


@pytest.fixture
def folder(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", before)


@dataclass(frozen=True)
class Key:
    formula: object
    note: str = field(compare=False)


def test_an_entry_belongs_to_equal_keys_and_a_damaged_one_is_replaced(folder):
    def key(last, note):
        # So long that its `repr` would leave out the end.
        return Key(parse("x + " * 100 + last, ["x"], "a test"), note)

    assert cache.kept(key("1", "first"), lambda: "one") == "one"
    assert cache.kept(key("1", "second"), lambda: "again") == "one"
    assert cache.kept(key("2", "first"), lambda: "two") == "two"
    for entry in folder.rglob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.kept(key("1", ""), lambda: "mended") == "mended"
    assert cache.kept(key("1", ""), lambda: "again") == "mended"


def test_equations_that_differ_only_in_a_custom_derivative_share_no_code():
    def slope(factor):
        @jax.custom_jvp
        def rate(k):
            return k

        rate.defjvp(lambda given, changes: (given[0], factor * changes[0]))
        model = js.DDE(lambda t, y, past, p: {"y": rate(p["k"])}, history={"y": 0}, params={"k": 1})
        return jax.grad(lambda k: js.solve(model, [2], params={"k": k})["y"][0])(jnp.ones(()))

    assert_allclose([slope(1), slope(np.float32(3))], [2, 6], rtol=1e-5)
