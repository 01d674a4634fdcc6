"""Chooses each subject's rules for a prediction.

Every draw is evaluated under a cheap rule. At the draws' mean, each subject's rules over b and
over time are refined until they settle, and the draws are scaled by the ratio of the two results.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .._inference.diagnostics import thinned
from .._inference.pointwise import refine
from .._model.design import Design
from .._quadrature.rules import Integration, finer_over_effects, history_rules, rough_rule
from .._typing import Floats, Ints

_CHEAP, _SETTLED = 0.003, 4e-4  # the errors of the two rules
_LOOKS = 3  # draws at which the cheap one is checked too
_LARGE_COUNT = 2.0  # past which the errors are relative

type Evaluate = Callable[[Floats, Integration], Floats]  # to (draws, subjects, columns, times)


def _on_scale(results: Floats) -> Floats:
    """Give each subject a row of its results, on a scale on which their errors compare."""
    rows = results.swapaxes(0, 1).reshape(results.shape[1], -1)
    return _LARGE_COUNT * np.arcsinh(rows / _LARGE_COUNT)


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
    centre, cheap = draws.mean(axis=0, keepdims=True), history_rules(design.directions)[0]
    if first is None:
        rough = rough_rule(design.directions)
        assert rough.time_nodes is not None
        return prepare(np.arange(len(ids)), rough.time_nodes)(draws, rough)

    @cache
    def prepared(chosen: bytes, time_nodes: int) -> Evaluate:
        return prepare(np.frombuffer(chosen, np.intp), time_nodes)

    @cache
    def at_centre(chosen: bytes, rule: Integration) -> Floats:
        return prepared(chosen, rule.time_nodes)(centre, rule)[0]

    def measure(chosen: Ints, rule: Integration) -> Floats:
        return _on_scale(at_centre(chosen.tobytes(), rule)[None])

    def measure_widely(chosen: Ints, rule: Integration) -> Floats:
        # A rule can be right at the centre by luck, and wrong in how it follows the draws.
        others = prepared(chosen.tobytes(), rule.time_nodes)(thinned(draws, _LOOKS), rule)
        return np.c_[measure(chosen, rule), _on_scale(others)]

    def finer(rule: Integration) -> Integration | None:
        if not design.effects.is_continuous:
            return None
        return finer_over_effects(rule, design.effects.q, design.directions)

    groups = list(refine(len(ids), first, measure, _SETTLED, finer, what, ids))
    parts = [at_centre(chosen.tobytes(), rule) for chosen, rule in groups]
    found = np.empty((len(draws), len(ids), *parts[0].shape[1:]))
    for (chosen, _), part in zip(groups, parts, strict=True):
        found[:, chosen] = part
    if np.ptp(draws, axis=0).any():
        for chosen, rule in refine(len(ids), cheap, measure_widely, _CHEAP, finer, None, ids):
            each = prepared(chosen.tobytes(), rule.time_nodes)(draws, rule)
            mean = at_centre(chosen.tobytes(), rule)
            # Near 0 a ratio is noise, so there the correction is a difference.
            share = (each + 1e-6) / (mean + 1e-6)
            found[:, chosen] = each + (found[:, chosen] - mean) * share
    return np.maximum(found, 0)
