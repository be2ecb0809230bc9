"""Seconds of a first call in a fresh process on two cores, with an empty cache and a full one.

Importing and building the model are not counted.
"""

import tempfile

import numpy as np
from processes import Benchmark, timed

FORMS = ("{v} * {x} / (5 + {x})", "{v} * {x}^2 / (9 + {x}^2)", "{v} * {x} / (1 + {y} / 30)")


def chain(size, delayed):
    import jaxsim as js

    def reaction(i):
        x, y, number = f"S{i}", f"S{(i + 1) % size}", 1 + i / size
        if delayed:
            return js.Reaction(f"{x} -> {y}", rate=1, delay=number)
        return js.Reaction(f"{x} -> {y}", propensity=FORMS[i % 3].format(v=number, x=x, y=y))

    return js.Network({f"S{i}": 20 + i % 5 for i in range(size)}, [*map(reaction, range(size))])


def simulation(size, delayed, save_state=False):
    import jax

    import jaxsim as js

    model, options = chain(size, delayed), {"replicates": 64, "save_state": save_state}
    return lambda: js.simulate(model, [3], key=jax.random.key(0), **options)["S0"]


def solution(size, delayed):
    import jaxsim as js

    model = chain(size, delayed)
    return lambda: js.solve(model, np.linspace(0, 3, 11))["S0"]


def columns():
    import jaxsim as js

    found = js.solve(chain(100, False), np.linspace(0, 3, 11))
    return lambda: [found[name] for name in found.names]


def gradient(path, jitted):
    import jax

    import jaxsim as js

    jax.config.update("jax_enable_x64", True)
    model = js.load(path)
    rates = {name: float(value) for name, value in model.params.items() if name.startswith("k")}

    def total(rates):
        given = rates | {"insulin_dose_1": 100}
        return js.solve(model, np.linspace(0, 30, 31), params=given)["IRSiP"].sum()

    return lambda: (jax.jit(jax.grad(total)) if jitted else jax.grad(total))(rates)


def first_call(folder, name, *arguments):
    import jax

    import jaxsim as js

    jax.config.update("jax_enable_compilation_cache", True)
    js.enable_cache(folder)
    call = globals()[name](*arguments)
    return timed(lambda: jax.block_until_ready(call()))[0]


def main():
    benchmark = Benchmark(__file__, __doc__, [first_call], path="the SBML of Brannmark et al. 2010")
    for title, *work in (
        ("simulate, 3 laws", "simulation", 3, False),
        ("simulate, 100 laws", "simulation", 100, False),
        ("simulate, 1,000 laws", "simulation", 1000, False),
        ("simulate, 100 delays", "simulation", 100, True),
        ("the same with save_state", "simulation", 100, True, True),
        ("solve, 100 laws", "solution", 100, False),
        ("solve, 1,000 laws", "solution", 1000, False),
        ("solve, 100 delays", "solution", 100, True),
        ("reading 100 columns", "columns"),
        ("a gradient", "gradient", benchmark.path, False),
        ("the same under jit", "gradient", benchmark.path, True),
    ):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (benchmark.measure(first_call, folder, *work, cores=2) for _ in range(2))
        print(f"{title:<26}{cold:6.2f} s, and {warm:5.2f} s in a second process", flush=True)


if __name__ == "__main__":
    main()
