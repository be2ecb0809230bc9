"""Compiles a kernel, for a card or for the host, and has XLA launch it."""

import ctypes
import enum
import functools
import json
import math
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import jax

from jaxsim.backend.cache import kept
from jaxsim.backend.cuda import THREADS_PER_BLOCK, Kernel


class CompilerError(Exception):
    """A compiler is missing, or has refused a kernel."""


class Compiler(enum.Enum):
    """What compiles a kernel: NVIDIA's library for a card, or LLVM for a CPU's lanes.

    The host's C++ compiler stands in for NVIDIA's in tests.
    """

    NVRTC = enum.auto()
    HOST = enum.auto()
    LLVM = enum.auto()

    @property
    def platform(self) -> str:
        return "gpu" if self is Compiler.NVRTC else "cpu"

    def launcher(
        self,
        kernel: Kernel,
        threads: int,
        results: Sequence[jax.ShapeDtypeStruct],
        aliases: dict[int, int],
    ) -> Callable[..., Sequence[jax.Array]]:
        """A JAX function of the kernel's operands. It works under `jit`, on XLA's own stream."""
        if self is Compiler.HOST:
            return jax.ffi.ffi_call(_host_target(kernel), results, input_output_aliases=aliases)
        launch = {
            "name": kernel.name,
            "kernel_type": "ptx",
            "kernel_data": ptx_of(kernel),
            "grid_x": math.ceil(threads / THREADS_PER_BLOCK),
            "block_x": THREADS_PER_BLOCK,
            **dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1),
            "shared_mem_bytes": 0,
        }
        config = ", ".join(f"{name} = {json.dumps(value)}" for name, value in launch.items())
        # The target is internal to XLA, which is why `kernels` tests it before its first use.
        return jax.ffi.ffi_call(
            "__gpu$xla.gpu.ptx",
            results,
            input_output_aliases=aliases,
            custom_call_api_version=2,
            legacy_backend_config=f"{{{config}}}",
        )


# The driver compiles PTX for its own card, but refuses a version later than its own, which a newer
# NVRTC would state. Nothing here needs more than CUDA 12.0 had.
_PTX_VERSION = "8.0"


@functools.lru_cache(maxsize=128)
def ptx_of(kernel: Kernel) -> str:
    """PTX for the oldest architecture that NVRTC knows, which every later card also runs."""
    try:
        from cuda.bindings import nvrtc

        architecture = min(nvrtc.nvrtcGetSupportedArchs()[1])
    except (ImportError, RuntimeError) as error:
        raise CompilerError(
            f"NVRTC could not be loaded ({str(error).splitlines()[0]}); it comes with jaxsim's "
            "extras cuda12 and cuda13"
        ) from error
    key = kernel.source, nvrtc.nvrtcVersion()[1:]
    return kept(key, functools.partial(_compiled_by, nvrtc, kernel, architecture))


def _compiled_by(nvrtc: ModuleType, kernel: Kernel, architecture: int) -> str:
    def read(
        size: Callable[[object], tuple[int, int]], get: Callable[[object, bytes], object]
    ) -> str:
        buffer = b" " * size(program)[1]
        get(program, buffer)
        return buffer.decode().rstrip("\0")

    # Division is exact by default.
    options = [f"--gpu-architecture=compute_{architecture}", "--fmad=false"]
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompilerError(f"NVRTC refused a kernel: {_first_error(log)}")
        ptx = read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return re.sub(r"(?m)^\.version .*", f".version {_PTX_VERSION}", ptx)


def _first_error(log: str) -> str:
    return next((line for line in log.splitlines() if "error" in line), log.strip())


# XLA's C interface, since its C++ one takes seconds to compile.
_HANDLER = """
#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* call) {{
  auto* asked = call->extension_start;
  if (asked && asked->type == XLA_FFI_Extension_Metadata) {{
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)asked)->metadata;
    metadata->api_version.major_version = XLA_FFI_API_MAJOR;
    metadata->api_version.minor_version = XLA_FFI_API_MINOR;
    metadata->traits = 0;
    return nullptr;
  }}
  void* buffers[{count}];
  for (int i = 0; i < {count}; i++) {{
    void* each = i < call->args.size ? call->args.args[i] : call->rets.rets[i - call->args.size];
    buffers[i] = ((XLA_FFI_Buffer*)each)->data;
  }}
  for (int thread = 0; thread < *(int*)buffers[0]; thread++) {name}(thread, {arguments});
  return nullptr;
}}
"""


@functools.cache  # XLA keeps a target for good, so its library must stay loaded.
def _host_library(kernel: Kernel) -> ctypes.CDLL:
    arguments = ", ".join(f"({pointer})buffers[{i}]" for i, pointer in enumerate(kernel.pointers))
    handler = _HANDLER.format(count=len(kernel.pointers), name=kernel.name, arguments=arguments)
    options = ["-O1", "-ffp-contract=off", "-fno-math-errno", "-std=c++17", "-shared", "-fPIC"]
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *options, "-I", jax.ffi.include_dir()]
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "kernel.cc"), Path(folder, f"{kernel.name}.so")
        source.write_text(kernel.source + handler)
        try:
            subprocess.run(
                [*command, source, "-o", path], capture_output=True, text=True, check=True
            )
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise CompilerError(
                f"the C++ compiler {command[0]!r} could not be used: {error}"
            ) from error
        except subprocess.CalledProcessError as error:
            raise CompilerError(
                f"{command[0]} refused a kernel: {_first_error(error.stderr)}"
            ) from error
    jax.ffi.register_ffi_target(kernel.name, jax.ffi.pycapsule(library.handler))
    return library


def _host_target(kernel: Kernel) -> str:
    _host_library(kernel)
    return kernel.name
