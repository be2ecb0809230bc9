"""Fits of published PEtab problems, beside AMICI with pyPESTO and Fides, from the same starts.

FOLDER holds the problems of the PEtab benchmark collection. Both sides have two cores, and AMICI
keeps its compiled models in the temporary folder `jaxsim-amici`; delete that to time its import.
"""

import logging
import multiprocessing
import tempfile
import warnings
from pathlib import Path

import numpy as np
from processes import Benchmark, timed

STARTS = {"Boehm": 32, "Crauste": 16, "Fujita": 32, "Brannmark": 16, "Zheng": 8}
AS_GOOD = 0.1  # of the log-likelihood
_PROBLEM = None


def shares(name, size):
    """Where each start lies between the bounds, on the parameters' scales."""
    return np.random.default_rng(0).uniform(size=(STARTS[name], size))


def first_gradient(path):
    import jax

    import jaxsim as js

    def run():
        problem = js.load_petab(path)
        return jax.block_until_ready(jax.grad(problem.loglik)(problem.params))

    jax.config.update("jax_enable_x64", True)
    return timed(run)[0]


def jaxsim_fit(name, path):
    import jaxsim as js
    from jaxsim.fitting.search import search
    from jaxsim.fitting.surface import Surface
    from jaxsim.petab.problem import MAX_STEPS_IN_A_FIT

    problem = js.load_petab(path, rtol=1e-7)  # as the command does
    points = shares(name, len(problem.params))
    surface = Surface(problem._likelihood.within(MAX_STEPS_IN_A_FIT), problem._bounds, len(points))
    compiling = timed(surface.at, points[:1])[0]
    seconds, found = timed(search, surface, points, 1000)
    return {"first": compiling, "seconds": seconds, "values": [x.best.value / 2 for x in found]}


def amici_problem(name, path):
    from pypesto.petab import PetabImporter

    logging.disable()
    warnings.simplefilter("ignore")
    folder = Path(tempfile.gettempdir(), "jaxsim-amici", name)
    importer = PetabImporter.from_yaml(path, output_folder=str(folder), model_name=name)
    return importer.create_problem(verbose=False)


def amici_import(name, path):
    return timed(amici_problem, name, path)[0]


def _one_start(point):
    import pypesto.optimize

    _PROBLEM.set_x_guesses([_PROBLEM.get_full_vector(point, _PROBLEM.x_fixed_vals)])
    optimizer = pypesto.optimize.FidesOptimizer(verbose=logging.CRITICAL)
    found = pypesto.optimize.minimize(_PROBLEM, optimizer, 1, progress_bar=False)
    return float(np.nan_to_num(found.optimize_result.fval[0], nan=np.inf, posinf=np.inf))


def amici_fit(name, path):
    """By forking, since pyPESTO's own engine needs an AMICI that was built with HDF5."""
    import pypesto.optimize  # noqa: F401

    global _PROBLEM
    problem = _PROBLEM = amici_problem(name, path)
    points = problem.lb + (problem.ub - problem.lb) * shares(name, problem.dim)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        seconds, values = timed(pool.map, _one_start, points, 1)
    return {"seconds": seconds, "values": values}


def main():
    functions = [first_gradient, jaxsim_fit, amici_import, amici_fit]
    benchmark = Benchmark(__file__, __doc__, functions, "FOLDER", list(range(len(STARTS))))
    for name in np.take(list(STARTS), benchmark.numbers).tolist():
        folder = next(Path(benchmark.path).glob(f"{name}_*"))
        path = str(folder / f"{folder.name}.yaml")
        firsts = {"jaxsim": benchmark.measure(first_gradient, path, cores=2)}
        fits = {"jaxsim": benchmark.measure(jaxsim_fit, name, path, cores=2)}
        if benchmark.has("pypesto"):
            firsts["AMICI"] = benchmark.measure(amici_import, name, path, cores=2)
            fits["AMICI"] = benchmark.measure(amici_fit, name, path, cores=2)
        best = min(min(each["values"]) for each in fits.values())
        for tool, found in fits.items():
            values = np.sort(found["values"])
            print(
                f"{name:<10}{tool:<7}{firsts[tool]:5.1f} s to start, "
                f"{len(values) / found['seconds']:6.2f} starts a second, "
                f"{np.sum(values < best + AS_GOOD)} of {len(values)} at the best, {best:.2f}; "
                f"its own best {values[0]:.2f} and median {np.median(values):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
