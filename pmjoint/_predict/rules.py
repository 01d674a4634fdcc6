"""Chooses each subject's rules for a prediction.

Every draw is evaluated under a cheap rule. At the draws' mean, each subject's rules over b and
over time are refined until they settle, and the draws are scaled by the ratio of the two results.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._inference.diagnostics import thinned
from .._inference.pointwise import refine
from .._model.design import Design
from .._quadrature.rules import (
    Integration,
    finer_in_time,
    finer_over_effects,
    history_rules,
    rough_rule,
)
from .._typing import Floats, Ints

_CHEAP, _SETTLED = 0.003, 4e-4  # the errors of the two rules
_DRAWS_A_LOOK, _LOOKS = 16, (3, 20)  # the share of draws that check the cheap one, and their limits
_SHARED = 1.5  # times as many subjects, whom it is cheaper to evaluate than to leave out
_LARGE_COUNT = 2.0  # past which the errors are relative

type Evaluate = Callable[[Floats, Integration], Floats]  # to (draws, subjects, columns, times)


def _on_scale(results: Floats) -> Floats:
    """Give each subject a row of its results, on a scale on which their errors compare."""
    rows = results.swapaxes(0, 1).reshape(results.shape[1], -1)
    return _LARGE_COUNT * np.arcsinh(rows / _LARGE_COUNT)


class _Results:
    """Subjects' results under any rule. Rows are dear, so they are built as seldom as can be."""

    def __init__(
        self, count: int, prepare: Callable[[Ints, int], Evaluate], centre: Floats
    ) -> None:
        self._count, self._prepare, self._centre = count, prepare, centre
        self._built: dict[int, list[tuple[Ints, Evaluate]]] = {}
        self._at_centre: dict[Integration, Floats] = {}

    def __call__(self, chosen: Ints, rule: Integration, draws: Floats) -> Floats:
        """Evaluate sorted subjects, among others if rows are at hand for not too many more."""
        assert rule.time_nodes is not None
        built = self._built.setdefault(rule.time_nodes, [])
        for subjects, evaluate in built:
            if len(subjects) < _SHARED * len(chosen) and np.isin(chosen, subjects).all():
                return evaluate(draws, rule).take(np.searchsorted(subjects, chosen), axis=1)
        built.append((chosen, self._prepare(chosen, rule.time_nodes)))
        return built[-1][1](draws, rule)

    def at_centre(self, chosen: Ints, rule: Integration) -> Floats:
        if not self._knows(chosen, rule):
            (found,) = self(chosen, rule, self._centre)
            unknown = np.full((self._count, *found.shape[1:]), np.nan)
            self._at_centre.setdefault(rule, unknown)[chosen] = found
        return self._at_centre[rule][chosen]

    def best_at_centre(self, chosen: Ints, rule: Integration) -> Floats:
        """Take the finer rule over time that confirmed this one, if any did."""
        finer = finer_in_time(rule)
        return self.at_centre(chosen, finer if finer and self._knows(chosen, finer) else rule)

    def _knows(self, chosen: Ints, rule: Integration) -> bool:
        return rule in self._at_centre and not np.isnan(self._at_centre[rule][chosen]).any()


def evaluate_draws(
    design: Design,
    ids: Any,
    prepare: Callable[[Ints, int], Evaluate],
    draws: Floats,
    first: Integration | None,
    what: str,
) -> Floats:
    """`prepare` takes some of the subjects and a number of time nodes.

    The fine rules start from `first`. Without it, a rough rule stands, unchecked.
    """
    results = _Results(len(ids), prepare, draws.mean(axis=0, keepdims=True))
    if first is None:
        return results(np.arange(len(ids)), rough_rule(design.directions), draws)

    looks = thinned(draws, int(np.clip(len(draws) // _DRAWS_A_LOOK, *_LOOKS)))

    def measure(chosen: Ints, rule: Integration) -> Floats:
        return _on_scale(results.at_centre(chosen, rule)[None])

    def measure_widely(chosen: Ints, rule: Integration) -> Floats:
        # A rule can be right at the centre by luck, and wrong in how it follows the draws.
        others = results(chosen, rule, looks)
        return np.c_[measure(chosen, rule), _on_scale(others)]

    def finer(rule: Integration) -> Integration | None:
        if not design.effects.is_continuous:
            return None
        return finer_over_effects(rule, design.effects.q, design.directions)

    groups = list(refine(len(ids), first, measure, _SETTLED, finer, what, ids))
    fine = np.concatenate([results.best_at_centre(*group) for group in groups])
    fine = fine[np.argsort(np.concatenate([chosen for chosen, _ in groups]))]
    if not np.ptp(draws, axis=0).any():
        return np.tile(np.maximum(fine, 0), (len(draws), 1, 1, 1))
    found, cheap = np.empty((len(draws), *fine.shape)), history_rules(design.directions)[0]
    for chosen, rule in refine(len(ids), cheap, measure_widely, _CHEAP, finer, None, ids):
        each, mean = results(chosen, rule, draws), results.at_centre(chosen, rule)
        # Near 0 a ratio is noise, so there the correction is a difference.
        change = (fine[chosen] - mean) / (mean + 1e-6)
        each *= 1 + change
        found[:, chosen] = np.add(each, 1e-6 * change, out=each)
    return np.maximum(found, 0, out=found)
