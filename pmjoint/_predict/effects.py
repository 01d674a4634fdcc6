"""Draws subjects' latent classes and random effects given what is known, once for each draw.

It is importance resampling of candidates around each subject's modes, as for a fit's own subjects.
All subjects use the same random numbers, so that none depends on its batch. Neighbouring draws
take mirrored candidates, which cancels most of the Monte Carlo error in a mean.
"""

from functools import cache

import numpy as np

from .._inference import resampling
from .._inference.diagnostics import evenly_spaced
from .._kernel.blocks import DrawLanes
from .._kernel.layout import DRAW
from .._model.records import Records
from .._quadrature.nodes import Nodes
from .._quadrature.rules import FINE_TIME_NODES
from .._simd.lanes import WIDTH
from .._typing import Floats, Ints
from .past import Draws, Lanes, Past, integrate, mode_tolerance

_TRIAL_CANDIDATES, _TRIAL_DRAWS = 64, 32  # with which the unevenness of the weights is measured


@cache
def _mirrored_pool(q: int, has_heavy_tails: bool) -> Nodes:
    pool = resampling.candidate_pool(q, has_heavy_tails)
    points, corrections = pool.points.copy(), pool.corrections.copy()
    points[..., 1::2], corrections[:, 1::2] = -points[..., ::2], corrections[:, ::2]
    return pool._replace(points=points, corrections=corrections)


def _even_uniforms(count: int, seed: int) -> Floats:
    """Return one random number from each of `count` equal parts of (0, 1), in random order."""
    return (np.random.default_rng(seed).permutation(count) + 0.5) / count


class EffectDraws:
    """Draws for some sorted `subjects`."""

    def __init__(self, records: Records, subjects: Ints, draws: Draws) -> None:
        self._design, self._subjects, self._draws = records.design, subjects, draws
        self._past = Past(records, subjects, FINE_TIME_NODES)
        self._blocks = [self._past.pack(c) for c in range(len(self._past.classes))]

    def draw(self) -> tuple[Ints, Floats]:
        """Return the classes, shape (draws, subjects), and b, shape (draws, subjects, q)."""
        size, q = len(self._draws), self._design.effects.q
        classes = np.empty((size, len(self._subjects)), np.intp)
        effects = np.empty((*classes.shape, q))
        counts = self._candidates_needed()
        for count in np.unique(counts).tolist():
            own = np.flatnonzero(counts == count)
            lanes = self._lanes(self._subjects[own], np.arange(size))
            log_integrals, drawn = self._resample(lanes, count, 0)
            # Each draw takes one history in one class, by their chances.
            shares = self._past.shares(lanes, log_integrals).swapaxes(0, 1).reshape(-1, size)
            firsts = np.flatnonzero(np.diff(lanes.owner, prepend=-1)) * len(drawn)
            owner, totals = np.repeat(lanes.owner, len(drawn)), shares.cumsum(axis=0)
            is_passed = totals - (totals - shares)[firsts][owner] < _even_uniforms(size, 1)
            is_passed[np.r_[firsts[1:], len(shares)] - 1] = False
            chosen = firsts[:, None] + np.add.reduceat(1 * is_passed, firsts)
            history, chosen_class = np.divmod(chosen.T, len(drawn))
            every = np.array([lanes.by_history(each) for each in drawn])
            classes[:, own] = chosen_class
            effects[:, own] = every[chosen_class, history, :q, np.arange(size)[:, None]]
        return classes, effects

    def _lanes(self, subjects: Ints, draws: Ints) -> Lanes:
        return self._past.lanes(subjects, np.broadcast_to(draws, (len(subjects), len(draws))))

    def _candidates_needed(self) -> Ints:
        if not self._design.effects.is_continuous:
            return np.zeros(len(self._subjects), np.intp)
        draws = np.resize(evenly_spaced(len(self._draws), _TRIAL_DRAWS), _TRIAL_DRAWS)
        lanes = self._lanes(self._subjects, draws)
        first, second = (self._resample(lanes, _TRIAL_CANDIDATES, seed)[0] for seed in (1, 2))
        gaps = np.array([lanes.by_history(a - b) for a, b in zip(first, second, strict=True)])
        by_history = (self._past.shares(lanes, first) * gaps**2).sum(axis=0).mean(axis=1) / 2
        return resampling.candidates_needed(
            _TRIAL_CANDIDATES * np.bincount(lanes.owner, by_history)
        )

    def _resample(self, lanes: Lanes, count: int, seed: int) -> tuple[list[Floats], list[Floats]]:
        """Return each class's log integrals, and b as drawn from `count` candidates."""
        histories, nodes, offsets = len(lanes.owner), None, None
        blocks = len(lanes.histories) // histories
        uniform = np.repeat(_even_uniforms(blocks * WIDTH // 2, 0), 2).reshape(blocks, WIDTH)
        if count:
            pool = _mirrored_pool(self._design.effects.q, self._design.may_have_modes)
            weights = np.full(count, -np.log(count))
            nodes = pool._replace(log_weights=weights, tolerance=mode_tolerance(self._design))
            starts = np.random.default_rng(seed).integers(len(pool.points) - count, size=blocks)
            offsets = np.tile(starts, histories)
        else:
            uniform[:, 1::2] = 1 - uniform[:, ::2]
        own = DrawLanes(lanes.histories, lanes.lane_draws, self._draws.table)
        uniform = np.tile(uniform, (histories, 1))
        found = [
            integrate(each, self._draws, own, nodes, DRAW, each.q, offsets, uniform)
            for each in self._blocks
        ]
        return [log_integrals for log_integrals, _ in found], [effects for _, effects in found]
