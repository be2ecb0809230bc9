"""`jax.vmap` over calls of one replicate, against one call for all the replicates.

python benchmarks/vmap.py              on one core, and then on two
python benchmarks/vmap.py --no-peers   on the device that JAX finds
"""

import jax
import numpy as np
from processes import Benchmark, best_of

import jaxsim as js

# End time, output times and replicates.
WORKLOADS = {"vilar": (50, 51, 1024), "sir": (500, 101, 2048), "telegraph": (2000, 21, 4096)}


def seconds(name):
    until, points, replicates = WORKLOADS[name]
    model, times, key = js.load(name), np.linspace(0, until, points), jax.random.key(0)
    keys = jax.random.split(key, replicates)
    mapped = jax.vmap(lambda key: js.simulate(model, times, key=key))
    jitted = jax.jit(mapped)
    calls = [
        lambda: js.simulate(model, times, key=key, replicates=replicates),
        lambda: mapped(keys),
        lambda: jitted(keys),
    ]
    return [best_of(lambda f=f: jax.block_until_ready(f()), repeats=4)[0] for f in calls]


def main():
    benchmark = Benchmark(__file__, __doc__, [seconds])
    print("Speed as a share of the plain call's: vmap, and jit of vmap")
    for cores in (1,) if benchmark.alone else (1, 2):
        for name in WORKLOADS:
            plain, *others = benchmark.measure(seconds, name, cores=cores)
            shares = "".join(f"{plain / each:7.2f}" for each in others)
            print(f"  {name:<10} on {cores} core{'s' if cores > 1 else ' '}{shares}", flush=True)


if __name__ == "__main__":
    main()
