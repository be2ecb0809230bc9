"""Better places from which to search, where the likelihood has several maxima.

A lag that starts beyond a sampling time never learns of it. And in most oral models absorption and
elimination can be swapped, so that each subject has two modes, and the population two maxima.
"""

import numpy as np

from jaxsim.population.conditional import Conditional
from jaxsim.population.modes import Individuals
from jaxsim.population.parameters import Parameters

_FACTOR, _MOST_FACTORS = 3, 4
_CLEARLY_BETTER = 1  # of the loss, for each subject
_CANDIDATES, _SEARCHES, _FEW_STEPS = 16, 60, 8
_WIDER, _FARTHEST = 3, 6  # for the prior and for the candidates, in the effects' first SDs
_ROUGHLY = 0.5  # of a subject's loss
_FAR, _AS_GOOD = 1.5, 3  # in the effects' first SDs; and of a subject's deviance
_FEWEST_SWAPPED = 0.03  # of the searches


def scanned(
    conditional: Conditional,
    parameters: Parameters,
    point: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """The point, with each value that has no random effect multiplied while that clearly pays."""
    if not parameters.solved.any():
        return point
    bounds, subjects = parameters.bounds, len(conditional.subjects)
    candidates = parameters.at(point).draw((_CANDIDATES, subjects), generator)

    def loss(point: np.ndarray) -> float:
        individuals = Individuals(conditional, parameters, point)
        return float(individuals.best_of(individuals.modes(candidates, _ROUGHLY)[None])[1].sum())

    least = loss(point)
    # One that may be negative has no natural scale.
    for index in np.flatnonzero(parameters.solved & (bounds.low >= 0)):
        for factor in (1 / _FACTOR, _FACTOR):
            for _ in range(_MOST_FACTORS):
                values = bounds.values(point)
                values[index] *= factor
                trial = bounds.point(values)
                found = loss(trial) if 0 < trial[index] < 1 else np.inf
                if not found < least - _CLEARLY_BETTER * subjects:
                    break
                point, least = trial, found
    return point


def rivals(
    here: Individuals, modes: np.ndarray, generator: np.random.Generator
) -> list[np.ndarray]:
    """Points about which many subjects have a distant mode that fits their data as well."""
    parameters, first = here.parameters, here.parameters.first_omegas
    plain = np.where(np.isin(parameters.bounds.names, list(parameters.pairs)), 0.5, here.point)
    wide = parameters.with_omegas(plain, _WIDER * first)
    loose = Individuals(here.conditional.roughly(gives_up=True), parameters, wide)
    own, pairs, rounds = here.deviances(modes[None])[0], [], -(-_SEARCHES // len(modes))
    for _ in range(rounds):
        etas = _FARTHEST * first * generator.uniform(-1, 1, (_CANDIDATES // 4, *modes.shape))
        others = loose.modes(here.population.mean + etas, _ROUGHLY, _FEW_STEPS)
        # One effect alone that is far off is only one of which the subject's data say little.
        swapped = (np.abs(others - modes) > _FAR * first).sum(1) > 1
        swapped &= loose.deviances(others[None])[0] < own + _AS_GOOD
        pairs.append(np.stack([modes[swapped], others[swapped]], 1))
    both = np.concatenate(pairs)
    if len(both) < _FEWEST_SWAPPED * len(modes) * rounds:
        return []
    gaps = (both[:, 1] - both[:, 0]) / first
    is_reversed = gaps @ np.linalg.svd(gaps, full_matrices=False)[2][0] < 0
    centres = np.median(np.where(is_reversed[:, None, None], both[:, ::-1], both), 0)
    found, named = [], parameters.named(parameters.with_omegas(plain, first / 2))
    for centre in centres[(np.abs(centres - here.population.mean) > first).any(1)]:
        typical = zip(parameters.varies, centre, strict=True)
        values = {
            x.name: float(x.link.from_normal(y)) for x, y in typical if x.name in parameters.free
        }
        if (np.abs((point := parameters.point(named | values)) - 0.5) < 0.5).all():
            found.append(point)
    return found
