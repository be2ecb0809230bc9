"""Events a second of jaxsim and of other exact simulators, on three models.

python benchmarks/ssa.py              pinned to one core, against the peers that are installed
python benchmarks/ssa.py --no-peers   jaxsim alone, on the device that JAX finds
"""

import argparse
import importlib.util
import json

import jax
import numpy as np
from peers import PEERS
from processes import available_cores, measure, processor, timed

import jaxsim as js

# End time, output times, replicates on a CPU, replicates on an accelerator.
WORKLOADS = {
    "vilar": (200, 201, 1024, 65_536),
    "birth_death": (50, 51, 4096, 524_288),
    "sir": (500, 101, 8192, 524_288),
}
PEER_SECONDS = 1.0


def set_up(name):
    until, points, *_ = WORKLOADS[name]
    return js.load(name), np.linspace(0, until, points)


def measure_jaxsim(name, scale, repeats):
    model, times = set_up(name)
    device = jax.devices()[0]
    replicates = max(2, round(scale * WORKLOADS[name][2 if device.platform == "cpu" else 3]))
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compilations.append(event.endswith("backend_compile_duration"))
    )

    def simulate(times, replicates, seed=0, **options):
        run = js.simulate(model, times, key=jax.random.key(seed), replicates=replicates, **options)
        return jax.block_until_ready(run)

    def best(replicates):
        rates = []
        for seed in range(repeats):
            seconds, run = timed(simulate, times, replicates, seed)
            rates.append(np.asarray(run.events).sum(dtype=np.int64) / seconds)
        return max(rates), run

    # The same shapes with almost no events, so that nearly all of the time is compilation.
    instant = times * 1e-6
    first_call, _ = timed(simulate, instant, replicates)
    if not any(compilations):
        raise RuntimeError("JAX reported no compilation, so compilations cannot be counted")
    rate, run = best(replicates)
    compilations.clear()
    changed = {parameter: 1.01 * value for parameter, value in model.params.items()}
    simulate(instant, replicates, seed=repeats, params=changed)
    recompilations = sum(compilations)
    simulate(instant, 1)
    return {
        "device": f"{jax.device_count()} x {device.device_kind}",
        "replicates": replicates,
        "rate": rate,
        "rate_alone": best(1)[0],
        "first_call": first_call,
        "recompilations": recompilations,
        "events": np.asarray(run.events).mean(),
        "species": run.species[-1],
        "final": np.asarray(run[run.species[-1]][:, -1]).mean(),
    }


def measure_peer(name, scale, repeats, peer, events):
    """Peers do not count their events. The process is the same, so jaxsim's mean is used."""
    rates, finals = [], []
    for runner in PEERS[peer][1](*set_up(name)):
        runner(1)
        replicates = max(2, round(scale * PEER_SECONDS * 3 / timed(runner, 3)[0]))
        for _ in range(repeats):
            seconds, final = timed(runner, replicates)
            rates.append(replicates * events / seconds)
            finals.extend(counts[-1] for counts in final)
    return {"replicates": replicates, "rate": max(rates), "final": float(np.mean(finals))}


def print_row(title, rate, note=""):
    print(f"  {title:<24}{rate / 1e6:>10.1f}  {note}".rstrip(), flush=True)


def report(request, peers, pinned):
    ours = measure(__file__, request, cores=1 if pinned else None)
    print(
        f"\n{request['name']}: {ours['replicates']:,} replicates of {ours['events']:,.0f} events, "
        f"mean final {ours['species']} {ours['final']:,.0f}"
    )
    print_row("jaxsim, one core" if pinned else "jaxsim", ours["rate"], f"on {ours['device']}")
    if pinned and len(available_cores()) > 1:
        rate = measure(__file__, request, cores=2)["rate"]
        print_row("jaxsim, two cores", rate, f"{rate / ours['rate']:.2f} times one core")
    print_row("jaxsim, one replicate", ours["rate_alone"])
    for peer in peers:
        theirs = measure(__file__, {**request, "peer": peer, "events": ours["events"]}, cores=1)
        print_row(
            PEERS[peer][0],
            theirs["rate"],
            f"jaxsim is {ours['rate'] / theirs['rate']:.1f} times as fast "
            f"({theirs['replicates']:,} replicates, mean final {theirs['final']:,.0f})",
        )
    print(
        f"  First call: {ours['first_call']:.2f} s. "
        f"Compilations for new parameters and a new key: {ours['recompilations']}."
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--no-peers", action="store_true", help="jaxsim alone, not pinned")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the replicates")
    parser.add_argument("--repeats", type=int, default=3, help="the best of these is reported")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if request := arguments.worker:
        print(json.dumps((measure_peer if "peer" in request else measure_jaxsim)(**request)))
        return
    print(f"jaxsim {js.__version__}, JAX {jax.__version__}, {processor()}")
    print(f"Millions of events a second, warm, best of {arguments.repeats}")
    peers = []
    for peer in () if arguments.no_peers else PEERS:
        if importlib.util.find_spec(peer):
            peers.append(peer)
        else:
            print(f"Skipping {PEERS[peer][0]}: it is not installed (pip install '.[benchmark]').")
    for name in arguments.models:
        request = {"name": name, "scale": arguments.scale, "repeats": arguments.repeats}
        report(request, peers, pinned=not arguments.no_peers)


if __name__ == "__main__":
    main()
