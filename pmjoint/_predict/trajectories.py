"""Predicted marker trajectories, for subjects and for populations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from .._errors import SpecificationError
from .._model import serial, slots
from .._model.design import Design
from .._model.marker import MarkerModel
from .._model.records import Records
from .._model.rows import Rows, factors
from .._model.serial import ENDLESS
from .._report.table import Estimates, Table, summarise, tails, with_keys
from .._typing import Floats, Ints
from . import assumed
from .effects import EffectDraws
from .evaluator import in_batches, split_subjects
from .known import Known
from .past import Draws
from .tables import refuse_too_many_draws

_MOST_IN_A_BATCH = 1024  # subjects


class Outcome(NamedTuple):
    """What is averaged: a marker's value, or whether an ordinal marker is at one level."""

    marker: str
    level: int | None = None  # its position among the levels

    def mean(self, design: Design, params: Floats, *predictors: Floats) -> Floats:
        marker, scores = design.markers[self.marker], None
        if self.level is not None:
            scores = np.eye(len(marker.categories or ()))[self.level]
        return marker.mean(params, *predictors, scores=scores)  # type: ignore[misc]


def outcomes(design: Design, levels: bool) -> list[Outcome]:
    """List every marker, or with `levels`, each level of each ordinal marker."""
    design.require("markers")
    if not levels:
        return [Outcome(name) for name in design.markers]
    sizes = {name: len(marker.categories or ()) for name, marker in design.markers.items()}
    if not any(sizes.values()):
        raise SpecificationError("`levels=True` is for ordinal markers, and the model has none.")
    return [Outcome(name, level) for name, size in sizes.items() for level in range(size)]


def _labels(design: Design, wanted: list[Outcome]) -> pd.DataFrame:
    frame = pd.DataFrame({"marker": [each.marker for each in wanted]})
    if wanted[0].level is not None:
        categories = {name: marker.categories or [] for name, marker in design.markers.items()}
        frame["level"] = [categories[name][level or 0] for name, level in wanted]
    return frame


def refuse_open_questions(known: Known, times: Floats) -> None:
    markers = known.design.markers.values()
    formulas = [f for marker in markers for each in marker.predictors for f in each.parts]
    assumed.refuse_open_formulas(known.design, known.assume, known.landmark, formulas, times[None])


def _new_values(
    records: Records,
    marker: MarkerModel,
    run: Ints,
    times: Floats,
    params: Floats,
    effects: Floats,
    u: Floats,
    second: Floats | None = None,
) -> Floats:
    """Draw a new value for each predictor in u, shape (draws, subjects, times)."""
    a, b = marker.family.arguments(params, marker.dispersion_index)
    others = [b] * len(run)
    if second is not None:
        pairs = [marker.arguments(params, x) for x in second.swapaxes(0, 1)]
        scales, others = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    elif not marker.spec.correlation:
        scales = [a] * len(run)
    else:
        # After a subject's last value, the new residual follows on from that one's.
        gaps, residual = np.full(u.shape[1:], ENDLESS), np.zeros((*u.shape[:2], 1))
        values = records.values_of(marker.name, run)
        if len(values.y):
            last = values.take(np.flatnonzero(np.diff(values.subject, append=-1)))
            rows, unit = (
                marker.trajectory(records.cohort, last.subject, last.time),
                last.subject - run[0],
            )
            fitted = rows.take(slice(None), unit).predictor(factors(params), effects)
            residual[:, unit, 0] = last.y - fitted
            gaps[unit] = np.where(times > last.time[:, None], times - last.time[:, None], ENDLESS)
        rho, sd = serial.innovation(np, gaps, a[:, None], b[:, None])
        u, scales = u + rho * residual, list(sd.swapaxes(0, 1))
    new = np.empty(u.shape)
    for i, (a, b) in enumerate(zip(scales, others, strict=True)):
        new[:, i] = marker.family.draw(np.random.default_rng(0), u[:, i], marker.usual_trials, a, b)
    return marker.on_scale(new)


def _follow(
    records: Records, draws: Draws, run: Ints, wanted: list[Outcome], times: Floats, with_new: bool
) -> Floats:
    """Return the means and any new values, shape (1 or 2, draws, subjects, outcomes, times)."""
    design, params, shape = records.design, draws.params, (len(draws), len(run), len(times))
    classes, effects = EffectDraws(records, run, draws).draw()
    subject, time = np.repeat(run, len(times)), np.tile(times, len(run))
    found = np.empty((1 + with_new, *shape[:2], len(wanted), len(times)))
    for c, own in enumerate(records.classes):
        is_own = (classes == c)[..., None]
        for name in dict.fromkeys(each.marker for each in wanted):
            marker = design.markers[name]
            rows = marker.trajectories(own.cohort, subject, time, subject - run[0])
            flat = (len(draws), len(time))
            u = [np.broadcast_to(each.predictor(factors(params), effects), flat) for each in rows]
            for j in (j for j, each in enumerate(wanted) if each.marker == name):
                mean = wanted[j].mean(design, params, *u).reshape(shape)
                np.copyto(found[0, :, :, j], mean, where=is_own)
                if with_new:
                    predictors = (each.reshape(shape) for each in u)
                    new = _new_values(own, marker, run, times, params, effects, *predictors)
                    np.copyto(found[1, :, :, j], new, where=is_own)
    return found


def predict(
    parts: Sequence[tuple[Known, Floats]],
    wanted: list[Outcome],
    times: Floats,
    ci_prob: float,
    return_draws: bool,
) -> Any:
    """Predict subjects' markers. Each part is what one model knows of them, and its draws."""
    tails(ci_prob)
    for known, _ in parts:
        refuse_open_questions(known, times)
    sources = [(known.records, Draws(known.design, params)) for known, params in parts]
    design, ids = parts[0][0].design, parts[0][0].records.cohort.ids
    labels, size = _labels(design, wanted), sum(len(draws) for _, draws in sources)
    with_new = not return_draws and "level" not in labels
    each = len(wanted) * len(times)
    batches = split_subjects(np.arange(len(ids)), each, 4 * size, _MOST_IN_A_BATCH)

    def follow(run: Ints) -> Floats:
        found = [
            _follow(records, draws, run, wanted, times, with_new) for records, draws in sources
        ]
        return np.concatenate(found, axis=1)

    if return_draws:
        refuse_too_many_draws(size * len(ids) * each)
        means = np.concatenate(in_batches(follow, batches), axis=2)[0]
        coords = {name: ("marker", column.to_numpy()) for name, column in labels.items()}
        every: dict[Any, Any] = {"subject": ids.to_numpy(), **coords, "time": times}
        return xr.DataArray(means, every, ("draw", "subject", "marker", "time"), "mean")

    def summaries(run: Ints) -> pd.DataFrame:
        means, *new = follow(run)
        frame = pd.DataFrame(summarise(means, ci_prob))
        for limits in (summarise(values, ci_prob) for values in new):
            frame["new_lower"], frame["new_upper"] = limits["lower"], limits["upper"]
        return frame

    frame = pd.concat(in_batches(summaries, batches), ignore_index=True)
    subject, outcome, time = np.unravel_index(frame.index, (len(ids), len(wanted), len(times)))
    keys = labels.take(outcome).reset_index(drop=True).assign(time=times[time])
    table = with_keys(ids.to_frame(), subject, pd.concat([keys, frame], axis=1))
    extras = {"keys": [table.columns[0], *labels.columns[1:]], "clock": design.names.time}
    return Table.of(table, "predictions.trajectories", ci_prob=ci_prob, **extras)


def _mean_over_effects(
    design: Design, outcome: Outcome, rows: list[Rows], params: Floats
) -> Floats:
    """Average an outcome over all b, at the `rows` of each of its marker's predictors."""
    values, effects, size = factors(params), design.effects, len(rows[0].unit)
    loadings = [
        np.reshape([r.slot(slots.LOADING + d, values) for d in range(effects.q)], (-1, size)).T
        for r in rows
    ]
    *spreads, weights = (
        effects.along(params, *loadings)
        if len(rows) == 1
        else effects.along_both(params, *loadings)
    )
    u = [r.slot(slots.OFFSET, values) + spread for r, spread in zip(rows, spreads, strict=True)]
    return weights @ outcome.mean(design, params, *u)


def _distinct(rows: list[Rows]) -> tuple[list[Rows], Ints]:
    """Drop the rows that repeat, as when profiles differ only in a hazard's covariates.

    Also return where each row now is.
    """
    terms = [term for each in rows for term in each.terms]
    columns = [term.column for term in terms] + [t.level for t in terms if t.level is not None]
    _, kept, which = np.unique(columns, axis=1, return_index=True, return_inverse=True)
    return [each.take(kept, np.arange(len(kept))) for each in rows], which


def population_means(
    records: Records, subjects: Ints, wanted: list[Outcome], times: Floats, draws: Floats
) -> Floats:
    """Return means over all b, had nobody left, shape (subjects, outcomes, times, draws)."""
    design, found = records.design, np.zeros((len(wanted), len(draws), len(subjects) * len(times)))
    subject, time = np.repeat(subjects, len(times)), np.tile(times, len(subjects))
    shares = np.ones((1, len(subjects), 1))
    if design.membership is not None and records.is_mixture:
        shares = design.membership.probabilities(
            records.cohort, records.outcomes.entry, draws, subjects
        )
    for c, own in enumerate(records.classes):
        share = np.repeat(shares[..., c], len(times), axis=1)
        for means, outcome in zip(found, wanted, strict=True):
            marker = design.markers[outcome.marker]
            rows = marker.trajectories(own.cohort, subject, time, subject)
            if marker.is_linear:  # b has mean 0
                means += share * rows[0].slot(slots.OFFSET, factors(draws))
            else:
                rows, which = _distinct(rows)
                each = np.array([_mean_over_effects(design, outcome, rows, p) for p in draws])
                means += share * each[:, which]
    return found.reshape(*found.shape[:2], len(subjects), len(times)).transpose(2, 0, 3, 1)


def population(
    known: Known, profiles: pd.DataFrame, wanted: list[Outcome], times: Floats, draws: Floats
) -> Estimates:
    """Return each profile's mean outcomes. `known` is what is known of the `profiles`."""
    if len(times) > 1:  # at one time, the profiles can give a changing covariate's value
        refuse_open_questions(known, times)
    else:
        refuse_open_questions(Known(known.records, known.landmark + np.inf, known.assume), times)
    refuse_too_many_draws(len(draws) * len(profiles) * len(wanted) * len(times))
    everyone, labels = np.arange(len(profiles)), _labels(known.design, wanted)
    batches = split_subjects(everyone, len(wanted) * len(times), len(draws), _MOST_IN_A_BATCH)
    parts = in_batches(
        lambda run: population_means(known.records, run, wanted, times, draws), batches
    )
    means = np.concatenate(parts).swapaxes(0, 1)
    outcome, row, time = np.indices(means.shape[:3]).reshape(3, -1)
    rows = labels.take(outcome).assign(time=times[time], mean=0, lower=0, upper=0)
    keys = with_keys(profiles, row, rows)
    varying = [*keys.columns[: profiles.shape[1]], *labels.columns[1:]]
    extras = {"keys": varying, "clock": known.design.names.time}
    values = means.reshape(-1, len(draws)).T
    return Estimates(keys.iloc[:, :-3], values, "predictions.trajectories", extras)
