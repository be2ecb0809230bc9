"""Which device a piece of work runs on, and how much room it has there."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import jax
import numpy as np
from jax._src import dispatch
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.typing import DTypeLike

from jaxsim.model.errors import ModelError
from jaxsim.model.values import is_traced

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
Setting = contextlib.AbstractContextManager[object]

# The rest is left for the results that pile up, XLA's copies, and the caller's own arrays.
_SHARE_FOR_A_CHUNK = 1 / 4
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def tracing() -> bool:
    """Whether we are under `jit` or the like, even if every argument is concrete."""
    # The comparison is only a short cut: the operation takes as long as a small solve.
    return get_opaque_trace_state() != _UNTRACED and is_traced(
        jax.lax.optimization_barrier(np.int32(0))
    )


def lowered_with_devices(primitive: Primitive) -> Primitive:
    """For a primitive that hides a function from JAX, which may split a batch over devices."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)
    return primitive


def chosen_device() -> "jax.Device | str | None":
    """What the user gave to `jax.default_device`: a device, a platform's name or None."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def default_device() -> jax.Device:
    """The device that JAX would now put a new array on."""
    chosen = chosen_device()
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def platform_of(result: object) -> str:
    """The kind of device that made an array: cpu, gpu or tpu."""
    held = result.devices() if isinstance(result, jax.Array) else [default_device()]
    return next(iter(held)).platform


def host_cpu() -> "jax.Device | None":
    """The host's CPU as a device, or None if `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def cores() -> int:
    """How many CPU cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def one_lapack_thread() -> Setting:
    """Members already use every core, and LAPACK's own threads spin while they wait for one."""
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> "ThreadpoolController":
    import scipy.linalg  # noqa: F401  JAX takes its LAPACK from there, and it must be loaded first.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def with_callers_settings(
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """`function` for a worker thread, which would not inherit the precision or the device."""
    x64, device = bool(jax.config.read("jax_enable_x64")), chosen_device()

    @functools.wraps(function)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*arguments, **keywords)

    return run


def on_cpu_if(small: bool) -> Setting:
    """Keep small work off an accelerator, unless the user has chosen a device."""
    if small and chosen_device() is None and default_device().platform != "cpu":
        return jax.default_device(host_cpu())
    return contextlib.nullcontext()


def away_from_tpu(what: str | None) -> Setting:
    """Run `what` on the host's CPU in place of a TPU, which has no true 64-bit floats."""
    if what is None or default_device().platform != "tpu":
        return contextlib.nullcontext()
    if tracing() or host_cpu() is None:
        raise ModelError(
            f"{what} cannot run on a TPU, which has no true 64-bit floats. Call it outside jit "
            'and vmap, or put the whole call under jax.default_device("cpu"); JAX_PLATFORMS, '
            "if it is set, must include cpu"
        )
    return jax.default_device(host_cpu())


def free_bytes(device: jax.Device) -> int | None:
    """The memory that is left on an accelerator, or all that the host has; None if unknown."""
    statistics = device.memory_stats() or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)
    if not hasattr(os, "sysconf"):
        return None
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical


def most_at_once(each_bytes: int, *devices: jax.Device) -> int:
    """How many replicates of this size fit in a chunk on each of some accelerators.

    It is a power of two, so that a little more or less free memory does not recompile.
    """
    free = min(free_bytes(device) or 2**33 for device in devices)
    return 1 << max(int(free * _SHARE_FOR_A_CHUNK) // each_bytes, 1).bit_length() - 1


def device_for(dtype: DTypeLike) -> Setting:
    """The device for a run in this precision: the default one, unless a TPU would need double."""
    double = "double precision, which doses and rates that read the time also need,"
    return away_from_tpu(double if dtype == "float64" else None)


@contextlib.contextmanager
def arithmetic(dtype: str) -> Iterator[None]:
    """Allows double precision if a run has it, whatever the caller's setting."""
    with device_for(dtype), jax.enable_x64(dtype == "float64" or jax.config.read("jax_enable_x64")):
        yield


def require_memory(output_bytes: int, advice: str) -> None:
    """Chunks and the joined result exist together, so the output must fit twice."""
    available = None if output_bytes < 2**24 or tracing() else free_bytes(default_device())
    if available is not None and 2 * output_bytes > available:
        raise ModelError(
            "the output is too large for memory: it takes "
            f"{output_bytes / 1e9:,.1f} GB, twice over while it is built, and "
            f"there is {available / 1e9:,.1f} GB; ",
            advice,
        )
