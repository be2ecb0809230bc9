"""Agent updates a second in an exclusion walk under `shuffle`, and a tumour-immune ensemble.

python benchmarks/lattice.py              pinned to one core, against the peers that are installed
python benchmarks/lattice.py --no-peers   jaxsim alone, on the device that JAX finds
"""

import resource

import jax
import numpy as np
from processes import Benchmark, best_of, timed

import jaxsim as js
from jaxsim import lattice as lt

SIDE, AGENTS = 128, 128 * 128 // 2


def jaxsim_walk(side, agents):
    grid = lt.Grid((side, side), boundary="periodic")
    model = lt.Model(grid, {"walker": agents}, phases=[lt.Phase([lt.Move("walker", prob=1)])])
    replicates, steps = 16 if jax.default_backend() == "cpu" else 1024, 2_000_000 // agents

    def simulate(steps):
        run = js.simulate(model, [steps], key=jax.random.key(0), replicates=replicates)
        return np.asarray(run.events).sum(dtype=np.int64)

    first_call = timed(simulate, 1)[0]
    (seconds, hops), updates = best_of(simulate, steps), replicates * steps * agents
    return {"rate": updates / seconds, "hops": hops / updates, "first_call": first_call}


def numba_walk():
    import numba

    @numba.njit
    def simulate(steps, generator):
        sites, hops = generator.permutation(SIDE * SIDE)[:AGENTS], 0
        occupied = np.zeros(SIDE * SIDE, np.bool_)
        occupied[sites] = True
        for _ in range(steps):
            for index in range(AGENTS - 1, 0, -1):
                other = int(generator.random() * (index + 1))
                sites[index], sites[other] = sites[other], sites[index]
            for agent in range(AGENTS):
                here, direction = sites[agent], int(4 * generator.random())
                sign, across = 1 - 2 * (direction & 1), direction >> 1
                row, column = here // SIDE + sign * across, here % SIDE + sign * (1 - across)
                there = row % SIDE * SIDE + column % SIDE
                if not occupied[there]:
                    occupied[here], occupied[there], sites[agent] = False, True, there
                    hops += 1
        return hops

    seconds, hops = best_of(simulate, 4000, np.random.default_rng(0))
    return {"rate": 4000 * AGENTS / seconds, "hops": hops / (4000 * AGENTS)}


def mesa_walk():
    import mesa
    from mesa.discrete_space import CellAgent, OrthogonalVonNeumannGrid

    class Walker(CellAgent):
        hops = 0

        def step(self):
            target = self.cell.neighborhood.select_random_cell()
            if target.is_empty:
                self.cell = target
                self.hops += 1

    model = mesa.Model(rng=0)
    grid = OrthogonalVonNeumannGrid((SIDE, SIDE), torus=True, capacity=1, random=model.random)
    for cell in model.random.sample(list(grid.all_cells), AGENTS):
        Walker(model).cell = cell
    seconds, _ = best_of(lambda: [model.agents.shuffle_do("step") for _ in range(20)])
    hops = sum(agent.hops for agent in model.agents)
    return {"rate": 20 * AGENTS / seconds, "hops": hops / (60 * AGENTS)}


def tumor_immune():
    model = js.load("tumor_immune")
    times = np.arange(101) * model.dt
    seconds, run = timed(js.simulate, model, times, key=jax.random.key(0), replicates=1000)
    agents = sum(float(run.mean(kind).mean()) for kind in run.kinds)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, agents


def main():
    benchmark = Benchmark(__file__, __doc__, [jaxsim_walk, numba_walk, mesa_walk, tumor_immune])
    print("Millions of agent updates a second, warm, best of 3")

    def show(title, found, note):
        print(f"  {title:<30}{found['rate'] / 1e6:7.2f}  {note}; {found['hops']:.3f} of them hop")

    ours = benchmark.measure(jaxsim_walk, SIDE, AGENTS)
    show("jaxsim, half full", ours, f"first call {ours['first_call']:.1f} s")
    for peer, function in (("numba", numba_walk), ("mesa", mesa_walk)):
        if benchmark.has(peer):
            theirs = benchmark.measure(function)
            show(peer, theirs, f"jaxsim is {ours['rate'] / theirs['rate']:.2f} times as fast")
    for side, agents in ((405, 10 * AGENTS), (SIDE, 300), (1000, 300)):
        found = benchmark.measure(jaxsim_walk, side, agents)
        cost = ours["rate"] / found["rate"]
        show(
            f"{agents:,} agents on {side} x {side}",
            found,
            f"{cost:.2f} times the cost of an update",
        )
    seconds, gigabytes, agents = benchmark.measure(tumor_immune, cores=2)
    print(
        f"1,000 tumour-immune replicates of 100 steps, with {agents:,.0f} agents on average, on "
        f"two cores: {seconds:.0f} s, compiling included, and {gigabytes:.2f} GB at the peak."
    )


if __name__ == "__main__":
    main()
