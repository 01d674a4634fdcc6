"""Finds a fit's own subjects among those scored, and weights the draws to leave each one out."""

import numpy as np
import pandas as pd
from scipy.special import softmax

from .._inference.mixture import Part
from .._model.records import Records
from .._predict.standardised import at_entry
from .._report import tree
from .._threads import CORES
from .._typing import Floats, Ints

_FEWEST_TO_SMOOTH = 50  # draws
# If this share of the ids that two studies have in common agree in all else, they are one study's.
_NEARLY_ALL = 0.9


def own_subjects(fitted: Records, scored: Records) -> Ints:
    """Return each scored subject's position in the fitted study, or -1 for a stranger.

    Two studies may well both number their subjects from 1. So besides its id, a subject must have
    the same covariates at entry, the same first values, and a follow-up that does not contradict
    the other. It may be longer or shorter, as when a study is scored on a later date.
    """
    position = fitted.cohort.ids.get_indexer(scored.cohort.ids)
    shared = np.flatnonzero(position >= 0)
    if scored is fitted or not len(shared):
        return position
    ours, theirs = _first_records(fitted), _first_records(scored).iloc[shared]
    agrees = np.ones(len(shared), bool)
    for name, column in theirs.items():
        a, b = ours[name].to_numpy()[position[shared]], column.to_numpy()
        agrees &= np.isclose(a, b, equal_nan=True) if a.dtype.kind == "f" else a == b
    end, cause = fitted.outcomes.end[position[shared]], fitted.outcomes.cause[position[shared]]
    later = scored.outcomes.end[shared] - end
    is_same = np.isclose(later + end, end) & (cause == scored.outcomes.cause[shared])
    agrees &= is_same | (np.where(later > 0, cause, scored.outcomes.cause[shared]) < 0)
    if agrees.mean() < _NEARLY_ALL:
        # Then only a record that no other subject has shows that it is no coincidence.
        agrees &= ~ours.duplicated(keep=False).to_numpy()[position[shared]] | (
            is_same & (cause >= 0)
        )
    position[shared[~agrees]] = -1
    return position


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
