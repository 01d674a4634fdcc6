"""Finds a fit's own subjects among those scored, and weights the draws to leave each one out."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from .._data.cohort import NEVER
from .._inference.mixture import Part
from .._model.records import Records
from .._predict.standardised import at_entry
from .._report import tree
from .._threads import CORES
from .._typing import Bools, Floats, Ints

_FEWEST_TO_SMOOTH = 50  # draws
# If this share of the ids that two studies have in common agree in all else, they are one study's.
_NEARLY_ALL = 0.9
_ROUNDED = 0.1  # of a column's sd: two copies of a table may differ by this much
_FEWEST_EVENTS = 5  # that must agree, to show on their own that two tables are one study's


def own_subjects(fitted: Records, scored: Records) -> Ints:
    """Return each scored subject's position in the fitted study, or -1 for a stranger.

    Two studies may well both number their subjects from 1. So besides its id, a subject must have
    the same covariates at entry, the same first values, and a follow-up that does not contradict
    the other. It may be longer or shorter, as when a study is scored on a later date. If nearly
    all the events are the same, the covariates need not be, as when some were imputed again.
    """
    position = _as_text(fitted.cohort.ids).get_indexer(_as_text(scored.cohort.ids))
    shared = np.flatnonzero(position >= 0)
    if scored is fitted or not len(shared):
        return position
    own, ours, theirs = position[shared], _first_records(fitted), _first_records(scored)
    end, cause = fitted.outcomes.end[own], fitted.outcomes.cause[own]
    other_end, other_cause = scored.outcomes.end[shared], scored.outcomes.cause[shared]
    may_go_on = np.where(other_end > end, cause, other_cause) < 0

    def compare(tolerance: float) -> tuple[Bools, Bools]:
        """Mark those whose outcomes are the same, and those whose first records are."""
        is_same = _are_close(fitted.outcomes.end, own, other_end, tolerance)
        columns = [
            _are_close(ours[name].to_numpy(), own, theirs[name].to_numpy()[shared], tolerance)
            for name in ours
        ]
        return is_same & (cause == other_cause), np.all(columns, axis=0)

    is_same, is_alike = compare(_ROUNDED)
    ended = is_same[~may_go_on]
    if len(ended) >= _FEWEST_EVENTS and ended.mean() >= _NEARLY_ALL:
        is_alike[:] = True
    agrees = is_alike & (is_same | may_go_on)
    if agrees.mean() < _NEARLY_ALL or (~ended).sum() > ended.sum():
        # Then only an exact record that no other subject has shows that it is no coincidence.
        is_same, is_alike = compare(0.0)
        is_unique = ~ours.duplicated(keep=False).to_numpy()[own]
        agrees = is_alike & np.where(is_same, is_unique | (cause >= 0), is_unique & may_go_on)
    position[shared[~agrees]] = -1
    return position


def _as_text(ids: pd.Index) -> pd.Index:
    """One copy of a table may hold as text the ids that another holds as numbers."""
    text = ids.astype(str)
    as_numbers = text.str.replace(r"^0*(\d+?)(\.0)?$", r"\1", regex=True)
    return as_numbers if as_numbers.is_unique else text


def _are_close(ours: Any, own: Ints, theirs: Any, tolerance: float) -> Bools:
    if ours.dtype.kind != "f":
        return ours[own] == theirs
    spread = np.nan_to_num(pd.Series(ours[ours < NEVER]).std())
    return np.isclose(ours[own], theirs, atol=tolerance * spread, equal_nan=True)


def _first_records(records: Records) -> pd.DataFrame:
    frame = at_entry(records).drop(columns=records.design.names.id)
    frame = frame.set_axis(range(frame.shape[1]), axis=1).assign(entry=records.outcomes.entry)
    for name, values in records.values.items():
        frame[f"first {name}"] = pd.Series(values.y).groupby(values.subject).first()
    return frame


class LeavingOut:
    """Pareto-smoothed importance weights (Vehtari, Gelman and Gabry, 2017) on a part's draws."""

    def __init__(self, part: Part, own: Ints) -> None:
        """`own` is from `own_subjects`."""
        self._own = own
        self._log_likelihood = tree.pointwise(part.posterior.pointwise, part.draws, CORES)

    def weights(self, subjects: Ints) -> tuple[Floats, Floats]:
        """Return the weights (subjects, draws), and each one's Pareto k, or NaN if it has none."""
        from arviz_stats.base import array_stats

        own = self._own[subjects]
        values = self._log_likelihood.T[own] * (own >= 0)[:, None]
        weights, shapes = softmax(-values, axis=1), np.full(len(own), np.nan)
        varies = np.ptp(values, axis=1) > 0
        if values.shape[1] >= _FEWEST_TO_SMOOTH and varies.any():
            log_weights, shapes[varies] = array_stats.psislw(values[varies])
            weights[varies] = np.exp(log_weights)
        return weights, shapes
