"""A burst's size as jumps of a Markov chain.

A size is a fixed whole number, plus at most one geometric, Poisson or binomial draw.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jaxsim.model import expression as ex
from jaxsim.model.definition import Channel
from jaxsim.model.draws import is_random
from jaxsim.model.errors import ModelError
from jaxsim.model.evaluation import evaluate
from jaxsim.model.expression import ONE, ZERO, Expression, apply, number
from jaxsim.model.values import Array

_MOST_SIZES = 2048


class NoReferenceError(ModelError):
    """The model can be simulated, but has no exact reference."""


class BurstSize(NamedTuple):
    """`least` plus a `draw`, which is under `reach` but for a chance of 1e-20 unless geometric."""

    least: int
    draw: Expression | None
    reach: int
    whole: frozenset[str]  # the names that whole numbers were computed from

    @property
    def is_geometric(self) -> bool:
        return self.draw is not None and self.draw.operator == "geometric"

    def chances(self) -> Iterator[tuple[int, Expression]]:
        """Each size that is not geometric, with the formula of its chance."""
        for k in range(self.reach):
            if self.draw is None:
                chance = ONE
            elif self.draw.operator == "poisson":
                mean = self.draw.operands[0]
                power = number(k) * apply("ln", mean) if k else ZERO
                chance = apply("exp", power - mean - number(math.lgamma(k + 1)))
            else:
                n, p = self.reach - 1, self.draw.operands[1]
                hits, misses = apply("power", p, number(k)), apply("power", ONE - p, number(n - k))
                chance = number(math.comb(n, k)) * hits * misses
            yield self.least + k, chance


def burst_size(
    channel: Channel, species: Collection[str], values: Mapping[str, Array]
) -> BurstSize:
    """The size of a reaction's burst, at these values of the parameters."""
    assert channel.burst is not None
    size, where = channel.burst.size, f"the burst of {channel.label!r}"
    terms = size.operands if size.operator == "add" else (size,)
    draws = [term for term in terms if is_random(term)]
    draw = draws[0] if draws else None
    if not size.names.isdisjoint(species) or "time" in size.operators:
        raise NoReferenceError(f"{where} reads a count or the time, so it has no exact answer")
    if draw and (
        len(draws) > 1
        or draw.operator not in ("geometric", "poisson", "binomial")
        or any(map(is_random, draw.operands))
    ):
        raise NoReferenceError(
            f"{where} is {size!r}; the master equation is solved for a whole number plus one "
            "geometric, poisson or binomial draw"
        )

    def value(formula: Expression, whole: bool = False, most: float = math.inf) -> float:
        found = float(evaluate(formula, values, 0))
        if not (0 <= found <= most and math.isfinite(found)) or whole and found % 1:
            raise ModelError(f"{where} is {size!r}, in which {formula!r} cannot be {found:g}")
        return found

    fixed = ex.add(*(term for term in terms if not is_random(term)))
    reach, whole = 1, fixed.names
    if draw and draw.operator == "binomial":
        value(draw.operands[1], most=1)
        reach, whole = int(value(draw.operands[0], True)) + 1, whole | draw.operands[0].names
    elif draw:
        mean = value(draw.operands[0])
        if draw.operator == "poisson":
            # Rounded up, so that nearby values share one chain.
            reach = 16 * math.ceil((mean + 10 * math.sqrt(mean) + 20) / 16)
    if reach > (1000 if draw and draw.operator == "binomial" else _MOST_SIZES):
        raise NoReferenceError(f"{where} has too many likely sizes: {reach:,}")
    return BurstSize(int(value(fixed, True)), draw, reach, whole)
