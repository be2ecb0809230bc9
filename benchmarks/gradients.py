"""What a gradient by many parameters costs, in solves. Both are under `jit`, in double precision.

python benchmarks/gradients.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from processes import Benchmark, best_of, timed

import jaxsim as js

jax.config.update("jax_enable_x64", True)
RNG = np.random.default_rng(0)


def neural(width):
    """Two states, whose rates are a network of their present and delayed values."""
    params = {
        "w1": RNG.normal(size=(width, 4)) / 2,
        "w2": RNG.normal(size=(width, width)) / width**0.5,
        "w3": RNG.normal(size=(2, width)) / width**0.5,
        "tau": 1.0,
    }

    def rhs(t, y, past, p):
        hidden = jnp.tanh(p["w1"] @ jnp.concatenate([y["x"], past(p["tau"])["x"]]))
        return {"x": p["w3"] @ jnp.tanh(p["w2"] @ hidden) - 0.1 * y["x"]}

    return js.DDE(rhs, history={"x": np.array([1, -0.5])}, params=params)


def coupled(size):
    """So many states, each driven by the past of all."""
    return js.DDE(
        lambda t, y, past, p: {"x": p["w"] @ jnp.tanh(past(1)["x"]) - y["x"]},
        history={"x": RNG.normal(size=size)},
        params={"w": 1.4 * RNG.normal(size=(size, size)) / size**0.5},
    )


def cost(kind, size):
    model = {"neural": neural, "coupled": coupled}[kind](size)
    params = jax.tree.map(jnp.asarray, dict(model.params))

    def loss(params):
        found = js.solve(model, np.linspace(0, 20, 101), params=params, method="explicit")
        return (found["x"] ** 2).sum()

    found = {"parameters": sum(each.size for each in params.values())}
    for name, function in (("solve", loss), ("gradient", jax.grad(loss))):
        found["compiling"], run = timed(lambda f=function: jax.jit(f).lower(params).compile())
        found[name] = best_of(lambda f=run: jax.block_until_ready(f(params)), repeats=10)[0]
    return found | {"bytes": run.memory_analysis().temp_size_in_bytes}


def main():
    benchmark = Benchmark(__file__, __doc__, [cost])
    for kind, size in (("neural", 60), ("neural", 200), ("coupled", 50)):
        found = benchmark.measure(cost, kind, size)
        print(
            f"{kind}, {found['parameters']:,} parameters: "
            f"a solve takes {found['solve'] * 1e3:.1f} ms, "
            f"and a gradient {found['gradient'] / found['solve']:.1f} solves. "
            f"It compiles in {found['compiling']:.0f} s, and needs {found['bytes'] / 1e6:.0f} MB."
        )


if __name__ == "__main__":
    main()
