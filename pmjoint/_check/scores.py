"""Predicts a study's risks at landmarks, and scores them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from .._data import columns as col
from .._data.cohort import Cohort
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._data.times import read_subject_times, refuse_dates
from .._errors import ConvergenceWarning, SpecificationError, choose
from .._inference.bound import BoundModel
from .._inference.diagnostics import evenly_spaced
from .._inference.mixture import Part, shares
from .._model.courses import Courses
from .._model.design import Design
from .._model.records import Records
from .._predict import quantities
from .._predict.evaluator import Evaluator, evaluate_together
from .._predict.known import Known
from .._predict.meaning import refuse_other_hazards
from .._report.table import tails
from .._spec.assume import Assume
from .._typing import Floats, Ints
from .alignment import PANEL, align
from .intervals import last_time_free
from .leaving_out import LeavingOut, own_subjects
from .measures import Scores
from .windows import Predictions, Window, wilson

_HIGH_K = 0.7  # past which importance weights cannot be trusted (Vehtari et al., 2024)
_MANY_HIGH = 0.05  # of the scored subjects, from which that moves the scores


def windows(landmark: Any, horizon: Any) -> list[tuple[Any, Any]]:
    """Pair landmarks with horizons. A column's name or a Series by id is one of either."""

    def listed(given: Any) -> list[Any]:
        is_by_id = isinstance(given, pd.Series) and (
            given.index.name is not None or not isinstance(given.index, pd.RangeIndex)
        )
        is_one = is_by_id or isinstance(given, str | Mapping)
        return [given] if is_one else [float(each) for each in np.ravel(given)]

    refuse_dates(landmark)
    refuse_dates(horizon)
    try:
        starts, stops = listed(landmark), listed(horizon)
        index = np.broadcast(range(len(starts)), range(len(stops)))
        pairs = {(_label(starts[i]), _label(stops[j])): (starts[i], stops[j]) for i, j in index}
    except TypeError, ValueError:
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
    start, stop = map(read_subject_times, [cohort] * 2, pair, ["landmark", "horizon"], strict=True)
    if (stop <= start).all():
        raise SpecificationError(_ON_WINDOWS)
    col.refuse(
        stop <= start,
        cohort.ids,
        "The horizon is not after the landmark",
        "Score a study without them.",
    )
    return start, stop


def score_fits(
    parts: Sequence[Part],
    study: StudyData | None,
    landmark: Any,
    horizon: Any,
    leave_out: bool,
    censoring: str,
    assume: Assume,
    ci_prob: float,
) -> Scores:
    """Score the mean risks of a mixture of fits. Without a `study`, each predicts its own."""
    refuse_other_hazards([part.design for part in parts])
    uses_cox, found, is_own = read_censoring(censoring), [], []
    for part in parts:
        model = part.posterior.model
        data = model.study if study is None else study
        records, own = read_records(model, data), np.full(len(data), -1)
        if model.has_study:
            own = own_subjects(model.records, records)
        leaving_out = LeavingOut(part, own) if leave_out and (own >= 0).any() else None
        found.append(predict(part, data, records, landmark, horizon, assume, leaving_out))
        is_own.append(own >= 0)
        if len(found) == 1:
            first = records
    if len({len(each) for each in found}) > 1:
        raise SpecificationError(_OTHER_SUBJECTS)
    mixed = [_mixed(each, shares(parts)) for each in zip(*found, strict=True)]
    held_out, share = "leave-one-out" if leave_out else "apparent", np.mean(np.any(is_own, axis=0))
    validation = {0.0: "given study", 1.0: held_out}.get(
        share, f"given study, {share:.0%} {held_out}"
    )
    return score(mixed, first, uses_cox, validation, ci_prob)


_OTHER_SUBJECTS = "The fits are of different subjects or outcomes. Give the study to score."


def _mixed(parts: Sequence[Predictions], weights: Floats) -> Predictions:
    first = parts[0]
    if not all(np.array_equal(p.ids, first.ids) and np.allclose(p.end, first.end) for p in parts):
        raise SpecificationError(_OTHER_SUBJECTS)
    return first._replace(
        risk=np.tensordot(weights, [part.risk for part in parts], 1),
        aligned=np.sum([w * part.aligned for w, part in zip(weights, parts, strict=True)], axis=0),
        pareto_k=np.fmax.reduce([part.pareto_k for part in parts]),
    )


def predict(
    part: Part,
    study: StudyData,
    records: Records,
    landmark: Any,
    horizon: Any,
    assume: Assume,
    leaving_out: LeavingOut | None = None,
) -> list[Predictions]:
    """Predict the mean risks of all who are at risk at each landmark. `records` are the study's."""
    design, outcomes, found = part.design, records.outcomes, []
    design.require("hazards")
    pairs, after = windows(landmark, horizon), last_time_free(outcomes)
    for label in dict.fromkeys(_label(first) for first, _ in pairs):
        own = [(pair, *_times(study.cohort, pair)) for pair in pairs if _label(pair[0]) == label]
        own.sort(key=lambda each: each[2].mean())
        start, stops = own[0][1], np.array([stop for *_, stop in own]).T
        at_risk = np.flatnonzero((outcomes.entry <= start) & (outcomes.end > start))
        risk, aligned = np.empty((2, 0, len(design.causes), len(own)))
        pareto_k = np.empty(0)
        if len(at_risk):
            cohort = study.select(study.ids[at_risk]).cohort
            known = Known.in_study(design, cohort, start[at_risk], assume)
            wanted = quantities.first_events(design, list(design.causes))
            if not design.graph.is_recurrent.any():
                wanted = quantities.risks(design)  # with the event-free, as `predict_risk` has
            # A horizon past everyone's follow-up is refused later, and needs no risks.
            times = np.where(stops.min(axis=0) > outcomes.end.max(), outcomes.end.max(), stops)[
                at_risk
            ]
            evaluator = Evaluator(known, wanted, times, part.draws)
            risk, aligned, pareto_k = _mean_risks(evaluator, at_risk, leaving_out)
        for j, ((_, last), _, stop) in enumerate(own):
            every = Predictions(
                label,
                _label(last),
                tuple(design.causes),
                outcomes.end[at_risk],
                outcomes.cause[at_risk],
                risk[:, : len(design.causes), j],
                aligned[:, : len(design.causes), j],
                study.ids[at_risk].to_numpy(),
                start[at_risk],
                stop[at_risk],
                after[at_risk],
                pareto_k,
            )
            is_simple = design.graph.is_competing
            found += [every] if is_simple else _by_hazard(design, outcomes.take(at_risk), every)
    return found


def _mean_risks(
    evaluator: Evaluator, subjects: Ints, leaving_out: LeavingOut | None
) -> tuple[Floats, Floats, Floats]:
    """Return the risks and the aligned ones, each (subjects, causes, times), and Pareto k."""
    if leaving_out is None:
        risks = np.concatenate(evaluate_together([evaluator], lambda _, x: x.mean(axis=-1)))
        return risks, risks, np.full(len(risks), np.nan)
    chosen = evenly_spaced(len(subjects), PANEL)
    panel = np.concatenate(evaluate_together([evaluator], lambda _, x: x, chosen))

    def average(batch: Ints, values: Floats) -> tuple[Floats, Floats, Floats]:
        weights, pareto_k = leaving_out.weights(subjects[batch])
        risks = np.einsum("sctd,sd->sct", values, weights)
        aligned = np.empty(risks.shape)
        for k, j in np.ndindex(risks.shape[1:]):
            others = panel[:, k, j]
            aligned[:, k, j] = align(risks[:, k, j], weights @ others.T, others.mean(axis=1))
        return risks, aligned, pareto_k

    if len(chosen) == len(subjects):
        return average(chosen, panel)
    batches = evaluate_together([evaluator], average)
    risks, aligned, pareto_k = map(np.concatenate, zip(*batches, strict=True))
    return risks, aligned, pareto_k


def _by_hazard(design: Design, outcomes: Outcomes, every: Predictions) -> list[Predictions]:
    """Judge each hazard by its next event, among those who can have one. Other ends compete.

    A transition that can go unseen has no known cases. Nor is it known from which state follow-up
    ended, so the hazards that end it with one status are judged together.
    """
    graph, landmark, found = design.graph, every.start, []
    courses = Courses(graph, outcomes)
    state = courses.at(np.arange(len(landmark)), landmark, False).state
    ahead = graph.hazards_ahead()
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
        can = ahead[:, together].any(axis=1)[state]
        risk, aligned = (
            np.c_[each[:, together].sum(axis=1), np.zeros(len(can))]
            for each in (every.risk, every.aligned)
        )
        after = np.where(end < every.end, end, every.after)
        own_risks = every._replace(
            names=(name,), end=end, after=after, cause=cause, risk=risk, aligned=aligned
        )
        found.append(own_risks.take(can))
    return found


def read_records(model: BoundModel, study: StudyData) -> Records:
    if model.has_study and study is model.study:
        return model.records
    return Records.of(model.design.for_cohort(study.cohort), study)


def read_censoring(censoring: str) -> bool:
    """Say if the weights for censoring come from a Cox model."""
    return choose({"cox": True, "kaplan-meier": False}, censoring, "censoring")


def score(
    predictions: list[Predictions],
    records: Records | None,
    uses_cox: bool,
    validation: str,
    ci_prob: float,
) -> Scores:
    scores, calibration, z = [], [], ndtri(tails(ci_prob)[1])
    followed = {each[:2] for each in predictions if each.is_followed}
    # A hazard is passed over if nobody could have its event, or nobody went without it.
    kept = [each for each in predictions if each.is_followed or each[:2] not in followed]
    every = [Window(each.take(np.argsort(each.ids)), records, uses_cox) for each in kept]
    for window in every:
        estimate, error = window.bootstrap(lambda c, w=window: w.estimates(w.weights(c)))  # type: ignore[misc]
        lower, upper = np.clip(estimate - z * error, 0, 1), np.clip(estimate + z * error, 0, 1)
        for k in range(len(window.names)):
            keys = window.keys(k)
            row = keys | {"at_risk": len(window.risk), "cases": round(window.is_case[k].sum())}
            for j, measure in enumerate(("auc", "brier")):
                limits = {f"{measure}_lower": lower[k, j], f"{measure}_upper": upper[k, j]}
                row |= {measure: estimate[k, j]} | limits
            row |= {"brier_null": estimate[k, 2], "validation": validation}
            scores.append(
                row | {"high_pareto_k": int((window.predictions.pareto_k > _HIGH_K).sum())}
            )
            groups = window.predicted_by_group(k)
            known = np.bincount(window.group[k], ~window.is_censored)[groups.index]
            observed, errors = (each[k, 3 + groups.index] for each in (estimate, error))
            size = np.divide(observed * (1 - observed), errors**2, out=known, where=errors > 1e-12)
            calibration.append(groups.assign(**keys, **wilson(observed, size, z)))
    table = pd.concat(calibration).set_index(["cause", "landmark", "horizon"]).reset_index()
    frame = pd.DataFrame(scores).set_index("cause")
    if (share := (frame["high_pareto_k"] / frame["at_risk"]).max()) > _MANY_HIGH:
        warnings.warn(
            f"For {share:.0%} of the subjects, Pareto k is above {_HIGH_K}, so importance weights "
            "do not wholly leave them out, and the scores flatter the model. `pj.cross_validate` "
            "fits again without them.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Scores.of_windows(frame, table, every, z)
