"""Measures how far finer integrations would move a result, at its draws or at its maximum."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, softmax

from .._kernel.likelihood import Likelihood
from .._model.effects.base import Rule
from .._threads import CORES, spread
from .._typing import Floats
from .accuracy import TOLERANCE, Corrected, Quadrature
from .diagnostics import standardised

FAR_OUT = 0.5  # sds of shift, past which the draws are of another posterior
MOST_CHECKED = 500  # draws
_CHECKED_AT = (30, 100, 250, MOST_CHECKED)  # the first needs a posterior with no long tail
_DEAR = 3_000_000  # the `work` of a reference, past which the first is tried
_SURELY_FAILED = 4 * TOLERANCE
_NOISE = 3.0  # standard errors, which the largest among the parameters' moves can reach


class Shift(NamedTuple):
    """The most that finer rules would move a posterior mean or sd, in sds."""

    nodes: float
    time: float
    both: float
    shortcut: float = 0.0  # the part that is due to one
    remedy: Remedy | None = None

    @property
    def steps(self) -> tuple[int, int]:
        """How far to refine in each sequence that shares the blame: one step, or two if far out."""
        blame = np.minimum(2 * np.array([self.nodes, self.time]), self.both)
        nodes, time = np.fmin(blame / TOLERANCE, 2)  # NaN counts as far out
        return int(nodes), int(time)

    @property
    def has_failed(self) -> bool:
        return not self.both < TOLERANCE


class Remedy(NamedTuple):
    """Slopes in x that the corrections lack, and the shift that is left with them."""

    full: Floats
    shortcut: Floats  # in all, and not beyond the `full` ones
    left: Shift


def _parts(check: Quadrature, used: Quadrature) -> Iterator[tuple[Likelihood, Rule]]:
    """Yield the likelihood under `check`. A large study's new rows come a few shards at a time."""
    records = check.likelihoods.records
    if check.time_nodes in check.likelihoods or not records.is_large:
        yield check.likelihood, check.rule
        return
    assert check.given is not None
    runs, rule = records.runs(), check.rule_for(used.likelihood, check.given)
    for start in range(0, len(runs), CORES):
        subjects = np.concatenate(runs[start : start + CORES])
        yield Likelihood(records, check.time_nodes, subjects=subjects), rule


def _shift(nodes: Floats, time: Floats, shortcut: Floats | float = 0.0) -> Shift:
    sizes = [
        float(np.max(np.abs(each))) for each in (nodes, time, nodes + time + shortcut, shortcut)
    ]
    return Shift(sizes[0], sizes[1], sizes[2], sizes[3])


def at_maximum(quadrature: Quadrature, params: Floats, covariance: Floats, cores: int) -> Shift:
    """Check the rules at a maximum, which moves by the covariance times the change in gradient."""
    sd = np.sqrt(np.maximum(np.diag(covariance), 0))

    def gradient(each: Quadrature) -> Floats:
        parts = [part.gradient(params, rule, cores)[1] for part, rule in _parts(each, quadrature)]
        return np.sum(parts, axis=0)

    def move(coarse: Quadrature, fine: Quadrature) -> Floats:
        change = np.zeros(len(sd)) if coarse == fine else gradient(fine) - gradient(coarse)
        return (covariance @ change)[sd > 0] / sd[sd > 0]

    return _shift(move(*quadrature.node_check()), move(*quadrature.time_check()))


def reweighted_move(draws: Floats, change: Floats) -> Floats:
    """Return how a change in each draw's log density moves the means, and then the sds, in sds."""
    # By ranks, since a few draws from a long tail would make up the whole of a square.
    normal = ndtri((draws.argsort(axis=0).argsort(axis=0) + 0.5) / len(draws))
    squares = (normal**2 - 1) / 2 * (np.ptp(draws, axis=0) > 0)
    return (softmax(change) - 1 / len(draws)) @ np.hstack([standardised(draws), squares])


class _Step:
    """What a finer likelihood adds to a coarser one, at the first `count` draws."""

    def __init__(self, totals: _Totals, coarse: Corrected, fine: Corrected, count: int) -> None:
        self._totals, self._coarse, self._fine, self.count = totals, coarse, fine, count

    @property
    def changes(self) -> Floats:
        if self._coarse[0] == self._fine[0]:
            return np.zeros(self.count)
        return self._totals(self._fine, self.count) - self._totals(self._coarse, self.count)

    def move(self, slopes: Floats | None = None) -> Floats:
        """Return the `reweighted_move`, were the coarser one given these `slopes`."""
        known = 0.0 if slopes is None else self._totals.x[: self.count] @ slopes
        return reweighted_move(self._totals.draws[: self.count], self.changes - known)

    def move_with(self, other: _Step) -> Floats:
        return reweighted_move(self._totals.draws[: self.count], self.changes + other.changes)

    def regress(self) -> tuple[Floats, float]:
        """Return the changes' slopes in x, and the standard error of the move that they make."""
        x = self._totals.x[: self.count]
        if self.count < 3 * x.shape[1]:
            return np.zeros(x.shape[1]), 0.0
        x, changes = x - x.mean(axis=0), self.changes - self.changes.mean()
        slopes = np.linalg.lstsq(x, changes)[0]
        return slopes, float(np.linalg.norm(changes - x @ slopes) / (self.count - x.shape[1]))


class _Totals:
    """Log-likelihoods at the first of some `draws` of the parameters, which are at `x`."""

    def __init__(self, used: Quadrature, draws: Floats, x: Floats, cores: int) -> None:
        self._used, self.draws, self.x, self._cores = used, draws, x, cores
        self._known: dict[Quadrature, Floats] = {}

    def __call__(self, corrected: Corrected, count: int) -> Floats:
        quadrature, correction = corrected
        if len(old := self._known.get(quadrature, np.empty(0))) < count:
            draws = self.draws[len(old) : count]
            new = [
                spread(partial(part.total, rule=rule), draws, self._cores)
                for part, rule in _parts(quadrature, self._used)
            ]
            self._known[quadrature] = np.r_[old, np.sum(new, axis=0)]
        terms = [correction(point)[0] for point in self.x[:count]] if correction else 0.0
        return self._known[quadrature][:count] + terms


def measure(
    full: Corrected,
    shortcut: Corrected | None,
    draws: Floats,
    x: Floats,
    cores: int,
    is_normal: bool = False,
) -> Shift:
    """Check the rules on `draws` of the parameters, shape (draws, parameters), which are at `x`.

    The draws are in random order. Each step to a finer rule is measured on as many as it needs.
    If the posterior `is_normal`, or nearly, a failure may come with a remedy.
    """
    (quadrature, correction), totals = full, _Totals(full[0], draws, x, cores)
    reference = correction.reference if correction else quadrature
    count = min(_CHECKED_AT[0 if is_normal and reference.work > _DEAR else 1], len(draws))

    def between(coarse: Quadrature, fine: Quadrature) -> _Step:
        return _Step(totals, (coarse, None), (fine, None), count)

    is_corrected = correction is not None and reference != quadrature
    time_error = shortcut and shortcut[1] and shortcut[1].time_error
    steps = [
        _Step(totals, full, (reference, None), count)
        if is_corrected
        else between(*quadrature.node_check()),
        between(*quadrature.time_check() if time_error is None else (quadrature, quadrature)),
        _Step(totals, shortcut or full, full, count),
    ]
    error = correction.error if correction and is_corrected else 0.0

    def with_known_errors(shift: Shift, noise: float = 0.0) -> Shift:
        both = float(np.max([shift.both, error, time_error or 0.0, noise]))
        return shift._replace(nodes=max(shift.nodes, error), both=both)

    def remedy() -> Remedy | None:
        (onward, first), (own, second) = steps[0].regress(), steps[2].regress()
        left = _shift(steps[0].move(onward), steps[1].move(), steps[2].move(own))
        noise = _NOISE * float(np.hypot(first, second))
        left = with_known_errors(left, noise)
        return None if left.has_failed else Remedy(onward, onward + own, left)

    # The rule over time is the cheapest to check. If it must be refined, so must the other checks.
    if reference.work > _DEAR and quadrature.refine(0, 1) != quadrature:
        nothing = between(quadrature, quadrature)
        *_, alone = _ever_surer([nothing, steps[1], nothing], len(draws))
        if TOLERANCE < alone.time < FAR_OUT:
            return alone
    for measured in _ever_surer(steps, len(draws)):
        shift = with_known_errors(measured)
        if is_normal and is_corrected and TOLERANCE < shift.both < _SURELY_FAILED:
            shift = shift._replace(remedy=remedy())
        # A shortcut's draws cost less to reweight than the check does to go on.
        if shortcut and shift.remedy:
            break
    return shift


def _ever_surer(steps: list[_Step], most: int) -> Iterator[Shift]:
    """Add draws to the steps over b, over time and from a shortcut, while the verdict is close."""
    while True:
        moves, counts = [step.move() for step in steps], np.array([step.count for step in steps])
        shift, sizes = _shift(*moves), np.abs(moves).max(axis=1)
        if counts[0] == counts[2]:
            # The shortcut against the reference directly, as the rule between them may be off.
            direct = steps[0].move_with(steps[2])
            shift = shift._replace(both=float(np.abs(direct + moves[1]).max()))
        yield shift
        # One draw far out can fail a rule narrowly. More draws cost less than a new run.
        is_open = (sizes > TOLERANCE / 3) & (counts < most)
        has_passed = shift.both < TOLERANCE / (2 if counts.min() < _CHECKED_AT[1] else 1)
        has_failed = not shift.both < _SURELY_FAILED or (shift.time > TOLERANCE and not is_open[1])
        if has_passed or has_failed or not is_open.any():
            return
        worst = steps[int(np.argmax(sizes * is_open))]
        worst.count = min(next(n for n in _CHECKED_AT if n > worst.count), most)
