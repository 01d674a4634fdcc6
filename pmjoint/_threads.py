"""Spreads work over the cores. The kernel releases the GIL, so threads are enough."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, cached_property

from joblib import cpu_count
from numba.core.config import NUMBA_NUM_THREADS  # type: ignore[attr-defined]
from threadpoolctl import ThreadpoolController

# Numba counts the machine's cores, where joblib also knows a container's quota.
CORES: int = min(NUMBA_NUM_THREADS, cpu_count())
_NAME = "pmjoint"
_BATCHES = 8  # for each core


@cache
def _pool(cores: int, process: int) -> ThreadPoolExecutor:
    # A forked process inherits a pool, but not its threads.
    return ThreadPoolExecutor(cores, _NAME)


class _OneBlasThread:
    """Holds BLAS to one thread while any call is inside.

    Its threads only get in the way of ours, and can stall a search for the mode tenfold.
    """

    def __init__(self) -> None:
        self._lock, self._calls, self._limit = threading.Lock(), 0, ExitStack()

    @cached_property
    def _libraries(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._limit.enter_context(self._libraries.limit(limits=1, user_api="blas"))
            self._calls += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                self._limit.close()


one_blas_thread = _OneBlasThread()


def spread[T, R](function: Callable[[T], R], items: Iterable[T], cores: int = CORES) -> list[R]:
    """Map in order. Work that is already on one of the threads stays there."""
    items = list(items)
    if cores == 1 or len(items) == 1 or threading.current_thread().name.startswith(_NAME):
        return list(map(function, items))
    # Handing over an item costs as much as a small study's likelihood, so many go together.
    batches = [items[each.start : each.stop] for each in split(len(items), _BATCHES * cores)]
    done = _pool(cores, os.getpid()).map(lambda batch: list(map(function, batch)), batches)
    return [result for batch in done for result in batch]


def split(items: int, parts: int) -> list[range]:
    """Cut range(items) into about `parts` even runs, none of them empty."""
    parts = max(min(parts, items), 1)
    return [range(items * i // parts, items * (i + 1) // parts) for i in range(parts)]
