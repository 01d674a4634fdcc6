"""Population curves under given settings of covariates, averaged over subjects and their effects.

A few subjects are evaluated roughly at every draw, and many at some draws. The two averages
differ nearly linearly in the parameters, so a regression gives the other draws. At the draws'
mean, the rough rules' error and the subjects left out are then measured, and put right.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import LATENT_CLASS
from .._errors import SpecificationError, suggest
from .._kernel.likelihood import Likelihood
from .._model.design import Design
from .._model.graph import FIRST_STATE
from .._model.records import Records
from .._model.rows import factors
from .._quadrature.nodes import shared_by_lanes
from .._quadrature.rules import pointwise_rule, rule_sequence
from .._typing import Floats, Ints
from . import histories, landmarks, risks, trajectories
from .regression import Regression

SURVIVORS = "marker among survivors"
_LANDMARK = "(landmark)"  # a column
_FEW = 16  # subjects, which fill the kernel's lanes once
_MANY, _CHECKED = 2048, 96  # subjects
_ROUGH = 0.003  # the error in a probability past which rough rules will not do for the many
_STEPS = 6  # of the integral of a risk, besides those at bends and at the times asked for
_GAUSS = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)  # the nodes in each
_SHARP = 4  # time nodes, at which breaks are only where a hazard jumps or bends

type Curves = dict[tuple[str, str], Floats]  # by quantity and name, each (draws, times)


class Setting(NamedTuple):
    """The values of some columns, as the hazards and as the markers see them."""

    hazards: Mapping[str, Any]
    markers: Mapping[str, Any]


def covariates_of(design: Design) -> dict[str, Any]:
    """Map each column that a formula reads to its levels, if it has any."""
    levels = {name: each for f in design.predictors for name, each in f.state["levels"].items()}
    return {name: each for name, each in levels.items() if name != LATENT_CLASS}


def at_entry(records: Records) -> pd.DataFrame:
    """Return a profile for each subject of a study, with the covariates as they were at entry."""
    cohort, entry, everyone = records.cohort, records.outcomes.entry, np.arange(len(records.cohort))
    columns = {
        name: cohort.values_at(cohort.covariate(name, levels), everyone, entry, False)
        for name, levels in covariates_of(records.design).items()
    }
    columns |= {group.column: cohort.group(group.column) for group in records.design.groups}
    return pd.DataFrame(columns, everyone)


def read_settings(design: Design, settings: Any) -> list[dict[str, Any]]:
    """Turn {column: [first, second]} into the two settings."""
    pairs = dict(settings) if isinstance(settings, Mapping) else {}
    if not pairs or any(not pd.api.types.is_list_like(v) or len(v) != 2 for v in pairs.values()):
        raise SpecificationError("Give two values of each column, as in {'drug': ['no', 'yes']}.")
    known = [*covariates_of(design), *(group.column for group in design.groups)]
    for name in pairs:
        if name not in known + [LATENT_CLASS] * (design.membership is not None):
            raise SpecificationError(f"No formula reads {name!r}. {suggest(name, known)}")
    for group in design.groups:
        if unknown := [value for value in pairs.get(group.column, ()) if value not in group.levels]:
            advice = suggest(unknown[0], group.levels)
            raise SpecificationError(f"The fit has no {group.column} {unknown[0]!r}. {advice}")
    return [{name: list(values)[i] for name, values in pairs.items()} for i in range(2)]


def standardise(
    design: Design,
    subjects: Any,
    setting: Setting,
    draws: Floats,
    landmark: float,
    times: Floats,
    with_markers: bool,
) -> Curves:
    """Average over `subjects`, each taken to be event-free at the landmark."""
    frame = col.tidy(subjects, "subjects")
    entry, needed = (
        design.names.entry,
        [k for k in covariates_of(design) if k not in setting.hazards],
    )
    if design.clock.population == "entrants" and entry in needed:
        frame = frame.assign(**{entry: landmark})  # as the formulas read it
    optional = [group.column for group in design.groups] + [LATENT_CLASS]
    kept = [col.require(frame, name, "subjects").name for name in needed]
    kept += [col.find(name, frame.columns) for name in optional if name not in setting.hazards]
    frame = frame[list(dict.fromkeys(filter(None, kept)))].assign(**{_LANDMARK: landmark})
    # Sorted, so that the few are spread over the first covariates.
    kinds = frame.groupby(list(frame), dropna=False, observed=True).ngroup().to_numpy()
    _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)

    def curves(chosen: Ints, weights: Ints, params: Floats, is_rough: bool) -> Curves:
        own = frame.iloc[firsts[chosen]]

        def read(rows: Ints, at: Floats) -> Records:
            return _records(design, own.iloc[rows], setting, landmark, at)

        records = read(np.arange(len(own)), np.full(len(own), landmark))
        shares = weights / weights.sum()
        found, free = _event_curves(records, shares, params, landmark, times, is_rough)
        if with_markers:
            found |= _marker_curves(records, read, shares, free, params, times, is_rough)
        return found

    everyone, regression = (np.arange(len(counts)), counts), Regression(draws)
    if not regression.is_worth_it:
        return curves(*everyone, draws, False)
    many, checked = (
        _spread_over(counts, size) if len(counts) > size else everyone for size in (_MANY, _CHECKED)
    )
    centre, some = draws.mean(axis=0, keepdims=True), draws[regression.chosen]
    steps = [(curves(*checked, centre, True), curves(*checked, centre, False))]
    rough = curves(*_spread_over(counts, _FEW), draws, True)
    is_rough = not any(_is_off(k[0], rough[k], steps[0][0][k] - steps[0][1][k]) for k in rough)
    middle, steps = curves(*many, some, is_rough), steps if is_rough else []
    if many is not everyone:
        steps.append((curves(*many, centre, True), curves(*everyone, centre, True)))
    found = {}
    for key, values in rough.items():
        ends = np.reshape([[old[key], new[key]] for old, new in steps], (-1, 2, len(times)))
        found[key] = _carry(regression, values, middle[key], ends, key[0])
    return found


def _spread_over(counts: Ints, size: int) -> tuple[Ints, Ints]:
    """Pick evenly among profiles that have these counts. Return the picks, and their counts."""
    picks = np.searchsorted(counts.cumsum(), (np.arange(size) + 0.5) / size * counts.sum())
    return np.unique(picks, return_counts=True)


def _is_off(quantity: str, rough: Floats, error: Floats) -> bool:
    """Say if `rough` draws have too large an error at the centre to be mended by moving them."""
    allowed = _ROUGH if quantity in ("risk", "state") else 0.3 * rough.std(axis=0) + 1e-9
    is_area = quantity in ("rmst", "time in state")  # whose rule is coarse by design
    return not is_area and bool((np.abs(error) > allowed).any())


def _carry(
    regression: Regression, rough: Floats, middle: Floats, ends: Floats, quantity: str
) -> Floats:
    """Predict `middle` at every draw from `rough`, and move it by each pair of `ends`."""
    found = np.empty(rough.shape)
    for j in range(rough.shape[1]):
        parts = rough[:, j], middle[:, j], ends[..., j]
        # On the log scale, a rare event's risk keeps its skew and its sign.
        is_positive = "marker" not in quantity and all((each > 0).all() for each in parts)
        x, y, pairs = map(np.log, parts) if is_positive else parts
        moved = regression.adjust(x, y) + np.diff(pairs).sum()
        found[:, j] = np.exp(moved) if is_positive else moved
    return found


def _records(
    design: Design, frame: pd.DataFrame, setting: Setting, entry: float, landmark: Floats
) -> Records:
    def read(values: Mapping[str, Any]) -> Records:
        profiles = frame.assign(**values, **{_LANDMARK: landmark})
        return landmarks.profiles(design, profiles, _LANDMARK)[0]

    records = read(setting.hazards)
    cohort = records.cohort
    if setting.markers != setting.hazards:
        cohort = replace(cohort, for_markers=read(setting.markers).cohort)
    outcomes = records.outcomes
    if design.clock.population == "entrants" and design.clock.is_delayed:
        outcomes = outcomes._replace(entry=np.full(len(frame), entry))
    return replace(records, cohort=cohort, outcomes=outcomes)


def _time_grid(
    records: Records, landmark: float, times: Floats, is_rough: bool
) -> tuple[Floats, Floats]:
    """Return a grid that holds `times`, and the weights (grid, times) that integrate up to each."""
    # Steps that are even in the root of the time follow a hazard that is steep at first.
    steps = landmark + (times[-1] - landmark) * np.linspace(0, 1, _STEPS, endpoint=False) ** 2
    if is_rough:
        grid = np.union1d(steps, times)
        halves = np.diff(grid)[:, None] / 2 * (grid[1:, None] <= times)
        return grid, np.pad(halves, ((0, 1), (0, 0))) + np.pad(halves, ((1, 0), (0, 0)))
    breaks = records.breaks(_SHARP)
    own = np.unique(breaks.time)  # if they are many, their mean is smooth
    bends = np.r_[breaks.common, breaks.knots, own if len(own) <= _STEPS else []]
    edges = np.unique(np.r_[steps, times, np.clip(bends, landmark, times[-1])])
    nodes = (edges[:-1, None] + np.diff(edges)[:, None] * _GAUSS).ravel()
    grid = np.union1d(times, nodes)
    weights = np.bincount(np.searchsorted(grid, nodes), np.repeat(np.diff(edges) / 2, 2), len(grid))
    return grid, weights[:, None] * (grid[:, None] < times)


def _event_curves(
    records: Records,
    weights: Floats,
    draws: Floats,
    landmark: float,
    times: Floats,
    is_rough: bool,
) -> tuple[Curves, Floats]:
    """Also return the probabilities of being event-free, shape (draws, subjects, times)."""
    found: Curves = {}
    design = records.design
    grid, widths = _time_grid(records, landmark, times, is_rough)
    asked = np.searchsorted(grid, times)
    has = design.graph.is_recurrent[design.graph.kind]
    wanted = {"risk": not has.all(), "state": not design.graph.is_competing, "count": has.any()}
    free = np.ones((len(draws), len(weights), len(times)))
    for what in (what for what, is_wanted in wanted.items() if is_wanted and design.causes):
        names, every = list(histories.columns(design, what)), np.tile(grid, (len(weights), 1))
        parts = risks.forecast(records, draws, every, what, lambda _, each: each, is_rough)
        values = np.concatenate(parts, axis=1)
        mean = np.einsum("dsct,s->cdt", values, weights)
        found |= {(what, name): each[:, asked] for name, each in zip(names, mean, strict=True)}
        if what == "risk":
            free = values[:, :, names.index(FIRST_STATE)][..., asked]
        if what != "count":
            areas = mean @ widths
            label = "rmst" if what == "risk" else "time in state"
            found |= {(label, name): each for name, each in zip(names, areas, strict=True)}
    return found, free


def _marker_curves(
    records: Records,
    read: Callable[[Ints, Floats], Records],
    weights: Floats,
    free: Floats,
    draws: Floats,
    times: Floats,
    is_rough: bool,
) -> Curves:
    """`read` gives the records of some of the subjects, each at a landmark."""
    design, everyone, found = records.design, np.arange(len(weights)), {}
    for name, means in trajectories.population_means(records, draws, times).items():
        found["marker", name] = np.einsum("dst,s->dt", means, weights)
    if design.markers and design.causes and design.graph.is_competing:
        alive = read(np.repeat(everyone, len(times)), np.tile(times, len(weights)))
        shares = free * weights[:, None] + 1e-300
        for name, means in _given_survival(alive, draws, is_rough).items():
            found[SURVIVORS, name] = np.average(means.reshape(free.shape), 1, shares)
    return found


def _given_survival(records: Records, draws: Floats, is_rough: bool) -> dict[str, Floats]:
    """Return each marker's mean at the landmark, shape (draws, subjects), among those still in."""
    design, everyone, time = records.design, np.arange(len(records.cohort)), records.outcomes.end
    found = {name: np.zeros((len(draws), len(time))) for name in design.markers}
    shares = landmarks.class_shares(records, everyone, draws)
    # The mean of b then serves in place of its distribution.
    at_mean = all(map(trajectories.is_linear, design.markers.values()))
    for c, own in enumerate(records.classes):
        likelihood = Likelihood(own, _SHARP if is_rough else landmarks.TIME_NODES, cores=1)
        nodes = (
            rule_sequence(likelihood.rank)[0]
            if is_rough and at_mean
            else pointwise_rule(likelihood.rank)
        )
        if not at_mean:
            nodes = nodes.spanning(design.effects.q, likelihood.rank)
        rule = design.effects.rule(nodes, likelihood.rank if at_mean else design.effects.q)
        for run, shard in zip(likelihood.runs, likelihood.shards, strict=True):
            rows = {
                name: marker.trajectories(own.cohort, run, time[run], run - run[0])
                for name, marker in design.markers.items()
            }

            def means(name: str, params: Floats, b: Floats, rows: Any = rows) -> Floats:
                marker, u = (
                    design.markers[name],
                    [r.predictor(factors(params), b) for r in rows[name]],
                )
                return marker.moments(params, trajectories.trials(marker), *u)[0]

            if at_mean:
                b = np.array([shard.means(params, rule.nodes(params)) for params in draws])
                for name in found:
                    found[name][:, run] += shares[:, run, c] * means(name, draws, b)
                continue
            for i, params in enumerate(draws):
                _, weights, b = shard.blocks.posterior(params, shared_by_lanes(rule.nodes(params)))
                for name in found:
                    mean = (weights.T * means(name, params, b.swapaxes(0, 1))).sum(axis=0)
                    found[name][i, run] += shares[i, run, c] * mean
    return found
