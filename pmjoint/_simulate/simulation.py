"""Simulates markers and events from a model."""

from typing import Any, NamedTuple

import numpy as np

from .._data.outcomes import Events, Outcomes
from .._data.study import StudyData
from .._errors import SpecificationError
from .._inference.bound import BoundModel
from .._model import slots
from .._model.design import Design
from .._model.records import Records
from .._model.rows import Rows, factors
from .._ragged import sort_keys, unit_rows
from .._threads import split
from .._typing import Floats, Seed
from . import schedule
from .events import EventSimulator
from .recording import Recording
from .schedule import Schedule
from .tables import Measured, to_study

MAX_EVENTS = 2000  # of one subject
_TIME_NODES = 40
_RUN, _RUN_WITH_COUNTS = 4096, 512  # subjects whose rows are held at once
_ENTRY_TRIES = 300


class Simulated(NamedTuple):
    outcomes: Outcomes  # numbered within the run
    values: dict[str, Measured]
    is_cut: bool  # some subject had the most events allowed


class Simulator:
    """Holds the rows of a run of subjects, so that each further simulation is cheap."""

    def __init__(self, records: Records, plan: Schedule, run: range) -> None:
        self._design = design = records.design
        self._cohort, self._first = cohort, first = plan.cohort, run.start
        planned, subjects = Records(design, cohort, plan.outcomes, {}), np.array(run)
        self._censoring, self._entry = plan.outcomes.end[subjects], plan.outcomes.entry[subjects]
        before = planned.before_entry(subjects)
        exposures = (
            planned.event_rows(before, _TIME_NODES)[: len(design.causes)]
            if len(before.subject)
            else []
        )
        self._before = [r.take(slice(None), before.subject[r.unit] - first) for r in exposures]
        self._events, self._recording = EventSimulator(planned, subjects), Recording.of(records)
        # The kind of event that sets a marker's visits, after those that are planned up to entry.
        hazards = design.specification.hazards
        self._visit_kinds = {
            h.visits: design.graph.kind_of(k) for k, h in hazards.items() if h.visits
        }
        visit = np.arange(*cohort.visits.bounds[[run.start, run.stop]])
        owner, time = cohort.visits.subject[visit], cohort.visits.time[visit]
        self._planned, self._rows = {}, {}
        for name in design.markers:
            until = self._entry if name in self._visit_kinds else self._censoring
            chosen = plan.measured[name][visit] & (time <= until[owner - first])
            self._planned[name] = Measured(owner[chosen], time[chosen], visit[chosen], time[chosen])
            self._rows[name] = self._marker_rows(name, self._planned[name])
        self._visits = sort_keys(owner - first, time)

    def _marker_rows(self, name: str, at: Measured) -> tuple[Rows, Floats, Floats, Floats]:
        """Return a marker's predictor, trials, offsets and gaps."""
        marker, cohort = self._design.markers[name], self._cohort
        rows = marker.trajectory(cohort, at.subject, at.time).take(
            slice(None), at.subject - self._first
        )
        trials, offset = (
            marker.option(option, cohort, at.visit) for option in ("trials", "offset")
        )
        return rows, trials, offset, marker.gaps(cohort, at.subject, at.time)

    def _effects(self, params: Floats, rng: np.random.Generator) -> Floats:
        """Draw b among those who survive to enter, by rejection."""
        effects = self._design.effects.sample(rng, params, len(self._entry))
        if not (self._before and effects.size):
            return effects
        pending, values = np.unique(np.concatenate([r.unit for r in self._before])), factors(params)
        linear = [_at_parameters(rows, values, effects.shape[1]) for rows in self._before]
        least = np.full(len(effects), np.inf)
        for _ in range(_ENTRY_TRIES):
            proposal, hazard = (
                self._design.effects.sample(rng, params, len(pending)),
                np.zeros(len(pending)),
            )
            for rows, (offset, loadings) in zip(self._before, linear, strict=True):
                unit, row = unit_rows(rows.unit, pending)
                rates = np.exp(offset[row] + (loadings[row] * proposal[unit]).sum(axis=1))
                hazard += np.bincount(unit, rates, len(pending))
            accepted = hazard < rng.exponential(size=len(pending))
            # If entry is all but impossible, the likeliest proposal stands.
            better = accepted | (hazard < least[pending])
            effects[pending[better]], least[pending[better]] = proposal[better], hazard[better]
            pending = pending[~accepted]
            if not len(pending):
                break
        return effects

    def _with_visits(self, name: str, events: Events) -> Measured:
        """Add a marker's simulated visits to its planned ones."""
        is_own = (events.kind == self._visit_kinds[name]) & (
            events.time > self._entry[events.subject]
        )
        subject, time, visits = (
            events.subject[is_own] + self._first,
            events.time[is_own],
            self._cohort.visits,
        )
        visit = np.minimum(visits.rows_at(subject, time, False), len(visits.time) - 1)
        both = [
            np.r_[a, b]
            for a, b in zip(self._planned[name], (subject, time, visit, time), strict=True)
        ]
        order = np.argsort(sort_keys(*both[:2]))
        return Measured(*(column[order] for column in both))

    def draw(self, params: Floats, rng: np.random.Generator, most: int = MAX_EVENTS) -> Simulated:
        """Simulate the run once. A subject is censored on having had the `most` events."""
        values: dict[str, Measured] = {}
        visits = self._visits
        with np.errstate(over="ignore", invalid="ignore"):
            effects = self._effects(params, rng)
            outcomes, is_cut = self._events.draw(params, effects, rng, most)
            for name, marker in self._design.markers.items():
                at, (rows, trials, offset, gaps) = self._planned[name], self._rows[name]
                if name in self._visit_kinds:
                    at = self._with_visits(name, outcomes.events)
                    rows, trials, offset, gaps = self._marker_rows(name, at)
                u = rows.predictor(factors(params), effects) + offset
                at = at._replace(y=marker.draw(rng, params, u, trials, gaps))
                values[name] = Measured._make(x[at.time <= outcomes.end[rows.unit]] for x in at)
        if self._design.hidden and values:
            # A state is seen with a marker's value.
            keys = [sort_keys(at.subject - self._first, at.time) for at in values.values()]
            visits = np.unique(np.concatenate(keys))
        return Simulated(
            self._recording.apply(outcomes, visits, self._censoring, rng), values, is_cut
        )


def _at_parameters(rows: Rows, values: Floats, q: int) -> tuple[Floats, Floats]:
    """Return exposure rows' offsets, with their log weights added, and loadings (rows, q)."""
    loadings = np.stack([rows.slot(slots.LOADING + d, values) for d in range(q)], axis=1)
    return rows.slot(slots.OFFSET, values) + np.log(rows.slot(slots.WEIGHT, values)), loadings


def runs(design: Design, plan: Schedule) -> list[range]:
    size = _RUN_WITH_COUNTS if any(each.counted for each in design.graph.risk_sets) else _RUN
    return split(len(plan.cohort), -(-len(plan.cohort) // size))


def simulate(
    model: BoundModel, params: Floats, subjects: Any, visits: Any, censoring: Any, seed: Seed
) -> StudyData:
    rng, records, design = np.random.default_rng(seed), model.records, model.design
    plan = schedule.plan(design, model.study, records.outcomes, rng, subjects, visits, censoring)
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
    return to_study(design, plan.cohort, outcomes, values)
