"""Time-dependent AUC, Brier score and calibration under competing risks, with censoring weights."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._errors import DataError, SpecificationError
from .._inference.bound import BoundModel
from .._model.courses import Courses
from .._model.design import Design
from .._model.records import Records
from .._predict import landmarks, risks
from .._report.table import Scores, tails
from .._threads import spread
from .._typing import Floats, Ints

_RESAMPLES = 200


class Predictions(NamedTuple):
    """The risks of those at risk at a landmark, and what became of them."""

    landmark: float
    horizon: float
    names: tuple[str, ...]  # of the first causes, which are scored
    end: Floats
    cause: Ints
    risk: Floats  # (subjects, causes)


def windows(landmark: Any, horizon: Any) -> list[tuple[float, float]]:
    try:
        pairs = [
            (float(a), float(b)) for a, b in np.broadcast(np.ravel(landmark), np.ravel(horizon))
        ]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or not all(0 <= a < b < np.inf for a, b in pairs):
        raise SpecificationError(
            "`landmark` and `horizon` are times on the study's clock, or lists of the same length, "
            "and each horizon must come after its landmark."
        )
    return list(dict.fromkeys(pairs))


def predict(
    model: BoundModel, draws: Floats, study: StudyData, landmark: Any, horizon: Any
) -> list[Predictions]:
    design, found = model.design, []
    design.require("hazards")
    outcomes = (
        Records.of(design.for_cohort(study.cohort), study).outcomes
        if not design.graph.is_competing
        else design.outcomes(study.cohort, study.entry, study.end, {})
    )
    for start, stop in windows(landmark, horizon):
        at_risk = np.flatnonzero((outcomes.entry <= start) & (outcomes.end > start))
        risk = np.empty((0, len(design.causes)))
        if len(at_risk):
            cohort = study.select(study.ids[at_risk]).cohort
            records = landmarks.at_landmark(design, cohort, np.full(len(cohort), start))
            times = np.full((len(cohort), 1), stop)
            risk = np.vstack(
                risks.forecast(records, draws, times, "first", lambda r: r[..., 0].mean(axis=0))
            )
        end, cause = outcomes.end[at_risk], outcomes.cause[at_risk]
        risk = risk[:, : len(design.causes)]
        every = Predictions(start, stop, tuple(design.causes), end, cause, risk)
        found += (
            [every]
            if design.graph.is_competing
            else _by_hazard(design, outcomes.take(at_risk), every)
        )
    return found


def _by_hazard(design: Design, outcomes: Outcomes, every: Predictions) -> list[Predictions]:
    """Judge each hazard by its next event, among those who can have one. Other ends compete.

    A transition that can go unseen has no known cases. Nor is it known from which state follow-up
    ended, so the hazards that end it with one status are judged together.
    """
    graph, landmark, found = design.graph, np.full(len(every.end), every.landmark), []
    courses = Courses(graph, outcomes)
    state = courses.at(np.arange(len(landmark)), landmark, False).state
    paths = graph.reachable() | np.eye(len(graph.at_risk), dtype=bool)
    for k, name in enumerate(graph.hazards):
        kind, together = graph.kind[k], [k]
        if design.hidden and graph.is_absorbing[kind]:
            together = np.flatnonzero(graph.kind == kind).tolist()
        if kind in design.hidden or k != together[0]:
            continue
        is_unknown = (every.cause == len(graph.statuses)) & graph.is_absorbing[kind]
        end, cause = every.end.copy(), np.where(is_unknown, 2, np.where(every.cause < 0, -1, 1))
        if design.hidden and graph.is_absorbing[kind]:
            name = " or ".join(graph.hazards[j] for j in together)
            cause[every.cause == kind] = 0
        else:
            episodes = courses.episodes(graph.risk_set(k), outcomes.entry)
            own = episodes.where((episodes.event == k) & (episodes.stop > every.landmark))
            np.minimum.at(end, own.history, own.stop)
            cause[own.history] = 0
        can = (paths @ graph.at_risk[:, together]).any(axis=1)[state]
        risk = np.c_[every.risk[can][:, together].sum(axis=1), np.zeros(can.sum())]
        found.append(every._replace(names=(name,), end=end[can], cause=cause[can], risk=risk))
    return found


class _Window:
    """One landmark and horizon. Its estimates take a count for each subject, for the bootstrap."""

    def __init__(self, predictions: Predictions) -> None:
        landmark, horizon, _, end, cause, self.risk = predictions
        if not (end >= horizon).any():
            advice = f" The longest follow-up is {end.max():g}." if len(end) else ""
            raise DataError(
                f"No one at risk at {landmark:g} is followed until {horizon:g}.{advice}"
            )
        self.has_event = (cause >= 0) & (end <= horizon)
        # Those censored at the horizon stand in for the survivors if no one is followed longer.
        self.is_free = end > horizon if (end > horizon).any() else (end == horizon) & (cause < 0)
        self.is_censored = ~self.has_event & ~self.is_free
        self.moment = np.unique(np.where(self.is_free, np.inf, end), return_inverse=True)[1]
        self.is_case = self.has_event & (cause == np.arange(self.risk.shape[1])[:, None])
        self.ranks = [np.unique(risk, return_inverse=True)[1] for risk in self.risk.T]
        self.groups = int(np.clip(len(end) // 50, 1, 10))
        cuts = np.quantile(self.risk, np.arange(1, self.groups) / self.groups, axis=0)
        self.group = [np.searchsorted(c, risk) for c, risk in zip(cuts.T, self.risk.T, strict=True)]

    def weights(self, counts: Floats) -> Floats:
        """Weight each known outcome by one over the Kaplan-Meier chance of staying uncensored."""
        censored = np.bincount(self.moment, counts * self.is_censored)
        leaving = np.bincount(self.moment, counts)
        # At a tie, events come first, so they are not at risk of being censored.
        at_risk = counts.sum() - np.cumsum(leaving) + censored
        before = np.cumprod(np.r_[1.0, 1 - censored / np.maximum(at_risk, 1)])[self.moment]
        weights = np.divide(counts * ~self.is_censored, before, out=0 * counts, where=before > 0)
        # Events of known cause stand in for those of unknown cause.
        is_known = self.is_case.any(axis=0)
        inflation = weights[self.has_event].sum() / (weights[is_known].sum() or 1.0)
        return weights * np.where(self.has_event, is_known * inflation, 1.0)

    def estimates(self, counts: Floats) -> Floats:
        """Return each cause's AUC, Brier score, null Brier score, and observed risk by group."""
        weights, rows = self.weights(counts), []
        for is_case, risk, rank, group in zip(
            self.is_case, self.risk.T, self.ranks, self.group, strict=True
        ):
            cases, controls = (np.bincount(rank, weights * side) for side in (is_case, ~is_case))
            with np.errstate(invalid="ignore"):
                auc = (cases * (np.cumsum(controls) - controls / 2)).sum() / (
                    cases.sum() * controls.sum()
                )
                observed = np.bincount(group, weights * is_case, self.groups) / np.bincount(
                    group, weights, self.groups
                )
                share = cases.sum() / weights.sum()
                brier = (weights * (is_case - risk) ** 2).sum() / weights.sum()
            rows.append([auc, brier, share * (1 - share), *observed])
        return np.array(rows)


def score(predictions: list[Predictions], ci_prob: float) -> Scores:
    scores, calibration, z = [], [], ndtri(tails(ci_prob)[1])
    followed = {each[:2] for each in predictions if (each.end >= each.horizon).any()}
    for each in predictions:
        if each[:2] in followed and not (each.end >= each.horizon).any():
            continue  # nobody could have this event, or nobody went without it
        window, n = _Window(each), len(each.end)
        # Resampling in order of outcome keeps the intervals from depending on the ids.
        order = np.argsort(np.lexsort([*each.risk.T, each.cause, each.end]))

        def resample(seed: int, window: _Window = window, order: Ints = order) -> Floats:
            chosen = np.random.default_rng(seed).integers(len(order), size=len(order))
            return window.estimates(np.bincount(chosen, minlength=len(order))[order].astype(float))

        estimate = window.estimates(np.ones(n))
        margin = z * np.ma.masked_invalid(spread(resample, range(_RESAMPLES))).std(axis=0).filled(
            np.nan
        )
        lower, upper = np.clip(estimate - margin, 0, 1), np.clip(estimate + margin, 0, 1)
        for k, name in enumerate(each.names):
            keys = {"cause": name, "landmark": each.landmark, "horizon": each.horizon}
            row = keys | {"at_risk": n, "cases": int(window.is_case[k].sum())}
            for j, measure in enumerate(("auc", "brier")):
                row |= {
                    measure: estimate[k, j],
                    f"{measure}_lower": lower[k, j],
                    f"{measure}_upper": upper[k, j],
                }
            scores.append(row | {"brier_null": estimate[k, 2]})
            groups = (
                pd.Series(each.risk[:, k])
                .groupby(window.group[k])
                .agg(subjects="size", predicted="mean")
            )
            found = {"observed": estimate, "lower": lower, "upper": upper}
            calibration.append(
                groups.assign(**keys, **{c: v[k, 3 + groups.index] for c, v in found.items()})
            )
    table = pd.concat(calibration).set_index(["cause", "landmark", "horizon"]).reset_index()
    return Scores.of(pd.DataFrame(scores).set_index("cause"), "plot_calibration", calibration=table)
