"""Which device a piece of work runs on, and how much room it has there."""

import os
from typing import Any

import jax
import numpy as np

from jaxsim.model.values import is_traced


def tracing() -> bool:
    """Whether we are under `jit` or the like, even if every argument is concrete."""
    return is_traced(jax.lax.optimization_barrier(np.int32(0)))


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
