"""Exact distributions of counts, as `law[time, count]`, each reaching past any likely sample."""

import math

import numpy as np


def _reach(mean: float) -> int:
    """A Poisson count passes this with a chance below 1e-20."""
    return math.ceil(mean + 10 * math.sqrt(mean) + 30)


def poisson(means: np.ndarray) -> np.ndarray:
    from scipy import stats

    return stats.poisson.pmf(np.arange(_reach(means.max())), means[:, None])


def binomial(trials: int, chances: np.ndarray) -> np.ndarray:
    from scipy import stats

    return stats.binom.pmf(np.arange(trials + 1), trials, chances[:, None])


def renewals(rate: float, pause: float, times: np.ndarray) -> np.ndarray:
    """Cycles completed, if each is an exponential wait and then a fixed pause."""
    from scipy import stats

    cycles = np.arange(1, times.max() // pause + 2)
    at_least = stats.gamma.cdf(times[:, None] - cycles * pause, cycles, scale=1 / rate)
    return -np.diff(at_least, prepend=1)


def compound_poisson(rates: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """The total of batches, those of size n arriving at `rates[n]`, by Panjer's recursion.

    The law is as long as `rates`.
    """
    weights = np.arange(len(rates)) * rates
    law = np.zeros((len(durations), len(rates)))
    law[:, 0] = np.exp(-durations * rates[1:].sum())
    for count in range(1, len(rates)):
        law[:, count] = durations / count * (law[:, :count] @ weights[count:0:-1])
    return law


def switched_poisson(
    on: float, off: float, rate: float, starts_on: np.ndarray, durations: np.ndarray
) -> np.ndarray:
    """Arrivals at `rate` while a switch is on, which it is at first with the chance `starts_on`.

    The master equation of the switch and the count is solved by uniformisation: a Poisson
    number of steps of a chain. No term is negative, so the far tail keeps its digits.
    """
    pace = rate + on + off
    steps = poisson(pace * durations)
    idle, active, law = np.zeros((3, *steps.shape))
    idle[:, 0], active[:, 0] = 1 - starts_on, starts_on
    for chance in steps.T:
        law += chance[:, None] * (idle + active)
        arrived = np.pad(active[:, :-1], ((0, 0), (1, 0)))
        idle, active = (
            ((rate + off) * idle + off * active) / pace,
            (on * (idle + active) + rate * arrived) / pace,
        )
    return law
