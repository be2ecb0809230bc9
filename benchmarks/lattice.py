"""Lattices: exclusion walks beside numba loops, how costs grow, and what saving costs.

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


def walk(side, agents, schedule="shuffle"):
    move = lt.Move("walker", **{"rate" if schedule == "continuous" else "prob": 1})
    grid = lt.Grid((side, side), boundary="periodic")
    return lt.Model(grid, {"walker": agents}, phases=[lt.Phase([move], schedule=schedule)])


def jaxsim_walk(side, agents, schedule="shuffle"):
    model = walk(side, agents, schedule)
    replicates, steps = 4 if jax.default_backend() == "cpu" else 1024, 4_000_000 // agents

    def simulate(steps):
        run = js.simulate(model, [steps], key=jax.random.key(0), replicates=replicates)
        return np.asarray(run.events).sum(dtype=np.int64)

    first_call = timed(simulate, 1)[0]
    (seconds, hops), updates = best_of(simulate, steps), replicates * steps * agents
    return {"rate": updates / seconds, "hops": hops / updates, "first_call": first_call}


def field_steps(sides):
    """Seconds for a site's step, with agents on a tenth of the sites that take up or secrete."""
    laws = {
        "uptake": {"uptake": {"cell": 0.2}, "boundary": 1, "initial": 1},
        "secretion": {"secretion": {"cell": 1}, "decay": 0.1},
    }

    def cost(side, law):
        cells = np.random.default_rng(0).random((side, side)) < 0.1
        fields = {"c": lt.Field(diffusion=2, **law)}
        model = lt.Model(lt.Grid((side, side)), {"cell": cells}, fields=fields)
        steps = max(2**22 // side**2, 4)

        def simulate(steps):
            return js.simulate(model, [steps], key=jax.random.key(0)).status.block_until_ready()

        simulate(0)
        start, whole = (best_of(simulate, each, repeats=2)[0] for each in (0, steps))
        return (whole - start) / steps / side**2

    return {name: [cost(side, law) for side in sides] for name, law in laws.items()}


def saving():
    """Seconds for a walk with an output at every step."""
    model, times = walk(SIDE, AGENTS), np.arange(101)

    def simulate(save):
        return jax.block_until_ready(
            js.simulate(model, times, key=jax.random.key(0), replicates=8, save=save)
        )

    seconds = {save: best_of(simulate, save, repeats=3)[0] for save in ("grids", "agents")}
    return seconds | {"table": best_of(simulate("agents").tracks)[0]}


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

    seconds, hops = best_of(simulate, 2000, np.random.default_rng(0))
    return {"rate": 2000 * AGENTS / seconds, "hops": hops / (2000 * AGENTS)}


def numba_continuous():
    import numba

    @numba.njit
    def simulate(until, generator):
        sites, hops = generator.permutation(SIDE * SIDE)[:AGENTS], 0
        occupied = np.zeros(SIDE * SIDE, np.bool_)
        occupied[sites] = True
        time = generator.standard_exponential() / AGENTS
        while time < until:
            agent, direction = int(AGENTS * generator.random()), int(4 * generator.random())
            here, sign, across = sites[agent], 1 - 2 * (direction & 1), direction >> 1
            row, column = here // SIDE + sign * across, here % SIDE + sign * (1 - across)
            there = row % SIDE * SIDE + column % SIDE
            if not occupied[there]:
                occupied[here], occupied[there], sites[agent] = False, True, there
                hops += 1
            time += generator.standard_exponential() / AGENTS
        return hops

    seconds, hops = best_of(simulate, 2000, np.random.default_rng(0))
    return {"rate": 2000 * AGENTS / seconds, "hops": hops / (2000 * AGENTS)}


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
    seconds, run = timed(js.simulate, model, times, key=jax.random.key(0), replicates=50)
    agents = sum(float(run.mean(kind).mean()) for kind in run.kinds)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, agents


def main():
    functions = [jaxsim_walk, numba_walk, numba_continuous, mesa_walk]
    benchmark = Benchmark(__file__, __doc__, [*functions, field_steps, saving, tumor_immune])
    print("Millions of agent updates a second, warm, best of 3")

    def show(title, found, note):
        print(f"  {title:<30}{found['rate'] / 1e6:7.2f}  {note}; {found['hops']:.3f} of them hop")

    def compare(schedule, peers):
        ours = benchmark.measure(jaxsim_walk, SIDE, AGENTS, schedule)
        show(f"jaxsim, {schedule}, half full", ours, f"first call {ours['first_call']:.1f} s")
        for peer in filter(benchmark.has, peers):
            theirs = benchmark.measure(peers[peer])
            show(peer, theirs, f"jaxsim is {ours['rate'] / theirs['rate']:.2f} times as fast")
        return ours

    ours = compare("shuffle", {"numba": numba_walk, "mesa": mesa_walk})
    for side, agents in ((405, 10 * AGENTS), (1000, 300)):
        found = benchmark.measure(jaxsim_walk, side, agents)
        cost = ours["rate"] / found["rate"] * agents / AGENTS
        note = f"{agents / AGENTS:.2g} times the agents cost {cost:.3g} times as much"
        show(f"{agents:,} agents on {side} x {side}", found, note)
    compare("continuous", {"numba": numba_continuous})

    sides = [128, 512, 2048]
    print(f"Nanoseconds a site for a field's step with D dt = 2, on squares of sides {sides}")
    for name, costs in benchmark.measure(field_steps, sides).items():
        each = "".join(f"{1e9 * cost:7.1f}" for cost in costs)
        print(
            f"  {name:<16}{each}  the largest costs {costs[-1] / costs[0]:.2f} times the smallest"
        )

    seconds = benchmark.measure(saving)
    saved, table = (seconds[name] / seconds["grids"] for name in ("agents", "table"))
    print(
        f"With an output at every step, saving agents costs {saved:.2f} times what grids do, and "
        f"{saved + table:.2f} with the table of tracks made."
    )
    seconds, gigabytes, agents = benchmark.measure(tumor_immune, cores=2)
    print(
        f"50 tumour-immune replicates of 100 steps, with {agents:,.0f} agents on average, on "
        f"two cores: {seconds:.0f} s, compiling included, and {gigabytes:.2f} GB at the peak."
    )


if __name__ == "__main__":
    main()
