"""Fitted values and residuals."""

from typing import Any

import numpy as np
import pandas as pd

from .._data.incidence import product_limit
from .._errors import choose
from .._inference.posterior import Posterior
from .._kernel.shard import Shard
from .._model.rows import cumulative_hazard, factors
from .._report.summaries import average, given_params
from .._report.table import Table, with_keys
from .._typing import Floats

_TIME_NODES = 22


def _marker_table(posterior: Posterior, draws: Floats) -> pd.DataFrame:
    records, means = posterior.model.records, given_params(posterior, Shard.means)
    markers = [(marker, records.values[name]) for name, marker in records.design.markers.items()]
    rows = [marker.trajectory(records.cohort, v.subject, v.time) for marker, v in markers]

    def evaluate(params: Floats, _: Any) -> Floats:
        effects, parts = means(params), []
        for (marker, values), each in zip(markers, rows, strict=True):
            u = each.predictor(factors(params), effects)
            mean, variance = marker.moments(params, u + values.offset, values.trials)
            parts.append(np.broadcast_arrays(u, mean, variance))
        return np.hstack(parts)

    u, mean, variance = average(evaluate, draws)
    frames = [
        pd.DataFrame(
            {
                "marker": marker.name,
                "time": v.time,
                "value": v.y,
                "at_limit": v.side != 0,
            },
            v.subject,
        )
        for marker, v in markers
    ]
    frame = pd.concat(frames).assign(linear_predictor=u, fitted=mean, sd=np.sqrt(variance))
    # A value at a detection limit was not measured, so it has no residual.
    frame["residual"] = np.where(frame.pop("at_limit"), np.nan, frame["value"] - mean)
    return frame


def _with_ids(posterior: Posterior, frame: pd.DataFrame) -> pd.DataFrame:
    """Put the ids before a frame that is indexed by subjects' numbers."""
    return with_keys(posterior.model.study.ids.to_frame(), frame.index.to_numpy(), frame)


def fitted(posterior: Posterior, draws: Floats) -> Table:
    return Table.of(
        _with_ids(posterior, _marker_table(posterior, draws).drop(columns="sd")), "plot_fitted"
    )


def residuals(posterior: Posterior, kind: str, draws: Floats) -> Table:
    choose(dict.fromkeys(["marker", "martingale", "cox_snell"]), kind, "kind of residual")
    if kind == "marker":
        frame = _marker_table(posterior, draws)
        frame["residual"] /= frame.pop("sd").to_numpy()
        return Table.of(
            _with_ids(posterior, frame.drop(columns="linear_predictor")), "plot_residuals"
        )
    records, design, sampler = (
        posterior.model.records,
        posterior.model.design,
        posterior.effect_sampler,
    )
    entry, after, end, cause = records.outcomes
    subject, causes = np.arange(len(end)), len(design.causes)
    # An event in an interval counts at its middle, and one of unknown cause by the hazards' shares.
    time, nodes = (after + end) / 2, max(posterior.likelihood.time_nodes, _TIME_NODES)
    exposure = design.exposure(records.cohort, subject, entry, time, records.breaks(nodes), nodes)
    unknown = np.flatnonzero(cause == causes)
    at_event = design.hazards(records.cohort, unknown, time[unknown])

    def evaluate(params: Floats, rng: np.random.Generator) -> Floats:
        effects = sampler.draw(params, rng)
        events = 1.0 * (cause == np.arange(causes)[:, None])
        hazards = np.exp([rows.predictor(factors(params), effects) for rows in at_event])
        events[:, unknown] = hazards / hazards.sum(axis=0)
        return np.array([events, [cumulative_hazard(rows, params, effects) for rows in exposure]])

    events, expected = average(evaluate, draws)
    frame = pd.DataFrame(
        {
            "cause": np.repeat(list(design.causes), len(subject)),
            "event": events.ravel(),
            "expected": expected.ravel(),
            "residual": (events - expected if kind == "martingale" else expected).ravel(),
        },
        np.tile(subject, causes),
    )
    if kind == "martingale":
        # A residual leans against its own expected count, and against effects fitted to its event.
        midway = design.hazards(records.cohort, subject, np.full(len(end), np.median(time)))
        typical = factors(draws.mean(axis=0)), np.zeros((len(end), design.effects.q))
        return Table.of(
            _with_ids(posterior, frame),
            "plot_martingale",
            predictor=np.hstack([rows.predictor(*typical) for rows in midway]),
        )
    # Each draw's residuals are unit exponential under the model. Their posterior mean is not.
    rng, curves = np.random.default_rng(0), []
    grids = np.quantile(expected, 0.98, axis=1)[:, None] * np.linspace(0, 1, 50)
    for params in draws[:: max(len(draws) // 30, 1)]:
        curves.append(
            [_cumulative_hazard(*each) for each in zip(*evaluate(params, rng), grids, strict=True)]
        )
    return Table.of(
        _with_ids(posterior, frame.drop(columns="expected")),
        "plot_cox_snell",
        grids=grids,
        curves=np.array(curves),
    )


def _cumulative_hazard(events: Floats, residual: Floats, grid: Floats) -> Floats:
    """Estimate the residuals' own cumulative hazard, which should be the identity."""
    steps = product_limit(residual, events[None])
    return np.r_[0, np.cumsum(steps.hazards[0])][np.searchsorted(steps.times, grid, "right")]
