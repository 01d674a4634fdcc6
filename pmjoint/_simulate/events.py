"""Draws event histories, given b."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._data.outcomes import Events, Outcomes, Pauses
from .._model.courses import Courses, Situation
from .._model.graph import STUDY_CLOCK
from .._model.records import Records
from .._model.rows import Rows, factors
from .._ragged import ragged
from .._typing import Floats, Ints

_TIME_NODES = 40
_GAP_POINTS, _GAP_POWER = 2000, 5  # of a gap baseline's table, which is dense near 0
_KEPT_COUNTS = 64  # sets of rows, one for each count that a hazard reads


class _GapTable(NamedTuple):
    """A baseline's integral since its restart, shape (strata, times)."""

    times: Floats
    totals: Floats
    log_scale: float  # taken out of the totals; an uncentred marker can make it hundreds

    def look_up(self, stratum: Ints, values: Floats, inverse: bool = False) -> Floats:
        found = np.empty(values.shape)
        for s, totals in enumerate(self.totals):
            x, y = (totals, self.times) if inverse else (self.times, totals)
            found[stratum == s] = np.interp(values[stratum == s], x, y)
        return found


class EventSimulator:
    """Simulates a run of subjects, from the entry of the `planned` outcomes until their end.

    Each time node stands for a stretch as long as its weight, in which a hazard is constant but
    for any gap baseline.
    """

    def __init__(self, planned: Records, subjects: Ints) -> None:
        design, cohort = planned.design, planned.cohort
        self._design, self._graph = design, design.graph
        self._planned = outcomes = planned.outcomes.take(subjects)
        self._start = Courses(design.graph, outcomes).at(
            np.arange(len(subjects)), outcomes.entry, False
        )
        self._unit, time, weight = design.time_nodes(
            subjects, outcomes.entry, outcomes.end, planned.breaks(_TIME_NODES), _TIME_NODES
        )
        self._step = ragged(np.bincount(self._unit, minlength=len(subjects)))[1]
        widths = self._by_subject(weight)
        self._edges = outcomes.entry[:, None] + np.cumsum(np.pad(widths, ((0, 0), (1, 0))), axis=1)
        causes = list(design.causes.values())

        def by_name(k: int, counts: tuple[float, ...]) -> dict[str, Floats]:
            names = design.graph.risk_set(k).counted
            return {n: np.full(len(time), c) for n, c in zip(names, counts, strict=True)}

        @lru_cache(_KEPT_COUNTS)
        def strata(k: int, counts: tuple[float, ...]) -> Floats:
            marks = causes[k].strata_at(cohort, subjects[self._unit], time, by_name(k, counts))
            return self._by_subject(marks.argmax(axis=1))

        @lru_cache(_KEPT_COUNTS)
        def rows(k: int, counts: tuple[float, ...]) -> Rows:
            so_far = by_name(k, counts)
            clock = None if design.graph.risk_set(k).clock == STUDY_CLOCK else False
            (found,) = design.hazards(cohort, subjects[self._unit], time, [k], clock, so_far)  # type: ignore[arg-type]
            return found.take(slice(None), self._unit)

        self._rows, self._strata = rows, strata

    def _by_subject(self, values: Floats | Ints) -> Floats:
        """Lay values by node out as (subjects, stretches), with 0 in the spare ones."""
        table = np.zeros((len(self._planned.end), self._step.max() + 1))
        table[self._unit, self._step] = values
        return table

    def _gap_table(self, k: int, params: Floats) -> _GapTable:
        (cause,) = self._design.select([k])
        longest = self._planned.end.max() - self._start.origins.min(initial=0)
        roots = np.linspace(0, 1, _GAP_POINTS + 1)
        roots = np.union1d(
            roots, np.minimum(np.array(cause.baseline.knots) / longest, 1) ** (1 / _GAP_POWER)
        )
        middles = (roots[1:] + roots[:-1]) / 2
        widths = longest * _GAP_POWER * middles ** (_GAP_POWER - 1) * np.diff(roots)
        rows = cause.baseline_rows(longest * middles**_GAP_POWER)
        log_rates = rows.predictor(factors(params), np.empty(0)).reshape(-1, len(middles))
        log_scale = float(log_rates.max())
        totals = np.pad(np.cumsum(np.exp(log_rates - log_scale) * widths, axis=1), ((0, 0), (1, 0)))
        return _GapTable(longest * roots**_GAP_POWER, totals, log_scale)

    def _next_times(
        self,
        who: Ints,
        rates: Floats,
        strata: Floats,
        since: Floats,
        origin: Floats,
        gaps: _GapTable | None,
        rng: np.random.Generator,
    ) -> Floats:
        """Draw when a hazard would next have an event, were it the only one, or infinity."""
        edges = np.maximum(self._edges[who], since[:, None]) - origin[:, None]
        low, high = edges[:, :-1], edges[:, 1:]
        if gaps is not None:
            low, high = (gaps.look_up(strata, each) for each in (low, high))  # type: ignore[arg-type]
        totals = np.cumsum(np.pad(rates * (high - low), ((0, 0), (1, 0))), axis=1)
        level = rng.exponential(size=len(who))
        step = (totals[:, 1:] < level[:, None]).sum(axis=1)
        hit = np.flatnonzero(step < rates.shape[1])
        at = hit, step[hit]
        clock = low[at] + (level[hit] - totals[at]) / rates[at]
        if gaps is not None:
            clock = gaps.look_up(strata[at], clock, inverse=True)  # type: ignore[arg-type]
        times = np.full(len(who), np.inf)
        times[hit] = np.maximum(origin[hit] + clock, np.nextafter(since[hit] + 1e-100, np.inf))
        return times

    def draw(
        self, params: Floats, effects: Floats, rng: np.random.Generator, most: int
    ) -> tuple[Outcomes, bool]:
        """Return the histories, and whether any was censored for having had the `most` events."""
        graph, planned, stays, values = (
            self._graph,
            self._planned,
            self._design.stay_lengths,
            factors(params),
        )
        now = Situation._make(each.copy() for each in self._start)
        time, end, resume = planned.entry.copy(), planned.end.copy(), planned.entry.copy()
        cause, going = np.full(len(end), -1), np.arange(len(end))
        sets = [graph.risk_set(k) for k in range(len(graph.hazards))]
        gaps = [
            None if s.clock == STUDY_CLOCK else self._gap_table(k, params)
            for k, s in enumerate(sets)
        ]
        events, pauses = [planned.events], [Pauses.none()]

        @lru_cache(_KEPT_COUNTS)
        def rates(k: int, counts: tuple[float, ...]) -> Floats:
            u = self._rows(k, counts).predictor(values, effects)
            if (table := gaps[k]) is not None:
                u = u + table.log_scale
            return self._by_subject(np.exp(np.minimum(u, 300)))

        for _ in range(most if sets else 0):
            times = np.full((len(sets), len(end)), np.inf)
            for k, risk_set in enumerate(sets):
                who = going[graph.at_risk[now.state[going], k]]
                counts = now.counted(graph, risk_set)[who]
                own, strata = np.empty((2, *self._edges[who, 1:].shape))
                for each in np.unique(counts, axis=0) if counts.size else [()]:
                    same = (counts == each).all(axis=1)
                    so_far = tuple(each) or (0.0,) * counts.shape[1]
                    own[same] = rates(k, so_far)[who[same]]
                    if gaps[k] is not None:
                        strata[same] = self._strata(k, so_far)[who[same]]
                since = np.maximum(time, resume) if risk_set.pauses else time
                origin = now.origin(risk_set)[who]
                times[k, who] = self._next_times(who, own, strata, since[who], origin, gaps[k], rng)
            going = np.flatnonzero(times.min(axis=0) <= end)
            kind, when = graph.kind[times.argmin(axis=0)[going]], times.min(axis=0)[going]
            events.append(Events(going, when, when, kind))
            time[going], moves = when, graph.changes_state[kind]
            now.counts[going, kind] += 1
            now.origins[going, 1 + kind] = when
            now.state[going[moves]], now.origins[going[moves], 0] = 1 + kind[moves], when[moves]
            for each, lengths in stays.items():
                stay = kind == each
                over = when[stay] + lengths.draw(rng, stay.sum())
                resume[going[stay]] = now.origins[going[stay], 1 + each] = over
                pauses.append(Pauses(going[stay], when[stay], over, kind[stay]))
            ends = graph.is_absorbing[kind]
            end[going[ends]], cause[going[ends]] = when[ends], kind[ends]
            if not len(going := going[~ends]):
                break
        is_cut = bool(sets) and len(going) > 0
        if is_cut:
            end[going] = time[going]
        every = Pauses(*map(np.concatenate, zip(*pauses, strict=True)))
        every = every.where(np.argsort(every.subject, kind="stable"))
        return Outcomes(planned.entry, end, end, cause, Events.join(events), every), is_cut
