"""Predicted marker trajectories, for subjects and for populations."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .._data.times import read_time_list
from .._inference.resampling import draw_alike
from .._model import serial, slots
from .._model.design import Design
from .._model.marker import MarkerModel
from .._model.records import Records
from .._model.rows import Rows, factors
from .._model.serial import ENDLESS
from .._report.table import Estimates, Table, summarise, with_keys
from .._terms.families import Normal, StudentT
from .._threads import spread
from .._typing import Floats, Ints
from . import landmarks


def trials(marker: MarkerModel) -> Floats:
    """A prediction is for one trial and no offset, unless the number of trials is fixed."""
    return np.array(marker.spec.trials if isinstance(marker.spec.trials, int) else 1.0, float)


def is_linear(marker: MarkerModel) -> bool:
    """Say if its mean is its linear predictor."""
    return isinstance(marker.family, Normal | StudentT)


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
        new[:, i] = marker.family.draw(np.random.default_rng(0), u[:, i], trials(marker), a, b)
    return new


def predict(records: Records, draws: Floats, times: Any, ci_prob: float, return_draws: bool) -> Any:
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
            mean = np.reshape(marker.moments(params, trials(marker), *u)[0], shape)
            found.append(
                [
                    mean,
                    _new_values(
                        own, marker, run, grid, params, effects, *(x.reshape(shape) for x in u)
                    ),
                ]
            )
        return np.array(found).transpose(1, 2, 0, 3, 4)

    def mixed(run: Ints) -> Floats:
        found = in_class(records.classes[0], run)
        # Each draw takes one class, by random numbers that are even and the same for everyone.
        shares = np.repeat(landmarks.class_shares(records, run, draws), 2, axis=0).cumsum(axis=2)
        uniform = (np.random.default_rng(1).permutation(len(params))[:, None] + 0.5) / len(params)
        for c, own in enumerate(records.classes[1:]):
            found = np.where(
                (uniform > shares[..., c])[:, None, :, None], in_class(own, run), found
            )
        return found

    def follow(run: Ints) -> pd.DataFrame:
        found, frames = mixed(run), []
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

    runs = landmarks.runs(len(cohort), len(params), len(grid) * len(design.markers))
    if return_draws:
        landmarks.refuse_too_many_draws(len(params) * len(cohort) * len(grid) * len(design.markers))
        means = np.concatenate([each[0] for each in spread(mixed, runs)], axis=2).swapaxes(1, 2)
        coords = {"subject": cohort.ids.to_numpy(), "marker": list(design.markers), "time": grid}
        return xr.DataArray(means, coords, ("draw", *coords), "mean")
    frame = pd.concat(spread(follow, runs))
    table = with_keys(cohort.ids.to_frame(), frame.index.to_numpy(), frame)
    extras = {"keys": list(table.columns[:1]), "clock": design.names.time}
    return Table.of(table, "predictions.trajectories", ci_prob=ci_prob, **extras)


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
        weights @ marker.moments(params, trials(marker), u[0], u[-1] if marker.second else None)[0]
    )


def population_means(records: Records, draws: Floats, times: Floats) -> dict[str, Floats]:
    """Return each marker's mean over all b, shape (draws, subjects, times)."""
    design, size, found = records.design, len(records.cohort), {}
    subject, time = np.repeat(range(size), len(times)), np.tile(times, size)
    shares = np.ones((len(draws), size, 1))
    if design.membership is not None and records.is_mixture:
        shares = design.membership.probabilities(records.cohort, records.outcomes.entry, draws)
    for name, marker in design.markers.items():
        means = np.zeros((len(draws), len(time)))
        for c, own in enumerate(records.classes):
            rows = marker.trajectories(own.cohort, subject, time, subject)
            if is_linear(marker):  # b has mean 0
                means += shares[:, subject, c] * rows[0].slot(slots.OFFSET, factors(draws))
            else:
                each = [marginal_mean(design, marker, rows, params) for params in draws]
                means += shares[:, subject, c] * each
        found[name] = means.reshape(len(draws), size, len(times))
    return found


def population(design: Design, covariates: Any, draws: Floats, times: Any) -> Estimates:
    design.require("markers")
    records, profiles = landmarks.profiles(design, covariates, 0.0)
    grid = read_time_list(times)
    if len(grid) > 1:  # at one time, the profiles can give the covariate's value
        landmarks.refuse_stopped_clocks(design, records.outcomes.end, grid)
    means = population_means(records, draws, grid)
    index = pd.MultiIndex.from_product([list(means), range(len(profiles)), grid])
    rows = index.to_frame(False, ["marker", "row", "time"])
    keys = with_keys(profiles, rows.pop("row").to_numpy(), rows.assign(mean=0, lower=0, upper=0))
    values = np.hstack([each.reshape(len(draws), -1) for each in means.values()])
    extras = {"keys": list(keys.columns[: profiles.shape[1]]), "clock": design.names.time}
    return Estimates(keys.iloc[:, :-3], values, "predictions.trajectories", extras)
