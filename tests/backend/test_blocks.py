"""A block's threads share a replicate's loops, and the host's form shows a missing barrier."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxsim.backend import kernels
from jaxsim.backend.compilers import Compiler

pytestmark = pytest.mark.usefixtures("host_kernels")

IN_BLOCKS = kernels.FOR_A_THREAD._replace(in_blocks=True)
# The host takes the threads of an even and an odd replicate in opposite orders.
ROWS = np.tile(np.random.default_rng(0).random(300, np.float32), (2, 1))


def in_blocks(function):
    launch = kernels.as_threads(Compiler.HOST, lambda x: (function(x), None), 0, 2, "t", IN_BLOCKS)
    return np.asarray(launch(jnp.array(ROWS))[0])


def stirred(x):
    """It has a shared loop, a total, and a loop for the leader whose result all threads need."""

    def passed_on(i, loop):
        x = loop[0].at[i].add(loop[1])
        return x, x[i] / 2

    def turn(x, _):
        x, last = lax.fori_loop(1, 300, passed_on, (x[::-1] + x / x[1:].sum(), 0.0))
        return x * last, None

    return lax.scan(turn, x, length=3)[0]


def test_results_do_not_depend_on_the_order_of_the_threads():
    def scattered(x):
        places = (7 * x).astype(int)
        return stirred(x).at[places].add(x).at[np.arange(300)[::-1]].mul(x, unique_indices=True)

    found = in_blocks(scattered)
    assert_array_equal(found[0], found[1])
    assert_allclose(found, jax.vmap(scattered)(ROWS), rtol=1e-5)


@pytest.mark.parametrize(
    "barrier",
    [
        pytest.param(r"barrier\(\);(?=\s*#pragma unroll 1\s*for \(int i\d+ = member)", id="shares"),
        pytest.param(r"barrier\(\);(?=\s*if \(member == 0\))", id="before the leader"),
        pytest.param(r"barrier\(\);(?=\s*const \w+ p\d)", id="after the leader"),
        pytest.param(r"barrier\(\);(?=\s*if \(member < columns\))", id="total"),
    ],
)
def test_a_missing_barrier_changes_the_results(barrier, monkeypatch, request):
    def planted(code, name, in_blocks):
        kernel = right(code, f"{name}{request.node.callspec.indices['barrier']}", in_blocks)
        source, removed = re.subn(barrier, "", kernel.source)
        assert removed
        return dataclasses.replace(kernel, source=source)

    expected, right = in_blocks(stirred), kernels.as_cuda
    assert_allclose(expected, jax.vmap(stirred)(ROWS), rtol=1e-5)
    monkeypatch.setattr(kernels, "as_cuda", planted)
    assert not np.allclose(in_blocks(stirred), expected, rtol=1e-3)
