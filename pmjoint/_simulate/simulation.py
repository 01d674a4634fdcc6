"""Simulates markers and events from a model."""

from typing import Any, NamedTuple

import numpy as np

from .._data.outcomes import Events, Outcomes
from .._data.study import StudyData
from .._errors import SpecificationError
from .._inference.bound import BoundModel
from .._model.design import Design
from .._model.records import Records
from .._model.rows import Rows, factors, for_units, total
from .._ragged import sort_keys, split_keys
from .._threads import split
from .._typing import Floats, Ints, Seed
from . import schedule
from .events import EventSimulator
from .recording import Planned
from .rounding import NEAREST
from .schedule import Schedule
from .tables import Measured, to_study
from .times import is_among, tolerance

MAX_EVENTS = 2000  # of one subject
_TIME_NODES = 40
_RUN, _RUN_WITH_COUNTS = 4096, 512  # subjects whose rows are held at once
_ENTRY_TRIES = 300


class Simulated(NamedTuple):
    outcomes: Outcomes  # numbered within the run
    values: dict[str, Measured]
    values_until: Floats  # by subject
    is_cut: bool  # some subject had the most events allowed


class Simulator:
    """Holds the rows of a run of subjects, so that each further simulation is cheap."""

    def __init__(self, records: Records, plan: Schedule, run: range) -> None:
        self._design = design = records.design
        self._cohort, self._first = cohort, first = design.labelled(plan.cohort), run.start
        planned, subjects = Records(design, cohort, plan.outcomes, {}), np.array(run)
        censoring, self._entry = plan.outcomes.end[subjects], plan.outcomes.entry[subjects]
        before, self._before = planned.before_entry(subjects), []
        for own in planned.classes:
            rows = own.event_rows(before, _TIME_NODES) if len(before.subject) else []
            exposures = [r for r in rows[: len(design.causes)] if len(r.unit)]
            self._before.append(
                [r.take(slice(None), before.subject[r.unit] - first) for r in exposures]
            )
        self._events = [EventSimulator(own, subjects) for own in planned.classes]
        self._cohorts = [own.cohort for own in planned.classes]
        self._recording, self._within = plan.recording, tolerance(plan.outcomes)
        self._all_entries = plan.outcomes.entry
        # A hazard of visits gives all of its marker's, after those that are planned up to entry.
        by_hazard = {spec.visits for spec in design.specification.hazards.values()}
        visit = np.arange(*cohort.visits.bounds[[run.start, run.stop]])
        owner, time = cohort.visits.subject[visit], cohort.visits.time[visit]
        self._planned, self._rows = {}, {}
        has_value = np.full(len(visit), not design.markers)
        for name in design.markers:
            until = self._entry if name in by_hazard else censoring
            chosen = plan.measured[name][visit] & (time <= until[owner - first])
            self._planned[name] = Measured(owner[chosen], time[chosen], visit[chosen], time[chosen])
            self._rows[name] = self._marker_rows(name, self._planned[name])
            has_value |= chosen
        keys = sort_keys(owner - first, time)
        self._follow_up = Planned(keys, keys[has_value], censoring, plan.closing[subjects])

    def _marker_rows(
        self, name: str, at: Measured
    ) -> tuple[list[list[Rows]], Floats, Floats, Floats]:
        """Return a marker's predictors in each latent class, and its trials, offsets and gaps."""
        marker, cohort = self._design.markers[name], self._cohort
        rows = [
            marker.trajectories(c, at.subject, at.time, at.subject - self._first)
            for c in self._cohorts
        ]
        trials, offset = (
            marker.option(option, cohort, at.visit) for option in ("trials", "offset")
        )
        return rows, trials, offset, marker.gaps(cohort, at.subject, at.time)

    def _effects(self, params: Floats, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Draw the latent class and b among those who survive to enter, by rejection."""
        design, size = self._design, len(self._entry)
        bounds = np.empty((size, 0))
        if design.membership is not None:
            shares = design.membership.probabilities(self._cohort, self._all_entries, params)
            bounds = shares[self._first : self._first + size].cumsum(axis=1)[:, :-1]

        def propose(who: Ints) -> tuple[Ints, Floats]:
            uniform = rng.random((len(who), 1)) if bounds.size else 0.0
            return (bounds[who] < uniform).sum(axis=1), design.effects.sample(rng, params, len(who))

        classes, effects = propose(np.arange(size))
        pending = np.unique(
            np.concatenate([np.empty(0, np.intp), *(r.unit for r in self._before[0])])
        )
        least = np.full(size, np.inf)
        for _ in range(_ENTRY_TRIES if len(pending) else 0):
            (chosen, proposal), hazard = propose(pending), np.zeros(len(pending))
            for c, own in enumerate(self._before):
                for rows in own:
                    hazard += (chosen == c) * total(for_units(rows, pending), params, proposal)
            accepted = hazard < rng.exponential(size=len(pending))
            # If entry is all but impossible, the likeliest proposal stands.
            better = accepted | (hazard < least[pending])
            who = pending[better]
            classes[who], effects[who], least[who] = (
                chosen[better],
                proposal[better],
                hazard[better],
            )
            if not len(pending := pending[~accepted]):
                break
        return classes, effects

    def _with_values_at(self, name: str, events: Events) -> Measured:
        """Add values at these events to a marker's planned ones."""
        planned, visits = self._planned[name], self._cohort.visits
        subject, time = split_keys(np.unique(sort_keys(events.subject + self._first, events.time)))
        is_new = ~is_among(sort_keys(planned.subject, planned.time), subject, time, self._within)
        subject, time = subject[is_new], time[is_new]
        visit = np.minimum(visits.rows_at(subject, time, False), len(visits.time) - 1)
        both = [np.r_[a, b] for a, b in zip(planned, (subject, time, visit, time), strict=True)]
        order = np.argsort(sort_keys(*both[:2]))
        return Measured(*(column[order] for column in both))

    def draw(
        self,
        params: Floats,
        rng: np.random.Generator,
        most: int = MAX_EVENTS,
        rounding: float = NEAREST,
    ) -> Simulated:
        """Simulate the run once. A subject is censored on having had the `most` events."""
        values: dict[str, Measured] = {}
        with np.errstate(over="ignore", invalid="ignore"):
            classes, effects = self._effects(params, rng)
            # Everyone has a history in each class, and keeps that of their own.
            every, cuts = zip(
                *(each.draw(params, effects, rng, most) for each in self._events), strict=True
            )
            outcomes, is_cut = every[0], any(cuts)
            if len(every) > 1:
                outcomes = Outcomes.join(list(every)).take(
                    classes * len(classes) + np.arange(len(classes))
                )
            # With a stream of its own, recording leaves a seed's events and values as they are.
            (own_rng,) = rng.spawn(1)
            outcomes, until = self._recording.apply(outcomes, self._follow_up, rounding, own_rng)
            events = outcomes.events
            events = events.where(events.time > self._entry[events.subject])
            # One number for each event, so that the markers that it brings tend to come together.
            level = own_rng.random(len(events.time))
            for name, marker in self._design.markers.items():
                at, (rows, trials, offset, gaps) = self._planned[name], self._rows[name]
                brought = events.where(level < self._recording.attendance.brings[name][events.kind])
                if len(brought.time):
                    at = self._with_values_at(name, brought)
                    rows, trials, offset, gaps = self._marker_rows(name, at)
                unit = at.subject - self._first
                every_u = np.array(
                    [[r.predictor(factors(params), effects) for r in own] for own in rows]
                )
                u, *second = every_u[classes[unit], :, np.arange(len(unit))].T
                at = at._replace(y=marker.draw(rng, params, trials, gaps, u + offset, *second))
                kept = at.time <= until[unit]
                if len(brought.time):
                    keys = sort_keys(brought.subject, brought.time)
                    kept |= is_among(keys, unit, at.time, self._within)
                values[name] = Measured._make(column[kept] for column in at)
        return Simulated(outcomes, values, until, is_cut)


def runs(design: Design, plan: Schedule) -> list[range]:
    size = _RUN_WITH_COUNTS if any(each.counted for each in design.graph.risk_sets) else _RUN
    return split(len(plan.cohort), -(-len(plan.cohort) // size))


def simulate(
    model: BoundModel, params: Floats, subjects: Any, visits: Any, censoring: Any, seed: Seed
) -> StudyData:
    rng, records, design = np.random.default_rng(seed), model.records, model.design
    plan = schedule.plan(records, model.study, rng, subjects, visits, censoring)
    parts = []
    for run in runs(design, plan):
        parts.append(Simulator(records, plan, run).draw(params, rng))
        if parts[-1].is_cut:
            raise SpecificationError(
                f"A simulated subject has over {MAX_EVENTS:,} events, the limit. Lower the rates. "
                "A hazard that rises with its own count explodes, unless that is capped, as in "
                "minimum(count(flare), 5)."
            )
    outcomes = Outcomes.join([part.outcomes for part in parts])
    values = {
        name: Measured(
            *map(np.concatenate, zip(*(part.values[name] for part in parts), strict=True))
        )
        for name in design.markers
    }
    until = np.concatenate([part.values_until for part in parts])
    return to_study(design, plan.cohort, outcomes, values, until)
