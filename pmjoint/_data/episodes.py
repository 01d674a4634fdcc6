"""Time at risk, as rows. One outcome, delayed entry, recurrences and states are all such rows."""

from typing import NamedTuple

import numpy as np

from .._typing import Bools, Floats, Ints


class Episodes(NamedTuple):
    """Stretches (start, stop] in which a subject is at risk of some hazards, sorted by history."""

    history: Ints
    start: Floats
    stop: Floats
    at_risk: Bools  # (episodes, hazards)
    origin: Floats  # (episodes, hazards): the time from which each baseline's clock runs
    event: Ints  # the hazard whose event comes at `stop`, or -1


class Histories(NamedTuple):
    """The courses that subjects' follow-up may have taken, sorted by subject.

    Most subjects have one. An event of unknown cause or time gives one for each possibility, and
    the subject's likelihood is their weighted sum. Each is one unit of the kernel.
    """

    subject: Ints
    log_weight: Floats
    episodes: Episodes


def single_episodes(start: Floats, stop: Floats, event: Ints, hazards: int) -> Episodes:
    """Give each history one episode, at risk of every hazard on the study's clock."""
    shape = len(start), hazards
    return Episodes(
        np.arange(len(start)), start, stop, np.ones(shape, bool), np.zeros(shape), event
    )
