"""Fitted values and residuals."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import erfcx

from .._data.incidence import product_limit
from .._errors import choose
from .._inference.posterior import Posterior
from .._kernel.shard import Shard
from .._model.records import Records
from .._model.rows import factors, total
from .._report.summaries import average, given_params, over_classes
from .._report.table import Table, with_keys
from .._typing import Bools, Floats

_TIME_NODES = 22


def _marker_table(posterior: Posterior, draws: Floats) -> pd.DataFrame:
    posterior.model.design.require("markers")
    records = posterior.model.records
    markers = [(marker, records.values[name]) for name, marker in records.design.markers.items()]

    def in_class(part: Posterior) -> Callable[[Floats, Any], Floats]:
        means, cohort = given_params(part, Shard.means), part.model.records.cohort
        rows = [m.trajectories(cohort, v.subject, v.time, v.subject) for m, v in markers]

        def evaluate(params: Floats, _: Any) -> Floats:
            effects, parts = means(params), []
            for (marker, values), own in zip(markers, rows, strict=True):
                u, *second = (each.predictor(factors(params), effects) for each in own)
                mean, variance = marker.moments(params, values.trials, u + values.offset, *second)
                residual = marker.on_scale(values.y) - mean
                if values.side.any():
                    residual = _beyond_limits(residual, np.sqrt(variance), values.side)
                parts.append(np.broadcast_arrays(u, mean, variance, residual))
            return np.hstack(parts)

        return evaluate

    subject = np.concatenate([values.subject for _, values in markers])
    u, mean, variance, residual = average(over_classes(posterior, in_class, subject), draws)
    frames = [
        pd.DataFrame(
            {
                "marker": marker.name,
                "time": v.time,
                "value": marker.on_scale(v.y),
                "at_limit": v.side != 0,
            },
            v.subject,
        )
        for marker, v in markers
    ]
    frame = pd.concat(frames)
    at_limit = frame.pop("at_limit")
    frame = frame.assign(linear_predictor=u, fitted=mean, sd=np.sqrt(variance), residual=residual)
    return frame.assign(at_limit=at_limit.to_numpy()) if at_limit.any() else frame


def _beyond_limits(residual: Floats, sd: Floats, side: Floats) -> Floats:
    """Give a value at a detection limit its expected residual, given that it lies beyond it.

    This is the generalised residual of Chesher and Irish (1987).
    """
    ratio = np.sqrt(2 / np.pi) / erfcx(side * residual / sd / np.sqrt(2))
    return np.where(side, side * sd * ratio, residual)


def _with_ids(posterior: Posterior, frame: pd.DataFrame) -> pd.DataFrame:
    """Put the ids before a frame that is indexed by subjects' numbers."""
    return with_keys(posterior.model.study.ids.to_frame(), frame.index.to_numpy(), frame)


def fitted(posterior: Posterior, draws: Floats) -> Table:
    return Table.of(
        _with_ids(posterior, _marker_table(posterior, draws).drop(columns="sd")), "checks.fitted"
    )


def residuals(posterior: Posterior, kind: str, draws: Floats) -> Table:
    choose(dict.fromkeys(["marker", "martingale", "cox_snell"]), kind, "kind of residual")
    if kind == "marker":
        frame = _marker_table(posterior, draws)
        frame["residual"] /= frame.pop("sd").to_numpy()
        return Table.of(
            _with_ids(posterior, frame.drop(columns="linear_predictor")),
            "checks.residuals",
            clock=posterior.model.design.names.time,
        )
    records, design = posterior.model.records, posterior.model.design
    design.require("hazards")
    subject, causes = np.arange(len(records.cohort)), len(design.causes)
    nodes = max(posterior.likelihood.time_nodes, _TIME_NODES)
    spells = {part: _Spells(part.model.records, nodes) for part in posterior.classes}

    def in_class(part: Posterior) -> Callable[[Floats, Any], Floats]:
        sampler = part.effect_sampler
        return lambda params, rng: spells[part].by_subject(params, sampler.draw(params, rng))

    events, expected = average(over_classes(posterior, in_class, subject), draws)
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
        midway = design.hazards(
            records.cohort, subject, np.full(len(subject), np.median(records.outcomes.end))
        )
        typical = factors(draws.mean(axis=0)), np.zeros((len(subject), design.effects.q))
        return Table.of(
            _with_ids(posterior, frame),
            "checks.martingale",
            predictor=np.hstack([rows.predictor(*typical) for rows in midway]),
        )
    # Each draw's residuals are unit exponential under the model. Their posterior mean is not.
    rng = np.random.default_rng(0)
    drawn = []
    for params in draws[:: max(len(draws) // 30, 1)]:
        shares = posterior.class_shares(params).cumsum(axis=1)[:, :-1]
        chosen = (shares < rng.random((len(subject), 1))).sum(axis=1)
        parts = [
            own.draw(params, part.effect_sampler.draw(params, rng), chosen == c, rng)
            for c, (part, own) in enumerate(spells.items())
        ]
        drawn.append([np.hstack(each) for each in zip(*parts, strict=True)])
    grids = np.array([np.quantile(np.r_[0, each], 0.98) for each, _ in drawn[0]])[
        :, None
    ] * np.linspace(0, 1, 50)
    curves = [
        [
            product_limit(r, ended[None]).cumulative_hazard(grid)[0]
            for (r, ended), grid in zip(each, grids, strict=True)
        ]
        for each in drawn
    ]
    return Table.of(
        _with_ids(posterior, frame.drop(columns="expected")),
        "checks.cox_snell",
        grids=grids,
        curves=np.array(curves),
    )


class _Spells:
    """Each hazard's time at risk from entry, cut at its events, in each possible history."""

    def __init__(self, records: Records, nodes: int) -> None:
        histories = records.histories(np.arange(len(records.cohort)), nodes)
        self._subject, self._log_weight = histories.subject, histories.log_weight
        self._firsts, found = np.flatnonzero(np.diff(histories.subject, prepend=-1)), {}
        every = records.episodes(histories, records.outcomes.entry)
        for risk_set, episodes in zip(records.design.graph.risk_sets, every, strict=True):
            apart = episodes._replace(history=np.arange(len(episodes.history)))
            rows = records.episode_rows(risk_set, histories.subject[episodes.history], apart, nodes)
            for k, (exposure, event) in zip(risk_set.hazards, rows, strict=True):
                found[k] = episodes.history, 1.0 * (episodes.event == k), exposure, event
        self._hazards = [found[k] for k in sorted(found)]

    def _evaluate(self, params: Floats, effects: Floats) -> tuple[list[Floats], Floats]:
        """Return each hazard's integral by episode, and each history's probability given b."""
        totals, log_weight = [], self._log_weight.copy()
        for history, _, exposure, event in self._hazards:
            own = effects[self._subject[history]]
            totals.append(total(exposure, params, own))
            log_weight += np.bincount(
                history, total(event, params, own) - totals[-1], len(log_weight)
            )
        weight = np.exp(log_weight - np.maximum.reduceat(log_weight, self._firsts)[self._subject])
        return totals, weight / np.add.reduceat(weight, self._firsts)[self._subject]

    def by_subject(self, params: Floats, effects: Floats) -> Floats:
        """Return the events and the cumulative hazards, shape (2, hazards, subjects)."""
        totals, weight = self._evaluate(params, effects)
        found = [
            [
                np.bincount(self._subject[history], weight[history] * x, len(effects))
                for x in (ended, integral)
            ]
            for (history, ended, *_), integral in zip(self._hazards, totals, strict=True)
        ]
        return np.array(found).swapaxes(0, 1)

    def draw(
        self, params: Floats, effects: Floats, among: Bools, rng: np.random.Generator
    ) -> list[tuple[Floats, Floats]]:
        """Draw each subject's history. Return each hazard's integral and event, by spell."""
        totals, weight = self._evaluate(params, effects)
        chosen, found = (
            np.searchsorted(np.cumsum(weight), np.arange(len(effects)) + rng.random(len(effects))),
            [],
        )
        for (history, ended, *_), integral in zip(self._hazards, totals, strict=True):
            kept = np.isin(history, chosen[among])
            is_new = (np.diff(history[kept], prepend=-1) != 0) | (np.roll(ended[kept], 1) > 0)
            spell = np.cumsum(is_new) - 1
            found.append((np.bincount(spell, integral[kept]), np.bincount(spell, ended[kept])))
        return found
