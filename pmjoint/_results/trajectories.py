"""Predicted marker trajectories, for subjects and for populations."""

from typing import Any

import numpy as np
import pandas as pd

from .._core import layout as slots
from .._core.blocks import Blocks, Nodes, in_every_lane
from .._core.rules import gauss_hermite
from .._core.terms import factors
from .._design import Design
from .._integration import FINE_TIME_NODES
from .._likelihood import Records
from .._terms.effects import DiscreteEffects
from .._terms.marker import MarkerModel
from .._threads import spread
from .._typing import Floats
from . import questions
from .risks import history, with_covariates
from .table import Table, summarise

_CANDIDATES = 32


def _draw_effects(design: Design, blocks: Blocks, draws: Floats) -> Floats:
    """Draw b twice for each draw, from mirrored candidates. The shape is (2 draws, units, q).

    All subjects use the same random numbers, so none depends on the batch that it is in.
    """
    rng, q, out = np.random.default_rng(0), design.effects.q, []
    for params, uniform in zip(draws, rng.permutation(len(draws)) + 0.5, strict=True):
        z = rng.standard_normal((_CANDIDATES, q))
        for sign in (1, -1):
            nodes = Nodes(in_every_lane(sign * z), np.zeros(_CANDIDATES), 1e-4)
            share = uniform / len(draws)
            if isinstance(design.effects, DiscreteEffects):
                nodes, share = design.effects.nodes(params), 0.5 + sign * (share - 0.5)
            out.append(
                blocks.gather(blocks.run(params, nodes, slots.DRAW, share * blocks.ones, q)[2])
            )
    return np.array(out)


def _trials(marker: MarkerModel) -> Floats:
    """A prediction is for one trial and no offset, unless the number of trials is fixed."""
    return np.array(marker.spec.trials if isinstance(marker.spec.trials, int) else 1.0, float)


def _new_values(
    records: Records,
    marker: MarkerModel,
    run: range,
    times: Floats,
    u: Floats,
    params: Floats,
    effects: Floats,
) -> Floats:
    """Draw a new value for each predictor in u, shape (draws, subjects, times)."""
    a, b = marker.family.arguments(params, marker.own)
    rho, shift = np.zeros((1, len(run), 1)), np.zeros((1, len(run), 1))
    values = records.values_of(marker.name, run)
    if marker.spec.correlation and len(values.y):
        # After a subject's last value, the new residual follows on from that one's.
        last = values.take(np.flatnonzero(np.diff(values.subject, append=-1)))
        rows = marker.trajectory(records.cohort, last.subject, last.time)
        unit = last.subject - run.start
        residual = last.y - rows.take(slice(None), unit).predictor(factors(params), effects)
        gap = times - last.time[:, None]
        rho, shift = np.zeros(u.shape), np.zeros(u.shape)
        rho[:, unit] = np.exp(-np.where(gap > 0, gap, np.inf) / b[:, None])
        shift[:, unit] = rho[:, unit] * residual[..., None]
    new = np.empty(u.shape)
    for i in range(len(run)):
        scale = a * np.sqrt(1 - rho[:, i] ** 2) if marker.spec.correlation else a
        new[:, i] = marker.family.draw(
            np.random.default_rng(0), u[:, i] + shift[:, i], _trials(marker), scale, b
        )
    return new


def predict(records: Records, draws: Floats, times: Any, ci_prob: float) -> Table:
    design, cohort, grid = records.design, records.cohort, questions.read_times(times)
    breaks, params = records.breaks(FINE_TIME_NODES), np.repeat(draws, 2, axis=0)

    def follow(run: range) -> pd.DataFrame:
        effects = _draw_effects(
            design, Blocks(history(records, run, breaks), len(run), design.effects.q), draws
        )
        subject, time, frames = np.repeat(run, len(grid)), np.tile(grid, len(run)), []
        for name, marker in design.markers.items():
            rows = marker.trajectory(cohort, subject, time).take(slice(None), subject - run.start)
            u = np.broadcast_to(rows.predictor(factors(params), effects), (len(params), len(time)))
            mean = marker.moments(params, u, _trials(marker))[0]
            new = _new_values(
                records, marker, run, grid, u.reshape(len(u), len(run), -1), params, effects
            )
            limits = {f"new_{k}": v for k, v in summarise(new, ci_prob).items() if k != "mean"}
            keys = {cohort.names.id: cohort.ids[subject], "marker": name, "time": time}
            frames.append(pd.DataFrame(keys | summarise(mean, ci_prob) | limits, subject))
        return pd.concat(frames).sort_index(kind="stable")

    frame = pd.concat(
        spread(follow, questions.runs(len(cohort), len(params), len(grid))), ignore_index=True
    )
    return Table.of(frame, "plot_trajectories", keys=[cohort.names.id])


def population(design: Design, covariates: Any, draws: Floats, times: Any, ci_prob: float) -> Table:
    (records, profiles), grid = questions.profiles(design, covariates), questions.read_times(times)
    subject, time = np.repeat(range(len(profiles)), len(grid)), np.tile(grid, len(profiles))
    z, log_weights = gauss_hermite((25,))
    frames = []
    for name, marker in design.markers.items():
        rows, means = marker.design(records.cohort, subject, time), []
        x, loadings = rows[:, : len(marker.coef)], rows[:, len(marker.coef) :]
        for params in draws:
            # A marker sees b along one direction at each time, so one dimension of nodes does.
            if isinstance(design.effects, DiscreteEffects):
                points, weights = design.effects.support(params)
                spreads = points[:, marker.effects] @ loadings.T
            else:
                sd = np.linalg.norm(loadings @ design.effects.root(params)[marker.effects], axis=1)
                spreads, weights = z * sd, np.exp(log_weights)
            u = x @ params[marker.coef] + spreads
            means.append(weights @ marker.moments(params, u, _trials(marker))[0])
        keys = {design.names.id: subject, "marker": name, "time": time}
        frames.append(pd.DataFrame(keys | summarise(np.array(means), ci_prob)))
    frame = with_covariates(pd.concat(frames, ignore_index=True), profiles, design.names.id)
    return Table.of(frame, "plot_trajectories", keys=list(profiles))
