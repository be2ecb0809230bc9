"""Compiling for an H100 without one: a kernel by ptxas, and a program by JAX's CUDA plugin."""

import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

# The SXM card with 80 GB, as XLA describes a device.
H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3352 * 10**9,
}


def toolkit():
    return Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0])


def tool(name, *arguments):
    done = subprocess.run([toolkit() / "bin" / name, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout + done.stderr


class Assembled(NamedTuple):
    registers: int
    spilled: int  # bytes
    machine_code: str | None


def assembled(ptx, listed=False):
    """What ptxas makes of a kernel for an H100."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = tool("ptxas", "-arch=sm_90", "--verbose", source, "-o", binary)
        return Assembled(
            int(re.search(r"(\d+) registers", report)[1]),
            sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
            tool("nvdisasm", "--print-code", binary) if listed else None,
        )


def without_a_card():
    """Call it before JAX first needs a device. Autotuning would run candidates on the card."""
    flags = f"--xla_gpu_cuda_data_dir={toolkit()} --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")


def cards(count):
    """Devices that programs can be compiled for, but not run on."""
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    card = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {fields} }}'
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(platform="cuda", target_config=card, topology=shape).devices
