"""The unit in which the benchmarks report times."""

import subprocess
import sys
import time


def time_import():
    """The unit of time that carries over between machines. The first try fills the disk cache."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import pymc, arviz, nutpie"], check=True)
        seconds.append(time.perf_counter() - start)
    return min(seconds)
