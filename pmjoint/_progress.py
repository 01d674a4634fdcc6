"""Says what a long call is doing, on the "pmjoint" logger. A short call says nothing."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ._threads import one_blas_thread

PATIENCE = 3.0  # seconds
logger = logging.getLogger("pmjoint")


class _Wait:
    def __init__(self, stage: str) -> None:
        self.stage, self.is_long, self._said = stage, False, ""

    def expire(self) -> None:
        self.is_long = True
        self.say()

    def say(self) -> None:
        if self.stage != self._said:
            self._said = self.stage
            logger.warning("%s.", self.stage)


_current: ContextVar[_Wait | None] = ContextVar("wait", default=None)


@contextmanager
def waiting(doing: str) -> Iterator[None]:
    """Time a call, as a decorator or a block. Inside another, it is a stage of that one.

    Every long call passes through here, so this is also where BLAS is held to one thread.
    """
    if _current.get() is not None:
        stage(doing)
        yield
        return
    wait = _Wait(doing)
    timer, token = threading.Timer(PATIENCE, wait.expire), _current.set(wait)
    timer.daemon = True
    timer.start()
    try:
        with one_blas_thread:
            yield
    finally:
        timer.cancel()
        _current.reset(token)


def stage(doing: str, at_once: bool = False) -> None:
    """Name what the call goes on to. It is said `at_once`, or else if the wait is long."""
    wait = _current.get() or _Wait(doing)
    wait.stage = doing
    if at_once or wait.is_long:
        wait.say()


@contextmanager
def progress_bar(total: int, unit: str) -> Iterator[Callable[[int], Any]]:
    """Yield a function that counts work as done. A bar shows the count once the wait is long."""
    from tqdm import tqdm

    wait = _current.get()
    doing = wait and wait.stage
    is_quiet = not logger.isEnabledFor(logging.WARNING)
    with tqdm(total=total, desc=doing, unit=f" {unit}", delay=PATIENCE, disable=is_quiet) as bar:
        lock = threading.Lock()

        def advance(done: int) -> None:
            with lock:
                bar.update(done)

        yield advance
