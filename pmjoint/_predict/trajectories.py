"""Predicted marker trajectories, for subjects and for populations."""

from typing import Any

import numpy as np
import pandas as pd

from .._data.times import read_time_list
from .._inference.resampling import draw_alike
from .._model import serial, slots
from .._model.design import Design
from .._model.marker import MarkerModel
from .._model.records import Records
from .._model.rows import Rows, factors
from .._model.serial import ENDLESS
from .._report.table import Table, summarise, with_keys
from .._threads import spread
from .._typing import Floats, Ints
from . import landmarks


def _trials(marker: MarkerModel) -> Floats:
    """A prediction is for one trial and no offset, unless the number of trials is fixed."""
    return np.array(marker.spec.trials if isinstance(marker.spec.trials, int) else 1.0, float)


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
        new[:, i] = marker.family.draw(np.random.default_rng(0), u[:, i], _trials(marker), a, b)
    return new


def predict(records: Records, draws: Floats, times: Any, ci_prob: float) -> Table:
    design, cohort, grid = records.design, records.cohort, read_time_list(times)
    design.require("markers")
    landmarks.refuse_stopped_clocks(design, records.outcomes.end, grid)
    params = np.repeat(draws, 2, axis=0)

    def in_class(own: Records, run: Ints) -> Floats:
        """Return the means and new values, shape (2, draws, markers, subjects, times)."""
        effects, shape = draw_alike(own, run, draws), (len(params), len(run), len(grid))
        subject, time, found = np.repeat(run, len(grid)), np.tile(grid, len(run)), []
        for marker in design.markers.values():
            rows = marker.trajectories(own.cohort, subject, time, subject - run[0])
            u = [
                np.broadcast_to(r.predictor(factors(params), effects), (len(params), len(time)))
                for r in rows
            ]
            mean = np.reshape(marker.moments(params, _trials(marker), *u)[0], shape)
            found.append(
                [
                    mean,
                    _new_values(
                        own, marker, run, grid, params, effects, *(x.reshape(shape) for x in u)
                    ),
                ]
            )
        return np.array(found).transpose(1, 2, 0, 3, 4)

    def follow(run: Ints) -> pd.DataFrame:
        found = in_class(records.classes[0], run)
        # Each draw takes one class, by random numbers that are even and the same for everyone.
        shares = np.repeat(landmarks.class_shares(records, run, draws), 2, axis=0).cumsum(axis=2)
        uniform = (np.random.default_rng(1).permutation(len(params))[:, None] + 0.5) / len(params)
        for c, own in enumerate(records.classes[1:]):
            found = np.where(
                (uniform > shares[..., c])[:, None, :, None], in_class(own, run), found
            )
        frames = []
        for j, name in enumerate(design.markers):
            limits = {
                f"new_{k}": v for k, v in summarise(found[1, :, j], ci_prob).items() if k != "mean"
            }
            columns = (
                {"marker": name, "time": np.tile(grid, len(run))}
                | summarise(found[0, :, j], ci_prob)
                | limits
            )
            frames.append(pd.DataFrame(columns, np.repeat(run, len(grid))))
        return pd.concat(frames).sort_index(kind="stable")

    frame = pd.concat(
        spread(follow, landmarks.runs(len(cohort), len(params), len(grid) * len(design.markers)))
    )
    return _table(cohort.ids.to_frame(), frame)


def marginal_mean(design: Design, marker: MarkerModel, rows: list[Rows], params: Floats) -> Floats:
    """Average a marker's mean over all b, at the `rows` of each of its predictors."""
    values, effects, size = factors(params), design.effects, len(rows[0].unit)
    rows = rows[:1] if marker.has_scale else rows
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
    return (
        weights @ marker.moments(params, _trials(marker), u[0], u[-1] if marker.second else None)[0]
    )


def _table(keys: pd.DataFrame, frame: pd.DataFrame) -> Table:
    """`frame` is indexed by the row of `keys` that each of its own is about."""
    table = with_keys(keys, frame.index.to_numpy(), frame)
    return Table.of(table, "plot_trajectories", keys=list(table.columns[: keys.shape[1]]))


def population(design: Design, covariates: Any, draws: Floats, times: Any, ci_prob: float) -> Table:
    design.require("markers")
    records, profiles = landmarks.profiles(design, covariates, 0.0)
    grid = read_time_list(times)
    if len(grid) > 1:  # at one time, the profiles can give the covariate's value
        landmarks.refuse_stopped_clocks(design, records.outcomes.end, grid)
    subject, time = np.repeat(range(len(profiles)), len(grid)), np.tile(grid, len(profiles))
    design, frames = records.design, []
    shares = np.ones((len(draws), len(profiles), 1))
    if design.membership is not None and records.is_mixture:
        shares = design.membership.probabilities(records.cohort, records.outcomes.entry, draws)
    for name, marker in design.markers.items():
        means = np.zeros((len(draws), len(time)))
        for c, own in enumerate(records.classes):
            rows = marker.trajectories(own.cohort, subject, time, subject)
            means += shares[:, subject, c] * [marginal_mean(design, marker, rows, p) for p in draws]
        columns = {"marker": name, "time": time} | summarise(means, ci_prob)
        frames.append(pd.DataFrame(columns, subject))
    return _table(profiles, pd.concat(frames))
