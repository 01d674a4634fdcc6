"""Lets threads leave compiled code one at a time, so that none has to sleep for the GIL.

Waking a thread takes 50 microseconds or more, which is as long as a small study's gradient. So a
thread waits a little, awake, while another is in Python. No result relies on this.
"""

from typing import Any

import numba
import numpy as np
from numba.core import types

from .._typing import Ints
from .compilation import routine

IN_PYTHON = np.zeros(1, np.intp)  # whether a thread is between two compiled calls
_PATIENCE = 200_000  # looks, which take about 100 microseconds


def _look(typingctx: Any, flag: Any) -> Any:
    """Read a flag in a way that the compiler cannot lift out of a loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(flag)(context, builder, args[0]).data
        return builder.load_atomic(data, "monotonic", 8)

    return types.intp(flag), emit


look: Any = numba.extending.intrinsic(_look)


@routine
def wait_for_turn(in_python: Ints) -> None:
    for _ in range(_PATIENCE):
        if not look(in_python):
            break
    in_python[0] = 1
