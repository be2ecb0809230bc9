"""A kernel gives what XLA gives, for each operation that it translates."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy import special

from jaxsim.backend.compilers import Compiler
from jaxsim.backend.kernels import FOR_A_THREAD, as_threads
from jaxsim.backend.llvm import LaneFunction
from jaxsim.backend.operations import Untranslatable
from jaxsim.backend.packing import rows_of

pytestmark = pytest.mark.usefixtures("host_kernels")

REALS = np.array([0, -0.0, 1, -1, 0.5, 2.5, -3.5, 0.1, 7, 3e9, -3e9, np.inf, -np.inf, np.nan])
WHOLES = np.array([0, 1, -1, 2, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31)], np.int32)
TABLE = np.linspace(0, 1, 100, dtype=np.float32) ** 2


def as_kernel(function, *rows, unrolling=FOR_A_THREAD):
    def thread(nothing, *own):
        return nothing, function(*own)

    return as_threads(Compiler.HOST, thread, 0, len(rows[0]), "test", unrolling)((), *rows)[1]


def as_lanes(lanes, function, *rows):
    types = rows_of(rows, [True] * len(rows))
    kernel = LaneFunction(function, jax.tree.structure(rows), types, lanes, "test")
    return kernel.traced(np.ones(len(rows[0]), bool), rows)


FORMS = {"thread": as_kernel, "one lane": partial(as_lanes, 1), "lanes": partial(as_lanes, 4)}
as_blocks = partial(as_kernel, unrolling=FOR_A_THREAD._replace(in_blocks=True))


def assert_same(functions, *rows, rtol=0.0, forms=FORMS):
    """They share one kernel, since each takes a moment to compile."""

    def everything(*own):
        return {name: function(*own) for name, function in functions.items()}

    expected = jax.jit(jax.vmap(everything))(*rows)
    for form in forms:
        found = jax.jit(partial(forms[form], everything))(*rows)
        for name in functions:
            ours, theirs = jax.tree.leaves(found[name]), jax.tree.leaves(expected[name])
            for x, y in zip(ours, theirs, strict=True):
                assert x.dtype == y.dtype, name
                np.testing.assert_allclose(x, y, rtol, rtol / 100, err_msg=f"{name} in {form}")


def pairs(values):
    return [each.ravel() for each in np.meshgrid(values, values)]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arithmetic(dtype):
    exact = named(jnp, "add subtract multiply divide maximum minimum fmod less equal copysign")
    unary = named(jnp, "abs floor ceil round sign sqrt square isfinite isnan negative trunc")
    unary |= {"whole": lambda a: a.astype(jnp.int32), "away": lax.round, "cube": lambda a: a**-3}
    library = named(jnp, "exp expm1 log log1p log2 log10 tanh arctan arcsinh cbrt")
    library |= {"logistic": jax.nn.sigmoid, "erf": lax.erf, "softplus": jax.nn.softplus}
    with jax.enable_x64(dtype == "float64"):
        values = REALS.astype(dtype)
        assert_same(exact, *pairs(values))
        assert_same(unary, values)
        assert_same(library, values, rtol=20 * np.finfo(dtype).eps)
        assert_same(named(jnp, "power arctan2"), *pairs(values), rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_derivatives(dtype):
    """JAX's rules for them bring in primitives of their own, which differ between its versions."""
    functions = named(jnp, "tanh arcsin arccos arctanh sinc") | named(lax, "lgamma erf_inv")
    slopes = {name: jax.grad(function) for name, function in functions.items()}
    with jax.enable_x64(dtype == "float64"):
        values = np.array([-7.3, -0.75, -0.2, 0.01, 0.3, 0.9, 2.5, 30, 1e4], dtype)
        slopes["tanh"] = lambda x: jax.grad(jnp.tanh)(jnp.clip(x, -1, 1))  # Its tail is rounding.
        slopes["sinc"] = lambda x: jax.grad(jnp.sinc)(jnp.clip(x, 0.2, 2.4))
        slopes["betaln"] = lambda x: jax.scipy.special.betaln(0.3 + jnp.clip(x, 0, 3), 2.5)
        assert_same(slopes, values, rtol=300 * np.finfo(dtype).eps)


def test_integers_wrap_and_shift_as_in_xla():
    names = "add sub mul div rem max shift_left shift_right_arithmetic shift_right_logical lt"
    for dtype in (np.int32, np.uint32, np.int8):
        assert_same(named(lax, f"{names} bitwise_xor"), *pairs(WHOLES.astype(dtype)))


def updated_in_a_loop(x, i):
    def turn(loop):
        return loop[0].at[loop[1] % len(x)].add(loop[0][0]), loop[1] + 1

    return lax.while_loop(lambda loop: loop[1] < i, turn, (x, 0))


def updated_if(x, i):
    return lax.cond(i % 2 == 0, lambda: x, lambda: updated_in_a_loop(x, i % 5)[0])


ON_ARRAYS = {
    "index": lambda x, i: (x[i], x.at[i].get(mode="fill"), x[jnp.array([i, 1 - i])]),
    "slices": lambda x, i: (lax.dynamic_slice(x, (i,), (3,)), x[::-2], jnp.roll(x, 2)),
    "update": lambda x, i: lax.dynamic_update_slice(2 * x, x[:2], (i,)),
    "scatter": lambda x, i: (x + 1).at[jnp.array([i, i, 0])].add(x[:3]),
    "extremes": lambda x, i: ((x + 1).at[i].min(0), (x + 1).at[jnp.array([0, i])].max(x[:2])),
    "subtraction": lambda x, i: (x + 1).at[jnp.array([i, 0])].subtract(x[:2]),
    "placement": lambda x, i: jax.checkpoint(jnp.negative)(jax.device_put(x)),
    "nothing": lambda x, i: (jnp.unstack(x[:0]), x[0]),
    "diagonal": lambda x, i: jnp.diagonal(x[:4].reshape(2, 2)),
    "reductions": lambda x, i: (x.sum(), x.max(), x.argmin(), (x > 0).any(), x[:4].cumsum()),
    "products": lambda x, i: x.reshape(2, -1) @ x.reshape(2, -1).T,
    "joined": lambda x, i: jnp.pad(jnp.concatenate([x, jnp.stack([x, -x])[i % 2]]), 2)[i + 3],
    "tables": lambda x, i: (jnp.interp(x[0], TABLE, TABLE[::-1]), jnp.searchsorted(TABLE, x[1])),
    "polynomial": lambda x, i: jnp.polyval(x[:3], x[3]),
    "branch": lambda x, i: lax.switch(i, [lambda: x.at[1].set(9), lambda: -x, lambda: x]),
    "loop": updated_in_a_loop,
    "loop of one lane": lambda x, i: jax.vmap(updated_in_a_loop)(x[None], i[None]),
    "scan": lambda x, i: lax.scan(lambda c, y: (c / 2 + y, c), x[0], x, reverse=True),
    "map": lambda x, i: lax.map(lambda y: lax.fori_loop(0, i % 3, lambda j, z: z + x[j], y), x),
    "read after an update": lambda x, i: (lambda y: (y.at[i].set(0).at[1].add(y[i]), y))(x * x),
    "update in a branch": lambda x, i: (lambda y: (updated_if(y, i), y))(x.at[i].add(1)),
    "nested loops": lambda x, i: lax.fori_loop(0, i % 4, lambda j, y: updated_if(y, i + j), x),
    "shifted in a loop": lambda x, i: lax.fori_loop(0, i % 7, lambda _, y: y[::-1] + y * 0.5, x),
    "running totals": lambda x, i: lax.cummax(x.reshape(2, -1), 1, reverse=True),
    "swap": lambda x, i: lax.fori_loop(0, i, lambda _, p: (p[1], p[0] + 1), (x, -x)),
}


@pytest.mark.parametrize("length", [6, 200], ids=["in registers", "in memory"])
def test_arrays_and_control_flow(length):
    indexes = np.array([0, 1, 2, 5, -1, -3, 6, 199, 500, -500], np.int32)
    values = np.random.default_rng(0).normal(0.3, size=(len(indexes), length)).astype(np.float32)
    forms = FORMS | ({"block": as_blocks} if length > 128 else {})
    assert_same(ON_ARRAYS, values, indexes, rtol=1e-4, forms=forms)


def test_an_operation_with_no_translation_is_named():
    with pytest.raises(Untranslatable, match="sort"):
        as_kernel(jnp.sort, np.ones((2, 3), np.float32))


def test_a_loop_whose_length_differs_among_lanes_is_refused():
    with pytest.raises(Untranslatable, match="length varies"):
        as_kernel(jax.vmap(updated_in_a_loop), np.ones((2, 2, 3)), np.ones((2, 2), np.int32))


@pytest.mark.parametrize(("dtype", "roundings"), [(np.float32, 3), (np.float64, 100)])
def test_the_functions_of_whole_vectors_are_accurate_over_their_range(dtype, roundings):
    near = np.geomspace(np.finfo(dtype).epsneg, 1, 3000)
    x = np.geomspace(2e-38, 3e38, 6000), np.r_[1 - near[:-1], 1 + near, 7]
    given = [*x, np.linspace(-87, 88.7, 6000), np.r_[1 - near, -near]]
    given = [each.astype(dtype) for each in given]

    def functions(a, b, c, d):
        return jnp.log(a), jnp.log(b), jnp.exp(c), lax.erf_inv(d)

    with jax.enable_x64(True):
        found = jax.jit(partial(as_lanes, 8, functions))(*given)
    references = (np.log, np.log, np.exp, special.erfinv)
    for values, x, reference in zip(found, given, references, strict=True):
        assert_allclose(values, reference(x.astype(float)), rtol=roundings * np.finfo(dtype).eps)
