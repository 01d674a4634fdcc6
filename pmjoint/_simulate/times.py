"""Finds the clock that a study's schedule follows, and looks times up in a schedule."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._data.outcomes import Outcomes
from .._data.outside import ROUNDING
from .._ragged import sort_keys, split_keys
from .._typing import Bools, Floats, Ints

type Keys = Any  # (subject, time) pairs as sorted `sort_keys`


def tolerance(outcomes: Outcomes) -> float:
    """Return the difference below which two of a study's times are the same."""
    return ROUNDING * float(outcomes.end.max())


def counts_from_entry(time: Floats, entry: Floats) -> bool:
    """Say if a schedule counts from each subject's entry, rather than on the study's clock.

    Its times cluster on the clock that it follows, so that is the one on which their entropy is
    lower. The entropy is estimated from the spacings of the sorted times.
    """
    if not entry.any():
        return False
    if len(time) < 3:
        return True
    lag, least = int(np.sqrt(len(time))), ROUNDING * time.max()

    def entropy(values: Floats) -> float:
        ordered = np.sort(values)
        return float(np.log(ordered[lag:] - ordered[:-lag] + least).mean())

    return entropy(time - entry) <= entropy(time)


def around(keys: Keys, subject: Ints, time: Floats) -> tuple[Floats, Floats]:
    """Return the subject's time before each `time` and the one at or after it, or infinities."""
    owner, when = split_keys(np.r_[-1, keys, -1])
    following = np.searchsorted(keys, sort_keys(subject, time)) + 1
    before = np.where(owner[following - 1] == subject, when[following - 1], -np.inf)
    return before, np.where(owner[following] == subject, when[following], np.inf)


def count_until(keys: Keys, subject: Ints, time: Floats) -> Ints:
    """Count all the keys up to each (subject, time). A difference of two counts an interval's."""
    return np.searchsorted(keys, sort_keys(subject, time), "right")


def is_among(keys: Keys, subject: Ints, time: Floats, within: float) -> Bools:
    return count_until(keys, subject, time + within) > count_until(keys, subject, time - within)


def in_turn(subject: Ints, chosen: Bools) -> Iterator[Ints]:
    """Yield the positions of the subjects' first chosen events, then their second, and so on."""
    left = np.flatnonzero(chosen)
    while len(left):
        is_first = np.diff(subject[left], prepend=-1) != 0
        yield left[is_first]
        left = left[~is_first]
