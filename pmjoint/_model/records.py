"""A cohort's marker values and episodes, read for one design, and the rows that they make."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from .._data.cohort import Cohort
from .._data.episodes import Histories, single_episodes
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._quadrature.time import Breaks
from .._ragged import ragged, unit_rows
from .._threads import CORES
from .._typing import Floats, Ints
from . import slots
from .design import Design, read_outcomes
from .measurement import Values
from .rows import Rows

SHARD_SIZE = 8192  # subjects; it bounds the memory that building rows takes
_PILOT = 12_000  # subjects
_WORTH_A_THREAD = 1000  # subjects


@dataclass(frozen=True, eq=False)
class Records:
    """A cohort's marker values and outcomes, read for one design."""

    design: Design
    cohort: Cohort
    outcomes: Outcomes
    values: Mapping[str, Values]
    only: tuple[Ints, ...] = ()  # if given, these runs of subjects stand in for all
    _marker_rows: dict[bytes, list[Rows]] = field(default_factory=dict, init=False, repr=False)
    _breaks: dict[int, Breaks] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, design: Design, study: StudyData) -> Self:
        cohort = study.cohort
        outcomes = read_outcomes(study, {k: c.spec for k, c in design.causes.items()})
        return cls(design, cohort, outcomes, {k: m.read(cohort) for k, m in design.markers.items()})

    def without_events(self, entry: Floats | None = None) -> Self:
        """Return the records as they stood at `entry`, by default 0: the markers, and no event."""
        start = np.zeros(len(self.cohort)) if entry is None else entry
        return replace(self, outcomes=Outcomes(start, start, start, np.full(len(start), -1)))

    @cached_property
    def start(self) -> Floats:
        """The time from which each subject's hazards run."""
        return self.design.clock.exposed_from(self.outcomes.entry)

    @property
    def is_truncated(self) -> bool:
        """Whether the likelihood is divided by the probability of surviving to enter."""
        return bool((self.outcomes.entry > self.start).any())

    def runs(self, subjects: Ints | None = None) -> list[Ints]:
        """Split sorted subjects, by default all, into shards: enough of them to use the cores."""
        if subjects is None and self.only:
            return list(self.only)
        subjects = np.arange(len(self.cohort)) if subjects is None else subjects
        n = len(subjects)
        return np.array_split(subjects, max(-(-n // SHARD_SIZE), min(CORES, n // _WORTH_A_THREAD)))

    @property
    def is_large(self) -> bool:
        """Whether rows take enough time and memory to be built sparingly."""
        return len(self.cohort) > 2 * _PILOT and not self.only

    def pilot(self) -> Self:
        """Return a spread of a large study's subjects, for a first search."""
        if not self.is_large:
            return self
        runs = np.array_split(np.arange(len(self.cohort)), 8)
        return replace(self, only=tuple(run[: _PILOT // 8] for run in runs))

    def values_of(self, name: str, run: Ints) -> Values:
        values = self.values[name]
        return values.take(unit_rows(values.subject, run)[1])

    def marker_rows(self, run: Ints) -> list[Rows]:
        """Return the rows of these subjects' values. The first few calls' are kept."""
        if (key := run.tobytes()) in self._marker_rows:
            return self._marker_rows[key]
        markers = [self.design.markers[name] for name in self.values]
        rows = [r for m in markers for r in m.likelihood(self.cohort, self.values_of(m.name, run))]
        if not self.is_large and len(self._marker_rows) < 16:
            self._marker_rows[key] = rows
        return rows

    def breaks(self, nodes: int) -> Breaks:
        if nodes not in self._breaks:
            # Breaking at entry gives the time before it the same nodes above and below the line.
            late = np.flatnonzero(self.outcomes.entry > self.start)
            entries = late, self.outcomes.entry[late]
            self._breaks[nodes] = self.design.breaks(self.cohort, nodes, entries)
        return self._breaks[nodes]

    def histories(self, subject: Ints, nodes: int) -> Histories:
        """List the courses of these subjects. An interval's possible times are its `nodes`."""
        _, after, end, cause = self.outcomes
        inexact, exact = (
            subject[after[subject] < end[subject]],
            subject[after[subject] == end[subject]],
        )
        interval, time, weight = self.design.time_nodes(
            inexact, after[inexact], end[inexact], self.breaks(nodes), nodes
        )
        subject, time = np.r_[exact, inexact[interval]], np.r_[end[exact], time]
        log_weight = np.r_[np.zeros(len(exact)), np.log(weight)]
        order, causes = np.argsort(subject, kind="stable"), len(self.design.causes)
        is_unknown = cause[subject[order]] == causes
        index, k = ragged(np.where(is_unknown, causes, 1))
        kept = order[index]
        event = np.where(is_unknown[index], k, cause[subject[kept]])
        episodes = single_episodes(self.start[subject[kept]], time[kept], event, causes)
        return Histories(subject[kept], log_weight[kept], episodes)

    def before_entry(self, subject: Ints) -> Histories:
        """List survival until entry, for those of these subjects whom it selected."""
        late = subject[(self.outcomes.entry > self.start)[subject]]
        times = self.start[late], self.outcomes.entry[late]
        episodes = single_episodes(*times, np.full(len(late), -1), len(self.design.causes))
        return Histories(late, np.zeros(len(late)), episodes)

    def event_rows(self, histories: Histories, nodes: int) -> list[Rows]:
        """Return the rows of each cumulative hazard and then of each event, by history."""
        design, episodes = self.design, histories.episodes
        subject, ended = histories.subject[episodes.history], np.flatnonzero(episodes.event >= 0)
        episode, time, weight = design.time_nodes(
            subject, episodes.start, episodes.stop, self.breaks(nodes), nodes, episodes.event >= 0
        )
        # One evaluation of the formulas serves both.
        every, times = np.r_[episode, ended], np.r_[time, episodes.stop[ended]]
        hazards = design.hazards(self.cohort, subject[every], times, episodes.origin[every])
        # Hazards that share these arrays share their packed tables too.
        exposed, with_event = episodes.history[episode], episodes.history[ended]
        exposures, events = [], []
        for k, rows in enumerate(hazards):
            at_nodes = rows.take(slice(len(episode)), exposed)
            at_end = rows.take(slice(len(episode), None), with_event)
            exposures += design.weighted(
                [at_nodes], weight * episodes.at_risk[episode, k], exposed, slots.EXPOSURE
            )
            events += design.weighted(
                [at_end], 1.0 * (episodes.event[ended] == k), with_event, slots.EVENT
            )
        return exposures + events
