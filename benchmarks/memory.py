"""Peak memory at 100,000 and at 1,000,000 replicates, each in a fresh process on two cores."""

import resource
import time

from processes import Benchmark

SIZES = (100_000, 1_000_000)


def peak(function, replicates):
    began = time.perf_counter()
    note = function(replicates)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return {"megabytes": megabytes, "seconds": time.perf_counter() - began, "note": note}


def moments(replicates):
    import jax
    import numpy as np

    import jaxsim as js

    def run(replicates):
        model, times = js.load("birth_death"), np.linspace(0, 50, 51)
        (name,) = model.species
        options = {"save": "moments", "histograms": {name: 200}}
        js.simulate(model, times, key=jax.random.key(0), replicates=replicates, **options).std(name)

    return peak(run, replicates)


def validation(replicates, folder):
    import jax

    from jaxsim.validation import validate

    def run(replicates):
        report = validate(folder, key=jax.random.key(0), replicates=replicates)
        return report.summary() if report.passed else str(report)

    return peak(run, replicates)


def main():
    benchmark = Benchmark(
        __file__,
        __doc__,
        [moments, validation],
        path='a case or a folder of cases for jaxsim validate, or "builtin"',
    )
    folder = None if benchmark.path == "builtin" else benchmark.path
    for title, function, *more in (('save="moments"', moments), ("validate", validation, folder)):
        few, many = (benchmark.measure(function, size, *more, cores=2) for size in SIZES)
        for size, found in zip(SIZES, (few, many), strict=True):
            print(f"{title:<15}{size:>10,}: {found['megabytes']:5.0f} MB, {found['seconds']:.0f} s")
            if found["note"]:
                print(found["note"])
        print(f"{title:<15} ratio of peaks: {many['megabytes'] / few['megabytes']:.2f}", flush=True)


if __name__ == "__main__":
    main()
