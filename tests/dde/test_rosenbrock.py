"""The Rosenbrock method, its sparse Jacobian, and members that share a CPU's vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm

import jaxsim as js
from jaxsim.backend import llvm
from jaxsim.dde.equations.sparsity import take
from jaxsim.dde.solver.jacobian import sparse_jacobian
from jaxsim.results.status import Status

# Whatever the rate, y = sin t, to which it returns at that rate.
RELAXING = js.DDE(
    lambda t, y, past, p: {"y": p["rate"] * (jnp.sin(t) ** 3 - y["y"] ** 3) + jnp.cos(t)},
    history={"y": 0},
    params={"rate": 1.0},
)
LINEAR = js.DDE(
    lambda t, y, past, p: {"y": p["a"] @ y["y"]}, history={"y": np.ones(2)}, params={"a": np.eye(2)}
)


def test_it_has_order_five_at_the_ends_of_steps_and_four_between():
    times = np.linspace(0, 4, 641)
    ends, between = [], []
    for size in (0.05, 0.025):
        found = js.solve(RELAXING, times, method="stiff", rtol=0.1, max_step=size)["y"]
        ends.append(abs(found[-1] - np.sin(4)))
        between.append(np.abs(found - np.sin(times)).max())
    assert np.log2(ends[0] / ends[1]) > 4.7
    assert np.log2(between[0] / between[1]) > 4.5  # The local error of an interpolant of order 4.


@pytest.mark.parametrize("rtol", [1e-4, 1e-8])
def test_outputs_between_long_stiff_steps_are_as_right_as_their_ends(rtol):
    model = js.DDE(
        lambda t, y, past, p: {
            "s": 1.0,
            "y": p["rate"] * (jnp.exp(-y["s"]) - y["y"]) - jnp.exp(-y["s"]),
        },
        history={"s": 0, "y": 1},
        params={"rate": 1.0},
    )
    times, rates = np.linspace(0, 3, 300), np.logspace(0, 12, 7)
    found = js.solve(model, times, params={"rate": rates}, method="stiff", rtol=rtol)
    assert_allclose(found["y"], np.tile(np.exp(-times), (7, 1)), rtol=5 * rtol)


def test_a_wrong_jacobian_costs_steps_and_not_accuracy():
    def rhs(t, y, past, p):
        return {"y": -3 * jax.lax.stop_gradient(y["y"]) + y["y"]}

    found = js.solve(js.DDE(rhs, history={"y": 1}), [1], method="stiff", rtol=1e-6)
    assert_allclose(found["y"], np.exp(-2), rtol=1e-4)


def test_a_member_that_fails_or_meets_a_small_pivot_leaves_the_others_alone():
    # The first step is 1e-4 of the span, so that 1 - gamma h a is zero or nearly.
    critical = 1 / (0.21193756319429014 * 1e-4)
    usual = np.array([[-1e5, 1], [1e5, -2]])
    pivotless = [
        [[a, -4 * critical], [4 * critical, -3 * critical]] for a in (critical, critical + 1e-3)
    ]
    matrices = np.array(
        [usual, *pivotless, [[np.nan, 0], [0, 1]], np.zeros((2, 2)), 1e3 * np.eye(2), usual]
    )
    times = [1e-5, 1e-4, 1]
    found = js.solve(LINEAR, times, params={"a": matrices}, method="stiff", throw=False)
    assert found.status.tolist() == [0, 0, 0, Status.BLOW_UP, 0, Status.BLOW_UP, 0]
    for member in (0, 1, 2, 4):
        expected = [expm(t * matrices[member]).sum(1) for t in times]
        assert_allclose(found["y"][member], expected, rtol=1e-6, atol=1e-10)
    assert np.isnan(found["y"][3::2, -1]).all()
    alike = js.solve(LINEAR, times, params={"a": [usual] * 3}, method="stiff")
    assert_array_equal(found["y"][::6], alike["y"][:2])


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["forward", "reverse"])
def test_a_large_network_has_the_gradient_of_its_matrix_exponential(gradient):
    size, rates = 24, np.logspace(-1, 5, 24)
    reactions = [js.Reaction(f"S{i} -> S{(i + 7) % size}", rate=f"k{i}") for i in range(size)]
    species = {f"S{i}": i % 3 for i in range(size)}
    model = js.Network(species, reactions, {f"k{i}": 1 for i in range(size)})

    def solved(rates):
        params = {f"k{i}": rates[i] for i in range(size)}
        return js.solve(model, [2], params=params, gradient=gradient)["S1"][0]

    def exact(rates):
        matrix = jnp.roll(jnp.diag(rates), 7, 0) - jnp.diag(rates)
        return (jax.scipy.linalg.expm(2 * matrix, max_squarings=30) @ (jnp.arange(size) % 3))[1]

    found, expected = (rates * jax.grad(each)(jnp.array(rates)) for each in (solved, exact))
    assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_a_power_of_a_state_that_starts_at_zero_has_a_gradient():
    def rhs(t, y, past, p):
        return {"x": p["k"], "y": y["x"] ** p["n"]}

    model = js.DDE(rhs, history={"x": 0, "y": 0}, params={"k": 1.0, "n": 1.0})

    def final(k, n):
        return js.solve(model, [1], params={"k": k, "n": n}, method="stiff")["y"][0]

    powers = jnp.array([0.5, 1, 1.5, 2])
    assert_allclose(jax.vmap(jax.grad(final), (None, 0))(1.0, powers), powers / (powers + 1), 1e-5)


FUNCTIONS = {
    "scalars": lambda y: jnp.stack([y[0] * y[1] / (1 + y[0]), jnp.exp(y[2]) - y[0], 2.0]),
    "stencil": lambda y: jnp.pad(y, 1)[2:] - 2 * y**2 + jnp.roll(y, 2) * y[0],
    "tables": lambda y: (take(y * y[::-1], np.array([[0, 3, 3], [5, 1, 0]])) * 3.0).sum(1),
    "choices": lambda y: jnp.where(y > 0.5, y * y.sum(), jnp.maximum(-y, y[1])),
    "outer": lambda y: (y[:, None] * y[None, :3]).T.reshape(2, -1).sum(0),
    "constant": lambda y: jnp.ones(2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_sparse_jacobian_is_that_of_forward_mode(name):
    @jax.jit
    def both(point):
        expected = jax.jacfwd(FUNCTIONS[name])(point)
        rows, columns, values = sparse_jacobian(FUNCTIONS[name], point)
        return jnp.zeros_like(expected).at[rows, columns].add(values), expected

    assert_allclose(*both(np.random.default_rng(0).random(6)), atol=1e-14)


def test_a_function_with_a_loop_has_no_sparse_jacobian():
    def looped(y):
        return jax.lax.fori_loop(0, 2, lambda _, x: x * x, y)

    assert jax.jit(lambda y: sparse_jacobian(looped, y))(np.ones(3)) is None


@pytest.mark.xla
def test_equations_with_no_kernel_are_left_to_xla():
    def rhs(t, y, past, p):
        return {"y": p["rate"] * (jnp.exp(1j * t).real - y["y"]) - jnp.sin(t)}

    model = js.DDE(rhs, history={"y": 1}, params={"rate": 1.0})
    found = js.solve(model, [1], params={"rate": [1, 1e3, 1e9]}, method="stiff", rtol=1e-6)
    assert_allclose(found["y"], np.cos(1), rtol=1e-5)


@pytest.mark.xla
@pytest.mark.parametrize(
    ("triple", "processor", "register"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", ".2d"),
        ("x86_64-unknown-linux-gnu", "haswell", "ymm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "zmm"),
    ],
)
def test_the_kernel_is_vector_code_for_other_processors(triple, processor, register, monkeypatch):
    from llvmlite import binding

    from jaxsim.dde import jobs

    kernels, make = [], jobs._kernel
    monkeypatch.setattr(jobs, "vector_lanes", lambda: 8 if register == "zmm" else 4)
    monkeypatch.setattr(jobs, "_kernel", lambda *x: kernels.append(make(*x)) or kernels[-1])
    found = js.solve(LINEAR, [1], params={"a": [-np.eye(2)] * 9}, method="stiff")
    assert_allclose(found["y"], np.exp(-1), rtol=1e-7)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(processor, opt=1)
    except RuntimeError:
        pytest.skip("this build of llvmlite has no code generator for that processor")
    assert register in machine.emit_assembly(llvm.optimised(kernels[0].kernel(), machine))
