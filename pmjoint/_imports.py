"""On a small study, importing takes longer than fitting."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quickly() -> Iterator[None]:
    """Pause the garbage collector, which takes a sixth of an import's time and frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # This files what was imported as old, so that it is not searched again and again.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
