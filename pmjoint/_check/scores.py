"""Predicts a study's risks at landmarks, and scores them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, softmax

from .._data import columns as col
from .._data.cohort import Cohort
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._data.times import read_subject_times
from .._errors import SpecificationError, choose
from .._inference.bound import BoundModel
from .._inference.diagnostics import evenly_spaced
from .._inference.posterior import Posterior
from .._model.courses import Courses
from .._model.design import Design
from .._model.records import Records
from .._predict import landmarks, risks
from .._report import tree
from .._report.table import tails
from .._threads import CORES
from .._typing import Floats, Ints
from .alignment import PANEL, align
from .measures import Scores
from .windows import Predictions, Window, wilson

_FEWEST_TO_SMOOTH = 50  # draws


def windows(landmark: Any, horizon: Any) -> list[tuple[Any, Any]]:
    """Pair landmarks with horizons. A column's name or a Series by id is one of either."""

    def listed(given: Any) -> list[Any]:
        is_by_id = isinstance(given, pd.Series) and (
            given.index.name is not None or not isinstance(given.index, pd.RangeIndex)
        )
        is_one = is_by_id or isinstance(given, str | Mapping)
        return [given] if is_one else [float(each) for each in np.ravel(given)]

    try:
        starts, stops = listed(landmark), listed(horizon)
        index = np.broadcast(range(len(starts)), range(len(stops)))
        pairs = {(_label(starts[i]), _label(stops[j])): (starts[i], stops[j]) for i, j in index}
    except (TypeError, ValueError):
        pairs = {}
    if not pairs:
        raise SpecificationError(_ON_WINDOWS)
    return list(pairs.values())


_ON_WINDOWS = (
    "`landmark` and `horizon` are times on the study's clock, lists of the same length, columns' "
    "names or Series by id, and each horizon must come after its landmark."
)


def _label(time: Any) -> float | str:
    return time if isinstance(time, float | str) else "by subject"


def _times(cohort: Cohort, pair: tuple[Any, Any]) -> tuple[Floats, Floats]:
    start, stop = map(read_subject_times, [cohort] * 2, pair, ["landmark", "horizon"])
    if (stop <= start).all():
        raise SpecificationError(_ON_WINDOWS)
    col.refuse(
        stop <= start,
        cohort.ids,
        "The horizon is not after the landmark",
        "Score a study without them.",
    )
    return start, stop


def leaving_out(posterior: Posterior, draws: Floats) -> Callable[[Ints], Floats]:
    """Return what gives subjects' weights (draws, subjects) for the posterior without each."""
    from arviz_stats.base import array_stats

    values = tree.pointwise(posterior.pointwise, draws, CORES)

    def weights(subjects: Ints) -> Floats:
        own = values[:, subjects]
        if len(draws) < _FEWEST_TO_SMOOTH or not np.ptp(own, axis=0).all():
            return softmax(-own, axis=0)
        return np.exp(array_stats.psislw(own, axis=0)[0].T)

    return weights


def predict(
    model: BoundModel,
    draws: Floats,
    study: StudyData,
    landmark: Any,
    horizon: Any,
    weights: Callable[[Ints], Floats] | None = None,
) -> list[Predictions]:
    """Average each subject's risks over the draws, equally or with its own `weights`."""
    design, found = model.design, []
    design.require("hazards")
    outcomes = (
        _records(model, study).outcomes
        if not design.graph.is_competing
        else design.outcomes(study.cohort, study.entry, study.end, {})
    )
    pairs = windows(landmark, horizon)
    for label in dict.fromkeys(_label(first) for first, _ in pairs):
        own = [(pair, *_times(study.cohort, pair)) for pair in pairs if _label(pair[0]) == label]
        own.sort(key=lambda each: each[2].mean())
        start, stops = own[0][1], np.array([stop for *_, stop in own]).T
        at_risk = np.flatnonzero((outcomes.entry <= start) & (outcomes.end > start))
        risk = np.empty((0, 2, len(design.causes), len(own)))
        if len(at_risk):
            cohort = study.select(study.ids[at_risk]).cohort
            records = landmarks.at_landmark(design, cohort, start[at_risk])
            own_weights = partial(_among, weights, at_risk) if weights else None
            risk = _mean_risks(records, draws, stops[at_risk], own_weights)
        known = outcomes.end[at_risk], outcomes.cause[at_risk]
        for j, ((_, last), _, stop) in enumerate(own):
            columns = (
                *known,
                risk[:, 0, :, j],
                risk[:, 1, :, j],
                study.ids[at_risk].to_numpy(),
                start[at_risk],
                stop[at_risk],
            )
            every = Predictions(label, _label(last), tuple(design.causes), *columns)
            is_simple = design.graph.is_competing
            found += [every] if is_simple else _by_hazard(design, outcomes.take(at_risk), every)
    return found


def _among(weights: Callable[[Ints], Floats], subjects: Ints, run: Ints) -> Floats:
    return weights(subjects[run])


def _mean_risks(
    records: Records, draws: Floats, times: Floats, weights: Callable[[Ints], Floats] | None
) -> Floats:
    """Return the risks, and then the aligned ones, shape (subjects, 2, causes, times)."""
    causes = len(records.design.causes)
    if weights is None:
        parts = risks.forecast(records, draws, times, "first", lambda _, x: x.mean(axis=0))
        return np.vstack(parts)[:, None, :causes].repeat(2, axis=1)
    chosen = evenly_spaced(len(times), PANEL)
    parts = risks.forecast(records, draws, times, "first", lambda _, x: x, subjects=chosen)
    panel = np.concatenate(parts, axis=1)

    def average(run: Ints, values: Floats) -> Floats:
        own, found = weights(run), np.empty((len(run), 2, causes, times.shape[1]))
        found[:, 0] = np.einsum("dsct,ds->sct", values[:, :, :causes], own)
        for k, j in np.ndindex(causes, times.shape[1]):
            others = panel[:, :, k, j]
            found[:, 1, k, j] = align(found[:, 0, k, j], own.T @ others, others.mean(axis=0))
        return found

    if len(chosen) == len(times):
        return average(np.arange(len(times)), panel)
    return np.vstack(risks.forecast(records, draws, times, "first", average))


def _by_hazard(design: Design, outcomes: Outcomes, every: Predictions) -> list[Predictions]:
    """Judge each hazard by its next event, among those who can have one. Other ends compete.

    A transition that can go unseen has no known cases. Nor is it known from which state follow-up
    ended, so the hazards that end it with one status are judged together.
    """
    graph, landmark, found = design.graph, every.start, []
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
            own = episodes.where(
                (episodes.event == k) & (episodes.stop > landmark[episodes.history])
            )
            np.minimum.at(end, own.history, own.stop)
            cause[own.history] = 0
        can = (paths @ graph.at_risk[:, together]).any(axis=1)[state]
        risk, aligned = (
            np.c_[each[:, together].sum(axis=1), np.zeros(len(can))]
            for each in (every.risk, every.aligned)
        )
        own_risks = every._replace(names=(name,), end=end, cause=cause, risk=risk, aligned=aligned)
        found.append(own_risks.take(can))
    return found


def _records(model: BoundModel, study: StudyData) -> Records:
    if model.has_study and study is model.study:
        return model.records
    return Records.of(model.design.for_cohort(study.cohort), study)


def censoring_records(model: BoundModel, study: StudyData, censoring: str) -> Records | None:
    """Return what the model of censoring reads."""
    choose(dict.fromkeys(["cox", "kaplan-meier"]), censoring, "censoring")
    return _records(model, study) if censoring == "cox" else None


def score(
    predictions: list[Predictions], records: Records | None, validation: str, ci_prob: float
) -> Scores:
    scores, calibration, z = [], [], ndtri(tails(ci_prob)[1])
    followed = {each[:2] for each in predictions if each.is_followed}
    # A hazard is passed over if nobody could have its event, or nobody went without it.
    kept = [each for each in predictions if each.is_followed or each[:2] not in followed]
    every = [Window(each.take(np.argsort(each.ids)), records) for each in kept]
    for window in every:
        estimate, error = window.bootstrap(lambda c, w=window: w.estimates(w.weights(c)))  # type: ignore[misc]
        lower, upper = np.clip(estimate - z * error, 0, 1), np.clip(estimate + z * error, 0, 1)
        for k in range(len(window.names)):
            keys = window.keys(k)
            row = keys | {"at_risk": len(window.risk), "cases": int(window.is_case[k].sum())}
            for j, measure in enumerate(("auc", "brier")):
                limits = {f"{measure}_lower": lower[k, j], f"{measure}_upper": upper[k, j]}
                row |= {measure: estimate[k, j]} | limits
            scores.append(row | {"brier_null": estimate[k, 2], "validation": validation})
            risks = pd.Series(window.risk[:, k]).groupby(window.group[k])
            groups = risks.agg(subjects="size", predicted="mean")
            known = np.bincount(window.group[k], ~window.is_censored)[groups.index]
            observed, errors = (each[k, 3 + groups.index] for each in (estimate, error))
            size = np.divide(observed * (1 - observed), errors**2, out=known, where=errors > 1e-12)
            calibration.append(groups.assign(**keys, **wilson(observed, size, z)))
    table = pd.concat(calibration).set_index(["cause", "landmark", "horizon"]).reset_index()
    frame = pd.DataFrame(scores).set_index("cause")
    return Scores.of_windows(frame, table, every, z)
