"""Compiles with numba, and keeps its disk cache from serving old code.

numba notices a change only in the file of a cached function, not in those of the functions that
it calls. It names a cache file after the function, so each name gets a digest of all that code.
"""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

# All that compiled code reads from outside its own folder.
_CALLED = ("_simd/*.py", "_kernel/*.py", "_model/slots.py")

_compile: Any = partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)
# Routines that only other compiled code calls need no Python entry point, and compile sooner.
# They make no arrays, so they need not count references either.
routine = _compile(no_cpython_wrapper=True, _nrt=False)
summing_routine = _compile(no_cpython_wrapper=True, _nrt=False, fastmath={"reassoc", "contract"})


@cache
def _digest(folder: Path) -> str:
    package = Path(__file__).parents[1]
    sources = [path for pattern in _CALLED for path in sorted(package.glob(pattern))]
    sources += sorted(folder.glob("*.py")) if folder.is_relative_to(package) else []
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _versioned(function: Any) -> Callable[..., Any]:
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    folder = Path(function.__code__.co_filename).parent
    copy.__qualname__ = f"{function.__qualname__}_{_digest(folder)}"
    return copy


def entry_point(function: Any) -> Any:
    """Compile a function for Python to call. It releases the GIL."""
    return _compile(_versioned(function), cache=True, nogil=True)


def short_entry_point(function: Any) -> Any:
    """As `entry_point`, for work that is shorter than handing the GIL over and back."""
    return _compile(_versioned(function), cache=True)


@cache
def callback(function: Any, signature: Any) -> Any:
    """Compile a function for the kernel to call by address. The cache keeps its code alive."""
    return numba.cfunc(signature, cache=True, error_model="numpy")(_versioned(function))
