"""Fills in the visits and the censoring that a subject's real event hid, by a hot deck.

The subject goes on as a donor did: another who was still followed at that time, and whose past
was like its own. If the donor had an event too, a second donor takes over, and so on. Censoring
times drawn in this way follow their Kaplan-Meier curve.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import lsqr

from .._data.cohort import Covariate
from .._data.incidence import product_limit
from .._errors import check_count
from .._model.records import Records
from .._ragged import ragged, sort_keys, unit_rows
from .._typing import Bools, Floats, Ints
from .recording import Recording
from .times import count_until, counts_from_entry, tolerance

MAX_VISITS = 100_000_000
_CANDIDATES = 12  # drawn at random, of whom the closest is the donor
_SCORE_WEIGHT = 3  # a censoring hazard 40% higher is as far off as a last visit one gap earlier
_RANK_WEIGHT = 10  # so that the other level of a binary covariate outweighs all else
_RIDGE = 3.0  # as if each level of a factor had nine more subjects, with no effect


class Copies(NamedTuple):
    """Rows of the study's visits, or of its (start, stop] table, that new subjects get."""

    subject: Ints  # among the new subjects
    time: Floats
    row: Ints

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        none = np.empty(0, np.intp), np.empty(0), np.empty(0, np.intp)
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


class HotDeck:
    """Completes new subjects' follow-up. Each begins as a copy of its `model` in the study.

    `is_planned` marks the rows of the study's visits that no event brought about or cut short.
    """

    def __init__(
        self,
        records: Records,
        recording: Recording,
        is_planned: Bools,
        model: Ints,
        rng: np.random.Generator,
    ) -> None:
        self._records, self._recording, self._model, self._rng = records, recording, model, rng
        outcomes, visits = records.outcomes, records.cohort.history[0]
        self._within = tolerance(outcomes)
        # The visits' times are held on the clock that their schedule follows.
        self._origin = recording.attendance.from_entry * outcomes.entry
        self._rows = np.flatnonzero(is_planned)
        subject = visits.subject[is_planned]
        time = np.minimum(visits.time[is_planned], outcomes.end[subject]) - self._origin[subject]
        self._keys = sort_keys(subject, time)
        self._first = np.searchsorted(subject, np.arange(len(outcomes.end)))
        self._known = recording.visits_until - self._origin
        gaps = np.diff(time)[np.diff(subject) == 0]
        self._gaps = gaps[gaps > self._within]
        self._score = np.zeros(len(outcomes.end))

        # For each new subject: how far its visits are known, its last one, and their number.
        self._reached = self._known[model]
        self._last, self._count = self._past(model, self._reached)
        latest = count_until(self._keys, model, self._reached + self._within) - 1
        self._last_row = np.r_[self._rows, 0][latest]
        self._added: list[Copies] = []
        self._periods: list[Copies] = []

        # Covariates that change are matched too, by rank, with those of the latest donor.
        self._changing = [
            (each.timeline, _ranks(each.values))
            for each in _covariates(records)
            if len(each.changes)
        ]
        self._current = self._covariates_at(model, recording.uncensored_until[model])

    def censoring(self) -> Floats:
        """Return each new subject's time of censoring: its model's, if that had no event."""
        outcomes, until = self._records.outcomes, self._recording.uncensored_until
        is_censored, model = outcomes.cause < 0, self._model
        from_entry = counts_from_entry(until[is_censored], outcomes.entry[is_censored])
        origin = from_entry * outcomes.entry
        ends, starts = until - origin, outcomes.entry - origin
        self._score = _censoring_score(self._records, starts, ends)
        # Visits come from the same donors, so that censoring at the last visit stays there.
        with_visits = np.array_equal(origin, self._origin)
        time, going = ends[model], np.flatnonzero(~is_censored[model])
        # A subject who is censored at the time of an event was still followed after it.
        followed = ends + 2 * self._within * is_censored
        while len(going):
            is_beyond = time[going] + self._within >= followed.max()
            time[going[is_beyond]] = (outcomes.end - origin).max()
            going = going[~is_beyond]
            donor = self._choose(going, time[going], starts, followed, origin, with_visits)
            self._borrow_periods(going, donor, time[going], origin)
            if with_visits:
                self._borrow(going, donor)
            time[going] = ends[donor]
            going = going[~is_censored[donor]]
        return np.where(is_censored[model], outcomes.end[model], origin[model] + time)

    def later_visits(self, end: Floats) -> Copies:
        """Return the visits from where each model's own stop, until `end`."""
        origin = self._origin[self._model]
        starts = self._records.outcomes.entry - self._origin
        target = np.minimum(end - origin, self._known.max()) - self._within
        while len(going := np.flatnonzero(self._reached < target)):
            donor = self._choose(
                going, self._reached[going], starts, self._known, self._origin, True
            )
            self._borrow(going, donor)
        self._added += self._beyond_the_study(end - origin)
        subject, time, row = Copies.join(self._added)
        time += origin[subject]
        kept = time <= end[subject] + self._within
        return Copies(subject[kept], np.minimum(time, end[subject])[kept], row[kept])

    def is_beyond_the_study(self, subject: Ints, time: Floats) -> Bools:
        """Mark the new subjects' visits that come later than any donor's could."""
        return time - self._origin[self._model[subject]] > self._known.max() + self._within

    def later_periods(self) -> Copies:
        """Return the (start, stop] rows of the donors who gave the `censoring`."""
        return Copies.join(self._periods)

    def _covariates_at(self, subject: Ints, time: Floats) -> Floats:
        """Return the ranks of these real subjects' changing covariates, shape (any, subjects)."""
        ranks = [each[table.rows_at(subject, time, False)] for table, each in self._changing]
        return np.reshape(ranks, (len(ranks), len(subject)))

    def _past(self, subject: Ints, time: Floats) -> tuple[Floats, Ints]:
        """Return the time of these real subjects' last visits until `time`, and their number."""
        stop = count_until(self._keys, subject, time + self._within)
        count = stop - self._first[subject]
        last = (self._records.outcomes.entry[subject] - self._origin[subject]).copy()
        last[count > 0] = self._keys.imag[stop[count > 0] - 1]
        return last, count

    def _choose(
        self,
        who: Ints,
        time: Floats,
        starts: Floats,
        stops: Floats,
        origin: Floats,
        by_visits: bool,
    ) -> Ints:
        """Choose a donor for each new subject, among those whose (start, stop] holds its time.

        All these times count from each subject's `origin`.
        """
        order = np.argsort(stops, kind="stable")
        first = np.searchsorted(stops[order], time + self._within, "right")
        first = np.minimum(first, len(order) - 1)
        usual_gap = self._gaps.mean() if len(self._gaps) else np.inf
        donor, least = np.zeros(len(who), np.intp), np.full(len(who), np.inf)
        for _ in range(_CANDIDATES):
            other = order[self._rng.integers(first, len(order))]
            distance = _SCORE_WEIGHT * np.abs(self._score[other] - self._score[self._model[who]])
            apart = self._covariates_at(other, origin[other] + time) - self._current[:, who]
            distance += _RANK_WEIGHT * np.abs(apart).sum(axis=0)
            # One who entered later is a last resort.
            distance += 1e6 * (starts[other] > time + self._within)
            if by_visits:
                last, count = self._past(other, self._reached[who])
                distance += np.abs(last - self._last[who]) / usual_gap
                distance += np.abs(count - self._count[who]) / np.sqrt(1 + self._count[who])
            donor, least = np.where(distance < least, other, donor), np.minimum(distance, least)
        self._current[:, who] = self._covariates_at(donor, origin[donor] + stops[donor])
        return donor

    def _borrow_periods(self, who: Ints, donor: Ints, time: Floats, origin: Floats) -> None:
        periods, model = self._records.cohort.subjects, self._model[who]
        taker, row = unit_rows(periods.subject, donor)
        since = periods.time[row] - origin[donor[taker]]
        start = origin[model[taker]] + since
        is_later = (since > time[taker]) & (row > periods.bounds[donor[taker]])
        is_later &= periods.time[row] <= self._recording.uncensored_until[donor[taker]]
        is_later &= start > periods.time[periods.bounds[model[taker] + 1] - 1]
        self._periods.append(Copies(who[taker][is_later], start[is_later], row[is_later]))

    def _borrow(self, who: Ints, donor: Ints) -> None:
        """Give each new subject its donor's further visits."""
        low = count_until(self._keys, donor, self._reached[who] + self._within)
        high = count_until(self._keys, donor, self._known[donor] + self._within)
        counts = np.maximum(high - low, 0)
        taker, step = ragged(counts)
        at = low[taker] + step
        self._added.append(Copies(who[taker], self._keys.imag[at], self._rows[at]))
        self._last[who[counts > 0]] = self._keys.imag[high[counts > 0] - 1]
        self._last_row[who[counts > 0]] = self._rows[high[counts > 0] - 1]
        self._count[who] += counts
        self._reached[who] = np.maximum(self._reached[who], self._known[donor])

    def _beyond_the_study(self, end: Floats) -> Iterator[Copies]:
        """Go on past the longest follow-up, where there is no donor, at the study's usual gaps."""
        is_left = (self._reached + self._within < end) & (self._count > 0)
        going = np.flatnonzero(is_left & bool(len(self._gaps)))
        now = self._last[going]
        if len(going):
            expected = int((end[going] - now).sum() / self._gaps.mean())
            check_count("The number of visits", expected, 0, MAX_VISITS)
        while len(going):
            now = now + self._rng.choice(self._gaps, len(going))
            is_followed = now <= end[going] + self._within
            going, now = going[is_followed], now[is_followed]
            is_new = now > self._reached[going] + self._within
            yield Copies(going[is_new], now[is_new], self._last_row[going[is_new]])


def _covariates(records: Records) -> list[Covariate]:
    formulas = records.design.predictors
    levels = {name: each for f in formulas for name, each in f.state["levels"].items()}
    return [records.cohort.covariate(name, each) for name, each in levels.items()]


def _ranks(values: Any) -> Floats:
    """Return ranks in (0, 1], which are safe from outliers and from infinite times."""
    numbers = values.codes if isinstance(values, pd.Categorical) else values
    return pd.Series(numbers).rank(pct=True).to_numpy()


def _censoring_score(records: Records, start: Floats, end: Floats) -> Floats:
    """Return roughly each subject's log hazard ratio of censoring, given the model's covariates.

    It is a ridge regression of the martingale residuals of censoring. Donors with a like score
    keep a tie between risk and follow-up, as when the centres with the most events opened last.
    """
    cohort, design, entry = records.cohort, records.design, records.outcomes.entry
    is_censored, everyone = records.outcomes.cause < 0, np.arange(len(end))
    if not is_censored.any():
        return np.zeros(len(end))
    steps = product_limit(end, is_censored[None].astype(float), start)
    residual = is_censored - (steps.cumulative_hazard(end) - steps.cumulative_hazard(start))[0]
    columns = [entry, *(pd.Categorical(cohort.group(group.column)) for group in design.groups)]
    columns += [cohort.values_at(each, everyone, entry, False) for each in _covariates(records)]
    blocks = []
    for values in columns:
        if isinstance(values, pd.Categorical):
            blocks.append(sparse.csr_array((np.ones(len(end)), (everyone, values.codes))))
        else:
            blocks.append(sparse.csr_array(_ranks(values)[:, None] - 0.5))
    x = sparse.hstack(blocks)
    return x @ lsqr(x, residual, damp=_RIDGE)[0] / is_censored.mean()
