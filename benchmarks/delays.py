"""Events a second on a telegraph gene whose transcripts mature after a fixed or a gamma delay.

python benchmarks/delays.py              pinned to one core, against the peers that are installed
python benchmarks/delays.py --no-peers   jaxsim alone, on the device that JAX finds
"""

import jax
import numpy as np
from processes import Benchmark, best_of, timed

import jaxsim as js

SWITCH, TRANSCRIBE, DECAY, DELAY, END = 0.5, 40.0, 0.2, 5.0, 200.0
TIMES, CAPACITY, SHAPE = np.linspace(0, END, 21), 512, 3.0


def jaxsim_rate(random, longer):
    """A delay and a run that are so many times `longer` have that many times as many pending."""
    delay = f"gamma({SHAPE}, {longer * DELAY / SHAPE})" if random else longer * DELAY
    model = js.Network(
        {"Off": 1, "On": 0, "M": 0},
        [
            js.Reaction("Off -> On", rate=SWITCH),
            js.Reaction("On -> Off", rate=SWITCH),
            js.Reaction("On -> On + M", rate=TRANSCRIBE, delay=delay, hold=False),
            js.Reaction("M ->", rate=DECAY),
        ],
    )
    replicates = (4096 if jax.default_backend() == "cpu" else 262_144) // min(longer, 8)

    def simulate(times):
        key, capacity = jax.random.key(0), longer * CAPACITY
        run = js.simulate(model, times, key=key, replicates=replicates, capacity=capacity)
        return jax.block_until_ready(run)

    first_call, _ = timed(simulate, TIMES * 1e-6)
    seconds, run = best_of(simulate, longer * TIMES)
    events = np.asarray(run.events)
    return {
        "rate": events.sum(dtype=np.int64) / seconds,
        "events": events.mean(),
        "final": float(run.mean("M")[-1]),
        "first_call": first_call,
    }


def numba_rate(events):
    import numba

    @numba.njit(fastmath=True)
    def simulate(replicates, generator):
        paths, ring = np.zeros((replicates, len(TIMES)), np.int32), np.zeros(CAPACITY)
        for replicate in range(replicates):
            now, gene, mature, head, tail, output = 0.0, 0, 0, 0, 0, 0
            while output < len(TIMES):
                before_decay = SWITCH + gene * TRANSCRIBE
                total = before_decay + mature * DECAY
                now += generator.standard_exponential() / total
                completes = head < tail and ring[head % CAPACITY] <= now
                if completes:
                    now = ring[head % CAPACITY]
                while output < len(TIMES) and TIMES[output] < now:
                    paths[replicate, output] = mature
                    output += 1
                if completes:
                    head, mature = head + 1, mature + 1
                    continue
                threshold = generator.random() * total
                if threshold < SWITCH:
                    gene = 1 - gene
                elif threshold < before_decay:
                    ring[tail % CAPACITY] = now + DELAY
                    tail += 1
                else:
                    mature -= 1
        return paths

    seconds, paths = best_of(simulate, 2048, np.random.default_rng(0))
    return {"rate": events * len(paths) / seconds, "final": paths[:, -1].mean()}


def numba_heap_rate(events):
    import numba

    @numba.njit(fastmath=True)
    def simulate(replicates, generator):
        paths, heap = np.zeros((replicates, len(TIMES)), np.int32), np.zeros(CAPACITY)
        for replicate in range(replicates):
            now, gene, mature, size, output = 0.0, 0, 0, 0, 0
            while output < len(TIMES):
                before_decay = SWITCH + gene * TRANSCRIBE
                total = before_decay + mature * DECAY
                now += generator.standard_exponential() / total
                completes = size > 0 and heap[0] <= now
                if completes:
                    now = heap[0]
                while output < len(TIMES) and TIMES[output] < now:
                    paths[replicate, output] = mature
                    output += 1
                if completes:
                    size, mature, hole = size - 1, mature + 1, 0
                    while 2 * hole + 1 < size:
                        child = 2 * hole + 1
                        child += child + 1 < size and heap[child + 1] < heap[child]
                        if heap[size] <= heap[child]:
                            break
                        heap[hole], hole = heap[child], child
                    heap[hole] = heap[size]
                    continue
                threshold = generator.random() * total
                if threshold < SWITCH:
                    gene = 1 - gene
                elif threshold < before_decay:
                    due, hole = now + generator.gamma(SHAPE, DELAY / SHAPE), size
                    while hole > 0 and due < heap[(hole - 1) // 2]:
                        heap[hole], hole = heap[(hole - 1) // 2], (hole - 1) // 2
                    heap[hole], size = due, size + 1
                else:
                    mature -= 1
        return paths

    seconds, paths = best_of(simulate, 2048, np.random.default_rng(0))
    return {"rate": events * len(paths) / seconds, "final": paths[:, -1].mean()}


def bioscrape_rate(events, random):
    from bioscrape.simulator import ArrayDelayQueue, DelaySSASimulator, ModelCSimInterface
    from bioscrape.types import Model

    later = ("fixed", [], ["M"], {"delay": DELAY})
    if random:
        later = ("gamma", [], ["M"], {"k": SHAPE, "theta": DELAY / SHAPE})
    model = Model(
        species=["Off", "On", "M"],
        reactions=[
            (["Off"], ["On"], "massaction", {"k": SWITCH}),
            (["On"], ["Off"], "massaction", {"k": SWITCH}),
            (["On"], ["On"], "massaction", {"k": TRANSCRIBE}, *later),
            (["M"], [], "massaction", {"k": DECAY}),
        ],
        initial_condition_dict={"Off": 1, "On": 0, "M": 0},
    )
    interface, simulator = ModelCSimInterface(model), DelaySSASimulator()
    interface.py_set_initial_time(0)
    column = model.get_species_index("M")

    def once():
        # It rounds completions to a grid, here a fiftieth of the delay, so it is not exact.
        queue = ArrayDelayQueue.setup_queue(4, 400 if random else 60, DELAY / 50)
        return simulator.py_delay_simulate(interface, queue, TIMES).py_get_result()[-1, column]

    seconds, finals = best_of(lambda: [once() for _ in range(200)])
    return {"rate": events * len(finals) / seconds, "final": np.mean(finals)}


def main():
    functions = [jaxsim_rate, numba_rate, numba_heap_rate, bioscrape_rate]
    benchmark = Benchmark(__file__, __doc__, functions)

    def show(title, found, note):
        print(f"  {title:<28}{found['rate'] / 1e6:>8.1f}  {note}; mean M {found['final']:.1f}")

    for random, loop in ((False, numba_rate), (True, numba_heap_rate)):
        print(f"A {'gamma' if random else 'fixed'} delay: millions of events a second, best of 3")
        ours, crowded = (benchmark.measure(jaxsim_rate, random, longer) for longer in (1, 10))
        show("jaxsim", ours, f"first call {ours['first_call']:.1f} s")
        cost = ours["rate"] / crowded["rate"]
        show("ten times as many pending", crowded, f"an event costs {cost:.2f} times as much")
        for peer, function, *more in (("numba", loop), ("bioscrape", bioscrape_rate, random)):
            if benchmark.has(peer):
                theirs = benchmark.measure(function, ours["events"], *more)
                show(peer, theirs, f"jaxsim is {ours['rate'] / theirs['rate']:.2f} times as fast")


if __name__ == "__main__":
    main()
