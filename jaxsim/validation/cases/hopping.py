"""Exact laws of the hops that agents make on a small torus, from its whole Markov chain.

A state is each agent's site. Nothing here comes from the engine that it checks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Site = tuple[int, ...]
State = tuple[Site, ...]
Outcomes = Iterator[tuple[float, State]]


class Chain:
    """On its turn an agent tries, with the probability `prob`, one of `steps` at random."""

    def __init__(self, shape: Site, agents: int, steps: Sequence[Site], prob: float) -> None:
        self.shape, self.agents, self.steps, self.prob = shape, agents, steps, prob
        states = itertools.permutations(np.ndindex(shape), agents)
        self.index = {state: number for number, state in enumerate(states)}
        self.turns = [self._matrices(functools.partial(self._turn, i)) for i in range(agents)]

    def laws(self, schedule: str, start: State | None, times: np.ndarray) -> np.ndarray:
        """`law[time, hops so far]`, from `start` or else from sites chosen at random."""
        joint = np.zeros((len(self.index), self.agents * times[-1] + 1))
        joint[slice(None) if start is None else self.index[start], 0] = 1
        laws = [joint.sum(0)]
        for _ in range(times[-1]):
            joint = self._step(schedule, joint)
            laws.append(joint.sum(0))
        return np.array(laws)[times] / laws[0].sum()

    def _step(self, schedule: str, joint: np.ndarray) -> np.ndarray:
        if schedule == "simultaneous":
            return _advance(joint, self._matrices(self._at_once))
        if schedule == "shuffle":
            orders = itertools.permutations(self.turns)
            return np.mean([functools.reduce(_advance, order, joint) for order in orders], 0)
        for _ in range(self.agents):
            joint = np.mean([_advance(joint, turn) for turn in self.turns], 0)
        return joint

    def _turn(self, agent: int, state: State) -> Outcomes:
        yield 1 - self.prob, state
        for step in self.steps:
            axes = zip(state[agent], step, self.shape, strict=True)
            target = tuple((here + move) % side for here, move, side in axes)
            moved = (*state[:agent], target, *state[agent + 1 :])
            yield self.prob / len(self.steps), state if target in state else moved

    def _at_once(self, state: State) -> Outcomes:
        """For one step only, with which no two agents want the same site."""
        for choices in itertools.product(*(self._turn(i, state) for i in range(self.agents))):
            chances, states = zip(*choices, strict=True)
            yield math.prod(chances), tuple(each[agent] for agent, each in enumerate(states))

    def _matrices(self, outcomes: Callable[[State], Outcomes]) -> list[Any]:
        """For each number of hops, the chances `[to, from]`."""
        from scipy.sparse import csr_array

        entries = [
            (chance, self.index[new], number, sum(map(tuple.__ne__, state, new)))
            for state, number in self.index.items()
            for chance, new in outcomes(state)
        ]
        chances, rows, columns, hops = map(np.array, zip(*entries, strict=True))
        return [
            csr_array((chances * (hops == count), (rows, columns)), shape=(len(self.index),) * 2)
            for count in range(hops.max() + 1)
        ]


def _advance(joint: np.ndarray, matrices: Sequence[Any]) -> np.ndarray:
    new = np.zeros_like(joint)
    for hops, matrix in enumerate(matrices):
        new[:, hops:] += matrix @ joint[:, : joint.shape[1] - hops]
    return new
