"""Seconds for one particle filter, warm: an influenza outbreak, with delays too, and predators.

python benchmarks/filters.py              pinned to one core, against the peers that are installed
python benchmarks/filters.py --no-peers   jaxsim alone, on the device that JAX finds
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
from processes import Benchmark, best_of, timed

import jaxsim as js

# Anonymous (1978), British Medical Journal 1:578.
IN_BED = [1, 6, 26, 73, 222, 293, 258, 236, 191, 124, 69, 26, 11, 4]
INFECT, TO_BED, GET_UP, SEEN, MANY = 0.004399, 1.6965, 0.33247, 0.8986, 20_000
PREDATION, FEW = (1.0, 0.005, 0.6), 100
# Each delay, and the queue that it needs.
DELAYS = {"none": None, "0.2 days on the way to bed": 128, "3 days in bed": 512}


def warm(loglik, repeats):
    """The best time of a function of a key, and its mean value."""
    first_call, values = timed(lambda: [float(loglik(jax.random.key(0)))])

    def once():
        values.append(float(loglik(jax.random.key(len(values)))))

    seconds, _ = best_of(once, repeats=repeats)
    return {"seconds": seconds, "loglik": np.mean(values), "first_call": first_call}


def jaxsim_influenza(delay):
    to_bed, get_up = js.Reaction("I -> B", rate=TO_BED), js.Reaction("B ->", rate=GET_UP)
    course = [
        [to_bed, get_up],
        [js.Reaction("I -> B", rate=TO_BED, delay=0.2), get_up],
        [js.Reaction("I -> B", rate=TO_BED, delay=3, then="B ->")],
    ][list(DELAYS).index(delay)]
    infect = js.Reaction("S + I -> 2 I", rate=INFECT)
    model = js.Network({"S": 762, "I": 1, "B": 0}, [infect, *course])
    table = pandas.DataFrame({"day": range(1, 15), "B": IN_BED})
    options = {"particles": MANY, "capacity": DELAYS[delay], "throw": False}
    observe = {"B": f"poisson({SEEN} * B + 1e-6)"}
    return warm(
        lambda key: js.particle_filter(model, table, observe=observe, key=key, **options).loglik, 2
    )


def pypomp_influenza():
    """Twelve Euler steps a day, as in pomp's course, with its sampler vectorised by hand."""
    import pypomp

    def rinit(theta_, key, covars, t0):
        return {"S": 762.0, "I": 1.0, "B": 0.0}

    @pypomp.vectorized
    def rproc(X_, theta_, key, covars, t, dt):
        rates = {"S": theta_["infect"] * X_["I"], "I": TO_BED, "B": GET_UP}
        left = {
            name: pypomp.random.fast_binomial(own, X_[name], -jnp.expm1(-rate * dt))
            for (name, rate), own in zip(rates.items(), jax.random.split(key, 3), strict=True)
        }
        gained = {"S": 0, "I": left["S"], "B": left["I"]}
        return {name: X_[name] + gained[name] - left[name] for name in rates}

    def dmeas(Y_, X_, theta_, covars, t):
        return jax.scipy.stats.poisson.logpmf(Y_["B"], SEEN * X_["B"] + 1e-6)

    model = pypomp.Pomp(
        ys=pandas.DataFrame({"B": IN_BED}, np.arange(1.0, 15), dtype=float),
        theta=pypomp.PompParameters({"infect": INFECT}),
        statenames=["S", "I", "B"],
        t0=0.0,
        rinit=rinit,
        rproc=rproc,
        dmeas=dmeas,
        nstep=12,
    )

    def loglik(key):
        model.pfilter(J=MANY, key=key)
        return np.asarray(model.results_history[-1].logLiks).item()

    return warm(loglik, 2)


def predators():
    birth, eat, die = PREDATION
    reactions = [
        js.Reaction("prey -> 2 prey", rate=birth),
        js.Reaction("prey + predator -> 2 predator", rate=eat),
        js.Reaction("predator ->", rate=die),
    ]
    return js.Network({"prey": "poisson(50)", "predator": "poisson(100)"}, reactions)


def predator_data():
    """The data that come with jax-smfsb."""
    import jsmfsb

    return np.asarray(jsmfsb.data.lv_noise_10).tolist()


def jaxsim_predators(rows):
    model, table = predators(), pandas.DataFrame(rows, columns=["time", "prey", "predator"])
    options = {"observe": {name: f"normal({name}, 10)" for name in model.species}, "particles": FEW}
    return warm(jax.jit(lambda key: js.particle_filter(model, table, key=key, **options).loglik), 5)


def smfsb_predators():
    import jsmfsb

    def start(key, t0, rates):
        return jax.random.poisson(key, jnp.array([50, 100])).astype(jnp.float32)

    def step(key, counts, time, length, rates):
        return jsmfsb.models.lv(rates).step_gillespie()(key, counts, time, length)

    def weigh(counts, time, seen, rates):
        return jax.scipy.stats.norm.logpdf(seen - counts, scale=10).sum()

    loglik = jsmfsb.pf_marginal_ll(FEW, start, 0, step, weigh, jsmfsb.data.lv_noise_10)
    return warm(lambda key: loglik(key, jnp.array(PREDATION)), 5) | {"rows": predator_data()}


def main():
    functions = [jaxsim_influenza, pypomp_influenza, jaxsim_predators, smfsb_predators]
    benchmark = Benchmark(__file__, __doc__, functions)

    def show(title, found, note=""):
        print(
            f"  {title:<34}{found['seconds']:>7.3f} s  log-likelihood {found['loglik']:.1f}; "
            f"first call {found['first_call']:.1f} s{note}"
        )

    def beside(peer, theirs, ours):
        show(peer, theirs, f"; jaxsim is {theirs['seconds'] / ours['seconds']:.1f} times as fast")

    print(f"Influenza, {MANY:,} particles")
    ours = benchmark.measure(jaxsim_influenza, "none")
    show("jaxsim", ours)
    if benchmark.has("pypomp"):
        beside("pypomp", benchmark.measure(pypomp_influenza), ours)
    for delay in list(DELAYS)[1:]:
        slow = benchmark.measure(jaxsim_influenza, delay)
        show(f"jaxsim, {delay}", slow, f"; costs {slow['seconds'] / ours['seconds']:.1f} times")
    if benchmark.has("jsmfsb"):
        print(f"Predators and prey, {FEW} particles")
        theirs = benchmark.measure(smfsb_predators)
        ours = benchmark.measure(jaxsim_predators, theirs["rows"])
        show("jaxsim", ours)
        beside("jax-smfsb", theirs, ours)


if __name__ == "__main__":
    main()
