"""Events a second on a telegraph gene whose transcripts mature after a fixed delay.

python benchmarks/delays.py              pinned to one core, against the peers that are installed
python benchmarks/delays.py --no-peers   jaxsim alone, on the device that JAX finds
"""

import jax
import numpy as np
from processes import Benchmark, best_of, timed

import jaxsim as js

SWITCH, TRANSCRIBE, DECAY, DELAY, END = 0.5, 40.0, 0.2, 5.0, 200.0
TIMES, CAPACITY = np.linspace(0, END, 21), 512


def jaxsim_rate(capacity):
    model = js.Network(
        {"Off": 1, "On": 0, "M": 0},
        [
            js.Reaction("Off -> On", rate=SWITCH),
            js.Reaction("On -> Off", rate=SWITCH),
            js.Reaction("On -> On + M", rate=TRANSCRIBE, delay=DELAY, hold=False),
            js.Reaction("M ->", rate=DECAY),
        ],
    )
    replicates = 8192 if jax.default_backend() == "cpu" else 262_144

    def simulate(times):
        key = jax.random.key(0)
        run = js.simulate(model, times, key=key, replicates=replicates, capacity=capacity)
        return jax.block_until_ready(run)

    first_call, _ = timed(simulate, TIMES * 1e-6)
    seconds, run = best_of(simulate, TIMES)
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

    seconds, paths = best_of(simulate, 4096, np.random.default_rng(0))
    return {"rate": events * len(paths) / seconds, "final": paths[:, -1].mean()}


def bioscrape_rate(events):
    from bioscrape.simulator import ArrayDelayQueue, DelaySSASimulator, ModelCSimInterface
    from bioscrape.types import Model

    later = ("fixed", [], ["M"], {"delay": DELAY})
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
        queue = ArrayDelayQueue.setup_queue(4, 60, DELAY / 50)
        return simulator.py_delay_simulate(interface, queue, TIMES).py_get_result()[-1, column]

    seconds, finals = best_of(lambda: [once() for _ in range(1000)])
    return {"rate": events * len(finals) / seconds, "final": np.mean(finals)}


def main():
    benchmark = Benchmark(__file__, __doc__, [jaxsim_rate, numba_rate, bioscrape_rate])
    print("Millions of events a second, warm, best of 3")
    ours = benchmark.measure(jaxsim_rate, CAPACITY)

    def show(title, found, note):
        print(f"  {title:<24}{found['rate'] / 1e6:>8.1f}  {note}; mean M {found['final']:.1f}")

    show("jaxsim", ours, f"first call {ours['first_call']:.1f} s")
    roomy = benchmark.measure(jaxsim_rate, 10 * CAPACITY)
    show("ten times the capacity", roomy, f"{ours['rate'] / roomy['rate']:.2f} times the time")
    for peer, function in (("numba", numba_rate), ("bioscrape", bioscrape_rate)):
        if benchmark.has(peer):
            theirs = benchmark.measure(function, ours["events"])
            show(peer, theirs, f"jaxsim is {ours['rate'] / theirs['rate']:.1f} times as fast")


if __name__ == "__main__":
    main()
