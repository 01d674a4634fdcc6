"""Indexing and sorting, for arrays in which each subject has its own number of rows."""

from typing import Any

import numpy as np

from ._typing import Floats, Ints


def ragged(counts: Ints) -> tuple[Ints, Ints]:
    """Number the items of runs with the given lengths: each one's run, and its place in it."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - (np.cumsum(counts) - counts)[run]


def unit_rows(owner: Ints, subject: Ints) -> tuple[Ints, Ints]:
    """Find the rows of each `subject` among the sorted `owner`: each one's unit, and its index."""
    low, high = (np.searchsorted(owner, subject, side) for side in ("left", "right"))
    unit, step = ragged(high - low)
    return unit, low[unit] + step


def sort_keys(subject: Any, time: Any) -> Any:
    """Join subjects and times in keys that NumPy sorts and searches, by subject and then time."""
    return subject + 1j * time  # complex numbers sort by real part, then imaginary


def split_keys(keys: Any) -> tuple[Ints, Floats]:
    """Undo `sort_keys`."""
    return keys.real.astype(np.intp), keys.imag
