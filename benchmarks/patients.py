"""A dosing table of 1,000 patients, beside a loop over SciPy.

python benchmarks/patients.py              pinned to one core
python benchmarks/patients.py --no-peers   jaxsim alone, on the device that JAX finds

The model has a depot and two compartments. Each patient has its own clearance, and its own
irregular times and amounts, with a row for each dose. jaxsim's time includes reading the table.
"""

import numpy as np
import pandas
from processes import Benchmark, best_of, timed
from scipy.integrate import odeint, solve_ivp

import jaxsim as js

PATIENTS, SAMPLES, SCIPY_PATIENTS, RTOL = 1000, 20, 10, 1e-6
RATES = {"gut -> body": 1.5, "body -> tissue": 0.2, "tissue -> body": 0.1}


def trial(doses):
    generator, shape = np.random.default_rng(0), (PATIENTS, doses + SAMPLES)
    given = 12 * np.arange(doses) + generator.uniform(0, 2, (PATIENTS, doses))
    times = np.hstack([given, generator.uniform(0, 12 * doses, (PATIENTS, SAMPLES))])
    amounts = generator.choice([50, 100], shape) * (np.arange(shape[1]) < doses)
    own = {"ID": np.arange(PATIENTS), "k": generator.lognormal(np.log(0.1), 0.3, PATIENTS)}
    rows = {title: np.repeat(values, shape[1]) for title, values in own.items()}
    rows |= {"TIME": times.ravel(), "AMT": amounts.ravel()}
    return pandas.DataFrame(rows).sort_values(["ID", "TIME"])


def jaxsim_run(doses):
    reactions = [js.Reaction(each, rate=rate) for each, rate in (RATES | {"body ->": "k"}).items()]
    model, table = js.Network({"gut": 0, "body": 0, "tissue": 0}, reactions, {"k": 1}), trial(doses)

    def predict():
        return js.predict(model, table, dosed="gut", outputs=["body"], covariates=["k"], rtol=RTOL)

    first_call, _ = timed(predict)
    seconds, found = best_of(predict)
    early = found["body"][found["ID"] < SCIPY_PATIENTS].tolist()
    return {"seconds": seconds, "compiling": first_call - seconds, "body": early}


def scipy_run(doses, function):
    table, (absorption, outward, back) = trial(doses), RATES.values()

    def slope(_, y, k):
        moved = outward * y[1] - back * y[2]
        return -absorption * y[0], absorption * y[0] - k * y[1] - moved, moved

    def advance(state, span, k):
        options = {"args": (k,), "rtol": RTOL, "atol": 1e-3 * RTOL}
        if function == "odeint":
            return odeint(slope, state, span, tfirst=True, **options)[1]
        return solve_ivp(slope, span, state, "LSODA", **options).y[:, -1]

    def predict():
        found = []
        for _, rows in table[table["ID"] < SCIPY_PATIENTS].groupby("ID"):
            state, now = np.zeros(3), 0
            for time, amount, k in rows[["TIME", "AMT", "k"]].to_numpy():
                state = advance(state, [now, time], k)
                state[0], now = state[0] + amount, time
                found.append(state[1])
        return found

    seconds, body = best_of(predict)
    return {"seconds": seconds * PATIENTS / SCIPY_PATIENTS, "body": body}


def main():
    benchmark = Benchmark(__file__, __doc__, [jaxsim_run, scipy_run])
    for doses in 12, 120, 360:
        ours = benchmark.measure(jaxsim_run, doses)
        print(f"{doses} doses each: {ours['seconds']:.2f} s; compiling {ours['compiling']:.1f} s")
        for function in ("solve_ivp", "odeint") * (doses == 120 and benchmark.has("scipy")):
            theirs = benchmark.measure(scipy_run, doses, function)
            gap = np.abs(np.subtract(ours["body"], theirs["body"])).max() / max(theirs["body"])
            ratio = theirs["seconds"] / ours["seconds"]
            print(f"  {ratio:.0f} times as fast as {function}, and within {gap:.0e} of it")


if __name__ == "__main__":
    main()
