"""A cohort's marker values and episodes, read for one design, and the rows that they make."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from .._data.cohort import Cohort
from .._data.episodes import Episodes
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._quadrature.time import Breaks
from .._ragged import sort_keys, split_keys, unit_rows
from .._threads import CORES
from .._typing import Bools, Floats, Ints
from . import slots
from .courses import Courses
from .design import Design
from .graph import STATE_CLOCK, RiskSet
from .histories import Histories, possible_histories
from .marker_rows import value_rows
from .measurement import Values
from .rows import Rows, add_up, for_units, renumbered

SHARD_SIZE = 8192  # subjects; it bounds the memory that building rows takes
_RARE, _LAST = 30, 16  # subjects, in a sample
_PILOT = 12_000  # subjects
_WORTH_A_THREAD = 1000  # subjects


@dataclass(frozen=True, eq=False)
class Records:
    """A cohort's marker values and outcomes, read for one design."""

    design: Design
    cohort: Cohort
    outcomes: Outcomes
    values: Mapping[str, Values]
    only: tuple[tuple[Ints, float], ...] = ()  # any runs that stand in for all, with their weights
    knows_classes: bool = False  # the cohort's latent classes are taken as they stand
    _marker_rows: dict[bytes, list[Rows]] = field(default_factory=dict, init=False, repr=False)
    _breaks: dict[Any, Breaks] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, design: Design, study: StudyData) -> Self:
        cohort = design.labelled(study.cohort)
        values = {name: marker.read(cohort) for name, marker in design.markers.items()}
        return cls(design, cohort, design.outcomes(cohort, study.entry, study.end, values), values)

    @property
    def is_mixture(self) -> bool:
        return self.design.membership is not None and not self.knows_classes

    def in_classes(self, classes: Ints) -> Self:
        assert self.design.membership is not None
        cohort = self.cohort.in_classes(classes, self.design.membership.k)
        return replace(self, cohort=cohort, knows_classes=True)

    @cached_property
    def _classes(self) -> list[Self]:
        assert self.design.membership is not None
        return [
            self.in_classes(np.full(len(self.cohort), c)) for c in range(self.design.membership.k)
        ]

    @property
    def classes(self) -> list[Self]:
        """The records with everyone in each latent class in turn, or else just these."""
        return self._classes if self.is_mixture else [self]

    def membership_rows(self, subject: Ints, c: int) -> list[Rows]:
        if not self.is_mixture:
            return []
        assert self.design.membership is not None
        return self.design.membership.rows(self.cohort, subject, self.outcomes.entry, c)

    def unit_rows(self, histories: Histories, nodes: int, run: Ints | None) -> list[Rows]:
        """Return the rows of each history in each class, with the values of a `run` of subjects."""
        groups = []
        for c, own in enumerate(self.classes):
            rows = own.event_rows(histories, nodes) + self.membership_rows(histories.subject, c)
            if run is not None:
                rows += [for_units(each, histories.subject) for each in own.marker_rows(run)]
            groups += renumbered(rows, len(self.classes), c) if self.is_mixture else rows
        return groups

    def without_events(self, entry: Floats | None = None) -> Self:
        """Return the records as they stood at `entry`, by default 0: the markers, and no event."""
        start = np.zeros(len(self.cohort)) if entry is None else entry
        return replace(self, outcomes=self.outcomes.until(start))

    @cached_property
    def start(self) -> Floats:
        """The time from which each subject's hazards run."""
        return self.design.clock.exposed_from(self.outcomes.entry)

    @property
    def is_truncated(self) -> bool:
        """Whether the likelihood is divided by the probability of surviving to enter.

        That holds the sum of latent classes' odds too.
        """
        return self.is_mixture or bool((self.outcomes.entry > self.start).any())

    def runs(self, subjects: Ints | None = None) -> list[Ints]:
        """Split sorted subjects, by default all, into shards: enough of them to use the cores."""
        if subjects is None and self.only:
            return [run for run, _ in self.only]
        subjects = np.arange(len(self.cohort)) if subjects is None else subjects
        n = len(subjects)
        return np.array_split(subjects, max(-(-n // SHARD_SIZE), min(CORES, n // _WORTH_A_THREAD)))

    @property
    def is_large(self) -> bool:
        """Whether rows take enough time and memory to be built sparingly."""
        return len(self.cohort) > 2 * _PILOT and not self.only

    def pilot(self) -> Self:
        """Return a spread of a large study's subjects, for a first search."""
        return self.sample(_PILOT) if self.is_large else self

    def sample(self, count: int) -> Self:
        """Let some subjects stand in for all. They are spread over the outcomes and their times.

        A rare cause's events, and the last to be followed, say too much to be left to chance.
        """
        cause, end = self.outcomes.cause, self.outcomes.end
        kind, sizes = np.unique(cause, return_inverse=True, return_counts=True)[1:]
        is_kept = ((sizes * count < _RARE * len(end)) & (sizes <= count // 2))[kind]
        is_kept &= is_kept.sum() <= count - _LAST  # or too few would be left to sample
        is_kept[np.argsort(end, kind="stable")[-_LAST:]] = True
        order = np.lexsort([end, cause])
        rest, count = order[~is_kept[order]], count - _LAST
        chosen = np.sort(rest[((np.arange(count) + 0.5) * len(rest) / count).astype(np.intp)])
        runs = [(run, len(rest) / count) for run in self.runs(chosen)]
        return replace(self, only=((np.flatnonzero(is_kept), 1.0), *runs))

    def values_of(self, name: str, run: Ints) -> Values:
        values = self.values[name]
        return values.take(unit_rows(values.subject, run)[1])

    def marker_rows(self, run: Ints) -> list[Rows]:
        """Return the rows of these subjects' values. The first few calls' are kept."""
        if (key := run.tobytes()) in self._marker_rows:
            return self._marker_rows[key]
        markers = [self.design.markers[name] for name in self.values]
        rows = [r for m in markers for r in value_rows(m, self.cohort, self.values_of(m.name, run))]
        if not self.is_large and len(self._marker_rows) < 16:
            self._marker_rows[key] = rows
        return rows

    def breaks(self, nodes: int, risk_set: RiskSet | None = None) -> Breaks:
        if (nodes, risk_set) not in self._breaks:
            # Breaking at entry gives the time before it the same nodes above and below the line.
            late = np.flatnonzero(self.outcomes.entry > self.start)
            more = [(late, self.outcomes.entry[late])]
            self._breaks[nodes, risk_set] = self.design.breaks(self.cohort, nodes, risk_set, *more)
        return self._breaks[nodes, risk_set]

    def find_breaks(self, nodes: int) -> None:
        """Find them once, before threads need them."""
        for risk_set in self.design.graph.risk_sets:
            for each in self.classes:
                each.breaks(nodes, risk_set)

    def histories(self, subject: Ints, nodes: int) -> Histories:
        """List the histories of these subjects. An interval's possible times are its `nodes`."""
        design, recorded = self.design, Histories.recorded(self.outcomes, subject)
        rule = partial(self._interval_rule, nodes)
        return possible_histories(design.graph, design.hidden, recorded, rule, self.cohort.ids)

    def _interval_rule(
        self, nodes: int, subject: Ints, start: Floats, end: Floats
    ) -> tuple[Ints, Floats, Floats]:
        """Place nodes for the time of an event. The integrand jumps where it passes another."""
        design, events, breaks = self.design, self.outcomes.events, self.breaks(nodes)
        if not design.graph.is_competing:
            others = events.where(unit_rows(events.subject, np.unique(subject))[1])
            keys = np.r_[
                sort_keys(breaks.subject, breaks.time), sort_keys(others.subject, others.time)
            ]
            breaks = Breaks(breaks.common, *split_keys(np.unique(keys)), breaks.knots)
        on_state = [s for s in design.graph.risk_sets if s.clock == STATE_CLOCK]
        if not any(c.baseline.is_singular for s in on_state for c in design.select(s.hazards)):
            return design.time_nodes(subject, start, end, breaks, nodes)
        # The next hazard may be infinite if its event follows at once, so nodes crowd to the end.
        middle = (start + end) / 2
        early = design.time_nodes(subject, start, middle, breaks, nodes)
        interval, left, weight = design.time_nodes(
            subject, -end, -middle, breaks.mirrored(), nodes, origin=-end
        )
        late = interval, np.minimum(end[interval] - left, np.nextafter(end[interval], 0)), weight
        order = np.argsort(np.r_[early[0], interval], kind="stable")
        interval, time, weight = (np.r_[a, b][order] for a, b in zip(early, late, strict=True))
        return interval, time, weight

    def before_entry(self, subject: Ints) -> Histories:
        """List survival until entry, for those of these subjects whom it selected."""
        late = subject[(self.outcomes.entry > self.start)[subject] | self.is_mixture]
        histories = Histories.recorded(self.outcomes, late)
        return histories._replace(outcomes=histories.outcomes.until(histories.outcomes.entry))

    def episodes(self, histories: Histories, start: Floats | None = None) -> list[Episodes]:
        """Return each risk set's episodes from `start`, which is by subject."""
        courses = Courses(self.design.graph, histories.outcomes)
        since = (self.start if start is None else start)[histories.subject]
        return [courses.episodes(risk_set, since) for risk_set in self.design.graph.risk_sets]

    def event_rows(self, histories: Histories, nodes: int) -> list[Rows]:
        """Return the rows of each cumulative hazard and then of each event, by history."""
        exposures, events = {}, {}
        for risk_set, episodes in zip(
            self.design.graph.risk_sets, self.episodes(histories), strict=True
        ):
            found = self.episode_rows(risk_set, histories.subject, episodes, nodes)
            for k, (exposure, event) in zip(risk_set.hazards, found, strict=True):
                exposures[k] = exposure
                events[k] = (
                    add_up(event, self.design.layout.one) if risk_set.is_recurrent else event
                )
        return [rows[k] for rows in (exposures, events) for k in sorted(rows)]

    def episode_rows(
        self, risk_set: RiskSet, subject: Ints, episodes: Episodes, nodes: int
    ) -> list[tuple[Rows, Rows]]:
        """Return each hazard's exposure and event rows. `subject` owns each of the histories."""
        design, ended, spans = self.design, episodes.where(episodes.event >= 0), episodes
        if risk_set.is_recurrent:
            spans = episodes.joined(across_events=True)
        span, clock, weight = design.time_nodes(
            subject[spans.history],
            spans.start,
            spans.stop,
            self.breaks(nodes, risk_set),
            nodes,
            risk_set,
            spans.event >= 0,
            spans.origin,
        )
        # Hazards that share these arrays share their packed tables too.
        exposed, with_event = spans.history[span], ended.history
        # One evaluation of the formulas serves both.
        hazards = design.hazards(
            self.cohort,
            subject[np.r_[exposed, with_event]],
            np.r_[spans.origin[span] + clock, ended.stop],
            risk_set.hazards,
            np.r_[clock, ended.stop - ended.origin],
            dict(zip(risk_set.counted, np.r_[spans.counts[span], ended.counts].T, strict=True)),
        )
        found = []
        for k, rows in zip(risk_set.hazards, hazards, strict=True):
            at_nodes, at_end = (
                rows.take(slice(len(span)), exposed),
                rows.take(slice(len(span), None), with_event),
            )
            (exposure,) = design.weighted([at_nodes], weight, exposed, slots.EXPOSURE)
            (event,) = design.weighted([at_end], 1.0 * (ended.event == k), with_event, slots.EVENT)
            found.append((exposure, event))
        return found

    def hazards_at(self, subject: Ints, time: Floats) -> tuple[list[Rows], Bools]:
        """Return the log hazards after the recorded events, and mark (rows, hazards) at risk."""
        design, graph = self.design, self.design.graph
        now = Courses(graph, self.outcomes).at(subject, time, True)
        found: dict[int, Rows] = {}
        at_risk = graph.at_risk[now.state]
        for each in graph.risk_sets:
            counts = dict(zip(each.counted, now.counted(graph, each).T, strict=True))
            rows = design.hazards(
                self.cohort, subject, time, each.hazards, time - now.origin(each), counts
            )
            found |= dict(zip(each.hazards, rows, strict=True))
            at_risk[np.ix_((now.paused >= 0) & each.pauses, each.hazards)] = False
        return [found[k] for k in sorted(found)], at_risk
