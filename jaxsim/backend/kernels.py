"""Runs a function of one replicate as a kernel with a thread for each, and decides when to.

XLA gives each operation of a vmapped loop a launch of its own, keeps the state in memory between
them, and returns to the host at every turn. A kernel keeps a replicate in registers for thousands
of steps (Utkarsh et al. 2024, https://arxiv.org/abs/2304.06835).
"""

import contextlib
import contextvars
import functools
import os
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim.backend.compilers import Compiler, CompilerError
from jaxsim.backend.cuda import WARP, as_cuda
from jaxsim.backend.devices import Setting, default_device, host_cpu
from jaxsim.backend.operations import Untranslatable
from jaxsim.backend.packing import packed, rows_of
from jaxsim.backend.writer import Unrolling
from jaxsim.model.errors import ModelError, describe_unknown

Returned = TypeVar("Returned")
# Runs a small model by an engine's usual route, for an array with a row for each replicate.
SelfTest = Callable[[], np.ndarray]

# So many values would take minutes to compile.
FOR_A_THREAD = Unrolling(longest=64, most=2048, choices=8, values=400_000)

_MODES = ("auto", "off", "host")
# A logarithm's last bit may differ between two compilers, and so, rarely, may a path.
_SHARE_THAT_MUST_AGREE, _TOLERANCE = 0.98, 1e-4

_imposed = contextvars.ContextVar[Compiler | None]("compiler")
_left_to_xla: set[Hashable] = set()
_watchers: list[set[Compiler | None]] = []


def as_threads(
    compiler: Compiler,
    function: Callable[..., Returned],
    axes: object,
    threads: int,
    name: str,
    unrolling: Unrolling = FOR_A_THREAD,
) -> Callable[..., Returned]:
    """Like `jax.vmap(function, axes, axis_size=threads)`, where each axis is 0 or None.

    The function takes a state and further arguments, and returns the next state and further
    results. Each thread has a state of its own, which is updated in place.
    """

    own = jax.tree.map(lambda axis: axis == 0, axes, is_leaf=lambda axis: axis is None)

    def launch(*arguments: object) -> Any:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
        rows = rows_of(leaves, jax.tree.leaves(jax.tree.broadcast(own, arguments)))
        in_place = len(jax.tree.leaves(arguments[0]))
        packing, code = packed(function, structure, rows, in_place, unrolling)
        kernel = as_cuda(code, f"jaxsim_{name}", unrolling.in_blocks)
        dump(f"{kernel.name}.cu", kernel.source)
        room = threads if unrolling.in_blocks else -(-threads // WARP) * WARP
        scratch = [jax.ShapeDtypeStruct((room, n), dtype) for dtype, n in kernel.scratch]
        aliases = {1 + i: i for i in range(sum(leaf.size > 0 for leaf in leaves[:in_place]))}
        launched = threads * kernel.threads_each
        return packing.call(
            lambda results: compiler.launcher(kernel, launched, results + scratch, aliases),
            threads,
            leaves,
        )

    return launch


def dump(name: str, source: str) -> None:
    """Save a kernel's source in the folder that `JAXSIM_DUMP` names, if it names one."""
    if folder := os.environ.get("JAXSIM_DUMP"):
        path = Path(folder).expanduser() / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        except OSError as error:
            raise ModelError(f"JAXSIM_DUMP: cannot write to {folder}: {error.strerror}") from None


def mode() -> str:
    """The value of `JAXSIM_KERNELS`, checked: "auto", "off" or "host"."""
    chosen = os.environ.get("JAXSIM_KERNELS", "").strip().lower() or "auto"
    if chosen not in _MODES:
        raise ModelError(describe_unknown("JAXSIM_KERNELS", chosen, _MODES))
    return chosen


@contextlib.contextmanager
def imposing(compiler: Compiler | None) -> Iterator[None]:
    """Use this compiler, or with None XLA's form, whatever the mode and with no self-test."""
    token = _imposed.set(compiler)
    try:
        yield
    finally:
        _imposed.reset(token)


def compiler_for(self_test: SelfTest) -> Compiler | None:
    """The compiler that the mode and the default device call for, if it can be trusted."""
    with contextlib.suppress(LookupError):
        return _imposed.get()
    if mode() == "host":
        return Compiler.HOST
    if _wants_a_cards_kernel() and _passes(self_test, Compiler.NVRTC, default_device()):
        return Compiler.NVRTC
    return None


def _wants_a_cards_kernel() -> bool:
    device = default_device()
    on_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return on_nvidia and mode() == "auto"


def warn_of_no_kernel(cause: str) -> None:
    """On an NVIDIA card, say why an engine does not even try a kernel for this work."""
    if _wants_a_cards_kernel():
        _warn(f"a model has no kernel, since {cause}")


def on_host_if_asked() -> Setting:
    """The host's kernels run on the CPU, also where there is a card."""
    if mode() == "host" and default_device().platform != "cpu":
        return jax.default_device(host_cpu())
    return contextlib.nullcontext()


def preferring_kernels(
    run: Callable[[Compiler | None], Returned], program: Hashable, self_test: SelfTest
) -> Returned:
    """`run` with a compiler or else, after a warning that says why, from the start with None."""
    compiler = compiler_for(self_test)
    if compiler is not None and (compiler, program) not in _left_to_xla:
        try:
            return _noted(run, compiler)
        except Exception as error:
            cause = _why_no_kernel(error)
            if cause is None or _imposed.get(None):
                raise
        _warn(cause)
        _left_to_xla.add((compiler, program))
    return _noted(run, None)


def or_on_lanes(
    run: Callable[[Compiler | None], Returned], program: Hashable
) -> Callable[[Compiler | None], Returned]:
    """`run`, which on a CPU is given LLVM in place of XLA's form if the program can have it."""

    def on_lanes_if_possible(compiler: Compiler | None) -> Returned:
        imposed, on_cpu = _imposed.get(False) is not False, default_device().platform == "cpu"
        if compiler is not None or imposed or mode() != "auto" or not on_cpu:
            return run(compiler)
        return preferring_lanes(lambda lanes: run(Compiler.LLVM if lanes else None), program)

    return on_lanes_if_possible


def preferring_lanes(run: Callable[[bool], Returned], program: Hashable) -> Returned:
    """`run` on a CPU's lanes or else, with no warning since it is not far slower, in XLA's form."""
    if ("lanes", program) not in _left_to_xla:
        try:
            return run(True)
        except Untranslatable:
            _left_to_xla.add(("lanes", program))
    return run(False)


def _why_no_kernel(error: Exception) -> str | None:
    """The cause in words, or None for an error that XLA's form is no way around."""
    if isinstance(error, Untranslatable):
        return f"a model has no kernel, since {error}"
    if isinstance(error, CompilerError):
        return str(error)
    # One process that started again alone would wait for the others for good.
    if isinstance(error, jax.errors.JaxRuntimeError) and not jax.distributed.is_initialized():
        return f"a kernel failed to run ({_first_line(error)})"
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def compilers_used() -> Iterator[set[Compiler | None]]:
    """Collects those that `preferring_kernels` settles on, with None for XLA's form."""
    _watchers.append(set())
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def _noted(run: Callable[[Compiler | None], Returned], compiler: Compiler | None) -> Returned:
    found = run(compiler)
    if _watchers and _imposed.get(False) is False:  # A self-test is not the user's run.
        _watchers[-1].add(compiler)
    return found


@functools.cache
def _passes(self_test: SelfTest, compiler: Compiler, device: jax.Device) -> bool:
    def run(compiler: Compiler | None, device: jax.Device) -> np.ndarray:
        with imposing(compiler), jax.default_device(device):
            return np.asarray(self_test())

    # A new thread is outside the caller's `jit`.
    with ThreadPoolExecutor(1, "jaxsim") as pool:
        try:
            found = pool.submit(run, compiler, device).result()
        except CompilerError as error:
            _warn(str(error))
            return False
        except Exception as error:  # Whatever went wrong, XLA's form may still work.
            _warn(f"a test kernel failed to run ({_first_line(error)})")
            return False
        # XLA's form compiles soonest for a CPU.
        expected = pool.submit(run, None, host_cpu() or device).result()
    if difference := disagreement(found, expected):
        _warn(f"a test kernel {difference}")
    return difference is None


def disagreement(
    found: np.ndarray, expected: np.ndarray, tolerance: float = _TOLERANCE
) -> str | None:
    """In words, unless a kernel's rows are as near to those of XLA's form as rounding allows."""
    same = np.isclose(found, expected, tolerance, tolerance).reshape(len(found), -1).all(1)
    if same.mean() >= _SHARE_THAT_MUST_AGREE:
        return None
    return f"differed from XLA's form in {np.sum(~same)} of {len(same)} results"


@functools.cache
def _warn(cause: str) -> None:
    warnings.warn(
        f"jaxsim is using XLA's slower form in place of its own kernels: {cause}. "
        "JAXSIM_KERNELS=off makes that choice without this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
