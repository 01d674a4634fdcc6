"""How each subject's follow-up began and ended."""

from typing import NamedTuple

from .._typing import Floats, Ints


class Outcomes(NamedTuple):
    """How each subject's follow-up began and ended."""

    entry: Floats
    after: Floats  # an event lies in (after, end], or is at the end if the two are equal
    end: Floats
    cause: Ints  # -1 if censored; the number of causes if unknown
