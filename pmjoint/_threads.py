"""Spreads work over the cores. The kernel releases the GIL, so threads are enough."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from joblib import cpu_count
from numba.core.config import NUMBA_NUM_THREADS  # type: ignore[attr-defined]

# Numba counts the machine's cores, where joblib also knows a container's quota.
CORES: int = min(NUMBA_NUM_THREADS, cpu_count())
_NAME = "pmjoint"


@cache
def _pool(cores: int, process: int) -> ThreadPoolExecutor:
    # A forked process inherits a pool, but not its threads.
    return ThreadPoolExecutor(cores, _NAME)


def spread[T, R](function: Callable[[T], R], items: Iterable[T], cores: int = CORES) -> list[R]:
    """Map in order. Work that is already on one of the threads stays there."""
    items = list(items)
    if cores == 1 or len(items) == 1 or threading.current_thread().name.startswith(_NAME):
        return list(map(function, items))
    return list(_pool(cores, os.getpid()).map(function, items))


def split(items: int, parts: int) -> list[range]:
    """Cut range(items) into about `parts` even runs, none of them empty."""
    parts = max(min(parts, items), 1)
    return [range(items * i // parts, items * (i + 1) // parts) for i in range(parts)]
