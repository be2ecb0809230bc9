"""Puts the pieces of a run together as they arrive, so that none has to be kept."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.ensemble import hosts
from jaxsim.ensemble.schedule import Piece


class Collector:
    """`processes` take chunks of `size` in turn. Rows that one accelerator made stay there."""

    def __init__(
        self,
        total: int,
        size: int,
        processes: int,
        on_host: bool,
        combine: Callable[[Any, Any], Any] | None,
    ) -> None:
        self.total, self.size, self.processes, self.on_host = total, size, processes, on_host
        self.combine = combine or (lambda first, second: None)
        self._rows: Any = None
        self._totals: Any = None
        self._on_device: dict[int, Any] = {}
        self._lock = threading.Lock()

    def chunks(self, process: int) -> Iterator[Piece]:
        """With none to run, an empty one shows the process what shape the results have."""
        starts = range(process * self.size, self.total, self.processes * self.size)
        return (Piece(each, min(each + self.size, self.total)) for each in starts or [self.total])

    def add(self, piece: Piece, rows: Any, totals: Any) -> None:
        count, turn = piece.stop - piece.start, self.processes * self.size
        totals = jax.tree.map(np.asarray, totals)
        with self._lock:
            self._totals = totals if self._totals is None else self.combine(self._totals, totals)
            if not self.on_host:
                self._on_device[piece.start] = jax.tree.map(lambda leaf: leaf[:count], rows)
                return
            if self._rows is None:
                length = math.ceil(self.total / turn) * self.size
                self._rows = jax.tree.map(
                    lambda leaf: np.zeros((length, *leaf.shape[1:]), leaf.dtype), rows
                )
        first = piece.start // turn * self.size + piece.start % self.size
        for table, part in zip(jax.tree.leaves(self._rows), jax.tree.leaves(rows), strict=True):
            table[first : first + count] = np.asarray(part)[:count]

    def result(self) -> tuple[Any, Any]:
        """The rows and the totals of all processes."""
        rows, totals = self._rows, self._totals
        if not self.on_host:
            parts = [self._on_device[start] for start in sorted(self._on_device)]
            return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts), totals
        if self.processes > 1:
            rows, each = hosts.exchange(rows, totals, self.size)
            totals = functools.reduce(self.combine, each)
        return jax.tree.map(lambda table: table[: self.total], rows), totals
