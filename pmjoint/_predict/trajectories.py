"""Predicted marker trajectories, for subjects and for populations."""

from typing import Any

import numpy as np
import pandas as pd

from .._data.times import read_time_list
from .._inference.resampling import draw_alike
from .._model import serial
from .._model.design import Design
from .._model.marker import MarkerModel
from .._model.records import Records
from .._model.rows import factors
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
    u: Floats,
    params: Floats,
    effects: Floats,
) -> Floats:
    """Draw a new value for each predictor in u, shape (draws, subjects, times)."""
    a, b = marker.family.arguments(params, marker.dispersion_index)
    if not marker.spec.correlation:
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
    for i, scale in enumerate(scales):
        new[:, i] = marker.family.draw(np.random.default_rng(0), u[:, i], _trials(marker), scale, b)
    return new


def predict(records: Records, draws: Floats, times: Any, ci_prob: float) -> Table:
    design, cohort, grid = records.design, records.cohort, read_time_list(times)
    design.require("markers")
    landmarks.refuse_stopped_clocks(design, records.outcomes.end, grid)
    params = np.repeat(draws, 2, axis=0)

    def follow(run: Ints) -> pd.DataFrame:
        effects = draw_alike(records, run, draws)
        subject, time, frames = np.repeat(run, len(grid)), np.tile(grid, len(run)), []
        for name, marker in design.markers.items():
            rows = marker.trajectory(cohort, subject, time).take(slice(None), subject - run[0])
            u = np.broadcast_to(rows.predictor(factors(params), effects), (len(params), len(time)))
            mean = marker.moments(params, u, _trials(marker))[0]
            new = _new_values(
                records, marker, run, grid, u.reshape(len(u), len(run), -1), params, effects
            )
            limits = {f"new_{k}": v for k, v in summarise(new, ci_prob).items() if k != "mean"}
            columns = {"marker": name, "time": time} | summarise(mean, ci_prob) | limits
            frames.append(pd.DataFrame(columns, subject))
        return pd.concat(frames).sort_index(kind="stable")

    frame = pd.concat(spread(follow, landmarks.runs(len(cohort), len(params), len(grid))))
    return _table(cohort.ids.to_frame(), frame)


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
    frames = []
    for name, marker in design.markers.items():
        rows, means = marker.design(records.cohort, subject, time), []
        x, loadings = rows[:, : len(marker.coef)], np.zeros((len(rows), design.effects.q))
        loadings[:, marker.effects] = rows[:, len(marker.coef) :]
        for params in draws:
            spreads, weights = design.effects.along(params, loadings)
            u = x @ params[marker.coef] + spreads
            means.append(weights @ marker.moments(params, u, _trials(marker))[0])
        columns = {"marker": name, "time": time} | summarise(np.array(means), ci_prob)
        frames.append(pd.DataFrame(columns, subject))
    return _table(profiles, pd.concat(frames))
