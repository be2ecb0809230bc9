"""Telling a brake on a flux from a flux in the other direction, by trying many states."""

import functools
from collections.abc import Mapping

import numpy as np

from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import Expression

_PROBES = 4000
_ROUNDING = 1e-9


def only_damps(gain: Expression, loss: Expression, fixed: Mapping[str, float]) -> bool:
    """Whether `loss` is a varying share of `gain` that never exceeds it, as repression is.

    The time, delayed values and every name outside `fixed` range widely. A share that does not
    vary is no brake: it is the second flux of `b*X - d*X`, or one that a parameter switches off.
    """
    generator = np.random.default_rng(0)
    # Each probe has its own reach, since a law may be in moles or in molecules.
    decades = np.geomspace(0.5, 40, _PROBES)

    def draw() -> np.ndarray:
        sizes = 10 ** (decades * generator.uniform(-1, 1, _PROBES))
        # Rounding supplies zeros and small counts.
        return np.where(generator.random(_PROBES) < 0.3, sizes.round(), sizes)

    names = sorted(gain.names | loss.names)
    values = {each: fixed[each] if each in fixed else draw() for each in names}
    time = draw()
    delayed = functools.cache(lambda node: draw())
    halves = (evaluate(half, values, time, special=delayed) for half in (gain, loss))
    gained, lost = np.broadcast_arrays(*halves)
    finite = np.isfinite(gained) & np.isfinite(lost)
    gained, lost = gained[finite], lost[finite]
    with np.errstate(all="ignore"):
        if np.any(lost - gained > _ROUNDING * abs(gained)):
            return False
        # A share of numbers that have underflowed would vary by rounding alone.
        shares = (lost / gained)[gained > 1e-200]
    return bool(shares.size and np.ptp(shares) > _ROUNDING * abs(shares).max())
