import os
import platform
import subprocess
import sys

import pytest

# The command's own entry point, with JAX's count of hits and misses printed at the end.
PROGRAM = """
import atexit, jax, runpy
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
atexit.register(lambda: print(events.count("cache_hits"), events.count("cache_misses")))
runpy.run_module("jaxsim")
"""


@pytest.fixture
def run(tmp_path):
    def run(**settings):
        inherited = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        finished = subprocess.run(
            [sys.executable, "-c", PROGRAM, "run", "birth_death", "--replicates", "1"],
            env=inherited | {"XDG_CACHE_HOME": str(tmp_path / "home")} | settings,
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stderr
        assert all("%|" in line for line in finished.stderr.splitlines() if line)
        _, *table, counts = finished.stdout.splitlines()
        return table, *map(int, counts.split())

    return run


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_a_broken_cache_changes_nothing(run, tmp_path):
    table, hits, misses = run()
    assert hits == 0
    assert list(tmp_path.glob("home/jaxsim/jit_resume-*"))
    assert run() == (table, misses, 0)

    # Damaged entries are replaced, and old ones removed.
    for entry in tmp_path.rglob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    old = tmp_path / "home/jaxsim/jit_other-0-cache"
    old.touch()
    os.utime(old, (0, 0))
    assert run() == (table, 0, misses)
    assert run() == (table, misses, 0)
    assert not old.exists()

    # Folders in the entries' places refuse even a user whom permissions do not stop.
    for entry in list(tmp_path.rglob("*-cache")):
        entry.unlink()
        entry.mkdir()
    (tmp_path / "home/jaxsim").chmod(0o500)
    assert run()[:2] == (table, 0)

    (tmp_path / "file").touch()
    assert run(XDG_CACHE_HOME=str(tmp_path / "file")) == (table, 0, 0)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names an x86 instruction set")
def test_jax_keys_entries_by_the_instruction_set():
    # This part of the key alone, since the flag that stands for another CPU is hashed as well.
    program = (
        "import hashlib, jax, numpy; from jax._src import cache_key; key = hashlib.sha256(); "
        "cache_key._hash_accelerator_config(key, numpy.array(jax.devices('cpu'))); "
        "print(key.hexdigest())"
    )
    keys = [
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"XLA_FLAGS": f})
        for f in ("", "", "--xla_cpu_max_isa=SSE4_2")
    ]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.slow
def test_jax_own_settings_win(run, tmp_path):
    assert run(JAX_ENABLE_COMPILATION_CACHE="false")[1:] == (0, 0)
    chosen = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "chosen")}
    run(**chosen, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    assert list(tmp_path.glob("chosen/*-cache"))
    assert not (tmp_path / "home").exists()
