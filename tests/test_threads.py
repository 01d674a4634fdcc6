"""How many cores are used."""

import builtins
import io
import os
import runpy
import sys

import numba.core.config
import pytest

from pmjoint import _threads

QUOTA = "/sys/fs/cgroup/cpu.max"


@pytest.mark.skipif(sys.platform != "linux", reason="containers' quotas are Linux's")
@pytest.mark.parametrize(
    ("quota", "numba_threads", "cores"), [("200000", 64, 2), ("200000", 1, 1), ("max", 64, 64)]
)
def test_a_container_uses_its_share_of_64_cores(quota, numba_threads, cores, monkeypatch):
    exists, real_open = os.path.exists, builtins.open

    def fake_open(path, *args, **options):
        return (
            io.StringIO(f"{quota} 100000") if path == QUOTA else real_open(path, *args, **options)
        )

    with monkeypatch.context() as patch:
        patch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
        patch.setattr(os.path, "exists", lambda path: path == QUOTA or exists(path))
        patch.setattr(builtins, "open", fake_open)
        patch.setattr(numba.core.config, "NUMBA_NUM_THREADS", numba_threads)
        found = runpy.run_path(_threads.__file__)["CORES"]
    assert found == cores
