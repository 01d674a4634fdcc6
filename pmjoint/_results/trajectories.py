"""Predicted marker trajectories, for subjects and for populations."""

from typing import Any

import numpy as np
import pandas as pd

from .._core import layout as slots
from .._core.rules import gauss_hermite
from .._core.terms import factors
from .._design import Design
from .._inference.effects import candidates, group_by_candidates, random_start
from .._integration import FINE_TIME_NODES
from .._likelihood import Likelihood, Records
from .._terms.effects import DiscreteEffects
from .._terms.marker import MarkerModel
from .._threads import spread
from .._typing import Floats, Ints
from . import questions
from .table import Table, summarise, with_keys

_MEAN_NODES = 150  # a probability's mean is then good to 1e-4, up to an sd of 8 in its logit


def _draw_effects(records: Records, run: Ints, draws: Floats) -> Floats:
    """Draw b twice for each draw, from mirrored candidates. The shape is (2 draws, subjects, q).

    All subjects use the same random numbers, so none depends on the batch that it is in.
    """
    effects = records.design.effects
    everyone = Likelihood(records, FINE_TIME_NODES, subjects=run, cores=1)
    result = np.empty((2 * len(draws), len(run), effects.q))
    for chosen, likelihood, count in group_by_candidates(
        records, everyone, run, draws.mean(axis=0)
    ):
        rng = np.random.default_rng(0)
        shares = (rng.permutation(len(draws)) + 0.5) / len(draws)
        for i, (params, share) in enumerate(zip(draws, shares, strict=True)):
            if isinstance(effects, DiscreteEffects):
                pair = [(effects.nodes(params), share), (effects.nodes(params), 1 - share)]
            else:
                nodes = candidates(likelihood, count, int(random_start(rng, count)))
                pair = [(nodes, share), (nodes._replace(points=-nodes.points[:count]), share)]
            for j, (nodes, uniform) in enumerate(pair):
                result[2 * i + j, chosen] = np.concatenate(
                    [
                        b.gather(b.run(params, nodes, slots.DRAW, uniform * b.ones, effects.q)[2])
                        for b in (shard.blocks for shard in likelihood.shards)
                    ]
                )
    return result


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
    a, b = marker.family.arguments(params, marker.own)
    rho, shift = np.zeros((1, len(run), 1)), np.zeros((1, len(run), 1))
    values = records.values_of(marker.name, run)
    if marker.spec.correlation and len(values.y):
        # After a subject's last value, the new residual follows on from that one's.
        last = values.take(np.flatnonzero(np.diff(values.subject, append=-1)))
        rows = marker.trajectory(records.cohort, last.subject, last.time)
        unit = last.subject - run[0]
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
    questions.refuse_stopped_clocks(design, records.outcomes.end, grid)
    params = np.repeat(draws, 2, axis=0)

    def follow(run: Ints) -> pd.DataFrame:
        effects = _draw_effects(records, run, draws)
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

    frame = pd.concat(spread(follow, questions.runs(len(cohort), len(params), len(grid))))
    return _table(cohort.ids.to_frame(), frame)


def _table(keys: pd.DataFrame, frame: pd.DataFrame) -> Table:
    """`frame` is indexed by the row of `keys` that each of its own is about."""
    table = with_keys(keys, frame.index.to_numpy(), frame)
    return Table.of(table, "plot_trajectories", keys=list(table.columns[: keys.shape[1]]))


def population(design: Design, covariates: Any, draws: Floats, times: Any, ci_prob: float) -> Table:
    records, profiles = questions.profiles(design, covariates, 0.0)
    grid = questions.read_times(times)
    if len(grid) > 1:  # at one time, the profiles can give the covariate's value
        questions.refuse_stopped_clocks(design, records.outcomes.end, grid)
    subject, time = np.repeat(range(len(profiles)), len(grid)), np.tile(grid, len(profiles))
    z, log_weights = gauss_hermite((_MEAN_NODES,))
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
        columns = {"marker": name, "time": time} | summarise(np.array(means), ci_prob)
        frames.append(pd.DataFrame(columns, subject))
    return _table(profiles, pd.concat(frames))
