"""Risks predicted at a landmark, what became of the subjects, and the weights for censoring."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._errors import DataError
from .._model.records import Records
from .._threads import spread
from .._typing import Floats, Ints
from . import censoring, intervals

_RESAMPLES = 200
# Weights are refused if they take this share of the subjects away from some range of the risks,
# and by this many standard errors. In 42 simulations with heavy but valid weights, that was at
# most 3.3. With a centre that never reached the horizon, it was 9 to 13 in 3,000 or more subjects.
_MOST_GAP, _GAP_IN_ERRORS = 0.05, 3.5


class Predictions(NamedTuple):
    """The risks of those at risk at a landmark, and what became of them."""

    landmark: float | str  # a time, or what to call times that differ by subject
    horizon: float | str
    names: tuple[str, ...]  # of the first causes, which are scored
    end: Floats
    cause: Ints
    risk: Floats  # (subjects, causes)
    aligned: Floats  # the risks, as `alignment` makes them fit to rank
    ids: Any
    start: Floats  # each subject's landmark
    stop: Floats
    after: Floats  # the event lies in (after, end], or is at the end if the two are equal
    pareto_k: Floats  # of the weights that left the subject out, or NaN

    def take(self, index: Any) -> Predictions:
        return Predictions(*self[:3], *(column[index] for column in self[3:]))

    @property
    def is_followed(self) -> bool:
        return bool((self.end >= self.stop).any())


def wilson(share: Floats, size: Floats, z: float) -> dict[str, Floats]:
    """Return `observed` shares of an effective `size`, with Wilson's intervals."""
    with np.errstate(all="ignore"):
        ratio = z**2 / size
        margin = np.sqrt(ratio * share * (1 - share) + ratio**2 / 4)
        lower, upper = ((share + ratio / 2 + side * margin) / (1 + ratio) for side in (-1, 1))
    return {"observed": share, "lower": lower.clip(0, share), "upper": upper.clip(share, 1)}


class Window:
    """One landmark and horizon. Its estimates take a count for each subject, for the bootstrap.

    `records` are the whole study's. Unless `uses_cox`, censoring is taken to be independent of
    everything. `is_case` is 0 or 1, except for an event in an interval that holds the horizon.
    """

    def __init__(self, predictions: Predictions, records: Records | None, uses_cox: bool) -> None:
        self.predictions = predictions
        landmark, horizon, self.names, end, cause = predictions[:5]
        self.risk, self.aligned, ids, start, stop, after, _ = predictions[5:]
        if not predictions.is_followed:
            advice = f" The longest follow-up is {end.max():g}." if len(end) else ""
            labels = [f"{x:g}" if isinstance(x, float) else x for x in (landmark, horizon)]
            raise DataError(f"No one at risk at {labels[0]} is followed until {labels[1]}.{advice}")
        self.has_event = (cause >= 0) & (end <= stop)
        # At a tie events come first, so whoever is censored at the horizon is known to be free.
        is_followed = (end >= stop) & ~self.has_event
        self.is_censored = ~self.has_event & ~is_followed
        self._reached, by_horizon = np.ones(len(end)), 1.0 * (end <= stop)
        time = np.where(is_followed, np.nextafter(stop - start, np.inf), end - start)
        if records is not None:
            self._reached, by_horizon = intervals.split_events(
                records.outcomes, after, end, start, stop, self.aligned.sum(axis=1)
            )
            # To have its event found, a subject need only have been uncensored when it happened.
            middle = (np.clip(after, start, stop) + np.minimum(end, stop)) / 2 - start
            time = np.where(after < end, by_horizon * middle + (1 - by_horizon) * time, time)
        self._moment, self._uncensored = np.unique(time, return_inverse=True)[1], None
        self._like_events = np.zeros(len(end), np.intp)
        if records is not None and uses_cox:
            subject = records.cohort.ids.get_indexer(ids)
            seen = censoring.FollowUp(subject, start, time, self.has_event, self.is_censored)
            if self.is_censored.any():
                self._uncensored = censoring.chance_uncensored(records, seen)
            if (is_unknown := self.has_event & (cause >= self.risk.shape[1])).any():
                self._like_events = censoring.unknown_cause_strata(records, seen, is_unknown)
        self.is_case = by_horizon * (cause == np.arange(self.risk.shape[1])[:, None])
        self._any_event = by_horizon * (cause >= 0)
        self.groups = int(np.clip(len(end) // 50, 1, 10))
        self.ranks = [np.unique(risk, return_inverse=True)[1] for risk in self.aligned.T]
        cuts = np.quantile(self.aligned, np.arange(1, self.groups) / self.groups, axis=0)
        self.group = [
            np.searchsorted(c, risk) for c, risk in zip(cuts.T, self.aligned.T, strict=True)
        ]
        if self._uncensored is not None:
            self._refuse_unrepresented()

    def _refuse_unrepresented(self) -> None:
        """Refuse if, once weighted, those with known outcomes differ in risk from all subjects.

        That happens if some kind of subject is never followed until the horizon (no positivity).
        The gap between the two distributions of risk is Kuiper's statistic.
        """
        weights = self.weights()
        changes = weights / weights.sum() - self._reached / self._reached.sum()
        for name, rank in zip(self.names, self.ranks, strict=False):
            gap = np.ptp(np.cumsum(np.bincount(rank, changes)))
            if gap > max(_MOST_GAP, _GAP_IN_ERRORS * np.linalg.norm(changes)):
                raise DataError(
                    f"At some levels of the risk of {name!r}, too few subjects are followed until "
                    "the horizon, so no weighting makes up for those who were censored. Take an "
                    "earlier horizon, or score a study without the groups whose follow-up was "
                    "too short."
                )

    def keys(self, k: int) -> dict[str, Any]:
        landmark, horizon = self.predictions[:2]
        return {"cause": self.names[k], "landmark": landmark, "horizon": horizon}

    def predicted_by_group(self, k: int) -> pd.DataFrame:
        """Return the size and the mean risk of each group into which calibration cuts a cause."""
        parts = {"subjects": self._reached, "predicted": self._reached * self.risk[:, k]}
        sums = pd.DataFrame(parts).groupby(self.group[k]).sum()
        sums["predicted"] /= sums["subjects"]
        return sums.round({"subjects": 0}).astype({"subjects": int})

    def weights(self, counts: Floats | None = None) -> Floats:
        """Weight each known outcome by one over its chance of having stayed uncensored."""
        counts = np.ones(len(self.risk)) if counts is None else counts
        before = self._kaplan_meier(counts) if self._uncensored is None else self._uncensored
        present = counts * self._reached * ~self.is_censored
        weights = np.divide(present, before, out=0 * counts, where=before > 0)
        # Events of known cause stand in for like ones of unknown cause.
        known = self.is_case.sum(axis=0)
        totals = [np.bincount(self._like_events, weights * x) for x in (self._any_event, known)]
        inflation = totals[0] / np.where(totals[1] > 0, totals[1], 1.0)
        return weights * (1 - self._any_event + known * inflation[self._like_events])

    def _kaplan_meier(self, counts: Floats) -> Floats:
        censored = np.bincount(self._moment, counts * self.is_censored)
        leaving = np.bincount(self._moment, counts)
        # At a tie, events come first, so they are not at risk of being censored.
        at_risk = counts.sum() - np.cumsum(leaving) + censored
        return np.cumprod(np.r_[1.0, 1 - censored / np.maximum(at_risk, 1)])[self._moment]

    def estimates(self, weights: Floats) -> Floats:
        """Return each cause's AUC, Brier score, null Brier score, and observed risk by group."""
        rows = []
        for is_case, risk, rank, group in zip(
            self.is_case, self.risk.T, self.ranks, self.group, strict=True
        ):
            cases, controls = (np.bincount(rank, weights * side) for side in (is_case, 1 - is_case))
            by_group = [np.bincount(group, w, self.groups) for w in (weights * is_case, weights)]
            with np.errstate(invalid="ignore"):
                pairs = (cases * (np.cumsum(controls) - controls / 2)).sum()
                auc, share = pairs / (cases.sum() * controls.sum()), cases.sum() / weights.sum()
                brier = weights @ (is_case * (1 - 2 * risk) + risk**2) / weights.sum()
                rows.append([auc, brier, share * (1 - share), *by_group[0] / by_group[1]])
        return np.array(rows)

    def bootstrap(self, function: Callable[[Floats], Floats]) -> tuple[Floats, Floats]:
        """Return a function of the subjects' counts, and its standard error."""
        each = self.predictions
        # Resampling in order of outcome keeps the intervals from depending on the ids.
        order = np.argsort(np.lexsort([*each.risk.T, each.cause, each.end]))

        def resample(seed: int) -> Floats:
            chosen = np.random.default_rng(seed).integers(len(order), size=len(order))
            return function(np.bincount(chosen, minlength=len(order))[order].astype(float))

        samples = np.ma.masked_invalid(spread(resample, range(_RESAMPLES)))
        return function(np.ones(len(order))), samples.std(axis=0).filled(np.nan)

    def has_subjects_of(self, other: Window) -> bool:
        pairs = zip(self.predictions[3:-1], other.predictions[3:-1], strict=True)
        return all(a.ndim == 2 or pd.Index(a).equals(pd.Index(b)) for a, b in pairs)
